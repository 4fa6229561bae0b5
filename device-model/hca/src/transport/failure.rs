//! How a QP fails: the CQE or asynchronous event that says why, and the flush that follows.

use vhca_abi::{
    cqe::CqeStatus,
    event::EventKind,
    ids::CqNumber,
    qp::{QpState, Transport},
};

use super::{context::Flag, qp::Qp};
use crate::{fatal::Fatal, link::TxClass, observe::Event, wq::QpError};

impl Qp<'_, '_> {
    /// Fails the QP if a piece of work has ended with an error.
    #[inline]
    pub(crate) fn settle(&mut self, outcome: Result<(), QpError>) -> Result<(), Fatal> {
        outcome.or_else(|error| self.fail(error))
    }

    #[cold]
    fn fail(&mut self, error: QpError) -> Result<(), Fatal> {
        if let QpError::Fatal(fatal) = error {
            return Err(fatal);
        }
        if self.state() == QpState::ERROR {
            return Ok(());
        }
        self.log_failure(error);
        self.env.emit(Event::QpFailed);
        if let QpError::Send(status) = error
            && !self.transport().is_reliable()
        {
            self.context.attributes.state = QpState::SQE;
            self.context.flags.replace(Flag::Draining, false);
            let outcome = self.fail_oldest_send(status).and_then(|()| self.flush_sends());
            return self.settle(outcome);
        }
        // Software that sees the CQE, and then posts a receive, must already find the error flag set.
        self.mark_error()?;
        let reported = match error {
            QpError::Send(status) => self.fail_oldest_send(status),
            QpError::Recv(status) => self.queues().fail_recv(status),
            _ => Err(error),
        };
        match reported {
            Ok(()) => {}
            Err(QpError::Fatal(fatal)) => return Err(fatal),
            Err(QpError::Async(kind)) => self.raise(kind),
            Err(_) => self.raise(EventKind::QP_FATAL),
        }
        self.finish_error()
    }

    /// Enters the error state because software has asked for it. Every disconnect does that, so it
    /// is no error, whatever it flushes.
    pub(crate) fn enter_error(&mut self) -> Result<(), Fatal> {
        self.mark_error()?;
        self.finish_error()
    }

    /// Fails the QP, since a CQE that the adversary had held back has found its CQ full.
    pub(crate) fn fail_by_overrun(&mut self, cq: CqNumber) -> Result<(), Fatal> {
        self.fail(QpError::CqOverrun(cq))
    }

    /// Fails the QP with an asynchronous event, because a fault rule has fired.
    pub(crate) fn fail_by_rule(&mut self, event: EventKind) -> Result<(), Fatal> {
        self.queues().note_cause("a fault rule fired");
        self.fail(QpError::Async(event))
    }

    fn mark_error(&mut self) -> Result<(), Fatal> {
        // Software may reuse the buffer of a flushed WQE at once.
        self.env.recall_leases();
        self.context.attributes.state = QpState::ERROR;
        self.context.flags.replace(Flag::Draining, false);
        self.set_timer(None);
        if self.transport() == Transport::IWARP {
            // The RNIC then finds the QP failed, and closes its connection.
            self.schedule(TxClass::Ack);
        }
        self.queues().set_error_flag()
    }

    fn finish_error(&mut self) -> Result<(), Fatal> {
        self.flush()?;
        if self.context.wq.uses_srq() {
            self.raise(EventKind::LAST_WQE);
        }
        Ok(())
    }

    /// Completes every WQE with `FLUSHED`: first the send queue's, and then the receive queue's.
    pub(super) fn flush(&mut self) -> Result<(), Fatal> {
        for outcome in [self.flush_sends(), self.queues().flush_recvs()] {
            if let Err(QpError::Fatal(fatal)) = outcome {
                return Err(fatal);
            }
        }
        Ok(())
    }

    pub(super) fn flush_sends(&mut self) -> Result<(), QpError> {
        while self.context.wq.sq.head != self.context.wq.sq.producer {
            self.fail_oldest_send(CqeStatus::FLUSHED)?;
        }
        Ok(())
    }

    fn fail_oldest_send(&mut self, status: CqeStatus) -> Result<(), QpError> {
        if self.context.wq.sq.head == self.context.wq.sq.producer {
            return Err(QpError::Async(EventKind::QP_FATAL));
        }
        let header = self.queues().oldest_header()?;
        self.complete_send(&header, status)
    }
}
