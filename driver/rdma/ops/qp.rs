// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

use kernel::prelude::*;

use super::{
    super::{
        bindings as c, events::Target, object::Object, user::exchange_nothing, work::WrList,
        Caller, Device, Qp, QpAttr, QpInit, QpParents, QpToken, QpType, QpUser,
    },
    posted, shared, status,
};

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
    table.attach_mcast = Some(attach_mcast::<D>);
    table.detach_mcast = Some(detach_mcast::<D>);
    table.post_send = Some(post_send::<D>);
    table.post_recv = Some(post_recv::<D>);
    table.size_ib_qp = size_of::<Object<c::ib_qp, D::Qp>>();
    table.create_qp = Some(create_qp::<D>);
    table.modify_qp = Some(modify_qp::<D>);
    table.query_qp = Some(query_qp::<D>);
    table.destroy_qp = Some(destroy_qp::<D>);
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn create_qp<D: Device>(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_init_attr,
    udata: *mut c::ib_udata,
) -> c_int {
    status(|| {
        // SAFETY: By the contract the pointers are valid.
        let (device, pd, attr) = unsafe { ((*qp).device, (*qp).pd, &*attr) };
        let init = QpInit::from_c(attr)?;
        // SAFETY: Each object is null or exists, and ib_core keeps it from being destroyed during
        // the call. It creates an XRC target as if for the kernel, since processes share that.
        let data = unsafe {
            if init.kind == QpType::XrcTarget {
                exchange_nothing(device, udata)?;
                D::Qp::create_xrc_target(Object::try_get(attr.xrcd).ok_or(EINVAL)?, init)?
            } else {
                let caller = Caller::new(device, udata).ok();
                let user = match &caller {
                    Some(caller) => QpUser::Process(Object::get(caller.context()), caller),
                    None => QpUser::Kernel(QpToken(qp.expose_provenance())),
                };
                let parents = QpParents {
                    pd: Object::try_get(pd).ok_or(EINVAL)?,
                    send_cq: Object::try_get(attr.send_cq).ok_or(EINVAL)?,
                    recv_cq: Object::try_get(attr.recv_cq),
                    srq: Object::try_get(attr.srq),
                };
                D::Qp::create(parents, user, init)?
            }
        };
        // SAFETY: By the contract the QP is new and has room for the data. Nothing fails once it
        // takes events, so `destroy_qp` will remove it from them.
        unsafe {
            (*qp).qp_num = match init.kind {
                QpType::Subnet => 0,
                QpType::General => 1,
                _ => data.number(),
            };
            shared::<D>(device)
                .events
                .add(Target::Qp(data.number()), qp)?;
            Object::init(qp, data);
        }
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn modify_qp<D: Device>(
    qp: *mut c::ib_qp,
    attr: *mut c::ib_qp_attr,
    mask: c_int,
    udata: *mut c::ib_udata,
) -> c_int {
    // SAFETY: By the contract the pointers are valid, and the data is initialized.
    let (device, qp, attr) = unsafe { ((*qp).device, Object::<_, D::Qp>::get(qp), &*attr) };
    status(|| {
        // SAFETY: `udata` is this verb's, and `device` is that of its QP.
        unsafe { exchange_nothing(device, udata) }?;
        let has_access = mask as u32 & c::IB_QP_ACCESS_FLAGS != 0;
        if has_access && attr.qp_access_flags as u32 & !c::IB_ACCESS_SUPPORTED != 0 {
            return Err(EOPNOTSUPP);
        }
        // The device is asked for the state, since it can put a QP into error by itself.
        let (current, init) = qp.query()?;
        qp.modify(&QpAttr::from_c(
            attr,
            mask as u32,
            init.kind,
            current.state,
        )?)
    })
}

/// # Safety
///
/// See the contract in [`super`].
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
/// See the contract in [`super`].
unsafe extern "C" fn destroy_qp<D: Device>(qp: *mut c::ib_qp, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe {
        shared::<D>((*qp).device)
            .events
            .remove(Target::Qp(Object::<_, D::Qp>::get(qp).number()), qp);
        Object::<_, D::Qp>::drop_data(qp);
    }
    0
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn attach_mcast<D: Device>(
    qp: *mut c::ib_qp,
    gid: *mut c::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: By the contract the data is initialized, and a GID is 16 plain bytes.
    status(|| unsafe { Object::<_, D::Qp>::get(qp).set_attached((*gid).raw, lid, true) })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn detach_mcast<D: Device>(
    qp: *mut c::ib_qp,
    gid: *mut c::ib_gid,
    lid: u16,
) -> c_int {
    // SAFETY: By the contract the data is initialized, and a GID is 16 plain bytes.
    status(|| unsafe { Object::<_, D::Qp>::get(qp).set_attached((*gid).raw, lid, false) })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn post_send<D: Device>(
    qp: *mut c::ib_qp,
    first: *const c::ib_send_wr,
    bad: *mut *const c::ib_send_wr,
) -> c_int {
    // SAFETY: By the contract the data is initialized, and the list is one for this QP.
    unsafe {
        let is_datagram = matches!((*qp).qp_type, c::IB_QPT_UD | c::IB_QPT_SMI | c::IB_QPT_GSI);
        let mut list = WrList::new(first);
        let outcome = Object::<_, D::Qp>::get(qp)
            .post_sends(core::iter::from_fn(|| list.next_send(is_datagram)));
        posted(outcome, list.blamed, bad)
    }
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn post_recv<D: Device>(
    qp: *mut c::ib_qp,
    first: *const c::ib_recv_wr,
    bad: *mut *const c::ib_recv_wr,
) -> c_int {
    // SAFETY: By the contract the data is initialized, and the pointers are valid.
    unsafe {
        let mut list = WrList::new(first);
        let outcome =
            Object::<_, D::Qp>::get(qp).post_recvs(core::iter::from_fn(|| list.next_recv()));
        posted(outcome, list.blamed, bad)
    }
}
