//! Packages that a user adds to the root.

use std::{fs, path::Path};

use anyhow::{Context, Result};

use super::{
    Step,
    debian::{Config, INSTALL, as_installer},
    job::Job,
};
use crate::cache::Cache;

/// Installs those of these groups and packages that a finished root lacks.
pub(crate) fn add_packages(cache: &Cache, names: &[String]) -> Result<()> {
    let (groups, root) = (Config::load()?.groups, cache.root());
    let missing: Vec<_> = names
        .iter()
        .flat_map(|name| groups.get(name).map_or(std::slice::from_ref(name), Vec::as_slice))
        .filter(|package| !is_installed(&root, package))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let _locks = cache.lock_all(|| true)?;
    let mut job = Job::start(cache, "extras", &format!("installing {}", names.join(", ")))?;
    let install = |options: &[&str]| {
        let mut apt = as_installer(&root, "apt-get");
        // Without the second option apt takes an unknown name for a regular expression.
        apt.args(INSTALL).args(["--no-remove", "-oAPT::Cmd::Pattern-Only=true"]);
        apt.args(options).args(&missing);
        apt
    };
    job.run(as_installer(&root, "apt-get").args(["update", "--error-on=any"]))?;
    job.run(&mut install(&["--download-only"]))
        .with_context(|| format!("cannot add {}", names.join(", ")))?;
    // If dpkg is interrupted, the step for the packages runs again and mends the root.
    let stamp = cache.file_in("stamps", Step::Packages.name())?;
    let aside = stamp.with_extension("new");
    fs::rename(&stamp, &aside)?;
    job.run(&mut install(&[]))?;
    job.run(as_installer(&root, "apt-get").arg("clean"))?;
    rustix::fs::syncfs(fs::File::open(&aside)?)?;
    fs::rename(aside, stamp)?;
    job.finish();
    Ok(())
}

fn is_installed(root: &Path, package: &str) -> bool {
    ["", ":amd64"]
        .iter()
        .any(|arch| root.join(format!("var/lib/dpkg/info/{package}{arch}.list")).exists())
}
