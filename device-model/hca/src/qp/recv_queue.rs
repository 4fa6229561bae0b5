//! Receives, from the QP's own queue or from an SRQ: finding, filling and completing them.

use vhca_abi::{
    cqe::Cqe, event::EventKind, ids::PdNumber, limits::MAX_SGE, memory::Access, qp::Transport,
    wqe::Sge,
};
use zerocopy::{FromZeros, IntoBytes};

use super::{
    Qp,
    context::Flag,
    failure::QpError,
    responder::{InvalidRequest, RequestError, valid_if},
};
use crate::{device::units::Units, fatal::Fatal, link::payload::Payload, memory::mkey::SgList};

pub(super) type ScatterList = [Sge; MAX_SGE as usize];

impl Qp<'_, '_> {
    /// Whether a receive is posted. Software's count is read only when the known ones are used up.
    #[inline]
    pub(super) fn has_recv(&mut self) -> Result<bool, QpError> {
        if self.context.uses_srq() {
            return Ok(self.find_shared()?.is_some());
        }
        let responder = &self.context.responder;
        Ok(responder.recv_producer != responder.recv_consumer || self.count_recvs()? > 0)
    }

    /// Reads the receive for a message that has `length` bytes so far into `list`.
    #[inline]
    pub(super) fn take_recv<'l>(
        &mut self,
        list: &'l mut ScatterList,
        length: u32,
    ) -> Result<SgList<'l>, RequestError> {
        let (entries, pd) = if self.context.uses_srq() {
            let pd = self.find_shared()?.ok_or(RequestError::NotReady)?;
            let shared = self.context.responder.shared.list();
            list[..shared.len()].copy_from_slice(shared);
            (shared.len(), pd)
        } else if self.has_recv()? {
            let shape = self.context.shape;
            let offset = shape.recv_wqe_offset(self.context.responder.recv_consumer);
            let bytes = list[..shape.recv_sges()].as_mut_bytes();
            self.units.memory.mtt.read_wqe(self.env, &self.context.buffer, offset, bytes)?;
            (shape.recv_sges(), self.context.pd)
        } else {
            return Err(RequestError::NotReady);
        };
        let list = &list[..entries];
        // Anybody can send a datagram that is too long, so that must not cost a receive.
        let room = || list.iter().map(|sge| u64::from(sge.length)).sum::<u64>();
        valid_if(
            self.context.transport != Transport::UD || u64::from(length) <= room(),
            InvalidRequest::TooLong,
        )?;
        self.hold_shared()?;
        Ok(SgList { pd, may_overhang: true, ..self.ranges(list, Access::LOCAL_WRITE) })
    }

    /// Copies a part of a SEND to `offset` in its receive.
    #[inline]
    pub(super) fn place_in_recv(
        &mut self,
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), RequestError> {
        let mut list = ScatterList::new_zeroed();
        let ranges = self.take_recv(&mut list, offset + payload.len() as u32)?;
        self.fill_recv(ranges, offset, payload, ends_message)
    }

    /// Copies `payload` to `offset` in a receive.
    #[inline]
    pub(super) fn fill_recv(
        &mut self,
        ranges: SgList<'_>,
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), RequestError> {
        match self.units.memory.scatter(self.env, ranges, offset, payload, ends_message) {
            Ok(()) => Ok(()),
            Err(refusal) => Err(RequestError::Recv(refusal.status()?)),
        }
    }

    /// Reads software's count, and returns how many receives are posted.
    pub(super) fn count_recvs(&mut self) -> Result<u32, QpError> {
        let shape = self.context.shape;
        let record = self.units.memory.mtt.address(
            self.env,
            &self.context.buffer,
            shape.recv_producer_offset(),
        )?;
        let producer = self.env.read_index(record)?;
        let posted = producer.wrapping_sub(self.context.responder.recv_consumer);
        if posted > shape.recv_wqes() {
            return Err(self.refuse_recv_count(producer));
        }
        self.context.responder.recv_producer = producer;
        Ok(posted)
    }

    /// Completes the oldest receive.
    #[inline]
    pub(super) fn complete_recv(&mut self, cqe: Cqe) -> Result<(), QpError> {
        if self.context.uses_srq() {
            return self.complete_shared(cqe);
        }
        let responder = &mut self.context.responder;
        let wqe_index = responder.recv_consumer;
        if wqe_index == responder.recv_producer {
            return Err(QpError::Event(EventKind::QP_FATAL));
        }
        responder.recv_consumer = wqe_index.wrapping_add(1);
        self.write_cqe(self.context.recv_cq, Cqe { tag: self.context.recv_tag, wqe_index, ..cqe })
    }

    /// Copies the SRQ's oldest WQE, unless the QP holds one. Returns its domain, if there is a WQE.
    #[inline]
    fn find_shared(&mut self) -> Result<Option<PdNumber>, QpError> {
        let Units { srqs, memory, events, .. } = self.units;
        let srq = srqs.get_mut(self.env, self.context.srq.0)?.ok_or(Fatal::Icm)?;
        let wqe = &mut self.context.responder.shared;
        if self.context.flags.has(Flag::HoldsShared)
            || srq.peek(self.env, &mut memory.mtt, events, wqe)?
        {
            Ok(Some(srq.pd))
        } else if srq.has_failed() {
            self.note_cause(format!(
                "it needs a receive from SRQ {}, which has failed",
                self.context.srq.0
            ));
            Err(QpError::Event(EventKind::QP_FATAL))
        } else {
            Ok(None)
        }
    }

    /// Takes the WQE that has just been found out of the SRQ, if the QP uses one.
    #[inline]
    pub(super) fn hold_shared(&mut self) -> Result<(), Fatal> {
        if self.context.uses_srq() && !self.context.flags.replace(Flag::HoldsShared, true) {
            let Units { srqs, events, .. } = self.units;
            srqs.get_mut(self.env, self.context.srq.0)?.ok_or(Fatal::Icm)?.pop(events);
        }
        Ok(())
    }

    #[inline]
    fn complete_shared(&mut self, cqe: Cqe) -> Result<(), QpError> {
        self.hold_shared()?;
        self.context.flags.replace(Flag::HoldsShared, false);
        let wqe = &self.context.responder.shared;
        let srq = self.units.srqs.get(self.env, self.context.srq.0)?;
        // Nothing keeps an XRC SRQ from being destroyed in the middle of a message.
        let Some(srq) = srq.filter(|srq| srq.serial == wqe.serial) else {
            return Ok(());
        };
        let (cq, tag) = match srq.own_cq() {
            Some(cq) => (cq, srq.tag),
            None => (self.context.recv_cq, self.context.recv_tag),
        };
        let cqe = Cqe { tag, wqe_index: wqe.index, id: wqe.id(), ..cqe };
        let cqe = if self.context.matches_tags() { self.finish_with_tags(cqe)? } else { cqe };
        self.write_cqe(cq, cqe)
    }
}
