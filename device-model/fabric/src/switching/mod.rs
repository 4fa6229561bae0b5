//! Carrying packets from the port that sends them to wherever they end.
//!
//! Delivering a packet can produce another: an SMA answers, or a packet from another host is
//! forwarded. So the files here call each other, and the state that they share lies below them.

mod dispersion;
mod egress_hooks;
mod flow_control;
mod frames;
mod iwarp;
mod management;
mod packet_rules;
mod roce;
mod routing;
mod tunnels;

use vhca_abi::ids::QpNumber;
use vhca_hca::{Env, Hca, PacketBatch, Quantum, Time};

use self::egress_hooks::Sender;
use crate::{
    arbiter::Carrier,
    network::{
        Network, Place,
        forwarding::{Load, ends_at},
        hops::Labelled,
    },
    topology::End,
};

impl Carrier for Network {
    #[inline(always)]
    fn hca(&mut self, index: usize) -> &mut Hca {
        &mut self.hcas[index]
    }

    #[inline(never)]
    fn send(&mut self, envs: &[Env], now: Time, index: usize, quantum: &Quantum<'_>) {
        let from = End { node: self.local[index], port: quantum.port };
        self.losses.sender = quantum.qp;
        if let Some(policy) = self.dispersion {
            return self.disperse(envs, now, from, quantum, policy);
        }
        for batch in quantum.batches() {
            if self.has_egress_hooks {
                self.carry_hooked(envs, now, from, quantum.qp, batch);
            } else {
                self.carry(envs, now, from, &batch);
            }
        }
    }
}

impl Network {
    #[inline(never)]
    pub(crate) fn carry_hooked(
        &mut self,
        envs: &[Env],
        now: Time,
        from: End,
        qp: QpNumber,
        batch: PacketBatch<'_>,
    ) {
        self.pass_egress(from, batch, &mut |network, batch| {
            if !network.hooks_see_packets {
                network.meter(from, &batch);
                return network.forward(envs, now, from, &batch);
            }
            for packet in batch.split() {
                if network.run_egress_hooks(envs, now, Sender { from, qp, frame: None }, &packet) {
                    network.forward(envs, now, from, &packet);
                }
            }
        });
    }

    /// Does what [`Network::carry`] does, with the pace and the checks that are on.
    pub(crate) fn forward(&mut self, envs: &[Env], now: Time, from: End, batch: &PacketBatch<'_>) {
        let load = Load::of(batch);
        if self.port(from).has_lid(load.lid) {
            self.carry(envs, now, from, batch);
        } else if self.pace.factor.is_some() && !load.is_mad() {
            self.send_paced(envs, now, from, batch);
        } else if self.checks_hops() && !load.lid.is_multicast() {
            match self.route_by_hops(from, Labelled::of(batch)) {
                Ok(to) => self.finish(envs, now, [from, to], batch),
                Err(discard) => self.note_discard(from, &batch.first(), discard),
            }
        } else {
            self.carry(envs, now, from, batch);
        }
    }

    /// Takes packets that an HCA sends to every port that they are for.
    #[inline(always)]
    pub(crate) fn carry(&mut self, envs: &[Env], now: Time, from: End, batch: &PacketBatch<'_>) {
        let load = Load::of(batch);
        if load.lid.is_multicast() {
            self.carry_to_many(envs, now, from, batch);
        } else if let Some(to) = self.route(from, load) {
            self.finish(envs, now, [from, to], batch);
        } else {
            self.note_unrouted(from, &batch.first());
        }
    }

    #[cold]
    fn carry_to_many(&mut self, envs: &[Env], now: Time, from: End, batch: &PacketBatch<'_>) {
        if self.is_ethernet() {
            return self.broadcast(envs, now, from, batch);
        }
        let first = self.cross(from, Labelled::of(batch)).ok();
        for to in [from].into_iter().chain(self.flood(first, Labelled::of(batch))) {
            self.deliver(envs, now, [from, to], batch);
        }
    }

    /// Forwards packets that have come from another host, over the link from `far` to `at`.
    pub(crate) fn carry_on(
        &mut self,
        envs: &[Env],
        now: Time,
        [far, at]: [End; 2],
        batch: &PacketBatch<'_>,
    ) {
        let packets @ Labelled { load, .. } = Labelled::of(batch);
        if self.admit(at, packets).is_err() {
            return;
        }
        if load.lid.is_multicast() {
            for to in self.flood(Some(at), packets) {
                self.deliver(envs, now, [far, to], batch);
            }
        } else if ends_at(self.node(at.node), load) {
            self.finish(envs, now, [far, at], batch);
        } else if let Some(to) =
            self.exit_port(at, load).and_then(|exit| self.route_by_hops(exit, packets).ok())
        {
            self.finish(envs, now, [far, to], batch);
        }
    }

    /// Hands unicast packets to the port at the end of their route, or to its SMA or PMA.
    #[inline(always)]
    fn finish(&mut self, envs: &[Env], now: Time, [from, to]: [End; 2], batch: &PacketBatch<'_>) {
        if batch.first().bth.destination.0 > 1 || self.is_ethernet() {
            return self.deliver(envs, now, [from, to], batch);
        }
        for packet in batch.packets() {
            self.manage(envs, now, to, batch.headers(packet), batch.payload(packet));
        }
    }

    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        envs: &[Env],
        now: Time,
        [from, to]: [End; 2],
        batch: &PacketBatch<'_>,
    ) {
        match self.nodes[to.node].place {
            Place::Local(index) => self.hcas[index].receive(&envs[index], now, to.port, batch),
            Place::Remote(_, tunnel) => self.send_to_remote(now, [from, to], tunnel, batch),
            Place::Passive(_) if self.is_ethernet() => self.send_frames(now, from, batch),
            Place::Passive(_) => self.deliver_to_passive(envs, now, [from, to], batch),
        }
    }
}
