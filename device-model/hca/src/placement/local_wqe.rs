//! Changing mkeys for a QP: the send WQEs that send nothing, and SEND with Invalidate.

use vhca_abi::{
    cqe::CqeStatus,
    ids::Mkey,
    wqe::{SendHeader, SendOpcode},
};

use super::{Placement, PlacementError};
use crate::{
    memory::{Binder, MwError},
    wq::{QpError, SendWqe},
};

impl Placement<'_, '_> {
    /// Runs a bind, a fast registration or a local invalidate.
    pub(crate) fn run_local_wqe(&mut self, wqe: &SendWqe) -> Result<(), QpError> {
        let SendHeader { opcode, remote_key: mkey, remote_address: address, .. } = wqe.header;
        let binder = self.binder();
        // A READ response must not show what software writes after it has revoked the rkey.
        if opcode != SendOpcode::REGISTER {
            self.env.recall_leases();
        }
        let outcome = match opcode {
            SendOpcode::BIND => self.memory.bind(self.env, binder, mkey, address, &wqe.segment()),
            SendOpcode::REGISTER if !self.context.is_privileged() => {
                let cause = "only a privileged QP may post a fast registration";
                return Err(self.work_queues().send_error(CqeStatus::LOCAL_QP_OPERATION, cause));
            }
            SendOpcode::REGISTER => {
                self.memory.fast_register(self.env, binder, mkey, address, &wqe.segment())
            }
            SendOpcode::INVALIDATE => self.memory.invalidate(self.env, binder, mkey),
            _ => return Err(QpError::Send(CqeStatus::LOCAL_QP_OPERATION)),
        };
        outcome.map_err(|error| self.window_error(error))
    }

    /// Invalidates the MR in which a READ has placed its data.
    pub(crate) fn invalidate_sink(&mut self, lkey: Mkey) -> Result<(), QpError> {
        self.memory
            .invalidate(self.env, self.binder(), lkey)
            .map_err(|error| self.window_error(error))
    }

    fn window_error(&mut self, error: MwError) -> QpError {
        match error {
            MwError::Refused(cause) => {
                self.work_queues().send_error(CqeStatus::WINDOW_ERROR, &cause)
            }
            MwError::Fatal(fatal) => fatal.into(),
        }
    }

    /// Invalidates the rkey of a peer's SEND with Invalidate.
    pub(crate) fn invalidate_for_peer(&mut self, rkey: Mkey) -> Result<(), PlacementError> {
        self.env.recall_leases();
        self.memory.invalidate(self.env, self.binder(), rkey).map_err(|error| match error {
            MwError::Refused(cause) => {
                let cause = format!("a SEND cannot invalidate its rkey, since {cause}");
                self.work_queues().note_cause(&cause);
                PlacementError::Recv(CqeStatus::REMOTE_INVALID_REQUEST)
            }
            MwError::Fatal(fatal) => fatal.into(),
        })
    }

    fn binder(&self) -> Binder {
        Binder { qp: self.qp, pd: self.context.pd }
    }
}
