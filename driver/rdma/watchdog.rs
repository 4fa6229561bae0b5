// SPDX-License-Identifier: GPL-2.0

//! Noticing that a device has failed.
//!
//! A device that is gone raises no interrupt, so it is also asked at intervals. A dead one is handed
//! to [`Recovery`]. Until that has unregistered it, its clients get the events that they need to
//! drain their queues.

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    types::Opaque,
};

use super::{
    bindings as c, object::Object, recovery::Recovery, registration::Shared, Device, Health,
};

const CHECK_INTERVAL_MS: c_uint = 1000;
const FLUSH_INTERVAL_MS: c_uint = 4;

const PROBING: u32 = 0;
const WATCHING: u32 = 1;
const DEAD: u32 = 2;

struct State<D> {
    shared: Shared<D>,
    recovery: Recovery,
    vectors: usize,
    phase: Atomic<u32>,
}

/// A handle to the work that watches a device.
///
/// # Invariants
///
/// The work is initialized, and its function is [`watch`] for this `D`.
pub(super) struct Alarm<D>(Arc<Object<c::delayed_work, State<D>>>);

// SAFETY: Any task may queue a work, such as that of `recovery`. The rest is `Send` and `Sync`.
unsafe impl<D: Device> Send for Alarm<D> {}
// SAFETY: As for `Send`.
unsafe impl<D: Device> Sync for Alarm<D> {}

impl<D: Device> Alarm<D> {
    /// Handles a vector's events, and has the device looked at if they say that it is dead.
    pub(super) fn interrupt(&self, vector: usize) {
        let Shared {
            device,
            events,
            workers,
        } = &self.0.data.shared;
        if device.interrupt(vector, events, workers) == Health::Dead {
            // SAFETY: The work is initialized. It runs only until its `Watchdog` is dropped.
            unsafe { c::rdma_helper_hurry_work(self.0.core.get()) };
        }
    }
}

/// Watches a device until it is dropped.
pub(super) struct Watchdog<D: Device>(Alarm<D>);

impl<D: Device> Watchdog<D> {
    /// # Safety
    ///
    /// The result must be dropped while what `D` borrows still lives. `shared`'s events must be for
    /// `D`'s objects.
    pub(super) unsafe fn start(
        shared: Shared<D>,
        vectors: usize,
        recovery: Recovery,
    ) -> Result<Self> {
        let data = State {
            shared,
            recovery,
            vectors,
            phase: Atomic::new(PROBING),
        };
        let object = Arc::new(
            Object {
                core: Opaque::<c::delayed_work>::zeroed(),
                data,
            },
            GFP_KERNEL,
        )?;
        // SAFETY: The work does not move, and the result stops it before it is freed.
        unsafe {
            c::rdma_helper_init_work(object.core.get(), Some(watch::<D>));
            c::rdma_helper_queue_work(object.core.get(), CHECK_INTERVAL_MS);
        }
        // INVARIANT: The work has just been initialized.
        Ok(Self(Alarm(object)))
    }

    pub(super) fn alarm(&self) -> Alarm<D> {
        Alarm(self.0 .0.clone())
    }

    /// From now on a failure brings a recovery. An earlier one fails the probe, since recovering
    /// instead would loop for ever on a permanent error.
    pub(super) fn finish_probe(&self) -> Result {
        let phase = &self.0 .0.data.phase;
        phase
            .cmpxchg(PROBING, WATCHING, Relaxed)
            .map(drop)
            .map_err(|_| EIO)
    }
}

impl<D: Device> Drop for Watchdog<D> {
    fn drop(&mut self) {
        // SAFETY: The work is initialized, by the invariant.
        unsafe { c::disable_delayed_work_sync(self.0 .0.core.get()) };
    }
}

/// # Safety
///
/// `work` must be that of a [`Watchdog`] for `D`.
unsafe extern "C" fn watch<D: Device>(work: *mut c::work_struct) {
    let work = work.cast::<c::delayed_work>();
    // SAFETY: A delayed work begins with its work, and the watchdog's drop waits for this call.
    let State {
        shared,
        recovery,
        vectors,
        phase,
    } = unsafe { Object::<_, State<D>>::get(work) };
    let Shared {
        device,
        events,
        workers,
    } = shared;
    let interval = match device.check_health() {
        Health::Alive => {
            // This makes up for a lost interrupt.
            as_if_interrupted(|| {
                (0..*vectors).for_each(|vector| _ = device.interrupt(vector, events, workers))
            });
            CHECK_INTERVAL_MS
        }
        Health::Dead => {
            let before = phase.xchg(DEAD, Relaxed);
            as_if_interrupted(|| {
                if before != DEAD {
                    events.device_fatal();
                }
                // SAFETY: The promise to `Watchdog::start`.
                unsafe { events.report_flushes::<D>() };
            });
            if before == WATCHING {
                recovery.request();
            }
            FLUSH_INTERVAL_MS
        }
    };
    // SAFETY: The work is the one that is running.
    unsafe { c::rdma_helper_queue_work(work, interval) };
}

/// Clients' handlers raise soft interrupts, and expect them to run on the way out.
fn as_if_interrupted(report: impl FnOnce()) {
    // SAFETY: The calls are paired, and events are reported without sleeping.
    unsafe { c::rdma_helper_bh_disable() };
    report();
    // SAFETY: As above.
    unsafe { c::rdma_helper_bh_enable() };
}
