// SPDX-License-Identifier: GPL-2.0

//! Memory regions and windows.

use kernel::{prelude::*, types::Opaque};

use super::{
    super::{
        bindings as c, object::Object, user::exchange_nothing, work::KernelRegion, Access, Caller,
        Demand, Device, Mr, Mw, Sge, Source, UserRange,
    },
    shared, status,
};

/// ib_core leaves it to the driver to allocate a region.
pub(super) fn allocate<T>(key: u32, kind: c::ib_mr_type, data: T) -> Result<*mut c::ib_mr> {
    let core = Opaque::new(c::ib_mr {
        lkey: key,
        rkey: key,
        type_: kind,
        ..Default::default()
    });
    Ok(KBox::into_raw(KBox::new(Object { core, data }, GFP_KERNEL)?).cast())
}

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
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
            drop(KBox::from_raw(
                mr.cast::<Object<c::ib_mr, KernelRegion<D::KernelMr>>>(),
            ));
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
unsafe extern "C" fn alloc_mw<D: Device>(mw: *mut c::ib_mw, udata: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the window is new and has room for the data, and its PD exists.
    status(|| unsafe {
        exchange_nothing((*mw).device, udata)?;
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
