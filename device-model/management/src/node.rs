//! An HCA, a switch or a router, as a member of the subnet.

use vhca_abi::{
    command::{Identity, PortState},
    event::EventKind,
    ids::Lid,
    mad::{CLASS_PERFORMANCE, is_for_sma_or_pma},
};
use vhca_wire::Gid;

use crate::{Link, Mad, Netdev, Port, Tables, traps::Trap};

/// The bit of the capability mask that promises trap 259.
const REPORTS_BAD_PKEYS: u32 = 1 << 21;

/// The values are InfiniBand's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "the names are the specification's")]
pub enum NodeType {
    #[default]
    Hca = 1,
    Switch = 2,
    Router = 3,
}

/// The product that NodeInfo names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Model {
    /// The vendor's OUI.
    pub vendor: u32,
    /// The device id.
    pub device: u16,
}

/// An HCA, a switch or a router.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// What the node is.
    pub node_type: NodeType,
    /// What vhca's messages and rules call the node.
    pub name: String,
    /// The node description. The SMA reports the first 64 bytes.
    pub description: String,
    /// The node GUID.
    pub guid: u64,
    /// The GUID that the nodes of one chassis have in common.
    pub system_guid: u64,
    /// The product that the node stands for in a copy of a real fabric.
    pub model: Option<Model>,
    /// The card that the node says it is, unless that is vhca.
    pub identity: Option<Identity>,
    /// The forwarding tables, if the node is a switch.
    pub tables: Option<Tables>,
    /// By number. Port 0 is a switch's own, and that of any other node is never used.
    ports: Vec<Port>,
    /// A port may have events for software.
    has_events: bool,
    /// A port may be waiting for its link to train.
    is_retraining: bool,
    /// The traps that wait to be sent, each with its port.
    pub(crate) traps: Vec<(u8, Trap)>,
    pub(crate) traps_sent: u64,
    /// Until this time, in nanoseconds, the node sends no further trap about bad packets.
    pub(crate) quiet_until: u64,
    pub(crate) has_partitions: bool,
}

impl Node {
    /// A node whose ports are down. They have these GUIDs, from port 1.
    pub fn new(node_type: NodeType, guid: u64, port_guids: impl Iterator<Item = u64>) -> Self {
        let mut ports: Vec<_> = [guid].into_iter().chain(port_guids).map(Port::new).collect();
        let is_switch = node_type == NodeType::Switch;
        if is_switch {
            ports[0].guid = ports.last().map_or(guid, |port| port.guid);
            ports[0].state = PortState::ACTIVE;
            ports[0].capabilities = REPORTS_BAD_PKEYS;
        }
        let tables = is_switch.then(Tables::default);
        Self { node_type, guid, system_guid: guid, ports, tables, ..Self::default() }
    }

    /// The ports that can have a link.
    pub fn port_count(&self) -> u8 {
        self.ports.len().saturating_sub(1) as u8
    }

    /// Returns whether the node has a port with this number.
    #[inline]
    pub fn has_port(&self, number: u32) -> bool {
        (number as usize) < self.ports.len() && (number > 0 || self.tables.is_some())
    }

    /// A port. For a number that the node lacks, this is port 0, which has no link.
    #[inline]
    pub fn port(&self, number: u8) -> &Port {
        self.ports.get(usize::from(number)).unwrap_or_else(|| &self.ports[0])
    }

    /// Returns a port to change, by the rules of [`Node::port`].
    #[inline]
    pub fn port_mut(&mut self, number: u8) -> &mut Port {
        let index = if usize::from(number) < self.ports.len() { number } else { 0 };
        &mut self.ports[usize::from(index)]
    }

    /// The port whose addresses hold for a packet that comes in on `port`.
    #[inline]
    pub fn addressed_port(&self, port: u8) -> u8 {
        if self.tables.is_some() { 0 } else { port }
    }

    /// Returns whether `sender` reaches one of the node's ports with this DLID and this DGID.
    pub fn is_reached(&self, sender: &Port, lid: Lid, gid: Option<Gid>) -> bool {
        self.ports[1..].iter().any(|port| port.is_reached(sender, lid, gid))
    }

    /// Returns whether a manager has ever changed one of the node's P_Key tables.
    pub fn has_partitions(&self) -> bool {
        self.has_partitions
    }

    /// Counts a packet that has arrived on `port` with a wrong CRC. Too many among the good ones are
    /// a link integrity error.
    pub fn count_bad_packet(&mut self, number: u8) {
        let port = self.port_mut(number);
        let received = port.counters.received_packets;
        let last = std::mem::replace(&mut port.last_bad_packet, received);
        let good = received.wrapping_sub(last).saturating_sub(1);
        port.marginal_errors = port.marginal_errors.saturating_sub(good) + 1;
        port.counters.receive_errors += 1;
        port.counters.details.physical_errors += 1;
        if port.marginal_errors > port.physical_error_threshold() {
            port.marginal_errors = 0;
            port.counters.integrity_errors += 1;
            port.counters.link_recoveries += 1;
            self.raise(self.addressed_port(number), Trap::LinkIntegrity { port: number });
        }
    }

    /// Changes a port's capabilities that stand for software. Returns false if another is named.
    pub fn change_capabilities(&mut self, port: u8, set: u32, clear: u32) -> bool {
        let before = self.port(port).capabilities;
        let allowed = self.port_mut(port).change_capabilities(set, clear);
        if self.port(port).capabilities != before {
            self.raise(port, Trap::CapabilityChange);
        }
        allowed
    }

    /// Makes an Ethernet port follow its netdev.
    pub fn set_netdev(&mut self, port: u8, netdev: Netdev) {
        self.port_mut(port).change_state(|port| port.netdev = netdev);
        self.has_events = true;
    }

    /// Returns the node description, as the SMA reports it.
    pub fn description_bytes(&self) -> [u8; 64] {
        std::array::from_fn(|index| self.description.as_bytes().get(index).copied().unwrap_or(0))
    }

    /// Takes a port's link down, and then brings it up as `link`, if there is one.
    pub fn train(&mut self, port: u8, link: Option<Link>) {
        let port = self.port_mut(port);
        port.counters.link_downs += u64::from(port.state != PortState::DOWN);
        port.retraining = false;
        port.link = link.unwrap_or(port.link);
        port.enter(if link.is_some() { PortState::INIT } else { PortState::DOWN });
        if let Some(tables) = &mut self.tables {
            tables.port_state_change = true;
            self.raise(0, Trap::LinkChange);
        }
        self.has_events = true;
    }

    /// Returns whether the node may have a link to train, or a trap to send.
    #[inline]
    pub fn needs_fabric(&self) -> bool {
        self.is_retraining || !self.traps.is_empty()
    }

    /// A port whose link the subnet manager has asked to be trained again.
    #[inline]
    pub fn next_retraining(&mut self) -> Option<u8> {
        if !self.is_retraining {
            return None;
        }
        let port = (1..=self.port_count()).find(|&port| self.port(port).retraining);
        self.is_retraining = port.is_some();
        port
    }

    /// Hands `raise` what has happened to each port since the last call.
    #[inline]
    pub fn take_events(&mut self, mut raise: impl FnMut(EventKind, u32)) {
        if std::mem::take(&mut self.has_events) {
            for (number, port) in (0..).zip(&mut self.ports) {
                port.events.drain(..).for_each(|kind| raise(kind, number));
            }
        }
    }

    /// Turns a request that came in on `port` into its response. False means that there is none.
    pub fn answer(&mut self, port: u8, mad: &mut Mad) -> bool {
        if !is_for_sma_or_pma(&mad.0) {
            return false;
        }
        if mad.class() == CLASS_PERFORMANCE {
            mad.respond(port, 192, |request, data| self.run_pma(request, data));
            return true;
        }
        let m_key = Mad::M_KEY.get(&mad.0);
        let is_set = mad.0[3] == vhca_abi::mad::METHOD_SET;
        let Some(hide_m_key) = self.port_mut(self.addressed_port(port)).check_m_key(m_key, is_set)
        else {
            return false;
        };
        mad.respond(port, 64, |request, data| self.run_sma(request, hide_m_key, data));
        self.has_events |= is_set;
        self.is_retraining |= is_set;
        true
    }
}
