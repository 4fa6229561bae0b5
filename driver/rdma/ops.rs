// SPDX-License-Identifier: GPL-2.0

//! The functions that ib_core calls.
//!
//! All of them have the same contract. ib_core calls them only through [`table`], for a device with
//! a `Shared<D>` behind it. It passes pointers that are valid for the call, to objects that it has
//! allocated with the table's sizes. An object's data is initialized if its create has succeeded
//! and its destroy has not been called, and ib_core runs no other verb on it beside a destroy.

use kernel::{bindings::vm_area_struct, error::from_result, prelude::*, types::Opaque};

use super::{
    bindings as c, events::Target, object::Object, registration::Shared, Access, Caller, Context,
    Cq, Device, Mr, Pd, Qp, QpAttr, QpInit,
};

pub(super) fn table<D: Device>(module: &'static ThisModule) -> c::ib_device_ops {
    let mut table = c::ib_device_ops {
        owner: module.as_ptr(),
        driver_id: c::RDMA_DRIVER_UNKNOWN,
        uverbs_abi_ver: D::USER_ABI_VERSION,

        query_device: Some(query_device::<D>),
        query_port: Some(query_port::<D>),
        query_gid: Some(query_gid::<D>),
        query_pkey: Some(query_pkey::<D>),
        get_port_immutable: Some(get_port_immutable),

        size_ib_ucontext: size_of::<Object<c::ib_ucontext, D::Context>>(),
        alloc_ucontext: Some(alloc_ucontext::<D>),
        dealloc_ucontext: Some(dealloc_ucontext::<D>),
        disassociate_ucontext: Some(disassociate_ucontext),
        mmap: Some(mmap::<D>),

        size_ib_pd: size_of::<Object<c::ib_pd, D::Pd>>(),
        alloc_pd: Some(alloc_pd::<D>),
        dealloc_pd: Some(dealloc_pd::<D>),

        reg_user_mr: Some(reg_user_mr::<D>),
        dereg_mr: Some(dereg_mr::<D>),

        size_ib_cq: size_of::<Object<c::ib_cq, D::Cq>>(),
        create_user_cq: Some(create_user_cq::<D>),
        destroy_cq: Some(destroy_cq::<D>),

        size_ib_qp: size_of::<Object<c::ib_qp, D::Qp>>(),
        create_qp: Some(create_qp::<D>),
        modify_qp: Some(modify_qp::<D>),
        query_qp: Some(query_qp::<D>),
        destroy_qp: Some(destroy_qp::<D>),
        ..Default::default()
    };
    // The provider is matched by the PCI id, as no driver id has been assigned.
    table.set_uverbs_no_driver_id_binding(1);
    table
}

fn status(verb: impl FnOnce() -> Result) -> c_int {
    from_result(|| verb().map(|()| 0))
}

/// # Safety
///
/// `device` must have a `Shared<D>` behind it for `'a`.
unsafe fn shared<'a, D: Device>(device: *mut c::ib_device) -> &'a Shared<D> {
    // SAFETY: The caller's promise.
    unsafe { Object::get(device) }
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn query_device<D: Device>(
    device: *mut c::ib_device,
    attr: *mut c::ib_device_attr,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: Both pointers are valid, by the contract.
    unsafe { attr.write(shared::<D>(device).device.attributes().to_c()) };
    0
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn query_port<D: Device>(
    device: *mut c::ib_device,
    port: u32,
    attr: *mut c::ib_port_attr,
) -> c_int {
    // SAFETY: Both pointers are valid, by the contract.
    status(|| unsafe {
        shared::<D>(device)
            .device
            .query_port(port)
            .map(|port| attr.write(port.to_c()))
    })
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn query_gid<D: Device>(
    device: *mut c::ib_device,
    port: u32,
    index: c_int,
    gid: *mut c::ib_gid,
) -> c_int {
    if index != 0 {
        return EINVAL.to_errno();
    }
    // SAFETY: Both pointers are valid, by the contract.
    status(|| unsafe {
        shared::<D>(device)
            .device
            .query_port(port)
            .map(|port| (*gid).raw = port.gid)
    })
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn query_pkey<D: Device>(
    device: *mut c::ib_device,
    port: u32,
    index: u16,
    pkey: *mut u16,
) -> c_int {
    if index != 0 {
        return EINVAL.to_errno();
    }
    // SAFETY: Both pointers are valid, by the contract.
    status(|| unsafe {
        shared::<D>(device)
            .device
            .query_port(port)
            .map(|port| pkey.write(port.pkey))
    })
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn get_port_immutable(
    _: *mut c::ib_device,
    _port: u32,
    immutable: *mut c::ib_port_immutable,
) -> c_int {
    // Without QP0 and QP1 the port has none of the management capabilities.
    let port = c::ib_port_immutable {
        pkey_tbl_len: 1,
        gid_tbl_len: 1,
        core_cap_flags: c::RDMA_CORE_CAP_PROT_IB,
        max_mad_size: 0,
    };
    // SAFETY: The pointer is valid, by the contract.
    unsafe { immutable.write(port) };
    0
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn alloc_ucontext<D: Device>(
    context: *mut c::ib_ucontext,
    udata: *mut c::ib_udata,
) -> c_int {
    status(|| {
        // SAFETY: By the contract the pointers are valid, and the context's device is ours.
        let (shared, caller) = unsafe {
            (
                shared::<D>((*context).device),
                Caller::new((*context).device, udata)?,
            )
        };
        let data = D::Context::create(&shared.device, &caller)?;
        // SAFETY: By the contract the context is new, and has room for the data.
        unsafe { Object::init(context, data) };
        Ok(())
    })
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn dealloc_ucontext<D: Device>(context: *mut c::ib_ucontext) {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe { Object::<_, D::Context>::drop_data(context) };
}

/// ib_core does all the work. That this exists tells it not to wait for processes at an unbind.
extern "C" fn disassociate_ucontext(_: *mut c::ib_ucontext) {}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn mmap<D: Device>(
    context: *mut c::ib_ucontext,
    vma: *mut vm_area_struct,
) -> c_int {
    // SAFETY: By the contract the pointers are valid and the data is initialized. The mapping comes
    // from the context that it goes into.
    status(|| unsafe {
        Object::<_, D::Context>::get(context)
            .mapping(c::rdma_helper_vma_pgoff(vma))?
            .insert(context, vma)
    })
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn alloc_pd<D: Device>(pd: *mut c::ib_pd, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the PD is new, has room for the data, and names our device.
    status(|| unsafe {
        D::Pd::create(&shared::<D>((*pd).device).device).map(|data| Object::init(pd, data))
    })
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn dealloc_pd<D: Device>(pd: *mut c::ib_pd, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe { Object::<_, D::Pd>::drop_data(pd) };
    0
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn reg_user_mr<D: Device>(
    pd: *mut c::ib_pd,
    start: u64,
    length: u64,
    iova: u64,
    access: c_int,
    handle: *mut c::ib_dmah,
    udata: *mut c::ib_udata,
) -> *mut c::ib_mr {
    let register = || {
        if !handle.is_null() {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: By the contract the pointers are valid, and the PD's data is initialized.
        let (domain, caller) = unsafe {
            (
                Object::<_, D::Pd>::get(pd),
                Caller::new((*pd).device, udata)?,
            )
        };
        let data = D::Mr::register(
            domain,
            &caller,
            start,
            length,
            iova,
            Access::from_c(access)?,
        )?;
        // A region is the one object that the driver allocates.
        let core = Opaque::new(c::ib_mr {
            lkey: data.key(),
            rkey: data.key(),
            ..Default::default()
        });
        Ok(KBox::into_raw(KBox::new(Object { core, data }, GFP_KERNEL)?).cast())
    };
    register().unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn dereg_mr<D: Device>(mr: *mut c::ib_mr, _: *mut c::ib_udata) -> c_int {
    // SAFETY: `reg_user_mr` made the pointer from such a box, and this is its last use.
    drop(unsafe { KBox::from_raw(mr.cast::<Object<c::ib_mr, D::Mr>>()) });
    0
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn create_user_cq<D: Device>(
    cq: *mut c::ib_cq,
    attr: *const c::ib_cq_init_attr,
    bundle: *mut c::uverbs_attr_bundle,
) -> c_int {
    status(|| {
        // SAFETY: By the contract the pointers are valid, and the CQ's device is ours.
        let (shared, caller, attr) = unsafe {
            (
                shared::<D>((*cq).device),
                Caller::new((*cq).device, c::rdma_helper_bundle_udata(bundle))?,
                &*attr,
            )
        };
        if attr.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: A process creates objects only through a context that it has allocated.
        let context = unsafe { Object::<_, D::Context>::get(caller.context()) };
        let data = D::Cq::create(context, &caller, attr.cqe, attr.comp_vector)?;
        // SAFETY: By the contract the CQ is new and has room for the data. Nothing fails once it
        // takes events, so `destroy_cq` will remove it from them.
        unsafe {
            (*cq).cqe = data.entries().try_into()?;
            shared.events.add(Target::Cq(data.number()), cq)?;
            Object::init(cq, data);
        }
        Ok(())
    })
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn destroy_cq<D: Device>(cq: *mut c::ib_cq, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe {
        shared::<D>((*cq).device)
            .events
            .remove(Target::Cq(Object::<_, D::Cq>::get(cq).number()), cq);
        Object::<_, D::Cq>::drop_data(cq);
    }
    0
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn create_qp<D: Device>(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_init_attr,
    udata: *mut c::ib_udata,
) -> c_int {
    status(|| {
        // SAFETY: By the contract the pointers are valid, and the QP's device is ours.
        let (shared, caller, attr, pd) = unsafe {
            (
                shared::<D>((*qp).device),
                Caller::new((*qp).device, udata)?,
                &*attr,
                (*qp).pd,
            )
        };
        let init = QpInit::from_c(attr)?;
        if pd.is_null() || attr.send_cq.is_null() || attr.recv_cq.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: These objects exist, and ib_core keeps them from being destroyed during the call.
        let data = unsafe {
            let context = Object::get(caller.context());
            D::Qp::create(
                context,
                &caller,
                Object::get(pd),
                Object::get(attr.send_cq),
                Object::get(attr.recv_cq),
                init,
            )?
        };
        // SAFETY: By the contract the QP is new and has room for the data. Nothing fails once it
        // takes events, so `destroy_qp` will remove it from them.
        unsafe {
            (*qp).qp_num = data.number();
            shared.events.add(Target::Qp(data.number()), qp)?;
            Object::init(qp, data);
        }
        Ok(())
    })
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn modify_qp<D: Device>(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_attr,
    mask: c_int,
    _: *mut c::ib_udata,
) -> c_int {
    // SAFETY: By the contract the pointers are valid, and the data is initialized.
    let (qp, attr) = unsafe { (Object::<_, D::Qp>::get(qp), &*attr) };
    // The device is asked for the state, since it can put a QP into error by itself.
    status(|| qp.modify(&QpAttr::from_c(attr, mask as u32, qp.query()?.0.state)?))
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn query_qp<D: Device>(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_attr,
    _mask: c_int,
    init_attr: *mut c::ib_qp_init_attr,
) -> c_int {
    status(|| {
        // SAFETY: By the contract the data is initialized.
        let (current, init) = unsafe { Object::<_, D::Qp>::get(qp) }.query()?;
        // SAFETY: By the contract both are valid for writing. They come uninitialized, and parts of
        // them go to the process, so each is written whole.
        unsafe {
            attr.write(current.to_c(&init));
            init_attr.write(init.to_c());
        }
        Ok(())
    })
}

/// # Safety
///
/// See the module's contract.
unsafe extern "C" fn destroy_qp<D: Device>(qp: *mut c::ib_qp, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe {
        shared::<D>((*qp).device)
            .events
            .remove(Target::Qp((*qp).qp_num), qp);
        Object::<_, D::Qp>::drop_data(qp);
    }
    0
}
