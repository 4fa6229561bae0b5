// SPDX-License-Identifier: GPL-2.0

//! A process's memory that is not pinned: the kernel may take any page back.

use core::{ops::Range, ptr::NonNull};

use kernel::{
    error::{from_err_ptr, to_result},
    page::PAGE_SIZE,
    prelude::*,
};

use super::{bindings as c, Access};

/// What is wanted of some pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Demand {
    /// Only those that the process has present.
    Present,
    Read,
    Write,
}

/// Whoever gives the pages of a [`Mirror`] to a device.
pub(crate) trait Revoke: Send + Sync {
    /// Returns once the device has stopped using these addresses of the process. It runs in memory
    /// reclaim, so it may sleep, but must not allocate or wait for anybody who does.
    fn revoke(&self, addresses: Range<u64>);
}

/// The address space of the process that has registered a region.
///
/// # Invariants
///
/// The pointer came from `rdma_helper_odp_root`, and is owned by this value.
pub(crate) struct AddressSpace(NonNull<c::ib_umem_odp>);

// SAFETY: Any task may use and release it.
unsafe impl Send for AddressSpace {}
// SAFETY: Making a child only reads it.
unsafe impl Sync for AddressSpace {}

impl AddressSpace {
    /// That of the current process.
    ///
    /// # Safety
    ///
    /// `device` must outlive the result and its mirrors, and stay bound for as long.
    pub(super) unsafe fn current(device: *mut c::ib_device, access: Access) -> Result<Self> {
        // SAFETY: The caller promises the device.
        let root = from_err_ptr(unsafe { c::rdma_helper_odp_root(device, access.to_c()) })?;
        // INVARIANT: The pointer is new.
        NonNull::new(root).map(Self).ok_or(ENOMEM)
    }

    /// Begins to follow some whole pages, of which none is mapped yet.
    pub(crate) fn mirror<T: Revoke>(&self, addresses: Range<u64>, owner: T) -> Result<Mirror<T>> {
        /// # Safety
        ///
        /// `owner` must point to a live `T`.
        unsafe extern "C" fn revoke<T: Revoke>(owner: *mut c_void, start: u64, end: u64) {
            // SAFETY: The caller's promise.
            unsafe { &*owner.cast::<T>() }.revoke(start..end);
        }

        let (start, end): (usize, usize) = (addresses.start.try_into()?, addresses.end.try_into()?);
        if start >= end || (start | end) % PAGE_SIZE != 0 {
            return Err(EINVAL);
        }
        let owner = KBox::pin(owner, GFP_KERNEL)?;
        let raw = core::ptr::from_ref::<T>(&owner).cast_mut().cast();
        // SAFETY: The root is valid by the invariant. The owner does not move, and a mirror
        // releases its child before it drops the owner.
        let child = from_err_ptr(unsafe {
            c::rdma_helper_odp_child(self.0.as_ptr(), start, end - start, raw, Some(revoke::<T>))
        })?;
        // INVARIANT: The pointer is new, and follows these addresses.
        Ok(Mirror {
            child: NonNull::new(child).ok_or(ENOMEM)?,
            addresses,
            owner,
        })
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        // SAFETY: This value owns the root, by the invariant. Its children do not need it.
        unsafe { c::rdma_helper_odp_release_root(self.0.as_ptr()) };
    }
}

/// A part of an address space. Dropping it revokes every page.
///
/// # Invariants
///
/// `child` came from `rdma_helper_odp_child` for `addresses`, and is owned by this value.
pub(crate) struct Mirror<T> {
    child: NonNull<c::ib_umem_odp>,
    addresses: Range<u64>,
    owner: Pin<KBox<T>>,
}

// SAFETY: Any task may use and release a child.
unsafe impl<T: Revoke> Send for Mirror<T> {}

impl<T: Revoke> Mirror<T> {
    pub(crate) fn owner(&self) -> &T {
        &self.owner
    }

    /// Maps whole pages for DMA. `enter` gets each one's address in the process and on the bus, and
    /// whether it may be written. It runs beside no [`Revoke::revoke`], and under the same rules.
    pub(crate) fn map(
        &mut self,
        addresses: Range<u64>,
        demand: Demand,
        enter: impl Fn(&T, u64, u64, bool),
    ) -> Result {
        let (child, Range { start, end }) = (self.child.as_ptr(), addresses);
        let is_within = self.addresses.start <= start && start < end && end <= self.addresses.end;
        if !is_within || (start | end) % PAGE_SIZE as u64 != 0 {
            return Err(EFAULT);
        }
        let (write, fault) = (demand == Demand::Write, demand != Demand::Present);
        // SAFETY: The child is valid by the invariant.
        to_result(unsafe {
            c::rdma_helper_odp_fault_and_lock(child, start, end - start, write, fault)
        })?;
        let outcome = (start..end).step_by(PAGE_SIZE).try_for_each(|page| {
            let (index, mut on_bus, mut is_writable) =
                ((page - self.addresses.start) as usize / PAGE_SIZE, 0, false);
            // SAFETY: The child is locked, and has this page.
            match to_result(unsafe {
                c::rdma_helper_odp_map_page(child, index, &mut on_bus, &mut is_writable)
            }) {
                Ok(()) => enter(&self.owner, page, on_bus, is_writable),
                Err(error) if error == ENOENT && !fault => {}
                Err(error) => return Err(error),
            }
            Ok(())
        });
        // SAFETY: It was locked above.
        unsafe { c::rdma_helper_odp_unlock(child) };
        outcome
    }
}

impl<T> Drop for Mirror<T> {
    fn drop(&mut self) {
        // SAFETY: This value owns the child, by the invariant, and the owner is still there.
        unsafe { c::rdma_helper_odp_release_child(self.child.as_ptr()) };
    }
}
