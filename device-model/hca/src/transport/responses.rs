//! The responder's answers, in PSN order: READ and atomic responses, then one ACK, NAK or RNR NAK.

use vhca_abi::{
    cqe::CqeStatus, event::EventKind, ids::Psn, limits::MAX_READS, memory::Access, qp::Transport,
};
use vhca_wire::{Aeth, Headers, Nak, Operation, Position, RnrTimer, Service, Syndrome};

use super::{
    context::{Flag, PendingAck, QpContext, ResponderResource},
    qp::Qp,
};
use crate::{
    fatal::Fatal,
    link::{Quantum, TxClass},
    memory::Stage,
    observe::Event,
    placement::PlacementError,
    wq::QpError,
};

const RESOURCES: u32 = MAX_READS as u32;

impl<'m> Qp<'_, 'm> {
    /// Queues an ACK or a NAK. It replaces a pending one, whose PSNs it also covers.
    #[inline]
    pub(super) fn queue_ack(&mut self, ack: PendingAck) {
        self.context.responder.pending_ack = ack;
        self.schedule(TxClass::Ack);
    }

    /// Queues the response to the READ or atomic at the expected PSN.
    #[inline]
    pub(super) fn accept_rd_atomic(&mut self, resource: ResponderResource) {
        let responder = &mut self.context.responder;
        let slot = responder.resources_taken % RESOURCES;
        // A READ counts in the MSN before its response is sent (IBTA C9-148).
        responder.msn = responder.msn.wrapping_add(1);
        let [msn @ .., _] = responder.msn.to_le_bytes();
        responder.resources[slot as usize] =
            ResponderResource { first_psn: responder.expected_psn, msn, ..resource };
        responder.unanswered |= 1 << slot;
        responder.resources_taken = responder.resources_taken.wrapping_add(1);
        responder.expected_psn = responder.expected_psn.plus(resource.packets);
        // The response acknowledges all that came before it.
        responder.pending_ack = PendingAck::NONE;
        self.schedule(TxClass::Latency);
    }

    /// Answers a duplicate request without executing it. A SEND or a WRITE gets an ACK (IBTA C9-105).
    #[cold]
    pub(super) fn answer_duplicate(&mut self, headers: &Headers) {
        let responder = &mut self.context.responder;
        let is_atomic = match headers.operation {
            Operation::ReadRequest(_) | Operation::Flush(..) | Operation::AtomicWrite(_) => false,
            Operation::Atomic(_) => true,
            _ if responder.pending_ack == PendingAck::NONE => {
                return self.queue_ack(PendingAck::ACK);
            }
            _ => return,
        };
        // The newest resource comes first, since an old one can have the same PSN after a wrap.
        for age in 1..=RESOURCES {
            let slot = responder.resources_taken.wrapping_sub(age) % RESOURCES;
            let resource = &mut responder.resources[slot as usize];
            let packet = headers.bth.psn.since(resource.first_psn);
            if packet < resource.packets && is_atomic == (resource.is_atomic != 0) {
                (resource.start, resource.next) = (packet, packet);
                responder.unanswered |= 1 << slot;
                responder.unstall();
                return self.schedule(TxClass::Latency);
            }
        }
    }

    /// Sends the pending responses. If the QP has requests of its own, they get half of the quantum.
    #[inline]
    pub(super) fn send_responses(&mut self, quantum: &mut Quantum<'m>) -> Result<(), QpError> {
        let responder = &mut self.context.responder;
        if responder.unanswered == 0 && responder.pending_ack == PendingAck::NONE {
            return Ok(());
        }
        if responder.stalled != 0 {
            responder.stall();
        }
        let shares = self.has_request();
        let may_go_on = |it: &Quantum<'_>| if shares { it.is_half_empty() } else { it.has_room() };
        while self.context.responder.unanswered != 0 && may_go_on(quantum) {
            let responder = &self.context.responder;
            let oldest_slot = responder.resources_taken % RESOURCES;
            let skipped = responder.unanswered.rotate_right(oldest_slot).trailing_zeros();
            let index = responder.resources_taken.wrapping_sub(RESOURCES - skipped);
            let resource = &responder.resources[(index % RESOURCES) as usize];
            if resource.next == resource.start
                || !self.send_middle_responses(index, quantum, may_go_on)?
            {
                self.send_response(index, quantum)?;
            }
        }
        if quantum.has_room() { self.send_pending_ack(quantum) } else { Ok(()) }
    }

    /// The fast path sends the middle packets of a READ's response, and returns whether it sent any.
    /// It leaves a packet whose memory cannot be read to [`Qp::send_response`].
    #[inline(never)]
    fn send_middle_responses(
        &mut self,
        index: u32,
        quantum: &mut Quantum<'m>,
        may_go_on: impl Fn(&Quantum<'_>) -> bool,
    ) -> Result<bool, Fatal> {
        let slot = (index % RESOURCES) as usize;
        let read = self.context.responder.resources[slot];
        let mtu = self.context.mtu();
        let most = (mtu.packets(read.source.length) - 1).saturating_sub(read.next);
        if most == 0 {
            return Ok(false);
        }
        let middle = Operation::ReadResponse(Position::MIDDLE, 0);
        let headers = self.response(read.first_psn.plus(read.next), middle);
        let offset = read.next * mtu.bytes();
        let walk = self.placement().walk(&[read.source], offset, read.pd, Access::REMOTE_READ)?;
        let Some(mut walk) = walk else { return Ok(false) };
        let count = quantum.push_run(
            &headers,
            mtu.bytes(),
            most,
            #[inline(always)]
            |quantum| Ok::<_, Fatal>(may_go_on(quantum) && walk.gather(mtu.bytes(), quantum)?),
        )?;
        self.context.responder.resources[slot].next += count;
        Ok(count > 0)
    }

    /// Sends the next packet of the responder resource with this running index.
    #[inline]
    fn send_response(&mut self, index: u32, quantum: &mut Quantum<'m>) -> Result<(), QpError> {
        let slot = index % RESOURCES;
        let resource = self.context.responder.resources[slot as usize];
        let ResponderResource { source, pd, next, msn: [low, middle, high], .. } = resource;
        let msn = u32::from_le_bytes([low, middle, high, 0]);
        let psn = resource.first_psn.plus(next);
        let first = next == resource.start;
        let last = next.saturating_add(1) >= resource.packets;
        if resource.is_atomic != 0 {
            quantum.push(self.response(psn, Operation::AtomicAcknowledge(source.address, msn)));
        } else {
            let span = self.context.mtu().span(source.length, next);
            let start = quantum.begin_payload();
            if let Err(error) = self.placement().rdma_read(source, pd, span, quantum) {
                return self.interrupt_read(error, index, quantum);
            }
            let msn = if first || last { msn } else { 0 };
            let headers =
                self.response(psn, Operation::ReadResponse(Position { first, last }, msn));
            quantum.push_gathered(headers, start, span.length);
        }

        let responder = &mut self.context.responder;
        responder.resources[slot as usize].next = next.saturating_add(1);
        if last {
            responder.unanswered &= !(1 << slot);
            if index == responder.resources_answered {
                responder.resources_answered = index.wrapping_add(1);
            }
        }
        Ok(())
    }

    /// Holds a READ's response back for a page fault, or ends it if the rkey no longer allows it.
    #[cold]
    fn interrupt_read(
        &mut self,
        error: PlacementError,
        index: u32,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), QpError> {
        let slot = index % RESOURCES;
        let read = self.context.responder.resources[slot as usize];
        let psn = read.first_psn.plus(read.next);
        let cause = match error {
            PlacementError::Qp(QpError::PageFault) => {
                let Err(cause) = self.placement().raise_page_fault(Stage::Responses, psn.0) else {
                    self.context.responder.stall();
                    // Only a response that has not begun may be NAKed.
                    if read.next == read.start {
                        self.send_rnr_nak(psn, quantum);
                    }
                    return Ok(());
                };
                cause
            }
            PlacementError::Qp(error) => return Err(error),
            _ => {
                let cause = self.placement().explain_read(read.source, read.pd);
                format!("while the READ was being answered, {cause}")
            }
        };
        self.queues().note_cause(&cause);
        self.send_aeth(psn, Syndrome::Nak(Nak::RemoteAccessError), quantum);
        let responder = &mut self.context.responder;
        responder.unanswered &= !(1 << slot);
        // A duplicate may be a late copy of a READ that has completed, whose rkey software was free
        // to invalidate. Only the requester knows: it fails on the NAK if it is still waiting.
        let is_duplicate =
            (1..=RESOURCES).contains(&responder.resources_answered.wrapping_sub(index));
        if is_duplicate { Ok(()) } else { Err(QpError::Async(EventKind::QP_ACCESS_ERROR)) }
    }

    /// Sends the pending ACK or NAK, unless responses must go before it.
    #[inline]
    pub(super) fn send_pending_ack(&mut self, quantum: &mut Quantum<'m>) -> Result<(), QpError> {
        let QpContext { responder, flags, .. } = self.context;
        if responder.unanswered | responder.stalled != 0 {
            return Ok(());
        }
        // A gap can close before its NAK is sent. If the packet that showed the gap is still missing,
        // an ACK would leave the requester to wait for its timeout.
        if flags.replace(Flag::SawEarlyPsn, false)
            && responder.pending_ack == PendingAck::ACK
            && !responder.highest_early_psn.is_before(responder.expected_psn)
        {
            responder.pending_ack = PendingAck::SEQUENCE_NAK;
            flags.replace(Flag::InGap, true);
        }
        let psn = responder.expected_psn;
        match std::mem::replace(&mut responder.pending_ack, PendingAck::NONE) {
            PendingAck::NONE => {}
            PendingAck::ACK => self.send_aeth(psn.previous(), Syndrome::Ack, quantum),
            PendingAck::SEQUENCE_NAK => {
                self.send_aeth(psn, Syndrome::Nak(Nak::SequenceError), quantum)
            }
            PendingAck::RNR_NAK => self.send_rnr_nak(psn, quantum),
            PendingAck::LAST_ACK => {
                let status = responder.recv_failure;
                self.send_aeth(psn.previous(), Syndrome::Ack, quantum);
                return Err(QpError::Recv(status));
            }
            fatal => return Err(self.send_fatal_nak(fatal, quantum)),
        }
        Ok(())
    }

    /// Sends an RNR NAK, which asks the requester to send `psn` again after `min_rnr_timer`.
    #[cold]
    fn send_rnr_nak(&mut self, psn: Psn, quantum: &mut Quantum<'m>) {
        let timer = RnrTimer(self.context.attributes.rnr_timer);
        self.send_aeth(psn, Syndrome::ReceiverNotReady(timer), quantum);
    }

    /// Sends a NAK that ends the connection, and returns the responder's own failure. That is an
    /// asynchronous event only if no receive WQE can report it (IBTA C9-222.1).
    #[cold]
    fn send_fatal_nak(&mut self, pending: PendingAck, quantum: &mut Quantum<'m>) -> QpError {
        let (nak, event) = match pending {
            PendingAck::INVALID_REQUEST => (Nak::InvalidRequest, EventKind::QP_INVALID_REQUEST),
            PendingAck::ACCESS_ERROR => (Nak::RemoteAccessError, EventKind::QP_ACCESS_ERROR),
            _ => (Nak::RemoteOperationalError, EventKind::QP_FATAL),
        };
        self.send_aeth(self.context.responder.expected_psn, Syndrome::Nak(nak), quantum);
        match self.context.responder.recv_failure {
            CqeStatus::SUCCESS => QpError::Async(event),
            status => QpError::Recv(status),
        }
    }

    #[inline]
    fn send_aeth(&mut self, psn: Psn, syndrome: Syndrome, quantum: &mut Quantum<'m>) {
        self.env.emit(Event::AckSent(syndrome));
        let aeth = Aeth { syndrome, msn: self.context.responder.msn & Psn::MAX };
        quantum.push(self.response(psn, Operation::Acknowledge(aeth)));
    }

    #[inline(always)]
    fn response(&self, psn: Psn, operation: Operation) -> Headers {
        let is_xrc = self.transport() == Transport::XRC_TARGET;
        self.headers(if is_xrc { Service::XrcResponse } else { Service::Rc }, psn, operation)
    }
}
