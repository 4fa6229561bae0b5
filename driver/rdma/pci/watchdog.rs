// SPDX-License-Identifier: GPL-2.0

//! Noticing that a device has failed.
//!
//! A device that is gone raises no interrupt, so it is also asked at intervals. A dead one is
//! handed to [`Recovery`]. Until that has unregistered it, its clients get the events that they
//! need to drain their queues.

use kernel::{
    irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    types::Opaque,
};

use super::{recovery::Recovery, Function, Health};
use crate::{bindings as c, object::Object, Events};

const CHECK_INTERVAL_MS: c_uint = 1000;
const FLUSH_INTERVAL_MS: c_uint = 4;

const PROBING: u32 = 0;
const WATCHING: u32 = 1;
const STALE: u32 = 2;
const DEAD: u32 = 3;

struct State<D> {
    device: Arc<D>,
    events: Arc<Events>,
    recovery: Recovery,
    vectors: usize,
    phase: Atomic<u32>,
}

type Work<D> = Arc<Object<c::delayed_work, State<D>>>;

/// Watches a device until it is dropped.
///
/// # Invariants
///
/// The work is initialized, and its function is [`watch`] for this `D`.
pub(super) struct Watchdog<D>(Work<D>);

/// Handles an MSI-X vector, and runs the watchdog at once if the device reports a fatal error.
///
/// # Invariants
///
/// `work` is that of a [`Watchdog`], which disables it when it is dropped.
pub(super) struct Handler<D> {
    work: Work<D>,
    vector: usize,
}

// SAFETY: Any task may queue a work, such as that of `recovery`. The rest is `Send` and `Sync`.
unsafe impl<D: Function> Send for Handler<D> {}
// SAFETY: Several tasks may queue a work at once, and the rest is `Sync`.
unsafe impl<D: Function> Sync for Handler<D> {}

impl<D: Function> irq::Handler for Handler<D> {
    fn handle(&self) -> irq::IrqReturn {
        let State { device, events, .. } = &self.work.data;
        if device.interrupt(self.vector, events) == Health::Dead {
            // SAFETY: The work is initialized by the invariant, and may safely be disabled.
            unsafe { c::rdma_helper_hurry_work(self.work.core.get()) };
        }
        irq::IrqReturn::Handled
    }
}

impl<D: Function> Watchdog<D> {
    /// # Safety
    ///
    /// The result must be dropped while what `D` borrows still lives.
    pub(super) unsafe fn start(
        device: &Arc<D>,
        events: &Arc<Events>,
        vectors: usize,
        recovery: Recovery,
    ) -> Result<Self> {
        let data = State {
            device: device.clone(),
            events: events.clone(),
            recovery,
            vectors,
            phase: Atomic::new(PROBING),
        };
        let core = Opaque::zeroed();
        let work: Work<D> = Arc::new(Object { core, data }, GFP_KERNEL)?;
        // SAFETY: The work is new and does not move, and the result disables it before it is freed.
        unsafe {
            c::rdma_helper_init_work(work.core.get(), Some(watch::<D>));
            c::rdma_helper_queue_work(work.core.get(), CHECK_INTERVAL_MS);
        }
        // INVARIANT: The work has just been initialized.
        Ok(Self(work))
    }

    pub(super) fn handler(&self, vector: usize) -> Handler<D> {
        let work = self.0.clone();
        // INVARIANT: The work is that of `self`.
        Handler { work, vector }
    }

    /// From now on a fatal error brings a recovery. An earlier one fails the probe, since
    /// recovering instead would loop for ever on a permanent error.
    pub(super) fn finish_probe(&self) -> Result {
        let before = self.0.data.phase.cmpxchg(PROBING, WATCHING, Relaxed);
        before.map(drop).map_err(|_| EIO)
    }
}

impl<D> Drop for Watchdog<D> {
    fn drop(&mut self) {
        // SAFETY: The work is initialized, by the invariant.
        unsafe { c::disable_delayed_work_sync(self.0.core.get()) };
    }
}

/// # Safety
///
/// `work` must be that of a [`Watchdog`] for `D`.
unsafe extern "C" fn watch<D: Function>(work: *mut c::work_struct) {
    let work = work.cast::<c::delayed_work>();
    // SAFETY: A delayed work begins with its work, and the watchdog's drop waits for this call.
    let state: &State<D> = unsafe { Object::get(work) };
    let State { device, events, .. } = state;
    let interval = match device.check_health() {
        health @ (Health::Alive | Health::Stale) => {
            if health == Health::Stale && state.phase.cmpxchg(WATCHING, STALE, Relaxed).is_ok() {
                state.recovery.request();
            }
            // This makes up for a lost interrupt.
            let poll = |vector| _ = device.interrupt(vector, events);
            without_softirqs(|| (0..state.vectors).for_each(poll));
            CHECK_INTERVAL_MS
        }
        Health::Dead => {
            let before = state.phase.xchg(DEAD, Relaxed);
            without_softirqs(|| {
                if before != DEAD {
                    events.device_fatal();
                }
                events.report_flushes();
            });
            if before == WATCHING {
                state.recovery.request();
            }
            FLUSH_INTERVAL_MS
        }
    };
    // SAFETY: The work is the one that is running, so it is initialized.
    unsafe { c::rdma_helper_queue_work(work, interval) };
}

/// Clients' handlers raise softirqs, and expect them to run on the way out as after an interrupt.
fn without_softirqs(report: impl FnOnce()) {
    // SAFETY: This is process context, and events are reported without sleeping.
    unsafe { c::local_bh_disable() };
    report();
    // SAFETY: This task has disabled softirqs above.
    unsafe { c::local_bh_enable() };
}
