//! The completer: takes responses, completes send WQEs, and decides on retries.

use std::time::Duration;

use vhca_abi::{
    cqe::CqeStatus,
    event::EventKind,
    ids::Psn,
    limits::MAX_MESSAGE_BYTES,
    memory::Access,
    qp::{Migration, RNR_RETRY_FOREVER, Transport},
    wqe::{SendHeader, Sge},
};
use vhca_wire::{Headers, Nak, Operation, RnrTimer, Syndrome};
use zerocopy::IntoBytes;

use super::{
    Qp,
    context::Flag,
    failure::QpError,
    requester::WINDOW,
    send_wqe::{SendWqe, ShortWqe},
};
use crate::{
    fatal::Fatal,
    link::{payload::Payload, scheduler::TxClass},
    memory::{AccessError, odp::Side},
    observe::{counters::DropCause, event::Event},
};

/// The unit of the ACK timeout, in nanoseconds.
pub(super) const TIMEOUT_UNIT: u64 = 4096;
/// An RNR timer is only a least time. Endless retries double their wait from the shortest timer
/// up to this many times, to about 5 ms, so that a long wait does not keep a host core busy.
const RNR_DOUBLINGS: u16 = 9;

impl Qp<'_, '_> {
    #[inline(never)]
    pub(super) fn take_response(
        &mut self,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        let psn = headers.bth.psn;
        let requester = &self.context.requester;
        if psn.since(requester.unacknowledged.psn) >= requester.in_flight() {
            self.env.emit(Event::Dropped(DropCause::UnexpectedResponse, 1));
            return Ok(());
        }
        // Every response says that all before it is done. An ACK says so of its own PSN too.
        let is_ack = matches!(headers.operation, Operation::Acknowledge(aeth) if aeth.syndrome == Syndrome::Ack);
        let end = psn.plus(is_ack.into());
        if end != requester.unacknowledged.psn && !self.acknowledge(end)? {
            return self.drop_past_gap(headers.operation);
        }
        match headers.operation {
            Operation::Acknowledge(aeth) => self.take_syndrome(aeth.syndrome),
            Operation::ReadResponse(position) => self.take_data(false, position.last, payload),
            Operation::AtomicAcknowledge(original) => {
                self.take_data(true, true, original.as_bytes().into())
            }
            _ => Ok(()),
        }
    }

    /// The first response past a gap brings a retry.
    #[cold]
    fn drop_past_gap(&mut self, operation: Operation) -> Result<(), QpError> {
        self.env.emit(Event::Dropped(DropCause::UnexpectedResponse, 1));
        if !self.context.flags.has(Flag::Resending) {
            return self.retry();
        }
        // Soft-RoCE ends a READ's response before it takes up the retry. It would answer each
        // further retry in full too, until later requests ran out of theirs behind that backlog.
        let requester = &self.context.requester;
        let has_resent = requester.next.psn != requester.unacknowledged.psn;
        if has_resent && matches!(operation, Operation::ReadResponse(_)) {
            self.restart_ack_timer();
        }
        Ok(())
    }

    /// Completes the SENDs and WRITEs before `end`. Returns false if a READ or an atomic is in the
    /// way: only its own response completes that, so the response has been lost.
    #[inline]
    pub(super) fn acknowledge(&mut self, end: Psn) -> Result<bool, QpError> {
        let before = self.context.requester.unacknowledged.psn;
        for _ in 0..WINDOW {
            self.complete_silent_sends(end);
            let oldest = self.context.requester.unacknowledged;
            if oldest.psn == end || oldest.line == self.context.requester.frontier_line {
                break;
            }
            let header = self.send_header(oldest.line)?;
            if header.opcode.is_rd_atomic() {
                break;
            }
            if end.since(oldest.first_psn) < self.context.mtu().packets(header.length) {
                self.advance_within_wqe(end);
            } else {
                self.complete_send(&header, CqeStatus::SUCCESS)?;
            }
        }
        let reached = self.context.requester.unacknowledged.psn;
        if reached != before {
            self.note_progress();
        }
        Ok(reached == end)
    }

    /// Takes the next part of the answer to the oldest WQE.
    #[inline]
    fn take_data(
        &mut self,
        is_atomic: bool,
        last: bool,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        let oldest = self.context.requester.unacknowledged;
        if oldest.line == self.context.requester.frontier_line {
            return Err(QpError::Event(EventKind::QP_FATAL));
        }
        let line = *self.send_line(oldest.line)?;
        if self.context.transport == Transport::RC
            && let Some(wqe) = ShortWqe::parse(&line, MAX_MESSAGE_BYTES)
        {
            return self.place_data(&wqe.header, &wqe.list, (is_atomic, last), payload);
        }
        let mut wqe = SendWqe::empty();
        wqe.set_line(0, &line);
        self.read_rest(oldest.line, &mut wqe)?;
        self.place_data(&wqe.header, wqe.list(), (is_atomic, last), payload)
    }

    #[inline(always)]
    fn place_data(
        &mut self,
        header: &SendHeader,
        list: &[Sge],
        (is_atomic, last): (bool, bool),
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        let (oldest, mtu) = (self.context.requester.unacknowledged, self.context.mtu());
        let (offset, length) = mtu.slice(header.length, oldest.packet());
        let fits = header.opcode.is_rd_atomic() && is_atomic == header.opcode.is_atomic();
        if !fits || payload.len() != length as usize || last != (offset + length == header.length) {
            return Err(self.refuse_data((is_atomic, last), payload.len(), length));
        }
        let ranges = self.ranges(list, Access::LOCAL_WRITE);
        if let Err(refusal) = self.units.memory.scatter(self.env, ranges, offset, payload, last) {
            return self.drop_data(refusal);
        }
        if last {
            self.complete_send(header, CqeStatus::SUCCESS)?;
        } else {
            self.advance_within_wqe(oldest.psn.plus(1));
        }
        self.note_progress();
        Ok(())
    }

    /// A response whose page is absent is asked for again, once the page has come.
    #[cold]
    fn drop_data(&mut self, refusal: AccessError) -> Result<(), QpError> {
        let AccessError::Absent = refusal else { return Err(refusal.fail_send()) };
        self.await_requester_page(Side::Completer, self.context.requester.unacknowledged.psn)?;
        self.go_back();
        Ok(())
    }

    #[inline]
    fn take_syndrome(&mut self, syndrome: Syndrome) -> Result<(), QpError> {
        let nak = match syndrome {
            Syndrome::Ack => return Ok(()),
            Syndrome::ReceiverNotReady(timer) => return self.wait_for_receiver(timer),
            Syndrome::Nak(nak) => nak,
        };
        self.env.emit(Event::NakReceived(syndrome));
        Err(QpError::Send(match nak {
            Nak::SequenceError if self.context.flags.has(Flag::RnrWait) => return Ok(()),
            Nak::SequenceError => return self.retry(),
            Nak::InvalidRequest => CqeStatus::REMOTE_INVALID_REQUEST,
            Nak::RemoteAccessError => CqeStatus::REMOTE_ACCESS,
            Nak::RemoteOperationalError => CqeStatus::REMOTE_OPERATION,
        }))
    }

    fn wait_for_receiver(&mut self, timer: RnrTimer) -> Result<(), QpError> {
        self.env.emit(Event::NakReceived(Syndrome::ReceiverNotReady(timer)));
        if self.context.flags.replace(Flag::RnrWait, true) {
            return Ok(());
        }
        let (limit, requester) = (self.context.attributes.rnr_retry, &mut self.context.requester);
        let mut wait = timer.duration();
        if limit == RNR_RETRY_FOREVER {
            wait =
                wait.max(RnrTimer(1).duration() * (1 << requester.rnr_retries.min(RNR_DOUBLINGS)));
        } else if requester.rnr_retries >= limit.into() {
            return Err(QpError::Send(CqeStatus::RNR_RETRY_EXCEEDED));
        }
        requester.rnr_retries = requester.rnr_retries.saturating_add(1);
        // The peer has answered, so the path works.
        requester.retries = 0;
        self.go_back();
        self.units.timers.set(self.number.0, Some(self.now + wait));
        Ok(())
    }

    /// Acts on the QP's timer, which is either an RNR wait or the ACK timeout.
    pub(crate) fn expire(&mut self) -> Result<(), Fatal> {
        if self.context.flags.replace(Flag::RnrWait, false) {
            self.schedule(TxClass::Latency);
        } else if self.context.flags.has(Flag::PageWait) {
            // The silence may be our own, so it costs no retry.
            self.go_back();
        } else if self.context.requester.in_flight() > 0 {
            self.env.emit(Event::AckTimeout);
            let outcome = self.retry();
            self.settle(outcome)?;
        }
        Ok(())
    }

    fn retry(&mut self) -> Result<(), QpError> {
        if self.context.requester.retries < self.context.attributes.retry.into() {
            self.context.requester.retries += 1;
        } else if self.context.attributes.migration == Migration::ARMED {
            self.migrate();
        } else {
            return Err(QpError::Send(CqeStatus::RETRY_EXCEEDED));
        }
        self.go_back();
        // The timer starts again when the packets have had their turn.
        self.units.timers.set(self.number.0, None);
        self.schedule(TxClass::Latency);
        Ok(())
    }

    fn go_back(&mut self) {
        let requester = &mut self.context.requester;
        (requester.next, requester.fetches) = (requester.unacknowledged, 0);
        self.context.flags.replace(Flag::Resending, true);
    }

    /// Marks the oldest WQE as answered up to `psn`. A retry need not send that part again.
    #[inline]
    pub(super) fn advance_within_wqe(&mut self, psn: Psn) {
        let requester = &mut self.context.requester;
        requester.unacknowledged.psn = psn;
        if requester.next.line == requester.unacknowledged.line
            && requester.next.packet() < requester.unacknowledged.packet()
        {
            requester.next = requester.unacknowledged;
        }
    }

    #[inline]
    pub(super) fn note_progress(&mut self) {
        let context = &mut *self.context;
        (context.requester.retries, context.requester.rnr_retries) = (0, 0);
        context.flags.replace(Flag::Resending, false);
        if context.flags.replace(Flag::Blocked, false) | context.flags.replace(Flag::RnrWait, false)
        {
            self.schedule(TxClass::Latency);
        }
        self.restart_ack_timer();
        self.check_drained();
    }

    /// Runs the ACK timeout from now if anything is in flight, and otherwise stops it.
    #[inline]
    pub(super) fn restart_ack_timer(&mut self) {
        let exponent = self.context.attributes.timeout % 32;
        let waiting = exponent != 0 && self.context.requester.in_flight() > 0;
        let deadline = waiting.then(|| self.now + Duration::from_nanos(TIMEOUT_UNIT << exponent));
        self.units.timers.set(self.number.0, deadline);
    }

    #[inline]
    pub(super) fn check_drained(&mut self) {
        let context = &mut *self.context;
        if context.requester.unacknowledged.line == context.requester.frontier_line
            && context.flags.replace(Flag::Draining, false)
            && context.flags.has(Flag::DrainEvent)
        {
            self.raise(EventKind::SQ_DRAINED);
        }
    }
}
