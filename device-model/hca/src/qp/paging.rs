//! What a QP does when a page is absent, and when the driver has answered.
//!
//! The requester stops, and the responder answers with an RNR NAK. UC and UD have none, so their
//! packets wait on chip. Afterwards the access is simply tried again.

use vhca_abi::{cqe::CqeStatus, event::EventKind, ids::Psn, qp::QpState};
use vhca_wire::{Headers, Operation};

use super::{Qp, context::Flag, failure::QpError, responder::RequestError};
use crate::{
    fatal::Fatal,
    link::{payload::Payload, scheduler::TxClass},
    memory::odp::{Side, Verdict},
    observe::{counters::DropCause, event::Event},
};

impl Qp<'_, '_> {
    /// Has one side wait for the page that was just found absent, or says why it cannot.
    #[cold]
    pub(super) fn await_page(&mut self, side: Side, psn: Psn) -> Result<(), String> {
        let absent = self.units.memory.absent;
        match self.units.paging.judge(self.number, side, psn, absent) {
            Verdict::Report => {
                self.env.emit(Event::PageFault);
                self.raise(EventKind::PAGE_FAULT);
            }
            Verdict::Wait => {}
            Verdict::Fail => {
                let key = absent.key.0;
                let region = self.units.memory.keys.peek(self.env, absent.key.index());
                return Err(format!(
                    "the page at {:#x} of key {key:#x} is not mapped for {}",
                    region.map_or(0, |region| region.address_of_page(absent.page)),
                    if absent.write == 0 { "reading" } else { "writing" }
                ));
            }
        }
        Ok(())
    }

    /// Stops the send queue, unless the WQE must fail.
    #[cold]
    pub(super) fn await_requester_page(&mut self, side: Side, psn: Psn) -> Result<(), QpError> {
        self.await_page(side, psn)
            .map_err(|cause| self.blame_send(CqeStatus::LOCAL_PROTECTION, cause))?;
        self.context.flags.replace(Flag::PageWait, true);
        Ok(())
    }

    /// What a request is refused with, if its page is absent.
    #[cold]
    pub(super) fn await_responder_page(&mut self, request: Operation) -> RequestError {
        let Err(cause) = self.await_page(Side::Responder, self.context.responder.expected_psn)
        else {
            return RequestError::NotReady;
        };
        if let Operation::Send { .. } = request {
            self.note_cause(format!("in the receive, {cause}"));
            return RequestError::Recv(CqeStatus::LOCAL_PROTECTION);
        }
        self.note_cause(cause);
        RequestError::Access
    }

    /// Keeps a UC or UD packet until the responder's page has come. Later ones queue behind it.
    #[cold]
    pub(super) fn hold_packet(&mut self, headers: &Headers, payload: Payload<'_>) {
        self.context.flags.replace(Flag::Holding, true);
        if !self.units.paging.hold(self.number, || (*headers, payload.to_vec())) {
            self.env.emit(Event::Dropped(DropCause::PageFault, 1));
        }
    }

    /// Lets a side go on, whose fault the driver has answered.
    pub(crate) fn resume(&mut self, side: Side) -> Result<(), Fatal> {
        self.schedule(TxClass::Latency);
        match side {
            Side::Requester | Side::Completer => {
                self.context.flags.replace(Flag::PageWait, false);
                if !self.context.flags.has(Flag::RnrWait) && self.context.is_connected() {
                    self.restart_ack_timer();
                }
            }
            Side::Responder => self.take_held_packets()?,
            Side::Responses => self.context.responder.unstall(),
        }
        Ok(())
    }

    fn take_held_packets(&mut self) -> Result<(), Fatal> {
        self.context.flags.replace(Flag::Holding, false);
        for (headers, payload) in self.units.paging.release(self.number) {
            if self.state() == QpState::ERROR {
                self.env.emit(Event::Dropped(DropCause::NoQp, 1));
            } else {
                let outcome = self.dispatch(&headers, payload.as_slice().into());
                self.settle(outcome)?;
            }
        }
        Ok(())
    }
}
