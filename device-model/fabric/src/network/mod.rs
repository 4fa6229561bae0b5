//! The nodes and their links.

pub(crate) mod addressing;
mod cable_faults;
pub(crate) mod flows;
pub(crate) mod forwarding;
pub(crate) mod hops;
pub(crate) mod losses;
pub(crate) mod names;
pub(crate) mod netdev;
pub(crate) mod outside;
mod pace;
mod routers;
pub(crate) mod training;

use std::collections::{BTreeSet, HashSet};

use vhca_abi::command::{LinkLayer, PortState};
use vhca_hca::{Config, FrameSource, Hca, Observers};
use vhca_iwarp::Frames;
use vhca_management::{Node, NodeType, Port};

use self::{cable_faults::CableFaults, outside::Outside, pace::Pace, routers::Routers};
use crate::{
    hooks::{DelayLine, Delayed, DelayedSegment, PacketRule, Tap},
    hosts::Hosts,
    topology::{Addressing, Dispersion, End, Topology, member::Member, subnets::Subnets},
};

pub(crate) struct NetworkNode {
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
    /// The packets and bytes sent, which the PMA cannot reset.
    pub(crate) packets: u64,
    pub(crate) bytes: u64,
    pub(crate) queue: Queue,
}

/// What a port remembers for dispersion.
#[derive(Clone, Copy, Default)]
pub(crate) struct Queue {
    pub(crate) empty_at: u64,
    /// The port's place in the order in which its switch last chose its ports.
    pub(crate) chosen: u64,
}

#[repr(u8)]
pub(crate) enum Place {
    /// The index of an HCA that has a guest.
    Local(usize),
    /// A switch, a router, or an HCA that only answers management, or whose guest has a device of its own.
    Passive(Node),
    /// A placeholder for a node on another host, with the tunnel that leads there. It has no
    /// forwarding tables, and its ports take everything.
    Remote(Node, usize),
}

pub(crate) struct Network {
    pub(crate) hcas: Vec<Hca>,
    /// The node of each of `hcas`.
    pub(crate) local: Vec<usize>,
    pub(crate) nodes: Vec<NetworkNode>,
    pub(crate) tap: Option<Box<dyn Tap>>,
    pub(crate) wire: Observers,
    pub(crate) packet_rules: Vec<PacketRule>,
    /// The timed rules whose `after=` has been reached in this pass.
    pub(crate) counted_rules: Vec<u64>,
    pub(crate) is_traced: bool,
    /// Whether the tap, a capture, a fault rule or a trace must see each packet by itself.
    pub(crate) hooks_see_packets: bool,
    /// Whether packets leave by the slow path, for the egress hooks, for the checks of an
    /// Ethernet port or of each hop, or to be metered or paced.
    pub(crate) has_egress_hooks: bool,
    /// Both ends of each cable that a fault rule has pulled.
    pub(crate) cut: HashSet<End>,
    /// What the topology says of each node but the last.
    pub(crate) members: Vec<Member>,
    pub(crate) subnets: Subnets,
    /// The nodes whose guest has no power.
    pub(crate) powered_off: HashSet<usize>,
    pub(crate) addressing: Addressing,
    pub(crate) link_layer: LinkLayer,
    /// On Ethernet, the ports by their nicknames from 1.
    pub(crate) by_nickname: Vec<End>,
    pub(crate) outside: Outside,
    pub(crate) delayed: DelayLine<Delayed>,
    pub(crate) delayed_segments: DelayLine<DelayedSegment>,
    /// Room for what an RNIC sends in one turn.
    pub(crate) frames: Frames<FrameSource>,
    /// The traffic between HCAs, while it is metered.
    pub(crate) flows: Option<flows::Flows>,
    pub(crate) losses: losses::Losses,
    pub(crate) dispersion: Option<Dispersion>,
    /// The time of the links' queues, at which all of them are empty.
    pub(crate) queue_clock: u64,
    /// The nodes that may have raised a trap in this pass.
    pub(crate) may_have_traps: BTreeSet<usize>,
    /// Whether a manager has changed a P_Key table, so that a switch may have a packet to refuse.
    pub(crate) has_partitions: bool,
    pub(crate) cable_faults: CableFaults,
    pub(crate) routers: Routers,
    pub(crate) pace: Pace,
}

impl Network {
    pub(crate) fn new(topology: &Topology, addressing: Addressing, config: Config) -> Self {
        let is_ethernet = config.link_layer.is_ethernet();
        let mut network = Self {
            hcas: Vec::new(),
            local: Vec::new(),
            nodes: Vec::new(),
            tap: None,
            wire: Observers::default(),
            packet_rules: Vec::new(),
            counted_rules: Vec::new(),
            is_traced: false,
            hooks_see_packets: false,
            has_egress_hooks: false,
            cut: HashSet::new(),
            members: topology.members.clone(),
            subnets: topology.subnets.clone(),
            powered_off: HashSet::new(),
            addressing: if is_ethernet { Addressing::Preset } else { addressing },
            link_layer: config.link_layer,
            by_nickname: Vec::new(),
            losses: losses::Losses::default(),
            flows: None,
            outside: Outside::default(),
            delayed: DelayLine::default(),
            delayed_segments: DelayLine::default(),
            frames: Frames::default(),
            dispersion: topology.dispersion,
            queue_clock: 0,
            may_have_traps: BTreeSet::new(),
            has_partitions: false,
            cable_faults: CableFaults::default(),
            routers: Routers::new(topology),
            pace: Pace::new(topology),
        };
        for (index, member) in topology.members.iter().enumerate() {
            let place = if topology.is_local(member) {
                let config =
                    Config { min_ack_timeout: pace::min_ack_timeout(topology, index), ..config };
                network.local.push(network.nodes.len());
                network.hcas.push(Hca::new(member.build(), config));
                Place::Local(network.hcas.len() - 1)
            } else {
                Place::Passive(member.build())
            };
            network.add(place, member.ports);
        }
        let mut outside = Node::new(NodeType::Hca, 0, std::iter::once(0));
        outside.name = "outside".into();
        network.add(Place::Passive(outside), 1);
        for &([a, b], link) in &topology.links {
            for (end, peer) in [(a, b), (b, a)] {
                network.cable_mut(end).peer = Some(peer);
                let node = network.node_mut(end.node);
                node.port_mut(end.port).set_best_link(link);
                node.train(end.port, Some(link));
            }
        }
        if network.addressing == Addressing::Preset {
            network.preset_addresses(topology);
        }
        network.leave_to_other_hosts(topology);
        network.update_fast_path();
        network
    }

    /// Puts placeholders in the places of the other hosts' nodes, with the links to them down.
    fn leave_to_other_hosts(&mut self, topology: &Topology) {
        self.outside.hosts = Hosts::new(topology);
        let tunnels: Vec<_> =
            topology.members.iter().map(|member| Hosts::tunnel_to(topology, member.host)).collect();
        for (node_index, &tunnel) in tunnels.iter().enumerate() {
            let Some(tunnel) = tunnel else { continue };
            let mut node = std::mem::take(self.node_mut(node_index));
            node.tables = None;
            (1..=node.port_count()).for_each(|port| node.port_mut(port).state = PortState::ACTIVE);
            self.nodes[node_index].place = Place::Remote(node, tunnel);
        }
        for [own, far] in topology.directions() {
            if let (None, Some(tunnel)) = (tunnels[own.node], tunnels[far.node]) {
                self.outside.hosts.add_link(tunnel, own, far);
                self.port_mut(own).enter(PortState::DOWN);
            }
        }
    }

    #[inline]
    pub(crate) fn is_ethernet(&self) -> bool {
        self.link_layer.is_ethernet()
    }

    #[inline]
    pub(crate) fn is_iwarp(&self) -> bool {
        self.link_layer == LinkLayer::IWARP
    }

    #[inline]
    pub(crate) fn is_remote(&self, end: End) -> bool {
        matches!(self.nodes[end.node].place, Place::Remote(..))
    }

    pub(crate) fn ends_of(&self, node_index: usize) -> Vec<End> {
        self.links(node_index).map(|(port, _)| End { node: node_index, port }).collect()
    }

    fn add(&mut self, place: Place, ports: u8) {
        let ports = usize::from(ports) + 1;
        self.nodes.push(NetworkNode {
            place,
            cables: vec![Cable::default(); ports],
            forwarded: 0,
            no_route: 0,
        });
    }

    #[inline]
    pub(crate) fn node(&self, node_index: usize) -> &Node {
        match &self.nodes[node_index].place {
            Place::Local(index) => self.hcas[*index].node(),
            Place::Passive(node) | Place::Remote(node, _) => node,
        }
    }

    #[inline]
    pub(crate) fn node_mut(&mut self, node_index: usize) -> &mut Node {
        match &mut self.nodes[node_index].place {
            Place::Local(index) => self.hcas[*index].node_mut(),
            Place::Passive(node) | Place::Remote(node, _) => node,
        }
    }

    #[inline]
    pub(crate) fn port(&self, end: End) -> &Port {
        self.node(end.node).port(end.port)
    }

    #[inline]
    pub(crate) fn port_mut(&mut self, end: End) -> &mut Port {
        self.node_mut(end.node).port_mut(end.port)
    }

    #[inline]
    pub(crate) fn peer(&self, end: End) -> Option<End> {
        self.nodes[end.node].cables.get(usize::from(end.port))?.peer
    }

    pub(crate) fn cable(&self, end: End) -> &Cable {
        &self.nodes[end.node].cables[usize::from(end.port)]
    }

    pub(crate) fn cable_mut(&mut self, end: End) -> &mut Cable {
        &mut self.nodes[end.node].cables[usize::from(end.port)]
    }

    /// The port that stands for all that is outside the topology.
    pub(crate) fn beyond(&self) -> End {
        End { node: self.nodes.len() - 1, port: 1 }
    }

    /// A port, as `name:port`.
    pub(crate) fn name_of(&self, end: End) -> String {
        format!("{}:{}", self.node(end.node).name, end.port)
    }
}
