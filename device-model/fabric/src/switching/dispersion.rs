//! Spreading packets over equal paths, which can change the order in which they arrive.
//!
//! Each link has a queue, in a time of its own. The queues are empty again at the end of every
//! quantum, so they decide only the paths and the order of that quantum's packets.

use vhca_abi::{command::PortState, ids::Lid};
use vhca_hca::{Agenda, Env, PacketBatch, Quantum, Time};
use vhca_wire::Service;

use super::egress_hooks::Sender;
use crate::{
    network::{Network, forwarding::MAX_HOPS, hops::Labelled, losses::Discard},
    topology::{Dispersion, End},
};

impl Network {
    /// Delivers a quantum's packets in the order in which they reach their last switch.
    #[cold]
    pub(crate) fn disperse(
        &mut self,
        envs: &[Env],
        now: Time,
        from: End,
        quantum: &Quantum<'_>,
        policy: Dispersion,
    ) {
        let mut arrivals = Agenda::default();
        for packet in quantum.batches().flat_map(PacketBatch::split) {
            if self.is_ethernet() && !self.passes_unchanged(from, &packet) {
                self.carry_hooked(envs, now, from, quantum.qp, packet);
                continue;
            }
            let sender = Sender { from, qp: quantum.qp, frame: None };
            if self.hooks_see_packets && !self.run_egress_hooks(envs, now, sender, &packet) {
                continue;
            }
            let headers = packet.first();
            let lid = headers.lrh.destination;
            // The unreliable transports could not recover from a change of order.
            let is_reliable = !matches!(headers.service, Service::Uc | Service::Ud(_));
            if is_reliable
                && !lid.is_multicast()
                && headers.bth.destination.0 > 1
                && self.hops(from, lid).is_some()
            {
                match self.travel(from, Labelled::of(&packet), policy) {
                    Ok((time, to)) => _ = arrivals.push(time, (to, packet)),
                    Err(discard) => self.note_discard(from, &headers, discard),
                }
            } else {
                self.forward(envs, now, from, &packet);
            }
        }
        while let Some((time, (to, packet))) = arrivals.pop() {
            self.queue_clock = time;
            self.deliver(envs, now, [from, to], &packet);
        }
    }

    fn travel(
        &mut self,
        mut from: End,
        packets: Labelled,
        policy: Dispersion,
    ) -> Result<(u64, End), Discard> {
        let load = packets.load;
        let mut time = self.queue_clock;
        // Each step leaves fewer hops, so this ends.
        loop {
            let to = self.cross(from, packets)?;
            if !self.is_switch(to.node) {
                return Ok((time, to));
            }
            let link = self.port(from).link;
            let queue = &mut self.cable_mut(from).queue;
            time =
                time.max(queue.empty_at) + (load.bytes as f64 * link.picoseconds_per_byte()) as u64;
            queue.empty_at = time;
            let routed = self.exit_port(to, load).ok_or(Discard::NoRoute(to))?;
            from = self.choose(routed, load.lid, policy).unwrap_or(routed);
        }
    }

    /// Chooses a port of the switch from which the forwarding tables need as many hops as from
    /// `routed`.
    fn choose(&mut self, routed: End, lid: Lid, policy: Dispersion) -> Option<End> {
        let hops = self.hops(routed, lid).filter(|&hops| hops > 1)?;
        let switch = &self.nodes[routed.node];
        let exits = self.links(routed.node).map(|(port, _)| End { port, ..routed });
        let exit = exits.filter(|&exit| self.hops(exit, lid) == Some(hops)).min_by_key(|exit| {
            let queue = switch.cables[usize::from(exit.port)].queue;
            match policy {
                Dispersion::RoundRobin => queue.chosen,
                Dispersion::QueueLength => queue.empty_at,
            }
        })?;
        let switch = &mut self.nodes[routed.node];
        switch.cables[usize::from(exit.port)].queue.chosen = switch.forwarded;
        Some(exit)
    }

    /// The active links over which the forwarding tables lead from `exit` to the HCA with `lid`.
    fn hops(&self, mut exit: End, lid: Lid) -> Option<usize> {
        if self.port(exit).has_lid(lid) {
            return None;
        }
        for hops in 1..=MAX_HOPS {
            let is_active = self.port(exit).state == PortState::ACTIVE;
            let to = self.peer(exit).filter(|_| is_active)?;
            let node = self.node(to.node);
            match &node.tables {
                Some(tables) => exit = End { port: tables.route(lid)?, ..to },
                None => return node.port(to.port).has_lid(lid).then_some(hops),
            }
        }
        None
    }
}
