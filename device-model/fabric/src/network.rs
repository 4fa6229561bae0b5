//! The stations and their links.

use std::collections::HashSet;

use vhca_abi::command::{LinkLayer, PortState};
use vhca_hca::{Config, Hca, Observers};
use vhca_management::Node;

use crate::{
    Addressing, Dispersion, Tap, Topology,
    dispersion::Queue,
    outside::{Hosts, Outside},
    screening::PacketRule,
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
    pub(crate) wire: Observers,
    pub(crate) packet_rules: Vec<PacketRule>,
    pub(crate) is_traced: bool,
    /// One of the four above must see each packet by itself.
    pub(crate) is_screened: bool,
    /// Packets are screened, or must pass the checks of an Ethernet port.
    pub(crate) has_egress_hooks: bool,
    /// Both ends of each cable that a fault rule has pulled.
    pub(crate) cut: HashSet<End>,
    pub(crate) addressing: Addressing,
    pub(crate) link_layer: LinkLayer,
    /// On Ethernet, the ports by their nicknames from 1.
    pub(crate) nicknamed: Vec<End>,
    pub(crate) outside: Outside,
    pub(crate) delayed: DelayLine,
    pub(crate) dispersion: Option<Dispersion>,
    /// The time of the links' queues, at which all of them are empty.
    pub(crate) queue_clock: u64,
    /// The stations whose links have changed in this pass.
    pub(crate) retrained: Vec<usize>,
}

impl Network {
    pub(crate) fn new(topology: &Topology, addressing: Addressing, config: Config) -> Self {
        let mut network = Self {
            hcas: Vec::new(),
            hosted: Vec::new(),
            stations: Vec::new(),
            tap: None,
            wire: Observers::default(),
            packet_rules: Vec::new(),
            is_traced: false,
            is_screened: false,
            has_egress_hooks: config.link_layer == LinkLayer::ETHERNET,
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

    pub(crate) fn ends_of(&self, station: usize) -> Vec<End> {
        self.links(station).map(|(port, _)| End { station, port }).collect()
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
}
