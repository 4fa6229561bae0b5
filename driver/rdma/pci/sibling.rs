// SPDX-License-Identifier: GPL-2.0

//! Registers in another function of a device's slot, which has no driver of its own.

use core::ptr::NonNull;

use kernel::{
    bindings, device::Bound, error::to_result, page::PAGE_SIZE, pci, prelude::*, sync::aref::ARef,
    types::ScopeGuard,
};

use super::as_raw;

/// The first page of a BAR of such a function. The CPU only writes to it.
///
/// The functions of a slot are unplugged together. If an administrator removes this one alone in
/// sysfs, its BAR is no longer reserved, as for any C driver that uses `pci_get_slot`.
///
/// # Invariants
///
/// `function` is enabled, the region of `bar` is reserved, and `start` is a mapping of its first
/// page, which is at `address`.
pub struct SiblingPage {
    function: ARef<pci::Device>,
    bar: i32,
    start: NonNull<u32>,
    address: u64,
}

// SAFETY: Any thread may use an I/O mapping, and release it and its function.
unsafe impl Send for SiblingPage {}
// SAFETY: A shared reference allows only single stores to I/O memory, which no Rust object is in.
unsafe impl Sync for SiblingPage {}

impl SiblingPage {
    /// Enables the function `number` in the slot of `own`, and reserves and maps its BAR.
    ///
    /// Fails with `ENODEV` unless that function has the vendor and device `ids`, and the BAR has a
    /// whole page. A smaller BAR could share its page with another device.
    pub fn new(
        own: &pci::Device<Bound>,
        number: u8,
        ids: (u16, u16),
        bar: u32,
        name: &'static CStr,
    ) -> Result<Self> {
        let function = find(own, number).ok_or(ENODEV)?;
        let address = function.resource_start(bar)?;
        let is_page = address != 0 && function.resource_len(bar)? >= PAGE_SIZE as u64;
        if (function.vendor_id().as_raw(), function.device_id()) != ids || !is_page {
            return Err(ENODEV);
        }
        let (raw, bar) = (as_raw(&function), i32::try_from(bar)?);
        // SAFETY: `function` is a reference, so the pointer is to a valid `pci_dev`.
        to_result(unsafe { bindings::pci_enable_device_mem(raw) })?;
        // SAFETY: The function outlives the guard, and was enabled above.
        let enabled = ScopeGuard::new(|| unsafe { bindings::pci_disable_device(raw) });
        // SAFETY: The function is live, `resource_len` has checked the BAR's number, and the name
        // outlasts the reservation.
        to_result(unsafe { bindings::pci_request_region(raw, bar, name.as_char_ptr()) })?;
        // SAFETY: The function outlives the guard, and the region was reserved above.
        let reserved = ScopeGuard::new(|| unsafe { bindings::pci_release_region(raw, bar) });
        // SAFETY: The function is live, and the BAR's number is valid.
        let start = unsafe { bindings::pci_iomap(raw, bar, PAGE_SIZE) };
        let start = NonNull::new(start).ok_or(ENOMEM)?.cast();
        reserved.dismiss();
        enabled.dismiss();
        // INVARIANT: Each of the three steps has succeeded, and none is undone.
        Ok(Self {
            function,
            bar,
            start,
            address,
        })
    }

    /// Stores 32 bits at the byte `offset`, which must be aligned and within the page.
    pub fn store32(&self, offset: usize, value: u32) -> Result {
        if offset >= PAGE_SIZE || offset % size_of::<u32>() != 0 {
            return Err(EINVAL);
        }
        // SAFETY: By the invariant the page is mapped, and the offset has been checked.
        unsafe { self.start.byte_add(offset).write_volatile(value.to_le()) };
        Ok(())
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for SiblingPage {
    fn drop(&mut self) {
        let raw = as_raw(&self.function);
        // SAFETY: By the invariant this is the function's mapping, and no reference to it is left.
        unsafe { bindings::pci_iounmap(raw, self.start.as_ptr().cast()) };
        // SAFETY: By the invariant the region is reserved.
        unsafe { bindings::pci_release_region(raw, self.bar) };
        // SAFETY: By the invariant the function is enabled.
        unsafe { bindings::pci_disable_device(raw) };
    }
}

fn find(own: &pci::Device<Bound>, number: u8) -> Option<ARef<pci::Device>> {
    const FUNCTION_BITS: u32 = 0b111;
    let own = as_raw(own);
    // SAFETY: `own` is a bound function, so its `pci_dev` and its bus are valid.
    let sibling = unsafe {
        let devfn = ((*own).devfn & !FUNCTION_BITS) | (u32::from(number) & FUNCTION_BITS);
        bindings::pci_get_slot((*own).bus, devfn)
    };
    // SAFETY: `Device` is a transparent wrapper, and `pci_get_slot` has taken a reference for it.
    NonNull::new(sibling).map(|sibling| unsafe { ARef::from_raw(sibling.cast()) })
}
