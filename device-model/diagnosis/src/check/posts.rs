//! The WRs whose posts have been annotated, kept while they are outstanding.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use vhca_abi::{
    annotation::{Annotation, ObjectKind},
    ids::Mkey,
    limits::{MAX_QUEUE_WQES, MAX_WQE_LINES},
    qp::QpState,
    wqe::{SendFlags, SendHeader, SendOpcode, Sge},
};
use vhca_hca::{QpContext, SendWait};
use vhca_wire::Span;

use super::findings::Part;
use crate::{
    guest::{Caller, ObjectId},
    hcas::{Hcas, QpId},
};

/// The most WRs of one post that are looked at.
const MAX_BATCH: u32 = 256;
/// The most WRs that are kept, of all QPs together.
const MAX_REQUESTS: usize = 1 << 18;
/// Of a longer buffer only the start is compared, since reading it holds up the data path.
const MAX_COMPARED_BYTES: u32 = 16 << 20;

/// A send WR, as it was posted.
pub(super) struct Request {
    pub(super) qp: QpId,
    /// The running index of the WR, and that of its WQE's first line.
    pub(super) index: u32,
    line: u32,
    pub(super) header: SendHeader,
    pub(super) sges: Vec<Sge>,
    inline: Vec<u8>,
    wr_id: Option<u64>,
    pub(super) caller: Caller,
    /// The CRC of what the WR sends, if a change of that would be a bug that is not yet reported.
    pub(super) checksum: Option<u32>,
    /// Whether only the checker keeps the device from beginning the WR.
    pub(super) is_free: bool,
}

impl Request {
    /// Returns the operation's name in the specification.
    pub(super) fn name(&self) -> &'static str {
        match self.header.opcode {
            SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE => "WRITE",
            SendOpcode::READ => "READ",
            SendOpcode::COMPARE_SWAP => "compare-and-swap",
            SendOpcode::FETCH_ADD => "fetch-and-add",
            SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE | SendOpcode::SEND_INVALIDATE => "SEND",
            _ => "request",
        }
    }

    pub(super) fn is_write(&self) -> bool {
        matches!(self.header.opcode, SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE)
    }

    pub(super) fn is_fenced(&self) -> bool {
        self.header.flags.contains(SendFlags::FENCE)
    }

    /// Returns the local memory that the device reads for the WR.
    pub(super) fn sources(&self) -> &[Sge] {
        if self.header.opcode.is_rd_atomic() { &[] } else { &self.sges }
    }

    /// Returns the local memory that the WR's response fills.
    pub(super) fn sinks(&self) -> &[Sge] {
        if self.header.opcode.is_rd_atomic() { &self.sges } else { &[] }
    }

    /// Returns the peer's memory that the WR reads or writes.
    pub(super) fn remote(&self) -> Option<Sge> {
        let SendHeader { opcode, remote_address: address, length, remote_key: key, .. } =
            self.header;
        let is_one_sided = self.is_write() || opcode.is_rd_atomic();
        (is_one_sided && length > 0).then_some(Sge { address, length, key })
    }

    /// Returns whether the device has not begun the WR, and will. Nothing in the system can then
    /// depend on its effects, so no order can exist between those and what a program does now.
    pub(super) fn is_untouched(&self, qp: &QpContext) -> bool {
        let is_announced = qp.wq.lines_from(self.line).cast_signed() > 0;
        matches!(qp.attributes.state, QpState::RTS | QpState::SQD)
            && (!is_announced || qp.is_untouched(self.line))
    }

    /// Returns whether the device has yet to execute the WR, or must do so again after an RNR NAK.
    pub(super) fn is_pending(&self, qp: &QpContext) -> bool {
        let is_outstanding = self.index.wrapping_sub(qp.wq.sq.completed).cast_signed() >= 0;
        self.is_untouched(qp) || (is_outstanding && qp.send_wait() == Some(SendWait::Rnr))
    }

    /// Returns the CRC of the WR's source buffers as they are now.
    pub(super) fn read_checksum(&self, hcas: &Hcas<'_>) -> Option<u32> {
        let mut crc = crc32fast::Hasher::new();
        let length = self.header.length.min(MAX_COMPARED_BYTES);
        self.read(hcas, 0..length, |bytes| crc.update(bytes))?;
        Some(crc.finalize())
    }

    /// Hands `take` a part of the data that the WR would send now.
    pub(super) fn read(
        &self,
        hcas: &Hcas<'_>,
        part: Range<u32>,
        mut take: impl FnMut(&[u8]),
    ) -> Option<()> {
        if self.header.flags.contains(SendFlags::INLINE) {
            return self.inline.get(part.start as usize..part.end as usize).map(take);
        }
        let mut start = 0u32;
        for sge in self.sources() {
            let end = start.saturating_add(sge.length);
            let [from, to] = [part.start, part.end].map(|offset| offset.clamp(start, end) - start);
            if from < to {
                let address = sge.address.wrapping_add(from.into());
                hcas.read(self.qp.hca, &Sge { address, length: to - from, ..*sge }, &mut take)?;
            }
            start = end;
        }
        Some(())
    }

    /// Returns the WR's post, as a part of a finding.
    pub(super) fn part(&self, hcas: &Hcas<'_>, role: String) -> Part {
        let post = part(hcas, self.qp.hca, &self.caller, &role);
        Part { qp: Some(self.qp.number), wr_id: self.wr_id, ..post }
    }

    pub(super) fn posting(&self, hcas: &Hcas<'_>) -> Part {
        self.part(hcas, format!("posted the {}", self.name()))
    }
}

/// Returns a call as a part of a finding.
pub(super) fn part(hcas: &Hcas<'_>, hca: usize, caller: &Caller, role: &str) -> Part {
    let Caller { process, stack, .. } = caller.clone();
    Part { role: role.into(), hca: hcas.name(hca), process, qp: None, wr_id: None, stack }
}

/// Returns the addresses that both SGEs have.
pub(super) fn overlap(a: &Sge, b: &Sge) -> Option<Range<u64>> {
    let end = |sge: &Sge| sge.address.saturating_add(sge.length.into());
    Some(a.address.max(b.address)..end(a).min(end(b))).filter(|range| !range.is_empty())
}

/// The records of one queue. Those that have completed go when the next is added.
struct Log<T> {
    /// Tells the queue from an earlier one with its number, and from itself before a reset.
    queue_id: u64,
    records: VecDeque<T>,
}

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self { queue_id: 0, records: VecDeque::new() }
    }
}

impl<T> Log<T> {
    /// Drops the records that are of another queue or are done, and returns their number.
    fn prune(&mut self, queue_id: u64, is_done: impl Fn(&T) -> bool) -> usize {
        let is_other = std::mem::replace(&mut self.queue_id, queue_id) != queue_id;
        let done = self.records.iter().take_while(|record| is_other || is_done(record)).count();
        self.records.drain(..done).count()
    }
}

/// One post of receives.
struct Receives {
    first: u32,
    count: u32,
    caller: Caller,
}

#[derive(Default)]
pub(super) struct Posts {
    sends: BTreeMap<QpId, Log<Request>>,
    /// By HCA, and by QP or SRQ.
    receives: BTreeMap<(usize, ObjectId), Log<Receives>>,
    /// The records in both maps.
    count: usize,
    /// The QP, the MR, and the kind and index of the WR, of the latest report of `mr-stale`.
    pub(super) last_stale_access: Option<(QpId, Mkey, &'static str, Option<u32>)>,
}

impl Posts {
    /// Reads the WQEs of a `SENDS` annotation, which the device has not been told of yet.
    pub(super) fn read_sends(
        &mut self,
        hcas: &Hcas<'_>,
        (id, qp): (QpId, &QpContext),
        caller: &Caller,
        &Annotation { arguments: [first, count, _, mut line, _], .. }: &Annotation,
    ) -> Vec<Request> {
        let QpContext { wq, .. } = qp;
        let has_completed = |it: &Request| it.index.wrapping_sub(wq.sq.completed).cast_signed() < 0;
        self.count -= self.sends.entry(id).or_default().prune(wq.buffer.id, has_completed);
        let env = &hcas.envs[id.hca];
        let room = MAX_REQUESTS.saturating_sub(self.count);
        let mut read = |index| {
            let wqe = wq.peek_send_wqe(env, line, MAX_WQE_LINES as u32)?;
            let header = wqe.header;
            wqe.check(wq.transport, header.lines.into()).ok()?;
            let is_inline = header.flags.contains(SendFlags::INLINE);
            let inline = Span { offset: 0, length: if is_inline { header.length } else { 0 } };
            let request = Request {
                qp: id,
                index,
                line,
                header,
                sges: wqe.sges().iter().filter(|sge| sge.length > 0).copied().collect(),
                inline: wqe.inline(inline).into(),
                wr_id: wq.peek_send_id(env, index),
                caller: caller.clone(),
                checksum: None,
                is_free: false,
            };
            line = line.wrapping_add(header.lines.into());
            Some(request)
        };
        let indices = (0..count.min(MAX_BATCH)).map(|ahead| first.wrapping_add(ahead));
        indices.take(room).map_while(&mut read).collect()
    }

    pub(super) fn add_send(&mut self, request: Request) {
        self.sends.entry(request.qp).or_default().records.push_back(request);
        self.count += 1;
    }

    /// Returns the recorded WRs of `qp`, oldest first.
    pub(super) fn sends(
        &self,
        id: QpId,
        qp: &QpContext,
    ) -> impl DoubleEndedIterator<Item = &Request> + use<'_> {
        let log = self.sends.get(&id).filter(|log| log.queue_id == qp.wq.buffer.id);
        log.into_iter().flat_map(|log| &log.records)
    }

    pub(super) fn sends_mut(
        &mut self,
        id: QpId,
        qp: &QpContext,
    ) -> impl DoubleEndedIterator<Item = &mut Request> + use<'_> {
        let log = self.sends.get_mut(&id).filter(|log| log.queue_id == qp.wq.buffer.id);
        log.into_iter().flat_map(|log| &mut log.records)
    }

    /// Records a `RECEIVES` annotation.
    pub(super) fn add_receives(
        &mut self,
        hcas: &Hcas<'_>,
        hca: usize,
        caller: Caller,
        header: &Annotation,
    ) {
        let queue = ObjectId::of(header);
        let Some((queue_id, consumer)) = receive_queue(hcas, hca, queue) else { return };
        let [first, count, ..] = header.arguments;
        let log = self.receives.entry((hca, queue)).or_default();
        // A QP takes an SRQ's WQE before it fills it, so the latest that were taken are kept too.
        let done = consumer.wrapping_sub(MAX_BATCH);
        let is_done =
            |it: &Receives| done.wrapping_sub(it.first.wrapping_add(it.count)).cast_signed() >= 0;
        self.count -= log.prune(queue_id, is_done);
        if self.count < MAX_REQUESTS && count <= MAX_QUEUE_WQES {
            log.records.push_back(Receives { first, count, caller });
            self.count += 1;
        }
    }

    /// Returns the post of the receive with this running index, which `qp` has used.
    pub(super) fn receive(&self, hcas: &Hcas<'_>, id: QpId, index: u32) -> Option<(&Caller, Part)> {
        let QpContext { wq, .. } = hcas.qp(id)?;
        let queue = match wq.has_recv_queue() {
            true => ObjectId::new(ObjectKind::QP, id.number),
            false => ObjectId::new(ObjectKind::SRQ, wq.srq.0),
        };
        let (queue_id, _) = receive_queue(hcas, id.hca, queue)?;
        let log = self.receives.get(&(id.hca, queue)).filter(|log| log.queue_id == queue_id)?;
        let Receives { caller, .. } =
            log.records.iter().find(|it| index.wrapping_sub(it.first) < it.count)?;
        let env = &hcas.envs[id.hca];
        let wr_id = wq.peek_recv_id(env, index).or_else(|| {
            let srq = hcas.contexts(id.hca)?.srqs.peek(env, wq.srq.0)?;
            srq.buffer.peek(env, srq.shape.wqe_offset(index))
        });
        let role = format!("posted the receive to {queue}");
        Some((caller, Part { wr_id, ..part(hcas, id.hca, caller, &role) }))
    }

    /// Drops the records of a QP or an SRQ that is gone.
    pub(super) fn forget(&mut self, hca: usize, queue: ObjectId) {
        let receives = self.receives.remove(&(hca, queue));
        self.count -= receives.map_or(0, |log| log.records.len());
        if queue.kind() == ObjectKind::QP {
            let sends = self.sends.remove(&QpId { hca, number: queue.number });
            self.count -= sends.map_or(0, |log| log.records.len());
        }
    }
}

/// Returns the id of a QP's or an SRQ's buffer, and the count of receives that the device has taken.
fn receive_queue(hcas: &Hcas<'_>, hca: usize, queue: ObjectId) -> Option<(u64, u32)> {
    if queue.kind() == ObjectKind::SRQ {
        let srq = hcas.contexts(hca)?.srqs.peek(&hcas.envs[hca], queue.number)?;
        return Some((srq.buffer.id, srq.consumer));
    }
    let QpContext { wq, .. } = hcas.qp(QpId { hca, number: queue.number })?;
    Some((wq.buffer.id, wq.rq_consumer))
}
