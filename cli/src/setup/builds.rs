//! Building the driver and the provider with the tools of a finished set-up.

use std::thread;

use anyhow::{Context, Result, anyhow};

use super::{
    Built, Interface, OwnRoot, Recipe, Setup, Step,
    components::{Component, DRIVER, PROVIDER},
    job::Job,
    stage::Stage,
};
use crate::cache::Claim;

impl Setup<'_> {
    /// Builds the driver with the tools of a finished set-up.
    pub(super) fn build_driver(&self, recipe: &Recipe<'_>) -> Result<Built> {
        let _alone = self.cache.lock(Claim::SetUp)?;
        let (name, title, _) = Step::Driver.facts();
        self.build(Job::start(self.cache, name, title)?, &DRIVER, recipe)
    }

    /// Builds the provider for the user's own root, with the tools of a finished set-up.
    pub(crate) fn build_provider_for(&self, root: &OwnRoot) -> Result<(Built, Interface)> {
        let _alone = self.cache.lock(Claim::SetUp)?;
        let stage = Stage::begin(self.cache)?;
        let mut job = Job::start(&stage.cache, "own-root", Step::Provider.facts().1)?;
        let interface = root.prepare(&mut job)?;
        let recipe = Recipe { is_for_own_root: true, ..Recipe::default() };
        let provider = self.build(job, &PROVIDER, &recipe)?;
        stage.commit()?;
        Ok((provider, interface))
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
        let built = self.make(&mut job, component, recipe)?;
        job.finish();
        Ok(built)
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

    pub(super) fn make(
        &self,
        job: &mut Job<'_>,
        component: &Component,
        recipe: &Recipe<'_>,
    ) -> Result<Built> {
        let toolchain =
            self.key(Step::Kernel).context("the set-up is out of date; run `vhca setup`")?;
        component.build(job, (&toolchain, &self.kernel_release()), recipe)
    }
}
