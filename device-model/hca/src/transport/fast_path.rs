//! The fast paths for arriving packets.
//!
//! A fast path only recognizes a common case. It then calls the responder's or the completer's own
//! checks, which the compiler inlines and reduces to that case. So no check is written here.
//!
//! The middle packets of a long WRITE or READ are most of all packets, and a run of them is checked
//! at once. If that check fails, the slow path takes the packets one by one and reports the error.

use std::sync::Arc;

use vhca_abi::{ids::Psn, memory::Access, qp::Transport, wqe::Sge};
use vhca_wire::{Headers, Operation, Position, Service};

use super::{completer::Response, context::Flag, qp::Qp};
use crate::{
    bus::Merger,
    fatal::Fatal,
    link::{Packet, PacketBatch},
    memory::RecentPage,
    placement::PlacementError,
    wq::SimpleWqe,
};

const WRITE_MIDDLE: Operation = Operation::Write { reth: None, last: false, immediate: None };
const READ_MIDDLE: Operation = Operation::ReadResponse(Position::MIDDLE, 0);

impl Qp<'_, '_> {
    /// Returns the target of a packet if that is a valid WRITE Only on RC, with the expected PSN.
    #[inline(always)]
    pub(super) fn as_write_only(&self, batch: &PacketBatch<'_>, packet: &Packet) -> Option<Sge> {
        let Headers { bth, service, operation, .. } = batch.headers(packet);
        let Operation::Write { reth: reth @ Some(_), last: true, immediate: None } = operation
        else {
            return None;
        };
        let is_expected = matches!(service, Service::Rc)
            && bth.psn == self.context.responder.expected_psn
            && !self.context.flags.has_any([Flag::InGap, Flag::PlacesLate]);
        if !is_expected {
            return None;
        }
        Some(self.check_write(reth, true, packet.payload_bytes(), 1).ok()?.0)
    }

    /// Takes a packet for which [`Qp::as_write_only`] has returned `target`.
    #[inline(always)]
    pub(super) fn take_write_only(
        &mut self,
        target: Sge,
        batch: &PacketBatch<'_>,
        packet: &Packet,
        recent: &mut RecentPage,
    ) -> Result<(), Fatal> {
        if let Err(error) = self.placement().rdma_write_only(target, batch.payload(packet), recent)
        {
            recent.forget();
            return self.reject_packet(error, batch, packet);
        }
        let wants_ack = batch.headers(packet).bth.ack_request;
        self.accept_packets(Flag::InWrite, 1, target.length, true, wants_ack);
        Ok(())
    }

    /// Decodes the packet again, so that the fast path need not keep its headers.
    #[cold]
    #[inline(never)]
    fn reject_packet(
        &mut self,
        error: PlacementError,
        batch: &PacketBatch<'_>,
        packet: &Packet,
    ) -> Result<(), Fatal> {
        let request = batch.headers(packet).operation;
        let outcome = self.reject(error.into(), request, batch.payload(packet).len());
        self.settle(outcome)
    }

    /// Takes the run of middle packets with which `packets` begin, and returns how many it took.
    #[inline(always)]
    pub(super) fn take_middle_run(
        &mut self,
        batch: &PacketBatch<'_>,
        packets: &[Packet],
    ) -> Result<usize, Fatal> {
        match packets.first().map(|packet| batch.headers(packet).operation) {
            Some(WRITE_MIDDLE) => self.take_write_run(batch, packets),
            Some(READ_MIDDLE) => self.take_read_run(batch, packets),
            _ => Ok(0),
        }
    }

    #[inline(never)]
    fn take_write_run(
        &mut self,
        batch: &PacketBatch<'_>,
        packets: &[Packet],
    ) -> Result<usize, Fatal> {
        if self.transport() != Transport::RC || self.context.flags.has(Flag::InGap) {
            return Ok(0);
        }
        let psn = self.context.responder.expected_psn;
        let (run, bytes) = like_packets(batch, packets, psn, |it| matches!(it, WRITE_MIDDLE));
        let Ok((target, span)) = self.check_write(None, false, bytes, run.len() as u32) else {
            return Ok(0);
        };
        let count = self.place_run(batch, run, target, span.offset, Access::REMOTE_WRITE)?;
        let wants_ack = run[..count as usize].iter().any(|it| batch.headers(it).bth.ack_request);
        self.accept_packets(Flag::InWrite, count, span.offset + count * bytes, false, wants_ack);
        Ok(count as usize)
    }

    #[inline(never)]
    fn take_read_run(
        &mut self,
        batch: &PacketBatch<'_>,
        packets: &[Packet],
    ) -> Result<usize, Fatal> {
        let oldest = self.context.oldest();
        if self.transport() != Transport::RC || !self.context.has_begun_oldest() {
            return Ok(0);
        }
        let Some(wqe) = SimpleWqe::parse(self.queues().send_line(oldest.line)?, u32::MAX) else {
            return Ok(0);
        };
        let (run, bytes) = like_packets(batch, packets, oldest.psn, |it| matches!(it, READ_MIDDLE));
        // If the run's last packet is a valid middle packet, so are all before it.
        let Some(last) = (run.len() as u32).checked_sub(1) else { return Ok(0) };
        let kind = Response { is_atomic: false, is_last: false };
        let Ok(end) = self.check_response(&wqe.header, oldest.packet() + last, kind, bytes) else {
            return Ok(0);
        };
        let offset = end.offset - last * bytes;
        let count = self.place_run(batch, run, wqe.sges[0], offset, Access::LOCAL_WRITE)?;
        if count > 0 {
            self.advance_within_wqe(oldest.psn.plus(count));
            self.note_progress();
        }
        Ok(count as usize)
    }

    /// Places packets from `offset` in `target` until one fails, and returns how many it placed. The
    /// slow path tries a failed packet again, but cannot after a fatal error, which may leave a cache
    /// half filled.
    #[inline(always)]
    fn place_run(
        &mut self,
        batch: &PacketBatch<'_>,
        run: &[Packet],
        target: Sge,
        offset: u32,
        access: Access,
    ) -> Result<u32, Fatal> {
        let (env, pd) = (self.env, self.context.wq.pd);
        if run.is_empty() {
            return Ok(0);
        }
        let Some(mut walk) = self.placement().walk(&[target], offset, pd, access)? else {
            return Ok(0);
        };
        let mut merger = Merger::new(batch.ram, env.bus.memory.ram().map(Arc::as_ref));
        for (index, packet) in (0..).zip(run) {
            if !walk.scatter(batch.payload(packet), &mut merger)? {
                return Ok(index);
            }
        }
        Ok(run.len() as u32)
    }
}

/// Returns the first `packets` that have one opcode, one size and consecutive PSNs from `psn`, and
/// that size.
#[inline(always)]
fn like_packets<'p>(
    batch: &PacketBatch<'_>,
    packets: &'p [Packet],
    psn: Psn,
    has_opcode: impl Fn(Operation) -> bool,
) -> (&'p [Packet], u32) {
    let bytes = packets.first().map_or(0, Packet::payload_bytes);
    let like = (0..).zip(packets).take_while(|&(index, packet)| {
        let Headers { bth, operation, .. } = batch.headers(packet);
        has_opcode(operation) && bth.psn == psn.plus(index) && packet.payload_bytes() == bytes
    });
    (&packets[..like.count()], bytes)
}
