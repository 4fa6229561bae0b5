//! The responder: checks each request, executes it once, and notes what must be answered.

use std::sync::atomic::{Ordering, fence};

use vhca_abi::{
    command::Features,
    cqe::{Cqe, CqeFlags, CqeOpcode, CqeStatus},
    ids::{Lid, Mkey, Psn, SrqNumber},
    limits::MAX_MESSAGE_BYTES,
    memory::Access,
    wqe::Sge,
};
use vhca_wire::{AtomicEth, Feth, Headers, Mtu, Operation, Position, Reth, Service};
use zerocopy::FromZeros;

use super::{
    Qp,
    context::{Flag, PendingAck, ResponderResource},
    failure::QpError,
};
use crate::{
    fatal::Fatal,
    link::{
        batch::{Packet, PacketBatch},
        payload::Payload,
    },
    memory::{AccessError, mw::MwError},
    observe::{counters::DropCause, event::Event},
};

/// Why a request in sequence was not executed.
pub(super) enum RequestError {
    NotReady,
    Invalid(InvalidRequest),
    Access,
    /// The same for a FLUSH, whose cause has been noted.
    Flush,
    /// The oldest receive cannot take it, and fails with this status.
    Recv(CqeStatus),
    QpError(QpError),
}

/// The rule of the transport that a request breaks.
#[derive(Clone, Copy)]
pub(super) enum InvalidRequest {
    Opcode,
    Order,
    PayloadSize,
    TooLong,
    WriteLength,
    Rights,
    TooManyFetches,
    NoAtomics,
    Misaligned,
    Srq,
}

impl From<QpError> for RequestError {
    fn from(stop: QpError) -> Self {
        Self::QpError(stop)
    }
}

impl From<Fatal> for RequestError {
    fn from(fatal: Fatal) -> Self {
        Self::QpError(fatal.into())
    }
}

/// A refusal of the range that the request itself names.
impl From<AccessError> for RequestError {
    fn from(refusal: AccessError) -> Self {
        refusal.status().map_or_else(Self::from, |_| Self::Access)
    }
}

#[inline]
pub(super) fn valid_if(condition: bool, otherwise: InvalidRequest) -> Result<(), RequestError> {
    if condition { Ok(()) } else { Err(RequestError::Invalid(otherwise)) }
}

impl Qp<'_, '_> {
    #[inline]
    pub(super) fn take_request(
        &mut self,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        let (psn, responder) = (headers.bth.psn, &self.context.responder);
        if responder.owed.is_fatal() {
            self.env.emit(Event::Dropped(DropCause::OutOfSequence, 1));
        } else if psn == responder.expected_psn {
            return self
                .execute(headers, payload)
                .or_else(|rejection| self.reject(rejection, headers.operation, payload.len()));
        } else if psn.is_before(responder.expected_psn) {
            self.env.emit(Event::DuplicateRequest);
            self.answer_again(headers);
        } else {
            self.env.emit(Event::Dropped(DropCause::OutOfSequence, 1));
            self.note_gap(psn);
        }
        Ok(())
    }

    /// The target of the commonest kind of packet: a whole WRITE on RC, in sequence, with no error
    /// before it.
    #[inline(always)]
    pub(super) fn as_short_write(&self, headers: &Headers) -> Option<Reth> {
        let Operation::Write { reth, last: true, immediate: None } = headers.operation else {
            return None;
        };
        let is_expected = matches!(headers.service, Service::Rc)
            && headers.bth.psn == self.context.responder.expected_psn
            && !self.context.flags.has(Flag::InGap);
        reth.filter(|_| is_expected)
    }

    /// What [`Qp::take_request`] does with such a packet, compiled for that case alone.
    #[inline(always)]
    pub(super) fn take_short_write(
        &mut self,
        headers: &Headers,
        reth: Reth,
        payload: Payload<'_>,
    ) -> Result<(), RequestError> {
        self.execute_write(headers, Some(reth), true, None, payload)
    }

    /// Refuses a packet whose headers the caller has not kept.
    #[cold]
    #[inline(never)]
    pub(super) fn reject_packet(
        &mut self,
        rejection: RequestError,
        batch: &PacketBatch<'_>,
        packet: &Packet,
    ) -> Result<(), QpError> {
        self.reject(rejection, batch.headers(packet).operation, batch.payload(packet).len())
    }

    #[cold]
    fn note_gap(&mut self, psn: Psn) {
        if !self.context.flags.replace(Flag::InGap, true) {
            self.owe(PendingAck::SEQUENCE_NAK);
        }
        let (flags, responder) = (&mut self.context.flags, &mut self.context.responder);
        if responder.owed == PendingAck::SEQUENCE_NAK
            && (!flags.replace(Flag::Overtaken, true) || responder.highest_early_psn.is_before(psn))
        {
            responder.highest_early_psn = psn;
        }
    }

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
            self.select_srq(srq)?;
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

    #[cold]
    fn close_gap(&mut self) {
        self.context.flags.replace(Flag::InGap, false);
        // A NAK that has not left yet would now name the wrong PSN.
        if self.context.responder.owed != PendingAck::NOTHING {
            self.context.responder.owed = PendingAck::ACK;
        }
    }

    /// Makes an XRC target work for the SRQ that a request names, and in that SRQ's domain.
    fn select_srq(&mut self, number: SrqNumber) -> Result<(), RequestError> {
        let context = &*self.context;
        let changes_mid_message = !self.is_between_messages() && number != context.srq;
        let srq = self
            .units
            .srqs
            .get(self.env, number.0)?
            .ok_or(RequestError::Invalid(InvalidRequest::Srq))?;
        let was_replaced =
            context.flags.has(Flag::HoldsShared) && srq.serial != context.responder.shared.serial;
        valid_if(
            srq.xrc_domain == context.xrc_domain && !changes_mid_message && !was_replaced,
            InvalidRequest::Srq,
        )?;
        (self.context.srq, self.context.pd) = (number, srq.pd);
        Ok(())
    }

    #[cold]
    fn reject(
        &mut self,
        rejection: RequestError,
        request: Operation,
        length: usize,
    ) -> Result<(), QpError> {
        self.explain_rejection(&rejection, request, length as u32);
        let rejection = match rejection {
            RequestError::QpError(QpError::Absent) => self.await_responder_page(request),
            other => other,
        };
        let owed = match rejection {
            RequestError::QpError(stop) => return Err(stop),
            RequestError::NotReady => PendingAck::RNR_NAK,
            RequestError::Invalid(_) => PendingAck::INVALID_REQUEST,
            RequestError::Access | RequestError::Flush => PendingAck::ACCESS_ERROR,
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
        self.owe(owed);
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
        let (offset, end) = self.check_part(Flag::InSend, position, payload)?;
        let rendezvous = if self.context.matches_tags() {
            self.place_with_tags(headers, position, offset, payload)?
        } else {
            self.place_in_recv(offset, payload, position.last).map(|()| None)?
        };
        if position.last {
            let mut cqe = message_cqe(headers, CqeOpcode::RECV, end, immediate);
            if let Some(key) = invalidate {
                self.invalidate_for_peer(key)?;
                (cqe.flags, cqe.immediate) =
                    (cqe.flags | CqeFlags::INVALIDATED, key.0.to_le_bytes());
            }
            self.complete_message(cqe)?;
        }
        self.accept_part(Flag::InSend, headers, position, end);
        Ok(rendezvous.map_or(Ok(()), |rendezvous| self.start_rendezvous(&rendezvous))?)
    }

    fn invalidate_for_peer(&mut self, key: Mkey) -> Result<(), RequestError> {
        self.units.memory.invalidate(self.env, self.binder(), key).map_err(|denial| match denial {
            MwError::Fatal(fatal) => fatal.into(),
            MwError::Because(cause) => {
                self.note_cause(format!("a SEND cannot invalidate its key, since {cause}"));
                RequestError::Recv(CqeStatus::REMOTE_INVALID_REQUEST)
            }
        })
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
        let position = Position { first: reth.is_some(), last };
        let (offset, end) = self.check_part(Flag::InWrite, position, payload)?;
        valid_if(
            self.context.attributes.access.contains(Access::REMOTE_WRITE),
            InvalidRequest::Rights,
        )?;
        let responder = &mut self.context.responder;
        let Reth { address, key, length } = reth.unwrap_or(Reth {
            address: responder.write_address,
            key: responder.write_key,
            length: responder.write_length,
        });
        if !last {
            (responder.write_address, responder.write_key, responder.write_length) =
                (address, key, length);
        }
        let target = [Sge { address, length, key }];
        valid_if(
            length <= MAX_MESSAGE_BYTES && if last { end == length } else { end < length },
            InvalidRequest::WriteLength,
        )?;
        let immediate = immediate.filter(|_| last);
        if immediate.is_some() && !self.has_recv()? {
            return Err(RequestError::NotReady);
        }
        // This checks the whole target, so a WRITE that would run out of its region writes nothing.
        let ranges = self.ranges(&target, Access::REMOTE_WRITE);
        self.units.memory.scatter(self.env, ranges, offset, payload, last)?;
        if immediate.is_some() {
            self.complete_message(message_cqe(headers, CqeOpcode::RECV_WRITE, length, immediate))?;
        }
        self.accept_part(Flag::InWrite, headers, position, end);
        Ok(())
    }

    #[inline]
    fn execute_read(&mut self, Reth { address, key, length }: Reth) -> Result<(), RequestError> {
        self.check_fetch(Access::REMOTE_READ)?;
        valid_if(length <= MAX_MESSAGE_BYTES, InvalidRequest::TooLong)?;
        let source = [Sge { address, length, key }];
        self.units.memory.check(self.env, self.ranges(&source, Access::REMOTE_READ))?;
        let packets = self.context.mtu().packets(length);
        self.accept_fetch(ResponderResource {
            address_or_result: address,
            key,
            length,
            packets,
            pd: self.context.pd,
            ..ResponderResource::new_zeroed()
        });
        Ok(())
    }

    fn execute_atomic(
        &mut self,
        AtomicEth { address, key, operation }: AtomicEth,
    ) -> Result<(), RequestError> {
        const LENGTH: u32 = size_of::<u64>() as u32;
        self.check_fetch(Access::REMOTE_ATOMIC)?;
        valid_if(
            self.units.limits.features.contains(Features::ATOMICS),
            InvalidRequest::NoAtomics,
        )?;
        valid_if(address.is_multiple_of(LENGTH.into()), InvalidRequest::Misaligned)?;
        let target = [Sge { address, length: LENGTH, key }];
        let original = self.units.memory.atomic(
            self.env,
            self.ranges(&target, Access::REMOTE_ATOMIC),
            operation,
        )?;
        self.accept_fetch(ResponderResource {
            address_or_result: original,
            packets: 1,
            is_atomic: 1,
            ..ResponderResource::new_zeroed()
        });
        Ok(())
    }

    #[inline(never)]
    fn execute_atomic_write(
        &mut self,
        Reth { address, key, length }: Reth,
        payload: Payload<'_>,
    ) -> Result<(), RequestError> {
        const LENGTH: usize = size_of::<u64>();
        self.check_fetch(Access::REMOTE_WRITE)?;
        valid_if(
            length as usize == LENGTH && payload.len() == LENGTH,
            InvalidRequest::WriteLength,
        )?;
        valid_if(address.is_multiple_of(LENGTH as u64), InvalidRequest::Misaligned)?;
        let target = [Sge { address, length, key }];
        self.units
            .memory
            .store(self.env, self.ranges(&target, Access::REMOTE_WRITE), payload)?
            .then_some(())
            .ok_or(RequestError::Invalid(InvalidRequest::Misaligned))?;
        self.accept_fetch(ResponderResource { packets: 1, ..ResponderResource::new_zeroed() });
        Ok(())
    }

    /// Earlier WRITEs are in memory already, so there is little to do but check.
    #[inline(never)]
    fn execute_flush(
        &mut self,
        feth: Feth,
        Reth { address, key, length }: Reth,
    ) -> Result<(), RequestError> {
        if feth.placement & Feth::PERSISTENT != 0 {
            self.note_cause("the FLUSH asks for persistence, which no region has".into());
            return Err(RequestError::Flush);
        }
        valid_if(feth.placement == Feth::VISIBLE && feth.selectivity <= 1, InvalidRequest::Opcode)?;
        self.check_fetch(Access::FLUSH)?;
        let mut range = [Sge { address, length, key }];
        if feth.selectivity == 1 {
            let region = self.units.memory.keys.get(self.env, key.index())?;
            range = [Sge { address: region.map_or(0, |region| region.address), length: 0, key }];
        }
        let ranges = self.ranges(&range, Access::FLUSH);
        if let Err(refusal) = self.units.memory.check_all(self.env, ranges) {
            refusal.status()?;
            let cause = self.units.memory.explain_entry(self.env, ranges, &range[0]);
            self.note_cause(cause.unwrap_or_default());
            return Err(RequestError::Flush);
        }
        fence(Ordering::SeqCst);
        self.accept_fetch(ResponderResource { packets: 1, ..ResponderResource::new_zeroed() });
        Ok(())
    }

    /// Checks a packet's place and size in a message of this `kind`. Returns its range there.
    #[inline(always)]
    fn check_part(
        &self,
        kind: Flag,
        position: Position,
        payload: Payload<'_>,
    ) -> Result<(u32, u32), RequestError> {
        let (length, mtu) = (payload.len(), || self.context.mtu().bytes() as usize);
        valid_if(
            if position.first { self.is_between_messages() } else { self.context.flags.has(kind) },
            InvalidRequest::Order,
        )?;
        valid_if(
            if position.last {
                (length <= Mtu::MIN.bytes() as usize || length <= mtu())
                    && (position.first || length > 0)
            } else {
                length == mtu()
            },
            InvalidRequest::PayloadSize,
        )?;
        let offset = if position.first { 0 } else { self.context.responder.received };
        let end = offset.saturating_add(length as u32);
        valid_if(end <= MAX_MESSAGE_BYTES, InvalidRequest::TooLong)?;
        Ok((offset, end))
    }

    #[inline]
    fn check_fetch(&self, right: Access) -> Result<(), RequestError> {
        let (attributes, responder) = (&self.context.attributes, &self.context.responder);
        let in_progress = responder.fetches_taken.wrapping_sub(responder.fetches_answered);
        valid_if(self.is_between_messages(), InvalidRequest::Order)?;
        valid_if(attributes.access.contains(right), InvalidRequest::Rights)?;
        valid_if(in_progress < attributes.responder_reads.into(), InvalidRequest::TooManyFetches)
    }

    #[inline]
    pub(super) fn is_between_messages(&self) -> bool {
        !self.context.flags.has(Flag::InSend) && !self.context.flags.has(Flag::InWrite)
    }

    #[inline(always)]
    fn accept_part(&mut self, kind: Flag, headers: &Headers, position: Position, end: u32) {
        self.context.flags.replace(kind, !position.last);
        let responder = &mut self.context.responder;
        responder.received = end;
        responder.expected_psn = responder.expected_psn.plus(1);
        responder.msn = responder.msn.wrapping_add(position.last.into());
        if headers.bth.ack_request && responder.owed != PendingAck::ACK && self.is_reliable() {
            self.owe(PendingAck::ACK);
        }
    }

    #[inline]
    fn complete_message(&mut self, cqe: Cqe) -> Result<(), QpError> {
        self.complete_recv(Cqe { source_qp: self.context.attributes.remote_qp, ..cqe })
    }
}

/// What the last packet of a message says for the CQE of its receive.
#[inline]
pub(super) fn message_cqe(
    headers: &Headers,
    opcode: CqeOpcode,
    length: u32,
    immediate: Option<[u8; 4]>,
) -> Cqe {
    Cqe {
        length,
        immediate: immediate.unwrap_or_default(),
        source_lid: if headers.ethernet().is_some() { Lid(0) } else { headers.lrh.source },
        service_level: headers.lrh.service_level,
        opcode,
        flags: CqeFlags::IMMEDIATE.when(immediate.is_some())
            | CqeFlags::SOLICITED.when(headers.bth.solicited),
        ..Cqe::default()
    }
}
