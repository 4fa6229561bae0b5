//! Set-up: a chain of steps, each run only if what it depends on has changed.
//!
//! A step's stamp is removed before it runs and written when it has finished, so an interrupted
//! step runs again. The driver and the provider are kept under a digest of their sources, so that
//! several versions of vhca can share a cache.

mod boot;
mod components;
mod debian;
mod extras;
mod job;
mod own_kernel;
mod own_root;
mod rdma_core;
mod sources;
mod toolchain;

use std::{fs, path::PathBuf, thread};

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;

pub(crate) use self::{
    components::Recipe, extras::add_packages, job::CACHE, own_kernel::OwnKernel, own_root::OwnRoot,
    rdma_core::Interface, sources::Sources,
};
use self::{
    components::{Component, DRIVER, PROVIDER, Product},
    job::Job,
};
use crate::{
    args::tools::GuestOptions,
    assets,
    cache::{Cache, Claim, Lock},
    host::{needs, resources},
};

/// A finished set-up. The root does not change while this exists.
pub(crate) struct Installation {
    pub(crate) root: PathBuf,
    /// The release of the guests' kernel.
    pub(crate) kernel: String,
    /// That kernel and its first modules, unpacked.
    pub(crate) boot: PathBuf,
    pub(crate) driver: Built,
    pub(crate) provider: Built,
    pub(crate) interface: Interface,
    _in_use: Lock,
}

/// A component's file.
pub(crate) struct Built {
    pub(crate) stripped: Vec<u8>,
    /// It is empty unless the component has been built for the occasion.
    pub(crate) with_symbols: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Root,
    Packages,
    Boot,
    Kernel,
    RdmaCore,
    Driver,
    Provider,
}

impl Step {
    pub(crate) const ALL: [Self; 7] = [
        Self::Root,
        Self::Packages,
        Self::Boot,
        Self::Kernel,
        Self::RdmaCore,
        Self::Driver,
        Self::Provider,
    ];

    pub(crate) fn name(self) -> &'static str {
        self.facts().0
    }

    /// Its name, its title, and the disk space that it takes at its peak, in MiB.
    fn facts(self) -> (&'static str, &'static str, u64) {
        match self {
            Self::Root => ("root", "making the Debian root", 300),
            Self::Packages => ("packages", "installing QEMU, the kernel and the tools", 2600),
            Self::Boot => ("boot", "unpacking the kernel for a quick boot", 80),
            Self::Kernel => ("kernel", "building the kernel's Rust crates", 2200),
            Self::RdmaCore => ("rdma-core", "preparing rdma-core's headers", 50),
            Self::Driver => ("driver", "building the driver", 50),
            Self::Provider => ("provider", "building the provider", 50),
        }
    }

    fn component(self) -> Option<&'static Component> {
        match self {
            Self::Driver => Some(&DRIVER),
            Self::Provider => Some(&PROVIDER),
            _ => None,
        }
    }
}

/// The series of Linux that the driver is written for.
pub(crate) fn kernel_series() -> Result<String> {
    Ok(debian::Config::load()?.kernel_series)
}

pub(crate) struct Setup<'a> {
    cache: &'a Cache,
    mirror: Option<String>,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(cache: &'a Cache, mirror: Option<String>) -> Self {
        Self {
            cache,
            mirror: mirror
                .or_else(|| std::env::var("VHCA_MIRROR").ok())
                .filter(|mirror| !mirror.is_empty()),
        }
    }

    /// Runs the steps that are not up to date.
    pub(crate) fn ensure(&self) -> Result<Installation> {
        loop {
            needs::supply(self.record(Step::Root).is_none())?;
            let in_use = self.cache.lock(Claim::UseRoot)?;
            if Step::ALL.iter().all(|&step| self.record(step).is_some()) {
                return Ok(Installation {
                    root: self.cache.root(),
                    kernel: self.kernel_release(),
                    boot: self.cache.folder().join(boot::FOLDER),
                    driver: self.read_product(Step::Driver, &DRIVER)?,
                    provider: self.read_product(Step::Provider, &PROVIDER)?,
                    interface: Interface::stock(self.cache)?,
                    _in_use: in_use,
                });
            }
            drop(in_use);
            let _alone = self.cache.lock(Claim::SetUp)?;
            let pending = Step::ALL.iter().filter(|&&step| self.record(step).is_none());
            resources::require_disk(
                self.cache.folder(),
                ByteSize::mib(pending.map(|step| step.facts().2).sum()),
            )?;
            for (number, step) in (1..).zip(Step::ALL) {
                if self.record(step).is_none() {
                    self.run(step, &format!("[{number}/{}] {}", Step::ALL.len(), step.facts().1))?;
                }
            }
        }
    }

    /// The same, with the user's own kernel or driver in place of ours.
    pub(crate) fn ensure_for(&self, guest: &GuestOptions) -> Result<Installation> {
        let kernel = guest.kernel.as_deref().map(OwnKernel::open).transpose()?;
        let tools =
            [("kernel", kernel.as_ref().is_some_and(OwnKernel::is_llvm)), ("gdb", guest.gdb)];
        let tools: Vec<_> = tools.iter().filter(|tool| tool.1).map(|tool| tool.0.into()).collect();
        if !tools.is_empty() {
            drop(self.ensure()?);
            add_packages(self.cache, &tools)?;
        }
        let mut installation = self.ensure()?;
        if let Some(kernel) = &kernel {
            let rustc = self.record(Step::Kernel).unwrap_or_default();
            guest.driver.as_ref().map_or_else(|| kernel.require_rust(&rustc), |_| Ok(()))?;
            let _alone = self.cache.lock(Claim::SetUp)?;
            installation.boot = kernel.boot_folder(self.cache)?;
        }
        if kernel.is_some() || guest.driver.is_some() || guest.gdb {
            let sources = Sources { checkout: None, driver: guest.driver.clone() };
            installation.driver = self.build_driver(&Recipe {
                sources,
                kernel: kernel.as_ref(),
                ..Recipe::default()
            })?;
        }
        Ok(installation)
    }

    /// Builds the driver with the tools of a finished set-up.
    fn build_driver(&self, recipe: &Recipe<'_>) -> Result<Built> {
        let _alone = self.cache.lock(Claim::SetUp)?;
        let (name, title, _) = Step::Driver.facts();
        self.build(Job::start(self.cache, name, title)?, &DRIVER, recipe)
    }

    /// Builds the provider for the user's own root, with the tools of a finished set-up.
    pub(crate) fn build_provider_for(&self, root: &OwnRoot) -> Result<(Built, Interface)> {
        let _alone = self.cache.lock(Claim::SetUp)?;
        let mut job = Job::start(self.cache, "own-root", Step::Provider.facts().1)?;
        let interface = root.prepare(&mut job)?;
        let recipe = Recipe { is_for_own_root: true, ..Recipe::default() };
        Ok((self.build(job, &PROVIDER, &recipe)?, interface))
    }

    /// Builds the driver and the provider side by side, since neither keeps two cores busy.
    pub(crate) fn build_both(&self, recipe: &Recipe<'_>) -> Result<[Built; 2]> {
        let _alone = self.cache.lock(Claim::SetUp)?;
        let [driver, provider] = [Step::Driver, Step::Provider].map(Step::facts);
        let driver = Job::start(self.cache, driver.0, driver.1)?;
        let provider = Job::beside(self.cache, provider.0, provider.1)?;
        thread::scope(|scope| {
            let provider = scope.spawn(|| self.build(provider, &PROVIDER, recipe));
            let driver = self.build(driver, &DRIVER, recipe)?;
            Ok([driver, provider.join().map_err(|_| anyhow!("the provider's build panicked"))??])
        })
    }

    fn build(&self, mut job: Job<'_>, component: &Component, recipe: &Recipe<'_>) -> Result<Built> {
        let Product { stripped, with_symbols } = self.make(&mut job, component, recipe)?;
        job.finish();
        Ok(Built { stripped: fs::read(stripped)?, with_symbols: fs::read(with_symbols)? })
    }

    /// Checks the driver and the provider with clippy.
    pub(crate) fn lint(&self) -> Result<()> {
        let _alone = self.cache.lock(Claim::SetUp)?;
        let mut job =
            Job::start(self.cache, "lint", "checking the driver and the provider with clippy")?;
        for component in [&DRIVER, &PROVIDER] {
            self.make(&mut job, component, &Recipe { lint: true, ..Recipe::default() })?;
        }
        job.finish();
        Ok(())
    }

    /// What a step noted when it finished, if it is up to date.
    pub(crate) fn record(&self, step: Step) -> Option<String> {
        let key = self.key(step)?;
        if let Some(component) = step.component() {
            return self.product(step, component).exists().then_some(key);
        }
        let stamp =
            fs::read_to_string(self.cache.folder().join("stamps").join(step.name())).ok()?;
        let record = stamp.strip_prefix(&key)?.strip_prefix('\n')?;
        let other_mirror =
            step == Step::Root && self.mirror.as_ref().is_some_and(|mirror| mirror != record);
        (!other_mirror).then(|| record.to_owned())
    }

    /// A digest of all that a step depends on, once the steps before it are up to date.
    fn key(&self, step: Step) -> Option<String> {
        let after = |earlier| Some(format!("{} {}", self.key(Step::Root)?, self.record(earlier)?));
        Some(match step {
            Step::Root => debian::Config::load().ok()?.suite,
            Step::Packages => assets::digest(
                &[],
                &format!("{} {:?}", after(Step::Root)?, debian::Config::load().ok()?),
            ),
            Step::Boot => {
                assets::digest(&[], &format!("{} {:?}", after(Step::Packages)?, boot::MODULES))
            }
            Step::Kernel | Step::RdmaCore => assets::digest(&[], &after(Step::Packages)?),
            Step::Driver => assets::digest(DRIVER.sources, &after(Step::Packages)?),
            Step::Provider => assets::digest(PROVIDER.sources, &after(Step::Packages)?),
        })
    }

    fn run(&self, step: Step, title: &str) -> Result<()> {
        let changes_root = matches!(step, Step::Root | Step::Packages | Step::Boot);
        let _root =
            self.cache.lock(if changes_root { Claim::ChangeRoot } else { Claim::UseRoot })?;
        let stamp = self.cache.file_in("stamps", step.name())?;
        fs::remove_file(&stamp).ok();
        let mut job = Job::start(self.cache, step.name(), title)?;
        let record = match step {
            Step::Root => {
                fs::remove_file(stamp.with_file_name(Step::Packages.name())).ok();
                debian::make_root(&mut job, self.mirror.as_deref())?
            }
            Step::Packages => debian::install_packages(&mut job)?,
            Step::Boot => boot::unpack(&mut job, &self.kernel_release()).with_context(|| {
                format!("cannot unpack the kernel in {}", self.cache.folder().display())
            })?,
            Step::Kernel => toolchain::build_kernel_crates(&mut job, &self.kernel_release())?,
            Step::RdmaCore => rdma_core::prepare_stock(&mut job)?,
            Step::Driver | Step::Provider => String::new(),
        };
        let (finished, target) = match step.component() {
            Some(component) => (
                self.make(&mut job, component, &Recipe::default())?.stripped,
                self.product(step, component),
            ),
            None => {
                let new = stamp.with_extension("new");
                fs::write(&new, format!("{}\n{record}", self.key(step).unwrap_or_default()))?;
                (new, stamp)
            }
        };
        // Nothing may look finished after a power cut unless it is on the disk.
        rustix::fs::syncfs(fs::File::open(&finished)?)?;
        fs::create_dir_all(self.cache.folder().join("built"))?;
        fs::rename(finished, target)?;
        job.finish();
        Ok(())
    }

    fn make(
        &self,
        job: &mut Job<'_>,
        component: &Component,
        recipe: &Recipe<'_>,
    ) -> Result<Product> {
        let toolchain =
            self.key(Step::Kernel).context("the set-up is out of date; run `vhca setup`")?;
        component.build(job, (&toolchain, &self.kernel_release()), recipe)
    }

    fn read_product(&self, step: Step, component: &Component) -> Result<Built> {
        Ok(Built { stripped: fs::read(self.product(step, component))?, with_symbols: Vec::new() })
    }

    fn product(&self, step: Step, component: &Component) -> PathBuf {
        self.cache.folder().join("built").join(format!(
            "{}-{}",
            self.key(step).unwrap_or_default(),
            component.product
        ))
    }

    fn kernel_release(&self) -> String {
        let record = self.record(Step::Packages).unwrap_or_default();
        record
            .lines()
            .find_map(|line| line.strip_prefix(debian::KERNEL_RECORD))
            .unwrap_or_default()
            .to_owned()
    }
}
