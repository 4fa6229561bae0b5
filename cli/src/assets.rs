//! The sources and data that the binary carries, by their paths in the repository.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

static FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/assets.rs"));

pub(crate) fn bytes(path: &str) -> Result<&'static [u8]> {
    let file = FILES.iter().find(|file| file.0 == path);
    Ok(file.with_context(|| format!("this build lacks {path}"))?.1)
}

pub(crate) fn text(path: &str) -> Result<&'static str> {
    Ok(str::from_utf8(bytes(path)?)?)
}

/// Writes the files below `folder` to the same places below `target`.
pub(crate) fn unpack(folder: &str, target: &Path) -> Result<()> {
    for (path, bytes) in below(folder) {
        install(&target.join(path), bytes)?;
    }
    Ok(())
}

/// Writes a file that every user of a guest can read, whatever the umask. Scripts are executable.
pub(crate) fn install(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
        for folder in path.ancestors().skip(1).take_while(missing).collect::<Vec<_>>().iter().rev()
        {
            fs::create_dir_all(folder)?;
            fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
        }
        fs::write(path, bytes)?;
        let mode = if bytes.starts_with(b"#!") { 0o755 } else { 0o644 };
        fs::set_permissions(path, fs::Permissions::from_mode(mode))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A short digest of the files below `folders`, and of `also`.
pub(crate) fn digest(folders: &[&str], also: &str) -> String {
    let mut hasher = Sha256::new_with_prefix(also);
    for (path, bytes) in folders.iter().flat_map(|folder| below(folder)) {
        hasher.update(format!("\0{} {}\0", path.display(), bytes.len()));
        hasher.update(bytes);
    }
    hex::encode(&hasher.finalize()[..8])
}

/// The files below `folder`, by their paths from there.
pub(crate) fn below(folder: &str) -> impl Iterator<Item = (&'static Path, &'static [u8])> {
    FILES
        .iter()
        .filter_map(move |&(path, bytes)| Some((Path::new(path).strip_prefix(folder).ok()?, bytes)))
}
