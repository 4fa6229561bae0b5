//! Packages that a user adds to the root.

use std::path::Path;

use anyhow::{Context, Result};

use super::{
    debian::{Config, INSTALL, Installer},
    job::Job,
    stage::Stage,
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
    let stage = Stage::begin(cache)?;
    let mut job = Job::start(&stage.cache, "extras", &format!("installing {}", names.join(", ")))?;
    let installer = Installer::new(&mut job)?;
    let mut install = installer.run("apt-get");
    // Without the second option apt takes an unknown name for a regular expression.
    install.args(INSTALL).args(["--no-remove", "-oAPT::Cmd::Pattern-Only=true"]).args(&missing);
    job.run(installer.run("apt-get").args(["update", "--error-on=any"]))?;
    job.run(&mut install).with_context(|| format!("cannot add {}", names.join(", ")))?;
    job.run(installer.run("apt-get").arg("clean"))?;
    stage.commit()?;
    job.finish();
    Ok(())
}

fn is_installed(root: &Path, package: &str) -> bool {
    ["", ":amd64"]
        .iter()
        .any(|arch| root.join(format!("var/lib/dpkg/info/{package}{arch}.list")).exists())
}
