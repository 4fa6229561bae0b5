//! The MADs that reach each node's SMA and PMA, and those that they send.

use vhca_abi::ids::{Lid, QpNumber};
use vhca_hca::{Env, PacketBatch, Payload, Time};
use vhca_management::{Disposal, Exit, Packet};
use vhca_wire::{Headers, Service};

use crate::{
    network::{
        Network,
        forwarding::{Load, MAX_HOPS, is_smp},
    },
    topology::End,
};

impl Network {
    /// Acts on what guests have asked of their own links, and sends the traps that are waiting.
    #[inline]
    pub(crate) fn run_management(&mut self, envs: &[Env], now: Time) {
        for index in 0..self.local.len() {
            if self.hcas[index].node().needs_fabric() {
                self.apply_settings(self.local[index]);
                self.send_traps(envs, now, self.local[index]);
            }
        }
        if !self.may_have_traps.is_empty() {
            self.send_all_traps(envs, now);
        }
    }

    #[cold]
    fn send_all_traps(&mut self, envs: &[Env], now: Time) {
        while let Some(node_index) = self.may_have_traps.pop_last() {
            self.send_traps(envs, now, node_index);
        }
    }

    #[cold]
    fn send_traps(&mut self, envs: &[Env], now: Time, node_index: usize) {
        while let Some(trap) = self.node_mut(node_index).next_trap(now.nanoseconds()) {
            if let Some(to) = self.send_own(End { node: node_index, port: 0 }, &trap) {
                self.manage(envs, now, to, trap.headers, trap.mad.0.as_slice().into());
            }
        }
    }

    /// Sends a packet of the SMA or PMA at `at`, and returns the port at which it ends.
    fn send_own(&mut self, at: End, packet: &Packet) -> Option<End> {
        let load = PacketBatch::with_one(packet.headers, &packet.mad.0, Load::of);
        let exit = match packet.exit {
            Exit::Port(port) => End { port, ..at },
            Exit::Routed => self.exit_port(at, load)?,
        };
        self.record(exit, || packet.headers.encode(&packet.mad.0), None);
        self.route(exit, load)
    }

    /// Follows a packet for the SMI or the GSI, and whatever an SMA or PMA sends in its place.
    #[cold]
    pub(crate) fn manage(
        &mut self,
        envs: &[Env],
        now: Time,
        mut at: End,
        mut headers: Headers,
        payload: Payload<'_>,
    ) {
        // Only an SMI QP may send to another, or any process could manage the subnet.
        let may_pass = matches!(headers.service, Service::Ud(deth) if is_smp(&headers) == (deth.source == QpNumber(0)));
        let Some(mut mad) = payload.to_mad().filter(|_| may_pass) else { return };
        // As on VL15, flow control never holds a MAD.
        let nobody = self.beyond();
        // There and back by a directed route takes a step at each switch.
        for _ in 0..=2 * MAX_HOPS {
            let is_passing = self.is_remote(at) || self.is_in_transit(at, &headers);
            let node = self.node_mut(at.node);
            let lid = headers.lrh.destination;
            let is_addressed = node.port(node.addressed_port(at.port)).has_lid(lid)
                || (lid == Lid::PERMISSIVE && is_smp(&headers));
            let packet = match if is_addressed && !is_passing {
                node.take_mad(at.port, &headers, mad)
            } else {
                Disposal::ForSoftware
            } {
                Disposal::ForSoftware => {
                    return PacketBatch::with_one(headers, &mad.0, |batch| {
                        self.deliver(envs, now, [nobody, at], batch)
                    });
                }
                Disposal::Dropped => return,
                Disposal::Send(packet) => packet,
            };
            headers = packet.headers;
            mad = packet.mad;
            let next = self.send_own(at, &packet);
            // The answer has left, so the link that it used may now go down.
            self.apply_settings(at.node);
            let Some(next) = next else { return };
            at = next;
        }
    }
}
