//! What the provider keeps behind a context.

use std::{
    mem::offset_of,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use crate::{
    ffi::{c, Extended},
    memory::Memory,
    queues::Doorbells,
};

pub(crate) type Context = Extended<c::verbs_context, Pages>;

/// The doorbell pages and the device memory that this process has mapped in a context.
pub(crate) struct Pages {
    /// For the queues that are in no thread domain.
    pub(crate) common: Arc<Doorbells>,
    threads: Mutex<Vec<Weak<Doorbells>>>,
    blocks: Mutex<Vec<Weak<Memory>>>,
}

impl Pages {
    pub(crate) fn new(common: Doorbells) -> Self {
        Self { common: Arc::new(common), threads: Mutex::default(), blocks: Mutex::default() }
    }

    pub(crate) fn add_thread(&self, doorbells: &Arc<Doorbells>) {
        remember(&self.threads, doorbells);
    }

    pub(crate) fn add_block(&self, memory: &Arc<Memory>) {
        remember(&self.blocks, memory);
    }

    pub(crate) fn close(self) {
        living(self.threads).chain([self.common]).for_each(|page| page.close());
        living(self.blocks).for_each(|block| block.detach());
    }
}

fn remember<T>(list: &Mutex<Vec<Weak<T>>>, item: &Arc<T>) {
    let mut list = list.lock().unwrap_or_else(PoisonError::into_inner);
    list.retain(|item| item.strong_count() > 0);
    list.push(Arc::downgrade(item));
}

fn living<T>(list: Mutex<Vec<Weak<T>>>) -> impl Iterator<Item = Arc<T>> {
    let list = list.into_inner().unwrap_or_else(PoisonError::into_inner);
    list.into_iter().filter_map(|item| item.upgrade())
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
