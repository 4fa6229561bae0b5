// SPDX-License-Identifier: GPL-2.0

//! Protection domains, XRC domains and address handles.

use kernel::prelude::*;

use super::{
    super::{
        bindings as c, object::Object, user::exchange_nothing, work::AhData, Caller, Device,
        Domain, PathAttr,
    },
    shared, status,
};

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
    table.size_ib_pd = size_of::<Object<c::ib_pd, D::Pd>>();
    table.size_ib_xrcd = size_of::<Object<c::ib_xrcd, D::Xrcd>>();
    table.size_ib_ah = size_of::<Object<c::ib_ah, AhData>>();
    table.alloc_pd = Some(alloc_pd::<D>);
    table.dealloc_pd = Some(dealloc_pd::<D>);
    table.alloc_xrcd = Some(alloc_xrcd::<D>);
    table.dealloc_xrcd = Some(dealloc_xrcd::<D>);
    table.create_ah = Some(create_ah::<D>);
    table.create_user_ah = Some(create_ah::<D>);
    table.query_ah = Some(query_ah);
    table.destroy_ah = Some(destroy_ah);
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn alloc_pd<D: Device>(pd: *mut c::ib_pd, udata: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the PD is new, has room for the data, and names our device.
    status(|| unsafe {
        exchange_nothing((*pd).device, udata)?;
        D::Pd::create(&shared::<D>((*pd).device).device).map(|data| Object::init(pd, data))
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn dealloc_pd<D: Device>(pd: *mut c::ib_pd, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe { Object::<_, D::Pd>::drop_data(pd) };
    0
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn alloc_xrcd<D: Device>(
    xrcd: *mut c::ib_xrcd,
    udata: *mut c::ib_udata,
) -> c_int {
    // SAFETY: By the contract the domain is new, has room for the data, and names our device.
    status(|| unsafe {
        exchange_nothing((*xrcd).device, udata)?;
        D::Xrcd::create(&shared::<D>((*xrcd).device).device).map(|data| Object::init(xrcd, data))
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn dealloc_xrcd<D: Device>(xrcd: *mut c::ib_xrcd, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe { Object::<_, D::Xrcd>::drop_data(xrcd) };
    0
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn create_ah<D: Device>(
    ah: *mut c::ib_ah,
    attr: *mut c::rdma_ah_init_attr,
    udata: *mut c::ib_udata,
) -> c_int {
    // SAFETY: By the contract the pointers are valid, and the handle's device is ours. Only the
    // kernel passes no `udata`.
    let (shared, attr, caller) = unsafe {
        (
            shared::<D>((*ah).device),
            &*(*attr).ah_attr,
            Caller::new((*ah).device, udata).ok(),
        )
    };
    let data: AhData = (PathAttr::from_c(attr), attr.port_num as u8);
    status(|| {
        caller.as_ref().map_or(Ok(()), Caller::request::<()>)?;
        shared.device.check_path(data.0, caller.as_ref())?;
        // SAFETY: By the contract the handle is new, and has room for the data.
        unsafe { Object::init(ah, data) };
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn query_ah(ah: *mut c::ib_ah, attr: *mut c::rdma_ah_attr) -> c_int {
    // SAFETY: By the contract the data is initialized, and `attr` is valid for writing.
    unsafe {
        let &(path, port): &AhData = Object::get(ah);
        attr.write(path.to_c(port));
    }
    0
}

/// An address handle holds nothing of the device: its path is copied into each WQE.
extern "C" fn destroy_ah(_: *mut c::ib_ah, _flags: u32) -> c_int {
    0
}
