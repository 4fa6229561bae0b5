//! The send queue: its doorbells, reading and checking its WQEs, and completing them.

use vhca_abi::{
    cqe::{Cqe, CqeOpcode, CqeStatus},
    doorbell::{Doorbell, DoorbellKind, INDEX_MASK, PUSH_LINES},
    event::EventKind,
    limits::{LINE_BYTES, MAX_INLINE, MAX_MESSAGE_BYTES, MAX_SGE, MAX_WQE_LINES},
    qp::{Path, QpState, Transport},
    wqe::{INLINE_GAP, SendFlags, SendHeader, SendOpcode, Sge},
};
use vhca_wire::Mtu;
use zerocopy::{FromBytes, IntoBytes};

use super::{Qp, context::Cursor, failure::Stop};
use crate::{doorbells::PushSlot, fault::Fault, scheduler::Turn, wqe_cache::Line};

/// A private copy of a send WQE. Its checks hold whatever the guest then does to the queue.
#[repr(C, align(8))]
pub(super) struct SendWqe {
    lines: [Line; MAX_WQE_LINES],
    pub(super) header: SendHeader,
}

impl SendWqe {
    pub(super) fn empty() -> Self {
        Self { lines: [[0; LINE_BYTES]; MAX_WQE_LINES], header: SendHeader::default() }
    }

    #[inline(always)]
    pub(super) fn list(&self) -> &[Sge] {
        let bytes = &self.lines.as_bytes()[self.header.data_offset()..];
        <[Sge]>::ref_from_prefix_with_elems(bytes, self.header.sge_count.into())
            .map_or(&[], |(list, _)| list)
    }

    /// Part of the inline data.
    #[inline]
    pub(super) fn inline(&self, (offset, length): (u32, u32)) -> &[u8] {
        self.lines
            .as_bytes()
            .get(self.header.data_offset() + INLINE_GAP + offset as usize..)
            .and_then(|rest| rest.get(..length as usize))
            .unwrap_or_default()
    }

    /// What lies between the header and the data.
    #[inline]
    pub(super) fn segment<T: FromBytes + Default>(&self) -> T {
        prefix(&self.lines[0][size_of::<SendHeader>()..])
    }

    /// Checks a WQE of which `announced` lines may be in the queue.
    #[inline]
    fn check(&self, transport: Transport, announced: u32) -> Result<(), CqeStatus> {
        let header = &self.header;
        let (inline, is_datagram) =
            (header.flags.contains(SendFlags::INLINE), transport == Transport::UD);
        let data_bytes = if inline {
            INLINE_GAP + header.length as usize
        } else {
            usize::from(header.sge_count) * size_of::<Sge>()
        };
        let has_target = is_datagram || transport == Transport::XRC_INITIATOR;
        let well_formed = transport.allows(header.opcode)
            && SendFlags::ALL.contains(header.flags)
            && header.flags.contains(SendFlags::DATAGRAM) == is_datagram
            && header.reserved == 0
            && header.target < if has_target { 1 << 24 } else { 1 }
            && u32::from(header.lines) == lines_of(header, announced)
            && header.data_offset() + data_bytes <= usize::from(header.lines) * LINE_BYTES
            && u32::from(header.sge_count) <= MAX_SGE
            && !(inline
                && (header.opcode.fetches()
                    || header.sge_count != 0
                    || header.length > MAX_INLINE))
            && !(header.opcode.is_local() && (inline || header.sge_count != 0))
            && (!is_datagram || self.segment::<Path>().is_valid());
        if !well_formed {
            return Err(CqeStatus::LOCAL_QP_OPERATION);
        }
        let longest = if is_datagram { Mtu::MAX.bytes() } else { MAX_MESSAGE_BYTES };
        let listed: u64 = self.list().iter().map(|sge| u64::from(sge.length)).sum();
        let right_length = header.length <= longest
            && (inline || listed == u64::from(header.length))
            && (!header.opcode.is_atomic() || header.length as usize == size_of::<u64>());
        if right_length { Ok(()) } else { Err(CqeStatus::LOCAL_LENGTH) }
    }
}

#[inline]
fn prefix<T: FromBytes + Default>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).map(|(value, _)| value).unwrap_or_default()
}

/// The lines to step over for a WQE, even a malformed one: at least 1, and at most `available`.
#[inline]
fn lines_of(header: &SendHeader, available: u32) -> u32 {
    u32::from(header.lines).min(MAX_WQE_LINES as u32).min(available).max(1)
}

impl Qp<'_, '_> {
    /// Returns false for a doorbell that is ignored.
    #[inline]
    pub(crate) fn take_doorbell(
        &mut self,
        doorbell: Doorbell,
        slot: &PushSlot<'_>,
    ) -> Result<bool, Fault> {
        let counters = &self.bus.counters.doorbells;
        match (doorbell.kind, self.state()) {
            (DoorbellKind::FLUSH, QpState::ERROR) => counters.flush.count(),
            (
                DoorbellKind::SEND | DoorbellKind::PUSH,
                QpState::RTS | QpState::SQD | QpState::SQE | QpState::ERROR,
            ) => {
                let outcome = self.announce(doorbell, slot);
                self.settle(outcome)?;
            }
            _ => return Ok(false),
        }
        match self.state() {
            QpState::ERROR => self.flush()?,
            QpState::SQE => {
                let outcome = self.flush_sends();
                self.settle(outcome)?;
            }
            _ => self.request_turn(Turn::Full),
        }
        Ok(true)
    }

    #[inline]
    fn announce(&mut self, doorbell: Doorbell, slot: &PushSlot<'_>) -> Result<(), Stop> {
        let counters = &self.bus.counters;
        let requester = &mut self.context.requester;
        let first = requester.producer;
        let added = doorbell.index.wrapping_sub(first) & INDEX_MASK;
        if first.wrapping_sub(requester.unacknowledged.line) + added
            > self.context.shape.send_lines()
        {
            counters.errors.bad_indices.count();
            return Err(Stop::Event(EventKind::QP_FATAL));
        }
        requester.producer = first.wrapping_add(added);
        if doorbell.kind == DoorbellKind::SEND {
            counters.doorbells.send.count();
            return Ok(());
        }
        counters.doorbells.push.count();
        let mut pushed = [[0; LINE_BYTES]; PUSH_LINES];
        if let Some(lines) = pushed.get_mut(..added as usize)
            && slot.read(lines.as_mut_bytes())
        {
            for (ahead, line) in (0..).zip(lines) {
                self.units.wqes.insert(
                    self.bus,
                    &self.context.buffer,
                    first.wrapping_add(ahead),
                    line,
                );
            }
        } else {
            counters.doorbells.push_fallback.count();
        }
        Ok(())
    }

    /// The unchecked header of the WQE at `line`, which a doorbell has announced.
    #[inline]
    pub(super) fn send_header(&mut self, line: u32) -> Result<SendHeader, Fault> {
        Ok(prefix(&self.send_line(line)?))
    }

    /// Reads and checks the WQE at `line`, which a doorbell has announced.
    #[inline]
    pub(super) fn read_send_wqe(&mut self, line: u32, wqe: &mut SendWqe) -> Result<(), Stop> {
        let announced = self.context.requester.producer.wrapping_sub(line);
        wqe.lines[0] = self.send_line(line)?;
        wqe.header = prefix(&wqe.lines[0]);
        for ahead in 1..lines_of(&wqe.header, announced) {
            wqe.lines[ahead as usize] = self.send_line(line.wrapping_add(ahead))?;
        }
        wqe.check(self.context.transport, announced).map_err(Stop::Send)
    }

    #[inline(always)]
    fn send_line(&mut self, index: u32) -> Result<Line, Fault> {
        let (queue, shape) = (&self.context.buffer, &self.context.shape);
        if let Some(line) = self.units.wqes.get(self.bus, queue, index) {
            return Ok(*line);
        }
        let announced = self.context.requester.producer.wrapping_sub(index);
        let before_wrap = shape.send_lines() - index % shape.send_lines();
        let (translator, place) =
            (&mut self.units.memory.translator, (index, shape.send_line_offset(index)));
        self.units
            .wqes
            .fetch(self.bus, translator, queue, place, announced.min(before_wrap) as usize)
            .copied()
    }

    /// Completes the oldest WQE, whose header this is, and moves every cursor past it.
    #[inline]
    pub(super) fn complete_send(
        &mut self,
        header: &SendHeader,
        status: CqeStatus,
    ) -> Result<(), Stop> {
        let packets =
            if header.opcode.is_local() { 0 } else { self.context.mtu().packets(header.length) };
        let requester = &mut self.context.requester;
        let oldest = requester.unacknowledged;
        let lines = lines_of(header, requester.producer.wrapping_sub(oldest.line));
        let after = Cursor::at(oldest.line.wrapping_add(lines), oldest.first_psn.plus(packets));
        requester.unacknowledged = after;
        if requester.next.line.wrapping_sub(oldest.line) < lines {
            requester.next = after;
        } else if header.opcode.fetches() {
            requester.fetches = requester.fetches.saturating_sub(1);
        }
        if requester.frontier_line.wrapping_sub(oldest.line) < lines {
            requester.frontier_line = after.line;
        }
        let wqe_index = requester.completed_wqes;
        requester.completed_wqes = wqe_index.wrapping_add(1);
        for ahead in 0..lines {
            self.units.wqes.release(&self.context.buffer, oldest.line.wrapping_add(ahead));
        }

        if status == CqeStatus::SUCCESS && !header.flags.contains(SendFlags::SIGNALLED) {
            return Ok(());
        }
        let opcode = match header.opcode {
            SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE => CqeOpcode::WRITE,
            SendOpcode::READ => CqeOpcode::READ,
            SendOpcode::COMPARE_SWAP => CqeOpcode::COMPARE_SWAP,
            SendOpcode::FETCH_ADD => CqeOpcode::FETCH_ADD,
            SendOpcode::BIND => CqeOpcode::BIND,
            SendOpcode::REGISTER => CqeOpcode::REGISTER,
            SendOpcode::INVALIDATE => CqeOpcode::INVALIDATE,
            _ => CqeOpcode::SEND,
        };
        let cqe = Cqe {
            tag: self.context.send_tag,
            wqe_index,
            length: header.length,
            opcode,
            status,
            ..Cqe::default()
        };
        self.write_cqe(self.context.send_cq, cqe)
    }
}
