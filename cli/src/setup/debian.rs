//! The Debian root, and the packages in it.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Step, apt::Access, job::Job, stage};
use crate::{
    assets,
    cache::{Cache, STAGE},
    host::needs::KEYRING,
    sandbox::{self, Sandbox},
};

/// The name and id of the guest's ordinary user.
pub(crate) const GUEST_USER: (&str, u32) = ("user", 1000);
/// What precedes the kernel's release in the record of the packages.
pub(super) const KERNEL_RECORD: &str = "kernel ";
/// The packages that have a kernel release after their name. The source package does not.
const KERNEL_PARTS: [&str; 3] = ["linux-binary-unsigned-", "linux-modules-", "linux-headers-"];

pub(super) const INSTALL: [&str; 3] = ["install", "--yes", "--no-install-recommends"];

/// Copies the root `$1` to the empty folder `$2`. dpkg replaces its own files below /usr by
/// renaming, and never writes to them, so the two roots can share those. They are nearly all of it.
const COPY_ROOT: &str = r#"cd "$1"; export LC_ALL=C
find . -mindepth 1 -maxdepth 1 ! -name usr -exec cp -a --reflink=auto -t "$2" {} +
cp -a --link usr "$2"
cat var/lib/dpkg/info/*.list | sed 's|^/||' | sort -u >"$2/owned"
find usr -type f | sort | comm -23 - "$2/owned" |
    xargs -r -d '\n' cp -a --reflink=auto --remove-destination --parents -t "$2"
rm "$2/owned""#;

/// `qemu-config/debian.toml`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Config {
    pub(super) suite: String,
    pub(super) kernel_series: String,
    packages: Vec<String>,
    backports: Vec<String>,
    pub(super) groups: BTreeMap<String, Vec<String>>,
}

impl Config {
    pub(super) fn load() -> Result<Self> {
        toml::from_str(assets::text("qemu-config/debian.toml")?)
            .context("qemu-config/debian.toml is wrong")
    }
}

/// Makes a minimal root. Returns its mirror.
pub(super) fn make_root(job: &mut Job<'_>, mirror: Option<&str>) -> Result<String> {
    let suite = Config::load()?.suite;
    let root = job.new_folder("root")?;
    let mut mmdebstrap = Access::of_host()?.mmdebstrap(&stage::temporary_folder(job.cache, "apt")?);
    mmdebstrap.args([
        "--mode=root",
        "--variant=apt",
        "--include=ca-certificates",
        "--keyring",
        KEYRING,
    ]);
    // The stage is synced before it is committed, so dpkg need not wait for the disk.
    mmdebstrap.arg("--dpkgopt=force-unsafe-io");
    job.run(mmdebstrap.arg(&suite).arg(&root).args(mirror))?;

    let sources = fs::read_to_string(root.join("etc/apt/sources.list"))
        .context("mmdebstrap wrote no sources.list")?;
    let line = sources.lines().find(|line| line.split_whitespace().any(|word| word == suite));
    let url = line.and_then(|line| line.split_whitespace().find(|word| word.contains(":/")));
    let url = url.context("the root's sources.list names no mirror")?;
    fs::write(
        root.join("etc/apt/sources.list.d/vhca.list"),
        format!("deb {url} {suite}-backports main\ndeb-src {url} {suite} main\n"),
    )?;
    assets::install(
        &root.join("usr/sbin/policy-rc.d"),
        b"#!/bin/sh\n# No package may start a service.\nexit 101\n",
    )?;
    Ok(mirror.unwrap_or(url).into())
}

/// Installs the packages and makes the guest's accounts. Returns the versions that matter.
pub(super) fn install_packages(job: &mut Job<'_>) -> Result<String> {
    let config = Config::load()?;
    let installer = Installer::new(job)?;
    let inside = |program| installer.run(program);

    job.run(inside("apt-get").args(["update", "--error-on=any"]))?;
    mend_dpkg(job, &inside)?;
    let source = format!("linux-source-{}", config.kernel_series);
    let names = job.output(inside("apt-cache").args(["pkgnames", "linux-"]))?;
    let series = names.lines().filter(|name| name.contains(&format!("-{}.", config.kernel_series)));
    let offers = job.output(inside("apt-cache").args(["madison", &source]).args(series))?;
    let (release, version) = newest_kernel(&offers, &source).with_context(|| {
        format!(
            "the mirror has no complete kernel {} for amd64; try a snapshot, with --mirror",
            config.kernel_series
        )
    })?;

    job.run(inside("apt-get").args(INSTALL).args(&config.packages))?;
    let kernel = KERNEL_PARTS.iter().map(|part| format!("{part}{release}")).chain([source]);
    let backports =
        config.backports.iter().map(|package| format!("{package}/{}-backports", config.suite));
    let mut apt = inside("apt-get");
    apt.args(INSTALL).arg(format!("--target-release={}-backports", config.suite));
    job.run(apt.args(backports).args(kernel.map(|package| format!("{package}={version}"))))?;
    job.run(inside("apt-get").arg("clean"))?;

    let (user, id) = GUEST_USER;
    if job.output(inside("id").arg(user)).is_err() {
        job.run(inside("useradd").args([
            "--create-home",
            "--shell=/bin/bash",
            &format!("--uid={id}"),
            user,
        ]))?;
    }
    for account in ["root", user] {
        job.run(inside("usermod").args(["--password=", account]))?;
    }
    job.run(inside("mkdir").args(["-p", "/opt/vhca"]))?;

    let format = "--showformat=${Package} ${Version}\n";
    let versions = job.output(inside("dpkg-query").args([
        "--show",
        format,
        "qemu-system-x86",
        "rdma-core",
        "rustc",
    ]))?;
    Ok(format!("{KERNEL_RECORD}{release}\nlinux {version}\n{versions}"))
}

/// Runs programs that change the staged root.
pub(super) struct Installer {
    root: PathBuf,
    access: Access,
    /// Where a first set-up keeps apt's downloads, so that a second try need not fetch them again.
    archives: Option<PathBuf>,
}

impl Installer {
    /// Stages a copy of the root, unless a new one is there.
    pub(super) fn new(job: &mut Job<'_>) -> Result<Self> {
        let (access, old) = (Access::of_host()?, job.cache.root());
        if !old.starts_with(job.cache.folder().join(STAGE)) {
            let new = job.new_folder("root")?;
            job.run(
                sandbox::as_confined_root("sh").args(["-ec", COPY_ROOT, "sh"]).args([old, new]),
            )?;
        }
        let archives = (!Step::Packages.has_result(job.cache)).then(|| archives(job.cache));
        Ok(Self { root: job.cache.root(), access, archives: archives.transpose()? })
    }

    /// Only `apt-get` reaches the mirror.
    pub(super) fn run(&self, program: &str) -> Command {
        let sandbox = Sandbox::writable(&self.root).env("DEBIAN_FRONTEND", "noninteractive");
        if program != "apt-get" {
            return sandbox.run(program);
        }
        let sandbox = match &self.archives {
            Some(archives) => sandbox.bind(archives, "/var/cache/apt/archives"),
            None => sandbox,
        };
        let mut apt = self.access.run(sandbox, program);
        apt.args(["-c", "/run/apt.conf"]);
        apt
    }
}

fn archives(cache: &Cache) -> Result<PathBuf> {
    let folder = cache.work_folder()?.join("archives");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// Finishes what an interrupted apt left half done.
fn mend_dpkg(job: &mut Job<'_>, inside: &impl Fn(&'static str) -> Command) -> Result<()> {
    // This fails if a package still lacks another, which the next command then installs.
    job.run(inside("dpkg").args(["--configure", "--pending"])).ok();
    let states = job.output(
        inside("dpkg-query").args(["--show", "--showformat=${db:Status-Eflag} ${Package}\n"]),
    )?;
    for half_unpacked in states.lines().filter_map(|line| line.strip_prefix("reinstreq ")) {
        job.run(inside("dpkg").args([
            "--remove",
            "--force-remove-reinstreq",
            "--force-depends",
            half_unpacked,
        ]))?;
    }
    job.run(inside("apt-get").args(INSTALL).arg("--fix-broken"))
}

/// The newest release in `apt-cache madison`'s list that has every package, and their version.
fn newest_kernel<'a>(offers: &'a str, source: &str) -> Option<(&'a str, &'a str)> {
    let offers: Vec<_> = offers
        .lines()
        .filter_map(|line| {
            let mut fields = line.split('|').map(str::trim);
            Some((fields.next()?, fields.next()?))
        })
        .collect();
    // apt lists a package's versions from the newest.
    offers.iter().filter(|offer| offer.0 == source).find_map(|&(_, version)| {
        let of_version =
            || offers.iter().filter(move |offer| offer.1 == version).map(|offer| offer.0);
        // The other flavours have a word before "-amd64", and lack Soft-RoCE or are real-time.
        let mut releases = of_version().filter_map(|name| name.strip_prefix(KERNEL_PARTS[0]));
        let release = releases.find(|release| {
            release.strip_suffix("-amd64").is_some_and(|stem| !stem.contains('-'))
        })?;
        let complete = KERNEL_PARTS
            .iter()
            .all(|part| of_version().any(|name| name.strip_prefix(part) == Some(release)));
        complete.then_some((release, version))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_configuration_loads() {
        assert!(Config::load().unwrap().packages.contains(&"perftest".into()));
    }

    #[test]
    fn a_newer_kernel_that_lacks_a_package_is_passed_over() {
        let offers = "\
            linux-source-9.1 | 9.1.3-1 | x\n linux-source-9.1 | 9.1.2-1 | x\n\
            linux-binary-unsigned-9.1.3+d-amd64 | 9.1.3-1 | x\n linux-headers-9.1.3+d-amd64 | 9.1.3-1 | x\n\
            linux-modules-9.1.3+d-cloud-amd64 | 9.1.3-1 | x\n\
            linux-binary-unsigned-9.1.2+d-cloud-amd64 | 9.1.2-1 | x\n\
            linux-binary-unsigned-9.1.2+d-amd64 | 9.1.2-1 | x\n linux-headers-9.1.2+d-amd64 | 9.1.2-1 | x\n\
            linux-modules-9.1.2+d-amd64 | 9.1.2-1 | x\n";
        assert_eq!(newest_kernel(offers, "linux-source-9.1"), Some(("9.1.2+d-amd64", "9.1.2-1")));
        assert_eq!(newest_kernel(offers, "linux-source-9.2"), None);
    }
}
