//! What a fabric is made of.

mod dump;
mod file;
pub(crate) mod member;
mod placement;
pub(crate) mod reach;
pub(crate) mod subnets;
mod writer;

use std::net::SocketAddr;

use vhca_abi::ids::{Lid, Mac};
use vhca_format::FileError;
use vhca_management::{Link, NodeType};
use vhca_wire::mac_of;

use self::{member::Member, subnets::Subnets};

/// The longest topology file.
pub const MAX_FILE_BYTES: usize = 32 << 20;
const MAX_NODES: u8 = 128;
const MAX_NODE_HCAS: usize = 8;

/// Returns the most members of a type, with the word for them.
fn max_members(node_type: NodeType) -> (usize, &'static str) {
    match node_type {
        NodeType::Hca => (20_000, "HCAs"),
        NodeType::Switch => (4096, "switches"),
        NodeType::Router => (256, "routers"),
    }
}

/// HCAs, switches, routers and links that have been checked.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    /// How the switches spread packets over equal paths, if they do.
    pub dispersion: Option<Dispersion>,
    /// The share of its rate that each link carries, unless links are as fast as the host.
    pub pace: Option<f64>,
    /// What was doubtful in a dump, and how it has been read.
    pub warnings: Vec<String>,
    /// The HCAs, then the switches, then the routers.
    pub(crate) members: Vec<Member>,
    pub(crate) subnets: Subnets,
    /// The member on which a dump was taken.
    origin: Option<usize>,
    pub(crate) links: Vec<([End; 2], Link)>,
    /// There are none if all is on one machine.
    pub(crate) hosts: Vec<Host>,
    /// The host that this process plays.
    pub(crate) own_host: usize,
    /// The guests whose HCAs are stood in for by their own software.
    foreign_nodes: Vec<u8>,
}

/// A port of a node. The nodes are the topology's members, and last one that stands for all that is
/// outside the topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct End {
    pub(crate) node: usize,
    pub(crate) port: u8,
}

/// How a switch chooses among equal paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispersion {
    /// The switch uses the paths in rotation.
    RoundRobin,
    /// The one whose queue is empty first.
    QueueLength,
}

/// Who gives the ports their LIDs, and the switches their routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressing {
    /// The fabric, at once. The HCAs' linked ports get the LIDs from 1, and are active.
    Preset,
    /// A subnet manager. Until then the ports are in INIT, with no LID but what the topology gives.
    Managed,
}

/// A machine that has a part of the fabric.
#[derive(Clone, Debug)]
pub struct Host {
    /// The host's name.
    pub name: String,
    /// The address at which the host listens, and from which it sends.
    pub address: SocketAddr,
}

impl Topology {
    /// Returns one switch, with an HCA for each of `nodes` guests.
    pub fn star(nodes: usize) -> Result<Self, FileError> {
        let most = member::max_ports(NodeType::Switch);
        let Some(ports) = u8::try_from(nodes).ok().filter(|ports| (1..=most).contains(ports))
        else {
            return Err(FileError::new(format!("a switch takes 1 to {most} HCAs, not {nodes}")));
        };
        let hca = |node: u8| Member {
            node: Some(node),
            ..Member::new(NodeType::Hca, node.into(), &format!("node{node}"), 1)
        };
        let switch = Member::new(NodeType::Switch, 0, "switch", ports);
        let link =
            |port: u8| [End { node: usize::from(port - 1), port: 1 }, End { node: nodes, port }];
        let links = (1..=ports).map(|port| (link(port), Link::default())).collect();
        Self::new((0..ports).map(hca).chain([switch]).collect(), links)
            .map_err(|(_, problem)| FileError::new(problem))
    }

    /// Fails with the index of the member that is to blame, and the cause.
    fn new(members: Vec<Member>, links: Vec<([End; 2], Link)>) -> Result<Self, (usize, String)> {
        let mut lids = 0;
        for (index, member) in members.iter().enumerate() {
            lids += member.lids.len();
            if lids >= Lid::FIRST_MULTICAST.0.into() {
                return Err((
                    index,
                    format!("at most {} ports can have a LID", Lid::FIRST_MULTICAST.0 - 1),
                ));
            }
        }
        let mut topology = Self { members, links, ..Self::default() };
        topology.subnets = Subnets::new(&topology)?;
        Ok(topology)
    }

    /// Makes every link of this kind.
    pub fn set_links(&mut self, link: Link) {
        self.links.iter_mut().for_each(|entry| entry.1 = link);
    }

    /// Reads TOML, the output of ibnetdiscover, or a file of ibsim's. The result may have no guest.
    pub fn parse(bytes: &[u8]) -> Result<Self, FileError> {
        let text = file::FORMAT.text(bytes)?;
        if dump::is_dump(text) { dump::read(text) } else { file::read(text) }
    }

    /// For each HCA that this process runs for a guest, that guest's number.
    pub fn local_hcas(&self) -> impl Iterator<Item = u8> {
        self.members.iter().filter(|hca| self.is_local(hca)).filter_map(|hca| hca.node)
    }

    pub(crate) fn is_local(&self, hca: &Member) -> bool {
        hca.host == self.own_host
            && hca.node.is_some_and(|node| !self.foreign_nodes.contains(&node))
    }

    /// Leaves the ports of these guests to RoCE devices that are not ours.
    pub fn set_foreign_nodes(&mut self, nodes: &[u8]) {
        self.foreign_nodes = nodes.into();
    }

    /// On Ethernet, the addresses of a guest's ports.
    pub fn macs_of(&self, node: u8) -> impl Iterator<Item = Mac> {
        let owners = self
            .members
            .iter()
            .filter(|it| it.node_type == NodeType::Hca)
            .flat_map(|hca| std::iter::repeat_n(hca.node, hca.ports.into()));
        (1..=u16::MAX)
            .zip(owners)
            .filter(move |port| port.1 == Some(node))
            .map(|port| mac_of(Lid(port.0)))
    }

    /// The machines that it spans.
    pub fn hosts(&self) -> &[Host] {
        &self.hosts
    }

    /// Makes this process play the host with this index.
    pub fn set_own_host(&mut self, host: usize) {
        self.own_host = host;
    }

    /// The host that has a guest, if there are hosts.
    pub fn host_of(&self, node: u8) -> Option<&Host> {
        self.hosts.get(self.members.iter().find(|hca| hca.node == Some(node))?.host)
    }

    /// The guests of this process's host.
    pub fn own_nodes(&self) -> Vec<u8> {
        let is_own = |&node: &u8| {
            self.members.iter().any(|hca| (hca.node, hca.host) == (Some(node), self.own_host))
        };
        (0..self.nodes()).filter(is_own).collect()
    }

    /// Returns each link twice, once from each end.
    pub(crate) fn directions(&self) -> impl Iterator<Item = [End; 2]> {
        self.links.iter().flat_map(|&([a, b], _)| [[a, b], [b, a]])
    }

    /// Returns the other end of each link, by node and port.
    fn peers(&self) -> Vec<Vec<Option<End>>> {
        let mut peers: Vec<_> =
            self.members.iter().map(|it| vec![None; usize::from(it.ports) + 1]).collect();
        self.directions()
            .for_each(|[from, to]| peers[from.node][usize::from(from.port)] = Some(to));
        peers
    }

    pub(crate) fn ports_of(&self, node: usize) -> impl Iterator<Item = End> {
        (1..=self.members[node].ports).map(move |port| End { node, port })
    }

    /// Returns a digest of all that the hosts must agree on, which leaves out the file's layout.
    pub(crate) fn digest(&self) -> u32 {
        crc32fast::hash(format!("{:?}", (&self.hosts, &self.members, &self.links)).as_bytes())
    }

    /// The number of guests, on all hosts.
    pub fn nodes(&self) -> u8 {
        self.members.iter().filter_map(|hca| hca.node).max().map_or(0, |last| last + 1)
    }
}
