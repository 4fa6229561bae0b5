//! The chain of steps, each run only if what it depends on has changed.
//!
//! Steps build on the [stage](super::stage), which is committed when the last has finished. So a
//! set-up that worked is never left with a new root and an old kernel. The driver and the provider
//! are kept under a digest of their sources, so that several versions of vhca can share a cache.

use std::{fs, io::Write, path::PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;

use super::{
    Built, Recipe, Setup, boot,
    components::{Component, DRIVER, PROVIDER},
    debian,
    job::Job,
    rdma_core,
    stage::{self, Stage},
    toolchain,
};
use crate::{
    assets,
    cache::{Cache, Claim},
    credentials,
    host::resources,
};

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
    pub(super) fn facts(self) -> (&'static str, &'static str, u64) {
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

    /// Whether the cache has a result of it, up to date or not, apart from the stage.
    pub(super) fn has_result(self, cache: &Cache) -> bool {
        fs::metadata(cache.folder().join("stamps").join(self.name()))
            .is_ok_and(|stamp| stamp.len() > 0)
    }

    fn component(self) -> Option<&'static Component> {
        match self {
            Self::Driver => Some(&DRIVER),
            Self::Provider => Some(&PROVIDER),
            _ => None,
        }
    }
}

impl Setup<'_> {
    /// What a step noted when it finished, if it is up to date.
    pub(crate) fn record(&self, step: Step) -> Option<String> {
        let key = self.key(step)?;
        if let Some(component) = step.component() {
            return self.product(step, component).exists().then_some(key);
        }
        let stamp = fs::read_to_string(self.cache.path(&format!("stamps/{}", step.name()))).ok()?;
        let record = stamp.strip_prefix(&key)?.strip_prefix('\n')?;
        let other_mirror = step == Step::Root
            && self.mirror.as_ref().is_some_and(|mirror| *mirror != credentials::redact(record));
        (!other_mirror).then(|| record.to_owned())
    }

    /// A digest of all that a step depends on, once the steps before it are up to date.
    pub(super) fn key(&self, step: Step) -> Option<String> {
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
            Step::Kernel => assets::digest(&[toolchain::SCRIPT], &after(Step::Packages)?),
            Step::RdmaCore => assets::digest(&[], &after(Step::Packages)?),
            Step::Driver => assets::digest(DRIVER.sources, &after(Step::Packages)?),
            Step::Provider => assets::digest(PROVIDER.sources, &after(Step::Packages)?),
        })
    }

    fn is_pending(&self, step: Step) -> bool {
        self.record(step).is_none()
    }

    /// Runs the pending steps, as far as the locks that it has taken allow.
    pub(super) fn catch_up(&self) -> Result<()> {
        let changes_root = || {
            [Step::Root, Step::Packages, Step::Boot].into_iter().any(|step| self.is_pending(step))
        };
        let _locks = if changes_root() {
            let Some(locks) = self.cache.lock_all(changes_root)? else { return Ok(()) };
            locks
        } else {
            let locks = [self.cache.lock(Claim::UseRoot)?, self.cache.lock(Claim::SetUp)?];
            stage::settle(self.cache)?;
            if changes_root() {
                return Ok(());
            }
            locks
        };
        let stage = Stage::begin(self.cache)?;
        let staged = Setup { cache: &stage.cache, mirror: self.mirror.clone() };
        let pending = Step::ALL.into_iter().filter(|&step| self.is_pending(step));
        let needed = ByteSize::mib(pending.map(|step| step.facts().2).sum());
        resources::require_disk(self.cache.folder(), needed)?;
        let mut replaces = false;
        for (number, step) in (1..).zip(Step::ALL) {
            if staged.is_pending(step) {
                let title = format!("[{number}/{}] {}", Step::ALL.len(), step.facts().1);
                staged.run(&stage, step, &title)?;
                // A first set-up has nothing to lose, so it keeps each step in case the next fails.
                replaces |= step.has_result(self.cache);
                if !replaces {
                    stage.commit()?;
                }
            }
        }
        stage.commit()
    }

    fn run(&self, stage: &Stage, step: Step, title: &str) -> Result<()> {
        let mut job = Job::start(self.cache, step.name(), title)?;
        let record = match step {
            Step::Root => {
                stage.stamp(Step::Packages, "")?;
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
        match step.component() {
            Some(component) => {
                let built = self.make(&mut job, component, &Recipe::default())?;
                self.keep(self.product(step, component), &built.stripped)
                    .with_context(|| format!("cannot write {} to the cache", component.product))?;
            }
            None => self.stamp(stage, step, &record)?,
        }
        job.finish();
        Ok(())
    }

    /// Notes on the stage that `step` is up to date.
    pub(super) fn stamp(&self, stage: &Stage, step: Step, record: &str) -> Result<()> {
        stage.stamp(step, &format!("{}\n{record}", self.key(step).unwrap_or_default()))
    }

    /// A product has a name of its own, so it displaces nothing and needs no stage.
    fn keep(&self, product: PathBuf, bytes: &[u8]) -> Result<()> {
        let new = self.cache.file_in("built", "new")?;
        let mut file = fs::File::create(&new)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        Ok(fs::rename(new, product)?)
    }

    pub(super) fn read_product(&self, step: Step, component: &Component) -> Result<Built> {
        Ok(Built { stripped: fs::read(self.product(step, component))?, with_symbols: Vec::new() })
    }

    fn product(&self, step: Step, component: &Component) -> PathBuf {
        self.cache.folder().join("built").join(format!(
            "{}-{}",
            self.key(step).unwrap_or_default(),
            component.product
        ))
    }

    pub(super) fn kernel_release(&self) -> String {
        let record = self.record(Step::Packages).unwrap_or_default();
        record
            .lines()
            .find_map(|line| line.strip_prefix(debian::KERNEL_RECORD))
            .unwrap_or_default()
            .to_owned()
    }
}
