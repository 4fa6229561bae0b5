//! The RC transport, in files named for the specification's roles.
//!
//! The requester sends requests and the completer takes their responses. The responder executes
//! requests, and `responses` answers them.

mod completer;
mod context;
mod failure;
mod modify;
mod recv_queue;
mod requester;
mod responder;
mod responses;
mod send_queue;

use vhca_abi::{
    cqe::{Cqe, CqeStatus},
    event::EventKind,
    ids::{CqNumber, Psn, QpNumber},
    memory::Access,
    qp::QpState,
    wqe::Sge,
};
use vhca_wire::{Bth, DEFAULT_PKEY, Gid, Grh, Headers, Lrh, Operation};

pub(crate) use self::context::QpContext;
use self::{context::Flag, failure::Stop};
use crate::{
    Burst, Bus, Payload, Time, device::Units, fault::Fault, keys::Ranges, scheduler::Turn,
};

/// The number of the only port.
pub(crate) const PORT: u8 = 1;

/// A QP at work: its cached context, with the rest of the chip.
pub(crate) struct Qp<'a, 'm> {
    pub(crate) number: QpNumber,
    pub(crate) context: &'a mut QpContext,
    pub(crate) units: &'a mut Units,
    pub(crate) bus: &'m Bus,
    pub(crate) now: Time,
}

impl<'m> Qp<'_, 'm> {
    /// Uses a turn on the link.
    pub(crate) fn transmit(&mut self, turn: Turn, burst: &mut Burst<'m>) -> Result<(), Fault> {
        if !self.context.is_connected() {
            return Ok(());
        }
        // Responses go first: if they fail the QP, no packet yet refers to a WQE that is flushed.
        let outcome = match turn {
            Turn::Acknowledge => self.send_acknowledgement(burst),
            Turn::Full => self.send_responses(burst).and_then(|()| self.send_requests(burst)),
        };
        if !burst.has_room() || self.context.responder.unanswered != 0 {
            self.request_turn(Turn::Full);
        }
        self.settle(outcome)
    }

    /// Takes a packet that carries this QP's number.
    #[inline]
    pub(crate) fn receive(&mut self, headers: &Headers, payload: Payload<'_>) -> Result<(), Fault> {
        let dropped = &self.bus.counters.dropped;
        if !self.context.is_connected() {
            dropped.no_qp.count();
            return Ok(());
        }
        if !self.is_from_peer(headers) {
            dropped.misaddressed.count();
            return Ok(());
        }
        if self.state() == QpState::RTR && !self.context.flags.replace(Flag::Established, true) {
            self.raise(EventKind::QP_ESTABLISHED);
        }
        let outcome = if headers.operation.is_request() {
            self.take_request(headers, payload)
        } else {
            self.take_response(headers, payload)
        };
        self.settle(outcome)
    }

    #[inline]
    fn is_from_peer(&self, headers: &Headers) -> bool {
        let config = &self.units.config;
        headers.lrh.source == self.context.attributes.path.lid
            && headers.lrh.destination == config.lid
            && headers.grh.is_none_or(|grh| grh.destination == config.gid())
            && headers.bth.pkey == DEFAULT_PKEY
    }

    /// The headers of a packet to the peer.
    #[inline]
    fn headers(&self, psn: Psn, operation: Operation) -> Headers {
        let (config, attributes) = (&self.units.config, &self.context.attributes);
        let path = &attributes.path;
        Headers {
            lrh: Lrh {
                destination: path.lid,
                source: config.lid,
                service_level: path.service_level,
            },
            grh: (path.global != 0).then(|| Grh {
                destination: Gid(path.gid),
                source: config.gid(),
                flow_label: path.flow_label,
                traffic_class: path.traffic_class,
                hop_limit: path.hop_limit,
            }),
            bth: Bth {
                destination: attributes.remote_qp,
                psn,
                pkey: DEFAULT_PKEY,
                solicited: false,
                ack_request: false,
            },
            operation,
        }
    }

    /// Writes a CQE of this QP's.
    #[inline]
    fn write_cqe(&mut self, cq: CqNumber, cqe: Cqe) -> Result<(), Stop> {
        let Units { cqs, memory, events, .. } = self.units;
        let context = cqs.get_mut(self.bus, cq.0)?.ok_or(Fault::Context)?;
        if !context.push(
            self.bus,
            &mut memory.translator,
            events,
            Cqe { qp: self.number, ..cqe },
        )? {
            return Err(Stop::CqOverrun);
        }
        match cqe.status {
            CqeStatus::SUCCESS => {}
            CqeStatus::FLUSHED => self.bus.counters.errors.flushed_wqes.count(),
            _ => self.bus.counters.errors.failed_wqes.count(),
        }
        Ok(())
    }

    #[inline]
    fn ranges<'l>(&self, list: &'l [Sge], access: Access) -> Ranges<'l> {
        Ranges { list, pd: self.context.pd, access }
    }

    #[inline]
    fn state(&self) -> QpState {
        self.context.attributes.state
    }

    #[inline]
    fn request_turn(&mut self, turn: Turn) {
        self.units.scheduler.request(self.number, turn);
    }

    fn raise(&mut self, kind: EventKind) {
        self.units.events.raise(kind, self.number.0);
    }
}
