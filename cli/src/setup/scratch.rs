//! A folder that a build has been able to write to, as the host may use it.
//!
//! A Makefile or an image may leave links and FIFOs there. The host has rights that the build had
//! not, so it follows no link and opens nothing but folders and regular files.

use std::{
    ffi::OsStr,
    fs::File,
    io::{Read, Write},
    os::fd::OwnedFd,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, Mode, OFlags, fchmod, mkdirat, open, openat, unlinkat};

/// A sparse file can be of any size, and no module or header is as large as this.
const MOST_BYTES: u64 = 1 << 30;
const NO_LINK: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

/// The folder's own path is trusted, since a build cannot replace its mount point.
pub(super) struct Scratch(pub(super) PathBuf);

impl Scratch {
    pub(super) fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let path = path.as_ref();
        let read = || {
            let (folder, name) = self.parent(path, false)?;
            let file = File::from(openat(folder, name, NO_LINK | OFlags::NONBLOCK, Mode::empty())?);
            let metadata = file.metadata()?;
            ensure!(
                metadata.is_file() && metadata.len() <= MOST_BYTES,
                "it is special or too large"
            );
            let mut bytes = Vec::new();
            file.take(MOST_BYTES).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        read().with_context(|| {
            format!("cannot read {}, which must be a file and no link", self.0.join(path).display())
        })
    }

    /// Makes a new file, in place of whatever has that name. Scripts are executable.
    pub(super) fn write(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
        let path = path.as_ref();
        let write = || -> Result<()> {
            let (folder, name) = self.parent(path, true)?;
            unlinkat(&folder, name, AtFlags::empty()).ok();
            let flags = NO_LINK | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
            let mode = Mode::from(if bytes.starts_with(b"#!") { 0o755 } else { 0o644 });
            let file = openat(folder, name, flags, mode)?;
            fchmod(&file, mode)?;
            Ok(File::from(file).write_all(bytes)?)
        };
        write().with_context(|| format!("cannot write {}", self.0.join(path).display()))
    }

    /// Deletes a file, if it is there.
    pub(super) fn remove(&self, path: impl AsRef<Path>) {
        if let Ok((folder, name)) = self.parent(path.as_ref(), false) {
            unlinkat(folder, name, AtFlags::empty()).ok();
        }
    }

    /// Opens the folder that `path` is in, and returns it with the last name.
    fn parent<'a>(&self, path: &'a Path, create: bool) -> Result<(OwnedFd, &'a OsStr)> {
        let mut names = Vec::new();
        for part in path.components() {
            match part {
                Component::Normal(name) => names.push(name),
                Component::CurDir => {}
                _ => bail!("it is outside the build's folder"),
            }
        }
        let last = names.pop().context("it has no name")?;
        let mut folder = open(&self.0, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        for name in names {
            if create {
                // Both calls fail if `name` is a folder already.
                unlinkat(&folder, name, AtFlags::empty()).ok();
                mkdirat(&folder, name, Mode::from(0o755)).ok();
            }
            folder = openat(&folder, name, NO_LINK | OFlags::DIRECTORY, Mode::empty())?;
        }
        Ok((folder, last))
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn planted_links_lead_nowhere() {
        let [inside, outside] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let scratch = Scratch(inside.path().into());
        let precious = outside.path().join("precious");
        fs::write(&precious, "own").unwrap();
        symlink(&precious, inside.path().join("file")).unwrap();
        symlink(outside.path(), inside.path().join("folder")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, inside.path().join("fifo"), Mode::RWXU).unwrap();
        assert!(scratch.read(&precious).is_err() && scratch.read("../x").is_err());
        for path in ["file", "folder/precious", "fifo"] {
            assert!(scratch.read(path).is_err());
            scratch.write(path, b"new").unwrap();
            assert_eq!(scratch.read(path).unwrap(), b"new");
        }
        symlink(outside.path(), inside.path().join("other")).unwrap();
        scratch.remove("other/precious");
        assert_eq!(fs::read(precious).unwrap(), b"own");
    }
}
