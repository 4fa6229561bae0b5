//! Reading what a program asks of a new QP.

use vhca_abi::{
    annotation::Diagnostics,
    qp::Transport,
    queue::{QpCapacity, QpPlan},
    tags::RENDEZVOUS_WQES,
};

use super::{builder, verb::Verb};
use crate::{
    connectx::SendWqeRoom,
    explain::{
        capacity,
        names::{bits, name, QP_INIT_MASK, QP_TYPES, SEND_OPS},
    },
    queues::{QpParts, UserSrq},
    sys::{
        ffi::{c, Errno},
        refusal::{ensure, Explain, Outcome},
    },
};

/// Fails for a type, an option or an operation that the device lacks.
pub(super) fn transport(verb: &Verb<'_>, attr: &c::ibv_qp_init_attr_ex) -> Outcome<Transport> {
    let qp_type = || name(QP_TYPES, attr.qp_type);
    let transport = match attr.qp_type {
        c::IBV_QPT_RC if verb.device.is_iwarp() => Transport::IWARP,
        _ if verb.device.is_iwarp() => {
            let cause = format!("qp_type is {}, and iWARP has only IBV_QPT_RC", qp_type());
            return Err(Errno::UNSUPPORTED.because(cause));
        }
        c::IBV_QPT_RC => Transport::RC,
        c::IBV_QPT_UC => Transport::UC,
        c::IBV_QPT_UD => Transport::UD,
        c::IBV_QPT_XRC_SEND => Transport::XRC_INITIATOR,
        c::IBV_QPT_XRC_RECV => Transport::XRC_TARGET,
        _ => {
            return Err(Errno::UNSUPPORTED.because(format!(
                "qp_type is {}, and the device has RC, UC, UD and XRC",
                qp_type()
            )))
        }
    };
    let has = |bit| attr.comp_mask & bit != 0;
    let known = c::IBV_QP_INIT_ATTR_PD
        | c::IBV_QP_INIT_ATTR_XRCD
        | c::IBV_QP_INIT_ATTR_CREATE_FLAGS
        | c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    ensure!(
        !has(!known),
        UNSUPPORTED,
        "comp_mask has {}, which the device lacks",
        bits(QP_INIT_MASK, attr.comp_mask & !known)
    );
    let flags = if has(c::IBV_QP_INIT_ATTR_CREATE_FLAGS) { attr.create_flags } else { 0 };
    ensure!(flags == 0, UNSUPPORTED, "create_flags is {flags:#x}, and only 0 is allowed");
    let offered = builder::operations(transport, verb.mappings.is_connectx);
    let lacking = operations(attr).unwrap_or(0) & !offered;
    ensure!(
        lacking == 0,
        UNSUPPORTED,
        "send_ops_flags has {}, which the device lacks for {}",
        bits(SEND_OPS, lacking),
        if transport == Transport::IWARP { "iWARP".into() } else { qp_type() }
    );
    Ok(transport)
}

fn operations(attr: &c::ibv_qp_init_attr_ex) -> Option<u64> {
    (attr.comp_mask & c::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0).then_some(attr.send_ops_flags)
}

/// The memory for a QP of these `parts` that holds `attr.cap`, and what it really holds.
pub(super) fn plan(
    verb: &Verb<'_>,
    transport: Transport,
    attr: &c::ibv_qp_init_attr_ex,
    parts: &QpParts<'_>,
) -> Outcome<(QpPlan, c::ibv_qp_cap)> {
    let cap = &attr.cap;
    if parts.srq.is_some_and(UserSrq::matches_tags) {
        ensure!(
            cap.max_send_wr == 0,
            INVALID,
            "cap.max_send_wr is {}, and must be 0 with an SRQ that matches tags",
            cap.max_send_wr
        );
        let own = QpCapacity { send_wqes: RENDEZVOUS_WQES, ..QpCapacity::default() };
        return Ok((
            QpPlan::holding(transport, own).ok_or(Errno::INVALID)?,
            c::ibv_qp_cap::default(),
        ));
    }
    let has_recv_queue = parts.recv_cq.is_some() && parts.srq.is_none();
    let of_recv_queue = |number| if has_recv_queue { number } else { 0 };
    let to_cap = |capacity: QpCapacity| c::ibv_qp_cap {
        max_send_wr: capacity.send_wqes,
        max_recv_wr: of_recv_queue(capacity.recv_wqes),
        max_send_sge: capacity.send_sges,
        max_recv_sge: of_recv_queue(capacity.recv_sges),
        max_inline_data: capacity.inline,
    };
    let wanted = QpCapacity {
        send_wqes: cap.max_send_wr,
        recv_wqes: of_recv_queue(cap.max_recv_wr),
        send_sges: cap.max_send_sge,
        recv_sges: of_recv_queue(cap.max_recv_sge),
        inline: cap.max_inline_data,
    };
    let max_inline = parts.uar.max_inline().min(QpPlan::max_inline(transport));
    let plan = QpPlan::holding(transport, wanted).filter(|_| wanted.inline <= max_inline);
    let mut plan = plan
        .ok_or(Errno::INVALID.into())
        .explain(|_| capacity::qp(verb.device, &to_cap(wanted), max_inline))?;
    if verb.mappings.is_connectx {
        let room = SendWqeRoom::of(transport, wanted, operations(attr));
        let most = parts.uar.max_queue_wqes();
        ensure!(
            room.queue_lines <= most.into(),
            INVALID,
            "cap.max_send_wr is {}, for which mlx5 needs {} lines of 64 bytes, and a ConnectX's send queue has at most {most}",
            wanted.send_wqes,
            room.queue_lines
        );
        let granted = QpCapacity {
            send_wqes: room.wqes,
            recv_wqes: plan.capacity.recv_wqes * wanted.recv_wqes.min(1),
            send_sges: wanted.send_sges,
            recv_sges: plan.capacity.recv_sges,
            inline: room.inline.min(max_inline),
        };
        plan = QpPlan::holding(transport, granted).ok_or(Errno::INVALID)?.without_slack(granted);
    }
    plan.capacity.inline = plan.capacity.inline.min(max_inline);
    if verb.asks_for(Diagnostics::EXACT_CAPACITY) {
        plan = plan.without_slack(wanted);
    }
    if verb.asks_for(Diagnostics::ANNOTATIONS) {
        plan = plan.with_visible_logs();
    }
    Ok((plan, to_cap(plan.capacity)))
}
