// SPDX-License-Identifier: GPL-2.0

//! Noticing that a device has failed, and bringing it back.
//!
//! A device that is gone raises no interrupt, so it is also asked at intervals. A dead one is
//! unbound and probed again, which resets it. Until the unbind is over, its clients get the events
//! that they need to drain their queues.

use kernel::{
    device::{self, Bound},
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::{delay::fsleep, Delta},
    types::Opaque,
};

use super::{bindings as c, object::Object, registration::Shared, Device, Health};

const CHECK_INTERVAL_MS: c_uint = 1000;
const FLUSH_INTERVAL_MS: c_uint = 4;

/// The unbind discards the events that programs have not read by then.
const GRACE_MS: i64 = 200;

const PROBING: u32 = 0;
const WATCHING: u32 = 1;
const UNBINDING: u32 = 2;
const DEAD: u32 = 3;

struct State<'bound, D> {
    shared: Shared<D>,
    parent: &'bound device::Device<Bound>,
    vectors: usize,
    phase: Atomic<u32>,
}

/// A handle to the work that watches a device.
///
/// # Invariants
///
/// The work is initialized, and its function is [`watch`] for this `D`.
pub(super) struct Alarm<'bound, D>(Arc<Object<c::delayed_work, State<'bound, D>>>);

// SAFETY: Any task may queue a work, and the state is `Send` and `Sync`.
unsafe impl<D: Device> Send for Alarm<'_, D> {}
// SAFETY: As for `Send`.
unsafe impl<D: Device> Sync for Alarm<'_, D> {}

impl<D: Device> Alarm<'_, D> {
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
pub(super) struct Watchdog<'bound, D: Device>(Alarm<'bound, D>);

impl<'bound, D: Device> Watchdog<'bound, D> {
    /// # Safety
    ///
    /// The result must be dropped before `'bound` ends. `shared`'s events must be for `D`'s objects.
    pub(super) unsafe fn start(
        parent: &'bound device::Device<Bound>,
        shared: Shared<D>,
        vectors: usize,
    ) -> Result<Self> {
        let data = State {
            shared,
            parent,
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

    pub(super) fn alarm(&self) -> Alarm<'bound, D> {
        Alarm(self.0 .0.clone())
    }

    /// From now on a failure brings a new probe. One before fails this probe, or a lasting fault
    /// would never let the probes end.
    pub(super) fn finish_probe(&self) -> Result {
        let phase = &self.0 .0.data.phase;
        phase
            .cmpxchg(PROBING, WATCHING, Relaxed)
            .map(drop)
            .map_err(|_| EIO)
    }

    /// From now on a failure brings no new probe.
    pub(super) fn expect_unbind(&self) {
        let _ = self.0 .0.data.phase.cmpxchg(WATCHING, UNBINDING, Relaxed);
    }
}

impl<D: Device> Drop for Watchdog<'_, D> {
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
        parent,
        vectors,
        phase,
    } = unsafe { Object::<_, State<'_, D>>::get(work) };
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
                probe_again(parent);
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

/// The unbind waits for the watchdog, so it needs a thread of its own.
fn probe_again(parent: &device::Device<Bound>) {
    /// # Safety
    ///
    /// The thread must own a reference to `device`, and one to this module.
    unsafe extern "C" fn run(device: *mut c_void) -> c_int {
        fsleep(Delta::from_millis(GRACE_MS));
        // SAFETY: The caller's promise. The probe reports its own failure.
        unsafe {
            c::device_reprobe(device.cast());
            kernel::bindings::put_device(device.cast());
            c::rdma_helper_leave_module_thread()
        }
    }

    let raw = core::ptr::from_ref(parent)
        .cast::<kernel::bindings::device>()
        .cast_mut();
    // SAFETY: `Device` is a transparent wrapper. The thread gets its references, if it starts.
    unsafe {
        kernel::bindings::get_device(raw);
        if !c::rdma_helper_start_module_thread(Some(run), raw.cast()) {
            kernel::bindings::put_device(raw);
            dev_err!(parent, "cannot probe the device again\n");
        }
    }
}
