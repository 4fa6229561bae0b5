//! Set-up: the Debian root, and the driver and the provider that are built in it.

mod add;
mod archive;
mod boot;
mod builds;
mod components;
mod debian;
mod export;
mod import;
mod job;
mod own_kernel;
mod own_root;
mod rdma_core;
mod scratch;
mod siw;
mod sources;
mod stage;
mod steps;
mod toolchain;
mod update;

use std::{ffi::OsString, path::PathBuf};

use anyhow::{Result, anyhow, ensure};

pub(crate) use self::{
    boot::INITRAMFS,
    components::Recipe,
    debian::{GUEST_UID, GUEST_USER, OWNERS},
    export::Destination,
    job::CACHE,
    own_kernel::OwnKernel,
    own_root::{OwnProvider, OwnRoot, USUAL_SETTINGS},
    rdma_core::Interface,
    sources::Sources,
    steps::{Goal, Step},
};
use self::{
    debian::{Apt, Mirror, Versions},
    job::Job,
    stage::Stage,
};
use crate::{
    args::tools::GuestOptions,
    assets,
    cache::{CHECKPOINTS, Cache, Claim, Lock},
    credentials::MIRROR_VARIABLE,
    host::needs::{self, Task},
    signals::Interrupted,
};

const WITHOUT_ARCHIVE: &str = "`vhca setup --import FILE` takes a copy of the archive, and `VHCA_ARCHIVE= vhca setup` uses a mirror.";

/// A finished set-up. The root does not change while this exists.
pub(crate) struct Installation {
    pub(crate) root: PathBuf,
    /// The release of the guests' kernel.
    pub(crate) kernel: String,
    /// The kernel and its first modules, unpacked.
    pub(crate) boot: PathBuf,
    pub(crate) driver: Built,
    pub(crate) provider: Built,
    /// Linux's siw, unless the kernel is the user's and so must have its own.
    pub(crate) siw: Option<Built>,
    pub(crate) interface: Interface,
    /// The folder for checkpoints of that kernel, and a digest of all that they depend on.
    pub(crate) checkpoints: PathBuf,
    pub(crate) digest: String,
    /// The sources.list for the guests' own apt.
    pub(crate) sources: String,
    /// The claim `UseRoot`. A staged set-up needs none, since no other process can see it.
    _in_use: Option<Lock>,
}

/// A component's file.
pub(crate) struct Built {
    pub(crate) stripped: Vec<u8>,
    /// The unstripped file, which is empty unless this command has built the component.
    pub(crate) with_symbols: Vec<u8>,
}

/// The series of Linux that the driver is written for.
pub(crate) fn kernel_series() -> Result<String> {
    Ok(debian::Config::load()?.pins.series().into())
}

pub(crate) struct Setup<'a> {
    cache: &'a Cache,
    /// The mirror that the user names, if any.
    mirror: Option<String>,
    /// The versions to install, in place of the pinned ones.
    wanted: Option<Versions>,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(cache: &'a Cache, mirror: Option<String>) -> Self {
        Self { cache, mirror: mirror.or_else(|| std::env::var(MIRROR_VARIABLE).ok()), wanted: None }
    }

    /// This set-up as it will be once `stage` has been committed.
    fn on<'stage>(&self, stage: &'stage Stage) -> Setup<'stage> {
        Setup { cache: &stage.cache, mirror: self.mirror.clone(), wanted: None }
    }

    fn mirror(&self) -> Result<Mirror> {
        Mirror::choose(self.cache, self.mirror.as_deref())
    }

    /// Checks a mirror that the user names anew for a finished set-up, and remembers it.
    pub(crate) fn check_mirror(&self) -> Result<()> {
        let is_new = self.mirror()? != Mirror::choose(self.cache, None)?;
        if !is_new || !self.pending(Goal::Run).is_empty() {
            return Ok(());
        }
        needs::supply(Task::Install)?;
        let _in_use = self.reach(Goal::Run)?;
        let _alone = self.cache.lock(Claim::SetUp)?;
        let mut job = Job::start(self.cache, "mirror", "checking the mirror")?;
        Apt::open(&mut job, &self.mirror()?).map(drop)
    }

    /// The archive that the next set-up will import, if it will not be built from a mirror.
    pub(crate) fn next_archive(&self) -> Option<OsString> {
        let pending = self.pending(Goal::Run);
        // A set-up that has the tools builds a new driver itself, and so keeps the user's packages.
        let can_build = pending.iter().all(|step| step.product().is_some());
        let has_mirror = self.mirror().ok() != Some(Mirror::DEBIAN);
        import::default_archive(has_mirror).filter(|_| !can_build)
    }

    /// What the host must be able to do for the steps that `goal` still needs, if anything.
    pub(crate) fn next_task(&self, goal: Goal) -> Option<Task> {
        if let Some(archive) = self.next_archive() {
            return import::as_url(&archive).map(|_| Task::Download);
        }
        match self.pending(goal).first()? {
            Step::Root => Some(Task::Bootstrap),
            _ => Some(Task::Install),
        }
    }

    /// Installs the programs that the host needs for the pending steps of `goal`.
    pub(crate) fn supply_host(&self, goal: Goal) -> Result<()> {
        self.next_task(goal).map_or(Ok(()), needs::supply)
    }

    /// Runs the steps that `goal` needs and that are not up to date. Returns the claim `UseRoot`.
    pub(crate) fn reach(&self, goal: Goal) -> Result<Lock> {
        ensure!(cfg!(target_arch = "x86_64"), "vhca's guests need an x86-64 host");
        loop {
            self.supply_host(goal)?;
            let in_use = self.cache.lock(Claim::UseRoot)?;
            stage::recover(self.cache)?;
            if self.pending(goal).is_empty() {
                return Ok(in_use);
            }
            drop(in_use);
            match self.next_archive() {
                Some(archive) => self
                    .import_with(&archive, || self.cache.lock_all(|| self.next_archive().is_some()))
                    .map_err(|error| match error.is::<Interrupted>() {
                        true => error,
                        false => anyhow!("{error:#}\n{WITHOUT_ARCHIVE}"),
                    })?,
                None => self.catch_up(goal)?,
            }
        }
    }

    /// Sets up all that a run needs.
    pub(crate) fn ensure(&self) -> Result<Installation> {
        let in_use = self.reach(Goal::Run)?;
        self.installation(Some(in_use))
    }

    /// Sets up for a run with the user's own kernel or driver in place of ours.
    pub(crate) fn ensure_for(&self, guest: &GuestOptions) -> Result<Installation> {
        let GuestOptions { kernel, driver, gdb, .. } = guest;
        if kernel.is_none() && driver.is_none() && !gdb {
            return self.ensure();
        }
        let kernel = kernel.as_deref().map(OwnKernel::open).transpose()?;
        let is_llvm = kernel.as_ref().is_some_and(OwnKernel::is_llvm);
        let packages = [is_llvm.then_some("kernel"), gdb.then_some("gdb")];
        self.add_packages(&packages.into_iter().flatten().map(String::from).collect::<Vec<_>>())?;
        let mut installation = self.installation(Some(self.reach(Goal::Build)?))?;
        if let Some(kernel) = &kernel {
            let rustc = self.record(Step::Kernel).unwrap_or_default();
            driver.as_ref().map_or_else(|| kernel.require_rust(&rustc), |_| Ok(()))?;
            let _alone = self.cache.lock(Claim::SetUp)?;
            installation.boot = kernel.boot_folder(self.cache)?;
            installation.siw = None;
        }
        let sources = Sources { checkout: None, driver: driver.clone() };
        installation.driver =
            self.build_driver(&Recipe { sources, kernel: kernel.as_ref(), ..Recipe::default() })?;
        Ok(installation)
    }

    fn installation(&self, in_use: Option<Lock>) -> Result<Installation> {
        let versions = self.versions()?;
        Ok(Installation {
            root: self.cache.root(),
            kernel: versions.kernel.clone(),
            boot: self.cache.path(boot::FOLDER),
            checkpoints: self.cache.folder().join(CHECKPOINTS),
            digest: assets::digest(&[], &format!("{:?} {versions}", self.key(Step::Boot))),
            driver: self.read_product(Step::Driver)?,
            provider: self.read_product(Step::Provider)?,
            siw: Some(self.read_product(Step::Siw)?),
            interface: Interface::stock(self.cache)?,
            sources: Mirror::choose(self.cache, None)?.sources(self.cache, "arch=amd64")?,
            _in_use: in_use,
        })
    }
}
