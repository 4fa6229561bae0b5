// SPDX-License-Identifier: GPL-2.0

//! What a process can map.

use kernel::{dma::Coherent, error::to_result, page::PAGE_SIZE, pci, prelude::*};

use super::bindings as c;

/// The memory type with which a process maps a BAR.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caching {
    Uncached,
    /// The kernel must have the BAR as a [`WriteCombiningBar`](super::WriteCombiningBar), or not at all.
    WriteCombining,
}

/// Memory for a process to map. ib_core replaces it with zeroes when the device goes away.
pub(crate) enum Mapping<'a> {
    /// Pages of a BAR.
    Bar {
        device: &'a pci::Device,
        bar: u32,
        offset: usize,
        bytes: usize,
        caching: Caching,
    },
    /// The first page of coherent memory.
    ReadOnly(&'a Coherent<[u64]>),
}

impl Mapping<'_> {
    /// # Safety
    ///
    /// The pointers must be those that ib_core passed to `mmap`, and `self` must last as long as
    /// `entry`, which belongs to that context.
    pub(super) unsafe fn insert(
        self,
        context: *mut c::ib_ucontext,
        vma: *mut kernel::bindings::vm_area_struct,
        entry: *mut c::rdma_user_mmap_entry,
    ) -> Result {
        match self {
            Self::Bar {
                device,
                bar,
                offset,
                bytes,
                caching,
            } => {
                if (offset | bytes) % PAGE_SIZE != 0
                    || offset.saturating_add(bytes) as u64 > device.resource_len(bar)?
                {
                    return Err(EINVAL);
                }
                let address = device.resource_start(bar)? + offset as u64;
                let combine = caching == Caching::WriteCombining;
                // SAFETY: The caller promises the pointers, and the pages are the device's own.
                to_result(unsafe {
                    c::rdma_helper_mmap_io(context, vma, address, bytes, combine, entry)
                })
            }
            Self::ReadOnly(memory) if memory.size() >= PAGE_SIZE => {
                // SAFETY: The caller promises the pointers. The mapping keeps the entry, and so the page.
                to_result(unsafe {
                    c::rdma_helper_mmap_read_only(context, vma, memory.as_ptr().cast(), entry)
                })
            }
            Self::ReadOnly(_) => Err(EINVAL),
        }
    }
}
