//! The responder: checks each request, executes it once, and notes what must be answered.
//!
//! A request passes these steps in order: its PSN, its place in its message, its length, the QP's
//! access rights, and then its rkey or receive WQE, which [`Placement`] checks. A step that fails
//! returns a [`RequestError`], and [`Qp::reject`] chooses the NAK for it.

use vhca_abi::{
    command::{Behaviour, Features},
    cqe::{Cqe, CqeFlags, CqeOpcode, CqeStatus},
    ids::{Lid, Mkey, Psn, QpNumber},
    limits::MAX_MESSAGE_BYTES,
    memory::Access,
    qp::QpState,
    wqe::Sge,
};
use vhca_wire::{AtomicEth, Feth, Headers, Mtu, Operation, Position, Reth, Service, Span};
use zerocopy::FromZeros;

use super::{
    context::{Flag, PendingAck, QpContext, ResponderResource},
    qp::Qp,
};
use crate::{
    bus::Payload,
    link::TxClass,
    observe::{Detail, DropCause, Event, Request},
    placement::PlacementError,
    wq::QpError,
};

/// The size of an atomic's operand, and of an atomic WRITE.
const ATOMIC_BYTES: u32 = size_of::<u64>() as u32;

/// Why a request with the expected PSN was not executed.
pub(super) enum RequestError {
    /// No receive WQE is posted, or a page is not mapped yet. RC answers with an RNR NAK.
    NotReady,
    Invalid(InvalidRequest),
    /// The rkey does not allow the access.
    Rkey,
    /// A FLUSH failed its rkey check. The cause is already in the error log.
    Flush,
    /// The oldest receive WQE cannot take the message, and fails with this status.
    Recv(CqeStatus),
    Qp(QpError),
}

/// The rule of the transport that a request breaks.
#[derive(Clone, Copy)]
pub(super) enum InvalidRequest {
    Opcode,
    OpcodeSequence,
    PayloadSize,
    TooLong,
    WriteLength,
    QpRights,
    NoResponderResource,
    NoAtomics,
    Misaligned,
    XrcSrq,
}

impl<E: Into<PlacementError>> From<E> for RequestError {
    #[cold]
    fn from(error: E) -> Self {
        match error.into() {
            PlacementError::NoRecvWqe => Self::NotReady,
            PlacementError::DatagramTooLong => Self::Invalid(InvalidRequest::TooLong),
            PlacementError::Rkey => Self::Rkey,
            PlacementError::Recv(status) => Self::Recv(status),
            PlacementError::Qp(error) => Self::Qp(error),
        }
    }
}

#[inline]
pub(super) fn valid_if(condition: bool, otherwise: InvalidRequest) -> Result<(), RequestError> {
    if condition { Ok(()) } else { Err(RequestError::Invalid(otherwise)) }
}

impl Qp<'_, '_> {
    /// Takes an RC or XRC request, and checks its PSN.
    #[inline]
    pub(super) fn take_request(
        &mut self,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        let psn = headers.bth.psn;
        let responder = &self.context.responder;
        if responder.pending_ack.is_fatal() {
            self.drop_packets(DropCause::OutOfSequence, 1);
        } else if psn == responder.expected_psn {
            return self
                .execute(headers, payload)
                .or_else(|error| self.reject(error, headers.operation, payload.len()));
        } else if psn.is_before(responder.expected_psn) {
            self.env.emit(Event::DuplicateRequest);
            self.answer_duplicate(headers);
        } else {
            self.drop_packets(DropCause::OutOfSequence, 1);
            self.note_gap(psn);
        }
        Ok(())
    }

    pub(super) fn is_connectx(&self) -> bool {
        self.unit().limits.behaviour == Behaviour::CONNECTX
    }

    /// Notes a PSN that is ahead of the expected one. Only the first of a gap gets a NAK.
    #[cold]
    fn note_gap(&mut self, psn: Psn) {
        if !self.context.flags.replace(Flag::InGap, true) {
            self.queue_ack(PendingAck::SEQUENCE_NAK);
        }
        let QpContext { flags, responder, .. } = self.context;
        if responder.pending_ack == PendingAck::SEQUENCE_NAK
            && (!flags.replace(Flag::SawEarlyPsn, true)
                || responder.highest_early_psn.is_before(psn))
        {
            responder.highest_early_psn = psn;
        }
    }

    #[cold]
    fn close_gap(&mut self) {
        self.context.flags.replace(Flag::InGap, false);
        // A NAK that has not been sent yet would now name the wrong PSN.
        if self.context.responder.pending_ack != PendingAck::NONE {
            self.context.responder.pending_ack = PendingAck::ACK;
        }
    }

    /// Executes a request that has the expected PSN.
    #[inline(always)]
    pub(super) fn execute(
        &mut self,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), RequestError> {
        if self.context.flags.has(Flag::InGap) {
            self.close_gap();
        }
        if let Service::XrcRequest(srq) = headers.service {
            let is_mid_message = !self.context.is_between_messages();
            valid_if(self.queues().select_srq(srq, is_mid_message)?, InvalidRequest::XrcSrq)?;
        }
        match headers.operation {
            Operation::Send { position, immediate, invalidate } => {
                self.execute_send(headers, position, immediate, invalidate, payload)
            }
            Operation::Write { reth, last, immediate } => {
                self.execute_write(headers, reth, last, immediate, payload)
            }
            Operation::ReadRequest(reth) if payload.is_empty() => self.execute_read(reth),
            Operation::Atomic(request) if payload.is_empty() => self.execute_atomic(request),
            Operation::Flush(feth, reth) if payload.is_empty() => self.execute_flush(feth, reth),
            Operation::AtomicWrite(reth) => self.execute_atomic_write(reth, payload),
            _ => Err(RequestError::Invalid(InvalidRequest::Opcode)),
        }
    }

    /// Queues the NAK or the RNR NAK for a failed request with `length` bytes of payload.
    /// [`Qp::send_pending_ack`] sends it.
    #[cold]
    pub(super) fn reject(
        &mut self,
        error: RequestError,
        request: Operation,
        length: usize,
    ) -> Result<(), QpError> {
        self.note_rejection(&error, request, length as u32);
        if let RequestError::NotReady = error {
            self.env.emit(Event::OutOfBuffer);
        }
        let error = match error {
            RequestError::Qp(QpError::PageFault) => self.responder_page_fault(request),
            other => other,
        };
        let nak = match error {
            RequestError::Qp(error) => return Err(error),
            RequestError::NotReady => PendingAck::RNR_NAK,
            RequestError::Invalid(_) => PendingAck::INVALID_REQUEST,
            RequestError::Rkey | RequestError::Flush => {
                // The packet has found its receive before its rkey was checked.
                let takes_recv =
                    matches!(request, Operation::Write { immediate: Some(_), last: true, .. });
                if takes_recv && self.is_connectx() {
                    self.context.responder.recv_failure = CqeStatus::LOCAL_ACCESS;
                }
                PendingAck::ACCESS_ERROR
            }
            // A failed invalidation is an error of class J: the message has arrived, and gets no NAK.
            RequestError::Recv(CqeStatus::REMOTE_INVALID_REQUEST) if self.is_connectx() => {
                self.accept_packets(Flag::InSend, 1, 0, true, false);
                self.context.responder.recv_failure = CqeStatus::WINDOW_ERROR;
                PendingAck::LAST_ACK
            }
            RequestError::Recv(status) => {
                self.context.responder.recv_failure = status;
                if matches!(status, CqeStatus::LOCAL_LENGTH | CqeStatus::REMOTE_INVALID_REQUEST) {
                    PendingAck::INVALID_REQUEST
                } else {
                    PendingAck::OPERATIONAL_ERROR
                }
            }
        };
        self.context.flags.replace(Flag::InGap, true);
        self.queue_ack(nak);
        Ok(())
    }

    #[inline(never)]
    fn execute_send(
        &mut self,
        headers: &Headers,
        position: Position,
        immediate: Option<[u8; 4]>,
        invalidate: Option<Mkey>,
        payload: Payload<'_>,
    ) -> Result<(), RequestError> {
        let span = self.check_packets(Flag::InSend, position, payload.len() as u32, 1)?;
        let peer = self.context.attributes.remote_qp;
        let mut rendezvous = None;
        if self.context.wq.matches_tags() {
            let may_send = matches!(self.state(), QpState::RTS | QpState::SQD);
            let cqe = recv_cqe(headers, peer, CqeOpcode::TAG_RECV, 0, None);
            rendezvous = self.placement().place_tagged_send(
                span.offset,
                payload,
                position,
                may_send,
                cqe,
            )?;
        } else {
            self.placement().place_send(span.offset, payload, position.last)?;
        }
        if position.last {
            let mut cqe = recv_cqe(headers, peer, CqeOpcode::RECV, span.end(), immediate);
            if let Some(rkey) = invalidate {
                self.placement().invalidate_for_peer(rkey)?;
                cqe.flags = cqe.flags | CqeFlags::INVALIDATED;
                cqe.immediate = rkey.0.to_le_bytes();
            }
            self.queues().complete_recv(cqe)?;
        }
        self.accept_packets(Flag::InSend, 1, span.end(), position.last, headers.bth.ack_request);
        if let Some(rendezvous) = rendezvous {
            let first = self.context.wq.sq.producer;
            self.queues().post_rendezvous(&rendezvous)?;
            if self.env.wants(Detail::Full) {
                self.report_posted(first);
            }
            self.schedule(TxClass::Latency);
        }
        Ok(())
    }

    #[inline(always)]
    fn execute_write(
        &mut self,
        headers: &Headers,
        reth: Option<Reth>,
        last: bool,
        immediate: Option<[u8; 4]>,
        payload: Payload<'_>,
    ) -> Result<(), RequestError> {
        let (target, span) = self.check_write(reth, last, payload.len() as u32, 1)?;
        if !last {
            self.context.responder.write_target = target;
        }
        let immediate = immediate.filter(|_| last);
        if immediate.is_some() && !self.queues().has_recv()? {
            return Err(RequestError::NotReady);
        }
        self.placement().rdma_write(target, span.offset, payload, last)?;
        if immediate.is_some() {
            let peer = self.context.attributes.remote_qp;
            let cqe = recv_cqe(headers, peer, CqeOpcode::RECV_WRITE, target.length, immediate);
            self.queues().complete_recv(cqe)?;
        }
        self.accept_packets(Flag::InWrite, 1, span.end(), last, headers.bth.ack_request);
        Ok(())
    }

    #[inline]
    fn execute_read(&mut self, reth: Reth) -> Result<(), RequestError> {
        self.check_rd_atomic(Access::REMOTE_READ)?;
        // IBTA C9-94.
        valid_if(reth.length <= MAX_MESSAGE_BYTES, InvalidRequest::TooLong)?;
        self.placement().check_rkey_for_read(reth.into())?;
        self.env.emit(Event::Executed(Request::Read));
        self.accept_rd_atomic(ResponderResource {
            source: reth.into(),
            packets: self.context.mtu().packets(reth.length),
            pd: self.context.wq.pd,
            ..ResponderResource::new_zeroed()
        });
        Ok(())
    }

    fn execute_atomic(&mut self, request: AtomicEth) -> Result<(), RequestError> {
        let AtomicEth { address, rkey, operation } = request;
        self.check_rd_atomic(Access::REMOTE_ATOMIC)?;
        valid_if(
            self.unit().limits.features.contains(Features::ATOMICS),
            InvalidRequest::NoAtomics,
        )?;
        valid_if(address.is_multiple_of(ATOMIC_BYTES.into()), InvalidRequest::Misaligned)?;
        let target = Sge { address, length: ATOMIC_BYTES, key: rkey };
        let original = self.placement().atomic(target, operation)?;
        self.env.emit(Event::Executed(Request::Atomic));
        self.accept_rd_atomic(ResponderResource {
            source: Sge { address: original, ..Sge::default() },
            packets: 1,
            is_atomic: 1,
            ..ResponderResource::new_zeroed()
        });
        Ok(())
    }

    #[inline(never)]
    fn execute_atomic_write(
        &mut self,
        reth: Reth,
        payload: Payload<'_>,
    ) -> Result<(), RequestError> {
        self.check_rd_atomic(Access::REMOTE_WRITE)?;
        // IBTA oA19-28.
        let is_word = reth.length == ATOMIC_BYTES && payload.len() == ATOMIC_BYTES as usize;
        valid_if(is_word, InvalidRequest::WriteLength)?;
        valid_if(reth.address.is_multiple_of(ATOMIC_BYTES.into()), InvalidRequest::Misaligned)?;
        valid_if(self.placement().atomic_write(reth.into(), payload)?, InvalidRequest::Misaligned)?;
        self.accept_rd_atomic(ResponderResource { packets: 1, ..ResponderResource::new_zeroed() });
        Ok(())
    }

    #[inline(never)]
    fn execute_flush(&mut self, feth: Feth, reth: Reth) -> Result<(), RequestError> {
        if feth.placement & Feth::PERSISTENT != 0 {
            self.queues().note_cause("the FLUSH asks for persistence, which no MR has");
            return Err(RequestError::Flush);
        }
        valid_if(feth.placement == Feth::VISIBLE && feth.selectivity <= 1, InvalidRequest::Opcode)?;
        self.check_rd_atomic(Access::FLUSH)?;
        if let Err(cause) = self.placement().flush(reth.into(), feth.selectivity == 1)? {
            self.queues().note_cause(&cause);
            return Err(RequestError::Flush);
        }
        self.accept_rd_atomic(ResponderResource { packets: 1, ..ResponderResource::new_zeroed() });
        Ok(())
    }

    /// Checks the place and the size of `packets` packets of `bytes` each, in a SEND or a WRITE as
    /// `kind` says. Returns the part of the message that they carry.
    #[inline(always)]
    fn check_packets(
        &self,
        kind: Flag,
        position: Position,
        bytes: u32,
        packets: u32,
    ) -> Result<Span, RequestError> {
        let context = &*self.context;
        let is_in_sequence =
            if position.first { context.is_between_messages() } else { context.flags.has(kind) };
        valid_if(is_in_sequence, InvalidRequest::OpcodeSequence)?;
        // IBTA C9-92. The test against the smallest MTU spares a short message the lookup.
        let has_valid_size = if position.last {
            (bytes <= Mtu::MIN.bytes() || bytes <= context.mtu().bytes())
                && (position.first || bytes > 0)
        } else {
            bytes == context.mtu().bytes()
        };
        valid_if(has_valid_size, InvalidRequest::PayloadSize)?;
        let offset = if position.first { 0 } else { context.responder.received };
        let length = bytes * packets;
        valid_if(offset.saturating_add(length) <= MAX_MESSAGE_BYTES, InvalidRequest::TooLong)?;
        Ok(Span { offset, length })
    }

    /// Checks `packets` packets of a WRITE, of `bytes` each. Only a first packet has a `reth`.
    /// Returns the WRITE's whole target, and the part of it that the packets carry.
    #[inline(always)]
    pub(super) fn check_write(
        &self,
        reth: Option<Reth>,
        last: bool,
        bytes: u32,
        packets: u32,
    ) -> Result<(Sge, Span), RequestError> {
        let position = Position { first: reth.is_some(), last };
        let span = self.check_packets(Flag::InWrite, position, bytes, packets)?;
        let may_write = self.context.attributes.access.contains(Access::REMOTE_WRITE);
        valid_if(may_write, InvalidRequest::QpRights)?;
        let target = reth.map_or(self.context.responder.write_target, Sge::from);
        // IBTA C9-94.
        let has_more = span.end() < target.length && target.length <= MAX_MESSAGE_BYTES;
        let fits = if last { span.end() == target.length } else { has_more };
        valid_if(fits, InvalidRequest::WriteLength)?;
        Ok((target, span))
    }

    /// Checks a request that takes a responder resource, and needs `right` of the QP.
    #[inline]
    fn check_rd_atomic(&self, right: Access) -> Result<(), RequestError> {
        let QpContext { attributes, responder, .. } = &*self.context;
        let in_use = responder.resources_taken.wrapping_sub(responder.resources_answered);
        valid_if(self.context.is_between_messages(), InvalidRequest::OpcodeSequence)?;
        valid_if(attributes.access.contains(right), InvalidRequest::QpRights)?;
        valid_if(in_use < attributes.responder_reads.into(), InvalidRequest::NoResponderResource)
    }

    /// Moves the expected PSN past packets of a SEND or a WRITE, which now has `received` bytes.
    #[inline(always)]
    pub(super) fn accept_packets(
        &mut self,
        kind: Flag,
        packets: u32,
        received: u32,
        ends_message: bool,
        wants_ack: bool,
    ) {
        self.context.flags.replace(kind, !ends_message);
        if ends_message && matches!(kind, Flag::InWrite) {
            self.env.emit(Event::Executed(Request::Write));
        }
        let responder = &mut self.context.responder;
        responder.received = received;
        responder.expected_psn = responder.expected_psn.plus(packets);
        responder.msn = responder.msn.wrapping_add(ends_message.into());
        if wants_ack && responder.pending_ack != PendingAck::ACK && self.transport().is_reliable() {
            self.queue_ack(PendingAck::ACK);
        }
    }
}

/// Returns what the last packet of a message from `source_qp` says for the CQE of its receive WQE.
#[inline]
pub(super) fn recv_cqe(
    headers: &Headers,
    source_qp: QpNumber,
    opcode: CqeOpcode,
    length: u32,
    immediate: Option<[u8; 4]>,
) -> Cqe {
    Cqe {
        length,
        immediate: immediate.unwrap_or_default(),
        source_qp,
        source_lid: if headers.ethernet().is_some() { Lid(0) } else { headers.lrh.source },
        service_level: headers.lrh.service_level,
        opcode,
        flags: CqeFlags::IMMEDIATE.when(immediate.is_some())
            | CqeFlags::SOLICITED.when(headers.bth.solicited),
        ..Cqe::default()
    }
}
