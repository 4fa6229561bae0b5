//! What the transport does on an ODP page fault, and once the driver has resolved it.
//!
//! The requester stops, and the responder answers with an RNR NAK. UC and UD have no NAKs, so their
//! packets wait on chip. Afterwards the access is simply tried again.

use std::collections::BTreeMap;

use vhca_abi::{
    cqe::CqeStatus,
    ids::{Psn, QpNumber},
    qp::QpState,
};
use vhca_wire::{Headers, Operation};

use super::{context::Flag, qp::Qp, responder::RequestError};
use crate::{
    bus::Payload, fatal::Fatal, link::TxClass, memory::Stage, observe::DropCause, wq::QpError,
};

/// The most packets that wait for one QP.
const HELD_BY_QP: usize = 256;
/// The most packets that wait for all QPs together.
const HELD_BY_ALL: usize = 4096;

/// The UC and UD packets that wait for a page, with copies of their payloads.
#[derive(Default)]
pub(super) struct HeldPackets {
    by_qp: BTreeMap<u32, Vec<(Headers, Vec<u8>)>>,
    count: usize,
}

impl HeldPackets {
    /// Takes the packets of `qp`, oldest first.
    pub(super) fn release(&mut self, qp: QpNumber) -> Vec<(Headers, Vec<u8>)> {
        let packets = self.by_qp.remove(&qp.0).unwrap_or_default();
        self.count -= packets.len();
        packets
    }
}

impl Qp<'_, '_> {
    /// Stops the send queue for a page fault, or fails the WQE if the driver has refused the page.
    #[cold]
    pub(super) fn requester_page_fault(&mut self, stage: Stage, psn: Psn) -> Result<(), QpError> {
        if let Err(cause) = self.placement().raise_page_fault(stage, psn.0) {
            return Err(self.queues().send_error(CqeStatus::LOCAL_PROTECTION, &cause));
        }
        self.context.flags.replace(Flag::PageWait, true);
        Ok(())
    }

    /// Raises the page fault of a request, and returns what the request is rejected with.
    #[cold]
    pub(super) fn responder_page_fault(&mut self, request: Operation) -> RequestError {
        let psn = self.context.responder.expected_psn;
        let Err(cause) = self.placement().raise_page_fault(Stage::Responder, psn.0) else {
            return RequestError::NotReady;
        };
        if let Operation::Send { .. } = request {
            self.queues().note_cause(&format!("in the receive, {cause}"));
            return RequestError::Recv(CqeStatus::LOCAL_PROTECTION);
        }
        self.queues().note_cause(&cause);
        RequestError::Rkey
    }

    /// Keeps a UC or UD packet until the responder's page is mapped. Later packets queue behind it.
    #[cold]
    pub(super) fn hold_packet(&mut self, headers: &Headers, payload: Payload<'_>) {
        self.context.flags.replace(Flag::HoldsPackets, true);
        let number = self.number.0;
        let HeldPackets { by_qp, count } = &mut self.unit_mut().held_packets;
        let packets = by_qp.entry(number).or_default();
        if packets.len() < HELD_BY_QP && *count < HELD_BY_ALL {
            packets.push((*headers, payload.to_vec()));
            *count += 1;
        } else {
            self.drop_packets(DropCause::PageFault, 1);
            let cause = "too many packets wait for an ODP page fault to be resolved";
            self.explain_drop(headers, cause, |_| cause.into());
        }
    }

    /// Lets the stage go on whose page fault the driver has answered.
    pub(crate) fn resume(&mut self, stage: Stage) -> Result<(), Fatal> {
        self.schedule(TxClass::Latency);
        match stage {
            Stage::Requester | Stage::Completer => {
                self.context.flags.replace(Flag::PageWait, false);
                if !self.context.flags.has(Flag::RnrWait) && self.context.is_connected() {
                    self.restart_ack_timer();
                }
            }
            Stage::Responder => self.take_held_packets()?,
            Stage::Responses => self.context.responder.unstall(),
        }
        Ok(())
    }

    fn take_held_packets(&mut self) -> Result<(), Fatal> {
        self.context.flags.replace(Flag::HoldsPackets, false);
        let number = self.number;
        for (headers, payload) in self.unit_mut().held_packets.release(number) {
            if self.state() == QpState::ERROR {
                self.drop_packets(DropCause::NoQp, 1);
            } else {
                let outcome = self.take_packet(&headers, payload.as_slice().into());
                self.settle(outcome)?;
            }
        }
        Ok(())
    }
}
