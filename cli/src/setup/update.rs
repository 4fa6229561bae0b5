//! `vhca setup --update`.

use anyhow::{Context, Result};

use super::{
    Goal, Installation, Setup, Step,
    debian::{Apt, Versions},
    job::Job,
    stage::Stage,
};
use crate::{
    cache::Claim,
    host::needs::{self, Task},
    progress::say,
};

impl Setup<'_> {
    /// Moves to the mirror's newest packages, if the driver builds for them and `try_out` succeeds.
    pub(crate) fn update(&self, try_out: impl FnOnce(Installation) -> Result<()>) -> Result<()> {
        let Some(newest) = self.find_update()? else {
            say("the mirror has nothing newer");
            return Ok(());
        };
        let _locks = self.cache.lock_all(|| true)?;
        let stage = Stage::begin(self.cache)?;
        let staged = Setup { wanted: Some(newest), ..self.on(&stage) };
        let attempt = || {
            staged.run(&stage, Step::Packages, Step::Packages.title())?;
            staged.run_pending(&stage, Goal::Run, false)?;
            try_out(staged.installation(None)?)
        };
        attempt().context("the update is undone, and the set-up is as it was")?;
        stage.commit()?;
        say(format_args!(
            "updated to these versions:\n{}",
            self.versions()?.to_string().trim_end()
        ));
        Ok(())
    }

    /// The newest versions, unless no package of the root would change. Guests may be running.
    fn find_update(&self) -> Result<Option<Versions>> {
        needs::supply(Task::Install)?;
        let _in_use = self.reach(Goal::Apt)?;
        let _alone = self.cache.lock(Claim::SetUp)?;
        let mut job = Job::start(self.cache, "update", "looking for newer packages")?;
        let apt = Apt::open(&mut job, &self.mirror()?)?;
        let newest = Versions::newest(&job, &apt, None)?;
        let upgrade = job.output(apt.query("apt-get")?.args(["upgrade", "--simulate"]))?;
        let has_fixes = upgrade.lines().any(|line| line.starts_with("Inst "));
        // A set-up that cannot be finished with its own versions needs the update most.
        let old = self.versions().ok().filter(|_| self.pending(Goal::Run).is_empty());
        let is_newer = old.is_none_or(|old| {
            !newest.has_older_kernel_than(&old) && (has_fixes || newest.differ_from(&old))
        });
        Ok(is_newer.then_some(newest))
    }
}
