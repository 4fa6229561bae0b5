//! A QP's work queues: reading WQEs, and completing them.
//!
//! Nothing here knows of packets, PSNs or retries. A transport decides when a WQE is done, and
//! calls [`WorkQueues`] to complete it.

mod context;
mod recv_queue;
mod rendezvous;
mod send_queue;
mod send_wqe;
mod tag_matching;
mod wr_ids;

use vhca_abi::{
    cqe::{Cqe, CqeStatus},
    event::EventKind,
    ids::{CqNumber, QpNumber},
};

pub(crate) use self::{
    context::Dependencies,
    rendezvous::Rendezvous,
    send_queue::SendCompletion,
    send_wqe::{SimpleWqe, total_length},
};
pub use self::{
    context::WqContext,
    send_wqe::{SendWqe, WqeError},
    wr_ids::describe_wr_id,
};
use crate::{
    env::Env,
    fatal::Fatal,
    memory::Mtt,
    observe::{Event, Object, StrictRule},
    queues::Queues,
    time::Time,
};

/// What stops the work of a QP.
///
/// All but `PageFault` and `Fatal` put the QP into the error state, except that a failed send WQE
/// stops only the send queue of a UC or UD QP.
#[derive(Clone, Copy, Debug)]
pub(crate) enum QpError {
    /// The oldest send WQE fails with this status.
    Send(CqeStatus),
    /// The oldest receive WQE fails with this status.
    Recv(CqeStatus),
    /// No WQE is to blame, so software gets this asynchronous event.
    Async(EventKind),
    /// This CQ had no room for a CQE.
    CqOverrun(CqNumber),
    /// An ODP page is not mapped. The transport waits for the page, so this fails no QP.
    PageFault,
    Fatal(Fatal),
}

impl From<Fatal> for QpError {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

/// The work queues of one QP, with the units that they need. It lasts for one call.
pub(crate) struct WorkQueues<'a> {
    pub(crate) qp: QpNumber,
    pub(crate) context: &'a mut WqContext,
    pub(crate) shared: &'a mut Queues,
    /// Translates the queues' buffers. The work queues never touch an MR.
    pub(crate) mtt: &'a mut Mtt,
    pub(crate) env: &'a Env,
    pub(crate) now: Time,
}

impl WorkQueues<'_> {
    /// Raises an asynchronous event for the QP.
    pub(crate) fn raise(&mut self, kind: EventKind) {
        self.shared.late_cqes.is_urgent = self.env.is_adversarial;
        self.shared.eqs.raise(kind, self.qp.0);
    }

    /// Notes why the QP is about to fail, when no send WQE is to blame.
    #[cold]
    pub(crate) fn note_cause(&self, text: &str) {
        self.env.emit(Event::QpCause { qp: self.qp, status: None, text });
    }

    /// Fails the oldest send WQE, for a cause that cannot be looked up afterwards.
    #[cold]
    pub(crate) fn send_error(&self, status: CqeStatus, text: &str) -> QpError {
        self.env.emit(Event::QpCause { qp: self.qp, status: Some(status), text });
        QpError::Send(status)
    }

    /// Describes the overrun of a CQ that the QP completes to.
    pub(crate) fn explain_overrun(&self, cq: CqNumber) -> String {
        let role = match (cq == self.context.send_cq, cq == self.context.recv_cq) {
            (true, false) => "send ",
            (false, true) => "receive ",
            _ => "",
        };
        let entries = self.shared.cqs.peek(self.env, cq.0).map_or(0, |cq| cq.shape.entries());
        let entries = self.shared.late_cqes.limit_of(cq).unwrap_or(entries);
        format!("its {role}CQ {} overran ({entries} entries)", cq.0)
    }

    /// Fails the QP, since software has moved a producer index past the size of its queue.
    #[cold]
    fn bad_index(&self, text: &str) -> QpError {
        self.env.emit(Event::BadIndex);
        self.env.breach(StrictRule::DoorbellOverrun, Object::Qp(self.qp.0), text);
        self.note_cause(text);
        QpError::Async(EventKind::QP_FATAL)
    }

    #[inline(never)]
    fn write_cqe(&mut self, cq: CqNumber, cqe: Cqe) -> Result<(), QpError> {
        let cqe = Cqe { qp: self.qp, ..cqe };
        if self.env.is_adversarial && !self.context.is_privileged() {
            self.shared.late_cqes.push(self.env, self.now, cq, cqe);
            return Ok(());
        }
        let has_room = self.shared.write_cqe(self.env, self.mtt, self.now, cq, cqe)?;
        if has_room { Ok(()) } else { Err(QpError::CqOverrun(cq)) }
    }

    /// Returns a copy for an out-of-line call, so that the fast path can keep `self` in registers.
    #[inline(always)]
    fn reborrow(&mut self) -> WorkQueues<'_> {
        WorkQueues { context: self.context, shared: self.shared, mtt: self.mtt, ..*self }
    }
}
