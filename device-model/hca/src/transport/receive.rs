//! The way into a QP's receive side: admitting a packet batch, and choosing each packet's handler.

use vhca_abi::{
    event::EventKind,
    qp::{Migration, QpState, Transport},
};
use vhca_wire::{Headers, Service};

use super::{context::Flag, qp::Qp};
use crate::{
    bus::Payload,
    fatal::Fatal,
    link::{Packet, PacketBatch},
    memory::RecentPage,
    observe::DropCause,
    wq::QpError,
};

impl Qp<'_, '_> {
    /// Takes packets that carry this QP's number.
    #[inline]
    pub(crate) fn receive(&mut self, port: u8, batch: &PacketBatch<'_>) -> Result<(), Fatal> {
        if let Err(cause) = self.admit(port, batch) {
            self.drop_packets(cause, batch.count());
            self.explain_refusal(cause, port, &batch.first());
            return Ok(());
        }
        let mut packets = batch.packets().iter();
        let mut recent = RecentPage::default();
        while let Some(packet) = packets.next() {
            // An earlier packet may have failed the QP.
            if self.state() == QpState::ERROR {
                self.drop_packets(DropCause::NoQp, 1);
            } else if let Some(target) = self.as_write_only(batch, packet) {
                self.take_write_only(target, batch, packet, &mut recent)?;
            } else {
                recent.forget();
                let outcome = self.take_by_slow_path(batch, packet);
                if outcome.is_ok() {
                    let rest = packets.as_slice();
                    packets = rest[self.take_middle_run(batch, rest)?..].iter();
                }
                self.settle(outcome)?;
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn take_by_slow_path(
        &mut self,
        batch: &PacketBatch<'_>,
        packet: &Packet,
    ) -> Result<(), QpError> {
        self.take_packet(&batch.headers(packet), batch.payload(packet))
    }

    #[inline(always)]
    pub(super) fn take_packet(
        &mut self,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> Result<(), QpError> {
        match headers.service {
            Service::Ud(_) | Service::Uc if self.context.flags.has(Flag::HoldsPackets) => {
                self.hold_packet(headers, payload);
                Ok(())
            }
            Service::Ud(deth) => self.take_datagram(headers, deth, payload),
            Service::Uc => self.take_uc_packet(headers, payload),
            _ if headers.operation.is_request() => self.take_request(headers, payload),
            _ => self.take_response(headers, payload),
        }
    }

    /// Checks the headers that all packets of a batch have in common.
    #[inline]
    fn admit(&mut self, port: u8, batch: &PacketBatch<'_>) -> Result<(), DropCause> {
        if self.context.attributes.migration != Migration::MIGRATED {
            self.follow_migration(port, &batch.first())?;
        }
        let headers = &batch.first();
        let is_same_transport = matches!(
            (self.transport(), headers.service),
            (Transport::RC, Service::Rc)
                | (Transport::UC, Service::Uc)
                | (Transport::UD, Service::Ud(_))
                | (Transport::XRC_TARGET, Service::XrcRequest(_))
                | (Transport::XRC_INITIATOR, Service::XrcResponse)
        );
        let is_datagram = self.transport() == Transport::UD;
        let is_from_peer = is_datagram || self.is_from(headers, &self.context.attributes.path);
        if !self.context.is_connected() {
            Err(DropCause::NoQp)
        } else if !is_same_transport {
            Err(DropCause::WrongTransport)
        } else if !is_from_peer || port != self.context.attributes.port {
            Err(DropCause::Misaddressed)
        } else if self.pkey_index_of(headers).is_none() {
            let violations = &mut self.unit_mut().node.port_mut(port).pkey_violations;
            *violations = violations.saturating_add(batch.count() as u16);
            Err(DropCause::WrongPkey)
        } else {
            if self.state() == QpState::RTR
                && !is_datagram
                && !self.context.flags.replace(Flag::Established, true)
            {
                self.raise(EventKind::QP_ESTABLISHED);
            }
            Ok(())
        }
    }
}
