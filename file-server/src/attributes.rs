//! A host file's attributes, as the guest sees them.

use std::{collections::HashMap, os::fd::AsFd};

use fuse_abi::linux::fuse_attr;
use rustix::{
    fs::{AtFlags, FileType, Statx, StatxFlags, makedev, statx},
    io::Result,
    path::Arg,
};

/// Bits 48 to 55 of a guest's inode number tell the host's file systems apart.
const DEVICE_SHIFT: u32 = 48;
const DEVICE_MASK: u64 = 0xff << DEVICE_SHIFT;

/// What tells a file from all others on the host.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) device: u64,
    pub(crate) inode: u64,
}

impl Identity {
    pub(crate) fn of(status: &Statx) -> Self {
        Self { device: makedev(status.stx_dev_major, status.stx_dev_minor), inode: status.stx_ino }
    }
}

/// The status of `path` in `folder`, or of `folder` itself if `path` is empty. No link is followed.
pub(crate) fn status(folder: impl AsFd, path: impl Arg) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
    statx(folder, path, flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)
}

pub(crate) fn file_type(status: &Statx) -> FileType {
    FileType::from_raw_mode(status.stx_mode.into())
}

/// Gives each host file its own inode number.
///
/// The guest sees one device where the host may have submounts, whose inode numbers repeat. `cp`,
/// `diff` and `find` would take two such files for one.
#[derive(Default)]
pub(crate) struct InodeNumbers {
    /// The files of the first device keep the host's numbers.
    devices: HashMap<u64, u64>,
    /// The numbers given to files whose host numbers leave no room for the device's bits.
    assigned: HashMap<Identity, u64>,
}

impl InodeNumbers {
    pub(crate) fn number(&mut self, file: Identity) -> u64 {
        let next = self.devices.len() as u64;
        let device = *self.devices.entry(file.device).or_insert(next) << DEVICE_SHIFT;
        if file.inode & DEVICE_MASK == 0 && device < DEVICE_MASK {
            return device | file.inode;
        }
        let next = DEVICE_MASK | self.assigned.len() as u64;
        *self.assigned.entry(file).or_insert(next)
    }

    pub(crate) fn attributes(&mut self, status: &Statx) -> fuse_attr {
        fuse_attr {
            ino: self.number(Identity::of(status)),
            size: status.stx_size,
            blocks: status.stx_blocks,
            atime: status.stx_atime.tv_sec.cast_unsigned(),
            mtime: status.stx_mtime.tv_sec.cast_unsigned(),
            ctime: status.stx_ctime.tv_sec.cast_unsigned(),
            atimensec: status.stx_atime.tv_nsec,
            mtimensec: status.stx_mtime.tv_nsec,
            ctimensec: status.stx_ctime.tv_nsec,
            mode: status.stx_mode.into(),
            nlink: status.stx_nlink,
            uid: status.stx_uid,
            gid: status.stx_gid,
            rdev: makedev(status.stx_rdev_major, status.stx_rdev_minor) as u32,
            blksize: status.stx_blksize,
            flags: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn files_of_different_mounts_never_share_a_number() {
        let inodes = [1, 2, 1 << 48, (1 << 48) | 1, DEVICE_MASK, 1 << 57, u64::MAX];
        let files = || (0..300).flat_map(|device| inodes.map(|inode| Identity { device, inode }));
        let mut numbers = InodeNumbers::default();
        let first: Vec<_> = files().map(|file| numbers.number(file)).collect();
        assert_eq!(first.iter().collect::<HashSet<_>>().len(), first.len());
        assert!(files().map(|file| numbers.number(file)).eq(first));
        assert_eq!(numbers.number(Identity { device: 0, inode: 2 }), 2);
    }
}
