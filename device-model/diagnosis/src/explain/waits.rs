//! What QPs and CQs wait for, and the QPs that will wait for ever.

use std::{collections::BTreeMap, sync::Arc};

use vhca_abi::{
    annotation::ObjectKind,
    ids::{Psn, QpNumber},
    qp::{QpState, RNR_RETRY_FOREVER},
    wqe::SendOpcode,
};
use vhca_hca::{PeerQuery, QpContext, SendWait};
use vhca_wire::peer_name;

use super::Explanation;
use crate::{
    guest::{Guest, ObjectId},
    hcas::{Hcas, QpId},
};

/// A QP has stalled once this many looks in a row have seen no progress.
const SIGHTINGS: u8 = 3;
/// A look holds up the data path, so with more QPs than this each is seen less often.
const QPS_PER_LOOK: usize = 1024;
/// With this `timeout` or more, a QP waits 17 s before its first retry.
const LONG_TIMEOUT: u8 = 22;

/// What a queue waits for, as [`Explanation::text`].
pub type Wait = Explanation;

/// One HCA's QPs that may have stalled.
#[derive(Default)]
pub(crate) struct Stalls {
    seen: BTreeMap<u32, Sighting>,
    next_qp: u32,
}

struct Sighting {
    /// Tells the QP from an earlier one with its number, and from itself before a reset.
    queue_id: u64,
    progress: (u32, Psn),
    count: u8,
    explained: Vec<SendWait>,
}

impl Stalls {
    /// Explains each QP that has now stalled, once for each cause.
    pub(crate) fn look(&mut self, hcas: &Hcas<'_>, hca: usize, guest: &Guest) -> Vec<Explanation> {
        let qps = guest.numbers(ObjectKind::QP, self.next_qp).take(QPS_PER_LOOK);
        let qps: Vec<_> = qps.map(|number| QpId { hca, number }).collect();
        let last = qps.last().filter(|_| qps.len() == QPS_PER_LOOK);
        self.next_qp = last.map_or(0, |qp| qp.number.wrapping_add(1));
        let mut stalled = |id| {
            let qp = hcas.qp(id)?;
            let wait = qp.send_wait().filter(|&wait| is_endless(&qp, wait))?;
            self.is_new_stall(id.number, &qp, wait).then_some(())?;
            let (text, peer) = describe_send_wait(hcas, id, &qp)?;
            Some(Explanation { peer, ..about(hca, guest, ObjectKind::QP, id.number, text) })
        };
        qps.into_iter().filter_map(&mut stalled).collect()
    }

    fn is_new_stall(&mut self, number: u32, qp: &QpContext, wait: SendWait) -> bool {
        let queue_id = qp.wq.buffer.id;
        let progress = (qp.wq.sq.completed, qp.requester.unacked_psn);
        let new = || Sighting { queue_id, progress, count: 0, explained: Vec::new() };
        let seen = self.seen.entry(number).or_insert_with(new);
        if seen.queue_id != queue_id {
            *seen = new();
        }
        seen.count = if seen.progress == progress { seen.count.saturating_add(1) } else { 1 };
        seen.progress = progress;
        let is_new = seen.count >= SIGHTINGS && !seen.explained.contains(&wait);
        seen.explained.extend(is_new.then_some(wait));
        is_new
    }
}

/// Returns whether no timer will end the wait with an error, which would be explained.
fn is_endless(qp: &QpContext, wait: SendWait) -> bool {
    match wait {
        SendWait::Rnr => qp.attributes.rnr_retry == RNR_RETRY_FOREVER,
        SendWait::Response => !(1..LONG_TIMEOUT).contains(&qp.attributes.timeout),
        SendWait::Drained => true,
        // The RNIC itself explains a first send that waits, and TCP gives up on a silent peer.
        SendWait::Stream | SendWait::FirstFpdu => false,
        SendWait::Held | SendWait::PageFault | SendWait::Link => false,
    }
}

/// Says what each QP of a guest's processes waits for, and which CQs hold CQEs.
pub(crate) fn list_waits(hcas: &Hcas<'_>, hca: usize, guest: &Guest) -> Vec<Wait> {
    let qps = guest.numbers(ObjectKind::QP, 0).filter_map(|number| {
        let id = QpId { hca, number };
        let qp = hcas.qp(id)?;
        let state = qp.attributes.state.name().unwrap_or_default();
        let (sends, peer) = describe_send_wait(hcas, id, &qp)
            .unwrap_or_else(|| (describe_idle_sends(hcas, hca, &qp), None));
        let text = match describe_receives(hcas, hca, &qp) {
            _ if matches!(qp.attributes.state, QpState::RESET | QpState::ERROR) => {
                format!("it is in {state}, and waits for nothing")
            }
            Some(receives) => format!("it is in {state} with {receives}, and {sends}"),
            None => format!("it is in {state}, and {sends}"),
        };
        Some(Explanation { peer, ..about(hca, guest, ObjectKind::QP, number, text) })
    });
    let cqs = guest.numbers(ObjectKind::CQ, 0).filter_map(|number| {
        let env = &hcas.envs[hca];
        let cq = hcas.contexts(hca)?.cqs.peek(env, number)?;
        let unpolled = cq.producer.wrapping_sub(cq.buffer.peek(env, cq.shape.consumer_offset())?);
        let events = match cq.armed {
            0 => "it is not armed",
            _ => "it is armed, and so raises an event only for a later CQE",
        };
        let text =
            format!("it has {} that no poll has taken, and {events}", count(unpolled, "CQE"));
        (unpolled > 0).then(|| about(hca, guest, ObjectKind::CQ, number, text))
    });
    qps.chain(cqs).collect()
}

fn about(hca: usize, guest: &Guest, kind: ObjectKind, number: u32, text: String) -> Explanation {
    let id = ObjectId::new(kind, number);
    let process = guest.owner(id).map(|(process, _)| Arc::clone(process));
    Explanation::new(hca, process, id.to_string(), text)
}

fn describe_send_wait(
    hcas: &Hcas<'_>,
    id: QpId,
    qp: &QpContext,
) -> Option<(String, Option<PeerQuery>)> {
    let QpContext { wq, attributes, .. } = qp;
    let env = &hcas.envs[id.hca];
    let (_, wqe) = wq.peek_send_wqes(env, wq.sq.head).next()?;
    let responder =
        format!("the responder, QP {} at {},", attributes.remote_qp.0, peer_name(&attributes.path));
    let mut question = None;
    let cause = match qp.send_wait()? {
        SendWait::Rnr => {
            let lacks = match wqe.header.opcode {
                SendOpcode::WRITE => "no page mapped",
                opcode if opcode.is_rd_atomic() => "no page mapped",
                _ => "no receive posted",
            };
            let retries = match attributes.rnr_retry {
                RNR_RETRY_FOREVER => "rnr_retry is 7, which retries for ever".into(),
                count => format!("rnr_retry is {count}"),
            };
            format!("gets RNR NAKs: {responder} has {lacks}, and {retries}")
        }
        SendWait::Response => {
            let node = hcas.hcas[id.hca].node();
            let port =
                Some(attributes.port).filter(|port| (1..=node.port_count()).contains(port))?;
            let lid = node.port(port).lid_with(attributes.path.source_bits);
            question = Some(qp.ask_peer((lid, QpNumber(id.number)), &wqe));
            let timeout = match attributes.timeout {
                0 => "timeout is 0, which waits for ever".into(),
                code => format!("timeout is {code}"),
            };
            format!("has had no answer from {responder} and {timeout}")
        }
        SendWait::Stream => format!("has had no answer from {}", peer_name(&attributes.path)),
        SendWait::FirstFpdu => "waits for the active side to send first, as iWARP requires".into(),
        SendWait::Drained => "waits for the QP to be moved from SQD to RTS".into(),
        SendWait::PageFault => "waits for the driver to resolve a page fault".into(),
        SendWait::Held => "is being delayed by --check or --adversarial".into(),
        SendWait::Link => "waits for its turn on the link".into(),
    };
    Some((format!("{} {cause}", wq.describe_send(env, wq.sq.completed, &wqe)), question))
}

fn describe_idle_sends(hcas: &Hcas<'_>, hca: usize, qp: &QpContext) -> String {
    match qp.wq.unpolled_sends(&hcas.envs[hca]).unwrap_or_default() {
        0 => "no send is outstanding".into(),
        unpolled => format!(
            "no send is outstanding, but no poll has freed the last {}: an unsignalled one gives no CQE",
            count(unpolled, "send")
        ),
    }
}

fn describe_receives(hcas: &Hcas<'_>, hca: usize, qp: &QpContext) -> Option<String> {
    let posted = count(hcas.posted_receives(hca, qp)?, "receive");
    Some(match qp.wq.dependencies().srq {
        Some(srq) => format!("{posted} posted in SRQ {}", srq.0),
        None => format!("{posted} posted"),
    })
}

fn count(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
