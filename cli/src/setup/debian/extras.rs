//! Packages that a user adds to the root.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result, bail};

use super::{Apt, Config, packages::is_installed};
use crate::{
    cache::{Cache, Claim},
    host::needs::{self, Task},
    setup::{Goal, Setup, Step, job::Job, stage::Stage},
};

/// In the cache, the packages that the user has asked for, one on each line.
pub(crate) const STAMP: &str = "stamps/extras";
/// The groups that come with the tools for building a driver.
const GROUPS_WITH_TOOLS: [&str; 2] = ["driver", "kernel"];

pub(crate) struct Extras(BTreeSet<String>);

impl Extras {
    pub(crate) fn of(cache: &Cache) -> Self {
        let list = fs::read_to_string(cache.path(STAMP)).unwrap_or_default();
        Self(list.lines().map(String::from).collect())
    }

    pub(super) fn contains(&self, package: &str) -> bool {
        self.0.contains(package)
    }

    /// Those that the root of `cache` lacks.
    pub(crate) fn missing_from(&self, cache: &Cache) -> Vec<String> {
        self.0.iter().filter(|package| !is_installed(&cache.root(), package)).cloned().collect()
    }
}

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
            return commit_with(&Stage::begin(self.cache)?, wanted);
        }
        drop(in_use);
        let _locks = self.cache.lock_all(|| true)?;
        let stage = Stage::begin(self.cache)?;
        let mut job =
            Job::start(&stage.cache, "extras", &format!("installing {}", names.join(", ")))?;
        self.install(&mut job, missing)
            .with_context(|| format!("cannot add {}", names.join(", ")))?;
        commit_with(&stage, wanted)?;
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

    fn install(&self, job: &mut Job<'_>, mut arguments: Vec<String>) -> Result<()> {
        let versions = self.versions()?;
        let apt = Apt::open(job, &self.mirror()?)?;
        arguments.push("--no-remove".into());
        apt.pin(job, &versions)?;
        apt.locate(job, &versions, &arguments)?;
        apt.change(job, r#"apt-get install "$@""#, &arguments)
    }
}

fn commit_with(stage: &Stage, Extras(mut packages): Extras) -> Result<()> {
    packages.extend(Extras::of(&stage.cache).0);
    stage.write(STAMP, &packages.iter().map(|name| format!("{name}\n")).collect::<String>())?;
    stage.commit()
}
