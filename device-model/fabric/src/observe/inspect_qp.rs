//! A QP and its WQEs, decoded for an observer.

use serde_json::{Value, json};
use vhca_abi::{
    ids::SrqNumber,
    qp::{Path, Transport},
    wqe::{AtomicOperands, Binding, FlushScope, Registration, SendFlags, SendOpcode},
};
use vhca_hca::{Env, QpContext, SendWqe, WqContext, access_names, bit_names};
use vhca_wire::Span;

use super::{describe_sges, hex};

/// The most WQEs of each queue that are shown with their QP.
const SHOWN: usize = 8;

/// A row of a table.
pub(super) fn summary(number: u32, qp: &QpContext) -> Value {
    let QpContext { wq, attributes, .. } = qp;
    json!({
        "qp": number,
        "transport": wq.transport.name(),
        "state": attributes.state.name(),
        "owner": if wq.is_privileged() { "kernel" } else { "process" },
        "port": attributes.port,
        "peer_lid": attributes.path.mac().map_or(attributes.path.lid.0, |_| 0),
        "peer_qp": attributes.remote_qp.0,
        "completed_sends": wq.sq.completed,
    })
}

/// Returns the fields that a QP has beside those of its summary.
pub(super) fn details(env: &Env, qp: &QpContext) -> Value {
    let QpContext { wq, attributes, requester, responder, .. } = qp;
    let uses = wq.dependencies();
    let sends = (wq.sq.completed..=u32::MAX).zip(wq.peek_send_wqes(env, wq.sq.head));
    let sends: Vec<_> = sends.take(SHOWN).map(|(index, (line, wqe))| {
        json!({ "request": index, "wr_id": wq.peek_send_id(env, index), "line": line, "opcode": wqe.header.opcode.name(), "length": wqe.extent() })
    }).collect();
    let posted = wq
        .has_recv_queue()
        .then(|| wq.buffer.peek::<u32>(env, wq.shape.recv_producer_offset()))
        .flatten();
    json!({
        "pd": wq.pd.0,
        "page": uses.uar.map(|uar| uar.0),
        "send_cq": uses.cqs[0].map(|cq| cq.0),
        "recv_cq": uses.cqs[1].map(|cq| cq.0),
        "srq": (wq.srq != SrqNumber::NONE).then_some(wq.srq.0),
        "access": access_names(attributes.access),
        "mtu": qp.mtu().bytes(),
        "pkey_index": attributes.pkey_index,
        "qkey": (wq.transport == Transport::UD).then(|| hex(attributes.qkey.0)),
        "path": (wq.transport != Transport::UD).then(|| path(&attributes.path)),
        "migration": attributes.migration.name(),
        "alternate": (attributes.alternate_port != 0).then(|| json!({
            "port": attributes.alternate_port,
            "path": path(&attributes.alternate_path),
        })),
        "requester": {
            "queue_lines": wq.shape.send_lines(),
            "oldest_line": wq.sq.head,
            "next_line": requester.next.line,
            "announced_line": wq.sq.producer,
            "unacknowledged_psn": requester.unacked_psn.0,
            "next_psn": requester.next.psn.0,
            "timeout": attributes.timeout,
            "retries": requester.retries,
            "retry_limit": attributes.retry,
            "rnr_retries": requester.rnr_retries,
            "rnr_retry_limit": attributes.rnr_retry,
            "reads": requester.rd_atomic,
            "read_limit": attributes.requester_reads,
            "unpolled": wq.unpolled_sends(env),
            "waiting": sends,
        },
        "responder": {
            "queue_entries": wq.has_recv_queue().then(|| wq.shape.recv_wqes()),
            "posted": posted,
            "taken": wq.rq_consumer,
            "expected_psn": responder.expected_psn.0,
            "messages": responder.msn,
            "rnr_timer": attributes.rnr_timer,
            "read_limit": attributes.responder_reads,
        },
    })
}

/// The WQE that begins at the running index `line`.
pub(super) fn describe_send_wqe(env: &Env, wq: &WqContext, line: u32) -> Option<Value> {
    let wqe = (wq.transport != Transport::XRC_TARGET)
        .then(|| wq.peek_send_wqe(env, line, u32::MAX))??;
    let header = wqe.header;
    let age = wq.lines_from(line);
    let is_announced = (1..=wq.shape.send_lines()).contains(&age);
    let is_inline = header.flags.contains(SendFlags::INLINE);
    Some(json!({
        "line": line,
        "announced": is_announced,
        "opcode": header.opcode.name(),
        "flags": bit_names(SendFlags::CODES, header.flags.0),
        "lines": header.lines,
        "length": header.length,
        "immediate": hex(u32::from_be_bytes(header.immediate)),
        "remote_key": hex(header.remote_key.0),
        "remote_address": hex(header.remote_address),
        "target": header.target,
        "segment": segment(&wqe),
        "list": describe_sges(wqe.sges()),
        "inline": is_inline.then(|| wqe.inline(Span { offset: 0, length: header.length }).iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
        "flaw": wqe.check(wq.transport, u32::MAX).err().filter(|_| is_announced).map(|flaw| wqe.explain(flaw, wq.transport, header.lines.into())),
    }))
}

/// The receive with the running index `index`.
pub(super) fn describe_recv_wqe(env: &Env, wq: &WqContext, index: u32) -> Option<Value> {
    let entries = wq.has_recv_queue().then(|| wq.peek_recv_wqe(env, index))??;
    Some(
        json!({ "index": index, "wr_id": wq.peek_recv_id(env, index), "list": describe_sges(&entries) }),
    )
}

fn segment(wqe: &SendWqe) -> Value {
    match wqe.header.opcode {
        _ if wqe.header.flags.contains(SendFlags::DATAGRAM) => path(&wqe.segment()),
        SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD | SendOpcode::ATOMIC_WRITE => {
            let AtomicOperands { swap_or_add, compare } = wqe.segment();
            json!({ "swap_or_add": hex(swap_or_add), "compare": hex(compare) })
        }
        SendOpcode::FLUSH => {
            let FlushScope { length, placement, whole, .. } = wqe.segment();
            json!({ "length": length, "placement": placement, "whole": whole != 0 })
        }
        SendOpcode::BIND => {
            let Binding { length, region, access, window_type, .. } = wqe.segment();
            json!({ "length": length, "region": hex(region.0), "access": access_names(access), "window_type": window_type.0 })
        }
        SendOpcode::REGISTER => {
            let Registration { pages, length, access, .. } = wqe.segment();
            json!({ "length": length, "table": hex(pages.root.0), "access": access_names(access) })
        }
        _ => Value::Null,
    }
}

fn path(path: &Path) -> Value {
    if let Some(mac) = path.mac() {
        let ip = vhca_wire::peer_name(path);
        return json!({ "ip": ip, "mac": mac.to_string(), "gid_index": path.gid_index, "service_level": path.service_level });
    }
    json!({
        "lid": path.lid.0,
        "service_level": path.service_level,
        "gid": (path.global != 0).then(|| std::net::Ipv6Addr::from(path.gid).to_string()),
    })
}
