// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use kernel::prelude::*;

use super::{
    super::{
        bindings as c, events::Target, object::Object, registration::Shared, Caller, Completion,
        Cq, Device,
    },
    shared, status,
};

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
    table.create_cq = Some(create_cq::<D>);
    table.poll_cq = Some(poll_cq::<D>);
    table.req_notify_cq = Some(req_notify_cq::<D>);
    table.pre_destroy_cq = Some(pre_destroy_cq::<D>);
    table.size_ib_cq = size_of::<Object<c::ib_cq, D::Cq>>();
    table.create_user_cq = Some(create_user_cq::<D>);
    table.resize_user_cq = Some(resize_user_cq::<D>);
    table.modify_cq = Some(modify_cq::<D>);
    table.destroy_cq = Some(destroy_cq::<D>);
}

/// # Safety
///
/// See the contract in [`super`].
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
        // Every CQE has a timestamp.
        if attr.flags & !c::IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION != 0 {
            return Err(EOPNOTSUPP);
        }
        // SAFETY: A process creates objects only through a context that it has allocated.
        let context = unsafe { Object::<_, D::Context>::get(caller.context()) };
        let data = D::Cq::create(context, &caller, attr.cqe, attr.comp_vector)?;
        // SAFETY: By the contract the CQ is new.
        unsafe { finish(shared, cq, data) }
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn create_cq<D: Device>(
    cq: *mut c::ib_cq,
    attr: *const c::ib_cq_init_attr,
    _: *mut c::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: By the contract the pointers are valid, and the CQ is new and of our device.
    status(|| unsafe {
        let (shared, attr) = (shared::<D>((*cq).device), &*attr);
        if attr.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        finish(
            shared,
            cq,
            D::Cq::create_kernel(&shared.device, attr.cqe, attr.comp_vector)?,
        )
    })
}

/// # Safety
///
/// `cq` must be new, with room for the data. Its creation must not fail after this succeeds, so
/// that `destroy_cq` will remove it from the events.
unsafe fn finish<D: Device>(shared: &Shared<D>, cq: *mut c::ib_cq, data: D::Cq) -> Result {
    // SAFETY: The caller's promise.
    unsafe {
        (*cq).cqe = data.entries().try_into()?;
        let target = Target::Cq(data.number());
        Object::init(cq, data);
        shared
            .events
            .add(target, cq)
            .inspect_err(|_| Object::<_, D::Cq>::drop_data(cq))
    }
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn poll_cq<D: Device>(
    cq: *mut c::ib_cq,
    most: c_int,
    completions: *mut c::ib_wc,
) -> c_int {
    let mut taken = 0;
    let report = |completion: Completion| {
        if taken < most {
            // SAFETY: The caller's array has room for `most` entries.
            unsafe { completions.add(taken as usize).write(completion.to_c()) };
            taken += 1;
        }
    };
    // SAFETY: By the contract the data is initialized.
    let outcome = unsafe { Object::<_, D::Cq>::get(cq) }.poll(most.try_into().unwrap_or(0), report);
    outcome.map_or_else(Error::to_errno, |()| taken)
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn req_notify_cq<D: Device>(
    cq: *mut c::ib_cq,
    flags: c::ib_cq_notify_flags,
) -> c_int {
    // SAFETY: By the contract the data is initialized.
    let waiting = unsafe { Object::<_, D::Cq>::get(cq) }
        .arm(flags & c::IB_CQ_SOLICITED_MASK == c::IB_CQ_SOLICITED);
    waiting.map_or_else(Error::to_errno, |waiting| {
        (waiting && flags & c::IB_CQ_REPORT_MISSED_EVENTS != 0).into()
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn pre_destroy_cq<D: Device>(cq: *mut c::ib_cq) -> c_int {
    // ib_core cancels the CQ's work next, so no event may queue that again.
    // SAFETY: By the contract the data is initialized.
    unsafe {
        shared::<D>((*cq).device)
            .events
            .remove(Target::Cq(Object::<_, D::Cq>::get(cq).number()), cq)
    };
    0
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn resize_user_cq<D: Device>(
    cq: *mut c::ib_cq,
    entries: c_uint,
    udata: *mut c::ib_udata,
) -> c_int {
    // SAFETY: By the contract the pointers are valid, and the data is initialized. Another resize
    // may write `cqe` at the same time, as with any driver, so no reference to it is made.
    status(|| unsafe {
        let data = Object::<_, D::Cq>::get(cq);
        data.resize(&Caller::new((*cq).device, udata)?, entries)?;
        (&raw mut (*cq).cqe).write_volatile(data.entries().try_into()?);
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn modify_cq<D: Device>(cq: *mut c::ib_cq, count: u16, micros: u16) -> c_int {
    // SAFETY: By the contract the data is initialized.
    status(|| unsafe { Object::<_, D::Cq>::get(cq) }.moderate(count, micros))
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn destroy_cq<D: Device>(cq: *mut c::ib_cq, _: *mut c::ib_udata) -> c_int {
    // SAFETY: By the contract the data is initialized, and this is its last use.
    unsafe {
        pre_destroy_cq::<D>(cq);
        Object::<_, D::Cq>::drop_data(cq);
    }
    0
}
