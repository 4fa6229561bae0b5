//! The folder that the nodes share with each other and with the host.
//!
//! The guest caches no name, attribute or unmapped data, so everyone sees the others' writes at once.
//! The server acts as the user who started vhca, with that user's groups.

mod entries;
mod files;
mod inodes;
mod locks;
mod mapped;
mod private;
mod shares;
#[cfg(test)]
mod tests;

use std::{fs::File, io, path::Path};

use fuse_abi::linux::{fuse_opcode::*, *};
use rustix::{
    fs::{AtFlags, Mode, Statx, fdatasync, fsync, readlinkat},
    io::Errno,
    thread::{CapabilitySet, capabilities, set_capabilities},
};

use self::{files::Handles, inodes::Inodes, locks::Locks, mapped::MappedPages};
pub use self::{
    private::{Private, TEMPORARY_PREFIX},
    shares::{Shares, share_name},
};
use crate::{
    attributes::{InodeNumbers, status},
    fuse::{self, FileSystem, Reply, Request, empty, reply},
};

/// A folder of the host that a guest may change.
pub struct SharedFolder {
    inodes: Inodes,
    handles: Handles,
    locks: Locks,
    mapped: MappedPages,
    /// All servers of a cluster lock this file to write, and append a line to it for a conflict.
    conflicts: File,
    numbers: InodeNumbers,
    private: Private,
    shares: Shares,
    /// The user and group that every file seems to have.
    owner: u32,
}

impl SharedFolder {
    /// Shares `folder` and `shares`, but for what is `private`. In the guest, every file is `owner`'s.
    /// The first update that is lost between mappings is described in `conflicts`.
    ///
    /// This clears the process's umask, since the guest has applied its own, and drops the calling
    /// thread's capabilities other than those for access to files. Without `CAP_FSETID`, Linux clears
    /// the set-uid bit of a file that the guest writes to.
    pub fn new(
        folder: &Path,
        shares: Shares,
        owner: u32,
        private: Private,
        conflicts: File,
    ) -> io::Result<Self> {
        rustix::process::umask(Mode::empty());
        let mut sets = capabilities(None)?;
        sets.permitted &= CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
        sets.effective &= sets.permitted;
        sets.inheritable = CapabilitySet::empty();
        set_capabilities(None, sets)?;
        Ok(Self {
            inodes: Inodes::new(folder, &shares)?,
            handles: Handles::default(),
            locks: Locks::default(),
            mapped: MappedPages::default(),
            conflicts,
            numbers: InodeNumbers::default(),
            private,
            shares,
            owner,
        })
    }

    fn attributes(&mut self, status: &Statx) -> fuse_attr {
        fuse_attr { uid: self.owner, gid: self.owner, ..self.numbers.attributes(status) }
    }

    fn get_attributes(&mut self, id: u64) -> Reply {
        let status = status(self.inodes.get(id)?, "")?;
        reply(fuse_attr_out { attr: self.attributes(&status), ..Default::default() })
    }

    /// Begins a mount. A kernel that was ended by kexec or a panic has left its files open.
    fn mount(&mut self, offer: fuse_init_in) -> Reply {
        self.inodes.forget_all();
        self.handles = Handles::default();
        self.locks = Locks::default();
        self.mapped = MappedPages::default();
        let flags = FUSE_POSIX_LOCKS | FUSE_FLOCK_LOCKS | FUSE_ATOMIC_O_TRUNC | FUSE_BIG_WRITES;
        fuse::init(offer, flags, FUSE_DIRECT_IO_ALLOW_MMAP)
    }
}

impl FileSystem for SharedFolder {
    fn execute(&mut self, mut request: Request<'_>) -> Reply {
        let id = request.header.nodeid;
        match request.opcode()? {
            FUSE_INIT => self.mount(request.take()?),
            FUSE_DESTROY | FUSE_SYNCFS => empty(Ok(())),
            FUSE_STATFS => fuse::statfs(self.inodes.get(id)?),

            FUSE_LOOKUP => reply(self.look_up(id, request.take_name()?)?),
            FUSE_FORGET => {
                self.inodes.forget(id, request.take::<fuse_forget_in>()?.nlookup);
                empty(Ok(()))
            }
            FUSE_BATCH_FORGET => {
                request.take::<fuse_batch_forget_in>()?;
                while let Ok(fuse_forget_one { nodeid, nlookup }) = request.take() {
                    self.inodes.forget(nodeid, nlookup);
                }
                empty(Ok(()))
            }
            FUSE_GETATTR => self.get_attributes(id),
            FUSE_SETATTR => {
                self.set_attributes(id, request.take()?)?;
                self.get_attributes(id)
            }
            FUSE_READLINK => Ok(readlinkat(self.inodes.get(id)?, "", Vec::new())?.into_bytes()),

            FUSE_MKNOD => self.make_node(id, request.take()?, request.take_name()?),
            FUSE_MKDIR => self.make_folder(id, request.take()?, request.take_name()?),
            FUSE_SYMLINK => self.make_symlink(id, request.take_name()?, request.take_string()?),
            FUSE_LINK => self.make_link(id, request.take()?, request.take_name()?),
            FUSE_CREATE => self.create(id, request.take()?, request.take_name()?),
            FUSE_UNLINK => self.remove(id, request.take_name()?, AtFlags::empty()),
            FUSE_RMDIR => self.remove(id, request.take_name()?, AtFlags::REMOVEDIR),
            FUSE_RENAME => {
                let fuse_rename_in { newdir } = request.take()?;
                let to = fuse_rename2_in { newdir, ..Default::default() };
                self.rename(id, to, request.take_name()?, request.take_name()?)
            }
            FUSE_RENAME2 => {
                self.rename(id, request.take()?, request.take_name()?, request.take_name()?)
            }

            FUSE_OPEN => reply(self.open(id, request.take::<fuse_open_in>()?.flags)?),
            FUSE_OPENDIR => reply(self.open_folder(id)?),
            FUSE_READ => self.read(id, request.take()?),
            FUSE_READDIR => self.read_folder(id, request.take()?),
            FUSE_WRITE => {
                let range: fuse_write_in = request.take()?;
                self.write(id, range, request.take_bytes(range.size as usize)?)
            }
            FUSE_FALLOCATE => self.allocate(id, request.take()?),
            FUSE_FSYNC | FUSE_FSYNCDIR => {
                let fuse_fsync_in { fh, fsync_flags, .. } = request.take()?;
                let sync = if fsync_flags & FUSE_FSYNC_FDATASYNC == 0 { fsync } else { fdatasync };
                empty(sync(self.handles.get(fh)?))
            }
            FUSE_FLUSH => {
                let fuse_flush_in { fh, lock_owner, .. } = request.take()?;
                let flushed = self.handles.flush(fh);
                self.locks.release_owner(id, lock_owner);
                empty(flushed)
            }
            FUSE_RELEASE | FUSE_RELEASEDIR => {
                let fuse_release_in { fh, .. } = request.take()?;
                self.locks.release_handle(id, fh);
                self.mapped.close(id, fh);
                empty(self.handles.close(fh))
            }

            FUSE_GETLK => reply(self.test_lock(id, request.take()?)?),
            FUSE_SETLK => empty(self.set_lock(id, request.take()?)),
            FUSE_SETLKW => empty(self.wait_for_lock(id, request.take()?)),
            _ => Err(Errno::NOSYS),
        }
    }

    fn abandon(&mut self, mut request: Request<'_>) {
        if let Ok(fuse_lk_in { owner, .. }) = request.take() {
            self.locks.stop_waiting(owner);
        }
    }
}
