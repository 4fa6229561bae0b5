// SPDX-License-Identifier: GPL-2.0

//! Bringing a dead device back, while its driver stays bound.
//!
//! Recovery drops the [`Instance`] and starts another, all under the device lock. An unbind, a
//! bind, `rmmod`, and sysfs `remove` and `reset` take that lock too. So each of them comes wholly
//! before or wholly after a recovery, and finds the driver bound in between.

use kernel::{
    device::{self, Bound},
    pci,
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{Atomic, Relaxed},
        new_mutex, Arc, Mutex,
    },
    types::Opaque,
};

use super::{Driver, Function, Instance};
use crate::{bindings as c, object::Object, registration::raw_device};

/// Recovery discards the events that programs have not read by then.
const GRACE_MS: c_uint = 200;
/// How soon recovery asks again for a device lock that is taken.
const LOCK_RETRY_MS: c_uint = 20;

/// The slot is empty after a recovery that has failed.
type Slot<'bound, D> = Mutex<Option<Instance<'bound, D>>>;

struct State<'bound, T: Driver> {
    function: &'bound pci::Device<Bound>,
    instance: Pin<KBox<Slot<'bound, T::Device<'bound>>>>,
    release: Arc<Release>,
}

/// What a PCI function holds from its probe to its unbind.
///
/// # Invariants
///
/// The work is initialized, and its function is [`recover`] for this `T`.
pub struct Binding<'bound, T: Driver>(Pin<KBox<Object<c::delayed_work, State<'bound, T>>>>);

// SAFETY: Any task may queue or disable a work, and an instance may be dropped by any task.
unsafe impl<T: Driver> Send for Binding<'_, T> {}

impl<'bound, T: Driver> Binding<'bound, T> {
    /// # Safety
    ///
    /// The caller must hold the device lock, and drop the result under it before `'bound` ends.
    pub(super) unsafe fn new(function: &'bound pci::Device<Bound>) -> Result<Self> {
        let device: &device::Device<Bound> = function.as_ref();
        let release = Release {
            device: device.into(),
            is_bound: Atomic::new(true),
            is_deferred: Atomic::new(false),
        };
        let data = State {
            function,
            instance: KBox::pin_init(new_mutex!(None), GFP_KERNEL)?,
            release: Arc::new(release, GFP_KERNEL)?,
        };
        let core = Opaque::zeroed();
        let object = KBox::pin(Object { core, data }, GFP_KERNEL)?;
        let work = object.core.get();
        // SAFETY: The work is new and pinned, and `drop` disables it before it is freed.
        unsafe { c::rdma_helper_init_work(work, Some(recover::<T>)) };
        // INVARIANT: The work has just been initialized.
        let this = Self(object);
        // SAFETY: `drop` drops the instance before it frees the work, and before `'bound` ends.
        let instance = unsafe { Instance::start::<T>(function, Recovery(work)) }?;
        *this.0.data.instance.lock() = Some(instance);
        Ok(this)
    }

    /// Stops the device for good, because the machine is going down. Its clients stay.
    pub(super) fn shut_down(&self) {
        self.end_recovery();
        if let Some(instance) = &*self.0.data.instance.lock() {
            instance.device.shut_down();
        }
    }

    /// The work never waits for the device lock, so this may be called under it.
    fn end_recovery(&self) {
        // SAFETY: The work is initialized, by the invariant.
        unsafe { c::disable_delayed_work_sync(self.0.core.get()) };
    }
}

impl<T: Driver> Drop for Binding<'_, T> {
    fn drop(&mut self) {
        self.end_recovery();
        self.0.data.release.is_bound.store(false, Relaxed);
        let _instance = self.0.data.instance.lock().take();
    }
}

/// The handle by which an instance asks to be replaced.
///
/// # Invariants
///
/// The pointer is to the work of the [`Binding`] that owns, and so outlives, the instance.
pub(super) struct Recovery(*mut c::delayed_work);

impl Recovery {
    /// Does nothing once an unbind or a shutdown has begun. This does not sleep.
    pub(super) fn request(&self) {
        // SAFETY: The work is alive and initialized, by the invariant.
        unsafe { c::rdma_helper_queue_work(self.0, GRACE_MS) };
    }
}

/// # Safety
///
/// `work` must be that of a [`Binding`] for `T`.
unsafe extern "C" fn recover<T: Driver>(work: *mut c::work_struct) {
    let work = work.cast::<c::delayed_work>();
    // SAFETY: A delayed work begins with its work, and the binding's drop waits for this call.
    let state = unsafe { Object::<_, State<'_, T>>::get(work) };
    let device = raw_device(&state.release.device);
    // An unbind holds the lock while it waits for this work.
    // SAFETY: `release` holds a reference to the device.
    if unsafe { c::device_trylock(device) } == 0 {
        // SAFETY: The work is the one that is running.
        return unsafe { c::rdma_helper_queue_work(work, LOCK_RETRY_MS) };
    }
    let dead = state.instance.lock().take();
    drop(dead);
    // SAFETY: The binding drops the instance before the work, while the function is bound.
    match unsafe { Instance::start::<T>(state.function, Recovery(work)) } {
        Ok(instance) => *state.instance.lock() = Some(instance),
        Err(error) => {
            if error == EPROBE_DEFER {
                state.release.is_deferred.store(true, Relaxed);
            } else {
                dev_err!(state.function, "recovery failed with {:?}\n", error);
            }
            Release::start(state.release.clone());
        }
    }
    // SAFETY: This task took the lock above.
    unsafe { c::device_unlock(device) };
}

/// Unbinds a device whose recovery has failed, so that it can be bound again.
struct Release {
    device: ARef<device::Device>,
    /// The binding that failed still exists. The device lock guards this.
    is_bound: Atomic<bool>,
    /// The probe waits for another device, so the driver core must try it again.
    is_deferred: Atomic<bool>,
}

impl Release {
    /// The unbind waits for the recovery work, so it needs a thread of its own.
    fn start(this: Arc<Self>) {
        let raw = Arc::into_raw(this);
        // SAFETY: The thread gets the reference, if it starts.
        if !unsafe { c::rdma_helper_start_module_thread(Some(Self::run), raw.cast_mut().cast()) } {
            // SAFETY: No thread has taken the reference from `into_raw`.
            drop(unsafe { Arc::from_raw(raw) });
        }
    }

    /// # Safety
    ///
    /// `this` must come from [`Arc::into_raw`], and the thread must own a reference to this module.
    unsafe extern "C" fn run(this: *mut c_void) -> c_int {
        // SAFETY: The pointer comes from `Arc::into_raw`, and this thread owns that reference.
        let this = unsafe { Arc::<Self>::from_raw(this.cast()) };
        let device = raw_device(&this.device);
        // An administrator who was waiting for the lock goes first, and may unbind the device.
        // SAFETY: `this` holds a reference to the device.
        unsafe { c::device_lock(device) };
        let is_bound = this.is_bound.load(Relaxed);
        // SAFETY: This thread has just taken the lock.
        unsafe { c::device_unlock(device) };
        if is_bound && this.is_deferred.load(Relaxed) {
            // The driver core logs a probe that fails.
            // SAFETY: `this` holds a reference to the device, whose lock this thread does not hold.
            unsafe { c::device_reprobe(device) };
        } else if is_bound {
            // SAFETY: `this` holds a reference to the device, whose lock this thread does not hold.
            unsafe { kernel::bindings::device_release_driver(device) };
        }
        drop(this);
        // SAFETY: The thread owns a reference to this module, which `start` has taken.
        unsafe { c::rdma_helper_leave_module_thread() }
    }
}
