// SPDX-License-Identifier: GPL-2.0

//! Pinned memory of a process.

use core::{marker::PhantomData, ptr::NonNull};

use kernel::{error::from_err_ptr, page::PAGE_SIZE, prelude::*};

use crate::{bindings as c, registration::RegistrationGuard, Access, Udata};

/// A range of a process's memory.
#[derive(Clone, Copy)]
pub struct UserRange {
    /// The address of the first byte in the process.
    pub start: u64,
    /// The number of bytes.
    pub length: u64,
    /// The address by which the device knows the first byte.
    pub iova: u64,
}

impl UserRange {
    /// Takes the fields in the order in which verbs have them.
    pub fn new(start: u64, length: u64, iova: u64) -> Self {
        Self {
            start,
            length,
            iova,
        }
    }
}

/// Pages that are pinned, mapped for DMA, and charged to the process's locked-memory limit.
///
/// A `Umem` cannot outlive what its device borrows for `'bound`.
///
/// # Invariants
///
/// `umem` comes from `ib_umem_get_va` or `ib_umem_dmabuf_get_pinned` for the device of `_guard`,
/// and is owned.
pub struct Umem<'bound> {
    umem: NonNull<c::ib_umem>,
    page_size: usize,
    offset: usize,
    _guard: RegistrationGuard,
    _bound: PhantomData<&'bound ()>,
}

// SAFETY: Any task may release an `ib_umem` and the guard.
unsafe impl Send for Umem<'_> {}
// SAFETY: The methods that take `&self` only read the `ib_umem`.
unsafe impl Sync for Umem<'_> {}

impl<'bound> Umem<'bound> {
    /// Pins a range of the calling process or of its `dmabuf`, and picks the largest of
    /// `page_sizes` that fits it.
    pub fn pin<D: 'bound>(
        udata: &Udata<'_, D>,
        dmabuf: Option<c_int>,
        range: UserRange,
        access: Access,
        page_sizes: u64,
    ) -> Result<Self> {
        let guard = udata.registration_guard()?;
        let device = guard.device().as_ptr();
        let start = range.start.try_into()?;
        let length = range.length.try_into()?;
        // SAFETY: The guard keeps the device registered, and a `Udata` exists only in a process.
        // `ib_core` checks the range, and a dma-buf's structure begins with its `ib_umem`.
        let umem = from_err_ptr(unsafe {
            match dmabuf {
                None => c::ib_umem_get_va(device, start, length, access.to_c()),
                Some(file) => {
                    c::ib_umem_dmabuf_get_pinned(device, start, length, file, access.to_c()).cast()
                }
            }
        })?;
        // INVARIANT: The pointer is new, and dropping `this` releases it.
        let mut this = Self {
            umem: NonNull::new(umem).ok_or(ENOMEM)?,
            page_size: 0,
            offset: 0,
            _guard: guard,
            _bound: PhantomData,
        };
        // The driver gets an offset into the first page, so only the DMA address need be aligned
        // to a large page. Behind an IOMMU, the process's addresses would often allow none.
        // SAFETY: `umem` is valid, and has at least one page.
        let dma_address = unsafe { c::ib_umem_start_dma_addr(umem) };
        let iova = dma_address - dma_address % PAGE_SIZE as u64 + range.iova % PAGE_SIZE as u64;
        // SAFETY: `umem` is valid, and nobody else has it yet.
        this.page_size = unsafe { c::ib_umem_find_best_pgsz(umem, page_sizes.try_into()?, iova) };
        this.offset = usize::try_from(iova)?
            .checked_rem(this.page_size)
            .ok_or(EINVAL)?;
        Ok(this)
    }

    /// Returns the size of the pages.
    pub fn page_size(&self) -> usize {
        self.page_size
    }

    /// Returns where the range begins in its first page.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Returns the number of pages.
    pub fn page_count(&self) -> usize {
        // SAFETY: The `ib_umem` is valid by the invariant, and the page size was chosen for it.
        unsafe { c::ib_umem_num_dma_blocks(self.umem.as_ptr(), self.page_size) }
    }

    /// Returns the DMA address of each page.
    pub fn pages(&self) -> impl Iterator<Item = u64> + use<'_, 'bound> {
        let mut iter = c::ib_block_iter::default();
        // SAFETY: The `ib_umem` is valid by the invariant, and the page size was chosen for it.
        unsafe { c::__rdma_umem_block_iter_start(&mut iter, self.umem.as_ptr(), self.page_size) };
        core::iter::from_fn(move || {
            // SAFETY: `iter` was started on the scatter list of `self`, which is still borrowed. It
            // is at a page if it has advanced.
            unsafe {
                c::__rdma_umem_block_iter_next(&mut iter)
                    .then(|| c::rdma_block_iter_dma_address(&mut iter))
            }
        })
        .fuse()
    }
}

impl Drop for Umem<'_> {
    fn drop(&mut self) {
        // SAFETY: This value owns the `ib_umem`, by the invariant.
        unsafe { c::ib_umem_release(self.umem.as_ptr()) };
    }
}
