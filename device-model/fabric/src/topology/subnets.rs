//! A topology's subnets, which are the sets of ports that switches join, and their managers.

use std::collections::HashMap;

use vhca_management::{DEFAULT_PREFIX, Link, NodeType};

use super::{End, Topology};

/// Subnet N of those that routers join, from 1, has this site-local prefix plus N.
const ROUTED_PREFIXES: u64 = 0xfec0 << 48;

#[derive(Clone, Debug, Default)]
pub(crate) struct Subnets {
    /// The index of the subnet of each port that has a link, by node and port.
    by_port: Vec<Vec<Option<usize>>>,
    pub(crate) list: Vec<Subnet>,
}

#[derive(Clone, Debug)]
pub(crate) struct Subnet {
    /// The first port in it.
    pub(crate) first: End,
    /// The prefix, unless that is left to the manager.
    pub(crate) prefix: Option<u64>,
    /// Whether a router joins it to another.
    pub(crate) is_routed: bool,
}

/// The port by which a guest's services reach the fabric: the first with a link, on its first HCA.
#[derive(Clone, Copy, Debug)]
pub struct Attachment {
    /// The port's number.
    pub port: u8,
    /// The port's link.
    pub link: Link,
    /// The subnet's prefix, unless that is left to the manager.
    pub prefix: Option<u64>,
    /// Whether routers lead to other subnets.
    pub is_routed: bool,
    /// Whether this is the first guest in its subnet, and so runs its manager.
    pub is_manager: bool,
}

impl Subnets {
    /// Fails with the index of a switch whose prefix is wrong, and the cause.
    pub(super) fn new(topology: &Topology) -> Result<Self, (usize, String)> {
        let members = &topology.members;
        let mut subnets = Self::by_wiring(topology);
        for (index, _) in members.iter().enumerate().filter(|it| it.1.node_type == NodeType::Router)
        {
            let joined: Vec<_> = subnets.by_port[index].iter().flatten().copied().collect();
            if joined.iter().any(|&subnet| subnet != joined[0]) {
                joined.into_iter().for_each(|subnet| subnets.list[subnet].is_routed = true);
            }
        }
        let mut owners = HashMap::new();
        for (index, member) in members.iter().enumerate() {
            let Some((prefix, &number)) =
                member.prefix.zip(subnets.by_port[index].iter().flatten().next())
            else {
                continue;
            };
            let subnet = &mut subnets.list[number];
            let problem = match subnet.prefix.replace(prefix) {
                Some(other) if other != prefix => {
                    format!("its subnet already has the prefix {other:#x}")
                }
                _ if !subnet.is_routed => continue,
                _ if prefix == DEFAULT_PREFIX => {
                    "no router forwards to the link-local prefix".into()
                }
                _ if *owners.entry(prefix).or_insert(number) != number => {
                    "another subnet has its prefix".into()
                }
                _ => continue,
            };
            return Err((index, format!("the switch `{}`: {problem}", member.name)));
        }
        let mut free = (ROUTED_PREFIXES + 1..).filter(|prefix| !owners.contains_key(prefix));
        for subnet in subnets.list.iter_mut().filter(|subnet| subnet.is_routed) {
            subnet.prefix = subnet.prefix.or_else(|| free.next());
        }
        Ok(subnets)
    }

    fn by_wiring(topology: &Topology) -> Self {
        let peers = topology.peers();
        let mut by_port: Vec<_> = peers.iter().map(|ports| vec![None; ports.len()]).collect();
        let mut list = Vec::new();
        for first in (0..peers.len()).flat_map(|node| topology.ports_of(node)) {
            let is_new = |by_port: &[Vec<Option<usize>>], end: End| {
                peers[end.node][usize::from(end.port)]
                    .filter(|_| by_port[end.node][usize::from(end.port)].is_none())
            };
            if is_new(&by_port, first).is_none() {
                continue;
            }
            let mut waiting = vec![first];
            while let Some(entry) = waiting.pop() {
                if is_new(&by_port, entry).is_none() {
                    continue;
                }
                let is_switch = topology.members[entry.node].is_switch();
                for end in topology.ports_of(entry.node).filter(|&end| is_switch || end == entry) {
                    if let Some(peer) = is_new(&by_port, end) {
                        by_port[end.node][usize::from(end.port)] = Some(list.len());
                        waiting.push(peer);
                    }
                }
            }
            list.push(Subnet { first, prefix: None, is_routed: false });
        }
        Self { by_port, list }
    }

    /// Returns the index of a port's subnet, if the port has a link.
    pub(crate) fn of(&self, end: End) -> Option<usize> {
        *self.by_port.get(end.node)?.get(usize::from(end.port))?
    }

    /// Returns a node's first port that has a link, with the index of its subnet.
    pub(crate) fn first_of(&self, node: usize) -> Option<(End, usize)> {
        let mut ports = (0..=u8::MAX).zip(self.by_port.get(node)?);
        ports.find_map(|(port, subnet)| Some((End { node, port }, (*subnet)?)))
    }

    /// Returns whether one of the cluster's managers would serve `subnet`, if node0 is in `first`.
    pub(super) fn is_managed(&self, subnet: usize, first: usize) -> bool {
        subnet == first || self.list[subnet].is_routed
    }
}

impl Topology {
    /// Returns whether routers join several subnets.
    pub fn is_routed(&self) -> bool {
        self.subnets.list.iter().any(|subnet| subnet.is_routed)
    }

    fn first_hca(&self, guest: u8) -> Option<usize> {
        self.members.iter().position(|hca| hca.node == Some(guest))
    }

    fn subnet_of(&self, guest: u8) -> Option<usize> {
        Some(self.subnets.first_of(self.first_hca(guest)?)?.1)
    }

    /// Returns how a guest is attached, if its first HCA has a link.
    pub fn attachment(&self, guest: u8) -> Option<Attachment> {
        let (end, number) = self.subnets.first_of(self.first_hca(guest)?)?;
        let Subnet { prefix, is_routed, .. } = self.subnets.list[number];
        Some(Attachment {
            port: end.port,
            link: self.links.iter().find(|link| link.0.contains(&end))?.1,
            prefix,
            is_routed,
            is_manager: (0..guest).all(|earlier| self.subnet_of(earlier) != Some(number)),
        })
    }

    /// The name of a guest's first HCA that no manager could reach, if there is one.
    pub fn out_of_reach(&self) -> Option<&str> {
        let first = self.subnet_of(0);
        let is_reached = |&guest: &u8| {
            self.subnet_of(guest)
                .zip(first)
                .is_some_and(|(own, first)| self.subnets.is_managed(own, first))
        };
        let lost = (0..self.nodes()).find(|guest| !is_reached(guest))?;
        Some(&self.members[self.first_hca(lost)?].name)
    }

    /// The name of a member in a routed subnet that has no guest to run its manager, if there is one.
    pub fn unmanaged_member(&self) -> Option<&str> {
        let managed: Vec<_> = (0..self.nodes()).filter_map(|guest| self.subnet_of(guest)).collect();
        let mut subnets = self.subnets.list.iter().enumerate();
        let (_, subnet) = subnets.find(|(number, it)| it.is_routed && !managed.contains(number))?;
        Some(&self.members[subnet.first.node].name)
    }
}
