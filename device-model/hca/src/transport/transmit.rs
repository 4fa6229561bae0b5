//! The way into a QP's send side: a doorbell, and then a scheduling quantum.

use vhca_abi::{
    cqe::CqeStatus,
    doorbell::{Doorbell, DoorbellKind},
    ids::QpNumber,
    qp::{QpState, Transport},
};
use vhca_wire::peer_lid;

use super::{
    context::{Flag, QpContext},
    qp::Qp,
};
use crate::{
    fatal::Fatal,
    link::{Quantum, TxClass},
    observe::{Detail, Event, PostedWqe},
    pci::BlueFlameSlot,
    wq::{QpError, SendWqe},
};

/// The most local WQEs that run in one quantum.
const LOCAL_WQES_PER_QUANTUM: usize = 32;

/// One part of a QP's quantum, for an owner that schedules the parts itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Send requests.
    Requester,
    /// Send responses, and then the pending ACK or NAK.
    Responder,
    /// Complete the UC or UD requests that have been delivered.
    Completer,
}

impl<'m> Qp<'_, 'm> {
    /// Takes a doorbell. Returns false if the QP is in no state for it.
    #[inline]
    pub(crate) fn take_doorbell(
        &mut self,
        doorbell: Doorbell,
        blueflame: &BlueFlameSlot<'_>,
    ) -> Result<bool, Fatal> {
        match (doorbell.kind, self.state()) {
            (DoorbellKind::FLUSH, QpState::ERROR) => {
                self.env.emit(Event::DoorbellAccepted(DoorbellKind::FLUSH));
            }
            (
                DoorbellKind::SEND | DoorbellKind::PUSH,
                QpState::RTS | QpState::SQD | QpState::SQE | QpState::ERROR,
            ) => {
                let first = self.context.wq.sq.producer;
                let outcome = self.queues().announce(doorbell, blueflame);
                if self.env.watches_doorbells {
                    self.watch_doorbell(first);
                }
                self.settle(outcome)?;
            }
            _ => return Ok(false),
        }
        match self.state() {
            // IBTA C10-96.
            QpState::ERROR => self.flush()?,
            QpState::SQE => {
                let outcome = self.flush_sends();
                self.settle(outcome)?;
            }
            _ => self.schedule(TxClass::Latency),
        }
        Ok(true)
    }

    /// Uses a quantum.
    #[inline]
    pub(crate) fn transmit(
        &mut self,
        class: TxClass,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), Fatal> {
        if !self.context.is_connected() {
            return Ok(());
        }
        // Responses go first: if they fail the QP, no packet yet refers to a WQE that is flushed.
        let outcome = match class {
            TxClass::Ack if self.transport().is_reliable() => self.send_pending_ack(quantum),
            TxClass::Ack => self.complete_delivered(),
            TxClass::Latency | TxClass::Bulk => self
                .run_local_wqes()
                .and_then(|()| self.send_responses(quantum))
                .and_then(|()| self.send_requests(quantum)),
        };
        if !quantum.has_room() || self.context.responder.unanswered != 0 {
            self.schedule(TxClass::Bulk);
        }
        self.settle(outcome)
    }

    /// Uses a quantum for one role alone.
    pub(crate) fn transmit_as(
        &mut self,
        role: Role,
        quantum: &mut Quantum<'m>,
    ) -> Result<(), Fatal> {
        if !self.context.is_connected() {
            return Ok(());
        }
        let outcome = match role {
            Role::Requester => self.run_local_wqes().and_then(|()| self.send_requests(quantum)),
            Role::Responder => self.send_responses(quantum),
            Role::Completer => self.complete_delivered(),
        };
        let has_responses = role == Role::Responder && self.context.responder.unanswered != 0;
        if has_responses || (role == Role::Requester && !quantum.has_room() && self.has_request()) {
            self.schedule(TxClass::Bulk);
        }
        self.settle(outcome)
    }

    /// Runs the binds, fast registrations and invalidations at the head of the send queue.
    ///
    /// Such a WQE runs only when it is the oldest, so it runs once whatever is retried, and after
    /// all that was posted before it. It runs at the start of a quantum, when no packet refers to
    /// the memory of an MW.
    #[inline]
    fn run_local_wqes(&mut self) -> Result<(), QpError> {
        let is_due = self.context.flags.replace(Flag::LocalWqeDue, false);
        if is_due { self.run_due_local_wqes() } else { Ok(()) }
    }

    fn run_due_local_wqes(&mut self) -> Result<(), QpError> {
        for _ in 0..LOCAL_WQES_PER_QUANTUM {
            let line = self.context.requester.next.line;
            if !self.has_request() || line != self.context.wq.sq.head {
                break;
            }
            let mut wqe = SendWqe::starting_with(self.queues().send_line(line)?);
            self.queues().finish_reading(line, &mut wqe)?;
            if !wqe.header.opcode.is_local() {
                break;
            }
            self.placement().run_local_wqe(&wqe)?;
            self.complete_send(&wqe.header, CqeStatus::SUCCESS)?;
        }
        Ok(())
    }

    #[cold]
    fn watch_doorbell(&mut self, first: u32) {
        if self.env.wants(Detail::Wqes) {
            self.report_posted(first);
        }
        if self.env.is_adversarial {
            self.delay_sends(first);
        }
    }

    /// Shows the observers the WQEs that have been announced from the line `first` on.
    #[cold]
    pub(super) fn report_posted(&self, first: u32) {
        let QpContext { wq, attributes, .. } = &*self.context;
        let mut is_valid = true;
        for (line, wqe) in wq.peek_send_wqes(self.env, first) {
            is_valid &= wqe.check(wq.transport, wq.lines_from(line)).is_ok();
            self.env.emit(Event::Posted(&PostedWqe {
                qp: self.number,
                uar: wq.uar,
                is_privileged: wq.is_privileged(),
                transport: wq.transport,
                queue_id: wq.buffer.id,
                queue_lines: wq.shape.send_lines(),
                mtu: self.context.mtu().code(),
                reads: attributes.requester_reads,
                peer: match wq.transport {
                    Transport::UD => (peer_lid(&wqe.segment()), QpNumber(wqe.header.target)),
                    _ => (peer_lid(&attributes.path), attributes.remote_qp),
                },
                line,
                header: wqe.header,
                extent: wqe.extent(),
                local: wqe.sges().first().copied().unwrap_or_default(),
                is_valid,
                ends_batch: wq.lines_from(line) == u32::from(wqe.header.lines),
            }));
        }
    }
}
