//! An HCA or a switch, as a member of the subnet.

use vhca_abi::{
    command::{Identity, PortState},
    event::EventKind,
    mad::{CLASS_PERFORMANCE, is_for_sma_or_pma},
};

use crate::{Mad, Netdev, Port, Tables, traps::Trap};

/// What an HCA adds to its GUID for each port after the first.
const PORT_GUID_STEP: u64 = 1 << 16;

/// An HCA or a switch.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// The node GUID, which is the first port's GUID too.
    pub guid: u64,
    /// The node description. The SMA reports the first 64 bytes.
    pub description: String,
    /// The card that the node says it is, unless that is vhca.
    pub identity: Option<Identity>,
    /// The forwarding tables, if the node is a switch.
    pub tables: Option<Tables>,
    /// By number. Port 0 is a switch's own, and an HCA's is never used.
    ports: Vec<Port>,
    /// A port may have events for software.
    has_events: bool,
    /// A port may be waiting for its link to train.
    is_retraining: bool,
    /// The traps that wait to be sent, each with its port.
    pub(crate) traps: Vec<(u8, Trap)>,
    pub(crate) traps_sent: u64,
}

impl Node {
    /// An HCA whose ports are down.
    pub fn hca(guid: u64, description: String, ports: u8) -> Self {
        let ports = (0..=ports)
            .map(|port| Port::new(guid + PORT_GUID_STEP * u64::from(port.saturating_sub(1))));
        Self { guid, description, ports: ports.collect(), ..Self::default() }
    }

    /// A switch whose ports are down.
    pub fn switch(guid: u64, description: String, ports: u8) -> Self {
        let mut ports = vec![Port::new(guid); usize::from(ports) + 1];
        ports[0].state = PortState::ACTIVE;
        Self { guid, description, ports, tables: Some(Tables::default()), ..Self::default() }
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

    /// Returns the node type, in InfiniBand's encoding.
    pub(crate) fn node_type(&self) -> u8 {
        let channel_adapter = 1;
        let switch = 2;
        if self.tables.is_some() { switch } else { channel_adapter }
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

    /// Takes a port's link down, and then brings it up if `up`.
    pub fn train(&mut self, port: u8, up: bool) {
        let port = self.port_mut(port);
        port.counters.link_downs += u64::from(port.state != PortState::DOWN);
        port.retraining = false;
        port.enter(if up { PortState::INIT } else { PortState::DOWN });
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
