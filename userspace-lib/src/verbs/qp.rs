//! The verbs that create, change and destroy queue pairs.

use std::ffi::c_int;

use vhca_abi::{
    ids::QpNumber,
    qp::{QpState, Transport},
    queue::{QpCapacity, QpPlan},
    tags::RENDEZVOUS_WQES,
    user::QpRequest,
};

use super::{builder, cq, domains, mappings, srq::Srq};
use crate::{
    queues::{Batch, QpParts, UserQp},
    sys::ffi::{c, check, plain_command, pointer, require, status, Errno, Extended, Result},
};

/// An XRC target has no queues.
type Qp = Extended<c::verbs_qp, Option<UserQp>>;

/// # Safety
///
/// `qp` must be one of this provider's, and not be destroyed during `'a`.
#[inline]
pub(crate) unsafe fn queues<'a>(qp: *mut c::ibv_qp) -> Result<&'a UserQp> {
    // SAFETY: This provider makes every QP with `Qp::create`, and the caller keeps it alive.
    unsafe { Qp::own(qp.cast()) }?.as_ref().ok_or(Errno::INVALID)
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
    // SAFETY: `pd` is the verb's, and `extended` names the same objects as `attr`.
    let qp = unsafe { create_qp_ex((*pd).context, &mut extended) };
    attr.cap = extended.cap;
    qp
}

pub(crate) unsafe extern "C" fn create_qp_ex(
    context: *mut c::ibv_context,
    attr: *mut c::ibv_qp_init_attr_ex,
) -> *mut c::ibv_qp {
    // SAFETY: `context` and `attr` are the verb's, and `create` has just allocated `qp`.
    pointer(Qp::create(|qp| unsafe { fill(context, qp, &mut *attr) })).cast()
}

/// # Safety
///
/// `context` must be this provider's, `attr` as `ibv_create_qp_ex` describes, and `qp` a new [`Qp`].
unsafe fn fill(
    context: *mut c::ibv_context,
    qp: *mut c::verbs_qp,
    attr: &mut c::ibv_qp_init_attr_ex,
) -> Result<Option<UserQp>> {
    let transport = transport(attr)?;
    let wanted = *attr;
    let has = |bit| wanted.comp_mask & bit != 0;
    let mut run = |mut granted: c::ibv_qp_init_attr_ex, request: QpRequest| {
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
        Ok(QpNumber(unsafe { (*qp.cast::<c::ibv_qp>()).qp_num }))
    };
    let null = std::ptr::null_mut();
    if transport == Transport::XRC_TARGET {
        require(has(c::IBV_QP_INIT_ATTR_XRCD) && !wanted.xrcd.is_null(), Errno::INVALID)?;
        let bare = c::ibv_qp_init_attr_ex { cap: Default::default(), srq: null, ..wanted };
        return run(bare, QpRequest::default()).map(|_| None);
    }
    let receives = transport != Transport::XRC_INITIATOR;
    let srq = if receives { wanted.srq } else { null };
    require(has(c::IBV_QP_INIT_ATTR_PD), Errno::INVALID)?;
    // SAFETY: With that bit set, the caller promises that the PD is null or valid.
    let domain = unsafe { domains::of_context(wanted.pd, context) }?;
    // SAFETY: The caller promises that the SRQ is null or valid.
    require(srq.is_null() || unsafe { (*srq).context } == context, Errno::INVALID)?;
    // SAFETY: The caller promises that each CQ which the QP's type uses is null or valid.
    let own_cq = |cq| unsafe { cq::of_context(cq, context) };
    // SAFETY: An SRQ that is not null has this provider's context, so `create_srq_ex` made it.
    let own_srq = || unsafe { Srq::own(srq.cast()) };
    let parts = QpParts {
        domain,
        recv_cq: receives.then(|| own_cq(wanted.recv_cq)).transpose()?,
        send_cq: own_cq(wanted.send_cq)?,
        srq: (!srq.is_null()).then(own_srq).transpose()?,
        // SAFETY: The caller promises that the context is this provider's.
        uar: unsafe { mappings::of(context) }.uar(domain)?,
    };
    let (plan, cap) = if parts.srq.is_some_and(|srq| srq.matches_tags()) {
        require(wanted.cap.max_send_wr == 0, Errno::INVALID)?;
        let own = QpCapacity { send_wqes: RENDEZVOUS_WQES, ..QpCapacity::default() };
        (QpPlan::holding(transport, own).ok_or(Errno::INVALID)?, c::ibv_qp_cap::default())
    } else {
        plan(transport, &wanted.cap, receives && srq.is_null(), parts.uar.max_inline())?
    };
    let signal_all = wanted.sq_sig_all != 0;
    let queues = UserQp::new(parts, &plan, signal_all, |request| {
        run(c::ibv_qp_init_attr_ex { cap, srq, ..wanted }, request)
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

/// Fails for a type, an option or an operation that the device lacks.
fn transport(attr: &c::ibv_qp_init_attr_ex) -> Result<Transport> {
    let transport = match attr.qp_type {
        c::IBV_QPT_RC => Transport::RC,
        c::IBV_QPT_UC => Transport::UC,
        c::IBV_QPT_UD => Transport::UD,
        c::IBV_QPT_XRC_SEND => Transport::XRC_INITIATOR,
        c::IBV_QPT_XRC_RECV => Transport::XRC_TARGET,
        _ => return Err(Errno::UNSUPPORTED),
    };
    let has = |bit| attr.comp_mask & bit != 0;
    let known = c::IBV_QP_INIT_ATTR_PD
        | c::IBV_QP_INIT_ATTR_XRCD
        | c::IBV_QP_INIT_ATTR_CREATE_FLAGS
        | c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    let supported = !has(!known)
        && (!has(c::IBV_QP_INIT_ATTR_CREATE_FLAGS) || attr.create_flags == 0)
        && (!has(c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
            || attr.send_ops_flags & !builder::operations(transport) == 0);
    require(supported, Errno::UNSUPPORTED).map(|()| transport)
}

/// The memory for a QP that holds `wanted`, and what it really holds.
fn plan(
    transport: Transport,
    wanted: &c::ibv_qp_cap,
    has_recv_queue: bool,
    max_inline: u32,
) -> Result<(QpPlan, c::ibv_qp_cap)> {
    let of_recv_queue = |number| if has_recv_queue { number } else { 0 };
    let wanted = QpCapacity {
        send_wqes: wanted.max_send_wr,
        recv_wqes: of_recv_queue(wanted.max_recv_wr),
        send_sges: wanted.max_send_sge,
        recv_sges: of_recv_queue(wanted.max_recv_sge),
        inline: wanted.max_inline_data,
    };
    let mut plan = QpPlan::holding(transport, wanted).ok_or(Errno::INVALID)?;
    require(wanted.inline <= max_inline, Errno::INVALID)?;
    plan.capacity.inline = plan.capacity.inline.min(max_inline);
    let granted = c::ibv_qp_cap {
        max_send_wr: plan.capacity.send_wqes,
        max_recv_wr: of_recv_queue(plan.capacity.recv_wqes),
        max_send_sge: plan.capacity.send_sges,
        max_recv_sge: of_recv_queue(plan.capacity.recv_sges),
        max_inline_data: plan.capacity.inline,
    };
    Ok((plan, granted))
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
    pointer(qp).cast()
}

pub(crate) unsafe extern "C" fn modify_qp(
    qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    mask: c_int,
) -> c_int {
    let modify = || {
        // SAFETY: libibverbs found this verb through the QP, so `Qp::create` made it.
        let queues = unsafe { Qp::own(qp.cast()) }?;
        let mut command = c::ibv_modify_qp::default();
        let size = size_of_val(&command);
        // SAFETY: The QP and the attributes are the verb's, and the size is that of the command.
        check(unsafe { c::ibv_cmd_modify_qp(qp, attr, mask, &mut command, size) })?;
        if let Some(queues) = queues.as_ref().filter(|_| mask as u32 & c::IBV_QP_STATE != 0) {
            // SAFETY: `attr` is the verb's, and the mask says that the program has set this field.
            queues.enter(QpState(unsafe { (*attr).qp_state } as u8));
        }
        Ok(())
    };
    status(modify())
}

pub(crate) unsafe extern "C" fn query_qp(
    qp: *mut c::ibv_qp,
    attr: *mut c::ibv_qp_attr,
    mask: c_int,
    init: *mut c::ibv_qp_init_attr,
) -> c_int {
    let mut command = c::ibv_query_qp::default();
    // SAFETY: The QP and the attributes are the verb's, and the size is that of the command.
    unsafe { c::ibv_cmd_query_qp(qp, attr, mask, init, &mut command, size_of_val(&command)) }
}

pub(crate) unsafe extern "C" fn destroy_qp(qp: *mut c::ibv_qp) -> c_int {
    // SAFETY: `Qp::create` made the QP, which is alive during the command and unused after a success.
    status(unsafe { Qp::destroy(qp.cast(), |_| check(c::ibv_cmd_destroy_qp(qp))) })
}

pub(crate) unsafe extern "C" fn attach_mcast(
    qp: *mut c::ibv_qp,
    gid: *const c::ibv_gid,
    lid: u16,
) -> c_int {
    // SAFETY: `Qp::create` made the QP, and `gid` is the verb's.
    status(unsafe { Qp::own(qp.cast()).and_then(|_| check(c::ibv_cmd_attach_mcast(qp, gid, lid))) })
}

pub(crate) unsafe extern "C" fn detach_mcast(
    qp: *mut c::ibv_qp,
    gid: *const c::ibv_gid,
    lid: u16,
) -> c_int {
    // SAFETY: `Qp::create` made the QP, and `gid` is the verb's.
    status(unsafe { Qp::own(qp.cast()).and_then(|_| check(c::ibv_cmd_detach_mcast(qp, gid, lid))) })
}
