// SPDX-License-Identifier: GPL-2.0

//! Learning that a process has given up pages which an MR still pins.

use core::{marker::PhantomData, ops::Range, ptr::NonNull};

use kernel::{error::from_err_ptr, prelude::*};

use crate::{bindings as c, registration::RegistrationGuard, Udata};

/// A device that has [`UnmapNotifier`]s.
pub trait UnmapOps {
    /// What each notifier owns, and calls. As an associated type it can borrow only what the device
    /// borrows, which outlives even a notifier that has been leaked.
    type Owner: Unmapped;
}

/// The owner of an [`UnmapNotifier`].
pub trait Unmapped: Send + Sync {
    /// Learns that these addresses are about to lose their pages, by `munmap`, `mremap`, `madvise` or
    /// a new mapping. It may sleep, but must not allocate or wait for a task that does.
    fn unmapped(&self, addresses: Range<u64>);
}

/// An MMU interval notifier that ignores every change which leaves a pinned page in its place.
///
/// # Invariants
///
/// `notifier` comes from `rdma_helper_unmap_insert` for `_owner`, and is owned.
pub struct UnmapNotifier<'bound, T> {
    notifier: NonNull<c::unmap_notifier>,
    _owner: Pin<KBox<T>>,
    _guard: RegistrationGuard,
    _bound: PhantomData<(&'bound (), *mut T)>,
}

// SAFETY: Any task may remove the notifier and release the guard, and `T` is `Send`.
unsafe impl<T: Unmapped> Send for UnmapNotifier<'_, T> {}
// SAFETY: No method takes `&self`.
unsafe impl<T: Unmapped> Sync for UnmapNotifier<'_, T> {}

impl<'bound, T: Unmapped> UnmapNotifier<'bound, T> {
    /// Inserts a notifier for addresses of the process that is running a verb.
    pub fn new<D>(udata: &Udata<'_, D>, addresses: Range<u64>, owner: T) -> Result<Self>
    where
        D: UnmapOps<Owner = T> + 'bound,
    {
        /// # Safety
        ///
        /// `owner` must point to a valid `T`.
        unsafe extern "C" fn unmapped<T: Unmapped>(owner: *mut c_void, start: u64, end: u64) {
            // SAFETY: `owner` points to a valid `T`, which is `Sync`.
            unsafe { &*owner.cast::<T>() }.unmapped(start..end);
        }

        let start = usize::try_from(addresses.start)?;
        let size = usize::try_from(addresses.end)?.saturating_sub(start);
        let guard = udata.registration_guard()?;
        let owner = KBox::pin(owner, GFP_KERNEL)?;
        let raw = core::ptr::from_ref::<T>(&owner).cast_mut().cast();
        // SAFETY: A `Udata` exists only in a process, and the kernel checks the range. The owner is
        // pinned, and the result removes the notifier before it drops the owner. If the result is
        // leaked, its guard keeps the registration from ending, and so keeps what `T` borrows alive.
        let notifier = from_err_ptr(unsafe {
            c::rdma_helper_unmap_insert(start, size, raw, Some(unmapped::<T>))
        })?;
        // INVARIANT: The notifier is new, and calls this owner.
        Ok(Self {
            notifier: NonNull::new(notifier).ok_or(ENOMEM)?,
            _owner: owner,
            _guard: guard,
            _bound: PhantomData,
        })
    }
}

impl<T> Drop for UnmapNotifier<'_, T> {
    fn drop(&mut self) {
        // SAFETY: This value owns the notifier by the invariant. The call waits for its callbacks.
        unsafe { c::rdma_helper_unmap_remove(self.notifier.as_ptr()) };
    }
}
