//! Takes passwords out of a cache that version 0.1.0 has filled.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::{Setup, Step, apt::MIRROR_VARIABLE, own_root, stage::Stage};
use crate::{
    cache::{self, Cache, Claim},
    credentials::redact,
    progress::say,
};

/// The folders in whose files a proxy's or a mirror's URL may stand.
const FOLDERS: [&str; 7] = [
    "logs",
    "stamps",
    "root/etc/apt",
    "root/etc/apt/apt.conf.d",
    "root/etc/apt/sources.list.d",
    "rdma-core",
    "rdma-core/apt/sources",
];

/// Every step that was up to date stays so. The caller must have the claim `UseRoot`.
pub(super) fn scrub(cache: &Cache) -> Result<()> {
    // An image's programs have had this folder, so nothing in it is read.
    let own_root = cache.path(own_root::FOLDER);
    let has_settings = || own_root.join("apt.conf").symlink_metadata().is_ok();
    if with_passwords(cache).is_empty() && !has_settings() {
        return Ok(());
    }
    let _alone = cache.lock(Claim::SetUp)?;
    if has_settings() {
        cache::remove(&own_root)?;
    }
    restamp(cache)?;
    let files = with_passwords(cache);
    for (path, text) in &files {
        replace(path, text)
            .with_context(|| format!("cannot take a password out of {}", path.display()))?;
    }
    if !files.is_empty() {
        say(format_args!(
            "took a password out of the set-up's files; a mirror that needs one now gets it from {MIRROR_VARIABLE}"
        ));
    }
    Ok(())
}

/// The root's stamp has the mirror's URL, and that of the packages a digest of it.
fn restamp(cache: &Cache) -> Result<()> {
    let stage = Stage::begin(cache)?;
    let setup = Setup { cache: &stage.cache, mirror: None };
    let [root, packages] = [Step::Root, Step::Packages].map(|step| setup.record(step));
    if let Some(mirror) = root.filter(|mirror| redact(mirror) != *mirror) {
        setup.stamp(&stage, Step::Root, &redact(&mirror))?;
        packages.iter().try_for_each(|record| setup.stamp(&stage, Step::Packages, record))?;
    }
    stage.commit()
}

/// Each file that has a password, with its text less that.
fn with_passwords(cache: &Cache) -> Vec<(PathBuf, String)> {
    let folders = FOLDERS.iter().filter_map(|folder| fs::read_dir(cache.path(folder)).ok());
    let files = folders.flatten().flatten().filter(|entry| {
        entry.file_type().is_ok_and(|kind| kind.is_file())
            && !entry.file_name().to_string_lossy().contains(".tar")
    });
    let redacted = |path: PathBuf| {
        let text = String::from_utf8_lossy(&fs::read(&path).ok()?).into_owned();
        Some((path, redact(&text))).filter(|(_, public)| *public != text)
    };
    files.map(|entry| entry.path()).filter_map(redacted).collect()
}

fn replace(path: &Path, text: &str) -> Result<()> {
    let mut new = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    new.write_all(text.as_bytes())?;
    new.as_file().set_permissions(fs::metadata(path)?.permissions())?;
    new.as_file().sync_all()?;
    new.persist(path)?;
    Ok(())
}
