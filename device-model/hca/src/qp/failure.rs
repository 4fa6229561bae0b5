//! How a QP fails: who is told why, and the flush that follows.

use std::sync::atomic::{Ordering, fence};

use vhca_abi::{
    cqe::{Cqe, CqeOpcode, CqeStatus},
    event::EventKind,
    qp::QpState,
};
use vhca_faults::Purpose;
use zerocopy::IntoBytes;

use super::{Qp, context::Flag};
use crate::{
    fatal::Fatal,
    memory::AccessError,
    observe::{error_log::Object, event::Event},
};

/// What ends a QP's work. Every one but `Absent` and `Fatal` puts the QP into the error state, except
/// that a failed send stops only the send queue of a UC or UD QP.
#[derive(Clone, Copy, Debug)]
pub(super) enum QpError {
    /// The oldest send WQE fails with this status.
    Send(CqeStatus),
    /// The oldest receive WQE fails with this status.
    Recv(CqeStatus),
    /// No WQE is to blame, so software gets this event.
    Event(EventKind),
    /// A CQE had no room.
    CqOverrun,
    /// A page is not there. Whoever moves data acts on this, so it fails no QP.
    Absent,
    Fatal(Fatal),
}

impl From<Fatal> for QpError {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

impl AccessError {
    /// The status of the WQE whose own list was refused.
    pub(super) fn status(self) -> Result<CqeStatus, QpError> {
        match self {
            Self::Protection => Ok(CqeStatus::LOCAL_PROTECTION),
            Self::Length => Ok(CqeStatus::LOCAL_LENGTH),
            Self::Absent => Err(QpError::Absent),
            Self::Fatal(fatal) => Err(fatal.into()),
        }
    }

    /// The failure of the send WQE whose list was refused.
    pub(super) fn fail_send(self) -> QpError {
        self.status().map_or_else(|stop| stop, QpError::Send)
    }
}

impl Qp<'_, '_> {
    /// Acts on the outcome of a piece of work.
    #[inline]
    pub(super) fn settle(&mut self, outcome: Result<(), QpError>) -> Result<(), Fatal> {
        outcome.or_else(|stop| self.fail(stop))
    }

    #[cold]
    fn fail(&mut self, stop: QpError) -> Result<(), Fatal> {
        if let QpError::Fatal(fatal) = stop {
            return Err(fatal);
        }
        if self.state() == QpState::ERROR {
            return Ok(());
        }
        self.explain_failure(stop);
        self.env.emit(Event::QpFailed);
        if let QpError::Send(status) = stop
            && !self.is_reliable()
        {
            self.context.attributes.state = QpState::SQE;
            self.context.flags.replace(Flag::Draining, false);
            let outcome = self.fail_oldest_send(status).and_then(|()| self.flush_sends());
            return self.settle(outcome);
        }
        // Software that sees the CQE, and then posts a receive, must already find the flag set.
        self.mark_error()?;
        let reported = match stop {
            QpError::Send(status) => self.fail_oldest_send(status),
            QpError::Recv(status) => self.fail_oldest_recv(status),
            _ => Err(stop),
        };
        match reported {
            Ok(()) => {}
            Err(QpError::Fatal(fatal)) => return Err(fatal),
            Err(QpError::Event(kind)) => self.raise(kind),
            Err(_) => self.raise(EventKind::QP_FATAL),
        }
        self.finish_error()
    }

    /// Enters the error state because software asked for it.
    pub(super) fn enter_error(&mut self) -> Result<(), Fatal> {
        let env = self.env;
        let flushed = || env.counters().errors.flushed_wqes.get();
        let before = flushed();
        self.mark_error()?;
        self.finish_error()?;
        if flushed() > before {
            let text = format!(
                "software moved it to the error state, which flushed {} requests",
                flushed() - before
            );
            self.env.error(Object::Qp(self.number.0), &text);
        }
        Ok(())
    }

    pub(crate) fn fail_by_rule(&mut self, event: EventKind) -> Result<(), Fatal> {
        self.note_cause("a fault rule raised it".into());
        self.fail(QpError::Event(event))
    }

    fn finish_error(&mut self) -> Result<(), Fatal> {
        self.flush()?;
        if self.context.uses_srq() {
            self.raise(EventKind::LAST_WQE);
        }
        Ok(())
    }

    fn mark_error(&mut self) -> Result<(), Fatal> {
        self.context.attributes.state = QpState::ERROR;
        self.context.flags.replace(Flag::Draining, false);
        self.units.timers.set(self.number.0, None);
        if !self.context.has_recv_queue() {
            return Ok(());
        }
        let offset = self.context.shape.error_flag_offset();
        let flag = self.units.memory.mtt.address(self.env, &self.context.buffer, offset)?;
        self.env.publish(Purpose::Record, flag, 1u64.as_bytes())?;
        // Pairs with the fence in `RecvQueue::announce`.
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// Completes every WQE with `FLUSHED`: the send queue's, then the receive queue's. Of an
    /// SRQ's, only one that the QP has begun to fill is flushed.
    pub(super) fn flush(&mut self) -> Result<(), Fatal> {
        for outcome in [self.flush_sends(), self.flush_recvs()] {
            if let Err(QpError::Fatal(fatal)) = outcome {
                return Err(fatal);
            }
        }
        Ok(())
    }

    pub(super) fn flush_sends(&mut self) -> Result<(), QpError> {
        while self.context.requester.unacknowledged.line != self.context.requester.producer {
            self.fail_oldest_send(CqeStatus::FLUSHED)?;
        }
        Ok(())
    }

    fn flush_recvs(&mut self) -> Result<(), QpError> {
        let receives = if self.context.has_recv_queue() {
            // A receive that is posted after this look at the count brings a doorbell of its own.
            self.count_recvs()?
        } else {
            self.context.flags.has(Flag::HoldsShared).into()
        };
        for _ in 0..receives {
            self.fail_oldest_recv(CqeStatus::FLUSHED)?;
        }
        Ok(())
    }

    fn fail_oldest_send(&mut self, status: CqeStatus) -> Result<(), QpError> {
        let oldest = self.context.requester.unacknowledged.line;
        if oldest == self.context.requester.producer {
            return Err(QpError::Event(EventKind::QP_FATAL));
        }
        let header = self.send_header(oldest)?;
        self.complete_send(&header, status)
    }

    fn fail_oldest_recv(&mut self, status: CqeStatus) -> Result<(), QpError> {
        self.complete_recv(Cqe { opcode: CqeOpcode::RECV, status, ..Cqe::default() })
    }
}
