//! The send queue: its doorbells, reading its WQEs through the WQE cache, and completing them.

use vhca_abi::{
    cqe::{Cqe, CqeOpcode, CqeStatus},
    doorbell::{BLUEFLAME_LINES, Doorbell, DoorbellKind, INDEX_MASK},
    limits::LINE_BYTES,
    wqe::{SendFlags, SendHeader, SendOpcode},
};
use vhca_faults::Purpose;
use zerocopy::IntoBytes;

use super::{
    QpError, WorkQueues,
    context::{SqIndices, WqContext},
    send_wqe::{SendWqe, lines_of, prefix},
};
use crate::{
    fatal::Fatal,
    observe::{Cache, Event},
    pci::BlueFlameSlot,
    queues::Line,
};

/// A send WQE that has left its queue, and needs a CQE.
#[derive(Clone, Copy)]
pub(crate) struct SendCompletion {
    pub(super) opcode: SendOpcode,
    pub(super) status: CqeStatus,
    pub(super) length: u32,
    pub(super) wqe_index: u32,
}

impl<'a> WorkQueues<'a> {
    /// Moves the producer index as a `SEND` or `PUSH` doorbell says, and caches a BlueFlame WQE.
    #[inline]
    pub(crate) fn announce(
        &mut self,
        doorbell: Doorbell,
        blueflame: &BlueFlameSlot<'_>,
    ) -> Result<(), QpError> {
        let first = self.context.sq.producer;
        let added = doorbell.index.wrapping_sub(first) & INDEX_MASK;
        if doorbell.kind == DoorbellKind::SEND {
            self.env.emit(Event::DoorbellAccepted(DoorbellKind::SEND));
        } else {
            self.env.emit(Event::BlueFlame { lines: (added as usize).clamp(1, BLUEFLAME_LINES) });
        }
        let used = self.context.lines_from(self.context.sq.head);
        let size = self.context.shape.send_lines();
        if used + added > size {
            return Err(self.reborrow().overrun_by_doorbell(added, used));
        }
        self.context.sq.producer = first.wrapping_add(added);
        if doorbell.kind == DoorbellKind::SEND {
            return Ok(());
        }
        let mut copy = [[0; LINE_BYTES]; BLUEFLAME_LINES];
        if let Some(lines) = copy.get_mut(..added as usize)
            && blueflame.read(lines.as_mut_bytes())
        {
            let WqContext { buffer, sq, .. } = self.context;
            for (ahead, line) in (0..).zip(lines) {
                self.shared.wqe_cache.insert(self.env, buffer, first.wrapping_add(ahead), line);
            }
            if sq.prefetched == first {
                sq.prefetched = sq.producer;
            }
        } else {
            self.env.emit(Event::BlueFlameOverwritten);
        }
        Ok(())
    }

    #[cold]
    fn overrun_by_doorbell(&self, added: u32, used: u32) -> QpError {
        let size = self.context.shape.send_lines();
        self.bad_index(&format!(
            "a doorbell adds {added} lines to the {used} in use, and the send queue has {size}"
        ))
    }

    /// Returns the announced line with this running index, from the WQE cache.
    #[inline(always)]
    pub(crate) fn send_line(self, index: u32) -> Result<&'a Line, Fatal> {
        self.send_line_or(index, || {})
    }

    /// Does the same, and calls `on_miss` before a fetch, which uses the MTT cache.
    #[inline(always)]
    pub(crate) fn send_line_or(
        mut self,
        index: u32,
        on_miss: impl FnOnce(),
    ) -> Result<&'a Line, Fatal> {
        let slot = match self.shared.wqe_cache.find(self.env, &self.context.buffer, index) {
            Some(slot) => slot,
            None => {
                on_miss();
                self.reborrow().fetch_lines(index)?
            }
        };
        Ok(self.shared.wqe_cache.line(slot))
    }

    /// Returns the unchecked header of the oldest WQE. There must be one.
    #[inline(always)]
    pub(crate) fn oldest_header(self) -> Result<SendHeader, Fatal> {
        let head = self.context.sq.head;
        Ok(prefix(self.send_line(head)?))
    }

    /// Reads the other lines of `wqe`, whose first line has the index `first`, and checks it.
    #[inline]
    pub(crate) fn finish_reading(&mut self, first: u32, wqe: &mut SendWqe) -> Result<(), QpError> {
        let announced = self.context.lines_from(first);
        for ahead in 1..lines_of(&wqe.header, announced) {
            wqe.set_line(ahead, self.reborrow().send_line(first.wrapping_add(ahead))?);
        }
        wqe.check(self.context.transport, announced).map_err(|error| QpError::Send(error.status()))
    }

    /// Brings a line into the WQE cache, and returns its slot.
    ///
    /// New lines are prefetched. An evicted line comes back alone: the cache is too small then, and
    /// prefetching would only evict others.
    #[inline(never)]
    fn fetch_lines(&mut self, index: u32) -> Result<usize, Fatal> {
        let cache = &mut self.shared.wqe_cache;
        let context = &mut *self.context;
        if let Some(slot) = cache.recall(self.env, &context.buffer, index) {
            return Ok(slot);
        }
        // Indices wrap, so they are compared by their distance to the producer index.
        let announced = context.lines_from(index);
        let is_new = announced <= context.lines_from(context.sq.prefetched);
        let before_wrap = context.shape.send_lines() - index % context.shape.send_lines();
        let wanted = if is_new { announced.min(before_wrap) } else { 1 };
        self.env.emit(Event::CacheMiss(Cache::Wqe));
        let offset = context.shape.send_line_offset(index);
        let source = self.mtt.translate(self.env, &context.buffer, offset as u64)?;
        let slots = cache.fetch(self.env, &context.buffer, index, source, wanted as usize)?;
        if is_new {
            context.sq.prefetched = index.wrapping_add(slots.len() as u32);
        }
        Ok(slots.start)
    }

    /// Retires up to `most` of the oldest WQEs at once, and returns how many.
    ///
    /// This fast path takes only WQEs that need no CQE: cached, unsignalled SENDs and WRITEs of one
    /// line and at most `longest` bytes.
    #[inline]
    pub(crate) fn retire_unsignalled(&mut self, most: u32, longest: u32) -> u32 {
        let needs_no_cqe = |line: &Line| {
            let SendHeader { opcode, flags, lines, length, .. } = prefix(line);
            (SendOpcode::SEND.0..=SendOpcode::WRITE_IMMEDIATE.0).contains(&opcode.0)
                && !flags.contains(SendFlags::SIGNALLED)
                && lines == 1
                && length <= longest
        };
        let WqContext { buffer, sq, .. } = self.context;
        let count = self.shared.wqe_cache.release_while(buffer, sq.head, most, needs_no_cqe);
        self.env.emit(Event::CacheHits(Cache::Wqe, count as usize));
        sq.head = sq.head.wrapping_add(count);
        sq.completed = sq.completed.wrapping_add(count);
        count
    }

    /// Retires the oldest WQE, whose header this is. Returns its completion if it needs a CQE,
    /// which it does if it is signalled or has failed (IBTA 10.7.3.1).
    #[inline(always)]
    pub(crate) fn retire_send(
        &mut self,
        header: &SendHeader,
        status: CqeStatus,
    ) -> Option<SendCompletion> {
        let SqIndices { head, completed: wqe_index, .. } = self.context.sq;
        let lines = lines_of(header, self.context.lines_from(head));
        for ahead in 0..lines {
            self.shared.wqe_cache.release(&self.context.buffer, head.wrapping_add(ahead));
        }
        self.context.sq.head = head.wrapping_add(lines);
        self.context.sq.completed = wqe_index.wrapping_add(1);
        let SendHeader { opcode, flags, length, .. } = *header;
        (status != CqeStatus::SUCCESS || flags.contains(SendFlags::SIGNALLED))
            .then_some(SendCompletion { opcode, status, length, wqe_index })
    }

    /// Sets the flag that lets software post sends to an iWARP QP.
    pub(crate) fn set_connected_flag(&mut self) -> Result<(), Fatal> {
        let offset = self.context.shape.connected_flag_offset();
        let flag = self.mtt.address(self.env, &self.context.buffer, offset)?;
        self.env.publish(Purpose::Record, flag, 1u64.as_bytes())
    }

    /// Writes the CQE of a retired send WQE.
    #[inline]
    pub(crate) fn write_send_cqe(&mut self, done: SendCompletion) -> Result<(), QpError> {
        let SendCompletion { opcode, status, length, wqe_index } = done;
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
        let tag = self.context.send_cookie;
        let cqe = Cqe { tag, wqe_index, length, opcode, status, ..Cqe::default() };
        self.write_cqe(self.context.send_cq, cqe)
    }
}
