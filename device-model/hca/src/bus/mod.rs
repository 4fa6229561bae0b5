//! The memory that the HCA can reach: the guest's by DMA, and its own behind the doorbell BAR.

mod address_space;
mod merger;
mod payload;

use std::sync::{Arc, atomic::AtomicU64};

use vhca_abi::{
    ids::DmaAddress,
    pci::{DEVICE_MEMORY, DEVICE_MEMORY_BYTES, DEVICE_MEMORY_OFFSET},
};
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

/// The PCI bus that an HCA masters.
pub struct Bus {
    /// The guest memory that is mapped for DMA.
    pub memory: AddressSpace,
    /// The memory behind the doorbell BAR: the UARs, and then device memory.
    pub bar: Arc<MmapRegion>,
}

impl Bus {
    /// Returns the `length` bytes at `address`, if all of them are in device memory.
    pub(crate) fn device_memory(
        &self,
        address: DmaAddress,
        length: usize,
    ) -> Option<VolatileSlice<'_>> {
        let offset = address.0.checked_sub(DEVICE_MEMORY.0)? as usize;
        let whole = self.bar.get_slice(DEVICE_MEMORY_OFFSET, DEVICE_MEMORY_BYTES).ok()?;
        whole.subslice(offset, length).ok()
    }
}

/// Returns the 64-bit word `index` of `memory`, if it is in range and aligned.
#[inline]
pub(crate) fn word_at<'a>(memory: &'a VolatileSlice<'_>, index: usize) -> Option<&'a AtomicU64> {
    memory.get_atomic_ref(index * size_of::<u64>()).ok()
}

pub use self::{
    address_space::{AddressSpace, Direction},
    payload::Payload,
};
pub(crate) use self::{
    merger::{Merger, offset_in},
    payload::PayloadSink,
};
