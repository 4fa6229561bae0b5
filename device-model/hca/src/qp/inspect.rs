//! A QP and its WQEs, decoded for an observer.

use serde_json::{Value, json};
use vhca_abi::{
    ids::SrqNumber,
    qp::{Path, Transport},
    wqe::{AtomicOperands, Binding, FlushScope, Registration, SendFlags, SendOpcode, Sge},
};

use super::{context::QpContext, send_wqe::SendWqe};
use crate::{
    env::Env,
    function::inspect::list,
    memory::mkey::access_names,
    names::{bit_names, hex},
};

/// The most WQEs of each queue that are shown with their QP.
const SHOWN: usize = 8;

impl QpContext {
    pub(super) fn peek_recv_wqe(&self, env: &Env, index: u32) -> Option<Vec<Sge>> {
        self.buffer.peek_list(env, self.shape.recv_wqe_offset(index), self.shape.recv_sges())
    }

    /// A row of a table.
    pub(crate) fn summary(&self, number: u32) -> Value {
        let attributes = &self.attributes;
        json!({
            "qp": number,
            "transport": self.transport.name(),
            "state": attributes.state.name(),
            "owner": if self.is_privileged() { "kernel" } else { "process" },
            "port": attributes.port,
            "peer_lid": attributes.path.mac().map_or(attributes.path.lid.0, |_| 0),
            "peer_qp": attributes.remote_qp.0,
            "completed_sends": self.requester.completed_wqes,
        })
    }

    /// All the rest.
    pub(crate) fn details(&self, env: &Env) -> Value {
        let (attributes, requester, responder) =
            (&self.attributes, &self.requester, &self.responder);
        let uses = self.dependencies();
        let sends = (requester.completed_wqes..=u32::MAX)
            .zip(self.peek_send_wqes(env, requester.unacknowledged.line));
        let sends: Vec<_> = sends.take(SHOWN).map(|(index, (line, _, wqe))| {
            json!({ "request": index, "line": line, "opcode": wqe.header.opcode.name(), "length": wqe.extent() })
        }).collect();
        let posted = self
            .has_recv_queue()
            .then(|| self.buffer.peek::<u32>(env, self.shape.recv_producer_offset()))
            .flatten();
        json!({
            "pd": self.pd.0,
            "page": uses.page.map(|page| page.0),
            "send_cq": uses.cqs[0].map(|cq| cq.0),
            "recv_cq": uses.cqs[1].map(|cq| cq.0),
            "srq": (self.srq != SrqNumber::NONE).then_some(self.srq.0),
            "access": access_names(attributes.access),
            "mtu": self.mtu().bytes(),
            "pkey_index": attributes.pkey_index,
            "qkey": (self.transport == Transport::UD).then(|| hex(attributes.qkey.0)),
            "path": (self.transport != Transport::UD).then(|| path(&attributes.path)),
            "migration": attributes.migration.name(),
            "alternate": (attributes.alternate_port != 0).then(|| json!({
                "port": attributes.alternate_port,
                "path": path(&attributes.alternate_path),
            })),
            "requester": {
                "queue_lines": self.shape.send_lines(),
                "oldest_line": requester.unacknowledged.line,
                "next_line": requester.next.line,
                "announced_line": requester.producer,
                "unacknowledged_psn": requester.unacknowledged.psn.0,
                "next_psn": requester.next.psn.0,
                "timeout": attributes.timeout,
                "retries": requester.retries,
                "retry_limit": attributes.retry,
                "rnr_retries": requester.rnr_retries,
                "rnr_retry_limit": attributes.rnr_retry,
                "reads": requester.fetches,
                "read_limit": attributes.requester_reads,
                "waiting": sends,
            },
            "responder": {
                "queue_entries": self.has_recv_queue().then(|| self.shape.recv_wqes()),
                "posted": posted,
                "taken": responder.recv_consumer,
                "expected_psn": responder.expected_psn.0,
                "messages": responder.msn,
                "rnr_timer": attributes.rnr_timer,
                "read_limit": attributes.responder_reads,
            },
        })
    }

    /// The WQE that begins at the running index `line`.
    pub(crate) fn send_entry(&self, env: &Env, line: u32) -> Option<Value> {
        let wqe = (self.transport != Transport::XRC_TARGET)
            .then(|| self.peek_send_wqe(env, line, u32::MAX))??;
        let header = wqe.header;
        let age = self.requester.producer.wrapping_sub(line);
        let is_announced = (1..=self.shape.send_lines()).contains(&age);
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
            "list": list(wqe.list()),
            "inline": is_inline.then(|| wqe.inline((0, header.length)).iter().map(|byte| format!("{byte:02x}")).collect::<String>()),
            "flaw": wqe.check(self.transport, u32::MAX).err().filter(|_| is_announced).map(|flaw| wqe.explain(flaw, self.transport, header.lines.into())),
        }))
    }

    /// The receive with the running index `index`.
    pub(crate) fn recv_entry(&self, env: &Env, index: u32) -> Option<Value> {
        let entries = self.has_recv_queue().then(|| self.peek_recv_wqe(env, index))??;
        Some(json!({ "index": index, "list": list(&entries) }))
    }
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
