//! The completer: takes responses, completes send WQEs, and decides on retries.

use std::time::Duration;

use vhca_abi::{
    cqe::CqeStatus,
    event::EventKind,
    ids::Psn,
    qp::{Migration, RNR_RETRY_FOREVER, Transport},
    wqe::{SendHeader, Sge},
};
use vhca_wire::{Headers, Nak, Operation, RnrTimer, Span, Syndrome};
use zerocopy::IntoBytes;

use super::{
    context::{Cursor, Flag, QpContext},
    qp::{PSN_WINDOW, Qp},
};
use crate::{
    bus::Payload,
    fatal::Fatal,
    link::TxClass,
    memory::Stage,
    observe::{DropCause, Event},
    wq::{QpError, SendCompletion, SendWqe, SimpleWqe},
};

/// An RNR timer is only a minimum. Endless RNR retries double their wait from the shortest timer up
/// to this many times, to about 5 ms, so that a long wait does not keep a host core busy.
const RNR_DOUBLINGS: u16 = 9;

/// The kind of a response that carries data.
#[derive(Clone, Copy)]
pub(super) struct Response {
    pub(super) is_atomic: bool,
    pub(super) is_last: bool,
}

impl Qp<'_, '_> {
    #[inline(never)]
    pub(super) fn take_response(
        &mut self,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        let psn = headers.bth.psn;
        let requester = &self.context.requester;
        if psn.since(requester.unacked_psn) >= requester.in_flight() {
            self.drop_packets(DropCause::UnexpectedResponse, 1);
            return Ok(());
        }
        // Every response acknowledges all PSNs before its own. An ACK acknowledges its own too.
        let is_ack = matches!(headers.operation, Operation::Acknowledge(aeth) if aeth.syndrome == Syndrome::Ack);
        let end = psn.plus(is_ack.into());
        if end != requester.unacked_psn && !self.acknowledge(end)? {
            return self.drop_past_gap(headers.operation);
        }
        match headers.operation {
            Operation::Acknowledge(aeth) => self.take_syndrome(aeth.syndrome),
            Operation::ReadResponse(position, _) => {
                self.take_data(Response { is_atomic: false, is_last: position.last }, payload)
            }
            Operation::AtomicAcknowledge(original, _) => {
                let kind = Response { is_atomic: true, is_last: true };
                self.take_data(kind, original.as_bytes().into())
            }
            _ => Ok(()),
        }
    }

    /// Drops a response that shows an earlier one to be lost. The first such response is an implied
    /// NAK, and starts a retry.
    #[cold]
    fn drop_past_gap(&mut self, operation: Operation) -> Result<(), QpError> {
        self.drop_packets(DropCause::UnexpectedResponse, 1);
        if !self.context.flags.has(Flag::Resending) {
            self.env.emit(Event::ImpliedNak);
            return self.retry();
        }
        // Soft-RoCE ends a READ's response before it takes up the retry. It would answer each
        // further retry in full too, until later requests ran out of retries behind that backlog.
        let has_resent = self.context.requester.next.psn != self.context.requester.unacked_psn;
        if has_resent && matches!(operation, Operation::ReadResponse(..)) {
            self.restart_ack_timer();
        }
        Ok(())
    }

    /// Completes the SENDs and WRITEs before the PSN `end`. Returns false if a READ or an atomic is
    /// in the way: only its own response completes such a WQE, so that response has been lost.
    #[inline]
    pub(super) fn acknowledge(&mut self, end: Psn) -> Result<bool, QpError> {
        let before = self.context.requester.unacked_psn;
        for _ in 0..PSN_WINDOW {
            self.complete_unsignalled(end);
            if self.context.requester.unacked_psn == end || !self.context.has_begun_oldest() {
                break;
            }
            let header = self.queues().oldest_header()?;
            if header.opcode.is_rd_atomic() {
                break;
            }
            if end.since(self.context.requester.head_psn)
                < self.context.mtu().packets(header.length)
            {
                self.advance_within_wqe(end);
            } else {
                self.complete_send(&header, CqeStatus::SUCCESS)?;
            }
        }
        let reached = self.context.requester.unacked_psn;
        if reached != before {
            self.note_progress();
        }
        Ok(reached == end)
    }

    /// The fast path retires a run of unsignalled WQEs of one packet each, before the PSN `end`.
    #[inline]
    fn complete_unsignalled(&mut self, end: Psn) {
        let oldest = self.context.oldest();
        let sent_lines = self.context.requester.next.line.wrapping_sub(oldest.line);
        let most = end.since(oldest.psn).min(sent_lines);
        if most >= 2 && oldest.packet() == 0 {
            let mtu = self.context.mtu().bytes();
            let psn = oldest.psn.plus(self.queues().retire_unsignalled(most, mtu));
            self.context.requester.head_psn = psn;
            self.context.requester.unacked_psn = psn;
        }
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
        let oldest = self.context.oldest();
        let completion = self.queues().retire_send(header, status);
        let after = Cursor::at(self.context.wq.sq.head, oldest.first_psn.plus(packets));
        let lines = after.line.wrapping_sub(oldest.line);
        let requester = &mut self.context.requester;
        requester.head_psn = after.psn;
        requester.unacked_psn = after.psn;
        if requester.next.line.wrapping_sub(oldest.line) < lines {
            requester.next = after;
        } else if header.opcode.is_rd_atomic() {
            requester.rd_atomic = requester.rd_atomic.saturating_sub(1);
        }
        if requester.frontier_line.wrapping_sub(oldest.line) < lines {
            requester.frontier_line = after.line;
        }
        completion.map_or(Ok(()), |completion| self.report_send(completion))
    }

    #[inline(never)]
    fn report_send(&mut self, completion: SendCompletion) -> Result<(), QpError> {
        let peer = self.context.attributes.remote_qp;
        if self.context.wq.matches_tags() {
            self.queues().complete_rendezvous(completion, peer)
        } else {
            self.queues().write_send_cqe(completion)
        }
    }

    /// Takes the next packet of the response to the oldest WQE.
    #[inline]
    fn take_data(&mut self, kind: Response, payload: Payload<'_>) -> Result<(), QpError> {
        if !self.context.has_begun_oldest() {
            return Err(QpError::Async(EventKind::QP_FATAL));
        }
        let head = self.context.wq.sq.head;
        let line = *self.queues().send_line(head)?;
        if self.transport() == Transport::RC
            && let Some(wqe) = SimpleWqe::parse(&line, u32::MAX)
        {
            return self.place_data(&wqe.header, &wqe.sges, kind, payload);
        }
        let mut wqe = SendWqe::starting_with(&line);
        self.queues().finish_reading(head, &mut wqe)?;
        self.place_data(&wqe.header, wqe.sges(), kind, payload)
    }

    /// Checks that a response of `bytes` is the packet `index` of the answer to a WQE. Returns the
    /// part of the message that is due in that packet, whether the response fits or not.
    #[inline(always)]
    pub(super) fn check_response(
        &self,
        header: &SendHeader,
        index: u32,
        kind: Response,
        bytes: u32,
    ) -> Result<Span, Span> {
        let due = self.context.mtu().span(header.length, index);
        let fits = header.opcode.is_rd_atomic()
            && kind.is_atomic == header.opcode.is_atomic()
            && kind.is_last == (due.end() == header.length)
            && bytes == due.length;
        if fits { Ok(due) } else { Err(due) }
    }

    #[inline(always)]
    fn place_data(
        &mut self,
        header: &SendHeader,
        sges: &[Sge],
        kind: Response,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        let oldest = self.context.oldest();
        let bytes = payload.len() as u32;
        let span = self
            .check_response(header, oldest.packet(), kind, bytes)
            .map_err(|due| self.bad_response(kind, bytes, due.length))?;
        if let Err(error) =
            self.placement().place_response(sges, span.offset, payload, kind.is_last)
        {
            return self.drop_data(error);
        }
        if kind.is_last {
            self.complete_send(header, CqeStatus::SUCCESS)?;
        } else {
            self.advance_within_wqe(oldest.psn.plus(1));
        }
        self.note_progress();
        Ok(())
    }

    #[cold]
    fn bad_response(&mut self, kind: Response, bytes: u32, due: u32) -> QpError {
        let response = match kind {
            Response { is_atomic: true, .. } => "an atomic's response",
            Response { is_last: true, .. } => "a READ's last response",
            _ => "a READ's response",
        };
        let cause =
            format!("{response} of {bytes} bytes does not fit the WQE, with {due} bytes due");
        self.queues().send_error(CqeStatus::BAD_RESPONSE, &cause)
    }

    /// A response that meets a page fault is dropped, and asked for again once the page is mapped.
    #[cold]
    fn drop_data(&mut self, error: QpError) -> Result<(), QpError> {
        let QpError::PageFault = error else { return Err(error) };
        self.requester_page_fault(Stage::Completer, self.context.requester.unacked_psn)?;
        self.go_back();
        Ok(())
    }

    #[inline]
    fn take_syndrome(&mut self, syndrome: Syndrome) -> Result<(), QpError> {
        if syndrome != Syndrome::Ack {
            self.env.emit(Event::NakReceived(syndrome));
        }
        Err(QpError::Send(match syndrome {
            Syndrome::Ack => return Ok(()),
            Syndrome::ReceiverNotReady(timer) => return self.take_rnr_nak(timer),
            Syndrome::Nak(Nak::SequenceError) if self.context.flags.has(Flag::RnrWait) => {
                return Ok(());
            }
            Syndrome::Nak(Nak::SequenceError) => return self.retry(),
            Syndrome::Nak(Nak::InvalidRequest) => CqeStatus::REMOTE_INVALID_REQUEST,
            Syndrome::Nak(Nak::RemoteAccessError) => CqeStatus::REMOTE_ACCESS,
            Syndrome::Nak(Nak::RemoteOperationalError) => CqeStatus::REMOTE_OPERATION,
        }))
    }

    fn take_rnr_nak(&mut self, timer: RnrTimer) -> Result<(), QpError> {
        if self.context.flags.replace(Flag::RnrWait, true) {
            return Ok(());
        }
        let limit = self.context.attributes.rnr_retry;
        let requester = &mut self.context.requester;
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
        self.set_timer(Some(self.now + wait));
        Ok(())
    }

    /// Acts on the QP's timer, which is either an RNR wait or the ACK timeout.
    pub(crate) fn expire(&mut self) -> Result<(), Fatal> {
        if self.context.flags.replace(Flag::RnrWait, false) {
            self.schedule(TxClass::Latency);
        } else if self.context.flags.has(Flag::PageWait) {
            // Our own page fault may be why nothing has come, so this costs no retry.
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
        // The timer starts again when the packets have been sent.
        self.set_timer(None);
        self.schedule(TxClass::Latency);
        Ok(())
    }

    /// Makes the requester send again from the oldest PSN with no response (go-back-N).
    fn go_back(&mut self) {
        self.context.requester.next = self.context.oldest();
        self.context.requester.rd_atomic = 0;
        self.context.flags.replace(Flag::Resending, true);
    }

    /// Marks the oldest WQE as answered up to `psn`. A retry need not send that part again.
    #[inline]
    pub(super) fn advance_within_wqe(&mut self, psn: Psn) {
        self.context.requester.unacked_psn = psn;
        let oldest = self.context.oldest();
        let next = &mut self.context.requester.next;
        if next.line == oldest.line && next.packet() < oldest.packet() {
            *next = oldest;
        }
    }

    /// Restores the retry counts and wakes the requester, after a response has made progress.
    #[inline]
    pub(super) fn note_progress(&mut self) {
        let QpContext { requester, flags, .. } = self.context;
        (requester.retries, requester.rnr_retries) = (0, 0);
        flags.replace(Flag::Resending, false);
        if flags.replace(Flag::Blocked, false) | flags.replace(Flag::RnrWait, false) {
            self.schedule(TxClass::Latency);
        }
        self.restart_ack_timer();
        self.check_drained();
    }

    /// Runs the ACK timeout from now if anything is in flight, and otherwise stops it.
    #[inline]
    pub(super) fn restart_ack_timer(&mut self) {
        let exponent = self.context.attributes.timeout;
        let is_waiting = exponent != 0 && self.context.requester.in_flight() > 0;
        self.set_timer(is_waiting.then(|| self.now + self.ack_timeout()));
    }

    /// The ACK timeout, which the QP's `timeout` attribute gives as 4.096 µs times a power of two.
    #[inline]
    pub(super) fn ack_timeout(&self) -> Duration {
        Duration::from_nanos(
            self.unit().ack_timeouts[usize::from(self.context.attributes.timeout % 32)],
        )
    }

    /// Ends the drain of a QP in SQD, once no message is in progress.
    #[inline]
    pub(super) fn check_drained(&mut self) {
        if !self.context.has_begun_oldest()
            && self.context.flags.replace(Flag::Draining, false)
            && self.context.flags.has(Flag::DrainEvent)
        {
            self.raise(EventKind::SQ_DRAINED);
        }
    }
}
