//! The stations and their links, and what becomes of the packets that an HCA or an agent sends.

use std::collections::HashSet;

use vhca_abi::ids::{Lid, QpNumber};
use vhca_hca::{Burst, Bus, Config, Hca, Payload, Time, Train, Turn};
use vhca_management::{Disposal, Exit, Node, Packet};
use vhca_wire::{Headers, Service};

use crate::{
    Addressing, Captured, Dispersion, Tap, Topology,
    dispersion::Queue,
    forwarding::{Load, MAX_HOPS, is_subnet},
    screening::PacketRule,
    tap::DelayLine,
};

/// A locally administered EUI-64 that spells "vhca". An HCA's place, from 1, is added to it.
/// The first byte must not be 2: Linux's SRP target listens on the GUID, and those ids are reserved.
const HCA_GUIDS: u64 = 0x7668_6361_0000_0000;
const SWITCH_GUIDS: u64 = HCA_GUIDS + (1 << 20);

/// A port of a station. The stations are the topology's HCAs, and then its switches.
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
    /// A switch, or an HCA that only answers management.
    Alone(Node),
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
            addressing,
            delayed: DelayLine::default(),
            dispersion: topology.dispersion,
            queue_clock: 0,
            retrained: Vec::new(),
        };
        for (number, hca) in (1..).zip(&topology.hcas) {
            let node = Node::hca(HCA_GUIDS + number, hca.name.clone(), hca.ports);
            let place = if hca.node.is_some() {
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
        for &([a, b], link) in &topology.links {
            for (end, peer) in [(a, b), (b, a)] {
                network.stations[end.station].cables[usize::from(end.port)].peer = Some(peer);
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
            cables: vec![Cable::default(); ports],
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
        self.stations[end.station].cables.get(usize::from(end.port))?.peer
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
        sender: (End, QpNumber),
        train: Train<'_>,
    ) {
        for packet in train.split() {
            if self.screen(buses, now, sender, &packet) {
                self.carry(buses, now, sender.0, &packet);
            }
        }
    }

    /// Takes packets that an HCA sends to every port that they are for.
    #[inline(always)]
    pub(crate) fn carry(&mut self, buses: &[Bus], now: Time, from: End, train: &Train<'_>) {
        let headers = train.first();
        if headers.lrh.destination.is_multicast() {
            for to in self.flood(from, Load::of(train)) {
                self.deliver(buses, now, to, train);
            }
        } else if let Some(to) = self.route(from, Load::of(train)) {
            if headers.bth.destination.0 > 1 {
                return self.deliver(buses, now, to, train);
            }
            for packet in train.packets() {
                self.manage(buses, now, to, train.headers(packet), train.payload(packet));
            }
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

    #[inline]
    pub(crate) fn deliver(&mut self, buses: &[Bus], now: Time, to: End, train: &Train<'_>) {
        if let Place::Hosted(index) = self.stations[to.station].place {
            self.hcas[index].receive(&buses[index], now, to.port, train);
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
                    return Train::with_one(headers, &mad.0, |train| {
                        self.deliver(buses, now, at, train)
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
    pub(crate) fn train_link(&mut self, end: End) -> bool {
        let ends = [Some(end), self.peer(end)];
        let is_ready = |end: End| {
            self.node(end.station).port(end.port).is_enabled() && !self.cut.contains(&end)
        };
        let up = ends.iter().all(|end| end.is_some_and(is_ready));
        for end in ends.into_iter().flatten() {
            self.node_mut(end.station).train(end.port, up);
            self.retrained.push(end.station);
        }
        up
    }
}
