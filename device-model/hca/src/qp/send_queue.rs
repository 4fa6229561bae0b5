//! The send queue: its doorbells, reading its WQEs, and completing them.

use vhca_abi::{
    cqe::{Cqe, CqeOpcode, CqeStatus},
    doorbell::{BLUEFLAME_LINES, Doorbell, DoorbellKind, INDEX_MASK},
    ids::Psn,
    limits::LINE_BYTES,
    qp::QpState,
    wqe::{SendFlags, SendHeader, SendOpcode},
};
use zerocopy::IntoBytes;

use super::{
    Qp,
    context::{Cursor, QpContext},
    failure::QpError,
    send_wqe::{SendWqe, lines_of, prefix},
};
use crate::{
    fatal::Fatal,
    link::scheduler::TxClass,
    observe::event::{Detail, Event},
    pci::uar::BlueFlameSlot,
    queues::wqe_cache::Line,
};

impl Qp<'_, '_> {
    /// Returns false for a doorbell that is ignored.
    #[inline]
    pub(crate) fn take_doorbell(
        &mut self,
        doorbell: Doorbell,
        slot: &BlueFlameSlot<'_>,
    ) -> Result<bool, Fatal> {
        match (doorbell.kind, self.state()) {
            (DoorbellKind::FLUSH, QpState::ERROR) => {
                self.env.emit(Event::DoorbellAccepted(DoorbellKind::FLUSH))
            }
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
            _ => self.schedule(TxClass::Latency),
        }
        Ok(true)
    }

    #[inline]
    fn announce(&mut self, doorbell: Doorbell, slot: &BlueFlameSlot<'_>) -> Result<(), QpError> {
        let requester = &mut self.context.requester;
        let first = requester.producer;
        let added = doorbell.index.wrapping_sub(first) & INDEX_MASK;
        if doorbell.kind == DoorbellKind::SEND {
            self.env.emit(Event::DoorbellAccepted(DoorbellKind::SEND));
        } else {
            self.env.emit(Event::BlueFlame { lines: (added as usize).clamp(1, BLUEFLAME_LINES) });
        }
        if first.wrapping_sub(requester.unacknowledged.line) + added
            > self.context.shape.send_lines()
        {
            return Err(self.refuse_doorbell(added));
        }
        requester.producer = first.wrapping_add(added);
        if self.env.wants(Detail::Wqes) {
            self.watch_doorbell(first);
        }
        if doorbell.kind == DoorbellKind::SEND {
            return Ok(());
        }
        let mut pushed = [[0; LINE_BYTES]; BLUEFLAME_LINES];
        if let Some(lines) = pushed.get_mut(..added as usize)
            && slot.read(lines.as_mut_bytes())
        {
            for (ahead, line) in (0..).zip(lines) {
                self.units.wqes.insert(
                    self.env,
                    &self.context.buffer,
                    first.wrapping_add(ahead),
                    line,
                );
            }
            let requester = &mut self.context.requester;
            if requester.seen_line == first {
                requester.seen_line = requester.producer;
            }
        } else {
            self.env.emit(Event::BlueFlameOverwritten);
        }
        Ok(())
    }

    /// The unchecked header of the WQE at `line`, which a doorbell has announced.
    #[inline(always)]
    pub(super) fn send_header(&mut self, line: u32) -> Result<SendHeader, Fatal> {
        Ok(prefix(self.send_line(line)?))
    }

    /// Reads and checks the WQE at `line`, which a doorbell has announced.
    pub(super) fn read_send_wqe(&mut self, line: u32, wqe: &mut SendWqe) -> Result<(), QpError> {
        wqe.set_line(0, self.send_line(line)?);
        self.read_rest(line, wqe)
    }

    /// The same, if `wqe` has its first line already.
    #[inline]
    pub(super) fn read_rest(&mut self, line: u32, wqe: &mut SendWqe) -> Result<(), QpError> {
        let announced = self.context.requester.producer.wrapping_sub(line);
        for ahead in 1..lines_of(&wqe.header, announced) {
            wqe.set_line(ahead, self.send_line(line.wrapping_add(ahead))?);
        }
        wqe.check(self.context.transport, announced).map_err(|flaw| QpError::Send(flaw.status()))
    }

    #[inline(always)]
    pub(super) fn send_line(&mut self, index: u32) -> Result<&Line, Fatal> {
        let slot = match self.units.wqes.find(self.env, &self.context.buffer, index) {
            Some(slot) => slot,
            None => self.fetch_lines(index)?,
        };
        Ok(self.units.wqes.line(slot))
    }

    /// New lines are read ahead. One that has been pushed out comes back alone: the cache is too
    /// small then, and more would only push out others.
    #[inline(never)]
    fn fetch_lines(&mut self, index: u32) -> Result<usize, Fatal> {
        let QpContext { buffer: queue, shape, requester, .. } = self.context;
        if let Some(slot) = self.units.wqes.recall(self.env, queue, index) {
            return Ok(slot);
        }
        // Indices wrap, so they are compared by how far they lie before the producer.
        let [announced, unseen] =
            [index, requester.seen_line].map(|line| requester.producer.wrapping_sub(line));
        let before_wrap = shape.send_lines() - index % shape.send_lines();
        let is_new = announced <= unseen;
        let wanted = if is_new { announced.min(before_wrap) } else { 1 };
        let (mtt, place) = (&mut self.units.memory.mtt, (index, shape.send_line_offset(index)));
        let (slot, count) = self.units.wqes.fetch(self.env, mtt, queue, place, wanted as usize)?;
        if is_new {
            requester.seen_line = index.wrapping_add(count as u32);
        }
        Ok(slot)
    }

    /// Completes the oldest WQEs before `end` for as long as that takes nothing but counting them:
    /// they are cached, unsignalled SENDs or WRITEs of one line and one packet.
    #[inline]
    pub(super) fn complete_silent_sends(&mut self, end: Psn) {
        let (mtu, requester) = (self.context.mtu().bytes(), &mut self.context.requester);
        let oldest = requester.unacknowledged;
        let most = end.since(oldest.psn).min(requester.next.line.wrapping_sub(oldest.line));
        if most < 2 || oldest.packet() > 0 {
            return;
        }
        let is_silent = |line: &Line| {
            let SendHeader { opcode, flags, lines, length, .. } = prefix(line);
            (SendOpcode::SEND.0..=SendOpcode::WRITE_IMMEDIATE.0).contains(&opcode.0)
                && !flags.contains(SendFlags::SIGNALLED)
                && lines == 1
                && length <= mtu
        };
        let queue = &self.context.buffer;
        let count = self.units.wqes.release_while(self.env, queue, (oldest.line, most), is_silent);
        requester.unacknowledged =
            Cursor::at(oldest.line.wrapping_add(count), oldest.psn.plus(count));
        requester.completed_wqes = requester.completed_wqes.wrapping_add(count);
    }

    /// Completes the oldest WQE, whose header this is, and moves every cursor past it.
    #[inline(always)]
    pub(super) fn complete_send(
        &mut self,
        header: &SendHeader,
        status: CqeStatus,
    ) -> Result<(), QpError> {
        let packets =
            if header.opcode.is_local() { 0 } else { self.context.mtu().packets(header.length) };
        let requester = &mut self.context.requester;
        let oldest = requester.unacknowledged;
        let lines = lines_of(header, requester.producer.wrapping_sub(oldest.line));
        let after = Cursor::at(oldest.line.wrapping_add(lines), oldest.first_psn.plus(packets));
        requester.unacknowledged = after;
        if requester.next.line.wrapping_sub(oldest.line) < lines {
            requester.next = after;
        } else if header.opcode.is_rd_atomic() {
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
        self.report_send(header.opcode, header.length, wqe_index, status)
    }

    #[inline(never)]
    fn report_send(
        &mut self,
        opcode: SendOpcode,
        length: u32,
        wqe_index: u32,
        status: CqeStatus,
    ) -> Result<(), QpError> {
        if self.context.matches_tags() {
            return self.report_rendezvous(length, wqe_index, status);
        }
        let opcode = match opcode {
            SendOpcode::FLUSH => CqeOpcode::FLUSH,
            SendOpcode::ATOMIC_WRITE => CqeOpcode::ATOMIC_WRITE,
            SendOpcode::WRITE | SendOpcode::WRITE_IMMEDIATE => CqeOpcode::WRITE,
            SendOpcode::READ => CqeOpcode::READ,
            SendOpcode::COMPARE_SWAP => CqeOpcode::COMPARE_SWAP,
            SendOpcode::FETCH_ADD => CqeOpcode::FETCH_ADD,
            SendOpcode::BIND => CqeOpcode::BIND,
            SendOpcode::REGISTER => CqeOpcode::REGISTER,
            SendOpcode::INVALIDATE => CqeOpcode::INVALIDATE,
            _ => CqeOpcode::SEND,
        };
        let cqe =
            Cqe { tag: self.context.send_tag, wqe_index, length, opcode, status, ..Cqe::default() };
        self.write_cqe(self.context.send_cq, cqe)
    }
}
