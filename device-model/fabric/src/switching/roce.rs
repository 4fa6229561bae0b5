//! RoCE between our HCAs and anything else. Between two of ours a packet never becomes a frame.

use vhca_abi::{command::PortState, ids::Mac};
use vhca_hca::{Env, PacketBatch, Time};
use vhca_wire::{FOREIGN, Headers, Service};

use super::egress_hooks::Sender;
use crate::{
    bridge::Lan,
    network::{Network, Place, hops::Labelled},
    topology::End,
};

impl Network {
    /// The port on this host that has this address.
    pub(crate) fn own_port(&self, mac: Mac) -> Option<End> {
        self.port_named(self.current_nickname(mac)).filter(|end| !self.is_remote(*end))
    }

    /// The port that captures and rules take a frame to come from.
    pub(crate) fn sender_of(&self, source: Mac) -> End {
        self.port_named(self.current_nickname(source)).unwrap_or(self.beyond())
    }

    /// Takes a RoCE frame to the HCAs that it is for.
    pub(crate) fn take_roce(&mut self, envs: &[Env], now: Time, from: End, frame: &[u8]) {
        let Ok((headers, payload)) = Headers::decode_frame(frame) else {
            self.outside.dropped.damaged += 1;
            if let Some(to) = frame.first_chunk().and_then(|&mac| self.own_port(Mac(mac))) {
                self.port_mut(to).counters.receive_errors += 1;
            }
            return self.record(from, || frame.into(), None);
        };
        // Only a datagram names the QP that has sent it.
        let qp = if let Service::Ud(deth) = headers.service {
            deth.source
        } else {
            headers.bth.destination
        };
        PacketBatch::with_one(headers, payload, |batch| {
            if !self.hooks_see_packets
                || self.run_egress_hooks(envs, now, Sender { from, qp, frame: Some(frame) }, batch)
            {
                self.deliver_foreign(envs, now, batch);
            }
        });
    }

    /// Hands packets from the Ethernet switch straight to the ports that they are for.
    pub(crate) fn deliver_foreign(&mut self, envs: &[Env], now: Time, batch: &PacketBatch<'_>) {
        let packets = Labelled::of(batch);
        let ports = match self.port_named(packets.load.lid) {
            Some(port) => vec![port],
            None => self.local.iter().flat_map(|&node_index| self.ends_of(node_index)).collect(),
        };
        for to in ports {
            if let Place::Local(index) = self.nodes[to.node].place
                && self.port(to).state == PortState::ACTIVE
                && self.admit(to, packets).is_ok()
            {
                self.hcas[index].receive(&envs[index], now, to.port, batch);
            }
        }
    }

    /// Carries packets that are for a multicast group, or for a node that is not in the topology.
    #[cold]
    pub(crate) fn broadcast(
        &mut self,
        envs: &[Env],
        now: Time,
        from: End,
        batch: &PacketBatch<'_>,
    ) {
        let packets = Labelled::of(batch);
        if self.leave(from, packets).is_ok() {
            self.send_frames(now, from, batch);
            if packets.load.lid != FOREIGN {
                self.deliver_foreign(envs, now, batch);
            }
        }
    }

    /// Gives packets to the Ethernet switch.
    #[cold]
    pub(crate) fn send_frames(&mut self, now: Time, from: End, batch: &PacketBatch<'_>) {
        let mut frame = Vec::new();
        for packet in batch.packets() {
            let payload = batch.payload(packet);
            frame.clear();
            batch.headers(packet).append(&mut frame, payload.len(), |room| payload.copy_to(room));
            self.switch_frame(now, Lan::Data, None, self.origin(from), &frame);
        }
    }
}
