//! An iWARP QP: its states, and the RNIC's place in its send queue.
//!
//! RESET, INIT and RTR all stand for iWARP's Idle state. Only a connection leads to RTS.

use vhca_abi::{
    command::{Endpoint, ReadDepths, Status},
    cqe::CqeStatus,
    ids::Mac,
    memory::Access,
    qp::{Path, QpAttributes, QpMask, QpState},
    wqe::SendHeader,
};
use vhca_iwarp::Route;

use super::{context::Flag, qp::Qp};
use crate::{
    fatal::{CommandError, Fatal},
    observe::Event,
    wq::{QpError, SendWqe},
};

impl Qp<'_, '_> {
    /// Returns whether the QP can be connected.
    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.state(), QpState::RESET | QpState::INIT | QpState::RTR)
    }

    pub(super) fn check_iwarp_change(
        &self,
        mask: QpMask,
        new: &QpAttributes,
    ) -> Result<(), CommandError> {
        let is_in_range = QpMask::ALL.contains(mask)
            && (!mask.contains(QpMask::ACCESS) || Access::ALL.contains(new.access))
            && (!mask.contains(QpMask::PORT) || self.unit().node.has_port(new.port.into()));
        let cause = match (self.state(), new.state) {
            _ if !is_in_range => return Err(Status::BAD_PARAMETER.into()),
            (_, QpState::RESET | QpState::SQD | QpState::ERROR) | (QpState::RTS, QpState::RTS) => {
                return Ok(());
            }
            (_, QpState::INIT | QpState::RTR) if self.is_idle() => return Ok(()),
            (_, QpState::RTS) => "an iWARP QP reaches RTS only by a connection of rdma_cm's",
            _ => "an iWARP QP has no such transition",
        };
        Err(CommandError::Explained(Status::BAD_TRANSITION, cause.into()))
    }

    /// Moves an idle QP to RTS.
    pub(crate) fn connect(
        &mut self,
        port: u8,
        route: &Route,
        depths: ReadDepths,
    ) -> Result<(), Fatal> {
        let path = Path { gid: Endpoint::from(route.remote).address, ..Path::default() };
        self.context.attributes = QpAttributes {
            state: QpState::RTS,
            port,
            path: path.through(Mac(route.next_hop)),
            mtu: self.unit().node.port(port).netdev().mtu.code(),
            responder_reads: depths.ird,
            requester_reads: depths.ord,
            ..self.context.attributes
        };
        self.env.emit(Event::Connected);
        self.queues().set_connected_flag()
    }

    /// Returns whether MPA lets the QP send FPDUs.
    pub(crate) fn may_send_fpdus(&self) -> bool {
        self.context.flags.has(Flag::Established)
    }

    pub(crate) fn allow_fpdus(&mut self) {
        self.context.flags.replace(Flag::Established, true);
    }

    /// Returns whether a WQE waits to be begun, and nobody holds it back.
    pub(crate) fn has_new_wqe(&self) -> bool {
        self.has_request()
    }

    /// Reads and checks the first WQE that has not been begun. There must be one.
    pub(crate) fn read_new_wqe(&mut self) -> Result<Box<SendWqe>, QpError> {
        let line = self.context.requester.next.line;
        let mut wqe = Box::new(SendWqe::starting_with(self.queues().send_line(line)?));
        self.queues().finish_reading(line, &mut wqe)?;
        Ok(wqe)
    }

    /// Moves on past the WQE that [`Qp::read_new_wqe`] has given, unless a fault rule fails it.
    pub(crate) fn begin_wqe(&mut self, header: &SendHeader) -> Result<(), QpError> {
        if self.env.watches_wqes && !header.opcode.is_local() {
            self.report_begun(header)?;
        }
        let requester = &mut self.context.requester;
        requester.next.line = requester.next.line.wrapping_add(header.lines.into());
        requester.frontier_line = requester.next.line;
        Ok(())
    }

    /// Completes the oldest WQE, which was begun with this header.
    pub(crate) fn complete_wqe(&mut self, header: &SendHeader) -> Result<(), QpError> {
        if !self.context.has_begun_oldest() {
            return Err(Fatal::Icm.into());
        }
        self.complete_send(header, CqeStatus::SUCCESS)
    }
}
