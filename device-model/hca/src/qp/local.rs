//! Send WQEs that send nothing: binds, registrations and invalidations.
//!
//! One runs only when it is the oldest WQE, so it is done once whatever is retried, and after all
//! that was posted before it. It runs at the start of a turn, when no packet refers to a window.

use vhca_abi::{cqe::CqeStatus, wqe::SendOpcode};

use super::{Qp, context::Flag, failure::QpError, send_wqe::SendWqe};
use crate::{
    link::scheduler::TxClass,
    memory::mw::{Binder, MwError},
};

/// The most that one turn does.
const TURN_WQES: usize = 32;

impl Qp<'_, '_> {
    /// Notes that the next WQE is local.
    pub(super) fn await_local_wqe(&mut self) {
        let requester = &self.context.requester;
        if requester.next.line == requester.unacknowledged.line {
            self.context.flags.replace(Flag::LocalDue, true);
            self.schedule(TxClass::Latency);
        } else {
            self.context.flags.replace(Flag::Blocked, true);
        }
    }

    #[inline]
    pub(super) fn run_local_wqes(&mut self) -> Result<(), QpError> {
        if self.context.flags.replace(Flag::LocalDue, false) {
            self.run_oldest_wqes()
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(super) fn binder(&self) -> Binder {
        Binder { qp: self.number, pd: self.context.pd }
    }

    fn run_oldest_wqes(&mut self) -> Result<(), QpError> {
        let mut wqe = SendWqe::empty();
        for _ in 0..TURN_WQES {
            let line = self.context.requester.next.line;
            if !self.has_request() || line != self.context.requester.unacknowledged.line {
                break;
            }
            self.read_send_wqe(line, &mut wqe)?;
            let (header, binder, memory) = (wqe.header, self.binder(), &mut self.units.memory);
            let outcome = match header.opcode {
                SendOpcode::BIND => memory.bind(
                    self.env,
                    binder,
                    header.remote_key,
                    header.remote_address,
                    &wqe.segment(),
                ),
                SendOpcode::REGISTER if self.context.privileged == 0 => {
                    return Err(self.blame_send(
                        CqeStatus::LOCAL_QP_OPERATION,
                        "only a privileged QP may register memory".into(),
                    ));
                }
                SendOpcode::REGISTER => memory.register(
                    self.env,
                    binder,
                    header.remote_key,
                    header.remote_address,
                    &wqe.segment(),
                ),
                SendOpcode::INVALIDATE => memory.invalidate(self.env, binder, header.remote_key),
                _ => break,
            };
            match outcome {
                Ok(()) => {}
                Err(MwError::Because(cause)) => {
                    return Err(self.blame_send(CqeStatus::WINDOW_ERROR, cause));
                }
                Err(MwError::Fatal(fatal)) => return Err(fatal.into()),
            }
            self.complete_send(&header, CqeStatus::SUCCESS)?;
        }
        Ok(())
    }
}
