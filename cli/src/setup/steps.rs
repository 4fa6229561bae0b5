//! The chain of steps, each run only if what it depends on has changed.
//!
//! Steps build on the [stage](super::stage), which is committed when the last has finished. So a
//! set-up that worked is never left with a new root and an old kernel. The driver and the provider
//! are kept under a digest of their sources, so that several versions of vhca can share a cache.

use std::{fs, io::Write};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use super::{
    Built, Recipe, Setup, boot,
    components::{Component, DRIVER, PROVIDER},
    debian::{self, Config, EXTRAS_STAMP, Versions},
    job::Job,
    rdma_core, siw,
    stage::{self, Stage},
    toolchain,
};
use crate::{
    assets,
    cache::{self, Cache, Claim},
    host::resources,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Root,
    Packages,
    Boot,
    RdmaCore,
    Tools,
    Kernel,
    Driver,
    Provider,
    Siw,
}

/// What a command needs of the set-up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Goal {
    /// A root whose apt can look packages up.
    Apt,
    /// All that guests need.
    Run,
    /// All that guests need, and the tools to build a driver or a provider.
    Build,
}

impl Step {
    pub(crate) const ALL: [Self; 9] = [
        Self::Root,
        Self::Packages,
        Self::Boot,
        Self::RdmaCore,
        Self::Tools,
        Self::Kernel,
        Self::Driver,
        Self::Provider,
        Self::Siw,
    ];

    pub(crate) fn name(self) -> &'static str {
        self.facts().0
    }

    pub(super) fn title(self) -> &'static str {
        self.facts().1
    }

    /// The step's name, its title, and the disk space that it takes at its peak, in MiB.
    fn facts(self) -> (&'static str, &'static str, u64) {
        match self {
            Self::Root => ("root", "making the Debian root", 150),
            Self::Packages => ("packages", "installing QEMU, the kernel and rdma-core", 950),
            Self::Boot => ("boot", "unpacking the kernel for a quick boot", 80),
            Self::RdmaCore => ("rdma-core", "preparing rdma-core's headers", 50),
            Self::Tools => ("tools", "installing the tools that build the driver", 1300),
            Self::Kernel => ("kernel", "building the kernel's Rust crates", 200),
            Self::Driver => ("driver", "building the driver", 50),
            Self::Provider => ("provider", "building the provider", 50),
            Self::Siw => ("siw", "building Linux's siw", 20),
        }
    }

    /// The cache's file that records the step's last run. While that is empty, the step is pending.
    pub(super) fn stamp(self) -> String {
        format!("stamps/{}", self.name())
    }

    /// Whether the cache has a result of the step, up to date or not, apart from the stage.
    pub(super) fn has_result(self, cache: &Cache) -> bool {
        fs::metadata(cache.folder().join(self.stamp())).is_ok_and(|stamp| stamp.len() > 0)
    }

    /// Whether the step changes files that running guests use.
    fn changes_root(self) -> bool {
        matches!(self, Self::Root | Self::Packages | Self::Boot | Self::Tools)
    }

    /// The file that the step builds, if it is kept under a digest.
    pub(super) fn product(self) -> Option<&'static str> {
        let of_component = self.component().map(|component| component.product);
        of_component.or((self == Self::Siw).then_some(siw::PRODUCT))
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
        if step.product().is_some() {
            return self.cache.path(&self.product_name(step)).exists().then_some(key);
        }
        self.stamp_of(step).filter(|(old_key, _)| *old_key == key).map(|(_, record)| record)
    }

    /// The key and the record of a step's last run.
    fn stamp_of(&self, step: Step) -> Option<(String, String)> {
        let stamp = fs::read_to_string(self.cache.path(&step.stamp())).ok()?;
        stamp.split_once('\n').map(|(key, record)| (key.into(), record.into()))
    }

    /// The versions of the packages, once they are up to date.
    pub(super) fn versions(&self) -> Result<Versions> {
        let record =
            self.record(Step::Packages).context("the set-up is out of date; run `vhca setup`")?;
        Ok(toml::from_str(&record)?)
    }

    /// A digest of all that a step depends on, once the steps before it are up to date.
    pub(super) fn key(&self, step: Step) -> Option<String> {
        let config = Config::load().ok()?;
        let digest = |sources: &[&str], packages: &[&str]| {
            let versions = self.versions().ok()?;
            let of_packages: Vec<_> =
                packages.iter().map(|&name| versions.packages.get(name)).collect();
            Some(assets::digest(sources, &format!("{} {of_packages:?}", versions.linux)))
        };
        match step {
            Step::Root => Some(format!("{} with one owner", config.suite)),
            Step::Packages => self.record(Step::Root).map(|_| config.digest()),
            Step::Boot => Some(format!(
                "{} {}",
                digest(&[boot::INIT], &[])?,
                config.kernel.boot_modules.join(" ")
            )),
            Step::RdmaCore => self.versions().ok()?.packages.remove("rdma-core"),
            Step::Tools => {
                let tools = config.all_tools(&self.versions().ok()?).join(" ");
                Some(assets::digest(&[], &(digest(&[], &["rustc", "bindgen"])? + &tools)))
            }
            Step::Kernel => digest(&[toolchain::SCRIPT], &["rustc", "bindgen"]),
            Step::Driver => digest(DRIVER.sources, &["rustc", "bindgen"]),
            Step::Siw => digest(&[], &[]),
            Step::Provider => digest(PROVIDER.sources, &["rustc", "bindgen", "rdma-core"]),
        }
    }

    /// The steps that `goal` needs and that are not up to date, in their order.
    pub(crate) fn pending(&self, goal: Goal) -> Vec<Step> {
        let mut steps = Vec::from(Step::ALL);
        steps.retain(|&step| self.record(step).is_none());
        let builds = goal == Goal::Build || steps.iter().any(|step| step.product().is_some());
        steps.retain(|step| match step {
            Step::Root => true,
            _ if goal == Goal::Apt => false,
            Step::Tools | Step::Kernel => builds,
            _ => true,
        });
        steps
    }

    /// Runs the pending steps, or returns early if other locks turn out to be needed.
    pub(super) fn catch_up(&self, goal: Goal) -> Result<()> {
        let changes_root = || self.pending(goal).into_iter().any(Step::changes_root);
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
        if self.record(Step::Root).is_none() {
            self.forget_old_work()?;
        }
        self.on(&stage).run_pending(&stage, goal, true)?;
        stage.commit()
    }

    /// Deletes the logs and the builds that were made with a root that is being replaced.
    pub(super) fn forget_old_work(&self) -> Result<()> {
        ["logs", "work"].iter().try_for_each(|name| cache::remove(&self.cache.folder().join(name)))
    }

    /// Runs the pending steps on `stage`. With `keeps_first_results`, each step is committed at once in
    /// case the next fails, until a step would replace an older result.
    pub(super) fn run_pending(
        &self,
        stage: &Stage,
        goal: Goal,
        mut keeps_first_results: bool,
    ) -> Result<()> {
        let needed = ByteSize::mib(self.pending(goal).iter().map(|step| step.facts().2).sum());
        resources::require_disk(self.cache.folder(), needed)?;
        for (number, step) in (1..).zip(Step::ALL) {
            if self.pending(goal).contains(&step) {
                self.run(stage, step, &format!("[{number}/{}] {}", Step::ALL.len(), step.title()))?;
                // Versions that stand in for the pinned ones are kept only once the driver builds.
                let pins = Config::load()?.pins;
                let is_untested = self.versions().is_ok_and(|versions| versions.differ_from(&pins));
                keeps_first_results &= !step.has_result(self.cache) && !is_untested;
                if keeps_first_results {
                    stage.commit()?;
                }
            }
        }
        ensure!(self.pending(goal).is_empty(), "the set-up is incomplete after its last step");
        Ok(())
    }

    pub(super) fn run(&self, stage: &Stage, step: Step, title: &str) -> Result<()> {
        let mut job = Job::start(self.cache, step.name(), title)?;
        let record = match step {
            Step::Root => {
                [Step::Packages, Step::Tools]
                    .iter()
                    .try_for_each(|step| stage.write(&step.stamp(), ""))?;
                stage.write(EXTRAS_STAMP, "")?;
                debian::make_root(&mut job, &self.mirror()?)?
            }
            Step::Packages => {
                let old = self.stamp_of(step).and_then(|(_, record)| toml::from_str(&record).ok());
                let wanted = self.wanted.clone().unwrap_or(Config::load()?.pins);
                debian::install_packages(&mut job, &self.mirror()?, old, wanted)?.to_string()
            }
            Step::Boot => boot::unpack(&mut job, &self.versions()?).with_context(|| {
                format!("cannot unpack the kernel in {}", self.cache.folder().display())
            })?,
            Step::RdmaCore => {
                rdma_core::prepare_stock(&mut job, &self.mirror()?, &self.versions()?)?
            }
            Step::Tools => {
                let versions = self.versions()?;
                debian::install_tools(&mut job, &self.mirror()?, &versions)?;
                versions.kernel
            }
            Step::Kernel => toolchain::build_kernel_crates(&mut job, &self.versions()?)?,
            Step::Driver | Step::Provider | Step::Siw => String::new(),
        };
        match step.product() {
            Some(product) => {
                let bytes = match step.component() {
                    Some(component) => self.make(&mut job, component, &Recipe::default())?.stripped,
                    None => siw::build(&mut job, &self.versions()?)?,
                };
                self.keep(&self.product_name(step), &bytes)
                    .with_context(|| format!("cannot write {product} to the cache"))?;
            }
            None => stage.write(
                &step.stamp(),
                &format!("{}\n{record}", self.key(step).unwrap_or_default()),
            )?,
        }
        job.finish();
        Ok(())
    }

    /// A product has a name of its own, so it displaces nothing and needs no stage.
    pub(super) fn keep(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let new = self.cache.file_in("built", "new")?;
        let mut file = fs::File::create(&new)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        Ok(fs::rename(new, self.cache.folder().join(name))?)
    }

    pub(super) fn read_product(&self, step: Step) -> Result<Built> {
        let stripped = fs::read(self.cache.path(&self.product_name(step)))?;
        Ok(Built { stripped, with_symbols: Vec::new() })
    }

    /// Where in the cache the file is that the step `Driver`, `Provider` or `Siw` builds.
    pub(super) fn product_name(&self, step: Step) -> String {
        let product = step.product().unwrap_or_default();
        format!("built/{}-{product}", self.key(step).unwrap_or_default())
    }
}
