//! What the provider keeps behind a context: the UARs and the device memory that it has mapped,
//! and what it needs for annotations.

use std::{
    collections::BTreeMap,
    ffi::c_int,
    mem::offset_of,
    sync::{atomic::AtomicU32, Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use vhca_abi::annotation::Diagnostics;

use crate::{
    annotate::Annotator,
    queues::Domain,
    sys::{
        ffi::{c, Errno, Extended, Result},
        memory::Memory,
        process::PerProcess,
        spin::Locking,
    },
    uar::UserUar,
};

/// The most thread domains of a context that have a UAR to themselves, in one process.
const DEDICATED_UARS: usize = 128;

pub(crate) type Context = Extended<c::verbs_context, Mappings>;

pub(crate) struct Mappings {
    command_fd: c_int,
    is_imported: bool,
    pub(crate) diagnostics: Diagnostics,
    pub(crate) is_connectx: bool,
    /// A UAR's count of doorbells is in the memory of one process, so a child needs its own UAR.
    processes: PerProcess<ProcessMappings>,
}

struct ProcessMappings {
    /// For the queues that have no dedicated UAR.
    common: Arc<UserUar>,
    annotator: Arc<Annotator>,
    /// The count of asynchronous events that the program has got, by the address of their object.
    async_events: Mutex<BTreeMap<usize, u32>>,
    dedicated: Mutex<Vec<Weak<UserUar>>>,
    blocks: Mutex<Vec<Weak<Memory<AtomicU32>>>>,
}

impl Mappings {
    pub(crate) fn open(command_fd: c_int, is_imported: bool) -> Result<Self> {
        let mappings = Self {
            command_fd,
            is_imported,
            diagnostics: Diagnostics::NONE,
            is_connectx: false,
            processes: PerProcess::new(),
        };
        let uar = &mappings.own()?.common;
        Ok(Self { diagnostics: uar.diagnostics(), is_connectx: uar.is_connectx(), ..mappings })
    }

    /// This process's annotator, if the device takes annotations.
    pub(crate) fn annotator(&self) -> Option<&Arc<Annotator>> {
        let own = self.diagnostics.contains(Diagnostics::ANNOTATIONS).then(|| self.own().ok());
        Some(&own??.annotator)
    }

    pub(crate) fn with_async_events<R>(
        &self,
        work: impl FnOnce(&mut BTreeMap<usize, u32>) -> R,
    ) -> Option<R> {
        let events = &self.processes.existing()?.async_events;
        Some(work(&mut events.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// The UAR for a queue that this process creates in `domain`.
    pub(crate) fn uar(&self, domain: &Domain) -> Result<Arc<UserUar>> {
        match domain.thread.as_ref().and_then(|thread| thread.uar()) {
            Some(dedicated) => Ok(Arc::clone(dedicated)),
            None => self.common_uar(),
        }
    }

    /// The UAR that any thread of this process may ring.
    pub(crate) fn common_uar(&self) -> Result<Arc<UserUar>> {
        Ok(Arc::clone(&self.own()?.common))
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

    pub(crate) fn add_block(&self, memory: &Arc<Memory<AtomicU32>>) -> Result {
        pruned(&self.own()?.blocks).push(Arc::downgrade(memory));
        Ok(())
    }

    /// Unmaps everything from this process, even what it has inherited or not destroyed. A mapping
    /// would keep the kernel's context, and all that it has pinned, until the process ends.
    ///
    /// # Safety
    ///
    /// No object of the context may be used afterwards.
    pub(crate) unsafe fn close(self) {
        if let Some(own) = self.processes.existing() {
            own.annotator.close();
        }
        // SAFETY: Only the context's queues and its annotator use its UARs. The caller promises that
        // the queues are idle, and an annotator does nothing once it is closed, or in a child.
        let close_uar = |uar: &UserUar| unsafe {
            uar.pages.iter().for_each(|page| page.detach());
            uar.kick.iter().for_each(|page| page.0.detach());
        };
        for mappings in self.processes.all() {
            close_uar(&mappings.common);
            for_each_living(&mappings.dedicated, close_uar);
            // SAFETY: Only an `ibv_dm` of the context uses a block, and none is used afterwards.
            for_each_living(&mappings.blocks, |block| unsafe { block.detach() });
        }
    }

    fn own(&self) -> Result<&ProcessMappings> {
        self.processes.get(|| {
            let common = Arc::new(UserUar::open(self.command_fd, Locking::NEEDED)?);
            let annotator = Annotator::new(Arc::clone(&common), self.is_imported)?;
            Ok(ProcessMappings {
                common,
                annotator,
                async_events: Mutex::default(),
                dedicated: Mutex::default(),
                blocks: Mutex::default(),
            })
        })
    }
}

fn pruned<T>(list: &Mutex<Vec<Weak<T>>>) -> MutexGuard<'_, Vec<Weak<T>>> {
    let mut list = list.lock().unwrap_or_else(PoisonError::into_inner);
    list.retain(|item| item.strong_count() > 0);
    list
}

/// Visits the items that are still alive. A locked list is skipped: an ancestor's thread held it at the fork.
fn for_each_living<T>(list: &Mutex<Vec<Weak<T>>>, visit: impl Fn(&T)) {
    if let Ok(list) = list.try_lock() {
        list.iter().filter_map(Weak::upgrade).for_each(|item| visit(&item));
    }
}

/// # Safety
///
/// `context` must be one of this provider's, and stay open for `'a`.
pub(crate) unsafe fn of<'a>(context: *mut c::ibv_context) -> &'a Mappings {
    // SAFETY: `context::open` made the context as a `Context`, and only closing it drops the data.
    unsafe { Context::data(container(context)) }
}

pub(crate) fn container(context: *mut c::ibv_context) -> *mut c::verbs_context {
    context.wrapping_byte_sub(offset_of!(c::verbs_context, context)).cast()
}
