//! A fabric's nodes and links, for summaries and pictures.

use serde::{Deserialize, Serialize};
use vhca_abi::command::PortState;
use vhca_management::{Link, NodeType};

use crate::{
    network::Network,
    topology::{End, Topology, member::Member, subnets::Subnets},
};

/// A topology, or a running fabric at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    /// The HCAs, the switches and the routers.
    pub nodes: Vec<SurveyedNode>,
    /// The links.
    pub links: Vec<SurveyedLink>,
    /// Under a pace, the seconds in which links at their full rate would have done as much.
    pub link_seconds: Option<f64>,
    /// Why the load may not be what the user expects.
    pub warnings: Vec<String>,
}

/// What a node does in its fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// The node is an HCA in a host.
    Hca,
    /// The node is a switch's SHARP engine.
    Aggregator,
    /// The node is a switch.
    Switch,
    /// The node is a router.
    Router,
}

/// A node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SurveyedNode {
    /// The node's name.
    pub name: String,
    /// What the node does.
    pub role: Role,
    /// The guest that an HCA is plugged into.
    pub guest: Option<u8>,
}

/// A link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SurveyedLink {
    /// The two ports.
    pub ports: [SurveyedPort; 2],
    /// The number of the link's subnet, from 0.
    pub subnet: usize,
    /// The width and the speed, such as `4X EDR`.
    pub rate: String,
    /// The Gb/s of data in each direction.
    pub gbps: f64,
    /// Whether the link is physically down.
    pub is_down: bool,
}

/// One end of a link. A topology has no counts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SurveyedPort {
    /// The index of the port's node.
    pub node: usize,
    /// The port's number.
    pub number: u8,
    /// The bytes sent.
    pub bytes: u64,
    /// The time for which the port has had a packet to send and sent none, in the survey's link seconds.
    pub waited_seconds: f64,
    /// The error counters that are not zero.
    pub errors: Vec<(String, u64)>,
}

impl SurveyedLink {
    fn new(ends: [End; 2], link: Link, subnets: &Subnets) -> Self {
        Self {
            ports: ends.map(|end| SurveyedPort {
                node: end.node,
                number: end.port,
                ..SurveyedPort::default()
            }),
            subnet: subnets.of(ends[0]).unwrap_or_default(),
            rate: link.to_string(),
            gbps: link.data_gbps(),
            is_down: false,
        }
    }
}

fn nodes(members: &[Member]) -> Vec<SurveyedNode> {
    let node = |member: &Member| SurveyedNode {
        name: member.name.clone(),
        role: match member.node_type {
            NodeType::Hca if member.is_in_host() => Role::Hca,
            NodeType::Hca => Role::Aggregator,
            NodeType::Switch => Role::Switch,
            NodeType::Router => Role::Router,
        },
        guest: member.node,
    };
    members.iter().map(node).collect()
}

impl Topology {
    /// Returns the nodes and the links.
    pub fn survey(&self) -> Survey {
        let links =
            self.links.iter().map(|&(ends, link)| SurveyedLink::new(ends, link, &self.subnets));
        Survey {
            nodes: nodes(&self.members),
            links: links.collect(),
            link_seconds: None,
            warnings: Vec::new(),
        }
    }
}

impl Survey {
    pub(crate) fn of_network(network: &Network) -> Self {
        let ends = (0..network.members.len()).flat_map(|node| {
            network.links(node).map(move |(port, peer)| [End { node, port }, peer])
        });
        let links = ends.filter(|[a, b]| a < b).map(|ends| {
            let own = ends.into_iter().find(|&end| !network.is_remote(end)).unwrap_or(ends[0]);
            let mut link = SurveyedLink::new(ends, network.port(own).link, &network.subnets);
            link.is_down = network.port(own).state == PortState::DOWN;
            for (port, end) in link.ports.iter_mut().zip(ends) {
                port.bytes = network.cable(end).bytes;
                port.waited_seconds = network.pace.waited_link_seconds(end);
                let errors =
                    network.port(end).counters.errors().into_iter().filter(|&(_, count)| count > 0);
                port.errors = errors.map(|(name, count)| (name.into(), count)).collect();
            }
            link
        });
        Self {
            nodes: nodes(&network.members),
            links: links.collect(),
            link_seconds: network.pace.link_seconds(),
            warnings: network.pace.warnings(),
        }
    }
}
