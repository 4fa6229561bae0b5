//! The verbs that create, change, arm and destroy completion queues.

use std::{ffi::c_int, sync::Arc};

use vhca_abi::{
    cqe::CqShape,
    user::{CqRequest, CqResizeRequest, CqResponse},
};

use super::{domains, mappings, poll};
use crate::{
    queues::{Domain, UserCq},
    sys::{
        ffi::{c, check, pointer, require, status, Errno, Extended, Result},
        memory::Resource,
        spin::Locking,
    },
};

/// An `ibv_cq_ex` begins as an `ibv_cq` does, so every CQ is one.
pub(crate) type Cq = Extended<c::ibv_cq_ex, Arc<UserCq>>;

const _: () = assert!(size_of::<c::ibv_cq_ex>() == size_of::<c::verbs_cq>());

/// # Safety
///
/// `cq` must be null, or valid for `'a`. `context` must be one of this provider's.
pub(crate) unsafe fn of_context<'a>(
    cq: *mut c::ibv_cq,
    context: *mut c::ibv_context,
) -> Result<&'a Arc<UserCq>> {
    // SAFETY: The caller promises that `cq` is valid unless it is null.
    require(!cq.is_null() && unsafe { (*cq).context } == context, Errno::INVALID)?;
    // SAFETY: The CQ has this provider's context, so `create_cq_ex` made it.
    unsafe { Cq::own(cq.cast()) }
}

pub(crate) unsafe extern "C" fn create_cq(
    context: *mut c::ibv_context,
    entries: c_int,
    channel: *mut c::ibv_comp_channel,
    vector: c_int,
) -> *mut c::ibv_cq {
    // A negative number becomes one that is too large.
    let mut attr = c::ibv_cq_init_attr_ex {
        cqe: entries as u32,
        channel,
        comp_vector: vector as u32,
        ..Default::default()
    };
    // SAFETY: `context` and `channel` are the verb's, and `attr` names no other object.
    unsafe { create_cq_ex(context, &mut attr) }.cast()
}

pub(crate) unsafe extern "C" fn create_cq_ex(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_cq_init_attr_ex,
) -> *mut c::ibv_cq_ex {
    // SAFETY: The verb's attributes are valid, and the program leaves them alone during the call.
    let attr = unsafe { &*attr };
    pointer(Cq::create(|cq| {
        require(attr.wc_flags & !u64::from(poll::FIELDS) == 0, Errno::UNSUPPORTED)?;
        // SAFETY: Both are the arguments of `ibv_create_cq_ex`.
        let (domain, locking) = unsafe { options(context, attr) }?;
        let shape = CqShape::holding(attr.cqe).ok_or(Errno::INVALID)?;
        // SAFETY: libibverbs found this verb through `context`, which stays open during the call.
        let uar = unsafe { mappings::of(context) }.uar(&domain)?;
        let memory = domain.ring_memory(shape.bytes(), Resource::Cq)?;
        let mut command = Extended::command(CqRequest {
            buffer: memory.address(),
            page: uar.number,
            shape,
            reserved: [0; 3],
        });
        let mut response = Extended::<c::ib_uverbs_ex_create_cq_resp, CqResponse>::default();
        // SAFETY: `cq` is new and has the size of a `verbs_cq`, and each size is that of its buffer.
        check(unsafe {
            c::ibv_cmd_create_cq_ex(
                context,
                attr,
                #[cfg(cq_provider_attr)]
                std::ptr::null_mut(),
                cq.cast(),
                command.raw(),
                size_of_val(&command),
                response.raw(),
                size_of_val(&response),
                0,
            )
        })?;
        // SAFETY: The CQ is initialized, and the program does not have it yet.
        poll::install(unsafe { &mut *cq });
        Ok(Arc::new(UserCq::new(domain, uar, locking, memory, shape, response.data.cq)))
    }))
}

/// # Safety
///
/// `context` must be this provider's, and `attr` as `ibv_create_cq_ex` describes.
unsafe fn options(
    context: *mut c::ibv_context,
    attr: &c::ibv_cq_init_attr_ex,
) -> Result<(Arc<Domain>, Locking)> {
    let has = |bit| attr.comp_mask & bit != 0;
    let flags = if has(c::IBV_CQ_INIT_ATTR_MASK_FLAGS) { attr.flags } else { 0 };
    require(flags & !c::IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0, Errno::UNSUPPORTED)?;
    let domain = if has(c::IBV_CQ_INIT_ATTR_MASK_PD) {
        // SAFETY: With this bit set, the caller promises that the domain is null or valid.
        let parent = unsafe { domains::of_context(attr.parent_domain, context) }?;
        require(parent.protection.is_some(), Errno::INVALID)?;
        Arc::clone(parent)
    } else {
        Domain::plain()
    };
    // SAFETY: With `SINGLE_THREADED` the program promises that one thread at a time uses the CQ,
    // and the provider never takes a CQ's lock while it holds that lock.
    let locking = if flags == 0 { domain.locking() } else { unsafe { Locking::none() } };
    Ok((domain, locking))
}

pub(crate) unsafe extern "C" fn resize_cq(cq: *mut c::ibv_cq, entries: c_int) -> c_int {
    let resize = || {
        let shape = CqShape::holding(entries as u32).ok_or(Errno::INVALID)?;
        // SAFETY: `create_cq_ex` made the CQ.
        unsafe { Cq::own(cq.cast()) }?.resize(shape, |buffer| {
            let mut command =
                Extended::command(CqResizeRequest { buffer, shape, reserved: [0; 7] });
            let mut response = c::ib_uverbs_resize_cq_resp::default();
            // SAFETY: `cq` is the verb's, and each size is that of its buffer.
            check(unsafe {
                c::ibv_cmd_resize_cq(
                    cq,
                    entries,
                    command.raw(),
                    size_of_val(&command),
                    &mut response,
                    size_of_val(&response),
                )
            })
        })
    };
    status(resize())
}

pub(crate) unsafe extern "C" fn modify_cq(
    cq: *mut c::ibv_cq,
    attr: *mut c::ibv_modify_cq_attr,
) -> c_int {
    let mut command = c::ibv_modify_cq::default();
    // SAFETY: `create_cq_ex` made the CQ.
    status(unsafe { Cq::own(cq.cast()) }.and_then(|_| {
        // SAFETY: `cq` and `attr` are the verb's, and the size is that of the command.
        check(unsafe { c::ibv_cmd_modify_cq(cq, attr, &mut command, size_of_val(&command)) })
    }))
}

pub(crate) unsafe extern "C" fn destroy_cq(cq: *mut c::ibv_cq) -> c_int {
    // SAFETY: `create_cq_ex` made the CQ, which is alive during the command and unused after a success.
    status(unsafe { Cq::destroy(cq.cast(), |_| check(c::ibv_cmd_destroy_cq(cq))) })
}

pub(crate) unsafe extern "C" fn req_notify_cq(cq: *mut c::ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: `create_cq_ex` made the CQ.
    status(unsafe { Cq::own(cq.cast()) }.map(|cq| cq.arm(solicited_only != 0)))
}
