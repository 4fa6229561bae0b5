//! The stations and their links, and what becomes of the packets that an HCA or an agent sends.

use std::collections::HashSet;

use vhca_abi::{
    command::{LinkLayer, PortState},
    ids::{Lid, QpNumber},
};
use vhca_hca::{Burst, Bus, Config, Hca, Payload, Time, Train, Turn};
use vhca_management::{Disposal, Exit, Node, Packet};
use vhca_wire::{Headers, Service};

use crate::{
    Addressing, Captured, Dispersion, Tap, Topology,
    dispersion::Queue,
    forwarding::{Load, MAX_HOPS, ends_at, is_subnet},
    outside::{Hosts, Outside},
    screening::{PacketRule, Sender},
    tap::DelayLine,
};

/// A locally administered EUI-64 that spells "vhca". An HCA's place, from 1, is added to it.
/// The first byte must not be 2: Linux's SRP target listens on the GUID, and those ids are reserved.
const HCA_GUIDS: u64 = 0x7668_6361_0000_0000;
const SWITCH_GUIDS: u64 = HCA_GUIDS + (1 << 20);

/// A port of a station. The stations are the topology's HCAs, then its switches, and last one that
/// stands for all that is outside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct End {
    pub(crate) station: usize,
    pub(crate) port: u8,
}

pub(crate) struct Station {
    pub(crate) place: Place,
    /// By port.
    pub(crate) cables: Vec<Cable>,
    pub(crate) forwarded: u64,
    pub(crate) no_route: u64,
}

/// One direction of a link.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cable {
    pub(crate) peer: Option<End>,
    /// What has been sent, which management cannot reset.
    pub(crate) packets: u64,
    pub(crate) bytes: u64,
    pub(crate) queue: Queue,
}

#[repr(u8)]
pub(crate) enum Place {
    /// The index of an HCA that has a host.
    Hosted(usize),
    /// A switch, or an HCA that only answers management, or whose VM has a device of its own.
    Alone(Node),
    /// A stand-in for a station on another host, with the trunk that leads there. It has no tables,
    /// and its ports take everything.
    Away(Node, usize),
}

pub(crate) struct Network {
    pub(crate) hcas: Vec<Hca>,
    /// The station of each of `hcas`.
    pub(crate) hosted: Vec<usize>,
    pub(crate) stations: Vec<Station>,
    pub(crate) tap: Option<Box<dyn Tap>>,
    pub(crate) capture: Option<Box<dyn FnMut(Captured) + Send>>,
    pub(crate) packet_rules: Vec<PacketRule>,
    pub(crate) is_traced: bool,
    /// One of the four above must see each packet by itself.
    pub(crate) is_screened: bool,
    /// Both ends of each cable that a fault rule has pulled.
    pub(crate) cut: HashSet<End>,
    pub(crate) addressing: Addressing,
    pub(crate) link_layer: LinkLayer,
    /// On Ethernet, the ports by their nicknames from 1.
    pub(crate) nicknamed: Vec<End>,
    pub(crate) outside: Outside,
    pub(crate) delayed: DelayLine,
    dispersion: Option<Dispersion>,
    /// The time of the links' queues, at which all of them are empty.
    pub(crate) queue_clock: u64,
    /// The stations whose links have changed in this pass.
    retrained: Vec<usize>,
}

impl Network {
    pub(crate) fn new(topology: &Topology, addressing: Addressing, config: Config) -> Self {
        let mut network = Self {
            hcas: Vec::new(),
            hosted: Vec::new(),
            stations: Vec::new(),
            tap: None,
            capture: None,
            packet_rules: Vec::new(),
            is_traced: false,
            is_screened: false,
            cut: HashSet::new(),
            addressing: if config.link_layer == LinkLayer::ETHERNET {
                Addressing::Preset
            } else {
                addressing
            },
            link_layer: config.link_layer,
            nicknamed: Vec::new(),
            outside: Outside::default(),
            delayed: DelayLine::default(),
            dispersion: topology.dispersion,
            queue_clock: 0,
            retrained: Vec::new(),
        };
        for (number, hca) in (1..).zip(&topology.hcas) {
            let node = Node::hca(HCA_GUIDS + number, hca.name.clone(), hca.ports);
            let place = if topology.is_hosted(hca) {
                network.hosted.push(network.stations.len());
                network.hcas.push(Hca::new(node, config));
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
        network.add(Place::Alone(Node::hca(0, "outside".into(), 1)), 1);
        for &([a, b], link) in &topology.links {
            for (end, peer) in [(a, b), (b, a)] {
                network.stations[end.station].cables[usize::from(end.port)].peer = Some(peer);
                let node = network.node_mut(end.station);
                node.port_mut(end.port).link = link;
                node.train(end.port, true);
            }
        }
        if network.addressing == Addressing::Preset {
            network.preset_addresses();
        }
        network.leave_to_other_hosts(topology);
        network
    }

    /// Puts stand-ins in the places of the other hosts' stations, with the links to them down.
    fn leave_to_other_hosts(&mut self, topology: &Topology) {
        self.outside.hosts = Hosts::new(topology);
        let trunks: Vec<_> =
            topology.members().map(|member| Hosts::trunk_to(topology, member.host)).collect();
        for (station, trunk) in
            trunks.iter().enumerate().filter_map(|(station, trunk)| Some((station, (*trunk)?)))
        {
            let mut node = std::mem::take(self.node_mut(station));
            node.tables = None;
            (1..=node.port_count()).for_each(|port| node.port_mut(port).state = PortState::ACTIVE);
            self.stations[station].place = Place::Away(node, trunk);
        }
        for (own, far) in topology.links.iter().flat_map(|&([a, b], _)| [(a, b), (b, a)]) {
            if let (None, Some(trunk)) = (trunks[own.station], trunks[far.station]) {
                self.outside.hosts.add_link(trunk, own, far);
                self.node_mut(own.station).port_mut(own.port).enter(PortState::DOWN);
            }
        }
    }

    fn add(&mut self, place: Place, ports: u8) {
        let ports = usize::from(ports) + 1;
        self.stations.push(Station {
            place,
            cables: vec![Cable::default(); ports],
            forwarded: 0,
            no_route: 0,
        });
    }

    #[inline]
    pub(crate) fn node(&self, station: usize) -> &Node {
        match &self.stations[station].place {
            Place::Hosted(index) => self.hcas[*index].node(),
            Place::Alone(node) | Place::Away(node, _) => node,
        }
    }

    #[inline]
    pub(crate) fn node_mut(&mut self, station: usize) -> &mut Node {
        match &mut self.stations[station].place {
            Place::Hosted(index) => self.hcas[*index].node_mut(),
            Place::Alone(node) | Place::Away(node, _) => node,
        }
    }

    #[inline]
    pub(crate) fn peer(&self, end: End) -> Option<End> {
        self.stations[end.station].cables.get(usize::from(end.port))?.peer
    }

    /// The port that stands for all that is outside the topology.
    pub(crate) fn beyond(&self) -> End {
        End { station: self.stations.len() - 1, port: 1 }
    }

    /// A port, as `name:port`.
    pub(crate) fn name_of(&self, end: End) -> String {
        format!("{}:{}", self.node(end.station).description, end.port)
    }

    /// Gives a turn on HCA `index`, and delivers it. Returns false if no QP was waiting for one.
    #[inline(always)]
    pub(crate) fn give_turn<'m>(
        &mut self,
        buses: &'m [Bus],
        now: Time,
        (index, turn): (usize, Turn),
        burst: &mut Burst<'m>,
    ) -> bool {
        let is_wanted = self.hcas[index].wants(turn);
        if is_wanted {
            self.hcas[index].transmit(&buses[index], now, turn, burst);
            self.send(buses, now, index, burst);
        }
        is_wanted
    }

    /// Takes the packets of a turn of HCA `index` to where they are going.
    #[inline(never)]
    fn send(&mut self, buses: &[Bus], now: Time, index: usize, burst: &Burst<'_>) {
        let from = End { station: self.hosted[index], port: burst.port };
        if let Some(policy) = self.dispersion {
            return self.disperse(buses, now, from, burst, policy);
        }
        for train in burst.trains() {
            if self.is_screened {
                self.carry_screened(buses, now, (from, burst.qp), train);
            } else {
                self.carry(buses, now, from, &train);
            }
        }
    }

    #[cold]
    fn carry_screened(
        &mut self,
        buses: &[Bus],
        now: Time,
        (from, qp): (End, QpNumber),
        train: Train<'_>,
    ) {
        for packet in train.split() {
            if self.screen(buses, now, Sender { from, qp, frame: None }, &packet) {
                self.carry(buses, now, from, &packet);
            }
        }
    }

    /// Takes packets that an HCA sends to every port that they are for.
    #[inline(always)]
    pub(crate) fn carry(&mut self, buses: &[Bus], now: Time, from: End, train: &Train<'_>) {
        let load = Load::of(train);
        if load.lid.is_multicast() {
            self.carry_to_many(buses, now, from, train);
        } else if let Some(to) = self.route(from, load) {
            self.finish(buses, now, [from, to], train);
        }
    }

    #[cold]
    fn carry_to_many(&mut self, buses: &[Bus], now: Time, from: End, train: &Train<'_>) {
        if self.is_ethernet() {
            return self.broadcast(buses, now, from, train);
        }
        let first = self.cross(from, Load::of(train));
        for to in [from].into_iter().chain(self.flood(first, Load::of(train))) {
            self.deliver(buses, now, [from, to], train);
        }
    }

    /// Takes packets on that have come from another host, over the link from `far` to `at`.
    pub(crate) fn carry_on(
        &mut self,
        buses: &[Bus],
        now: Time,
        [far, at]: [End; 2],
        train: &Train<'_>,
    ) {
        let load = Load::of(train);
        if !self.admit(at, load) {
            return;
        }
        if load.lid.is_multicast() {
            for to in self.flood(Some(at), load) {
                self.deliver(buses, now, [far, to], train);
            }
        } else if ends_at(self.node(at.station), load) {
            self.finish(buses, now, [far, at], train);
        } else if let Some(to) = self.way_out(at, load).and_then(|exit| self.route(exit, load)) {
            self.finish(buses, now, [far, to], train);
        }
    }

    /// Hands unicast packets to the port at the end of their route, or to its agents.
    #[inline(always)]
    fn finish(&mut self, buses: &[Bus], now: Time, [from, to]: [End; 2], train: &Train<'_>) {
        if train.first().bth.destination.0 > 1 || self.is_ethernet() {
            return self.deliver(buses, now, [from, to], train);
        }
        for packet in train.packets() {
            self.manage(buses, now, to, train.headers(packet), train.payload(packet));
        }
    }

    /// Acts on what hosts have asked of their own links, and sends the traps that are waiting.
    #[inline]
    pub(crate) fn run_agents(&mut self, buses: &[Bus], now: Time) {
        for index in 0..self.hosted.len() {
            if !self.hcas[index].node().needs_fabric() {
                continue;
            }

            self.retrain(self.hosted[index]);
            self.send_traps(buses, now, self.hosted[index]);
        }
        while let Some(station) = self.retrained.pop() {
            self.send_traps(buses, now, station);
        }
    }

    #[cold]
    fn send_traps(&mut self, buses: &[Bus], now: Time, station: usize) {
        while let Some(trap) = self.node_mut(station).next_trap() {
            if let Some(to) = self.send_own(End { station, port: 0 }, &trap) {
                self.manage(buses, now, to, trap.headers, trap.mad.0.as_slice().into());
            }
        }
    }

    /// The port at which a packet ends that the agents of `at` have made.
    fn send_own(&mut self, at: End, packet: &Packet) -> Option<End> {
        let load = Train::with_one(packet.headers, &packet.mad.0, Load::of);
        let exit = match packet.exit {
            Exit::Port(port) => End { port, ..at },
            Exit::Routed => self.way_out(at, load)?,
        };
        self.record(exit, || packet.headers.encode(&packet.mad.0), None);
        self.route(exit, load)
    }

    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        buses: &[Bus],
        now: Time,
        [from, to]: [End; 2],
        train: &Train<'_>,
    ) {
        match self.stations[to.station].place {
            Place::Hosted(index) => self.hcas[index].receive(&buses[index], now, to.port, train),
            Place::Away(_, trunk) => self.send_away(now, [from, to], trunk, train),
            Place::Alone(_) if self.is_ethernet() => self.send_frames(now, from, train),
            Place::Alone(_) => {}
        }
    }

    /// Follows a packet for QP0 or QP1, and whatever the agents send in its place.
    #[cold]
    fn manage(
        &mut self,
        buses: &[Bus],
        now: Time,
        mut at: End,
        mut headers: Headers,
        payload: Payload<'_>,
    ) {
        // Only QP0 may speak to QP0, or any process could manage the subnet.
        let may_pass = matches!(headers.service, Service::Ud(deth) if is_subnet(&headers) == (deth.source == QpNumber(0)));
        let Some(mut mad) = payload.to_mad().filter(|_| may_pass) else { return };
        // As on VL15, these are never held.
        let nobody = self.beyond();
        // There and back by a directed route takes a step at each switch.
        for _ in 0..=2 * MAX_HOPS {
            let is_away = self.is_away(at);
            let node = self.node_mut(at.station);
            let lid = headers.lrh.destination;
            let is_addressed = node.port(node.addressed_port(at.port)).has_lid(lid)
                || (lid == Lid::PERMISSIVE && is_subnet(&headers));
            let packet = match if is_addressed && !is_away {
                node.take_mad(at.port, &headers, mad)
            } else {
                Disposal::ForSoftware
            } {
                Disposal::ForSoftware => {
                    return Train::with_one(headers, &mad.0, |train| {
                        self.deliver(buses, now, [nobody, at], train)
                    });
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

    #[cold]
    fn retrain(&mut self, station: usize) {
        while let Some(port) = self.node_mut(station).next_retraining() {
            self.train_link(End { station, port });
        }
    }

    /// Takes the link at `end` down, and then up if it can be. Returns whether it is up.
    fn train_link(&mut self, end: End) -> bool {
        let ends = [Some(end), self.peer(end)];
        let mut up = ends[1].is_some();
        for end in ends.into_iter().flatten() {
            up &= match self.stations[end.station].place {
                Place::Away(_, trunk) => self.outside.hosts.train(trunk, end),
                _ => self.lets_link_up(end),
            };
        }
        for end in self.own_ends(end) {
            self.node_mut(end.station).train(end.port, up);
            self.retrained.push(end.station);
        }
        up
    }

    /// Trains a link as if its cable had just been plugged in.
    pub(crate) fn replug(&mut self, end: End) {
        if self.train_link(end) && self.addressing == Addressing::Preset {
            for end in self.own_ends(end) {
                self.node_mut(end.station).port_mut(end.port).enter(PortState::ACTIVE);
            }
        }
    }

    pub(crate) fn lets_link_up(&self, end: End) -> bool {
        self.node(end.station).port(end.port).is_enabled() && !self.cut.contains(&end)
    }

    /// The ends of the link at `end` that are on this host.
    pub(crate) fn own_ends(&self, end: End) -> Vec<End> {
        [Some(end), self.peer(end)]
            .into_iter()
            .flatten()
            .filter(|&end| !self.is_away(end))
            .collect()
    }
}
