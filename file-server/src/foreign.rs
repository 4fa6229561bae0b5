//! A tree of the user's within a node's root, such as a container image or the host's own system.
//!
//! Unlike vhca's own files, such a tree may change, even at a guest's hand through a shared folder.
//! So no path in it is trusted to lead where it did before.

use std::{
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, FileType, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstatfs, openat2},
    io::{Errno, Result},
};

use crate::attributes::{file_type, status};

/// A folder of the host, and what a guest may see of it.
pub struct ForeignTree {
    /// The folder, by a path with no symlink.
    pub folder: PathBuf,
    /// The folders that appear empty and the files that cannot be read, by such paths too.
    pub hidden: Vec<PathBuf>,
    /// Whether the guest may read only what every user of the host can.
    pub is_public_only: bool,
}

impl ForeignTree {
    /// Opens `path` only to learn what it is, which may be a symlink.
    pub(crate) fn find(&self, path: &Path) -> Result<OwnedFd> {
        open(path, OFlags::PATH)
    }

    /// Opens a regular file or a folder to read it, if the guest may.
    pub(crate) fn read(&self, path: &Path, kind: FileType) -> Result<OwnedFd> {
        // A FIFO may have taken the file's place.
        let file = open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        self.permit(path, &file, kind, Mode::ROTH).map(|()| file)
    }

    /// Fails if `path` is a regular file that the guest may not read.
    pub(crate) fn check_file(&self, path: &Path) -> Result<()> {
        let permit = |file| self.permit(path, &file, FileType::RegularFile, Mode::ROTH);
        match self.find(path).and_then(permit) {
            Err(Errno::ACCESS) => Err(Errno::ACCESS),
            _ => Ok(()),
        }
    }

    /// Fails unless the guest may look up names in `folder`.
    pub(crate) fn search(&self, folder: &Path) -> Result<()> {
        self.permit(folder, &self.find(folder)?, FileType::Directory, Mode::XOTH)
    }

    fn permit(&self, path: &Path, file: &OwnedFd, kind: FileType, right: Mode) -> Result<()> {
        let status = status(file, "")?;
        if file_type(&status) != kind {
            return Err(Errno::STALE);
        }
        let is_public = Mode::from_raw_mode(status.stx_mode.into()).contains(right);
        let is_allowed = (is_public || !self.is_public_only)
            && !self.hidden.iter().any(|hidden| path.starts_with(hidden))
            && fstatfs(file)?.f_type != PROC_SUPER_MAGIC;
        is_allowed.then_some(()).ok_or(Errno::ACCESS)
    }
}

fn open(path: &Path, flags: OFlags) -> Result<OwnedFd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, Permissions},
        os::unix::fs::{PermissionsExt, symlink},
    };

    use super::*;

    #[test]
    fn only_what_is_public_and_in_the_tree_can_be_read() {
        let top = tempfile::tempdir().unwrap();
        let path = |name: &str| top.path().canonicalize().unwrap().join(name);
        for (folder, mode) in [("open", 0o755), ("closed", 0o700), ("home", 0o755)] {
            fs::create_dir(path(folder)).unwrap();
            fs::set_permissions(path(folder), Permissions::from_mode(mode)).unwrap();
        }
        for (file, mode) in [("open/file", 0o644), ("open/secret", 0o640), ("home/file", 0o644)] {
            fs::write(path(file), "").unwrap();
            fs::set_permissions(path(file), Permissions::from_mode(mode)).unwrap();
        }
        symlink("open", path("link")).unwrap();
        rustix::fs::mkfifoat(CWD, path("fifo"), Mode::from(0o666)).unwrap();

        let tree =
            ForeignTree { folder: path(""), hidden: vec![path("home")], is_public_only: true };
        let files = ["open/file", "open/secret", "home/file", "link/file", "fifo"];
        assert_eq!(
            files.map(|file| tree.read(&path(file), FileType::RegularFile).err()),
            [None, Some(Errno::ACCESS), Some(Errno::ACCESS), Some(Errno::LOOP), Some(Errno::STALE)]
        );
        let folders = ["open", "closed", "home", "link", "/proc"];
        assert_eq!(
            folders.map(|it| tree.search(&path(it)).is_ok()),
            [true, false, false, false, false]
        );
    }
}
