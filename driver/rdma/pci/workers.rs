// SPDX-License-Identifier: GPL-2.0

//! Threads for a device's work that may sleep for long, such as page faults.

use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Release},
        Arc,
    },
    types::Opaque,
};

use super::Function;
use crate::{bindings as c, object::Object};

/// This many pieces of work can be stuck before any other has to wait.
const WORKERS: usize = 16;

struct State {
    /// The work is queued or running.
    is_busy: Atomic<bool>,
    /// The device for which the work's function was chosen, or null during its probe.
    device: Atomic<*mut c_void>,
}

/// Runs [`Function::work`] when asked.
///
/// # Invariants
///
/// Each work is initialized and pinned. Until it is disabled, its device is null or valid.
pub struct Workers(KVec<Pin<KBox<Object<c::delayed_work, State>>>>);

// SAFETY: Any task may free a work that has been disabled, and the state is atomic.
unsafe impl Send for Workers {}
// SAFETY: Several tasks may queue a work at once, and the state is atomic.
unsafe impl Sync for Workers {}

impl Workers {
    /// Has [`Function::work`] called soon, unless the probe is still running. This does not sleep.
    pub fn wake(&self) {
        let mut workers = self.0.iter();
        let idle = workers.find(|worker| !worker.data.is_busy.xchg(true, Full));
        // With none idle, whichever finishes first must look again.
        for worker in idle.map_or(&self.0[..], core::slice::from_ref) {
            // SAFETY: The work is initialized, by the invariant.
            unsafe { c::rdma_helper_queue_work(worker.core.get(), 0) };
        }
    }
}

/// Disables the workers when it is dropped, and keeps their device until then.
pub(super) struct WorkqueueGuard<D> {
    workers: Arc<Workers>,
    device: Option<Arc<D>>,
}

impl<D: Function> WorkqueueGuard<D> {
    pub(super) fn new() -> Result<Self> {
        let mut workers = KVec::new();
        for _ in 0..WORKERS {
            let core = Opaque::zeroed();
            let data = State {
                is_busy: Atomic::new(false),
                device: Atomic::new(core::ptr::null_mut()),
            };
            let worker = KBox::pin(Object { core, data }, GFP_KERNEL)?;
            // SAFETY: The work is new, and pinned.
            unsafe { c::rdma_helper_init_work(worker.core.get(), Some(run::<D>)) };
            workers.push(worker, GFP_KERNEL)?;
        }
        // INVARIANT: Each work has been initialized, and has no device yet.
        Ok(Self {
            workers: Arc::new(Workers(workers), GFP_KERNEL)?,
            device: None,
        })
    }

    pub(super) fn workers(&self) -> Arc<Workers> {
        self.workers.clone()
    }

    /// # Safety
    ///
    /// This must be called only once, and `self` dropped while what `D` borrows still lives.
    pub(super) unsafe fn start(&mut self, device: Arc<D>) {
        let raw = Arc::as_ptr(self.device.insert(device)).cast_mut().cast();
        for worker in &self.workers.0 {
            // INVARIANT: `self` keeps the device, and disables the works before it drops it.
            worker.data.device.store(raw, Release);
        }
    }
}

impl<D> Drop for WorkqueueGuard<D> {
    fn drop(&mut self) {
        for worker in &self.workers.0 {
            // SAFETY: The work is initialized, by the invariant of `Workers`.
            unsafe { c::disable_delayed_work_sync(worker.core.get()) };
        }
    }
}

/// # Safety
///
/// `work` must be one that a [`WorkqueueGuard<D>`] has made.
unsafe extern "C" fn run<D: Function>(work: *mut c::work_struct) {
    // SAFETY: A delayed work begins with its work, and the guard's drop waits for this call.
    let state = unsafe { Object::<c::delayed_work, State>::get(work.cast()) };
    state.is_busy.xchg(true, Full);
    // SAFETY: The work is not disabled yet, so its device is null or a valid `D`, by the invariant.
    if let Some(device) = unsafe { state.device.load(Acquire).cast::<D>().as_ref() } {
        device.work();
    }
    state.is_busy.store(false, Release);
}
