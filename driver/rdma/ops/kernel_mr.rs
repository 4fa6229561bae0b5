// SPDX-License-Identifier: GPL-2.0

//! The regions of the kernel's own clients.

use kernel::{
    bindings::scatterlist,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

use super::{
    super::{bindings as c, object::Object, work::KernelRegion, Access, Device, KernelMr},
    memory::allocate,
    status,
};

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
    table.get_dma_mr = Some(get_dma_mr::<D>);
    table.alloc_mr = Some(alloc_mr::<D>);
    table.map_mr_sg = Some(map_mr_sg::<D>);
}

fn allocate_kernel<D: Device>(kind: c::ib_mr_type, region: Result<D::KernelMr>) -> *mut c::ib_mr {
    let allocate = |region: D::KernelMr| {
        allocate(
            region.key(),
            kind,
            KernelRegion {
                region,
                pages: Atomic::new(0),
            },
        )
    };
    region.and_then(allocate).unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn get_dma_mr<D: Device>(pd: *mut c::ib_pd, access: c_int) -> *mut c::ib_mr {
    // SAFETY: By the contract the PD's data is initialized.
    let pd = unsafe { Object::get(pd) };
    allocate_kernel::<D>(
        c::IB_MR_TYPE_DMA,
        Access::from_c(access).and_then(|access| D::KernelMr::whole(pd, access)),
    )
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn alloc_mr<D: Device>(
    pd: *mut c::ib_pd,
    kind: c::ib_mr_type,
    pages: u32,
) -> *mut c::ib_mr {
    if kind != c::IB_MR_TYPE_MEM_REG {
        return EINVAL.to_ptr();
    }
    // SAFETY: By the contract the PD's data is initialized.
    allocate_kernel::<D>(kind, D::KernelMr::fast(unsafe { Object::get(pd) }, pages))
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn map_mr_sg<D: Device>(
    mr: *mut c::ib_mr,
    list: *mut scatterlist,
    entries: c_int,
    offset: *mut c_uint,
) -> c_int {
    // SAFETY: By the contract the pointers are valid, and only the kernel's regions are mapped.
    unsafe {
        Object::<_, KernelRegion<D::KernelMr>>::get(mr)
            .pages
            .store(0, Relaxed);
        c::ib_sg_to_pages(mr, list, entries, offset, Some(set_page::<D>))
    }
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn set_page<D: Device>(mr: *mut c::ib_mr, address: u64) -> c_int {
    // SAFETY: This is the region that `map_mr_sg` was given.
    let KernelRegion { region, pages } = unsafe { Object::<_, KernelRegion<D::KernelMr>>::get(mr) };
    status(|| region.set_page(pages.fetch_add(1, Relaxed), address))
}
