//! What a fabric is made of.

mod file;
mod reach;

use std::net::SocketAddr;

use vhca_abi::ids::{Lid, Mac};
use vhca_format::FileError;
use vhca_management::Link;
use vhca_wire::mac_of;

/// The longest topology file.
pub const MAX_FILE_BYTES: usize = 4 << 20;
const MAX_SWITCH_PORTS: u8 = 254;

/// HCAs, switches and links that have been checked.
#[derive(Clone, Debug)]
pub struct Topology {
    /// How the switches spread packets over equal paths, if they do.
    pub dispersion: Option<Dispersion>,
    pub(crate) hcas: Vec<Member>,
    pub(crate) switches: Vec<Member>,
    pub(crate) links: Vec<([End; 2], Link)>,
    /// There are none if all is on one machine.
    pub(crate) hosts: Vec<Host>,
    /// The host that this process plays.
    pub(crate) own_host: usize,
    /// The guests whose HCAs are stood in for by their own software.
    foreign_nodes: Vec<u8>,
}

/// A port of a node. The nodes are the topology's HCAs, then its switches, and last one that stands
/// for all that is outside the topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    /// A subnet manager. Until then the ports have no LID, and are in INIT.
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

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) ports: u8,
    /// The guest that an HCA is plugged into.
    pub(crate) node: Option<u8>,
    pub(crate) host: usize,
}

impl Topology {
    /// Returns one switch, with an HCA for each of `nodes` guests.
    pub fn star(nodes: usize) -> Result<Self, FileError> {
        let Some(ports) =
            u8::try_from(nodes).ok().filter(|ports| (1..=MAX_SWITCH_PORTS).contains(ports))
        else {
            return Err(FileError::new(format!(
                "a switch takes 1 to {MAX_SWITCH_PORTS} HCAs, not {nodes}"
            )));
        };
        let link =
            |port: u8| [End { node: usize::from(port - 1), port: 1 }, End { node: nodes, port }];
        Ok(Self {
            dispersion: None,
            hcas: (0..ports)
                .map(|node| Member {
                    name: format!("node{node}"),
                    ports: 1,
                    node: Some(node),
                    host: 0,
                })
                .collect(),
            switches: vec![Member { name: "switch".into(), ports, node: None, host: 0 }],
            links: (1..=ports).map(|port| (link(port), Link::default())).collect(),
            hosts: Vec::new(),
            own_host: 0,
            foreign_nodes: Vec::new(),
        })
    }

    /// Makes every link of this kind.
    pub fn set_links(&mut self, link: Link) {
        self.links.iter_mut().for_each(|entry| entry.1 = link);
    }

    /// Reads a topology file.
    pub fn parse(bytes: &[u8]) -> Result<Self, FileError> {
        file::read(bytes)
    }

    /// For each HCA that this process runs for a guest, that guest's number.
    pub fn local_hcas(&self) -> impl Iterator<Item = u8> {
        self.hcas.iter().filter(|hca| self.is_local(hca)).filter_map(|hca| hca.node)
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
        let owners =
            self.hcas.iter().flat_map(|hca| std::iter::repeat_n(hca.node, hca.ports.into()));
        (1..).zip(owners).filter(move |port| port.1 == Some(node)).map(|port| mac_of(Lid(port.0)))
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
        self.hosts.get(self.hcas.iter().find(|hca| hca.node == Some(node))?.host)
    }

    /// The guests of this process's host.
    pub fn own_nodes(&self) -> Vec<u8> {
        let is_own = |&node: &u8| {
            self.hcas.iter().any(|hca| (hca.node, hca.host) == (Some(node), self.own_host))
        };
        (0..self.nodes()).filter(is_own).collect()
    }

    /// Returns the HCAs and then the switches, as the nodes are numbered.
    pub(crate) fn members(&self) -> impl Iterator<Item = &Member> {
        self.hcas.iter().chain(&self.switches)
    }

    /// Returns a digest of all that the hosts must agree on, which leaves out the file's layout.
    pub(crate) fn digest(&self) -> u32 {
        crc32fast::hash(
            format!("{:?}", (&self.hosts, &self.hcas, &self.switches, &self.links)).as_bytes(),
        )
    }

    /// The number of guests, on all hosts.
    pub fn nodes(&self) -> u8 {
        self.hcas.iter().filter_map(|hca| hca.node).max().map_or(0, |last| last + 1)
    }
}
