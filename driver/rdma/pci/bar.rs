// SPDX-License-Identifier: GPL-2.0

//! A write-combining mapping of a BAR, which the kernel crate does not offer.
//!
//! The PAT allows a page only one memory type. While the kernel has a BAR mapped uncached, a
//! process that asks for write-combining silently gets an uncached mapping too.

use core::ptr::NonNull;

use kernel::{bindings, device::Bound, error::to_result, pci, prelude::*};

use super::as_raw;

/// A BAR that the CPU only writes to. Its stores are unordered until a write barrier.
///
/// # Invariants
///
/// The region of `bar` is reserved, and `start` is a mapping of its `words` 64-bit words.
pub struct WriteCombiningBar<'bound> {
    function: &'bound pci::Device<Bound>,
    bar: i32,
    start: NonNull<u64>,
    words: usize,
}

// SAFETY: Any thread may use an I/O mapping, and release it.
unsafe impl Send for WriteCombiningBar<'_> {}
// SAFETY: A shared reference allows only single stores to I/O memory, which no Rust object is in.
unsafe impl Sync for WriteCombiningBar<'_> {}

impl<'bound> WriteCombiningBar<'bound> {
    /// Reserves the BAR under `name`, and maps it.
    pub fn new(
        function: &'bound pci::Device<Bound>,
        bar: u32,
        name: &'static CStr,
    ) -> Result<Self> {
        let words = usize::try_from(function.resource_len(bar)?)? / size_of::<u64>();
        let bar = i32::try_from(bar)?;
        let raw = as_raw(function);
        // SAFETY: The function is live, `resource_len` has checked the BAR's number, and the name
        // outlasts the reservation.
        to_result(unsafe { bindings::pci_request_region(raw, bar, name.as_char_ptr()) })?;
        // SAFETY: The function is live, and the BAR's number is valid.
        let Some(start) = NonNull::new(unsafe { bindings::pci_iomap_wc(raw, bar, 0) }) else {
            // SAFETY: The region was reserved above, and nothing uses it.
            unsafe { bindings::pci_release_region(raw, bar) };
            return Err(ENOMEM);
        };
        // INVARIANT: The length 0 has mapped the whole BAR.
        Ok(Self {
            function,
            bar,
            start: start.cast(),
            words,
        })
    }

    /// Stores the word `index`.
    pub fn store(&self, index: usize, value: u64) -> Result {
        if index >= self.words {
            return Err(EINVAL);
        }
        // SAFETY: By the invariant the word is mapped, and a memory BAR is 16-byte aligned.
        unsafe { self.start.add(index).write_volatile(value.to_le()) };
        Ok(())
    }
}

impl Drop for WriteCombiningBar<'_> {
    fn drop(&mut self) {
        let raw = as_raw(self.function);
        // SAFETY: By the invariant this is the function's mapping, and no reference to it is left.
        unsafe { bindings::pci_iounmap(raw, self.start.as_ptr().cast()) };
        // SAFETY: By the invariant the region is reserved.
        unsafe { bindings::pci_release_region(raw, self.bar) };
    }
}
