//! The HCA's objects, decoded for an observer. Looking changes no cache and no counter.
//!
//! The field names are those of `vhca inspect --json`, so they never change.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vhca_abi::{
    command::LinkLayer,
    cqe::{Cqe, CqeFlags, CqeStatus, phase_of},
    ids::Mkey,
    memory::WindowType,
    pci::DEVICE_MEMORY,
    srq::{PRODUCER_OFFSET, SrqHeader},
    wqe::Sge,
};
use vhca_faults::status_name;

use super::Hca;
use crate::{
    device::{Qps, units::Units},
    env::Env,
    memory::mkey::{MkeyContext, access_names},
    names::{bit_names, hex},
    queues::{
        cq::{ARMED_FOR_ANY, ARMED_FOR_SOLICITED, CqContext},
        srq::SrqContext,
    },
};

/// What an observer can ask for. With no number it gets a list of all, and with an entry's
/// running index that entry.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Query {
    /// The device and its ports.
    Device,
    /// A QP.
    Qp(Option<u32>),
    /// The WQE at a line of a QP's send queue.
    Send(u32, u32),
    /// A WQE of a QP's receive queue.
    Recv(u32, u32),
    /// A CQ.
    Cq(Option<u32>),
    /// One of its entries.
    Cqe(u32, u32),
    /// An SRQ.
    Srq(Option<u32>),
    /// One of its WQEs.
    SharedRecv(u32, u32),
    /// A region or a window, by its key.
    Key(Option<u32>),
}

impl Hca {
    /// Answers `query`, or says why it cannot.
    pub fn inspect(&self, env: &Env, query: Query) -> Result<Value, String> {
        match (query, self.device()) {
            (_, Some(device)) => inspect(self, &device.qps, env, query),
            (Query::Device, None) => Ok(self.describe(env)),
            (_, None) => Err("it is not running".into()),
        }
    }

    fn describe(&self, env: &Env) -> Value {
        let ((state, fatal), node) = (self.device_state(), self.node());
        let ports = (1..=node.port_count()).map(|number| {
            let port = node.port(number);
            if self.config.link_layer == LinkLayer::INFINIBAND {
                return json!({ "port": number, "state": port.state.name(), "lid": port.lid.0 });
            }
            let gids = port.gids().map(|(index, gid, vlan)| json!({ "index": index, "ip": gid.ip().to_string(), "vlan": vlan }));
            json!({ "port": number, "state": port.reported_state().name(), "mac": port.mac().to_string(), "mtu": port.netdev().mtu.bytes(), "gids": gids.collect::<Vec<_>>() })
        });
        json!({
            "hca": node.description,
            "guid": hex(node.guid),
            "state": if self.is_removed { Some("REMOVED") } else { state.name() },
            "fault": fatal.name(),
            "dma_maps": env.bus.memory.map_count(),
            "ports": ports.collect::<Vec<_>>(),
        })
    }
}

fn inspect(
    hca: &Hca,
    Qps { table: qps, units }: &Qps,
    env: &Env,
    query: Query,
) -> Result<Value, String> {
    let Units { cqs, srqs, tags, memory, .. } = units;
    let qp = |number| qps.peek(env, number).ok_or(format!("it has no QP {number}"));
    let cq = |number| cqs.peek(env, number).ok_or(format!("it has no CQ {number}"));
    let srq = |number| srqs.peek(env, number).ok_or(format!("it has no SRQ {number}"));
    let entry =
        |entry: Option<Value>| entry.ok_or("that queue is not there, or cannot be read".to_owned());
    Ok(match query {
        Query::Device => hca.describe(env),
        Query::Qp(None) => qps.peek_all(env).map(|(number, qp)| qp.summary(number)).collect(),
        Query::Qp(Some(number)) => {
            qp(number).map(|qp| merge(qp.summary(number), qp.details(env)))?
        }
        Query::Send(number, line) => entry(qp(number)?.send_entry(env, line))?,
        Query::Recv(number, index) => entry(qp(number)?.recv_entry(env, index))?,
        Query::Cq(None) => {
            cqs.peek_all(env).map(|(number, cq)| describe_cq(env, number, &cq)).collect()
        }
        Query::Cq(Some(number)) => describe_cq(env, number, &cq(number)?),
        Query::Cqe(number, index) => entry(describe_cqe(env, &cq(number)?, index))?,
        Query::Srq(None) => {
            srqs.peek_all(env).map(|(number, srq)| describe_srq(env, number, &srq)).collect()
        }
        Query::Srq(Some(number)) => {
            merge(describe_srq(env, number, &srq(number)?), tags.describe(number))
        }
        Query::SharedRecv(number, index) => entry(describe_shared(env, &srq(number)?, index))?,
        Query::Key(None) => memory.keys.peek_all(env).map(|(_, key)| describe_key(&key)).collect(),
        Query::Key(Some(key)) => match memory.keys.peek(env, Mkey(key).index()) {
            Some(context) if context.key.0 == key => describe_key(&context),
            Some(context) => {
                return Err(format!(
                    "key {key:#x} is stale, since that entry is now {:#x}",
                    context.key.0
                ));
            }
            None => return Err(format!("it has no key {key:#x}")),
        },
    })
}

fn describe_cq(env: &Env, number: u32, cq: &CqContext) -> Value {
    json!({
        "cq": number,
        "entries": cq.shape.entries(),
        "written": cq.producer,
        "taken": cq.buffer.peek::<u32>(env, cq.shape.consumer_offset()),
        "armed": match cq.armed {
            ARMED_FOR_ANY => "any",
            ARMED_FOR_SOLICITED => "solicited",
            _ => "no",
        },
        "overrun": cq.overrun != 0,
        "queues": cq.users,
        "page": cq.page.0,
        "event_queue": cq.event_queue,
        "moderation_count": cq.moderation_count,
        "moderation_us": cq.moderation_micros,
    })
}

fn describe_cqe(env: &Env, cq: &CqContext, index: u32) -> Option<Value> {
    let cqe: Cqe = cq.buffer.peek(env, cq.shape.entry_offset(index))?;
    let age = cq.producer.wrapping_sub(index);
    if !(1..=cq.shape.entries()).contains(&age)
        || cqe.phase != phase_of(index, cq.shape.log_entries)
    {
        return Some(json!({ "index": index, "present": false }));
    }
    Some(json!({
        "index": index,
        "present": true,
        "qp": cqe.qp.0,
        "request": cqe.wqe_index,
        "opcode": cqe.opcode.name(),
        "status": status_name(cqe.status),
        "failed": cqe.status != CqeStatus::SUCCESS,
        "length": cqe.length,
        "flags": bit_names(CqeFlags::CODES, cqe.flags.0),
        "immediate": hex(u32::from_be_bytes(cqe.immediate)),
        "source_qp": cqe.source_qp.0,
        "source_lid": cqe.source_lid.0,
        "timestamp": cqe.timestamp,
    }))
}

fn describe_srq(env: &Env, number: u32, srq: &SrqContext) -> Value {
    json!({
        "srq": number,
        "entries": srq.shape.wqes(),
        "posted": srq.buffer.peek::<u32>(env, PRODUCER_OFFSET),
        "taken": srq.consumer,
        "limit": srq.limit,
        "failed": srq.has_failed(),
        "qps": srq.users,
        "pd": srq.pd.0,
        "xrc_domain": srq.xrc_domain.0,
    })
}

fn describe_shared(env: &Env, srq: &SrqContext, index: u32) -> Option<Value> {
    let offset = srq.shape.wqe_offset(index);
    let header: SrqHeader = srq.buffer.peek(env, offset)?;
    let entries =
        srq.buffer.peek_list(env, offset + size_of::<SrqHeader>(), srq.shape.sges.into())?;
    Some(json!({ "index": index, "id": hex(header.id), "list": list(&entries) }))
}

fn describe_key(key: &MkeyContext) -> Value {
    json!({
        "key": hex(key.key.0),
        "kind": match key.window_type {
            WindowType::ONE => "window 1",
            WindowType::TWO => "window 2",
            WindowType::FAST => "fast region",
            _ if key.buffer.pages.paged != 0 => "paged region",
            _ if key.buffer.pages.root == DEVICE_MEMORY => "device region",
            _ => "region",
        },
        "pd": key.pd.0,
        "address": hex(key.address),
        "length": key.length,
        "access": access_names(key.access),
        "page_shift": key.buffer.pages.page_shift,
        "levels": key.buffer.pages.levels,
        "windows": key.windows,
    })
}

fn merge(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}

/// The entries of a list that are in use.
pub(crate) fn list(entries: &[Sge]) -> Value {
    let used = entries.iter().filter(|sge| sge.length > 0);
    used.map(
        |sge| json!({ "address": hex(sge.address), "length": sge.length, "key": hex(sge.key.0) }),
    )
    .collect()
}
