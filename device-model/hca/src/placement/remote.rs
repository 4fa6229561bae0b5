//! A peer's access to memory by rkey: RDMA WRITE and READ, atomics and FLUSH.
//!
//! `target` is the whole buffer that the request names, with the rkey in its `key`. Each call checks
//! all of it, so a WRITE that would run out of its MR writes nothing. An empty READ or WRITE needs no
//! valid rkey (IBTA C9-88).

use std::{
    slice,
    sync::atomic::{Ordering, fence},
};

use vhca_abi::{ids::PdNumber, memory::Access, wqe::Sge};
use vhca_wire::{AtomicOperation, Span};

use super::{Placement, PlacementError, wqe_status};
use crate::{
    bus::{Payload, PayloadSink},
    memory::{AccessError, RecentPage, SgList},
    wq::QpError,
};

impl<'m> Placement<'_, 'm> {
    /// Copies a part of an RDMA WRITE to `offset` in `target`.
    #[inline(always)]
    pub(crate) fn rdma_write(
        &mut self,
        target: Sge,
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), PlacementError> {
        let list = self.sg_list(slice::from_ref(&target), Access::REMOTE_WRITE);
        self.scatter(list, offset, payload, ends_message).map_err(rkey_error)
    }

    /// Copies a whole RDMA WRITE at once, for a QP that the adversary leaves alone.
    #[inline(always)]
    pub(crate) fn rdma_write_only(
        &mut self,
        target: Sge,
        payload: Payload<'_>,
        recent: &mut RecentPage,
    ) -> Result<(), PlacementError> {
        let list = self.sg_list(slice::from_ref(&target), Access::REMOTE_WRITE);
        self.memory.scatter(self.env, list, 0, payload, true, recent).map_err(rkey_error)
    }

    /// Checks the rkey of an RDMA READ, whose response follows later.
    #[inline]
    pub(crate) fn check_rkey_for_read(&mut self, target: Sge) -> Result<(), PlacementError> {
        if target.length == 0 {
            return Ok(());
        }
        let list = self.sg_list(&[], Access::REMOTE_READ);
        self.memory.check(self.env, list, &target).map_err(rkey_error)
    }

    /// Hands `sink` the memory behind `span` of an RDMA READ that was accepted in `pd`. The rkey is
    /// checked again, since software may have invalidated it meanwhile.
    #[inline(always)]
    pub(crate) fn rdma_read(
        &mut self,
        target: Sge,
        pd: PdNumber,
        span: Span,
        sink: &mut impl PayloadSink<'m>,
    ) -> Result<(), PlacementError> {
        let list = SgList { pd, ..self.sg_list(slice::from_ref(&target), Access::REMOTE_READ) };
        self.memory
            .gather(self.env, list, span, &mut RecentPage::default(), sink)
            .map_err(rkey_error)
    }

    /// Says why [`Placement::rdma_read`] has failed.
    pub(crate) fn explain_read(&self, target: Sge, pd: PdNumber) -> String {
        let list = SgList { pd, ..self.sg_list(slice::from_ref(&target), Access::REMOTE_READ) };
        self.explain_list(list, u32::MAX)
    }

    /// Runs an atomic on the aligned word `target`. Returns the value that was there.
    pub(crate) fn atomic(
        &mut self,
        target: Sge,
        operation: AtomicOperation,
    ) -> Result<u64, PlacementError> {
        let list = self.sg_list(slice::from_ref(&target), Access::REMOTE_ATOMIC);
        self.memory.land_payload(self.env)?;
        self.memory.atomic(self.env, list, operation).map_err(rkey_error)
    }

    /// Stores the word of an atomic WRITE. Returns false if `target` is not aligned on the bus.
    pub(crate) fn atomic_write(
        &mut self,
        target: Sge,
        payload: Payload<'_>,
    ) -> Result<bool, PlacementError> {
        let list = self.sg_list(slice::from_ref(&target), Access::REMOTE_WRITE);
        self.memory.land_payload(self.env)?;
        self.memory.store_word(self.env, list, payload).map_err(rkey_error)
    }

    /// Makes earlier WRITEs to `target`, or to its whole MR, visible. Unless the adversary holds one
    /// back, this is a check and a fence. The inner error says why the rkey does not allow the FLUSH.
    pub(crate) fn flush(
        &mut self,
        mut target: Sge,
        is_whole_mr: bool,
    ) -> Result<Result<(), String>, QpError> {
        if is_whole_mr {
            let mr = self.memory.mkeys.get(self.env, target.key.index())?;
            target = Sge { address: mr.map_or(0, |mr| mr.address), length: 0, ..target };
        }
        let list = self.sg_list(&[], Access::FLUSH);
        if let Err(error) = self.memory.check(self.env, list, &target) {
            wqe_status(error)?;
            return Ok(Err(self.memory.explain_sge(self.env, list, &target).unwrap_or_default()));
        }
        self.memory.land_payload(self.env)?;
        fence(Ordering::SeqCst);
        Ok(Ok(()))
    }
}

#[cold]
fn rkey_error(error: AccessError) -> PlacementError {
    wqe_status(error).map_or_else(PlacementError::Qp, |_| PlacementError::Rkey)
}
