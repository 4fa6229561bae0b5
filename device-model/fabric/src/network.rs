//! Carrying a packet from port to port, as the switches' tables say.

use vhca_abi::{
    command::PortState,
    ids::{Lid, QpNumber},
};
use vhca_hca::{Bus, CacheSize, Hca, Host, Payload, Time};
use vhca_management::{Disposal, Exit, Node, Packet};
use vhca_wire::{Headers, Service};

use crate::{Tap, Topology, Verdict, dispersion::Queue, tap::DelayLine};

/// A locally administered EUI-64 that spells "vhca". An HCA's place, from 1, is added to it.
/// The first byte must not be 2: Linux's SRP target listens on the GUID, and those ids are reserved.
const HCA_GUIDS: u64 = 0x7668_6361_0000_0000;
const SWITCH_GUIDS: u64 = HCA_GUIDS + (1 << 20);
/// Wrong tables can send a packet round in a circle. It is dropped after this many links.
pub(crate) const MAX_HOPS: usize = 64;

/// A port of a station. The stations are the topology's HCAs, and then its switches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct End {
    pub(crate) station: usize,
    pub(crate) port: u8,
}

pub(crate) struct Station {
    place: Place,
    /// By port: the other end of its link.
    pub(crate) peers: Vec<Option<End>>,
    /// By port: the packets and bytes sent, which management cannot reset.
    pub(crate) load: Vec<(u64, u64)>,
    /// By port.
    pub(crate) queues: Vec<Queue>,
    pub(crate) forwarded: u64,
    pub(crate) no_route: u64,
}

enum Place {
    /// The index of an HCA that has a host.
    Hosted(usize),
    /// A switch, or an HCA that only answers management.
    Alone(Node),
}

pub(crate) struct Network {
    pub(crate) hcas: Vec<Hca>,
    /// The station of each of `hcas`.
    pub(crate) hosted: Vec<usize>,
    pub(crate) stations: Vec<Station>,
    pub(crate) tap: Option<Box<dyn Tap>>,
    pub(crate) delayed: DelayLine,
    /// The time of the links' queues, at which all of them are empty.
    pub(crate) queue_clock: u64,
    /// The stations whose links have changed in this pass.
    retrained: Vec<usize>,
}

impl Network {
    pub(crate) fn new(topology: &Topology, cache: CacheSize) -> Self {
        let mut network = Self {
            hcas: Vec::new(),
            hosted: Vec::new(),
            stations: Vec::new(),
            tap: None,
            delayed: DelayLine::default(),
            queue_clock: 0,
            retrained: Vec::new(),
        };
        for (number, hca) in (1..).zip(&topology.hcas) {
            let node = Node::hca(HCA_GUIDS + number, hca.name.clone(), hca.ports);
            let place = if hca.node.is_some() {
                network.hosted.push(network.stations.len());
                network.hcas.push(Hca::new(node, cache));
                Place::Hosted(network.hcas.len() - 1)
            } else {
                Place::Alone(node)
            };
            network.add(place, hca.ports);
        }
        for (number, switch) in (1..).zip(&topology.switches) {
            network.add(
                Place::Alone(Node::switch(
                    SWITCH_GUIDS + number,
                    switch.name.clone(),
                    switch.ports,
                )),
                switch.ports,
            );
        }
        for &([a, b], link) in &topology.links {
            for (end, peer) in [(a, b), (b, a)] {
                network.stations[end.station].peers[usize::from(end.port)] = Some(peer);
                let node = network.node_mut(end.station);
                node.port_mut(end.port).link = link;
                node.train(end.port, true);
            }
        }
        network
    }

    fn add(&mut self, place: Place, ports: u8) {
        let ports = usize::from(ports) + 1;
        self.stations.push(Station {
            place,
            peers: vec![None; ports],
            load: vec![(0, 0); ports],
            queues: vec![Queue::default(); ports],
            forwarded: 0,
            no_route: 0,
        });
    }

    #[inline]
    pub(crate) fn node(&self, station: usize) -> &Node {
        match &self.stations[station].place {
            Place::Hosted(index) => self.hcas[*index].node(),
            Place::Alone(node) => node,
        }
    }

    #[inline]
    pub(crate) fn node_mut(&mut self, station: usize) -> &mut Node {
        match &mut self.stations[station].place {
            Place::Hosted(index) => self.hcas[*index].node_mut(),
            Place::Alone(node) => node,
        }
    }

    #[inline]
    pub(crate) fn peer(&self, end: End) -> Option<End> {
        *self.stations[end.station].peers.get(usize::from(end.port))?
    }

    /// Returns whether the packet goes on at once.
    #[inline]
    pub(crate) fn passes_tap(
        &mut self,
        now: Time,
        from: End,
        headers: &Headers,
        payload: Payload<'_>,
    ) -> bool {
        let Some(tap) = &mut self.tap else {
            return true;
        };
        let verdict = tap.inspect(now, headers, payload);
        if let Verdict::Delay(delay) | Verdict::Duplicate(delay) = verdict {
            self.delayed.push(now + delay, from, *headers, payload.to_vec());
        }
        matches!(verdict, Verdict::Pass | Verdict::Duplicate(_))
    }

    /// Takes a packet that an HCA sends to every port that it is for.
    #[inline]
    pub(crate) fn carry<H: Host + 'static>(
        &mut self,
        buses: &[Bus<H>],
        now: Time,
        from: End,
        headers: &Headers,
        payload: Payload<'_>,
    ) {
        if headers.lrh.destination.is_multicast() {
            for to in self.flood(from, headers, payload.len()) {
                self.deliver(buses, now, to, headers, payload);
            }
        } else if let Some(to) = self.route(from, headers, payload.len()) {
            if headers.bth.destination.0 > 1 {
                self.deliver(buses, now, to, headers, payload);
            } else {
                self.manage(buses, now, to, *headers, payload);
            }
        }
    }

    /// Acts on what hosts have asked of their own links, and sends the traps that are waiting.
    #[inline]
    pub(crate) fn run_agents<H: Host + 'static>(&mut self, buses: &[Bus<H>], now: Time) {
        for index in 0..self.hosted.len() {
            self.retrain(self.hosted[index]);
            self.send_traps(buses, now, self.hosted[index]);
        }
        while let Some(station) = self.retrained.pop() {
            self.send_traps(buses, now, station);
        }
    }

    #[inline]
    fn send_traps<H: Host + 'static>(&mut self, buses: &[Bus<H>], now: Time, station: usize) {
        while let Some(trap) = self.node_mut(station).next_trap() {
            if let Some(to) = self.send_own(End { station, port: 0 }, &trap) {
                self.manage(buses, now, to, trap.headers, trap.mad.0.as_slice().into());
            }
        }
    }

    /// The port at which a packet ends that the agents of `at` have made.
    fn send_own(&mut self, at: End, packet: &Packet) -> Option<End> {
        let exit = match packet.exit {
            Exit::Port(port) => End { port, ..at },
            Exit::Routed => self.way_out(at, packet.headers.lrh.destination)?,
        };
        self.route(exit, &packet.headers, packet.mad.0.len())
    }

    #[inline]
    pub(crate) fn deliver<H: Host + 'static>(
        &mut self,
        buses: &[Bus<H>],
        now: Time,
        to: End,
        headers: &Headers,
        payload: Payload<'_>,
    ) {
        if let Place::Hosted(index) = self.stations[to.station].place {
            self.hcas[index].receive(&buses[index], now, to.port, headers, payload);
        }
    }

    /// Follows a packet for QP0 or QP1, and whatever the agents send in its place.
    #[cold]
    fn manage<H: Host + 'static>(
        &mut self,
        buses: &[Bus<H>],
        now: Time,
        mut at: End,
        mut headers: Headers,
        payload: Payload<'_>,
    ) {
        // Only QP0 may speak to QP0, or any process could manage the subnet.
        let may_pass = matches!(headers.service, Service::Ud(deth) if is_subnet(&headers) == (deth.source == QpNumber(0)));
        let Some(mut mad) = payload.to_mad().filter(|_| may_pass) else { return };
        // There and back by a directed route takes a step at each switch.
        for _ in 0..=2 * MAX_HOPS {
            let node = self.node_mut(at.station);
            let lid = headers.lrh.destination;
            let is_addressed = node.port(node.addressed_port(at.port)).has_lid(lid)
                || (lid == Lid::PERMISSIVE && is_subnet(&headers));
            let packet = match if is_addressed {
                node.take_mad(at.port, &headers, mad)
            } else {
                Disposal::ForSoftware
            } {
                Disposal::ForSoftware => {
                    return self.deliver(buses, now, at, &headers, mad.0.as_slice().into());
                }
                Disposal::Dropped => return,
                Disposal::Send(packet) => packet,
            };
            (headers, mad) = (packet.headers, packet.mad);
            let next = self.send_own(at, &packet);
            // The answer has left, so the link that it used may now go down.
            self.retrain(at.station);
            let Some(next) = next else { return };
            at = next;
        }
    }

    /// The port at which a unicast packet ends, unless it is lost on the way.
    #[inline]
    fn route(&mut self, mut from: End, headers: &Headers, length: usize) -> Option<End> {
        let lid = headers.lrh.destination;
        if self.node(from.station).port(from.port).has_lid(lid) {
            return Some(from);
        }
        for _ in 0..MAX_HOPS {
            let to = self.cross(from, headers, length)?;
            let node = self.node(to.station);
            if node.tables.is_none() || lid == Lid::PERMISSIVE || node.port(0).has_lid(lid) {
                return Some(to);
            }
            from = self.way_out(to, lid)?;
        }
        self.stations[from.station].no_route += 1;
        None
    }

    /// Where a switch sends a packet that has come in at `at`.
    #[inline]
    pub(crate) fn way_out(&mut self, at: End, lid: Lid) -> Option<End> {
        let node = self.node_mut(at.station);
        let port =
            node.tables.as_ref()?.route(lid).filter(|port| (1..=node.port_count()).contains(port));
        if port.is_some() {
            self.stations[at.station].forwarded += 1;
        } else {
            node.port_mut(at.port).counters.relay_errors += 1;
            self.stations[at.station].no_route += 1;
        }
        Some(End { port: port?, ..at })
    }

    /// The HCAs' ports that get a multicast packet: the sender's own, and those that the switches
    /// copy it to. No switch copies it twice, even if the tables have a loop.
    fn flood(&mut self, from: End, headers: &Headers, length: usize) -> Vec<End> {
        let (mut reached, mut exits, mut passed) = (vec![from], vec![from], Vec::new());
        while let Some(exit) = exits.pop() {
            let Some(to) = self.cross(exit, headers, length) else { continue };
            let node = self.node(to.station);
            match &node.tables {
                None => reached.push(to),
                Some(_) if passed.contains(&to.station) => {}
                Some(tables) => {
                    passed.push(to.station);
                    let ports = (1..=node.port_count()).filter(|&port| {
                        port != to.port && tables.floods(headers.lrh.destination, port)
                    });
                    let before = exits.len();
                    exits.extend(ports.map(|port| End { port, ..to }));
                    self.stations[to.station].forwarded += (exits.len() - before) as u64;
                }
            }
        }
        reached
    }

    /// Sends a packet over one link, if the states of both ports allow that.
    #[inline]
    pub(crate) fn cross(&mut self, from: End, headers: &Headers, length: usize) -> Option<End> {
        let (may_send, may_take) = if is_subnet(headers) {
            (PortState::INIT, PortState::INIT)
        } else {
            (PortState::ACTIVE, PortState::ARMED)
        };
        let state = |end: End| self.node(end.station).port(end.port).state.0;
        let to = self.peer(from).filter(|&to| state(from) >= may_send.0 && state(to) >= may_take.0);
        let (bytes, multicast) =
            (headers.wire_bytes(length) as u64, u64::from(headers.lrh.destination.is_multicast()));
        let sender = &mut self.node_mut(from.station).port_mut(from.port).counters;
        let Some(to) = to else {
            sender.discards += 1;
            return None;
        };
        sender.sent_packets += 1;
        sender.sent_words += bytes / 4;
        sender.sent_multicast += multicast;
        let load = &mut self.stations[from.station].load[usize::from(from.port)];
        *load = (load.0 + 1, load.1 + bytes);
        let receiver = &mut self.node_mut(to.station).port_mut(to.port).counters;
        receiver.received_packets += 1;
        receiver.received_words += bytes / 4;
        receiver.received_multicast += multicast;
        Some(to)
    }

    #[inline]
    fn retrain(&mut self, station: usize) {
        while let Some(port) = self.node_mut(station).next_retraining() {
            let ends = [Some(End { station, port }), self.peer(End { station, port })];
            let up = ends.iter().all(|end| {
                end.is_some_and(|end| self.node(end.station).port(end.port).is_enabled())
            });
            for end in ends.into_iter().flatten() {
                self.node_mut(end.station).train(end.port, up);
                self.retrained.push(end.station);
            }
        }
    }
}

/// Whether the packet travels on VL15, which needs no active port.
#[inline]
fn is_subnet(headers: &Headers) -> bool {
    headers.bth.destination == QpNumber(0)
}
