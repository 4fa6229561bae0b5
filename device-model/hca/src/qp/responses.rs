//! The responder's answers, in PSN order: READ and atomic responses, then one ACK or NAK.

use vhca_abi::{
    cqe::CqeStatus, event::EventKind, ids::Psn, limits::MAX_READS, memory::Access, qp::Transport,
    wqe::Sge,
};
use vhca_wire::{Aeth, Bth, Headers, Nak, Operation, Position, RnrTimer, Service, Syndrome};

use super::{
    Qp,
    context::{Fetch, Flag, Owed},
    failure::Stop,
};
use crate::{Burst, fault::Fault, keys::Ranges, memory::Refusal, paging::Side, scheduler::Turn};

const FETCHES: u32 = MAX_READS as u32;

impl<'m> Qp<'_, 'm> {
    /// Notes an acknowledgement. It replaces an earlier one, which it also covers.
    #[inline]
    pub(super) fn owe(&mut self, owed: Owed) {
        self.context.responder.owed = owed;
        self.request_turn(Turn::Acknowledge);
    }

    /// Queues the response to the READ or atomic at the expected PSN.
    #[inline]
    pub(super) fn accept_fetch(&mut self, fetch: Fetch) {
        let responder = &mut self.context.responder;
        let slot = responder.fetches_taken % FETCHES;
        responder.fetches[slot as usize] = Fetch { first_psn: responder.expected_psn, ..fetch };
        responder.unanswered |= 1 << slot;
        responder.fetches_taken = responder.fetches_taken.wrapping_add(1);
        responder.expected_psn = responder.expected_psn.plus(fetch.packets);
        responder.msn = responder.msn.wrapping_add(1);
        // The response acknowledges all that came before it.
        responder.owed = Owed::NOTHING;
        self.request_turn(Turn::Prompt);
    }

    /// Answers a duplicate request, without executing it.
    #[cold]
    pub(super) fn answer_again(&mut self, headers: &Headers) {
        let responder = &mut self.context.responder;
        let is_atomic = match headers.operation {
            Operation::ReadRequest(_) | Operation::Flush(..) | Operation::AtomicWrite(_) => false,
            Operation::Atomic(_) => true,
            _ if responder.owed == Owed::NOTHING => return self.owe(Owed::ACK),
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
                return self.request_turn(Turn::Prompt);
            }
        }
    }

    /// Sends what is owed. If the QP has requests of its own, it leaves them half of the turn.
    #[inline]
    pub(super) fn send_responses(&mut self, burst: &mut Burst<'m>) -> Result<(), Stop> {
        if self.context.responder.unanswered == 0 && self.context.responder.owed == Owed::NOTHING {
            return Ok(());
        }
        if self.context.responder.stalled != 0 {
            self.context.responder.stall();
        }
        let shares = self.has_request();
        let may_go_on =
            |burst: &Burst<'_>| if shares { burst.is_half_empty() } else { burst.has_room() };
        while self.context.responder.unanswered != 0 && may_go_on(burst) {
            let responder = &self.context.responder;
            let oldest_slot = responder.fetches_taken % FETCHES;
            let skipped = responder.unanswered.rotate_right(oldest_slot).trailing_zeros();
            let index = responder.fetches_taken.wrapping_sub(FETCHES - skipped);
            let fetch = &responder.fetches[(index % FETCHES) as usize];
            if fetch.next == fetch.start
                || !self.send_middle_of_response(index, burst, may_go_on)?
            {
                self.send_response(index, burst)?;
            }
        }
        if burst.has_room() { self.send_acknowledgement(burst) } else { Ok(()) }
    }

    /// Sends packets between the first and the last of a READ's response, which are alike. Returns
    /// whether it has sent any. It leaves a packet whose memory is refused to [`Qp::send_response`].
    #[inline(never)]
    fn send_middle_of_response(
        &mut self,
        index: u32,
        burst: &mut Burst<'m>,
        may_go_on: impl Fn(&Burst<'_>) -> bool,
    ) -> Result<bool, Fault> {
        let (slot, mtu) = ((index % FETCHES) as usize, self.context.mtu());
        let fetch = self.context.responder.fetches[slot];
        let source =
            [Sge { address: fetch.address_or_result, length: fetch.length, key: fetch.key }];
        let ranges = Ranges { pd: fetch.pd, ..self.ranges(&source, Access::REMOTE_READ) };
        let middle = Operation::ReadResponse(Position { first: false, last: false });
        let (template, mut next) = (self.response(fetch.first_psn, middle), fetch.next);
        while next < mtu.packets(fetch.length) - 1 && may_go_on(burst) {
            let part = (next * mtu.bytes(), mtu.bytes());
            let attached = match self.units.memory.gather(self.bus, ranges, part, burst) {
                Ok(attached) => attached,
                Err(Refusal::Fault(fault)) => return Err(fault),
                Err(_) => break,
            };
            let bth = Bth { psn: fetch.first_psn.plus(next), ..template.bth };
            burst.push_attached(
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
    fn send_response(&mut self, index: u32, burst: &mut Burst<'m>) -> Result<(), Stop> {
        let slot = index % FETCHES;
        let fetch = self.context.responder.fetches[slot as usize];
        let psn = fetch.first_psn.plus(fetch.next);
        let last = fetch.next.saturating_add(1) >= fetch.packets;
        if fetch.is_atomic != 0 {
            burst.push(self.response(psn, Operation::AtomicAcknowledge(fetch.address_or_result)));
        } else {
            let source =
                [Sge { address: fetch.address_or_result, length: fetch.length, key: fetch.key }];
            let (ranges, part) = (
                Ranges { pd: fetch.pd, ..self.ranges(&source, Access::REMOTE_READ) },
                self.context.mtu().slice(fetch.length, fetch.next),
            );
            let attached = match self.units.memory.gather(self.bus, ranges, part, burst) {
                Ok(attached) => attached,
                Err(Refusal::Absent) => return self.delay_response(index, psn, burst),
                Err(refusal) => {
                    refusal.status()?;
                    self.explain_lost_key(&fetch);
                    return self.refuse_response(index, psn, burst);
                }
            };
            let position = Position { first: fetch.next == fetch.start, last };
            burst.push_attached(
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
    fn delay_response(&mut self, index: u32, psn: Psn, burst: &mut Burst<'m>) -> Result<(), Stop> {
        if let Err(cause) = self.await_page(Side::Responses, psn) {
            self.note_cause(cause);
            return self.refuse_response(index, psn, burst);
        }
        self.context.responder.stall();
        let fetch = &self.context.responder.fetches[(index % FETCHES) as usize];
        if fetch.next == fetch.start {
            let timer = RnrTimer(self.context.attributes.rnr_timer);
            self.send_syndrome(psn, Syndrome::ReceiverNotReady(timer), burst);
        }
        Ok(())
    }

    /// Ends the response to a READ whose key no longer allows it.
    #[cold]
    fn refuse_response(&mut self, index: u32, psn: Psn, burst: &mut Burst<'m>) -> Result<(), Stop> {
        self.send_syndrome(psn, Syndrome::Nak(Nak::RemoteAccessError), burst);
        let responder = &mut self.context.responder;
        responder.unanswered &= !(1 << (index % FETCHES));
        // A repeat may be a late copy of a READ that has completed, whose key software was free to
        // take away. Only the requester knows: it fails on the NAK if it is still waiting.
        let is_repeat = (1..=FETCHES).contains(&responder.fetches_answered.wrapping_sub(index));
        if is_repeat { Ok(()) } else { Err(Stop::Event(EventKind::QP_ACCESS_ERROR)) }
    }

    /// Sends the ACK or NAK that is owed, unless responses must go before it.
    #[inline]
    pub(super) fn send_acknowledgement(&mut self, burst: &mut Burst<'m>) -> Result<(), Stop> {
        let responder = &mut self.context.responder;
        if responder.unanswered | responder.stalled != 0 {
            return Ok(());
        }
        // A gap can close before its NAK has left. If the packet that showed it is still missing, an
        // ACK would leave the requester to wait for its timeout.
        if self.context.flags.replace(Flag::Overtaken, false)
            && responder.owed == Owed::ACK
            && !responder.overtaker.is_before(responder.expected_psn)
        {
            responder.owed = Owed::SEQUENCE_NAK;
            self.context.flags.replace(Flag::InGap, true);
        }
        let (expected, recv_failure) = (responder.expected_psn, responder.recv_failure);
        let (syndrome, event) = match std::mem::replace(&mut responder.owed, Owed::NOTHING) {
            Owed::NOTHING => return Ok(()),
            Owed::ACK => (Syndrome::Ack, None),
            Owed::SEQUENCE_NAK => (Syndrome::Nak(Nak::SequenceError), None),
            Owed::RNR_NAK => {
                (Syndrome::ReceiverNotReady(RnrTimer(self.context.attributes.rnr_timer)), None)
            }
            Owed::INVALID_REQUEST => {
                (Syndrome::Nak(Nak::InvalidRequest), Some(EventKind::QP_INVALID_REQUEST))
            }
            Owed::ACCESS_ERROR => {
                (Syndrome::Nak(Nak::RemoteAccessError), Some(EventKind::QP_ACCESS_ERROR))
            }
            _ => (Syndrome::Nak(Nak::RemoteOperationalError), Some(EventKind::QP_FATAL)),
        };
        self.send_syndrome(
            if syndrome == Syndrome::Ack { expected.previous() } else { expected },
            syndrome,
            burst,
        );
        match event {
            None => Ok(()),
            Some(kind) if recv_failure == CqeStatus::SUCCESS => Err(Stop::Event(kind)),
            Some(_) => Err(Stop::Recv(recv_failure)),
        }
    }

    #[inline]
    fn send_syndrome(&mut self, psn: Psn, syndrome: Syndrome, burst: &mut Burst<'m>) {
        let counters = &self.bus.counters.transport;
        match syndrome {
            Syndrome::Ack => counters.acks_sent.count(),
            Syndrome::ReceiverNotReady(_) => counters.rnr_naks_sent.count(),
            Syndrome::Nak(_) => counters.naks_sent.count(),
        }
        let aeth = Aeth { syndrome, msn: self.context.responder.msn & Psn::MAX };
        burst.push(self.response(psn, Operation::Acknowledge(aeth)));
    }

    #[inline(always)]
    fn response(&self, psn: Psn, operation: Operation) -> Headers {
        let is_xrc = self.context.transport == Transport::XRC_TARGET;
        self.headers(if is_xrc { Service::XrcResponse } else { Service::Rc }, psn, operation)
    }
}
