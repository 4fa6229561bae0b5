//! The HCA's objects, decoded for an observer. Looking changes no cache and no counter.
//!
//! The field names are those of `vhca inspect --json`, so they never change.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vhca_abi::{
    command::LinkLayer,
    cqe::{Cqe, CqeFlags, CqeStatus, phase_of},
    ids::{Mkey, SrqNumber},
    limits::NO_VLAN,
    memory::WindowType,
    pci::DEVICE_MEMORY,
    srq::{PRODUCER_OFFSET, SrqHeader},
};
use vhca_faults::status_name;
use vhca_hca::{CqContext, Env, Hca, MkeyContext, SrqContext, TagList, access_names, bit_names};

use super::{
    describe_sges, hex,
    inspect_qp::{describe_recv_wqe, describe_send_wqe, details, summary},
};

/// What `vhca inspect` can ask for. A query with no number lists all objects, and one with a
/// running index returns that entry.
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
    /// A CQE of a CQ.
    Cqe(u32, u32),
    /// An SRQ.
    Srq(Option<u32>),
    /// A WQE of an SRQ.
    SharedRecv(u32, u32),
    /// An MR or an MW, by its lkey or rkey.
    Key(Option<u32>),
}

/// Answers `query` about one HCA, or says why there is no answer.
pub(crate) fn inspect(hca: &Hca, env: &Env, query: Query) -> Result<Value, String> {
    let all = hca.contexts().ok_or("the device is not running".to_owned());
    let qp = |number| all.clone()?.qps.peek(env, number).ok_or(format!("there is no QP {number}"));
    let cq = |number| all.clone()?.cqs.peek(env, number).ok_or(format!("there is no CQ {number}"));
    let srq =
        |number| all.clone()?.srqs.peek(env, number).ok_or(format!("there is no SRQ {number}"));
    let entry =
        |entry: Option<Value>| entry.ok_or("that queue is not there, or cannot be read".to_owned());
    Ok(match query {
        Query::Device => describe_device(hca, env),
        Query::Qp(None) => {
            all?.qps.peek_all(env).map(|(number, qp)| summary(number, &qp)).collect()
        }
        Query::Qp(Some(number)) => {
            qp(number).map(|qp| merge(summary(number, &qp), details(env, &qp)))?
        }
        Query::Send(number, line) => entry(describe_send_wqe(env, &qp(number)?.wq, line))?,
        Query::Recv(number, index) => entry(describe_recv_wqe(env, &qp(number)?.wq, index))?,
        Query::Cq(None) => {
            all?.cqs.peek_all(env).map(|(number, cq)| describe_cq(env, number, &cq)).collect()
        }
        Query::Cq(Some(number)) => describe_cq(env, number, &cq(number)?),
        Query::Cqe(number, index) => entry(describe_cqe(env, &cq(number)?, index))?,
        Query::Srq(None) => {
            all?.srqs.peek_all(env).map(|(number, srq)| describe_srq(env, number, &srq)).collect()
        }
        Query::Srq(Some(number)) => merge(
            describe_srq(env, number, &srq(number)?),
            all?.tag_lists.get(SrqNumber(number)).map(describe_tags).into(),
        ),
        Query::SharedRecv(number, index) => entry(describe_srq_wqe(env, &srq(number)?, index))?,
        Query::Key(None) => all?.mkeys.peek_all(env).map(|(_, it)| describe_mkey(&it)).collect(),
        Query::Key(Some(mkey)) => match all?.mkeys.peek(env, Mkey(mkey).index()) {
            Some(context) if context.mkey.0 == mkey => describe_mkey(&context),
            Some(MkeyContext { mkey: Mkey(now), .. }) => {
                return Err(format!("mkey {mkey:#x} is stale, since that entry is now {now:#x}"));
            }
            None => return Err(format!("there is no mkey {mkey:#x}")),
        },
    })
}

fn describe_device(hca: &Hca, env: &Env) -> Value {
    let (state, fault) = hca.device_state();
    let node = hca.node();
    let ports = (1..=node.port_count()).map(|number| {
        let port = node.port(number);
        if hca.config().link_layer == LinkLayer::INFINIBAND {
            return json!({ "port": number, "state": port.state.name(), "lid": port.lid.0 });
        }
        let gids = port.gids().map(|(index, entry)| {
            json!({
                "index": index,
                "ip": entry.gid.ip().to_string(),
                "vlan": (entry.vlan < NO_VLAN).then_some(entry.vlan),
                "mac": entry.mac.unwrap_or(port.mac()).to_string(),
                "version": if entry.is_v1 { 1 } else { 2 },
            })
        });
        json!({
            "port": number,
            "state": port.reported_state().name(),
            "mac": port.mac().to_string(),
            "mtu": port.netdev().mtu.bytes(),
            "gids": gids.collect::<Vec<_>>(),
        })
    });
    json!({
        "hca": node.name,
        "guid": hex(node.guid),
        "state": if hca.is_removed() { Some("REMOVED") } else { state.name() },
        "fault": fault.name(),
        "dma_maps": env.bus.memory.map_count(),
        "ports": ports.collect::<Vec<_>>(),
    })
}

fn describe_tags(list: &TagList) -> Value {
    let tags = list.tags.iter().enumerate().map(|(place, tag)| {
        let is_active = place + list.pending < list.tags.len();
        json!({ "handle": tag.handle, "tag": hex(tag.tag), "mask": hex(tag.mask), "length": tag.buffer.length, "active": is_active })
    });
    json!({ "unexpected": list.unexpected, "handled": list.handled, "tags": tags.collect::<Vec<_>>() })
}

fn describe_cq(env: &Env, number: u32, cq: &CqContext) -> Value {
    json!({
        "cq": number,
        "entries": cq.shape.entries(),
        "written": cq.producer,
        "taken": cq.buffer.peek::<u32>(env, cq.shape.consumer_offset()),
        "armed": match cq.armed {
            2 => "any",
            1 => "solicited",
            _ => "no",
        },
        "overrun": cq.overrun != 0,
        "queues": cq.users,
        "page": cq.uar.0,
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

fn describe_srq_wqe(env: &Env, srq: &SrqContext, index: u32) -> Option<Value> {
    let offset = srq.shape.wqe_offset(index);
    let header: SrqHeader = srq.buffer.peek(env, offset)?;
    let entries =
        srq.buffer.peek_sges(env, offset + size_of::<SrqHeader>(), srq.shape.sges.into())?;
    Some(json!({ "index": index, "id": hex(header.id), "list": describe_sges(&entries) }))
}

fn describe_mkey(mkey: &MkeyContext) -> Value {
    json!({
        "key": hex(mkey.mkey.0),
        "kind": match mkey.window_type {
            WindowType::ONE => "window 1",
            WindowType::TWO => "window 2",
            WindowType::FAST => "fast region",
            _ if mkey.is_odp() => "paged region",
            _ if mkey.buffer.pages.root == DEVICE_MEMORY => "device region",
            _ => "region",
        },
        "pd": mkey.pd.0,
        "address": hex(mkey.address),
        "length": mkey.length,
        "access": access_names(mkey.access),
        "page_shift": mkey.buffer.pages.page_shift,
        "levels": mkey.buffer.pages.levels,
        "windows": mkey.bound_mws,
    })
}

fn merge(mut first: Value, second: Value) -> Value {
    if let (Value::Object(first), Value::Object(second)) = (&mut first, second) {
        first.extend(second);
    }
    first
}
