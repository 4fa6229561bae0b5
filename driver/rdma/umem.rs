// SPDX-License-Identifier: GPL-2.0

//! Pinned memory of a process.

use core::ptr::NonNull;

use kernel::{error::from_err_ptr, page::PAGE_SIZE, prelude::*};

use super::{bindings as c, Access};

/// A range of a process's memory.
#[derive(Clone, Copy)]
pub(crate) struct UserRange {
    pub(crate) start: u64,
    pub(crate) length: u64,
    /// The address by which the device knows its first byte.
    pub(crate) iova: u64,
}

/// Pages that are pinned, mapped for DMA, and charged to the process's locked-memory limit.
///
/// # Invariants
///
/// `umem` came from `ib_umem_get_va` or `ib_umem_dmabuf_get_pinned`, and is owned by this value.
pub(crate) struct Umem {
    umem: NonNull<c::ib_umem>,
    page_size: usize,
    offset: usize,
}

// SAFETY: Any task may release an `ib_umem`.
unsafe impl Send for Umem {}
// SAFETY: The methods that take `&self` only read the `ib_umem`.
unsafe impl Sync for Umem {}

impl Umem {
    /// Pins a range of the current process or of its `dmabuf`, and picks the largest of `page_sizes` that fits it.
    ///
    /// # Safety
    ///
    /// `device` must be registered, and must outlive the result.
    pub(super) unsafe fn pin(
        device: *mut c::ib_device,
        dmabuf: Option<c_int>,
        UserRange {
            start,
            length,
            iova,
        }: UserRange,
        access: Access,
        page_sizes: u64,
    ) -> Result<Self> {
        let (start, length, access) = (start.try_into()?, length.try_into()?, access.to_c());
        // SAFETY: The caller promises the device. ib_core checks the range, and a dma-buf's
        // structure begins with its `ib_umem`.
        let umem = from_err_ptr(unsafe {
            match dmabuf {
                None => c::rdma_helper_umem_get(device, start, length, access),
                Some(file) => {
                    c::ib_umem_dmabuf_get_pinned(device, start, length, file, access).cast()
                }
            }
        })?;
        // INVARIANT: The pointer is new, and dropping `this` releases it.
        let mut this = Self {
            umem: NonNull::new(umem).ok_or(ENOMEM)?,
            page_size: 0,
            offset: 0,
        };
        // The device adds an offset of its own, so only the bus need be aligned to a large page. Behind
        // an IOMMU, the process's addresses would often allow none.
        // SAFETY: `umem` is valid, and has at least one page.
        let on_bus = unsafe { c::rdma_helper_umem_start(umem) };
        let iova = on_bus - on_bus % PAGE_SIZE as u64 + iova % PAGE_SIZE as u64;
        // SAFETY: `umem` is valid, and nobody else has it yet.
        this.page_size = unsafe { c::ib_umem_find_best_pgsz(umem, page_sizes.try_into()?, iova) };
        this.offset = usize::try_from(iova)?
            .checked_rem(this.page_size)
            .ok_or(EINVAL)?;
        Ok(this)
    }

    pub(crate) fn page_size(&self) -> usize {
        self.page_size
    }

    /// Where the range begins in its first page.
    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    pub(crate) fn page_count(&self) -> usize {
        // SAFETY: The `ib_umem` is valid by the invariant, and the page size was chosen for it.
        unsafe { c::rdma_helper_umem_num_blocks(self.umem.as_ptr(), self.page_size) }
    }

    /// The bus address of each page.
    pub(crate) fn pages(&self) -> impl Iterator<Item = u64> + '_ {
        let mut iter = c::ib_block_iter::default();
        // SAFETY: The `ib_umem` is valid by the invariant, and the page size was chosen for it.
        unsafe { c::rdma_helper_block_iter_start(&mut iter, self.umem.as_ptr(), self.page_size) };
        core::iter::from_fn(move || {
            let mut address = 0;
            // SAFETY: `iter` was started on the scatter list of `self`, which is still borrowed.
            unsafe { c::rdma_helper_block_iter_next(&mut iter, &mut address) }.then_some(address)
        })
        .fuse()
    }
}

impl Drop for Umem {
    fn drop(&mut self) {
        // SAFETY: This value owns the `ib_umem`, by the invariant.
        unsafe { c::ib_umem_release(self.umem.as_ptr()) };
    }
}
