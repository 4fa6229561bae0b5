//! `vhca setup --with`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::{
    Goal, Setup, Step,
    debian::{self, Apt, Config, Extras},
    job::Job,
    stage::Stage,
};
use crate::{
    cache::Claim,
    host::needs::{self, Task},
};

/// The groups that come with the tools for building a driver.
const GROUPS_WITH_TOOLS: [&str; 2] = ["driver", "kernel"];

impl Setup<'_> {
    /// Sets up, and installs those of these groups and packages that the root lacks.
    pub(crate) fn add_packages(&self, names: &[String]) -> Result<()> {
        let groups = Config::load()?.groups;
        let members = |name| groups.get(name).map_or(std::slice::from_ref(name), Vec::as_slice);
        let wanted = Extras(names.iter().flat_map(members).cloned().collect());
        let needs_tools = names.iter().any(|name| GROUPS_WITH_TOOLS.contains(&name.as_str()));

        // A first set-up stops after its first step for the check, since the others take minutes.
        let has_packages = Step::Packages.has_result(self.cache);
        let in_use = self.reach(if has_packages { Goal::Run } else { Goal::Apt })?;
        self.check_names(&wanted.missing_from(self.cache))?;
        drop(in_use);
        let in_use = self.reach(if needs_tools { Goal::Build } else { Goal::Run })?;

        let missing = wanted.missing_from(self.cache);
        if missing.is_empty() {
            if wanted.0.is_subset(&Extras::of(self.cache).0) {
                return Ok(());
            }
            let _alone = self.cache.lock(Claim::SetUp)?;
            return wanted.commit(&Stage::begin(self.cache)?);
        }
        drop(in_use);
        let _locks = self.cache.lock_all(|| true)?;
        let stage = Stage::begin(self.cache)?;
        let mut job =
            Job::start(&stage.cache, "extras", &format!("installing {}", names.join(", ")))?;
        debian::install_extras(&mut job, &self.mirror()?, &self.versions()?, missing)
            .with_context(|| format!("cannot add {}", names.join(", ")))?;
        wanted.commit(&stage)?;
        job.finish();
        Ok(())
    }

    /// Fails if the mirror does not know one of `packages`. Guests may be running meanwhile.
    fn check_names(&self, packages: &[String]) -> Result<()> {
        if packages.is_empty() {
            return Ok(());
        }
        needs::supply(Task::Install)?;
        let _alone = self.cache.lock(Claim::SetUp)?;
        let mut job = Job::start(self.cache, "extras", "looking the packages up")?;
        let apt = Apt::open(&mut job, &self.mirror()?)?;
        let known = job.output(apt.query("apt-cache")?.args(["pkgnames", "--all-names"]))?;
        let known: BTreeSet<_> = known.lines().collect();
        if let Some(unknown) = packages.iter().find(|name| !known.contains(name.as_str())) {
            let groups: Vec<_> = Config::load()?.groups.into_keys().collect();
            bail!(
                "--with {unknown}: Debian has no such package, and the groups are {}",
                groups.join(", ")
            );
        }
        Ok(())
    }
}
