//! The responder's answers, in PSN order: READ and atomic responses, then one ACK or NAK.

use vhca_abi::{
    cqe::CqeStatus, event::EventKind, ids::Psn, limits::MAX_READS, memory::Access, qp::Transport,
    wqe::Sge,
};
use vhca_wire::{Aeth, Bth, Headers, Nak, Operation, Position, RnrTimer, Service, Syndrome};

use super::{
    Qp,
    context::{Flag, PendingAck, ResponderResource},
    failure::QpError,
};
use crate::{
    fatal::Fatal,
    link::{quantum::Quantum, scheduler::TxClass},
    memory::{AccessError, mkey::SgList, odp::Side},
    observe::event::Event,
};

const FETCHES: u32 = MAX_READS as u32;

impl<'m> Qp<'_, 'm> {
    /// Notes an acknowledgement. It replaces an earlier one, which it also covers.
    #[inline]
    pub(super) fn owe(&mut self, owed: PendingAck) {
        self.context.responder.owed = owed;
        self.schedule(TxClass::Ack);
    }

    /// Queues the response to the READ or atomic at the expected PSN.
    #[inline]
    pub(super) fn accept_fetch(&mut self, fetch: ResponderResource) {
        let responder = &mut self.context.responder;
        let slot = responder.fetches_taken % FETCHES;
        responder.fetches[slot as usize] =
            ResponderResource { first_psn: responder.expected_psn, ..fetch };
        responder.unanswered |= 1 << slot;
        responder.fetches_taken = responder.fetches_taken.wrapping_add(1);
        responder.expected_psn = responder.expected_psn.plus(fetch.packets);
        responder.msn = responder.msn.wrapping_add(1);
        // The response acknowledges all that came before it.
        responder.owed = PendingAck::NOTHING;
        self.schedule(TxClass::Latency);
    }

    /// Answers a duplicate request, without executing it.
    #[cold]
    pub(super) fn answer_again(&mut self, headers: &Headers) {
        let responder = &mut self.context.responder;
        let is_atomic = match headers.operation {
            Operation::ReadRequest(_) | Operation::Flush(..) | Operation::AtomicWrite(_) => false,
            Operation::Atomic(_) => true,
            _ if responder.owed == PendingAck::NOTHING => return self.owe(PendingAck::ACK),
            _ => return,
        };
        // Newest first: after the PSNs have wrapped, an old entry can have the same one.
        for age in 1..=FETCHES {
            let slot = responder.fetches_taken.wrapping_sub(age) % FETCHES;
            let fetch = &mut responder.fetches[slot as usize];
            let packet = headers.bth.psn.since(fetch.first_psn);
            if packet < fetch.packets && is_atomic == (fetch.is_atomic != 0) {
                (fetch.start, fetch.next) = (packet, packet);
                responder.unanswered |= 1 << slot;
                responder.unstall();
                return self.schedule(TxClass::Latency);
            }
        }
    }

    /// Sends what is owed. If the QP has requests of its own, it leaves them half of the turn.
    #[inline]
    pub(super) fn send_responses(&mut self, quantum: &mut Quantum<'m>) -> Result<(), QpError> {
        if self.context.responder.unanswered == 0
            && self.context.responder.owed == PendingAck::NOTHING
        {
            return Ok(());
        }
        if self.context.responder.stalled != 0 {
            self.context.responder.stall();
        }
        let shares = self.has_request();
        let may_go_on = |quantum: &Quantum<'_>| {
            if shares { quantum.is_half_empty() } else { quantum.has_room() }
        };
        while self.context.responder.unanswered != 0 && may_go_on(quantum) {
            let responder = &self.context.responder;
            let oldest_slot = responder.fetches_taken % FETCHES;
            let skipped = responder.unanswered.rotate_right(oldest_slot).trailing_zeros();
            let index = responder.fetches_taken.wrapping_sub(FETCHES - skipped);
            let fetch = &responder.fetches[(index % FETCHES) as usize];
            if fetch.next == fetch.start
                || !self.send_middle_of_response(index, quantum, may_go_on)?
            {
                self.send_response(index, quantum)?;
            }
        }
        if quantum.has_room() { self.send_acknowledgement(quantum) } else { Ok(()) }
    }

    /// Sends packets between the first and the last of a READ's response, which are alike. Returns
    /// whether it has sent any. It leaves a packet whose memory is refused to [`Qp::send_response`].
    #[inline(never)]
    fn send_middle_of_response(
        &mut self,
        index: u32,
        quantum: &mut Quantum<'m>,
        may_go_on: impl Fn(&Quantum<'_>) -> bool,
    ) -> Result<bool, Fatal> {
        let (slot, mtu) = ((index % FETCHES) as usize, self.context.mtu());
        let fetch = self.context.responder.fetches[slot];
        let source =
            [Sge { address: fetch.address_or_result, length: fetch.length, key: fetch.key }];
        let ranges = SgList { pd: fetch.pd, ..self.ranges(&source, Access::REMOTE_READ) };
        let middle = Operation::ReadResponse(Position { first: false, last: false });
        let (template, mut next) = (self.response(fetch.first_psn, middle), fetch.next);
        while next < mtu.packets(fetch.length) - 1 && may_go_on(quantum) {
            let part = (next * mtu.bytes(), mtu.bytes());
            let attached = match self.units.memory.gather(self.env, ranges, part, quantum) {
                Ok(attached) => attached,
                Err(AccessError::Fatal(fatal)) => return Err(fatal),
                Err(_) => break,
            };
            let bth = Bth { psn: fetch.first_psn.plus(next), ..template.bth };
            quantum.push_attached(
                Headers { bth, operation: middle, ..template },
                attached,
                mtu.bytes(),
            );
            next += 1;
        }
        self.context.responder.fetches[slot].next = next;
        Ok(next != fetch.next)
    }

    /// Sends the next packet of the fetch with this running index.
    #[inline]
    fn send_response(&mut self, index: u32, quantum: &mut Quantum<'m>) -> Result<(), QpError> {
        let slot = index % FETCHES;
        let fetch = self.context.responder.fetches[slot as usize];
        let psn = fetch.first_psn.plus(fetch.next);
        let last = fetch.next.saturating_add(1) >= fetch.packets;
        if fetch.is_atomic != 0 {
            quantum.push(self.response(psn, Operation::AtomicAcknowledge(fetch.address_or_result)));
        } else {
            let source =
                [Sge { address: fetch.address_or_result, length: fetch.length, key: fetch.key }];
            let (ranges, part) = (
                SgList { pd: fetch.pd, ..self.ranges(&source, Access::REMOTE_READ) },
                self.context.mtu().slice(fetch.length, fetch.next),
            );
            let attached = match self.units.memory.gather(self.env, ranges, part, quantum) {
                Ok(attached) => attached,
                Err(AccessError::Absent) => return self.delay_response(index, psn, quantum),
                Err(refusal) => {
                    refusal.status()?;
                    self.explain_lost_key(&fetch);
                    return self.refuse_response(index, psn, quantum);
                }
            };
            let position = Position { first: fetch.next == fetch.start, last };
            quantum.push_attached(
                self.response(psn, Operation::ReadResponse(position)),
                attached,
                part.1,
            );
        }

        let responder = &mut self.context.responder;
        responder.fetches[slot as usize].next = fetch.next.saturating_add(1);
        if last {
            responder.unanswered &= !(1 << slot);
            if index == responder.fetches_answered {
                responder.fetches_answered = index.wrapping_add(1);
            }
        }
        Ok(())
    }

    /// Keeps a READ's response back until its page has come. Only one that has not begun may be NAKed.
    #[cold]
    fn delay_response(
        &mut self,
        index: u32,
        psn: Psn,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), QpError> {
        if let Err(cause) = self.await_page(Side::Responses, psn) {
            self.note_cause(cause);
            return self.refuse_response(index, psn, quantum);
        }
        self.context.responder.stall();
        let fetch = &self.context.responder.fetches[(index % FETCHES) as usize];
        if fetch.next == fetch.start {
            let timer = RnrTimer(self.context.attributes.rnr_timer);
            self.send_syndrome(psn, Syndrome::ReceiverNotReady(timer), quantum);
        }
        Ok(())
    }

    /// Ends the response to a READ whose key no longer allows it.
    #[cold]
    fn refuse_response(
        &mut self,
        index: u32,
        psn: Psn,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), QpError> {
        self.send_syndrome(psn, Syndrome::Nak(Nak::RemoteAccessError), quantum);
        let responder = &mut self.context.responder;
        responder.unanswered &= !(1 << (index % FETCHES));
        // A repeat may be a late copy of a READ that has completed, whose key software was free to
        // take away. Only the requester knows: it fails on the NAK if it is still waiting.
        let is_repeat = (1..=FETCHES).contains(&responder.fetches_answered.wrapping_sub(index));
        if is_repeat { Ok(()) } else { Err(QpError::Event(EventKind::QP_ACCESS_ERROR)) }
    }

    /// Sends the ACK or NAK that is owed, unless responses must go before it.
    #[inline]
    pub(super) fn send_acknowledgement(
        &mut self,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), QpError> {
        let responder = &mut self.context.responder;
        if responder.unanswered | responder.stalled != 0 {
            return Ok(());
        }
        // A gap can close before its NAK has left. If the packet that showed it is still missing, an
        // ACK would leave the requester to wait for its timeout.
        if self.context.flags.replace(Flag::Overtaken, false)
            && responder.owed == PendingAck::ACK
            && !responder.highest_early_psn.is_before(responder.expected_psn)
        {
            responder.owed = PendingAck::SEQUENCE_NAK;
            self.context.flags.replace(Flag::InGap, true);
        }
        let (expected, recv_failure) = (responder.expected_psn, responder.recv_failure);
        let (syndrome, event) = match std::mem::replace(&mut responder.owed, PendingAck::NOTHING) {
            PendingAck::NOTHING => return Ok(()),
            PendingAck::ACK => (Syndrome::Ack, None),
            PendingAck::SEQUENCE_NAK => (Syndrome::Nak(Nak::SequenceError), None),
            PendingAck::RNR_NAK => {
                (Syndrome::ReceiverNotReady(RnrTimer(self.context.attributes.rnr_timer)), None)
            }
            PendingAck::INVALID_REQUEST => {
                (Syndrome::Nak(Nak::InvalidRequest), Some(EventKind::QP_INVALID_REQUEST))
            }
            PendingAck::ACCESS_ERROR => {
                (Syndrome::Nak(Nak::RemoteAccessError), Some(EventKind::QP_ACCESS_ERROR))
            }
            _ => (Syndrome::Nak(Nak::RemoteOperationalError), Some(EventKind::QP_FATAL)),
        };
        self.send_syndrome(
            if syndrome == Syndrome::Ack { expected.previous() } else { expected },
            syndrome,
            quantum,
        );
        match event {
            None => Ok(()),
            Some(kind) if recv_failure == CqeStatus::SUCCESS => Err(QpError::Event(kind)),
            Some(_) => Err(QpError::Recv(recv_failure)),
        }
    }

    #[inline]
    fn send_syndrome(&mut self, psn: Psn, syndrome: Syndrome, quantum: &mut Quantum<'m>) {
        self.env.emit(Event::AckSent(syndrome));
        let aeth = Aeth { syndrome, msn: self.context.responder.msn & Psn::MAX };
        quantum.push(self.response(psn, Operation::Acknowledge(aeth)));
    }

    #[inline(always)]
    fn response(&self, psn: Psn, operation: Operation) -> Headers {
        let is_xrc = self.context.transport == Transport::XRC_TARGET;
        self.headers(if is_xrc { Service::XrcResponse } else { Service::Rc }, psn, operation)
    }
}
