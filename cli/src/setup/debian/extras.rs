//! Packages that a user adds to the root.

use std::{collections::BTreeSet, fs};

use anyhow::Result;

use super::{Apt, Mirror, Versions, packages::is_installed};
use crate::{
    cache::Cache,
    setup::{job::Job, stage::Stage},
};

/// In the cache, the packages that the user has asked for, one on each line.
pub(crate) const STAMP: &str = "stamps/extras";

pub(crate) struct Extras(pub(crate) BTreeSet<String>);

impl Extras {
    pub(crate) fn of(cache: &Cache) -> Self {
        let list = fs::read_to_string(cache.path(STAMP)).unwrap_or_default();
        Self(list.lines().map(String::from).collect())
    }

    pub(super) fn contains(&self, package: &str) -> bool {
        self.0.contains(package)
    }

    /// The packages that the root of `cache` lacks.
    pub(crate) fn missing_from(&self, cache: &Cache) -> Vec<String> {
        self.0.iter().filter(|package| !is_installed(&cache.root(), package)).cloned().collect()
    }

    /// Adds these packages to the staged list, and commits the stage.
    pub(crate) fn commit(mut self, stage: &Stage) -> Result<()> {
        self.0.extend(Self::of(&stage.cache).0);
        stage.write(STAMP, &self.0.iter().map(|name| format!("{name}\n")).collect::<String>())?;
        stage.commit()
    }
}

/// Installs `packages` into the staged root, whose pinned `versions` stay.
pub(crate) fn install_extras(
    job: &mut Job<'_>,
    mirror: &Mirror,
    versions: &Versions,
    mut packages: Vec<String>,
) -> Result<()> {
    let apt = Apt::open(job, mirror)?;
    packages.push("--no-remove".into());
    apt.pin(job, versions)?;
    apt.locate(job, versions, &packages)?;
    apt.change(job, r#"apt-get install "$@""#, &packages)
}
