//! Placing a SEND in the oldest receive WQE, or in the buffer of the tag that it matches.

use vhca_abi::{
    cqe::{Cqe, CqeStatus},
    ids::PdNumber,
    limits::{GRH_BYTES, MAX_SGE},
    memory::Access,
    wqe::Sge,
};
use vhca_wire::{Mtu, Position, TagHeader};
use zerocopy::FromZeros;

use super::{Placement, PlacementError, wqe_status};
use crate::{
    bus::Payload,
    memory::SgList,
    queues::RecvKind,
    wq::{QpError, Rendezvous, total_length},
};

impl Placement<'_, '_> {
    /// Copies a part of a SEND to `offset` in its receive WQE.
    #[inline]
    pub(crate) fn place_send(
        &mut self,
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), PlacementError> {
        let mut room = FromZeros::new_zeroed();
        let list = self.recv_list(&mut room)?;
        self.work_queues().take_srq_wqe()?;
        self.scatter_to_recv(list, offset, payload, ends_message)
    }

    /// Copies a datagram to its receive WQE, behind the room for its GRH.
    #[inline]
    pub(crate) fn place_datagram(
        &mut self,
        grh: Option<&[u8]>,
        payload: Payload<'_>,
    ) -> Result<(), PlacementError> {
        let mut room = FromZeros::new_zeroed();
        let list = self.recv_list(&mut room)?;
        // Anybody can send a datagram that is too long, so that must not cost a WQE (IBTA C9-92).
        if u64::from(GRH_BYTES) + payload.len() as u64 > total_length(list.sges) {
            return Err(PlacementError::DatagramTooLong);
        }
        self.work_queues().take_srq_wqe()?;
        if let Some(grh) = grh {
            self.scatter_to_recv(list, 0, grh.into(), false)?;
        }
        self.scatter_to_recv(list, GRH_BYTES, payload, true)
    }

    /// Copies a part of a SEND to a tag-matching SRQ. Returns the rendezvous that the message asks
    /// for, if the device is to carry that out, which it can only if the QP `may_send`.
    ///
    /// `early_cqe` reports a match whose data takes longer than this packet.
    #[inline(never)]
    pub(crate) fn place_tagged_send(
        &mut self,
        offset: u32,
        payload: Payload<'_>,
        position: Position,
        may_send: bool,
        early_cqe: Cqe,
    ) -> Result<Option<Rendezvous>, PlacementError> {
        if !position.first {
            let is_eager = self.context.srq_wqe.kind == RecvKind::EAGER;
            let offset = offset.saturating_sub(if is_eager { TagHeader::BYTES as u32 } else { 0 });
            return self.place_send(offset, payload, position.last).map(|()| None);
        }
        // The sender could change its memory between the match and the copy, so both use one copy.
        let mut room = [0; Mtu::MAX.bytes() as usize];
        let message = &mut room[..payload.len()];
        payload.copy_to(message);
        // A packet that comes again after a page fault has its buffer already.
        let mut rendezvous = None;
        if !self.context.holds_srq_wqe()
            && !self.work_queues().match_message(message, may_send, &mut rendezvous)?
        {
            return Err(PlacementError::NoRecvWqe);
        }
        if rendezvous.is_some() {
            return Ok(rendezvous);
        }
        let data = match (self.context.srq_wqe.kind, self.context.srq_wqe.sges()) {
            (RecvKind::EAGER, _) => message.get(TagHeader::BYTES..).unwrap_or_default(),
            (RecvKind::INCOMPLETE, [sge]) => &message[..message.len().min(sge.length as usize)],
            _ => message,
        };
        let outcome = self.place_send(0, data.into(), position.last);
        if let (Ok(()), false) | (Err(PlacementError::Qp(QpError::PageFault)), _) =
            (&outcome, position.last)
        {
            self.work_queues().report_match(early_cqe)?;
        }
        outcome.map(|()| None)
    }

    /// Says why the oldest receive WQE fails with `status` on the first `length` bytes of a message.
    pub(crate) fn explain_recv(&mut self, status: CqeStatus, length: u32) -> String {
        let (sges, pd) = self.work_queues().peek_recv();
        if status == CqeStatus::LOCAL_LENGTH {
            let room = total_length(&sges);
            return format!(
                "the message has at least {length} bytes, and the receive has room for {room}"
            );
        }
        let list = self.as_recv(&sges, pd);
        format!("in the receive, {}", self.explain_list(list, length))
    }

    #[inline]
    fn recv_list<'l>(
        &mut self,
        room: &'l mut [Sge; MAX_SGE as usize],
    ) -> Result<SgList<'l>, PlacementError> {
        let (sges, pd) = self.work_queues().read_recv(room)?.ok_or(PlacementError::NoRecvWqe)?;
        Ok(self.as_recv(sges, pd))
    }

    #[inline(always)]
    fn as_recv<'l>(&self, sges: &'l [Sge], pd: PdNumber) -> SgList<'l> {
        let recv_index = Some(self.context.recv_index());
        SgList { pd, recv_index, ..self.sg_list(sges, Access::LOCAL_WRITE) }
    }

    #[inline]
    fn scatter_to_recv(
        &mut self,
        list: SgList<'_>,
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), PlacementError> {
        match self.scatter(list, offset, payload, ends_message) {
            Ok(()) => Ok(()),
            Err(error) => Err(PlacementError::Recv(wqe_status(error)?)),
        }
    }
}
