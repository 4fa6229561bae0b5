//! The verbs that create, change and destroy shared receive queues.

use std::ffi::c_int;

use vhca_abi::{
    annotation::{Diagnostics, ObjectKind},
    srq::SrqShape,
    tags::TagShape,
    user::{SrqRequest, SrqResponse},
};

use super::{cq, domains, events::Events, verb::Verb};
use crate::{
    annotate::Parents,
    explain::{capacity, out_of_range},
    queues::{SrqParts, UserSrq},
    sys::{
        ffi::{c, Errno, Extended},
        refusal::{check, ensure, Explain, Outcome},
    },
};

pub(crate) type Srq = Extended<c::verbs_srq, UserSrq>;

/// A call of the verb `name` on an SRQ.
///
/// # Safety
///
/// `srq` must be one of this provider's, whose context stays open for `'a`.
pub(crate) unsafe fn verb<'a>(srq: *mut c::ibv_srq, name: &'static str) -> Verb<'a> {
    // SAFETY: `create` has made the SRQ, since the caller promises that it is this provider's.
    unsafe { Verb::new((*srq).context, name).on(ObjectKind::SRQ, Srq::data(srq.cast()).number.0) }
}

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
    let srq = unsafe { create((*pd).context, &mut extended, "ibv_create_srq") };
    init.attr = extended.attr;
    srq
}

pub(crate) unsafe extern "C" fn create_srq_ex(
    context: *mut c::ibv_context,
    init: *mut c::ibv_srq_init_attr_ex,
) -> *mut c::ibv_srq {
    // SAFETY: `context` and `init` are the verb's, and the program leaves `init` alone during the call.
    unsafe { create(context, &mut *init, "ibv_create_srq_ex") }
}

/// # Safety
///
/// `context` must be this provider's, and `init` as `ibv_create_srq_ex` describes.
unsafe fn create(
    context: *mut c::ibv_context,
    init: &mut c::ibv_srq_init_attr_ex,
    name: &'static str,
) -> *mut c::ibv_srq {
    // SAFETY: The caller promises that the context is this provider's.
    let verb = unsafe { Verb::new(context, name) };
    let wanted = *init;
    let srq = Srq::create(|srq| {
        let has = |bits| wanted.comp_mask & bits == bits;
        ensure!(has(c::IBV_SRQ_INIT_ATTR_PD), INVALID, "comp_mask lacks IBV_SRQ_INIT_ATTR_PD");
        // SAFETY: With that bit set, the PD is null or valid.
        let domain = unsafe { domains::of_context(wanted.pd, context, "pd") }?;
        // SAFETY: Each use below follows a check of `ATTR_CQ`, with which the CQ is null or valid.
        let own_cq = || unsafe { cq::of_context(wanted.cq, context, "cq") };
        let kind = if has(c::IBV_SRQ_INIT_ATTR_TYPE) { wanted.srq_type } else { c::IBV_SRQT_BASIC };
        let (cq, tags) = match kind {
            c::IBV_SRQT_BASIC => (None, TagShape::default()),
            c::IBV_SRQT_XRC => {
                let is_whole = has(c::IBV_SRQ_INIT_ATTR_XRCD | c::IBV_SRQ_INIT_ATTR_CQ)
                    && !wanted.xrcd.is_null();
                ensure!(
                    is_whole,
                    INVALID,
                    "IBV_SRQT_XRC needs xrcd and cq, and their bits in comp_mask"
                );
                (Some(own_cq()?), TagShape::default())
            }
            c::IBV_SRQT_TM => {
                let is_whole = has(c::IBV_SRQ_INIT_ATTR_TM | c::IBV_SRQ_INIT_ATTR_CQ);
                ensure!(
                    is_whole,
                    INVALID,
                    "IBV_SRQT_TM needs tm_cap and cq, and their bits in comp_mask"
                );
                let c::ibv_tm_cap { max_num_tags, max_ops } = wanted.tm_cap;
                let tags = TagShape::holding(max_num_tags, max_ops).ok_or(Errno::INVALID.into());
                (Some(own_cq()?), tags.explain(|_| capacity::tags(verb.device, wanted.tm_cap))?)
            }
            _ => {
                return Err(Errno::UNSUPPORTED
                    .because(format!("srq_type is {kind}, which is no type of SRQ")))
            }
        };
        // mlx5 keeps one WQE of each SRQ back.
        let wrs = wanted.attr.max_wr.saturating_add(verb.mappings.is_connectx.into());
        let shape = SrqShape::holding(wrs, wanted.attr.max_sge).ok_or(Errno::INVALID)?;
        let parts =
            SrqParts { domain, uar: verb.mappings.uar(domain)?, checker: verb.checker(), cq };
        let queue = UserSrq::new(parts, shape, tags, |request| {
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
        })?;
        // SAFETY: `of_context` has found that the PD is not null.
        let pd = Some(unsafe { (*wanted.pd).handle });
        let cqs = [cq.map(|cq| cq.number.0), None];
        verb.created(ObjectKind::SRQ, queue.number.0, Parents { pd, cqs, ..Parents::default() });
        init.attr.max_wr = grant(&verb, &queue, wanted.attr.max_wr);
        Ok(queue)
    });
    verb.pointer(
        srq.explain(|_| capacity::srq(verb.device, wanted.attr.max_wr, wanted.attr.max_sge)),
    )
    .cast()
}

/// The room in an SRQ, which is no more than `wanted` if the device asks for that.
fn grant(verb: &Verb<'_>, queue: &UserSrq, wanted: u32) -> u32 {
    if verb.asks_for(Diagnostics::EXACT_CAPACITY) {
        queue.limit(wanted);
    } else if verb.mappings.is_connectx {
        queue.limit(queue.capacity().0.saturating_sub(1));
    }
    queue.capacity().0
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
    // SAFETY: `srq` and `attr` are the verb's, so `create` made the SRQ.
    let (verb, queue, wanted) =
        unsafe { (verb(srq, "ibv_modify_srq"), Srq::own(srq.cast()), *attr) };
    let has = |bit| mask as u32 & bit != 0;
    verb.status(queue.map_err(Into::into).and_then(|queue| {
        let bad_limit = |room: u32| {
            out_of_range("srq_limit", wanted.srq_limit, 0..=room.into())
                .filter(|_| has(c::IBV_SRQ_LIMIT))
        };
        if !has(c::IBV_SRQ_MAX_WR) {
            return run(SrqRequest::default()).explain(|_| bad_limit(queue.capacity().0));
        }
        ensure!(!verb.mappings.is_connectx, INVALID, "a ConnectX cannot resize an SRQ");
        queue.resize(wanted.max_wr, run).explain(|_| {
            capacity::srq(verb.device, wanted.max_wr, 0).or(bad_limit(wanted.max_wr))
        })?;
        // SAFETY: `ibv_modify_srq(3)` returns the new size in `attr`.
        unsafe { (*attr).max_wr = grant(&verb, queue, wanted.max_wr) };
        Ok(())
    }))
}

pub(crate) unsafe extern "C" fn query_srq(
    srq: *mut c::ibv_srq,
    attr: *mut c::ibv_srq_attr,
) -> c_int {
    let mut command = c::ibv_query_srq::default();
    // SAFETY: `srq` and `attr` are the verb's, and the size is that of the command.
    let status = unsafe { c::ibv_cmd_query_srq(srq, attr, &mut command, size_of_val(&command)) };
    let outcome = check(status);
    // SAFETY: `srq` is the verb's, so `create` made it.
    let (verb, queue) = unsafe { (verb(srq, "ibv_query_srq"), Srq::own(srq.cast())) };
    if let (Ok(()), Ok(queue)) = (&outcome, queue) {
        // SAFETY: `attr` is the verb's. The kernel does not know if the capacity is exact.
        unsafe { (*attr).max_wr = queue.capacity().0 };
    }
    verb.status(outcome)
}

pub(crate) unsafe extern "C" fn get_srq_num(srq: *mut c::ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: `create` made the SRQ as a `verbs_srq`, and these fields never change.
    let c::verbs_srq { srq_type, srq_num, .. } = unsafe { &*srq.cast() };
    if *srq_type != c::IBV_SRQT_XRC {
        let refusal = Errno::UNSUPPORTED.because("only an SRQ of type IBV_SRQT_XRC has a number");
        // SAFETY: `srq` is the verb's.
        return unsafe { verb(srq, "ibv_get_srq_num") }.status(Err(refusal));
    }
    // SAFETY: The program gives room for the number.
    unsafe { number.write(*srq_num) };
    0
}

pub(crate) unsafe extern "C" fn destroy_srq(srq: *mut c::ibv_srq) -> c_int {
    // SAFETY: `srq` is the verb's, and its context outlives it.
    let verb = unsafe { verb(srq, "ibv_destroy_srq") };
    let destroy = |_: &UserSrq| -> Outcome {
        // SAFETY: The SRQ is alive until this closure has returned, and its count goes with its mutex.
        unsafe {
            let (acknowledged, mutex) = (&raw const (*srq).events_completed, &raw mut (*srq).mutex);
            verb.explain_hang(Events {
                got: verb.async_events(srq.addr()),
                acknowledged,
                mutex,
                are_async: true,
            });
            verb.destroyed(check(c::ibv_cmd_destroy_srq(srq)))?;
        }
        verb.forget_async_events(srq.addr());
        Ok(())
    };
    // SAFETY: `create` made the SRQ, which the program does not use after a success.
    verb.status(unsafe { Srq::destroy(srq.cast(), destroy) })
}
