//! A packet's way over paced links: into a queue, onto the wire, and into the next node.

use std::{sync::Arc, time::Duration};

use vhca_abi::command::PortState;
use vhca_hca::{Env, PacketBatch, Time};
use vhca_management::Link;

use super::{
    Event,
    queues::{Contents, Egress, LaneId, Transit},
};
use crate::{
    network::{
        Network, Place,
        forwarding::{MAX_HOPS, ends_at},
        losses::Discard,
    },
    topology::End,
};

/// Credits bound a switch's queues. ACKs wait for no room, and could fill an HCA's without end.
const MAX_QUEUED_BYTES: u64 = 64 << 20;

/// Returns the time for which `bytes` occupy a link.
pub(super) fn time_on(link: Link, bytes: u64, factor: f64) -> Duration {
    Duration::from_nanos(
        (bytes as f64 * link.picoseconds_per_byte() / factor / 1000.0).ceil() as u64
    )
}

impl Network {
    pub(super) fn time_at(&self, end: End, bytes: u64) -> Duration {
        time_on(self.port(end).link, bytes, self.pace.factor.unwrap_or(1.0))
    }

    /// Queues a packet at `exit`, having entered that switch at the port `input`.
    pub(super) fn enqueue(&mut self, exit: End, input: u8, transit: Transit) {
        match self.choose_lane(exit, input, transit.packet.label.service_level) {
            Ok(lane) => {
                let clock = self.pace.clock;
                self.pace.lane_mut(lane).push(clock, transit);
                self.start_sending(exit);
            }
            Err(discard) => self.discard(transit, discard),
        }
    }

    /// Returns the lane that takes a packet, or counts the packet as discarded.
    fn choose_lane(&mut self, end: End, input: u8, service_level: u8) -> Result<LaneId, Discard> {
        if self.port(end).state != PortState::ACTIVE {
            self.port_mut(end).counters.count_inactive(1);
            return Err(Discard::Inactive(end));
        }
        let Some(lane) =
            self.port(end).lane_for(input, service_level).map(|lane| LaneId { end, lane })
        else {
            self.port_mut(end).counters.discards += 1;
            return Err(Discard::NoLane(end));
        };
        let clock = self.pace.clock;
        let queue = self.pace.lane_mut(lane);
        if clock < queue.stalled_until {
            self.port_mut(end).counters.count_expired();
            Err(Discard::Expired(end))
        } else if queue.bytes > MAX_QUEUED_BYTES {
            self.port_mut(end).counters.discards += 1;
            Err(Discard::Overflow(end))
        } else {
            Ok(lane)
        }
    }

    /// Puts a port's next packet on the wire, if that is free and a lane has credits.
    pub(super) fn start_sending(&mut self, end: End) {
        // The queues are moved out, so that the port can be borrowed beside them.
        let mut egress = std::mem::take(self.pace.egress_mut(end));
        let Egress { on_wire, lanes, arbiter, .. } = &mut egress;
        let ready = |lane: u8| lanes.get(usize::from(lane))?.ready_blocks();
        let chosen = on_wire.is_none().then(|| arbiter.pick(self.port(end), ready)).flatten();
        *self.pace.egress_mut(end) = egress;
        let lane = chosen.map(|lane| LaneId { end, lane });
        if let Some((id, transit)) = lane.and_then(|id| Some((id, self.dequeue(id)?))) {
            let lane = self.pace.lane_mut(id);
            lane.used_blocks += transit.blocks();
            lane.expired_in_a_row = 0;
            self.pace.schedule(self.time_at(end, transit.packet.load.bytes), Event::Sent(end));
            self.pace.egress_mut(end).on_wire = Some((id.lane, transit));
        }
        self.note_waiting(end);
    }

    /// Takes a lane's next packet, and lets whoever fills that lane go on.
    pub(super) fn dequeue(&mut self, id: LaneId) -> Option<Transit> {
        let clock = self.pace.clock;
        let mut transit = self.pace.lane_mut(id).pop(clock)?;
        self.leave_source(&mut transit);
        self.release_senders(id);
        Some(transit)
    }

    pub(super) fn finish_sending(&mut self, envs: &[Env], now: Time, end: End) {
        let Some((lane, mut transit)) = self.pace.egress_mut(end).on_wire.take() else { return };
        self.return_credits(&mut transit);
        transit.credit_owner = Some(LaneId { end, lane });
        transit.hops += 1;
        match self.cross(end, transit.packet) {
            Ok(at) => self.arrive(envs, now, at, transit),
            Err(discard) => self.discard(transit, discard),
        }
        self.start_sending(end);
    }

    fn arrive(&mut self, envs: &[Env], now: Time, at: End, mut transit: Transit) {
        let load = transit.packet.load;
        if !self.is_switch(at.node) || ends_at(self.node(at.node), load) {
            match self.cross_router(at, &mut transit) {
                Some(Ok(exit)) => self.enqueue(exit, 0, transit),
                Some(Err(discard)) => self.discard(transit, discard),
                None => self.consume(envs, now, at, transit),
            }
        } else if transit.hops >= MAX_HOPS {
            self.nodes[at.node].no_route += 1;
            self.discard(transit, Discard::Loop);
        } else if load.lid.is_multicast() {
            transit.copies = Some(Arc::new(()));
            for exit in self.replicate(at, load) {
                self.pace.guest_packets += 1;
                self.enqueue(exit, at.port, transit.clone());
            }
            self.retire(&mut transit);
        } else {
            match self.exit_port(at, load) {
                Some(exit) => self.enqueue(exit, at.port, transit),
                None => self.discard(transit, Discard::NoRoute(at)),
            }
        }
    }

    /// If the packet is for a router at `at` to forward, readdresses it and returns its exit.
    fn cross_router(&mut self, at: End, transit: &mut Transit) -> Option<Result<End, Discard>> {
        let Contents::Guest(packet) = &mut transit.contents else { return None };
        let passed = self
            .is_in_transit(at, &packet.headers)
            .then(|| self.pass_router(at, &packet.headers, 1))?;
        Some(passed.map(|(exit, headers)| {
            packet.headers = headers;
            transit.packet.readdress(&headers);
            transit.hops = 0;
            self.record(exit, || headers.encode(&packet.payload), None);
            exit
        }))
    }

    fn consume(&mut self, envs: &[Env], now: Time, at: End, mut transit: Transit) {
        if let (Contents::Guest(packet), Place::Local(_)) =
            (&transit.contents, &self.nodes[at.node].place)
        {
            PacketBatch::with_one(packet.headers, &packet.payload, |batch| {
                self.deliver(envs, now, [packet.from, at], batch)
            });
            self.pace.senders.note_news();
        }
        self.retire(&mut transit);
    }

    /// Drops a packet that its port has counted.
    pub(super) fn discard(&mut self, mut transit: Transit, discard: Discard) {
        if let Contents::Guest(packet) = &transit.contents {
            let quantum = std::mem::replace(&mut self.losses.sender, packet.qp);
            self.losses.origin = Some((packet.from, packet.first_lid));
            self.note_discard(packet.from, &packet.headers, discard);
            self.losses.origin = None;
            self.losses.sender = quantum;
        }
        self.retire(&mut transit);
    }

    fn retire(&mut self, transit: &mut Transit) {
        self.pace.guest_packets -= usize::from(matches!(transit.contents, Contents::Guest(_)));
        self.leave_source(transit);
        self.return_credits(transit);
    }

    fn return_credits(&mut self, transit: &mut Transit) {
        let is_last = transit.copies.take().is_none_or(|copies| Arc::into_inner(copies).is_some());
        if let Some(credit_owner) = transit.credit_owner.filter(|_| is_last) {
            self.pace.lane_mut(credit_owner).used_blocks -= transit.blocks();
            self.start_sending(credit_owner.end);
        }
    }
}
