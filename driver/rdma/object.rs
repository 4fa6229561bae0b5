// SPDX-License-Identifier: GPL-2.0

//! A driver's value behind one of ib_core's structures, in one allocation.

use kernel::types::Opaque;

/// ib_core passes a pointer to `core`. It allocates this, zeroed, if the table gives it the size.
/// Otherwise this is a box or an `Arc` of ours.
#[repr(C)]
pub(super) struct Object<C, T> {
    pub(super) core: Opaque<C>,
    pub(super) data: T,
}

impl<C, T> Object<C, T> {
    /// # Safety
    ///
    /// `core` must begin an `Object<C, T>` whose data is not initialized.
    pub(super) unsafe fn init(core: *mut C, data: T) {
        // SAFETY: The caller promises that the place is there, and holds nothing to drop.
        unsafe { (&raw mut (*core.cast::<Self>()).data).write(data) };
    }

    /// # Safety
    ///
    /// `core` must begin an `Object<C, T>` whose data is initialized and stays so for `'a`.
    pub(super) unsafe fn get<'a>(core: *mut C) -> &'a T {
        // SAFETY: The caller's promise. Whoever has a mutable reference has promised that no other is made.
        unsafe { &(*core.cast::<Self>()).data }
    }

    /// # Safety
    ///
    /// `core` must be null, or be as [`Object::get`] needs it.
    pub(super) unsafe fn try_get<'a>(core: *mut C) -> Option<&'a T> {
        // SAFETY: The caller's promise.
        (!core.is_null()).then(|| unsafe { Self::get(core) })
    }

    /// # Safety
    ///
    /// `core` must be as [`Object::get`] needs it, and nothing else may use the data for `'a`.
    pub(super) unsafe fn get_mut<'a>(core: *mut C) -> &'a mut T {
        // SAFETY: The caller's promise.
        unsafe { &mut (*core.cast::<Self>()).data }
    }

    /// # Safety
    ///
    /// `core` must begin an `Object<C, T>` whose data is initialized and is never used again.
    pub(super) unsafe fn drop_data(core: *mut C) {
        // SAFETY: The caller's promise.
        unsafe { (&raw mut (*core.cast::<Self>()).data).drop_in_place() };
    }
}
