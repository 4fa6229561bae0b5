//! Installing the packages of `debian.toml`.

use std::path::Path;

use anyhow::{Context, Result};

use super::{Apt, Config, Extras, Mirror, Versions};
use crate::{progress::say, setup::job::Job, signals};

/// The guest's ordinary user.
pub(crate) const GUEST_USER: &str = "user";
pub(crate) const GUEST_UID: u32 = 1000;

/// Brings the staged root to the `wanted` versions, and makes the guest's accounts. `old` has the
/// versions before the change. Returns the versions that were installed.
pub(crate) fn install_packages(
    job: &mut Job<'_>,
    mirror: &Mirror,
    old: Option<Versions>,
    wanted: Versions,
) -> Result<Versions> {
    let config = Config::load()?;
    let apt = Apt::open(job, mirror)?;
    let versions = locate_or_replace(job, &apt, &config, wanted)?;
    apt.pin(job, &versions)?;

    let stable: Vec<_> = config.packages.iter().map(|name| versions.request(name)).collect();
    let backports = config.backports.iter().chain(&config.kernel.packages);
    let backports: Vec<_> = backports.map(|name| versions.request(name)).collect();
    let kernel_parts = || config.kernel.packages.iter().chain(&config.kernel.tools);
    let outdated = old.iter().flat_map(|old| kernel_parts().map(|part| old.fill(part)));
    let outdated: Vec<_> = outdated
        .filter(|name| is_installed(&job.cache.root(), name))
        .filter(|name| kernel_parts().all(|part| versions.fill(part) != *name))
        .collect();

    let script = format!(
        r#"apt-get "$@" install {stable}
apt-get "$@" install --target-release={suite} {backports}
apt-get "$@" dist-upgrade --no-remove
apt-get autoremove --purge {outdated}
id {GUEST_USER} 2>/dev/null || useradd --create-home --shell=/bin/bash --uid={GUEST_UID} {GUEST_USER}
for account in root {GUEST_USER}; do usermod --password= $account; done
mkdir -p /opt/vhca"#,
        stable = stable.join(" "),
        suite = config.backports_suite(),
        backports = backports.join(" "),
        outdated = outdated.join(" "),
    );
    apt.change(job, &script, &filters(&config))?;
    Ok(versions)
}

/// Finds the `wanted` versions on the mirror or in their snapshot. If neither can supply them, a
/// set-up of the newest versions is better than none.
fn locate_or_replace(
    job: &mut Job<'_>,
    apt: &Apt,
    config: &Config,
    wanted: Versions,
) -> Result<Versions> {
    let pinned = wanted.packages.keys().chain(&config.kernel.packages).chain(&config.kernel.tools);
    let mut arguments: Vec<_> = pinned.map(|name| wanted.request(name)).collect();
    arguments.push(format!("--target-release={}", config.backports_suite()));
    apt.pin(job, &wanted)?;
    let Err(problem) = apt.locate(job, &wanted, &arguments) else { return Ok(wanted) };
    signals::check()?;

    apt.reset(job)?;
    let newest = Versions::newest(job, apt, Some(wanted.series())).map_err(|error| {
        problem.context(format!("{error:#}, and the snapshot {} fails", wanted.snapshot))
    })?;
    say(format_args!(
        "the mirror has dropped a version that vhca was tested with, and the snapshot {} cannot supply it; \
         taking the newest packages, with the kernel {}",
        wanted.snapshot, newest.kernel
    ));
    Ok(newest)
}

/// Adds what a build of the driver or the provider needs to the staged root.
pub(crate) fn install_tools(job: &mut Job<'_>, mirror: &Mirror, versions: &Versions) -> Result<()> {
    let config = Config::load()?;
    let apt = Apt::open(job, mirror)?;
    let [tools, kernel] = [&config.tools, &config.kernel.tools]
        .map(|names| names.iter().map(|name| versions.request(name)).collect::<Vec<_>>());
    let release = format!("--target-release={}", config.backports_suite());
    apt.pin(job, versions)?;
    apt.locate(job, versions, &[&tools[..], &kernel, std::slice::from_ref(&release)].concat())
        .with_context(|| {
            format!(
                "neither the mirror nor the snapshot {} has the tools for the kernel {}; \
             `vhca setup --update` moves to a kernel that the mirror has",
                versions.snapshot, versions.kernel
            )
        })?;
    let script = format!(
        "apt-get \"$@\" install {}\napt-get \"$@\" install {release} {}",
        tools.join(" "),
        kernel.join(" ")
    );
    apt.change(job, &script, &filters(&config))
}

/// Takes the tools out of the staged root, except those that the user's packages need.
pub(crate) fn remove_tools(job: &mut Job<'_>, versions: &Versions) -> Result<()> {
    let extras = Extras::of(job.cache);
    let mut tools = Config::load()?.all_tools(versions);
    tools.retain(|name| is_installed(&job.cache.root(), name) && !extras.contains(name));
    if tools.is_empty() {
        return Ok(());
    }
    Apt::offline(job)?.change(job, "apt-mark auto \"$@\"\napt-get autoremove --purge", &tools)
}

/// The arguments with which apt passes `dpkg_filters` on.
fn filters(config: &Config) -> Vec<String> {
    config.dpkg_filters.iter().map(|filter| format!("-oDPkg::Options::={filter}")).collect()
}

pub(super) fn is_installed(root: &Path, package: &str) -> bool {
    ["", ":amd64"]
        .iter()
        .any(|arch| root.join(format!("var/lib/dpkg/info/{package}{arch}.list")).exists())
}
