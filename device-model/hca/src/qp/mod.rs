//! The transports, in files named for the specification's roles.
//!
//! The requester sends requests and the completer takes their responses. The responder executes
//! requests, and `responses` answers them. RC and XRC use all four. UC and UD have no responses,
//! and `unreliable` has what they do in their place.

mod completer;
pub(crate) mod context;
mod explain;
mod failure;
mod inspect;
mod local;
mod matching;
mod middle;
mod migration;
mod modify;
mod paging;
mod recv_queue;
mod rendezvous;
pub(crate) mod requester;
mod responder;
mod responses;
mod send_queue;
mod send_wqe;
mod unreliable;
mod watch;

use vhca_abi::{
    cqe::Cqe,
    event::EventKind,
    ids::{CqNumber, Lid, Psn, QpNumber},
    memory::Access,
    qp::{Migration, Path, QpState, Transport},
    wqe::Sge,
};
use vhca_management::Port;
use vhca_wire::{Bth, Gid, Grh, Headers, Lrh, Operation, Service};

use self::{
    context::{Flag, QpContext},
    failure::QpError,
};
use crate::{
    device::units::Units,
    env::Env,
    fatal::Fatal,
    function::stepping::Role,
    link::{
        batch::{Packet, PacketBatch},
        payload::Payload,
        quantum::Quantum,
        scheduler::TxClass,
    },
    memory::mkey::SgList,
    observe::{counters::DropCause, event::Event},
    time::Time,
};

/// A QP at work: its cached context, with the rest of the chip.
pub(crate) struct Qp<'a, 'm> {
    pub(crate) number: QpNumber,
    pub(crate) context: &'a mut QpContext,
    pub(crate) units: &'a mut Units,
    pub(crate) env: &'m Env,
    pub(crate) now: Time,
}

impl<'m> Qp<'_, 'm> {
    /// Uses a turn on the link.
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
            TxClass::Ack if self.is_reliable() => self.send_acknowledgement(quantum),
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

    /// Does one part of a turn.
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

    /// Takes packets that carry this QP's number.
    #[inline]
    pub(crate) fn receive(&mut self, port: u8, batch: &PacketBatch<'_>) -> Result<(), Fatal> {
        if self.context.attributes.migration != Migration::MIGRATED
            && !self.follow_peer(port, &batch.first())
        {
            self.env.emit(Event::Dropped(DropCause::Misaddressed, batch.count()));
            return Ok(());
        }
        if !self.admits(port, batch) {
            return Ok(());
        }
        let mut packets = batch.packets().iter();
        while let Some(packet) = packets.next() {
            // An earlier packet may have failed the QP.
            if self.state() == QpState::ERROR {
                self.env.emit(Event::Dropped(DropCause::NoQp, 1));
                continue;
            }
            let headers = batch.headers(packet);
            let outcome = match self.as_short_write(&headers) {
                Some(reth) => self
                    .take_short_write(&headers, reth, batch.payload(packet))
                    .or_else(|rejection| self.reject_packet(rejection, batch, packet)),
                None => {
                    let outcome = self.take_packet(batch, packet);
                    if outcome.is_ok() {
                        let rest = packets.as_slice();
                        packets = rest[self.take_middle(batch, rest)?..].iter();
                    }
                    outcome
                }
            };
            self.settle(outcome)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn take_packet(&mut self, batch: &PacketBatch<'_>, packet: &Packet) -> Result<(), QpError> {
        self.dispatch(&batch.headers(packet), batch.payload(packet))
    }

    #[inline(always)]
    fn dispatch(&mut self, headers: &Headers, payload: Payload<'_>) -> Result<(), QpError> {
        match headers.service {
            Service::Ud(_) | Service::Uc if self.context.flags.has(Flag::Holding) => {
                self.hold_packet(headers, payload);
                Ok(())
            }
            Service::Ud(deth) => self.take_datagram(headers, deth, payload),
            Service::Uc => self.take_unreliable(headers, payload),
            _ if headers.operation.is_request() => self.take_request(headers, payload),
            _ => self.take_response(headers, payload),
        }
    }

    /// Checks what a train's packets have in common, and counts them if they are self.bus.counters.dropped.
    #[inline]
    fn admits(&mut self, port: u8, batch: &PacketBatch<'_>) -> bool {
        let headers = &batch.first();
        let is_same_transport = matches!(
            (self.context.transport, headers.service),
            (Transport::RC, Service::Rc)
                | (Transport::UC, Service::Uc)
                | (Transport::UD, Service::Ud(_))
                | (Transport::XRC_TARGET, Service::XrcRequest(_))
                | (Transport::XRC_INITIATOR, Service::XrcResponse)
        );
        let is_datagram = self.context.transport == Transport::UD;
        let is_from_peer = is_datagram || self.is_from(headers, &self.context.attributes.path);
        let cause = if !self.context.is_connected() {
            DropCause::NoQp
        } else if !is_same_transport {
            DropCause::WrongTransport
        } else if !is_from_peer || port != self.port_number() {
            DropCause::Misaddressed
        } else if self.pkey_index_of(headers).is_none() {
            let violations = &mut self.units.node.port_mut(port).pkey_violations;
            *violations = violations.saturating_add(batch.count() as u16);
            DropCause::WrongPkey
        } else {
            if self.state() == QpState::RTR
                && !is_datagram
                && !self.context.flags.replace(Flag::Established, true)
            {
                self.raise(EventKind::QP_ESTABLISHED);
            }
            return true;
        };
        self.env.emit(Event::Dropped(cause, batch.count()));
        false
    }

    /// The peer may send from any of its port's LIDs. A subnet has one LMC, so ours tells which.
    #[inline(always)]
    fn is_from(&self, headers: &Headers, peer: &Path) -> bool {
        if let Some(Grh { ethernet: Some(_), source, .. }) = &headers.grh {
            return source.0 == peer.gid;
        }
        let difference = headers.lrh.source.0 ^ peer.lid.0;
        difference == 0 || difference >> self.port().lmc == 0
    }

    #[inline]
    pub(crate) fn port_number(&self) -> u8 {
        self.context.attributes.port
    }

    #[inline]
    fn port(&self) -> &Port {
        self.units.node.port(self.port_number())
    }

    /// The entry of the P_Key table by which the QP takes a packet. QP0 and QP1 are in every
    /// partition of their port, and QP0 does not even look.
    #[inline(always)]
    fn pkey_index_of(&self, headers: &Headers) -> Option<u16> {
        let (own, pkey) = (self.context.attributes.pkey_index, headers.bth.pkey);
        match self.number.on_wire() {
            QpNumber(0) => Some(0),
            QpNumber(1) => self.port().find_pkey(pkey),
            _ => self.port().admits(own, pkey).then_some(own),
        }
    }

    /// The headers of a packet to the peer of a connection.
    #[inline(always)]
    fn headers(&self, service: Service, psn: Psn, operation: Operation) -> Headers {
        let attributes = &self.context.attributes;
        self.headers_to(&attributes.path, attributes.remote_qp, service, psn, operation)
    }

    #[inline(always)]
    fn headers_to(
        &self,
        path: &Path,
        destination: QpNumber,
        service: Service,
        psn: Psn,
        operation: Operation,
    ) -> Headers {
        let (port, pkey_index) = (self.port(), self.context.attributes.pkey_index);
        let mut lrh = Lrh {
            destination: path.lid,
            source: if path.lid == Lid::PERMISSIVE {
                path.lid
            } else {
                port.lid_with(path.source_bits)
            },
            service_level: path.service_level,
        };
        let grh = (path.global != 0).then(|| match path.mac() {
            Some(next_hop) => {
                let grh;
                (lrh, grh) = port.route_through(path, next_hop);
                grh
            }
            None => Grh {
                destination: Gid(path.gid),
                source: port.gid(),
                flow_label: path.flow_label,
                traffic_class: path.traffic_class,
                hop_limit: path.hop_limit,
                ethernet: None,
            },
        });
        Headers {
            lrh,
            grh,
            bth: Bth {
                destination,
                psn,
                pkey: port.pkey(pkey_index),
                migrated: self.context.attributes.migration == Migration::MIGRATED,
                solicited: false,
                ack_request: false,
            },
            service,
            operation,
        }
    }

    /// Writes a CQE of this QP's.
    #[inline(never)]
    fn write_cqe(&mut self, cq: CqNumber, cqe: Cqe) -> Result<(), QpError> {
        let cqe = Cqe { qp: self.number, ..cqe };
        let Units { cqs, memory, events, .. } = self.units;
        let context = cqs.get_mut(self.env, cq.0)?.ok_or(Fatal::Icm)?;
        if !context.push(self.env, &mut memory.mtt, events, self.now, cqe)? {
            return Err(QpError::CqOverrun);
        }
        Ok(())
    }

    #[inline]
    fn ranges<'l>(&self, list: &'l [Sge], access: Access) -> SgList<'l> {
        SgList { list, qp: self.number, pd: self.context.pd, access, may_overhang: false }
    }

    #[inline]
    fn is_reliable(&self) -> bool {
        self.context.transport.is_reliable()
    }

    #[inline]
    fn state(&self) -> QpState {
        self.context.attributes.state
    }

    #[inline]
    fn schedule(&mut self, class: TxClass) {
        self.units.scheduler.request(self.number, class);
    }

    fn raise(&mut self, kind: EventKind) {
        self.units.events.raise(kind, self.number.0);
    }
}
