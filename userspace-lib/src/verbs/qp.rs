//! The verbs that create, change and destroy queue pairs.

use std::ffi::c_int;

use vhca_abi::{
    annotation::ObjectKind,
    ids::QpNumber,
    qp::{QpState, Transport},
    user::QpRequest,
};

use super::{
    builder, cq, domains,
    events::Events,
    qp_init::{plan, transport},
    srq::Srq,
    verb::Verb,
};
use crate::{
    annotate::Parents,
    connectx,
    explain::{address, capacity, modify_qp::Change, names},
    queues::{Batch, Flaw, Posted, QpParts, UserQp},
    sys::{
        device::gid_bytes,
        ffi::{c, plain_command, Errno, Extended},
        refusal::{check, ensure, Explain, Outcome},
    },
};

/// An XRC target has no queues.
type Qp = Extended<c::verbs_qp, Option<UserQp>>;

/// # Safety
///
/// `qp` must be one of this provider's, and not be destroyed during `'a`.
#[inline]
pub(crate) unsafe fn queues<'a>(qp: *mut c::ibv_qp) -> Posted<&'a UserQp> {
    // SAFETY: This provider makes every QP with `Qp::create`, and the caller keeps it alive.
    unsafe { Qp::own(qp.cast()) }.map_err(|_| Flaw::Inherited)?.as_ref().ok_or(Flaw::NoQueue)
}

/// A call of the verb `name` on a QP.
///
/// # Safety
///
/// `qp` must be one of this provider's, whose context stays open for `'a`.
pub(crate) unsafe fn verb<'a>(qp: *mut c::ibv_qp, name: &'static str) -> Verb<'a> {
    // SAFETY: The caller promises a QP of this provider, and so an open context of it.
    unsafe { Verb::new((*qp).context, name).on(ObjectKind::QP, (*qp).qp_num) }
}

pub(crate) unsafe extern "C" fn create_qp(
    pd: *mut c::ibv_pd,
    attr: *mut c::ibv_qp_init_attr,
) -> *mut c::ibv_qp {
    // SAFETY: `attr` is the verb's, and the program leaves it alone during the call.
    let attr = unsafe { &mut *attr };
    let c::ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
    let mut extended = c::ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask: c::IBV_QP_INIT_ATTR_PD,
        pd,
        ..Default::default()
    };
    // SAFETY: `pd` is the verb's.
    let (context, (verb, _)) = unsafe { ((*pd).context, domains::in_pd(pd, "ibv_create_qp")) };
    // SAFETY: `extended` names the same objects as `attr`, and `create` has just allocated `qp`.
    let qp = verb.pointer(Qp::create(|qp| unsafe { fill(&verb, context, qp, &mut extended) }));
    attr.cap = extended.cap;
    qp.cast()
}

pub(crate) unsafe extern "C" fn create_qp_ex(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_qp_init_attr_ex,
) -> *mut c::ibv_qp {
    // SAFETY: `context` is the verb's.
    let verb = unsafe { Verb::new(context, "ibv_create_qp_ex") };
    // SAFETY: `context` and `attr` are the verb's, and `create` has just allocated `qp`.
    verb.pointer(Qp::create(|qp| unsafe { fill(&verb, context, qp, &mut *attr) })).cast()
}

/// # Safety
///
/// `context` must be this provider's, `attr` as `ibv_create_qp_ex` describes, and `qp` a new [`Qp`].
unsafe fn fill(
    verb: &Verb<'_>,
    context: *mut c::ibv_context,
    qp: *mut c::verbs_qp,
    attr: &mut c::ibv_qp_init_attr_ex,
) -> Outcome<Option<UserQp>> {
    let transport = transport(verb, attr)?;
    let wanted = *attr;
    let has = |bit| wanted.comp_mask & bit != 0;
    let mut run = |mut granted: c::ibv_qp_init_attr_ex, request: QpRequest, parents| {
        let mut command = Extended::command(request);
        let mut response = c::ib_uverbs_ex_create_qp_resp::default();
        // SAFETY: `qp` is new, `granted` names the verb's objects, and each size is that of its buffer.
        check(unsafe {
            c::ibv_cmd_create_qp_ex2(
                context,
                qp,
                &mut granted,
                command.raw(),
                size_of_val(&command),
                &mut response,
                size_of_val(&response),
                #[cfg(qp_driver_attrs)]
                std::ptr::null_mut(),
            )
        })?;
        attr.cap = granted.cap;
        // SAFETY: A `verbs_qp` begins with an `ibv_qp`, which the command has filled in.
        let number = unsafe { (*qp.cast::<c::ibv_qp>()).qp_num };
        verb.created(ObjectKind::QP, number, parents);
        Ok(QpNumber(number))
    };
    let null = std::ptr::null_mut();
    if transport == Transport::XRC_TARGET {
        let has_xrcd = has(c::IBV_QP_INIT_ATTR_XRCD) && !wanted.xrcd.is_null();
        ensure!(
            has_xrcd,
            INVALID,
            "IBV_QPT_XRC_RECV needs xrcd, and IBV_QP_INIT_ATTR_XRCD in comp_mask"
        );
        let bare = c::ibv_qp_init_attr_ex { cap: Default::default(), srq: null, ..wanted };
        return run(bare, QpRequest::default(), Parents::default()).map(|_| None);
    }
    let receives = transport != Transport::XRC_INITIATOR;
    let srq = if receives { wanted.srq } else { null };
    ensure!(has(c::IBV_QP_INIT_ATTR_PD), INVALID, "comp_mask lacks IBV_QP_INIT_ATTR_PD");
    // SAFETY: With that bit set, the caller promises that the PD is null or valid.
    let domain = unsafe { domains::of_context(wanted.pd, context, "pd") }?;
    // SAFETY: The caller promises that the SRQ is null or valid.
    let is_own = srq.is_null() || unsafe { (*srq).context } == context;
    ensure!(is_own, INVALID, "srq is of another context");
    // SAFETY: The caller promises that each CQ which the QP's type uses is null or valid.
    let own_cq = |cq, field| unsafe { cq::of_context(cq, context, field) };
    // SAFETY: An SRQ that is not null has this provider's context, so `srq::create` made it.
    let own_srq = || unsafe { Srq::own(srq.cast()) };
    let parts = QpParts {
        domain,
        send_cq: own_cq(wanted.send_cq, "send_cq")?,
        recv_cq: receives.then(|| own_cq(wanted.recv_cq, "recv_cq")).transpose()?,
        srq: (!srq.is_null()).then(own_srq).transpose()?,
        uar: verb.mappings.uar(domain)?,
        checker: verb.checker(),
    };
    let (plan, cap) = plan(verb, transport, &wanted, &parts)?;
    let max_inline = parts.uar.max_inline();
    let parents = Parents {
        // SAFETY: `of_context` has found that the PD is not null.
        pd: Some(unsafe { (*wanted.pd).handle }),
        cqs: [Some(parts.send_cq), parts.recv_cq].map(|cq| cq.map(|cq| cq.number.0)),
        srq: parts.srq.map(|srq| srq.number.0),
        entries: 0,
    };
    let signal_all = wanted.sq_sig_all != 0;
    let queues = UserQp::new(parts, &plan, signal_all, |request| {
        run(c::ibv_qp_init_attr_ex { cap, srq, ..wanted }, request, parents)
            .explain(|_| capacity::qp(verb.device, &cap, max_inline))
    })?;
    if has(c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) {
        queues.send.with(|queue| queue.batch = Some(Box::new(Batch::new())));
        // SAFETY: Nobody else has the QP yet, and a `verbs_qp` begins with an `ibv_qp_ex`.
        builder::install(unsafe { &mut *qp.cast() });
        // SAFETY: Nobody else has the QP yet.
        unsafe { (*qp).comp_mask |= c::VERBS_QP_EX };
    }
    Ok(Some(queues))
}

pub(crate) unsafe extern "C" fn open_qp(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_qp_open_attr,
) -> *mut c::ibv_qp {
    let size = size_of::<c::verbs_qp>() as c_int;
    // SAFETY: `context` and `attr` are the verb's, and `qp` is new and has `size` bytes.
    let qp = Qp::create(|qp| unsafe {
        check(plain_command!(ibv_cmd_open_qp(context, qp, size, attr))).map(|()| None)
    });
    // SAFETY: `context` is the verb's.
    let verb = unsafe { Verb::new(context, "ibv_open_qp") };
    let cause = "comp_mask must give qp_num, xrcd and qp_type, and those must name an IBV_QPT_XRC_RECV QP of that XRC domain";
    verb.pointer(qp.explain(|errno| (errno == Errno::INVALID).then(|| cause.into()))).cast()
}

pub(crate) unsafe extern "C" fn modify_qp(
    qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: `qp` and `attr` are the verb's, and the program leaves `attr` alone during the call.
    let (mut verb, mut new) = unsafe { (verb(qp, "ibv_modify_qp"), *attr) };
    if verb.mappings.is_connectx {
        verb.tolerate(&connectx::cut_qp_attr(&mut new, mask as u32));
    }
    let mut modify = || {
        // SAFETY: libibverbs found this verb through the QP, so `Qp::create` made it.
        let queues = unsafe { Qp::own(qp.cast()) }?;
        let state = (mask as u32 & c::IBV_QP_STATE != 0).then_some(QpState(new.qp_state as u8));
        if matches!(state, Some(QpState::SQD | QpState::ERROR | QpState::RESET)) {
            verb.before_change();
        }
        let mut command = c::ibv_modify_qp::default();
        let size = size_of_val(&command);
        // SAFETY: The QP is the verb's, and the size is that of the command.
        check(unsafe { c::ibv_cmd_modify_qp(qp, &mut new, mask, &mut command, size) })?;
        if let Some((queues, state)) = queues.as_ref().zip(state) {
            queues.enter(state);
        }
        Ok(())
    };
    let outcome: Outcome = modify();
    let outcome = outcome.explain(|errno| {
        let (mut current, mut init) = Default::default();
        // SAFETY: `qp` is the verb's.
        unsafe { query(qp, &mut current, (c::IBV_QP_STATE | c::IBV_QP_PORT) as c_int, &mut init) }
            .ok()?;
        // SAFETY: `qp` is the verb's, and this field never changes.
        let qp_type = unsafe { (*qp).qp_type };
        let change = Change { qp_type, current: &current, new: &new, mask: mask as u32 };
        verb.detail = Some(change.states().map(names::state).join(" to "));
        change.explain(verb.device, errno)
    });
    verb.status(outcome)
}

pub(crate) unsafe extern "C" fn query_qp(
    qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    mask: c_int,
    init: *mut c::ibv_qp_init_attr,
) -> c_int {
    // SAFETY: The QP and the attributes are the verb's.
    unsafe { verb(qp, "ibv_query_qp").status(query(qp, attr, mask, init)) }
}

/// # Safety
///
/// `qp` must be this provider's, and `attr` and `init` valid for writing.
unsafe fn query(
    qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    mask: c_int,
    init: *mut c::ibv_qp_init_attr,
) -> Outcome {
    let mut command = c::ibv_query_qp::default();
    // SAFETY: The caller promises the QP and the attributes, and the size is that of the command.
    check(unsafe { c::ibv_cmd_query_qp(qp, attr, mask, init, &mut command, size_of_val(&command)) })
}

pub(crate) unsafe extern "C" fn destroy_qp(qp: *mut c::ibv_qp) -> c_int {
    // SAFETY: `qp` is the verb's, and its context outlives it.
    let verb = unsafe { verb(qp, "ibv_destroy_qp") };
    let destroy = |_: &Option<UserQp>| {
        verb.before_change();
        // SAFETY: The QP is alive until this closure has returned, and its count goes with its mutex.
        unsafe {
            let (acknowledged, mutex) = (&raw const (*qp).events_completed, &raw mut (*qp).mutex);
            verb.explain_hang(Events {
                got: verb.async_events(qp.addr()),
                acknowledged,
                mutex,
                are_async: true,
            });
            verb.destroyed(check(c::ibv_cmd_destroy_qp(qp)))?;
        }
        verb.forget_async_events(qp.addr());
        Ok(())
    };
    // SAFETY: `Qp::create` made the QP, which the program does not use after a success.
    let outcome = unsafe { Qp::destroy(qp.cast(), destroy) };
    let cause =
        "the QP is still attached to a multicast group, which ibv_detach_mcast must end first";
    verb.status(outcome.explain(|errno| (errno == Errno::BUSY).then(|| cause.into())))
}

pub(crate) unsafe extern "C" fn attach_mcast(
    qp: *mut c::ibv_qp,
    gid: *const c::ibv_gid,
    lid: u16,
) -> c_int {
    // SAFETY: `qp` and `gid` are the verb's.
    unsafe { change_group(qp, "ibv_attach_mcast", (gid, lid), c::ibv_cmd_attach_mcast, None) }
}

pub(crate) unsafe extern "C" fn detach_mcast(
    qp: *mut c::ibv_qp,
    gid: *const c::ibv_gid,
    lid: u16,
) -> c_int {
    let otherwise = Some("the QP is not attached to the group with this gid and lid");
    // SAFETY: `qp` and `gid` are the verb's.
    unsafe { change_group(qp, "ibv_detach_mcast", (gid, lid), c::ibv_cmd_detach_mcast, otherwise) }
}

/// Runs an attach or a detach. `otherwise` is the cause of an `EINVAL` whose arguments are valid.
///
/// # Safety
///
/// `qp` must be this provider's, and `gid` valid.
unsafe fn change_group(
    qp: *mut c::ibv_qp,
    name: &'static str,
    (gid, lid): (*const c::ibv_gid, u16),
    command: unsafe extern "C" fn(*mut c::ibv_qp, *const c::ibv_gid, u16) -> c_int,
    otherwise: Option<&str>,
) -> c_int {
    // SAFETY: The caller promises a QP that `Qp::create` has made, and a GID.
    let (verb, own, qp_type, group) =
        unsafe { (verb(qp, name), Qp::own(qp.cast()), (*qp).qp_type, gid_bytes(*gid)) };
    // SAFETY: The caller promises the QP and the GID.
    let outcome = own.map_err(Into::into).and_then(|_| check(unsafe { command(qp, gid, lid) }));
    let cause =
        || address::multicast(verb.device, qp_type, group, lid).or(otherwise.map(Into::into));
    verb.status(outcome.explain(|errno| (errno == Errno::INVALID).then(cause)?))
}
