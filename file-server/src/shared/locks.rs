//! `flock` and `fcntl` locks. They are taken on the host, so they hold across nodes.
//!
//! A `flock` lock belongs to an open file, as a handle does. An `fcntl` lock belongs to a guest
//! process, which FUSE calls its owner. The server opens the file once more for each owner and takes
//! open file description (OFD) locks on that, which conflict with each other as two processes' do.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    fs,
    os::fd::{AsRawFd, OwnedFd},
};

use fuse_abi::linux::*;
use nix::{
    fcntl::{FcntlArg, fcntl},
    libc::{self, F_RDLCK, F_UNLCK, F_WRLCK},
};
use rustix::{
    fs::{FlockOperation, OFlags, fcntl_getfl, flock},
    io::{Errno, Result},
};

use super::{SharedFolder, files::errno};

/// The end of a lock that reaches past the end of any file.
const OFFSET_MAX: u64 = i64::MAX as u64;

/// One owner's locks on one file.
struct Holder {
    file: OwnedFd,
    /// The handle through which the owner first locked.
    handle: u64,
    pid: u32,
}

/// The lock that an owner waits for.
struct Wait {
    inode: u64,
    lock: fuse_file_lock,
}

#[derive(Default)]
pub(super) struct Locks {
    /// The locks, by node id and then by owner.
    holders: HashMap<u64, HashMap<u64, Holder>>,
    /// The waits, by owner.
    waits: HashMap<u64, Wait>,
}

impl Holder {
    /// Whether this owner has a lock that conflicts with `wanted`. Only `/proc` lists a file's own locks.
    fn blocks(&self, wanted: &fuse_file_lock) -> bool {
        let is_in_the_way = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let ["lock:", _, "OFDLCK", _, kind, .., start, end] = fields[..] else { return false };
            (kind == "WRITE" || wanted.type_ == F_WRLCK as u32)
                && start.parse().is_ok_and(|start: u64| start <= wanted.end)
                && end.parse().unwrap_or(OFFSET_MAX) >= wanted.start
        };
        fs::read_to_string(format!("/proc/self/fdinfo/{}", self.file.as_raw_fd()))
            .is_ok_and(|info| info.lines().any(is_in_the_way))
    }
}

impl Locks {
    /// A process loses all its locks on a file when it closes any descriptor for it.
    pub(super) fn release_owner(&mut self, inode: u64, owner: u64) {
        self.release(inode, |holder_owner, _| holder_owner == owner);
    }

    /// The owner of a guest's OFD lock is the open file, and no FLUSH names it.
    pub(super) fn release_handle(&mut self, inode: u64, handle: u64) {
        self.release(inode, |_, holder| holder.handle == handle);
    }

    fn release(&mut self, inode: u64, is_chosen: impl Fn(u64, &Holder) -> bool) {
        let Some(holders) = self.holders.get_mut(&inode) else { return };
        holders.retain(|&owner, holder| !is_chosen(owner, holder));
        if holders.is_empty() {
            self.holders.remove(&inode);
        }
    }

    pub(super) fn stop_waiting(&mut self, owner: u64) {
        self.waits.remove(&owner);
    }

    /// The other owners on this node whose locks are in the way of `owner`'s.
    fn blockers(&self, owner: u64, wait: &Wait) -> impl Iterator<Item = (u64, &Holder)> {
        let holders = self.holders.get(&wait.inode).into_iter().flatten();
        holders
            .map(|(&other, holder)| (other, holder))
            .filter(move |(other, holder)| *other != owner && holder.blocks(&wait.lock))
    }

    /// Whether `owner` would wait for itself, through other owners on this node.
    fn would_deadlock(&self, owner: u64, wait: &Wait) -> bool {
        let mut seen = HashSet::new();
        let mut pending = vec![(owner, wait)];
        while let Some((waiter, wait)) = pending.pop() {
            for (blocker, _) in self.blockers(waiter, wait) {
                if blocker == owner {
                    return true;
                }
                let next = self.waits.get(&blocker).filter(|_| seen.insert(blocker));
                pending.extend(next.map(|wait| (blocker, wait)));
            }
        }
        false
    }
}

fn host_lock(lock: &fuse_file_lock) -> Result<libc::flock> {
    if lock.start > lock.end || lock.end > OFFSET_MAX {
        return Err(Errno::INVAL);
    }
    Ok(libc::flock {
        l_type: lock.type_ as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: lock.start.cast_signed(),
        l_len: if lock.end == OFFSET_MAX { 0 } else { (lock.end - lock.start + 1).cast_signed() },
        l_pid: 0,
    })
}

impl SharedFolder {
    pub(super) fn test_lock(&self, inode: u64, request: fuse_lk_in) -> Result<fuse_file_lock> {
        let holder = self.locks.holders.get(&inode).and_then(|all| all.get(&request.owner));
        let file = holder.map_or(self.handles.get(request.fh), |holder| Ok(&holder.file))?;
        let mut found = host_lock(&request.lk)?;
        fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).map_err(errno)?;
        let start = found.l_start.cast_unsigned();
        let end = match found.l_len {
            0 => OFFSET_MAX,
            length => start + (length.cast_unsigned() - 1),
        };
        // A holder on another node has no pid here.
        let wait = Wait { inode, lock: fuse_file_lock { start, end, ..request.lk } };
        let pid = self.locks.blockers(request.owner, &wait).next().map_or(0, |found| found.1.pid);
        Ok(fuse_file_lock { start, end, type_: found.l_type as u32, pid })
    }

    pub(super) fn set_lock(&mut self, inode: u64, request: fuse_lk_in) -> Result<()> {
        let handle = self.handles.get(request.fh)?;
        if request.lk_flags & FUSE_LK_FLOCK != 0 {
            let operation = match request.lk.type_ as i32 {
                F_RDLCK => FlockOperation::NonBlockingLockShared,
                F_WRLCK => FlockOperation::NonBlockingLockExclusive,
                F_UNLCK => FlockOperation::NonBlockingUnlock,
                _ => return Err(Errno::INVAL),
            };
            return flock(handle, operation);
        }
        let lock = host_lock(&request.lk)?;
        let file = self.inodes.get(inode)?;
        let holders = self.locks.holders.entry(inode).or_default();
        let holder = match holders.entry(request.owner) {
            Entry::Occupied(holder) => holder.into_mut(),
            Entry::Vacant(place) => {
                // The owner may later want a write lock, through another handle.
                let access = fcntl_getfl(handle)? & OFlags::ACCMODE;
                let file = file.open(OFlags::RDWR).or_else(|_| file.open(access));
                let file = file.map_err(|_| Errno::NOLCK)?;
                place.insert(Holder { file, handle: request.fh, pid: request.lk.pid })
            }
        };
        fcntl(&holder.file, FcntlArg::F_OFD_SETLK(&lock)).map(drop).map_err(errno)
    }

    /// Tries once for a lock that the guest waits for.
    pub(super) fn wait_for_lock(&mut self, inode: u64, request: fuse_lk_in) -> Result<()> {
        let outcome = self.set_lock(inode, request);
        let was_waiting = self.locks.waits.remove(&request.owner).is_some();
        if outcome == Err(Errno::AGAIN) && request.lk_flags & FUSE_LK_FLOCK == 0 {
            let wait = Wait { inode, lock: request.lk };
            if !was_waiting && self.locks.would_deadlock(request.owner, &wait) {
                return Err(Errno::DEADLK);
            }
            self.locks.waits.insert(request.owner, wait);
        }
        outcome
    }
}
