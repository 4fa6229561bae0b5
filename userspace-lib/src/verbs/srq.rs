//! The verbs that create, change and destroy shared receive queues.

use std::ffi::c_int;

use vhca_abi::{
    srq::SrqShape,
    tags::TagShape,
    user::{SrqRequest, SrqResponse},
};

use super::{cq, domains, mappings};
use crate::{
    queues::UserSrq,
    sys::ffi::{c, check, pointer, require, status, Errno, Extended},
};

pub(crate) type Srq = Extended<c::verbs_srq, UserSrq>;

pub(crate) unsafe extern "C" fn create_srq(
    pd: *mut c::ibv_pd,
    init: *mut c::ibv_srq_init_attr,
) -> *mut c::ibv_srq {
    // SAFETY: `init` is the verb's, and the program leaves it alone during the call.
    let init = unsafe { &mut *init };
    let c::ibv_srq_init_attr { srq_context, attr } = *init;
    let mut extended = c::ibv_srq_init_attr_ex {
        srq_context,
        attr,
        comp_mask: c::IBV_SRQ_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    // SAFETY: `pd` is the verb's, and `extended` names no other object.
    let srq = unsafe { create_srq_ex((*pd).context, &mut extended) };
    init.attr = extended.attr;
    srq
}

pub(crate) unsafe extern "C" fn create_srq_ex(
    context: *mut c::ibv_context,
    init: *mut c::ibv_srq_init_attr_ex,
) -> *mut c::ibv_srq {
    let srq = Srq::create(|srq| {
        // SAFETY: `init` is the verb's, and this borrow ends before the command writes to it.
        let wanted = unsafe { &*init };
        let has = |bits| wanted.comp_mask & bits == bits;
        require(has(c::IBV_SRQ_INIT_ATTR_PD), Errno::INVALID)?;
        // SAFETY: With that bit set, the PD is null or valid.
        let domain = unsafe { domains::of_context(wanted.pd, context) }?;
        // SAFETY: Each use below follows a check of `ATTR_CQ`, with which the CQ is null or valid.
        let own_cq = || unsafe { cq::of_context(wanted.cq, context) };
        let kind = if has(c::IBV_SRQ_INIT_ATTR_TYPE) { wanted.srq_type } else { c::IBV_SRQT_BASIC };
        let (cq, tags) = match kind {
            c::IBV_SRQT_BASIC => (None, TagShape::default()),
            c::IBV_SRQT_XRC => {
                require(
                    has(c::IBV_SRQ_INIT_ATTR_XRCD | c::IBV_SRQ_INIT_ATTR_CQ)
                        && !wanted.xrcd.is_null(),
                    Errno::INVALID,
                )?;
                (Some(own_cq()?), TagShape::default())
            }
            c::IBV_SRQT_TM => {
                require(has(c::IBV_SRQ_INIT_ATTR_TM | c::IBV_SRQ_INIT_ATTR_CQ), Errno::INVALID)?;
                let c::ibv_tm_cap { max_num_tags, max_ops } = wanted.tm_cap;
                let tags = TagShape::holding(max_num_tags, max_ops).ok_or(Errno::INVALID)?;
                (Some(own_cq()?), tags)
            }
            _ => return Err(Errno::UNSUPPORTED),
        };
        let shape =
            SrqShape::holding(wanted.attr.max_wr, wanted.attr.max_sge).ok_or(Errno::INVALID)?;
        // SAFETY: libibverbs found this verb through `context`, which stays open during the call.
        let uar = unsafe { mappings::of(context) }.uar(domain)?;
        UserSrq::new(domain, uar, shape, tags, cq, |request| {
            let mut command = Extended::command(request);
            let mut response = Extended::<c::ib_uverbs_create_srq_resp, SrqResponse>::default();
            // SAFETY: `context` and `init` are the verb's, `srq` is new, and each size is its buffer's.
            check(unsafe {
                c::ibv_cmd_create_srq_ex(
                    context,
                    srq,
                    init,
                    command.raw(),
                    size_of_val(&command),
                    response.raw(),
                    size_of_val(&response),
                )
            })
            .map(|()| response.data.srq)
        })
    });
    pointer(srq).cast()
}

pub(crate) unsafe extern "C" fn modify_srq(
    srq: *mut c::ibv_srq,
    attr: *mut c::ibv_srq_attr,
    mask: c_int,
) -> c_int {
    let run = |request| {
        let mut command = Extended::command(request);
        // SAFETY: `srq` and `attr` are the verb's, and the size is that of the command.
        check(unsafe {
            c::ibv_cmd_modify_srq(srq, attr, mask, command.raw(), size_of_val(&command))
        })
    };
    // SAFETY: `create_srq_ex` made the SRQ.
    status(unsafe { Srq::own(srq.cast()) }.and_then(|queue| {
        if mask as u32 & c::IBV_SRQ_MAX_WR == 0 {
            return run(SrqRequest::default());
        }
        // SAFETY: `attr` is the verb's, and the mask says that the program has set this field.
        let wqes = queue.resize(unsafe { (*attr).max_wr }, run)?;
        // SAFETY: `ibv_modify_srq(3)` returns the new size in `attr`.
        unsafe { (*attr).max_wr = wqes };
        Ok(())
    }))
}

pub(crate) unsafe extern "C" fn query_srq(
    srq: *mut c::ibv_srq,
    attr: *mut c::ibv_srq_attr,
) -> c_int {
    let mut command = c::ibv_query_srq::default();
    // SAFETY: `srq` and `attr` are the verb's, and the size is that of the command.
    unsafe { c::ibv_cmd_query_srq(srq, attr, &mut command, size_of_val(&command)) }
}

pub(crate) unsafe extern "C" fn get_srq_num(srq: *mut c::ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: `create_srq_ex` made the SRQ as a `verbs_srq`, and these fields never change.
    let c::verbs_srq { srq_type, srq_num, .. } = unsafe { &*srq.cast() };
    if *srq_type != c::IBV_SRQT_XRC {
        return Errno::UNSUPPORTED.0;
    }
    // SAFETY: The program gives room for the number.
    unsafe { number.write(*srq_num) };
    0
}

pub(crate) unsafe extern "C" fn destroy_srq(srq: *mut c::ibv_srq) -> c_int {
    // SAFETY: `create_srq_ex` made the SRQ, which is alive during the command and unused after a success.
    status(unsafe { Srq::destroy(srq.cast(), |_| check(c::ibv_cmd_destroy_srq(srq))) })
}
