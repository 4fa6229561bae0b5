//! Set-up: the Debian root, and the driver and the provider that are built in it.

mod apt;
mod boot;
mod builds;
mod components;
mod debian;
mod extras;
mod job;
mod own_kernel;
mod own_root;
mod rdma_core;
mod scratch;
mod scrub;
mod sources;
mod stage;
mod steps;
mod toolchain;

use std::path::{Path, PathBuf};

use anyhow::Result;

use self::components::{DRIVER, PROVIDER};
pub(crate) use self::{
    apt::MIRROR_VARIABLE,
    components::Recipe,
    debian::GUEST_USER,
    extras::add_packages,
    job::CACHE,
    own_kernel::OwnKernel,
    own_root::{OwnRoot, USUAL_SETTINGS},
    rdma_core::Interface,
    sources::Sources,
    steps::Step,
};
use crate::{
    cache::{Cache, Claim, Lock},
    credentials,
    host::needs,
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

/// The series of Linux that the driver is written for.
pub(crate) fn kernel_series() -> Result<String> {
    Ok(debian::Config::load()?.kernel_series)
}

pub(crate) struct Setup<'a> {
    cache: &'a Cache,
    /// Without its password, which apt gets from the environment.
    mirror: Option<String>,
}

impl<'a> Setup<'a> {
    pub(crate) fn new(cache: &'a Cache, mirror: Option<String>) -> Self {
        Self {
            cache,
            mirror: mirror
                .or_else(|| std::env::var(MIRROR_VARIABLE).ok())
                .filter(|mirror| !mirror.is_empty())
                .map(|mirror| credentials::strip(&mirror)),
        }
    }

    /// Sees to the packages and the rights that the host needs for the next steps.
    pub(crate) fn supply_host(&self) -> Result<()> {
        needs::supply(self.record(Step::Root).is_none())
    }

    /// Runs the steps that are not up to date.
    pub(crate) fn ensure(&self) -> Result<Installation> {
        loop {
            self.supply_host()?;
            let in_use = self.cache.lock(Claim::UseRoot)?;
            stage::recover(self.cache)?;
            scrub::scrub(self.cache)?;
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
            self.catch_up()?;
        }
    }

    /// The same, with the user's own kernel or driver in place of ours.
    pub(crate) fn ensure_for(
        &self,
        kernel: Option<&Path>,
        driver: Option<&Path>,
        gdb: bool,
    ) -> Result<Installation> {
        let kernel = kernel.map(OwnKernel::open).transpose()?;
        let tools = [("kernel", kernel.as_ref().is_some_and(OwnKernel::is_llvm)), ("gdb", gdb)];
        let tools: Vec<_> = tools.iter().filter(|tool| tool.1).map(|tool| tool.0.into()).collect();
        if !tools.is_empty() {
            drop(self.ensure()?);
            add_packages(self.cache, &tools)?;
        }
        let mut installation = self.ensure()?;
        if let Some(kernel) = &kernel {
            let rustc = self.record(Step::Kernel).unwrap_or_default();
            driver.map_or_else(|| kernel.require_rust(&rustc), |_| Ok(()))?;
            let _alone = self.cache.lock(Claim::SetUp)?;
            installation.boot = kernel.boot_folder(self.cache)?;
        }
        if kernel.is_some() || driver.is_some() || gdb {
            let sources = Sources { checkout: None, driver: driver.map(Path::to_owned) };
            installation.driver = self.build_driver(&Recipe {
                sources,
                kernel: kernel.as_ref(),
                ..Recipe::default()
            })?;
        }
        Ok(installation)
    }
}
