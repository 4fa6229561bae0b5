//! Open files, their data and their attributes.

use std::{
    collections::HashMap,
    fs,
    io::{IoSlice, Write},
    os::fd::OwnedFd,
};

use fuse_abi::linux::*;
use rustix::{
    fs::{
        AtFlags, CWD, FallocateFlags, FileType, FlockOperation, Mode, OFlags, Timespec, Timestamps,
        UTIME_NOW, UTIME_OMIT, chmod, fallocate, flock, ftruncate, openat, utimensat,
    },
    io::{Errno, ReadWriteFlags, Result, fcntl_dupfd_cloexec, pwrite, pwritev2},
};

use super::{SharedFolder, inodes::path_of};
use crate::{
    attributes::{Identity, status},
    fuse::{self, Reply, empty, reply},
};

/// The files and folders that the guest has open.
#[derive(Default)]
pub(super) struct Handles {
    files: HashMap<u64, OwnedFd>,
    last: u64,
}

impl Handles {
    pub(super) fn add(&mut self, file: OwnedFd) -> fuse_open_out {
        self.last += 1;
        self.files.insert(self.last, file);
        fuse_open_out { fh: self.last, open_flags: FOPEN_DIRECT_IO, backing_id: 0 }
    }

    pub(super) fn get(&self, handle: u64) -> Result<&OwnedFd> {
        self.files.get(&handle).ok_or(Errno::BADF)
    }

    /// Closes a duplicate, so that a host on NFS writes the file back and reports a full disk.
    pub(super) fn flush(&self, handle: u64) -> Result<()> {
        match fcntl_dupfd_cloexec(self.get(handle)?, 0) {
            // A guest that has used up the descriptors must still be able to close a file.
            Err(Errno::MFILE) => Ok(()),
            duplicate => nix::unistd::close(duplicate?).map_err(errno),
        }
    }

    pub(super) fn close(&mut self, handle: u64) -> Result<()> {
        self.files.remove(&handle).map(drop).ok_or(Errno::BADF)
    }
}

pub(super) fn errno(error: nix::Error) -> Errno {
    Errno::from_raw_os_error(error as i32)
}

/// The guest's flags for `open` that matter on the host. Each WRITE says if it appends.
pub(super) fn host_flags(flags: u32) -> OFlags {
    OFlags::from_bits_retain(flags) & (OFlags::ACCMODE | OFlags::TRUNC | OFlags::SYNC)
}

/// A set-uid or set-gid program of the guest's would run with the user's rights for anyone.
pub(super) fn without_set_id(mode: u32) -> Mode {
    Mode::from_raw_mode(mode) - Mode::SUID - Mode::SGID
}

impl SharedFolder {
    pub(super) fn open(&mut self, id: u64, flags: u32) -> Result<fuse_open_out> {
        let file = self.inodes.get(id)?.open(host_flags(flags))?;
        Ok(self.add_handle(id, file, flags))
    }

    pub(super) fn add_handle(&mut self, id: u64, file: OwnedFd, flags: u32) -> fuse_open_out {
        let handle = self.handles.add(file);
        let flags = host_flags(flags);
        if flags.contains(OFlags::TRUNC) {
            self.mapped.forget(id);
        }
        if flags.contains(OFlags::RDWR) {
            self.mapped.open(id, handle.fh);
        }
        handle
    }

    pub(super) fn open_folder(&mut self, id: u64) -> Result<fuse_open_out> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(self.handles.add(openat(self.inodes.get(id)?, ".", flags, Mode::empty())?))
    }

    pub(super) fn read_folder(&mut self, id: u64, range: fuse_read_in) -> Reply {
        let folder = self.inodes.get(id)?.identity;
        fuse::read_folder(self.handles.get(range.fh)?, range, |name, inode| {
            let is_shown = !self.private.hides_entry(folder, name);
            is_shown.then(|| self.numbers.number(Identity { inode, ..folder }))
        })
    }

    pub(super) fn read(&mut self, id: u64, range: fuse_read_in) -> Reply {
        let data = fuse::read(self.handles.get(range.fh)?, range)?;
        // Only a read for the page cache is made for no process.
        if range.read_flags & FUSE_READ_LOCKOWNER == 0 {
            self.mapped.remember(id, range.offset, &data);
        }
        Ok(data)
    }

    pub(super) fn write(&mut self, id: u64, range: fuse_write_in, data: &[u8]) -> Reply {
        // No other node may write between the read and the write of a merge.
        let is_mapped = range.write_flags & FUSE_WRITE_CACHE != 0;
        let lock =
            if is_mapped { FlockOperation::LockExclusive } else { FlockOperation::LockShared };
        flock(&self.conflicts, lock).ok();
        let written = if is_mapped {
            self.write_back(id, range, data)
        } else {
            self.write_through(range, data)
        };
        flock(&self.conflicts, FlockOperation::Unlock).ok();
        reply(fuse_write_out { size: written? as u32, padding: 0 })
    }

    fn write_through(&self, range: fuse_write_in, data: &[u8]) -> Result<usize> {
        // Only the host knows the end of a file that other nodes append to.
        let appends = OFlags::from_bits_retain(range.flags).contains(OFlags::APPEND);
        let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        pwritev2(self.handles.get(range.fh)?, &[IoSlice::new(data)], range.offset, flags)
    }

    fn write_back(&mut self, id: u64, range: fuse_write_in, dirty: &[u8]) -> Result<usize> {
        let file = self.handles.get(range.fh)?;
        let same = fuse_read_in { offset: range.offset, size: range.size, ..Default::default() };
        let mut stored = fuse::read(file, same)?;
        stored.resize(dirty.len(), 0);
        let conflict = self.mapped.merge(id, range.offset, dirty, &mut stored);
        let written = pwrite(file, &stored, range.offset)?;
        let Some(offset) = conflict else { return Ok(written) };
        if self.conflicts.metadata().is_ok_and(|facts| facts.len() == 0) {
            let path = fs::read_link(path_of(file)).unwrap_or_default();
            writeln!(self.conflicts, "byte {offset} of {}", path.display()).ok();
        }
        Err(Errno::IO)
    }

    pub(super) fn allocate(&mut self, id: u64, range: fuse_fallocate_in) -> Reply {
        let mode = FallocateFlags::from_bits_retain(range.mode);
        if mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE) {
            self.mapped.forget(id);
        }
        empty(fallocate(self.handles.get(range.fh)?, mode, range.offset, range.length))
    }

    /// Changes of the owner succeed and do nothing, since every file seems to be the command's.
    pub(super) fn set_attributes(&mut self, id: u64, new: fuse_setattr_in) -> Result<()> {
        let inode = self.inodes.get(id)?.writable()?;
        let has = |field: u32| new.valid & field != 0;
        if has(FATTR_MODE) {
            let mode = match inode.file_type {
                FileType::Directory => Mode::from_raw_mode(new.mode),
                FileType::RegularFile | FileType::Fifo | FileType::Socket => {
                    without_set_id(new.mode)
                }
                _ => return Err(Errno::PERM),
            };
            chmod(path_of(inode), mode)?;
        }
        if has(FATTR_SIZE) && new.size < status(inode, "")?.stx_size {
            self.mapped.forget(id);
        }
        if has(FATTR_SIZE) && has(FATTR_FH) {
            ftruncate(self.handles.get(new.fh)?, new.size)?;
        } else if has(FATTR_SIZE) {
            ftruncate(inode.open(OFlags::WRONLY)?, new.size)?;
        }
        if has(FATTR_ATIME | FATTR_MTIME) {
            let time = |field, now, seconds: u64, nanoseconds: u32| Timespec {
                tv_sec: seconds.cast_signed(),
                tv_nsec: match (has(field), has(now)) {
                    (false, _) => UTIME_OMIT,
                    (true, true) => UTIME_NOW,
                    (true, false) => nanoseconds.into(),
                },
            };
            let times = Timestamps {
                last_access: time(FATTR_ATIME, FATTR_ATIME_NOW, new.atime, new.atimensec),
                last_modification: time(FATTR_MTIME, FATTR_MTIME_NOW, new.mtime, new.mtimensec),
            };
            utimensat(CWD, path_of(inode), &times, AtFlags::empty())?;
        }
        Ok(())
    }
}
