//! The files that the guest has looked up.
//!
//! Each file is held by an `O_PATH` descriptor, so that it stays the same file whoever renames it. The
//! guest caches no names, so it forgets an inode as soon as no process uses it.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::Path,
};

use fuse_abi::linux::FUSE_ROOT_ID;
use rustix::{
    fs::{FileType, Mode, OFlags, Statx, open},
    io::{Errno, Result},
};

use super::Shares;
use crate::attributes::{Identity, file_type, status};

pub(super) const BY_PATH: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub(super) struct Inode {
    file: OwnedFd,
    pub(super) identity: Identity,
    /// Two mounts of one file may differ in their rights.
    mount: u64,
    pub(super) file_type: FileType,
    /// Whether the guest has found the file in a read-only share.
    pub(super) is_read_only: bool,
    lookups: u64,
}

impl AsFd for Inode {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A path that leads to the open `file` itself, even if that is a symlink.
pub(super) fn path_of(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

impl Inode {
    /// Opens a regular file. The guest's kernel handles devices and FIFOs, never the host's.
    pub(super) fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        if self.file_type != FileType::RegularFile {
            return Err(Errno::PERM);
        }
        if flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC) {
            self.writable()?;
        }
        open(path_of(self), flags | OFlags::CLOEXEC, Mode::empty())
    }

    /// Returns the inode, if the guest may change it.
    pub(super) fn writable(&self) -> Result<&Self> {
        if self.is_read_only { Err(Errno::ROFS) } else { Ok(self) }
    }
}

pub(super) struct Inodes {
    by_id: HashMap<u64, Inode>,
    ids: HashMap<(Identity, u64, bool), u64>,
    last_id: u64,
}

impl Inodes {
    pub(super) fn new(folder: &Path, shares: &Shares) -> io::Result<Self> {
        let mut inodes = Self { by_id: HashMap::new(), ids: HashMap::new(), last_id: 0 };
        let top = open(folder, BY_PATH | OFlags::DIRECTORY, Mode::empty())?;
        let status = status(&top, "")?;
        inodes.remember(top, &status, shares.is_read_only(Identity::of(&status)).unwrap_or(false));
        Ok(inodes)
    }

    pub(super) fn get(&self, id: u64) -> Result<&Inode> {
        self.by_id.get(&id).ok_or(Errno::STALE)
    }

    /// Counts a lookup of `file`, and returns its node id.
    pub(super) fn remember(&mut self, file: OwnedFd, status: &Statx, is_read_only: bool) -> u64 {
        let identity = Identity::of(status);
        let mount = status.stx_mnt_id;
        let id = *self.ids.entry((identity, mount, is_read_only)).or_insert_with(|| {
            self.last_id += 1;
            self.last_id
        });
        let new =
            Inode { file, identity, mount, file_type: file_type(status), is_read_only, lookups: 0 };
        self.by_id.entry(id).or_insert(new).lookups += 1;
        id
    }

    pub(super) fn forget(&mut self, id: u64, lookups: u64) {
        let Some(inode) = self.by_id.get_mut(&id).filter(|_| id != FUSE_ROOT_ID) else { return };
        inode.lookups = inode.lookups.saturating_sub(lookups);
        if inode.lookups == 0 {
            self.ids.remove(&(inode.identity, inode.mount, inode.is_read_only));
            self.by_id.remove(&id);
        }
    }

    pub(super) fn forget_all(&mut self) {
        self.by_id.retain(|&id, _| id == FUSE_ROOT_ID);
        self.ids.retain(|_, id| *id == FUSE_ROOT_ID);
    }
}
