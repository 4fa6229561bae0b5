// SPDX-License-Identifier: GPL-2.0

//! Memory regions and windows.

use kernel::{
    bindings::scatterlist,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
    types::Opaque,
};

use super::{
    super::{
        bindings as c, object::Object, Access, Caller, Demand, Device, KernelMr, Mr, Mw, Sge,
        Source, UserRange,
    },
    shared, status,
};

/// What lies behind a region of the kernel's. It begins with the driver's value.
#[repr(C)]
struct Kernel<D: Device> {
    region: D::KernelMr,
    /// The pages set so far by the `map_mr_sg` that is running.
    pages: Atomic<usize>,
}

/// ib_core leaves it to the driver to allocate a region.
fn allocate<T>(key: u32, kind: c::ib_mr_type, data: T) -> Result<*mut c::ib_mr> {
    let core = Opaque::new(c::ib_mr {
        lkey: key,
        rkey: key,
        type_: kind,
        ..Default::default()
    });
    Ok(KBox::into_raw(KBox::new(Object { core, data }, GFP_KERNEL)?).cast())
}

fn allocate_kernel<D: Device>(kind: c::ib_mr_type, region: Result<D::KernelMr>) -> *mut c::ib_mr {
    let allocate = |region: D::KernelMr| {
        allocate(
            region.key(),
            kind,
            Kernel::<D> {
                region,
                pages: Atomic::new(0),
            },
        )
    };
    region.and_then(allocate).unwrap_or_else(Error::to_ptr)
}

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
    table.get_dma_mr = Some(get_dma_mr::<D>);
    table.alloc_mr = Some(alloc_mr::<D>);
    table.map_mr_sg = Some(map_mr_sg::<D>);
    table.size_ib_mw = size_of::<Object<c::ib_mw, D::Mw>>();
    table.reg_user_mr = Some(reg_user_mr::<D>);
    table.reg_user_mr_dmabuf = Some(reg_user_mr_dmabuf::<D>);
    table.reg_dm_mr = Some(reg_dm_mr::<D>);
    table.advise_mr = Some(advise_mr::<D>);
    table.rereg_user_mr = Some(rereg_user_mr::<D>);
    table.dereg_mr = Some(dereg_mr::<D>);
    table.alloc_mw = Some(alloc_mw::<D>);
    table.dealloc_mw = Some(dealloc_mw::<D>);
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn reg_user_mr<D: Device>(
    pd: *mut c::ib_pd,
    start: u64,
    length: u64,
    iova: u64,
    access: c_int,
    handle: *mut c::ib_dmah,
    udata: *mut c::ib_udata,
) -> *mut c::ib_mr {
    if !handle.is_null() {
        return EOPNOTSUPP.to_ptr();
    }
    // SAFETY: The pointers are those of this verb.
    unsafe {
        register::<D>(
            pd,
            udata,
            Source::Process,
            UserRange {
                start,
                length,
                iova,
            },
            access,
        )
    }
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn reg_user_mr_dmabuf<D: Device>(
    pd: *mut c::ib_pd,
    start: u64,
    length: u64,
    iova: u64,
    file: c_int,
    access: c_int,
    handle: *mut c::ib_dmah,
    bundle: *mut c::uverbs_attr_bundle,
) -> *mut c::ib_mr {
    if !handle.is_null() {
        return EOPNOTSUPP.to_ptr();
    }
    let range = UserRange {
        start,
        length,
        iova,
    };
    // SAFETY: The pointers are those of this verb.
    unsafe {
        register::<D>(
            pd,
            c::rdma_helper_bundle_udata(bundle),
            Source::DmaBuf(file),
            range,
            access,
        )
    }
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn reg_dm_mr<D: Device>(
    pd: *mut c::ib_pd,
    dm: *mut c::ib_dm,
    attr: *mut c::ib_dm_mr_attr,
    bundle: *mut c::uverbs_attr_bundle,
) -> *mut c::ib_mr {
    // SAFETY: The pointers are those of this verb, and by the contract the memory's data is initialized.
    unsafe {
        let range = UserRange {
            start: (*attr).offset,
            length: (*attr).length,
            iova: 0,
        };
        let (source, access) = (
            Source::Device(Object::get(dm)),
            (*attr).access_flags as c_int,
        );
        register::<D>(
            pd,
            c::rdma_helper_bundle_udata(bundle),
            source,
            range,
            access,
        )
    }
}

/// # Safety
///
/// The pointers must be those of the verb that is running.
unsafe fn register<D: Device>(
    pd: *mut c::ib_pd,
    udata: *mut c::ib_udata,
    source: Source<'_, D>,
    range: UserRange,
    access: c_int,
) -> *mut c::ib_mr {
    let register = || {
        // SAFETY: By the contract the pointers are valid, and the PD's data is initialized.
        let (domain, caller) = unsafe { (Object::get(pd), Caller::new((*pd).device, udata)?) };
        let data = D::Mr::register(domain, &caller, source, range, Access::from_c(access)?)?;
        let mr = allocate(data.key(), c::IB_MR_TYPE_USER, data)?;
        // SAFETY: The region is new. ib_core sets these itself only for a process's own memory.
        unsafe { ((*mr).iova, (*mr).length) = (range.iova, range.length) };
        Ok(mr)
    };
    register().unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn advise_mr<D: Device>(
    pd: *mut c::ib_pd,
    advice: c::ib_uverbs_advise_mr_advice,
    flags: u32,
    list: *mut c::ib_sge,
    entries: u32,
    _: *mut c::uverbs_attr_bundle,
) -> c_int {
    let demand = match advice {
        c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => Demand::Read,
        c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => Demand::Write,
        c::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => Demand::Present,
        _ => return EOPNOTSUPP.to_errno(),
    };
    // SAFETY: By the contract the pointers are valid, and the PD's data is initialized. The list is
    // ib_core's copy, and an `Sge` has the layout of its entries.
    let (domain, workers, ranges) = unsafe {
        (
            Object::get(pd),
            &*shared::<D>((*pd).device).workers,
            core::slice::from_raw_parts(list.cast::<Sge>(), entries as usize),
        )
    };
    let may_wait = flags & c::IB_UVERBS_ADVISE_MR_FLAG_FLUSH == 0;
    status(|| D::Mr::prefetch(domain, ranges, demand, may_wait.then_some(workers)))
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn rereg_user_mr<D: Device>(
    mr: *mut c::ib_mr,
    flags: c_int,
    start: u64,
    length: u64,
    iova: u64,
    access: c_int,
    pd: *mut c::ib_pd,
    udata: *mut c::ib_udata,
) -> *mut c::ib_mr {
    let reregister = || {
        let has = |flag| flags as u32 & flag != 0;
        let range = has(c::IB_MR_REREG_TRANS).then_some(UserRange {
            start,
            length,
            iova,
        });
        let access = has(c::IB_MR_REREG_ACCESS)
            .then(|| Access::from_c(access))
            .transpose()?;
        // SAFETY: By the contract the pointers are valid and the data is initialized. ib_core holds
        // the region's lock for writing, and passes its present PD if that is not to change.
        let (region, domain, caller) = unsafe {
            (
                Object::<_, D::Mr>::get_mut(mr),
                Object::<_, D::Pd>::get(pd),
                Caller::new((*pd).device, udata)?,
            )
        };
        region.reregister(domain, &caller, range, access)
    };
    // Null tells ib_core that the region has been changed in place.
    reregister().map_or_else(Error::to_ptr, |()| core::ptr::null_mut())
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn dereg_mr<D: Device>(mr: *mut c::ib_mr, _: *mut c::ib_udata) -> c_int {
    // SAFETY: The region is valid, and its type says what `allocate` put behind it.
    unsafe {
        if !matches!((*mr).type_, c::IB_MR_TYPE_USER | c::IB_MR_TYPE_DM) {
            drop(KBox::from_raw(mr.cast::<Object<c::ib_mr, Kernel<D>>>()));
            return 0;
        }
    }
    status(|| {
        // SAFETY: By the contract the data is initialized, and no other verb is using it.
        unsafe { Object::<_, D::Mr>::get_mut(mr) }.deregister()?;
        // SAFETY: `allocate` made the pointer from such a box, and this is its last use.
        drop(unsafe { KBox::from_raw(mr.cast::<Object<c::ib_mr, D::Mr>>()) });
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn alloc_mw<D: Device>(mw: *mut c::ib_mw, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the window is new and has room for the data, and its PD exists.
    status(|| unsafe {
        let data = D::Mw::create(Object::get((*mw).pd), (*mw).type_.try_into()?)?;
        (*mw).rkey = data.key();
        Object::init(mw, data);
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn dealloc_mw<D: Device>(mw: *mut c::ib_mw) -> c_int {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe { Object::<_, D::Mw>::drop_data(mw) };
    0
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
        Object::<_, Kernel<D>>::get(mr).pages.store(0, Relaxed);
        c::ib_sg_to_pages(mr, list, entries, offset, Some(set_page::<D>))
    }
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn set_page<D: Device>(mr: *mut c::ib_mr, address: u64) -> c_int {
    // SAFETY: This is the region that `map_mr_sg` was given.
    let Kernel { region, pages } = unsafe { Object::<_, Kernel<D>>::get(mr) };
    status(|| region.set_page(pages.fetch_add(1, Relaxed), address))
}
