//! An HCA, a switch or a router of a topology, and the ways in which users name one.

use std::collections::HashMap;

use vhca_abi::ids::Lid;
use vhca_management::{Model, Node, NodeType};

/// A locally administered EUI-64 that spells "vhca". An HCA's place, from 1, is added to it.
/// The first byte must not be 2: Linux's SRP target listens on the GUID, and those ids are reserved.
const HCA_GUIDS: u64 = 0x7668_6361_0000_0000;
/// What the switches add to that, and the routers twice.
const TYPE_GUID_STEP: u64 = 1 << 20;
/// What a node adds to its GUID for each port after the first.
const PORT_GUID_STEP: u64 = 1 << 16;
/// The most ports of an HCA or a router, whose GUIDs then stay clear of the next type's.
const MAX_END_PORTS: u8 = (TYPE_GUID_STEP / PORT_GUID_STEP) as u8;
const MAX_SWITCH_PORTS: u8 = 254;
/// The size of the NodeDescription attribute.
pub(super) const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub(crate) node_type: NodeType,
    /// No other member has this, and it has no colon.
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) ports: u8,
    pub(crate) guid: u64,
    pub(crate) system_guid: u64,
    /// From port 1. A switch has one only, for port 0.
    pub(crate) port_guids: Vec<u64>,
    /// The LIDs that those ports have before a manager comes. Zero stands for none.
    pub(crate) lids: Vec<Lid>,
    pub(crate) model: Option<Model>,
    /// The prefix of a switch's subnet, if the file gives one.
    pub(crate) prefix: Option<u64>,
    /// The guest that an HCA is plugged into.
    pub(crate) node: Option<u8>,
    pub(crate) host: usize,
}

/// Returns the most ports that a node of this type has.
pub(super) fn max_ports(node_type: NodeType) -> u8 {
    if node_type == NodeType::Switch { MAX_SWITCH_PORTS } else { MAX_END_PORTS }
}

/// Returns what messages call a node of this type.
pub(super) fn noun(node_type: NodeType) -> &'static str {
    match node_type {
        NodeType::Hca => "an HCA",
        NodeType::Switch => "a switch",
        NodeType::Router => "a router",
    }
}

impl Member {
    /// The member that comes after `earlier` others of its type, with vhca's own GUIDs.
    pub(super) fn new(node_type: NodeType, earlier: usize, name: &str, ports: u8) -> Self {
        let addressed = if node_type == NodeType::Switch { 1 } else { ports.into() };
        let mut member = Self {
            node_type,
            name: name.into(),
            description: name.into(),
            ports,
            guid: 0,
            system_guid: 0,
            port_guids: vec![0; addressed],
            lids: vec![Lid(0); addressed],
            model: None,
            prefix: None,
            node: None,
            host: 0,
        };
        member.set_guid(HCA_GUIDS + TYPE_GUID_STEP * (node_type as u64 - 1) + earlier as u64 + 1);
        member
    }

    /// Sets the node GUID, and the GUIDs that follow from it.
    pub(super) fn set_guid(&mut self, guid: u64) {
        self.guid = guid;
        self.system_guid = guid;
        for (step, port_guid) in (0..).zip(&mut self.port_guids) {
            *port_guid = guid.wrapping_add(step * PORT_GUID_STEP);
        }
    }

    pub(crate) fn is_switch(&self) -> bool {
        self.node_type == NodeType::Switch
    }

    /// Whether this is an HCA in a host. A switch's SHARP engine shows as an HCA too.
    pub(crate) fn is_in_host(&self) -> bool {
        self.node_type == NodeType::Hca && !self.description.contains("Aggregation Node")
    }

    /// The host name with which an HCA's description begins, as rdma-ndd writes it.
    fn host_name(&self) -> Option<&str> {
        self.description.split_whitespace().next().filter(|_| self.is_in_host())
    }

    /// Returns the node, with its ports down.
    pub(crate) fn build(&self) -> Node {
        let port_guids = self.port_guids.iter().copied().cycle().take(self.ports.into());
        let mut node = Node::new(self.node_type, self.guid, port_guids);
        node.name.clone_from(&self.name);
        node.description.clone_from(&self.description);
        node.system_guid = self.system_guid;
        node.model = self.model;
        for (port, &lid) in (u8::from(!self.is_switch())..).zip(&self.lids) {
            node.port_mut(port).lid = lid;
        }
        node
    }
}

/// Reads a GUID as `0x…`, or as ibnetdiscover names a node: `H-…`, `S-…` or `R-…`.
pub(super) fn parse_guid(text: &str) -> Option<u64> {
    let digits =
        ["0x", "H-", "S-", "R-"].into_iter().find_map(|prefix| text.strip_prefix(prefix))?;
    u64::from_str_radix(digits, 16).ok()
}

/// Returns the members that `wanted` names. It is tried as a name, as `nodeN` for a guest's HCAs, as
/// a GUID, as a description, and as a host name.
pub(crate) fn find(members: &[Member], wanted: &str) -> Vec<usize> {
    let guest = wanted.strip_prefix("node").and_then(|number| number.parse().ok());
    let guest = guest.filter(|guest| format!("node{guest}") == wanted);
    let guid =
        parse_guid(wanted).or(u64::from_str_radix(wanted, 16).ok().filter(|_| wanted.len() > 12));
    let ways: [&dyn Fn(&Member) -> bool; 5] = [
        &|it| it.name == wanted,
        // A host may have the name of a guest that is elsewhere. Both are found, and the user must choose.
        &|it| guest.is_some() && (it.node == guest || it.host_name() == Some(wanted)),
        &|it| guid.is_some_and(|guid| it.guid == guid || it.port_guids.contains(&guid)),
        &|it| it.description.trim() == wanted.trim(),
        &|it| it.host_name() == Some(wanted),
    ];
    let matching = |way: &dyn Fn(&Member) -> bool| {
        (0..members.len()).filter(|&index| way(&members[index])).collect::<Vec<_>>()
    };
    ways.into_iter().map(matching).find(|found| !found.is_empty()).unwrap_or_default()
}

/// Returns a GUID that two nodes or two ports have, with the indices of their members.
pub(super) fn shared_guid(members: &[Member]) -> Option<(u64, [usize; 2])> {
    let mut nodes = HashMap::new();
    let mut ports = HashMap::new();
    members.iter().enumerate().find_map(|(index, member)| {
        let note =
            |seen: &mut HashMap<u64, usize>, guid| Some((guid, [seen.insert(guid, index)?, index]));
        note(&mut nodes, member.guid)
            .or_else(|| member.port_guids.iter().find_map(|&guid| note(&mut ports, guid)))
    })
}

/// Lists the first few of `names`.
pub(crate) fn some_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const MOST: usize = 10;
    let mut names: Vec<_> = names.take(MOST + 1).collect();
    names.get_mut(MOST).into_iter().for_each(|last| *last = "and more");
    names.join(", ")
}
