//! The packets between the first and the last of a long WRITE or READ, which are most of all packets.
//!
//! What holds for a whole run of them is checked once. A packet that is in any way unusual is left
//! to the responder or the completer. A fault is not: it leaves a cache unfit for a second try.

use vhca_abi::{
    ids::Psn,
    limits::MAX_MESSAGE_BYTES,
    memory::Access,
    qp::Transport,
    wqe::{SendOpcode, Sge},
};
use vhca_wire::{Operation, Position};

use super::{
    Qp,
    context::{Flag, PendingAck},
    send_wqe::ShortWqe,
};
use crate::{
    fatal::Fatal,
    link::batch::{Packet, PacketBatch},
    memory::AccessError,
};

const OF_WRITE: Operation = Operation::Write { reth: None, last: false, immediate: None };
const OF_READ: Operation = Operation::ReadResponse(Position { first: false, last: false });

/// Where a run must begin, and where its data goes.
struct Run {
    psn: Psn,
    offset: u32,
    target: Sge,
    access: Access,
}

impl Qp<'_, '_> {
    /// Takes the run with which `packets` begin, if they do. Returns its length.
    #[inline(always)]
    pub(super) fn take_middle(
        &mut self,
        batch: &PacketBatch<'_>,
        packets: &[Packet],
    ) -> Result<usize, Fatal> {
        match packets.first().map(|packet| batch.headers(packet).operation) {
            Some(Operation::Write { reth: None, last: false, .. }) => {
                self.take_middle_of_write(batch, packets)
            }
            Some(OF_READ) => self.take_middle_of_read(batch, packets),
            _ => Ok(0),
        }
    }

    #[inline(never)]
    fn take_middle_of_write(
        &mut self,
        batch: &PacketBatch<'_>,
        packets: &[Packet],
    ) -> Result<usize, Fatal> {
        let (context, responder) = (&*self.context, &self.context.responder);
        let is_usual = context.transport == Transport::RC
            && context.flags.has(Flag::InWrite)
            && !context.flags.has(Flag::InGap)
            && context.attributes.access.contains(Access::REMOTE_WRITE);
        if !is_usual {
            return Ok(0);
        }
        let target = Sge {
            address: responder.write_address,
            length: responder.write_length,
            key: responder.write_key,
        };
        let run = Run {
            psn: responder.expected_psn,
            offset: responder.received,
            target,
            access: Access::REMOTE_WRITE,
        };
        let count =
            self.place_run(&run, batch, packets, |operation| matches!(operation, OF_WRITE))?;
        self.context.responder.received = run.offset + count as u32 * self.context.mtu().bytes();
        self.context.responder.expected_psn = run.psn.plus(count as u32);
        if packets[..count].iter().any(|packet| batch.headers(packet).bth.ack_request) {
            self.owe(PendingAck::ACK);
        }
        Ok(count)
    }

    #[inline(never)]
    fn take_middle_of_read(
        &mut self,
        batch: &PacketBatch<'_>,
        packets: &[Packet],
    ) -> Result<usize, Fatal> {
        let requester = &self.context.requester;
        let oldest = requester.unacknowledged;
        if self.context.transport != Transport::RC || oldest.line == requester.frontier_line {
            return Ok(0);
        }
        let wqe = ShortWqe::parse(self.send_line(oldest.line)?, MAX_MESSAGE_BYTES);
        let Some(wqe) = wqe.filter(|wqe| wqe.header.opcode == SendOpcode::READ) else {
            return Ok(0);
        };
        let (offset, _) = self.context.mtu().slice(wqe.header.length, oldest.packet());
        let run = Run { psn: oldest.psn, offset, target: wqe.list[0], access: Access::LOCAL_WRITE };
        let count =
            self.place_run(&run, batch, packets, |operation| matches!(operation, OF_READ))?;
        if count > 0 {
            self.advance_within_wqe(run.psn.plus(count as u32));
            self.note_progress();
        }
        Ok(count)
    }

    /// Copies packets for as long as they are full, in sequence, allowed, and short of the end.
    #[inline(always)]
    fn place_run(
        &mut self,
        run: &Run,
        batch: &PacketBatch<'_>,
        packets: &[Packet],
        is_middle: impl Fn(Operation) -> bool,
    ) -> Result<usize, Fatal> {
        let (mtu, target) = (self.context.mtu().bytes(), [run.target]);
        let ranges = self.ranges(&target, run.access);
        let room = run.target.length.saturating_sub(run.offset).saturating_sub(1) / mtu;
        for (index, packet) in (0..room).zip(packets) {
            let (headers, payload) = (batch.headers(packet), batch.payload(packet));
            let is_next = is_middle(headers.operation)
                && headers.bth.psn == run.psn.plus(index)
                && payload.len() == mtu as usize;
            if !is_next {
                return Ok(index as usize);
            }
            match self.units.memory.scatter(
                self.env,
                ranges,
                run.offset + index * mtu,
                payload,
                false,
            ) {
                Ok(()) => {}
                Err(AccessError::Fatal(fatal)) => return Err(fatal),
                Err(_) => return Ok(index as usize),
            }
        }
        Ok(packets.len().min(room as usize))
    }
}
