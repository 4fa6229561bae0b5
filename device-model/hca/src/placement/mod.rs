//! Data placement: moving a QP's payload to and from registered memory.
//!
//! A transport has parsed a packet, and says where its payload belongs: in a send WQE's SGEs, in
//! the buffer that an rkey names, or in the oldest receive WQE. Nothing here knows of PSNs or NAKs.

mod local_wqe;
mod receive;
mod remote;

use vhca_abi::{
    command::PageFault,
    cqe::CqeStatus,
    event::EventKind,
    ids::{PdNumber, QpNumber},
    memory::Access,
    wqe::Sge,
};
use vhca_wire::Span;

use crate::{
    bus::{Payload, PayloadSink},
    env::Env,
    fatal::Fatal,
    memory::{AccessError, KeyCheck, Memory, RecentPage, SgList, Stage, Verdict, Walk},
    names::access_names,
    observe::Event,
    queues::Queues,
    time::Time,
    wq::{QpError, WorkQueues, WqContext},
};

/// Why the responder could not place or read the payload of a request.
pub(crate) enum PlacementError {
    /// No receive WQE is posted.
    NoRecvWqe,
    /// A datagram is longer than the receive WQE, which stays posted.
    DatagramTooLong,
    /// The rkey does not allow the access.
    Rkey,
    /// The oldest receive WQE cannot take the payload, and fails with this status.
    Recv(CqeStatus),
    Qp(QpError),
}

impl<E: Into<QpError>> From<E> for PlacementError {
    fn from(error: E) -> Self {
        Self::Qp(error.into())
    }
}

/// The memory that one QP may use, and its receive queue. It lasts for one call.
pub(crate) struct Placement<'a, 'm> {
    pub(crate) qp: QpNumber,
    pub(crate) context: &'a mut WqContext,
    pub(crate) queues: &'a mut Queues,
    pub(crate) memory: &'a mut Memory,
    pub(crate) env: &'m Env,
    pub(crate) now: Time,
}

impl<'a, 'm> Placement<'a, 'm> {
    /// Begins a run of middle packets at `offset` in `sges`, whose keys must be of `pd` and give
    /// `access`. Returns `None` if the packets must take the slow path.
    #[inline(always)]
    pub(crate) fn walk(
        self,
        sges: &[Sge],
        offset: u32,
        pd: PdNumber,
        access: Access,
    ) -> Result<Option<Walk<'a, 'm>>, Fatal> {
        let list = SgList { pd, ..self.sg_list(sges, access) };
        let writes = access == Access::LOCAL_WRITE || access == Access::REMOTE_WRITE;
        if writes && self.env.is_adversarial {
            return Ok(None);
        }
        self.memory.walk(self.env, list, offset)
    }

    /// Hands `sink` the memory behind `span` of a send WQE's SGEs, after checking their lkeys.
    #[inline(always)]
    pub(crate) fn gather(
        &mut self,
        sges: &[Sge],
        span: Span,
        recent: &mut RecentPage,
        sink: &mut impl PayloadSink<'m>,
    ) -> Result<(), QpError> {
        let list = self.sg_list(sges, Access::NONE);
        self.memory.gather(self.env, list, span, recent, sink).map_err(send_error)
    }

    /// Copies a response to `offset` in the SGEs of a READ or an atomic, after checking their lkeys.
    #[inline(always)]
    pub(crate) fn place_response(
        &mut self,
        sges: &[Sge],
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), QpError> {
        let list = self.sg_list(sges, Access::LOCAL_WRITE);
        self.scatter(list, offset, payload, ends_message).map_err(send_error)
    }

    /// Checks the lkey of a READ's one SGE, which on iWARP the peer writes by a tagged message.
    pub(crate) fn check_sink(&mut self, sink: Sge) -> Result<(), QpError> {
        let list = self.sg_list(&[], Access::LOCAL_WRITE);
        self.memory.check(self.env, list, &sink).map_err(send_error)?;
        let mr = self.memory.mkeys.get(self.env, sink.key.index())?;
        if mr.is_some_and(|mr| mr.access.contains(Access::REMOTE_WRITE)) {
            return Ok(());
        }
        let cause = format!(
            "the MR of lkey {:#x} lacks {}, which iWARP needs for the sink of a READ, though InfiniBand does not",
            sink.key.0,
            access_names(Access::REMOTE_WRITE)
        );
        Err(self.work_queues().send_error(CqeStatus::LOCAL_PROTECTION, &cause))
    }

    /// Returns the first check that an rkey fails for `target`.
    pub(crate) fn failed_check(&self, target: Sge, access: Access) -> Option<KeyCheck> {
        self.memory.failed_check(self.env, self.sg_list(&[], access), &target)
    }

    /// Raises the ODP page fault of the access that has just failed, and makes `stage` wait for it.
    ///
    /// `packet` is the transport's sequence number of the packet that needs the page. If the driver
    /// has refused the page for that packet already, this returns the cause of the failure.
    #[cold]
    pub(crate) fn raise_page_fault(&mut self, stage: Stage, packet: u32) -> Result<(), String> {
        match self.memory.odp.add_fault(self.qp, stage, packet) {
            Verdict::Raise => {
                self.env.emit(Event::PageFault);
                self.work_queues().raise(EventKind::PAGE_FAULT);
                Ok(())
            }
            Verdict::Wait => Ok(()),
            Verdict::Fail => {
                let PageFault { key, page, write, .. } = self.memory.odp.latest;
                let mr = self.memory.mkeys.peek(self.env, key.index());
                Err(format!(
                    "the page at {:#x} of the ODP MR {:#x} is not mapped for {}",
                    mr.map_or(0, |mr| mr.address_of_page(page)),
                    key.0,
                    if write == 0 { "reading" } else { "writing" }
                ))
            }
        }
    }

    /// Drops the QP's page faults and its half-received message, before a reset or its destruction.
    pub(crate) fn abandon(&mut self) {
        self.memory.odp.forget(self.qp);
        self.work_queues().abandon_match();
    }

    /// Says which check of an lkey or rkey fails for `sges`. The data path reports only that one has.
    pub(crate) fn explain(&self, sges: &[Sge], access: Access) -> String {
        self.explain_list(self.sg_list(sges, access), u32::MAX)
    }

    fn explain_list(&self, list: SgList<'_>, length: u32) -> String {
        // Software may rewrite a WQE, or replace an MR, after the device has taken its copy.
        self.memory
            .explain(self.env, list, length)
            .unwrap_or("the WQE or its MR has changed since the check failed".into())
    }

    #[inline(always)]
    pub(crate) fn work_queues(&mut self) -> WorkQueues<'_> {
        let Self { qp, env, now, .. } = *self;
        WorkQueues {
            qp,
            context: self.context,
            shared: self.queues,
            mtt: &mut self.memory.mtt,
            env,
            now,
        }
    }

    #[inline(always)]
    fn sg_list<'l>(&self, sges: &'l [Sge], access: Access) -> SgList<'l> {
        SgList { sges, qp: self.qp, pd: self.context.pd, access, recv_index: None }
    }

    #[inline(always)]
    fn scatter(
        &mut self,
        list: SgList<'_>,
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), AccessError> {
        if self.env.is_adversarial && !self.context.is_privileged() {
            // The copy is made here, so that the common case keeps both in registers.
            self.memory.scatter_late(self.env, self.now, &(list, payload), offset, ends_message)
        } else {
            self.memory.scatter(
                self.env,
                list,
                offset,
                payload,
                ends_message,
                &mut RecentPage::default(),
            )
        }
    }
}

/// Returns the status of a WQE whose own SGEs failed, unless the WQE is not to blame.
fn wqe_status(error: AccessError) -> Result<CqeStatus, QpError> {
    match error {
        AccessError::Protection => Ok(CqeStatus::LOCAL_PROTECTION),
        AccessError::Length => Ok(CqeStatus::LOCAL_LENGTH),
        AccessError::PageFault => Err(QpError::PageFault),
        AccessError::Fatal(fatal) => Err(fatal.into()),
    }
}

#[cold]
fn send_error(error: AccessError) -> QpError {
    wqe_status(error).map_or_else(|other| other, QpError::Send)
}
