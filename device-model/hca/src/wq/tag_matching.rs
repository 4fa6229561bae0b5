//! SENDs to a tag-matching SRQ: which buffer each one gets, and what its CQEs say.

use vhca_abi::{
    cqe::{Cqe, CqeFlags, CqeOpcode, CqeStatus},
    limits::MAX_RENDEZVOUS_BYTES,
};
use vhca_wire::{RendezvousHeader, TagHeader, TagKind};

use super::{QpError, WorkQueues, rendezvous::Rendezvous};
use crate::{
    fatal::Fatal,
    observe::Event,
    queues::{RecvKind, SrqWqe, TagList},
};

impl WorkQueues<'_> {
    /// Takes the buffer of the tag that `message` matches, or else a WQE of the SRQ.
    ///
    /// Returns false if the message must wait, for a WQE or for room for its rendezvous. If the
    /// device is to fetch the data itself, this sets `rendezvous`.
    pub(crate) fn match_message(
        &mut self,
        message: &[u8],
        may_send: bool,
        rendezvous: &mut Option<Rendezvous>,
    ) -> Result<bool, QpError> {
        let Some(header) =
            TagHeader::decode(message).filter(|header| header.kind != TagKind::Finished)
        else {
            return self.take_srq_wqe_as(RecvKind::UNTAGGED);
        };
        let env = self.env;
        let Some((place, tag)) = self.tag_list()?.find(env, header.tag) else {
            let has_wqe = self.take_srq_wqe_as(RecvKind::UNEXPECTED)?;
            if has_wqe {
                self.tag_list()?.count_unexpected(1);
                env.emit(Event::TagUnexpected);
            }
            return Ok(has_wqe);
        };
        let is_offered =
            header.kind == TagKind::Rendezvous && message.len() <= MAX_RENDEZVOUS_BYTES as usize;
        let source = RendezvousHeader::decode(message)
            .filter(|source| is_offered && source.0.length <= tag.buffer.length);
        let kind = match source {
            Some(_) if !(may_send && self.has_room_for_rendezvous()) => return Ok(false),
            Some(_) => RecvKind::RENDEZVOUS,
            None if header.kind == TagKind::Eager => RecvKind::EAGER,
            None => RecvKind::INCOMPLETE,
        };
        let serial = self.shared.srqs.get(env, self.context.srq.0)?.ok_or(Fatal::Icm)?.serial;
        self.tag_list()?.remove(place);
        env.emit(Event::TagMatched);
        self.context.srq_wqe = SrqWqe::of_tag(serial, kind, &tag, &header);
        self.context.holds_srq_wqe = 1;
        *rendezvous =
            source.map(|source| Rendezvous { header, source, buffer: tag.buffer, id: tag.recv_id });
        Ok(true)
    }

    /// Reports the match of a message whose data is not yet in place, unless that has been done.
    /// Software must hear of matches in their order, however long the data takes.
    pub(crate) fn report_match(&mut self, cqe: Cqe) -> Result<(), QpError> {
        if !self.context.srq_wqe.has_unreported_match() {
            return Ok(());
        }
        let cqe = self.cqe_of_tag(cqe)?;
        self.write_cqe_to_srq(cqe)
    }

    /// Keeps the tag list's counts right when the QP drops the WQE that it holds, with no CQE.
    pub(crate) fn abandon_match(&mut self) {
        let held = self.context.srq_wqe;
        if self.context.holds_srq_wqe()
            && let Ok(list) = self.tag_list()
        {
            list.count_unexpected(-i32::from(held.kind == RecvKind::UNEXPECTED));
            if held.has_unreported_match() {
                list.count_dropped();
            }
        }
    }

    /// Turns the CQE of a plain receive into that of the kind of WQE which the QP has held.
    pub(super) fn tag_matching_cqe(&mut self, cqe: Cqe) -> Result<Cqe, Fatal> {
        let has_succeeded = cqe.status == CqeStatus::SUCCESS;
        let whole = Cqe { flags: cqe.flags | CqeFlags::DATA_VALID, ..cqe };
        match self.context.srq_wqe.kind {
            RecvKind::PLAIN => Ok(cqe),
            RecvKind::UNTAGGED => Ok(Cqe { opcode: CqeOpcode::UNTAGGED_RECV, ..cqe }),
            RecvKind::UNEXPECTED => {
                self.tag_list()?.count_unexpected(-i32::from(!has_succeeded));
                Ok(Cqe { opcode: CqeOpcode::TAG_RECV, ..cqe })
            }
            RecvKind::EAGER if has_succeeded => {
                let length = cqe.length.saturating_sub(TagHeader::BYTES as u32);
                self.cqe_of_tag(Cqe { length, ..whole })
            }
            RecvKind::INCOMPLETE if has_succeeded => {
                let room = self.context.srq_wqe.sges().iter().map(|sge| sge.length).max();
                let length = cqe.length.min(room.unwrap_or(0));
                self.cqe_of_tag(Cqe { status: CqeStatus::RENDEZVOUS_INCOMPLETE, length, ..whole })
            }
            _ => self.cqe_of_tag(cqe),
        }
    }

    pub(super) fn write_cqe_to_srq(&mut self, cqe: Cqe) -> Result<(), QpError> {
        let cq = self.shared.srqs.get(self.env, self.context.srq.0)?.ok_or(Fatal::Icm)?.cq;
        self.write_cqe(cq, cqe)
    }

    pub(super) fn tag_list(&mut self) -> Result<&mut TagList, Fatal> {
        self.shared.tag_lists.of(self.context.srq)
    }

    fn take_srq_wqe_as(&mut self, kind: RecvKind) -> Result<bool, QpError> {
        let has_wqe = self.has_recv()?;
        if has_wqe {
            self.context.srq_wqe.kind = kind;
            self.take_srq_wqe()?;
        }
        Ok(has_wqe)
    }

    /// Makes `cqe` a CQE of the tag that the QP holds. The first such CQE reports the match.
    fn cqe_of_tag(&mut self, cqe: Cqe) -> Result<Cqe, Fatal> {
        let cookie = self.tag_list()?.cookie;
        let held = &mut self.context.srq_wqe;
        let cqe = Cqe { tag: cookie, id: held.id(), opcode: CqeOpcode::TAG_RECV, ..cqe };
        if std::mem::replace(&mut held.is_reported, 1) != 0 {
            return Ok(cqe);
        }
        Ok(Cqe {
            flags: cqe.flags | CqeFlags::MATCHED,
            message_tag: held.message_tag,
            message_context: held.message_context,
            ..cqe
        })
    }
}
