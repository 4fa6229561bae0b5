//! Building the driver and the provider with the tools of a finished set-up.

use std::thread;

use anyhow::{Result, anyhow, ensure};

use super::{
    Built, Goal, Interface, OwnRoot, Recipe, Setup, Step,
    components::{Component, DRIVER, PROVIDER},
    job::Job,
    stage::Stage,
};
use crate::cache::Claim;

impl Setup<'_> {
    /// Builds the driver with the tools of a finished set-up.
    pub(super) fn build_driver(&self, recipe: &Recipe<'_>) -> Result<Built> {
        let _alone = self.cache.lock(Claim::SetUp)?;
        self.build(
            Job::start(self.cache, Step::Driver.name(), Step::Driver.title())?,
            &DRIVER,
            recipe,
        )
    }

    /// Builds the provider for the user's own root.
    pub(crate) fn build_provider_for(&self, root: &OwnRoot) -> Result<(Built, Interface)> {
        let _in_use = self.reach(Goal::Build)?;
        let _alone = self.cache.lock(Claim::SetUp)?;
        let stage = Stage::begin(self.cache)?;
        let mut job = Job::start(&stage.cache, "own-root", Step::Provider.title())?;
        let interface = root.prepare(&mut job)?;
        let recipe = Recipe { is_for_own_root: true, ..Recipe::default() };
        let provider = self.build(job, &PROVIDER, &recipe)?;
        stage.commit()?;
        Ok((provider, interface))
    }

    /// Builds the driver and the provider side by side, since neither keeps two cores busy.
    pub(crate) fn build_both(&self, recipe: &Recipe<'_>) -> Result<[Built; 2]> {
        let _alone = self.cache.lock(Claim::SetUp)?;
        let driver = Job::start(self.cache, Step::Driver.name(), Step::Driver.title())?;
        let provider = Job::beside(self.cache, Step::Provider.name(), Step::Provider.title())?;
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
        let _in_use = self.reach(Goal::Build)?;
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
        ensure!(
            [Step::Tools, Step::Kernel].iter().all(|&step| self.record(step).is_some()),
            "the set-up lacks the tools that build the driver; run `vhca down`, then `vhca setup --with driver`"
        );
        component.build(job, &self.key(Step::Kernel).unwrap_or_default(), &self.versions()?, recipe)
    }
}
