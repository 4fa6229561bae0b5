// SPDX-License-Identifier: GPL-2.0

//! A driver's value behind one of `ib_core`'s structures, in one allocation.
//!
//! The safety comments of this crate use two terms:
//!
//! - An object of `D` is *new* during its create verb. `ib_core` has allocated it with the size in
//!   the [`Ops`](crate::Ops) of `D`, zeroed it and set its `device`, and no other task knows it.
//! - An object of `D` is *live* from the success of that verb until its destroy verb drops the
//!   data. `ib_core` keeps each object that it passes to a verb live until the verb returns, and
//!   runs no other verb on an object beside its destroy verb. `iw_cm` does, on a QP that it holds,
//!   and that destroy verb waits for it.

use core::{marker::PhantomData, ops::Deref, ptr::NonNull};

use kernel::{prelude::*, types::Opaque};

use crate::{
    bindings as c,
    callback::Arg,
    events::{TakeFlushEvent, Target},
    registration::Shared,
};

/// A C structure, followed by the Rust value that its callbacks need.
///
/// `kmalloc` aligns memory to the largest power of two that divides its size, so an allocation
/// that C makes with the size of this type is aligned for it.
#[repr(C)]
pub(crate) struct Object<C, T> {
    pub(crate) core: Opaque<C>,
    pub(crate) data: T,
}

impl<C, T> Object<C, T> {
    /// # Safety
    ///
    /// `core` must begin an allocation for a `Self`, whose data nothing else is using.
    pub(crate) unsafe fn init(core: *mut C, data: T) {
        // SAFETY: The field is within the allocation, and the caller has exclusive access to it.
        unsafe { (&raw mut (*core.cast::<Self>()).data).write(data) };
    }

    /// # Safety
    ///
    /// `core` must begin a `Self` whose data is initialized, and is not written for `'a`.
    pub(crate) unsafe fn get<'a>(core: *mut C) -> &'a T {
        // SAFETY: `core` begins a `repr(C)` `Self`, whose data may be shared for `'a`.
        unsafe { &(*core.cast::<Self>()).data }
    }

    /// # Safety
    ///
    /// `core` must begin a `Self` whose data is initialized, and is never used again.
    pub(crate) unsafe fn drop_data(core: *mut C) {
        // SAFETY: The data is initialized, and this is its last use.
        unsafe { (&raw mut (*core.cast::<Self>()).data).drop_in_place() };
    }
}

/// Says what lies behind one of `ib_core`'s structures on a device `D`.
pub trait Kind<D> {
    /// What this crate keeps for the object.
    type State;
    /// The driver's value.
    type Data;
    /// The offset of the structure's `device` field.
    const DEVICE: usize;
}

/// Implements [`Kind`] for a structure whose data is an associated type of the driver.
macro_rules! kind {
    ($core:ident, $ops:ident::$data:ident, $state:ty) => {
        impl<D: $ops> $crate::object::Kind<D> for c::$core {
            type State = $state;
            type Data = D::$data;
            const DEVICE: usize = core::mem::offset_of!(c::$core, device);
        }
    };
}
pub(crate) use kind;

/// What lies behind the structure of an object of `D`.
pub(crate) struct Contents<D, C: Kind<D>> {
    /// This is dropped first, so a QP's token is valid until the driver has removed the QP's CQEs.
    pub(crate) data: C::Data,
    pub(crate) state: C::State,
    /// The object's name among the device's events, if it gets any.
    pub(crate) target: Option<Target>,
}

/// The allocation of an object of `D`.
pub(crate) type Slot<D, C> = Object<C, Contents<D, C>>;

/// Returns what lies behind the device of an object.
///
/// # Safety
///
/// `core` must be a new or a live object of `D` for `'a`.
unsafe fn shared_of<'a, D, C: Kind<D>>(core: *mut C) -> &'a Shared<D> {
    // SAFETY: `C::DEVICE` is the offset of a device pointer, which does not change once it is set.
    let device = unsafe { core.byte_add(C::DEVICE).cast::<*mut c::ib_device>().read() };
    // SAFETY: The object is one of `D`, and a device stays registered while it has objects.
    unsafe { Shared::of(device) }
}

/// A reference to an object of a kind that not every driver has.
///
/// A `Ref` dereferences to the driver's value if the driver implements the trait for that kind.
///
/// # Invariants
///
/// The pointer is to an object of `D` that is live for `'a`.
pub struct Ref<'a, D, C>(NonNull<C>, PhantomData<(&'a (D, C), *mut D)>);

/// The pointer must be to a live object of `D`.
impl<D, C> Arg for Ref<'_, D, C> {
    type Raw = *mut C;

    unsafe fn from_raw(core: *mut C) -> Self {
        // SAFETY: A pointer to a live object is not null.
        // INVARIANT: The caller guarantees that the object is live.
        Self(unsafe { NonNull::new_unchecked(core) }, PhantomData)
    }
}

impl<D, C> Ref<'_, D, C> {
    /// Fails for null.
    ///
    /// # Safety
    ///
    /// `core` must be null, or an object of `D` that is live for the lifetime of the result.
    pub(crate) unsafe fn new(core: *mut C) -> Result<Self> {
        // INVARIANT: The caller guarantees that an object which is not null is live.
        Ok(Self(NonNull::new(core).ok_or(EINVAL)?, PhantomData))
    }

    pub(crate) fn as_ptr(&self) -> *mut C {
        self.0.as_ptr()
    }
}

impl<'a, D, C: Kind<D>> Ref<'a, D, C> {
    fn contents(&self) -> &'a Contents<D, C> {
        // SAFETY: The object is live for `'a` by the invariant, so its slot is initialized.
        unsafe { Slot::<D, C>::get(self.0.as_ptr()) }
    }

    /// Returns the driver's value, for as long as the verb runs.
    pub fn get(&self) -> &'a C::Data {
        &self.contents().data
    }

    pub(crate) fn state(&self) -> &'a C::State {
        &self.contents().state
    }

    pub(crate) fn shared(&self) -> &'a Shared<D> {
        // SAFETY: The object is live for `'a` by the invariant.
        unsafe { shared_of(self.0.as_ptr()) }
    }

    pub(crate) fn device(&self) -> &'a D {
        &self.shared().device
    }

    /// Ends the object's events. None of its handlers is running when this returns.
    pub(crate) fn remove_from_events(&self) {
        if let Some(target) = self.contents().target {
            self.shared().events.remove(target, self.as_ptr());
        }
    }
}

impl<D, C: Kind<D>> Deref for Ref<'_, D, C> {
    type Target = C::Data;

    fn deref(&self) -> &C::Data {
        self.get()
    }
}

/// The object of a create verb.
///
/// # Invariants
///
/// The pointer is to an object of `D` that is new for `'a`.
pub(crate) struct New<'a, D, C>(*mut C, PhantomData<(&'a (D, C), *mut D)>);

/// The pointer must be to a new object of `D`.
impl<D, C> Arg for New<'_, D, C> {
    type Raw = *mut C;

    unsafe fn from_raw(core: *mut C) -> Self {
        // INVARIANT: The caller guarantees that the object is new.
        Self(core, PhantomData)
    }
}

impl<'a, D, C: Kind<D>> New<'a, D, C> {
    pub(crate) fn shared(&self) -> &'a Shared<D> {
        // SAFETY: The object is new for `'a`, by the invariant.
        unsafe { shared_of(self.0) }
    }

    pub(crate) fn as_ptr(&self) -> *mut C {
        self.0
    }

    pub(crate) fn core(&mut self) -> &mut C {
        // SAFETY: A new object is initialized, and no other task knows it.
        unsafe { &mut *self.0 }
    }

    /// Stores the object's data, after which the object is live if the verb then succeeds.
    pub(crate) fn init(self, state: C::State, data: C::Data) {
        self.write(state, data, None);
    }

    /// Stores the object's data, and begins its events. Fails if another object is `target`.
    ///
    /// # Safety
    ///
    /// The create verb must return the result. `target` must name the kind `C`, and
    /// `take_flush_event` must be absent or accept a live object of that kind.
    pub(crate) unsafe fn init_with_events(
        self,
        state: C::State,
        data: C::Data,
        target: Target,
        take_flush_event: Option<TakeFlushEvent>,
    ) -> Result {
        self.write(state, data, Some(target));
        // SAFETY: On success the object is live, and `Dying` removes it by the stored target.
        let added = unsafe { self.shared().events.add(target, self.0, take_flush_event) };
        // SAFETY: The slot was initialized above, and `ib_core` frees an object whose verb fails.
        added.inspect_err(|_| unsafe { Slot::<D, C>::drop_data(self.0) })
    }

    fn write(&self, state: C::State, data: C::Data, target: Option<Target>) {
        // SAFETY: A new object has room for its slot, and no other task uses that.
        unsafe {
            Slot::<D, C>::init(
                self.0,
                Contents {
                    data,
                    state,
                    target,
                },
            )
        };
    }
}

/// The object of a destroy verb. Dropping this ends the object's events, and drops its data.
///
/// # Invariants
///
/// Nothing uses the object once this value has been dropped.
pub(crate) struct Dying<'a, D, C: Kind<D>>(pub(crate) Ref<'a, D, C>);

/// The pointer must be to a live object of `D`, which the caller does not use again.
impl<D, C: Kind<D>> Arg for Dying<'_, D, C> {
    type Raw = *mut C;

    unsafe fn from_raw(core: *mut C) -> Self {
        // SAFETY: The object is live until this value is dropped.
        // INVARIANT: The caller does not use it again.
        Self(unsafe { Ref::from_raw(core) })
    }
}

/// The destroy verb of each kind for which `ib_core` passes a `udata`.
pub(crate) fn destroy<D, C: Kind<D>>(_: Dying<'_, D, C>, _: *mut c::ib_udata) -> Result {
    Ok(())
}

impl<D, C: Kind<D>> Drop for Dying<'_, D, C> {
    fn drop(&mut self) {
        self.0.remove_from_events();
        // SAFETY: The object's slot is initialized, and this is its last use by the invariant.
        unsafe { Slot::<D, C>::drop_data(self.0.as_ptr()) };
    }
}
