//! What the provider keeps behind a context: the UARs and the device memory that it has mapped.

use std::{
    ffi::c_int,
    mem::offset_of,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use crate::{
    ffi::{c, Errno, Extended, Result},
    memory::Memory,
    process::PerProcess,
    queues::{Domain, UserUar},
    spin::Locking,
};

/// The most thread domains of a context that have a UAR to themselves, in one process.
const DEDICATED_UARS: usize = 128;

pub(crate) type Context = Extended<c::verbs_context, Pages>;

pub(crate) struct Pages {
    command_fd: c_int,
    /// A UAR's count of doorbells is in the memory of one process, so a child needs its own UAR.
    mappings: PerProcess<Mappings>,
}

struct Mappings {
    /// For the queues that have no dedicated UAR.
    common: Arc<UserUar>,
    dedicated: Mutex<Vec<Weak<UserUar>>>,
    blocks: Mutex<Vec<Weak<Memory>>>,
}

impl Pages {
    pub(crate) fn open(command_fd: c_int) -> Result<Self> {
        let pages = Self { command_fd, mappings: PerProcess::new() };
        pages.own()?;
        Ok(pages)
    }

    /// The UAR for a queue that this process creates in `domain`.
    pub(crate) fn uar(&self, domain: &Domain) -> Result<Arc<UserUar>> {
        match domain.thread.as_ref().and_then(|thread| thread.uar()) {
            Some(dedicated) => Ok(Arc::clone(dedicated)),
            None => Ok(Arc::clone(&self.own()?.common)),
        }
    }

    /// A UAR for a new thread domain, unless the context has its share or the device has few left.
    pub(crate) fn dedicate(&self, locking: Locking) -> Result<Option<Arc<UserUar>>> {
        let mut dedicated = pruned(&self.own()?.dedicated);
        if dedicated.len() >= DEDICATED_UARS {
            return Ok(None);
        }
        let uar = match UserUar::open(self.command_fd, locking) {
            Err(Errno::NO_MEMORY) => return Ok(None),
            opened => Arc::new(opened?),
        };
        dedicated.push(Arc::downgrade(&uar));
        Ok(Some(uar))
    }

    pub(crate) fn add_block(&self, memory: &Arc<Memory>) -> Result {
        pruned(&self.own()?.blocks).push(Arc::downgrade(memory));
        Ok(())
    }

    /// Unmaps all from this process, even what it has inherited or not destroyed.
    pub(crate) fn close(self) {
        for mappings in self.mappings.all() {
            mappings.common.close();
            for_each_living(&mappings.dedicated, UserUar::close);
            for_each_living(&mappings.blocks, Memory::detach);
        }
    }

    fn own(&self) -> Result<&Mappings> {
        self.mappings.get(|| {
            let common = Arc::new(UserUar::open(self.command_fd, Locking::NEEDED)?);
            Ok(Mappings { common, dedicated: Mutex::default(), blocks: Mutex::default() })
        })
    }
}

fn pruned<T>(list: &Mutex<Vec<Weak<T>>>) -> MutexGuard<'_, Vec<Weak<T>>> {
    let mut list = list.lock().unwrap_or_else(PoisonError::into_inner);
    list.retain(|item| item.strong_count() > 0);
    list
}

/// Skips a list that is locked, which only a thread of an ancestor can have left it.
fn for_each_living<T>(list: &Mutex<Vec<Weak<T>>>, visit: impl Fn(&T)) {
    if let Ok(list) = list.try_lock() {
        list.iter().filter_map(Weak::upgrade).for_each(|item| visit(&item));
    }
}

/// # Safety
///
/// `context` must be one of this provider's, and stay open for `'a`.
pub(crate) unsafe fn of<'a>(context: *mut c::ibv_context) -> &'a Pages {
    // SAFETY: The caller's promise.
    unsafe { Context::data(container(context)) }
}

pub(crate) fn container(context: *mut c::ibv_context) -> *mut c::verbs_context {
    context.wrapping_byte_sub(offset_of!(c::verbs_context, context)).cast()
}
