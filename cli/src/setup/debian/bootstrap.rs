//! The minimal root, made on a host that may have neither apt nor dpkg.
//!
//! debootstrap knows Debian's mirror, and fetches and checks the packages. Its own installation
//! would need root, so the packages are unpacked here, and then installed by their own dpkg.

use std::{
    fs::{self, File},
    io::BufReader,
    path::Path,
};

use anyhow::{Context, Result, bail};
use lzma_rust2::XzReader;

use super::{Access, Config, Mirror, mirror, root};
use crate::{
    assets,
    host::needs,
    sandbox::Sandbox,
    setup::{job::Job, stage},
    signals,
};

/// dpkg installs those files below these folders that `dpkg_filters` lets through.
const FILTERED: [&str; 4] =
    ["./usr/share/doc", "./usr/share/info", "./usr/share/locale", "./usr/share/man"];
const FILES: [(&str, &str); 6] = [
    (root::OWNERS, ""),
    ("var/lib/dpkg/status", ""),
    // These two files are mount points for the host's files.
    ("etc/hosts", ""),
    ("etc/resolv.conf", ""),
    // The stage is synced before it is committed, so dpkg need not wait for the disk.
    ("etc/dpkg/dpkg.cfg.d/vhca", "force-unsafe-io\n"),
    ("usr/sbin/policy-rc.d", "#!/bin/sh\n# No package may start a service.\nexit 101\n"),
];
/// base-passwd goes first, since other packages name its accounts.
const INSTALL: &str = r#"dpkg --install --force-depends "$@" /run/packages/base-passwd_*.deb
dpkg --install --force-depends "$@" /run/packages/*.deb"#;

/// Stages a minimal root. Returns its suite.
pub(crate) fn make_root(job: &mut Job<'_>, mirror: &Mirror) -> Result<String> {
    let config = Config::load()?;
    let downloads = stage::temporary_folder(job.cache, "debootstrap")?;
    let debootstrap = needs::find_program("debootstrap").context("debootstrap is missing")?;
    // debootstrap cannot work in a folder with a space in its path.
    let sandbox = Sandbox::of_host()?.tmpfs("/tmp").env("TMPDIR", "/tmp");
    let sandbox = sandbox.bind(&downloads, "/tmp/target");
    let sandbox = sandbox.bind_read_only(&mirror::write_keyring(job.cache)?, "/tmp/keyring.gpg");
    let mut download = Access::of_host()?.run_on_host(sandbox, &debootstrap);
    download.args(["--download-only", "--variant=minbase", "--arch=amd64"]);
    download.args(["--include=ca-certificates,fakeroot", "--keyring=/tmp/keyring.gpg"]);
    download.args([&config.suite, "/tmp/target"]);
    // An old debootstrap has no script of the suite's name, and all suites share that of sid.
    job.run(download.args([mirror.0.as_deref().unwrap_or_default(), "sid"]))?;
    mirror.remember(job.cache)?;

    let root = job.new_folder("root")?;
    let packages = downloads.join("var/cache/apt/archives");
    for entry in fs::read_dir(&packages)? {
        signals::check()?;
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "deb") {
            unpack(&path, &root).with_context(|| format!("cannot unpack {}", path.display()))?;
        }
    }
    for (path, text) in FILES {
        assets::install(&root.join(path), text.as_bytes())?;
    }
    let sandbox = root::staged(job)?.bind_read_only(&packages, "/run/packages");
    let mut install = sandbox.run("fakeroot-sysv");
    job.run(install.args(root::as_fake_root(INSTALL)).args(&config.dpkg_filters))?;
    // The root names no mirror of the user's, since it may be exported.
    let sources = Mirror::DEBIAN.sources(job.cache, "arch=amd64")?;
    assets::install(&root.join("etc/apt/sources.list"), sources.as_bytes())?;
    root::close(&root)?;
    Ok(config.suite)
}

/// Unpacks the files of a `.deb`, and runs none of its scripts.
fn unpack(package: &Path, root: &Path) -> Result<()> {
    let mut members = ar::Archive::new(File::open(package)?);
    while let Some(member) = members.next_entry().transpose()? {
        if member.header().identifier() == b"data.tar.xz" {
            let mut files = tar::Archive::new(XzReader::new(BufReader::new(member), true));
            for file in files.entries()? {
                let mut file = file?;
                let path = file.path()?;
                if !FILTERED.iter().any(|folder| path.starts_with(folder)) {
                    file.unpack_in(root)?;
                }
            }
            return Ok(());
        }
    }
    bail!("it has no data.tar.xz")
}
