//! Looking up, making, moving and removing the entries of folders.

use std::{ffi::OsStr, os::fd::OwnedFd};

use fuse_abi::linux::*;
use nix::sys::statfs::{
    CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, DEBUGFS_MAGIC, FsType, PROC_SUPER_MAGIC,
    SECURITYFS_MAGIC, SYSFS_MAGIC, TRACEFS_MAGIC, fstatfs,
};
use rustix::{
    fs::{
        AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, linkat, mkdirat, mknodat, open, openat,
        renameat_with, symlinkat, unlinkat,
    },
    io::{Errno, Result, fcntl_dupfd_cloexec},
};
use zerocopy::IntoBytes;

use super::{
    SharedFolder,
    files::{host_flags, without_set_id},
    inodes::{BY_PATH, Inode, path_of},
};
use crate::{
    attributes::{Identity, status},
    fuse::{Reply, empty, reply},
};

/// These file systems are the host kernel's interfaces. A chroot in the folder may have them mounted.
const KERNEL_INTERFACES: [FsType; 7] = [
    PROC_SUPER_MAGIC,
    SYSFS_MAGIC,
    CGROUP_SUPER_MAGIC,
    CGROUP2_SUPER_MAGIC,
    DEBUGFS_MAGIC,
    TRACEFS_MAGIC,
    SECURITYFS_MAGIC,
];

impl SharedFolder {
    pub(super) fn look_up(&mut self, parent: u64, name: &OsStr) -> Result<fuse_entry_out> {
        if let Some(share) = self.shares.find(name).filter(|_| parent == FUSE_ROOT_ID) {
            return self.enter(parent, fcntl_dupfd_cloexec(share, 0)?);
        }
        let folder = self.inodes.get(parent)?;
        if self.private.hides_entry(folder.identity, name) {
            return Err(Errno::NOENT);
        }
        let file = openat(folder, name, BY_PATH | OFlags::NOFOLLOW, Mode::empty())?;
        self.enter(parent, file)
    }

    /// Hands the guest `file`, which is in the folder `parent`.
    fn enter(&mut self, parent: u64, file: OwnedFd) -> Result<fuse_entry_out> {
        let status = status(&file, "")?;
        let identity = Identity::of(&status);
        let parent = self.inodes.get(parent)?;
        let is_kernel_interface = identity.device != parent.identity.device
            && fstatfs(&file).is_ok_and(|it| KERNEL_INTERFACES.contains(&it.filesystem_type()));
        if is_kernel_interface || self.private.hides_file(identity) {
            return Err(Errno::ACCESS);
        }
        let is_read_only = self.shares.is_read_only(identity).unwrap_or(parent.is_read_only);
        let nodeid = self.inodes.remember(file, &status, is_read_only);
        Ok(fuse_entry_out { nodeid, attr: self.attributes(&status), ..Default::default() })
    }

    /// The folder `parent`, if the guest may change its entry `name`.
    fn folder_to_change(&self, parent: u64, name: &OsStr) -> Result<&Inode> {
        let folder = self.inodes.get(parent)?.writable()?;
        self.private.check_change(folder.identity, name)?;
        Ok(folder)
    }

    pub(super) fn make_node(&mut self, parent: u64, node: fuse_mknod_in, name: &OsStr) -> Reply {
        let file_type = FileType::from_raw_mode(node.mode);
        if ![FileType::RegularFile, FileType::Fifo, FileType::Socket].contains(&file_type) {
            return Err(Errno::PERM);
        }
        let folder = self.folder_to_change(parent, name)?;
        mknodat(folder, name, file_type, without_set_id(node.mode), 0)?;
        reply(self.look_up(parent, name)?)
    }

    pub(super) fn make_folder(&mut self, parent: u64, new: fuse_mkdir_in, name: &OsStr) -> Reply {
        mkdirat(self.folder_to_change(parent, name)?, name, without_set_id(new.mode))?;
        reply(self.look_up(parent, name)?)
    }

    pub(super) fn make_symlink(&mut self, parent: u64, name: &OsStr, target: &OsStr) -> Reply {
        symlinkat(target, self.folder_to_change(parent, name)?, name)?;
        reply(self.look_up(parent, name)?)
    }

    pub(super) fn make_link(&mut self, parent: u64, link: fuse_link_in, name: &OsStr) -> Reply {
        let file = self.inodes.get(link.oldnodeid)?.writable()?;
        let mode = status(file, "")?.stx_mode.into();
        // The new name would outlive the removal of a set-uid program or a device node.
        if without_set_id(mode) != Mode::from_raw_mode(mode)
            || matches!(file.file_type, FileType::BlockDevice | FileType::CharacterDevice)
        {
            return Err(Errno::PERM);
        }
        let folder = self.folder_to_change(parent, name)?;
        linkat(CWD, path_of(file), folder, name, AtFlags::SYMLINK_FOLLOW)?;
        reply(self.look_up(parent, name)?)
    }

    pub(super) fn create(&mut self, parent: u64, new: fuse_create_in, name: &OsStr) -> Reply {
        let flags = host_flags(new.flags) | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let folder = self.folder_to_change(parent, name)?;
        let is_exclusive = OFlags::from_bits_retain(new.flags).contains(OFlags::EXCL);
        let (entry, handle) = match openat(folder, name, flags, without_set_id(new.mode)) {
            Err(Errno::EXIST) if !is_exclusive => self.open_existing(parent, name, new.flags)?,
            created => {
                let file = created?;
                let entry = self.enter(parent, open(path_of(&file), BY_PATH, Mode::empty())?)?;
                (entry, self.add_handle(entry.nodeid, file, new.flags))
            }
        };
        Ok([entry.as_bytes(), handle.as_bytes()].concat())
    }

    /// Opens a file that another node has created since the guest looked for it. If that is no
    /// longer a regular file, `ESTALE` makes the guest resolve the path again.
    fn open_existing(
        &mut self,
        parent: u64,
        name: &OsStr,
        flags: u32,
    ) -> Result<(fuse_entry_out, fuse_open_out)> {
        let entry = self.look_up(parent, name).map_err(|_| Errno::STALE)?;
        let handle = match FileType::from_raw_mode(entry.attr.mode) {
            FileType::RegularFile => self.open(entry.nodeid, flags),
            _ => Err(Errno::STALE),
        };
        Ok((entry, handle.inspect_err(|_| self.inodes.forget(entry.nodeid, 1))?))
    }

    pub(super) fn remove(&self, parent: u64, name: &OsStr, flags: AtFlags) -> Reply {
        empty(unlinkat(self.folder_to_change(parent, name)?, name, flags))
    }

    pub(super) fn rename(
        &self,
        parent: u64,
        to: fuse_rename2_in,
        old_name: &OsStr,
        new_name: &OsStr,
    ) -> Reply {
        let flags = RenameFlags::from_bits_retain(to.flags);
        // A whiteout is a device node.
        if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let old_folder = self.folder_to_change(parent, old_name)?;
        let new_folder = self.folder_to_change(to.newdir, new_name)?;
        empty(renameat_with(old_folder, old_name, new_folder, new_name, flags))
    }
}
