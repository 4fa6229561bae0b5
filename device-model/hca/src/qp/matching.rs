//! SENDs to an SRQ that matches tags: choosing each one's buffer, and what its CQEs say.

use vhca_abi::{
    cqe::{Cqe, CqeFlags, CqeOpcode, CqeStatus},
    limits::MAX_RENDEZVOUS_BYTES,
};
use vhca_wire::{Headers, Mtu, Position, RendezvousHeader, TagHeader, TagKind};

use super::{
    Qp,
    context::Flag,
    failure::QpError,
    rendezvous::Rendezvous,
    responder::{RequestError, message_cqe},
};
use crate::{
    fatal::Fatal,
    link::payload::Payload,
    observe::event::Event,
    queues::srq::{RecvKind, SrqWqe},
};

const HEADER_BYTES: u32 = TagHeader::BYTES as u32;

impl Qp<'_, '_> {
    /// Places a packet. Returns the rendezvous that it asks for, if the device is to carry that out.
    #[inline(never)]
    pub(super) fn place_with_tags(
        &mut self,
        headers: &Headers,
        position: Position,
        offset: u32,
        payload: Payload<'_>,
    ) -> Result<Option<Rendezvous>, RequestError> {
        if !position.first {
            let skipped = if self.context.responder.shared.purpose == RecvKind::EAGER {
                HEADER_BYTES
            } else {
                0
            };
            return self
                .place_in_recv(offset.saturating_sub(skipped), payload, position.last)
                .map(|()| None);
        }
        // The sender could change its memory between a look at the header and the copy.
        let mut room = [0; Mtu::MAX.bytes() as usize];
        let message = &mut room[..payload.len()];
        payload.copy_to(message);
        // A packet that has waited for a page has its buffer already.
        if !self.context.flags.has(Flag::HoldsShared)
            && let Some(rendezvous) = self.choose_buffer(message)?
        {
            return Ok(Some(rendezvous));
        }
        let held = &self.context.responder.shared;
        let data = match (held.purpose, held.list()) {
            (RecvKind::EAGER, _) => message.get(TagHeader::BYTES..).unwrap_or_default(),
            (RecvKind::INCOMPLETE, [buffer]) => {
                &message[..message.len().min(buffer.length as usize)]
            }
            _ => message,
        };
        let outcome = self.place_in_recv(0, data.into(), position.last);
        // Software must hear of matches in their order, even if this one's data takes longer.
        let goes_on = matches!(
            (&outcome, position.last),
            (Ok(()), false) | (Err(RequestError::QpError(QpError::Absent)), _)
        );
        let held = &self.context.responder.shared;
        if goes_on && held.purpose.has_matched() && held.is_announced == 0 {
            let cqe = self.of_tag(message_cqe(headers, CqeOpcode::TAG_RECV, 0, None))?;
            let source_qp = self.context.attributes.remote_qp;
            self.report_to_srq(Cqe { source_qp, ..cqe })?;
        }
        outcome.map(|()| None)
    }

    /// Makes the QP hold the buffer of the message's tag, or else a receive of the SRQ.
    fn choose_buffer(&mut self, message: &[u8]) -> Result<Option<Rendezvous>, RequestError> {
        let srq = self.context.srq;
        let Some(header) =
            TagHeader::decode(message).filter(|header| header.kind != TagKind::Finished)
        else {
            return self.hold_receive(RecvKind::UNTAGGED).map(|()| None);
        };
        let Some((place, tag)) = self.units.tags.of(srq)?.find(self.env, header.tag) else {
            self.hold_receive(RecvKind::UNEXPECTED)?;
            self.units.tags.of(srq)?.count_unexpected(1);
            self.env.emit(Event::TagUnexpected);
            return Ok(None);
        };
        let is_offered =
            header.kind == TagKind::Rendezvous && message.len() <= MAX_RENDEZVOUS_BYTES as usize;
        let source = RendezvousHeader::decode(message)
            .filter(|source| is_offered && source.0.length <= tag.buffer.length);
        let purpose = match source {
            Some(_) if !self.has_room_for_rendezvous() => return Err(RequestError::NotReady),
            Some(_) => RecvKind::RENDEZVOUS,
            None if header.kind == TagKind::Eager => RecvKind::EAGER,
            None => RecvKind::INCOMPLETE,
        };
        let serial = self.units.srqs.get(self.env, srq.0)?.ok_or(Fatal::Icm)?.serial;
        self.units.tags.of(srq)?.remove(place);
        self.env.emit(Event::TagMatched);
        self.context.responder.shared = SrqWqe::of_tag(serial, purpose, &tag, &header);
        self.context.flags.replace(Flag::HoldsShared, true);
        Ok(source.map(|source| Rendezvous { header, source, buffer: tag.buffer, id: tag.recv_id }))
    }

    fn hold_receive(&mut self, purpose: RecvKind) -> Result<(), RequestError> {
        if !self.has_recv()? {
            return Err(RequestError::NotReady);
        }
        self.context.responder.shared.purpose = purpose;
        Ok(self.hold_shared()?)
    }

    /// Turns the CQE of an ordinary receive into that of the one which the QP has held.
    pub(super) fn finish_with_tags(&mut self, cqe: Cqe) -> Result<Cqe, Fatal> {
        let has_succeeded = cqe.status == CqeStatus::SUCCESS;
        let whole = Cqe { flags: cqe.flags | CqeFlags::DATA_VALID, ..cqe };
        match self.context.responder.shared.purpose {
            RecvKind::PLAIN => Ok(cqe),
            RecvKind::UNTAGGED => Ok(Cqe { opcode: CqeOpcode::UNTAGGED_RECV, ..cqe }),
            RecvKind::UNEXPECTED => {
                self.units.tags.of(self.context.srq)?.count_unexpected(-i32::from(!has_succeeded));
                Ok(Cqe { opcode: CqeOpcode::TAG_RECV, ..cqe })
            }
            RecvKind::EAGER if has_succeeded => {
                self.of_tag(Cqe { length: cqe.length.saturating_sub(HEADER_BYTES), ..whole })
            }
            RecvKind::INCOMPLETE if has_succeeded => {
                let room = self.context.responder.shared.list().iter().map(|sge| sge.length).max();
                let length = cqe.length.min(room.unwrap_or(0));
                self.of_tag(Cqe { status: CqeStatus::RENDEZVOUS_INCOMPLETE, length, ..whole })
            }
            _ => self.of_tag(cqe),
        }
    }

    /// Makes `cqe` one about the tag that the QP holds. The first of those tells of the match.
    fn of_tag(&mut self, cqe: Cqe) -> Result<Cqe, Fatal> {
        let held = &mut self.context.responder.shared;
        let tag = self.units.tags.of(self.context.srq)?.cqe_tag;
        let cqe = Cqe { tag, id: held.id(), opcode: CqeOpcode::TAG_RECV, ..cqe };
        if std::mem::replace(&mut held.is_announced, 1) != 0 {
            return Ok(cqe);
        }
        Ok(Cqe {
            flags: cqe.flags | CqeFlags::MATCHED,
            message_tag: held.message_tag,
            message_context: held.message_context,
            ..cqe
        })
    }

    pub(super) fn report_to_srq(&mut self, cqe: Cqe) -> Result<(), QpError> {
        let cq = self.units.srqs.get(self.env, self.context.srq.0)?.ok_or(Fatal::Icm)?.cq;
        self.write_cqe(cq, cqe)
    }

    /// Keeps the list's counts right when a receive is given up with no CQE.
    pub(super) fn abandon_with_tags(&mut self) {
        let held = &self.context.responder.shared;
        if self.context.flags.has(Flag::HoldsShared)
            && let Ok(list) = self.units.tags.of(self.context.srq)
        {
            list.count_unexpected(-i32::from(held.purpose == RecvKind::UNEXPECTED));
            if held.purpose.has_matched() && held.is_announced == 0 {
                list.count_dropped();
            }
        }
    }
}
