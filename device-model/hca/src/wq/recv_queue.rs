//! Receive WQEs, from the QP's own queue or from an SRQ: finding, taking and completing them.

use std::sync::atomic::{Ordering, fence};

use vhca_abi::{
    cqe::{Cqe, CqeOpcode, CqeStatus},
    event::EventKind,
    ids::{PdNumber, SrqNumber},
    limits::MAX_SGE,
    wqe::Sge,
};
use vhca_faults::Purpose;
use zerocopy::IntoBytes;

use super::{QpError, WorkQueues, context::WqContext};
use crate::{fatal::Fatal, queues::Queues};

impl WorkQueues<'_> {
    /// Returns whether a receive WQE is posted. Software's producer index is read only when the
    /// known WQEs are used up.
    #[inline]
    pub(crate) fn has_recv(&mut self) -> Result<bool, QpError> {
        if self.context.uses_srq() {
            return Ok(self.find_srq_wqe()?.is_some());
        }
        Ok(self.context.rq_producer != self.context.rq_consumer || self.count_recvs()? > 0)
    }

    /// Reads the SGEs of the oldest receive WQE into `room`, and returns them with their PD.
    #[inline]
    pub(crate) fn read_recv<'l>(
        &mut self,
        room: &'l mut [Sge; MAX_SGE as usize],
    ) -> Result<Option<(&'l [Sge], PdNumber)>, QpError> {
        if self.context.uses_srq() {
            let Some(pd) = self.find_srq_wqe()? else { return Ok(None) };
            let sges = &mut room[..self.context.srq_wqe.sges().len()];
            sges.copy_from_slice(self.context.srq_wqe.sges());
            return Ok(Some((sges, pd)));
        }
        if !self.has_recv()? {
            return Ok(None);
        }
        let WqContext { buffer, shape, rq_consumer, pd, .. } = &*self.context;
        let sges = &mut room[..shape.recv_sges()];
        let offset = shape.recv_wqe_offset(*rq_consumer);
        self.mtt.read_wqe(self.env, buffer, offset, sges.as_mut_bytes())?;
        Ok(Some((sges, *pd)))
    }

    /// Returns the SGEs and the PD of the oldest receive WQE, for an explanation.
    pub(crate) fn peek_recv(&self) -> (Vec<Sge>, PdNumber) {
        let context = &*self.context;
        if context.holds_srq_wqe() {
            let pd = self.shared.srqs.peek(self.env, context.srq.0).map(|srq| srq.pd);
            (context.srq_wqe.sges().to_vec(), pd.unwrap_or_default())
        } else {
            (context.peek_recv_wqe(self.env, context.rq_consumer).unwrap_or_default(), context.pd)
        }
    }

    /// Returns the SGEs of the receive WQE that has just been found, and may not have been taken.
    pub(crate) fn peek_next_recv(&self) -> Vec<Sge> {
        if self.context.uses_srq() {
            self.context.srq_wqe.sges().to_vec()
        } else {
            self.peek_recv().0
        }
    }

    /// Takes the WQE that has just been found out of the SRQ, if the QP uses one.
    #[inline]
    pub(crate) fn take_srq_wqe(&mut self) -> Result<(), Fatal> {
        if self.context.uses_srq() && !self.context.holds_srq_wqe() {
            self.context.holds_srq_wqe = 1;
            let Queues { srqs, eqs, .. } = self.shared;
            srqs.get_mut(self.env, self.context.srq.0)?.ok_or(Fatal::Icm)?.pop(eqs);
        }
        Ok(())
    }

    /// Makes an XRC target work for the SRQ that a request names, and in that SRQ's PD. Returns
    /// false if there is no such SRQ in the QP's XRC domain, or if it is not that of the message.
    pub(crate) fn select_srq(
        &mut self,
        number: SrqNumber,
        is_mid_message: bool,
    ) -> Result<bool, Fatal> {
        let context = &mut *self.context;
        let Some(srq) = self.shared.srqs.get(self.env, number.0)? else { return Ok(false) };
        let was_replaced = context.holds_srq_wqe() && srq.serial != context.srq_wqe.serial;
        let has_changed = was_replaced || (is_mid_message && number != context.srq);
        if has_changed || srq.xrc_domain != context.xrc_domain {
            return Ok(false);
        }
        context.srq = number;
        context.pd = srq.pd;
        Ok(true)
    }

    /// Completes the oldest receive WQE with `cqe`.
    #[inline]
    pub(crate) fn complete_recv(&mut self, cqe: Cqe) -> Result<(), QpError> {
        if self.context.uses_srq() {
            return self.complete_srq_wqe(cqe);
        }
        let wqe_index = self.context.rq_consumer;
        if wqe_index == self.context.rq_producer {
            return Err(QpError::Async(EventKind::QP_FATAL));
        }
        self.context.rq_consumer = wqe_index.wrapping_add(1);
        let cqe = Cqe { tag: self.context.recv_cookie, wqe_index, ..cqe };
        self.write_cqe(self.context.recv_cq, cqe)
    }

    /// Completes the oldest receive WQE with an error.
    pub(crate) fn fail_recv(&mut self, status: CqeStatus) -> Result<(), QpError> {
        self.complete_recv(Cqe { opcode: CqeOpcode::RECV, status, ..Cqe::default() })
    }

    /// Flushes every receive WQE. Of an SRQ's WQEs, only one that the QP has taken is flushed.
    pub(crate) fn flush_recvs(&mut self) -> Result<(), QpError> {
        let wqes = if self.context.has_recv_queue() {
            // A WQE that is posted after this read of the index brings a `FLUSH` doorbell.
            self.count_recvs()?
        } else {
            self.context.holds_srq_wqe().into()
        };
        (0..wqes).try_for_each(|_| self.fail_recv(CqeStatus::FLUSHED))
    }

    /// Sets the flag that makes software ring a `FLUSH` doorbell for each new receive WQE.
    pub(crate) fn set_error_flag(&mut self) -> Result<(), Fatal> {
        if self.context.has_recv_queue() {
            let offset = self.context.shape.error_flag_offset();
            let flag = self.mtt.address(self.env, &self.context.buffer, offset)?;
            self.env.publish(Purpose::Record, flag, 1u64.as_bytes())?;
            // Software stores its producer index, fences, and loads the flag. This is the other half.
            fence(Ordering::SeqCst);
        }
        Ok(())
    }

    /// Reads software's producer index, and returns how many receive WQEs are posted.
    fn count_recvs(&mut self) -> Result<u32, QpError> {
        let WqContext { buffer, shape, rq_consumer: taken, .. } = &*self.context;
        let record = self.mtt.address(self.env, buffer, shape.recv_producer_offset())?;
        let producer = self.env.read_index(record)?;
        let posted = producer.wrapping_sub(*taken);
        if posted > shape.recv_wqes() {
            return Err(self.bad_index(&format!(
                "the receive queue's producer index is {producer} when {taken} WQEs have been taken, and the queue holds {}",
                shape.recv_wqes()
            )));
        }
        self.context.rq_producer = producer;
        Ok(posted)
    }

    /// Copies the SRQ's oldest WQE, unless the QP holds one. Returns the SRQ's PD if there is a WQE.
    #[inline]
    fn find_srq_wqe(&mut self) -> Result<Option<PdNumber>, QpError> {
        let Queues { srqs, eqs, .. } = self.shared;
        let number = self.context.srq.0;
        let srq = srqs.get_mut(self.env, number)?.ok_or(Fatal::Icm)?;
        if self.context.holds_srq_wqe()
            || srq.copy_oldest(self.env, self.mtt, eqs, &mut self.context.srq_wqe)?
        {
            Ok(Some(srq.pd))
        } else if srq.has_failed() {
            self.note_cause(&format!("the QP needs a receive from SRQ {number}, which has failed"));
            Err(QpError::Async(EventKind::QP_FATAL))
        } else {
            Ok(None)
        }
    }

    #[inline]
    fn complete_srq_wqe(&mut self, cqe: Cqe) -> Result<(), QpError> {
        self.take_srq_wqe()?;
        self.context.holds_srq_wqe = 0;
        let wqe = &self.context.srq_wqe;
        let srq = self.shared.srqs.get(self.env, self.context.srq.0)?;
        // Nothing keeps an XRC SRQ from being destroyed in the middle of a message.
        let Some(srq) = srq.filter(|srq| srq.serial == wqe.serial) else {
            return Ok(());
        };
        let (cq, tag) = match srq.own_cq() {
            Some(cq) => (cq, srq.cookie),
            None => (self.context.recv_cq, self.context.recv_cookie),
        };
        let cqe = Cqe { tag, wqe_index: wqe.index, id: wqe.id(), ..cqe };
        let cqe = if self.context.matches_tags() { self.tag_matching_cqe(cqe)? } else { cqe };
        self.write_cqe(cq, cqe)
    }
}
