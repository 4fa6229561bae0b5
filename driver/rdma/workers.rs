// SPDX-License-Identifier: GPL-2.0

//! Threads for a device's work that may sleep for long, such as page faults.

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use kernel::{prelude::*, sync::Arc, types::Opaque};

use super::{bindings as c, object::Object, Device};

/// This many pieces of work can be stuck before any other has to wait.
const WORKERS: usize = 16;

struct State {
    /// It is queued or running.
    is_busy: AtomicBool,
    /// Points to the device that the work's function was chosen for.
    device: usize,
}

type Worker = Object<c::delayed_work, State>;

/// Runs [`Device::work`] when asked.
///
/// # Invariants
///
/// Each work is initialized, and does not move. Until it is disabled, its device is alive.
pub(crate) struct Workers(KVec<Pin<KBox<Worker>>>);

// SAFETY: Any task may queue a work, and the state is atomic or never changes.
unsafe impl Send for Workers {}
// SAFETY: As for `Send`.
unsafe impl Sync for Workers {}

/// Stops the workers when it is dropped, and keeps their device until then.
pub(super) struct Shift<D> {
    pub(super) workers: Arc<Workers>,
    _device: Arc<D>,
}

impl<D: Device> Shift<D> {
    /// # Safety
    ///
    /// The result must be dropped while what `D` borrows still lives.
    pub(super) unsafe fn start(device: &Arc<D>) -> Result<Self> {
        let mut workers = KVec::new();
        for _ in 0..WORKERS {
            let data = State {
                is_busy: AtomicBool::new(false),
                device: Arc::as_ptr(device).expose_provenance(),
            };
            let worker = KBox::pin(
                Worker {
                    core: Opaque::zeroed(),
                    data,
                },
                GFP_KERNEL,
            )?;
            // SAFETY: The work is new, and pinned.
            unsafe { c::rdma_helper_init_work(worker.core.get(), Some(run::<D>)) };
            workers.push(worker, GFP_KERNEL)?;
        }
        // INVARIANT: The result keeps the device, and disables the works before it lets go.
        Ok(Self {
            workers: Arc::new(Workers(workers), GFP_KERNEL)?,
            _device: device.clone(),
        })
    }
}

impl Workers {
    /// Has [`Device::work`] called soon. It does not sleep.
    pub(crate) fn wake(&self) {
        let idle = self
            .0
            .iter()
            .find(|worker| !worker.data.is_busy.swap(true, SeqCst));
        // With none idle, whichever finishes first must look again.
        for worker in idle.map_or(&self.0[..], core::slice::from_ref) {
            // SAFETY: The work is initialized, by the invariant.
            unsafe { c::rdma_helper_queue_work(worker.core.get(), 0) };
        }
    }

    /// Waits for the work that is running. No more is begun.
    pub(super) fn stop(&self) {
        for worker in &self.0 {
            // SAFETY: The work is initialized, by the invariant.
            unsafe { c::disable_delayed_work_sync(worker.core.get()) };
        }
    }
}

impl<D> Drop for Shift<D> {
    fn drop(&mut self) {
        self.workers.stop();
    }
}

/// # Safety
///
/// `work` must be that of a [`Worker`] whose device is a `D`.
unsafe extern "C" fn run<D: Device>(work: *mut c::work_struct) {
    // SAFETY: A delayed work begins with its work, and `stop` waits for this call.
    let state = unsafe { Object::<c::delayed_work, State>::get(work.cast()) };
    state.is_busy.store(true, SeqCst);
    // SAFETY: The device is alive, by the invariant.
    unsafe { &*core::ptr::with_exposed_provenance::<D>(state.device) }.work();
    state.is_busy.store(false, SeqCst);
}
