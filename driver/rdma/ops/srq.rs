// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use kernel::prelude::*;

use super::{
    super::{
        bindings as c, events::Target, object::Object, work::WrList, Caller, Device, Srq, SrqAttr,
        SrqKind,
    },
    posted, shared, status,
};

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
    table.post_srq_recv = Some(post_srq_recv::<D>);
    table.size_ib_srq = size_of::<Object<c::ib_srq, D::Srq>>();
    table.create_srq = Some(create_srq::<D>);
    table.modify_srq = Some(modify_srq::<D>);
    table.query_srq = Some(query_srq::<D>);
    table.destroy_srq = Some(destroy_srq::<D>);
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn create_srq<D: Device>(
    srq: *mut c::ib_srq,
    init: *mut c::ib_srq_init_attr,
    udata: *mut c::ib_udata,
) -> c_int {
    status(|| {
        // SAFETY: By the contract the pointers are valid, and the PD's data is initialized.
        let (device, pd, init) = unsafe { ((*srq).device, Object::get((*srq).pd), &mut *init) };
        // SAFETY: The pointers are those of this verb.
        let caller = unsafe { Caller::new(device, udata) }.ok();
        // SAFETY: The type selects the member of the union. Each object is null or exists, and
        // ib_core keeps it from being destroyed during the call.
        let kind = unsafe {
            match (init.srq_type, &caller) {
                (c::IB_SRQT_BASIC, _) => SrqKind::Basic,
                (c::IB_SRQT_XRC, _) => SrqKind::Xrc(
                    Object::try_get(init.ext.__bindgen_anon_1.xrc.xrcd).ok_or(EINVAL)?,
                    Object::try_get(init.ext.cq).ok_or(EINVAL)?,
                ),
                (c::IB_SRQT_TM, Some(caller)) => SrqKind::Matching(
                    Object::get(caller.context()),
                    Object::try_get(init.ext.cq).ok_or(EINVAL)?,
                    init.ext.__bindgen_anon_1.tag_matching.max_num_tags,
                ),
                _ => return Err(EOPNOTSUPP),
            }
        };
        let data = D::Srq::create(
            pd,
            caller.as_ref(),
            kind,
            init.attr.max_wr,
            init.attr.max_sge,
        )?;
        init.attr = to_c(data.query()?);
        // SAFETY: By the contract the SRQ is new and has room for the data. Nothing fails once it
        // takes events, so `destroy_srq` will remove it from them.
        unsafe {
            (*srq).ext.__bindgen_anon_1.xrc.srq_num = data.number();
            shared::<D>(device)
                .events
                .add(Target::Srq(data.number()), srq)?;
            Object::init(srq, data);
        }
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn modify_srq<D: Device>(
    srq: *mut c::ib_srq,
    attr: *mut c::ib_srq_attr,
    mask: c::ib_srq_attr_mask,
    udata: *mut c::ib_udata,
) -> c_int {
    status(|| {
        if mask & !(c::IB_SRQ_MAX_WR | c::IB_SRQ_LIMIT) != 0 {
            return Err(EINVAL);
        }
        // SAFETY: By the contract the pointers are valid and the data is initialized. ib_core sets
        // only these two fields of `attr`.
        let (data, caller, wqes, limit) = unsafe {
            (
                Object::<_, D::Srq>::get(srq),
                Caller::new((*srq).device, udata).ok(),
                (*attr).max_wr,
                (*attr).srq_limit,
            )
        };
        let has = |bit| mask & bit != 0;
        data.modify(
            caller.as_ref(),
            has(c::IB_SRQ_MAX_WR).then_some(wqes),
            has(c::IB_SRQ_LIMIT).then_some(limit),
        )
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn query_srq<D: Device>(srq: *mut c::ib_srq, attr: *mut c::ib_srq_attr) -> c_int {
    // SAFETY: By the contract the data is initialized, and `attr` is valid for writing.
    status(|| unsafe {
        Object::<_, D::Srq>::get(srq)
            .query()
            .map(|current| attr.write(to_c(current)))
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn destroy_srq<D: Device>(srq: *mut c::ib_srq, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe {
        let target = Target::Srq(Object::<_, D::Srq>::get(srq).number());
        shared::<D>((*srq).device).events.remove(target, srq);
        Object::<_, D::Srq>::drop_data(srq);
    }
    0
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn post_srq_recv<D: Device>(
    srq: *mut c::ib_srq,
    first: *const c::ib_recv_wr,
    bad: *mut *const c::ib_recv_wr,
) -> c_int {
    // SAFETY: By the contract the data is initialized, and the pointers are valid.
    unsafe {
        let mut list = WrList::new(first);
        let outcome = Object::<_, D::Srq>::get(srq).post(core::iter::from_fn(|| list.next_recv()));
        posted(outcome, list.blamed, bad)
    }
}

fn to_c(attr: SrqAttr) -> c::ib_srq_attr {
    c::ib_srq_attr {
        max_wr: attr.wqes,
        max_sge: attr.sges,
        srq_limit: attr.limit,
    }
}
