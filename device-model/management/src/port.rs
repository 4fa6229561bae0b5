//! A port: its link, its state, its addresses and its counters.

use vhca_abi::{command::PortState, event::EventKind, ids::Lid, limits::PKEYS};
use vhca_wire::Gid;

use crate::{
    GidEntry, Link, Netdev, PortCounters, lanes::LaneTables, link::Modes, partitions::DEFAULT_PKEYS,
};

/// The link-local prefix, which a subnet has unless its manager sets another.
pub const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

/// A port of an HCA, a switch or a router. Of a switch's, only port 0 has addresses.
#[derive(Clone, Debug)]
pub struct Port {
    /// The logical state.
    pub state: PortState,
    /// The base LID, which is zero until one is assigned. On Ethernet, the port's nickname.
    pub lid: Lid,
    /// The port has 2 to this power LIDs.
    pub lmc: u8,
    /// The P_Key table.
    pub pkeys: [u16; PKEYS],
    /// The width and speed to which the link has last trained.
    pub link: Link,
    /// The PMA's counters.
    pub counters: PortCounters,
    /// The packets dropped for a wrong P_Key.
    pub pkey_violations: u16,
    /// The datagrams dropped for a wrong Q_Key.
    pub qkey_violations: u16,
    /// The port GUID.
    pub guid: u64,
    /// The subnet prefix.
    pub prefix: u64,
    pub(crate) supported: Modes,
    pub(crate) enabled: Modes,
    pub(crate) lane_tables: Option<Box<LaneTables>>,
    /// Each bad packet adds one to this, and each good one takes one away.
    pub(crate) marginal_errors: u64,
    /// The count of received packets at the last bad one.
    pub(crate) last_bad_packet: u64,
    /// On Ethernet its GID table, up to the last entry that has been written.
    pub(crate) gids: Vec<GidEntry>,
    pub(crate) netdev: Netdev,
    pub(crate) capabilities: u32,
    /// The subnet manager has turned it off.
    pub(crate) disabled: bool,
    /// Whether the link must go down, and come up again if it can.
    pub(crate) retraining: bool,
    /// The fields of PortInfo that only management reads.
    pub(crate) info: [u8; 64],
    /// The events that software has not yet been told of, with each kind at most once.
    pub(crate) events: Vec<EventKind>,
}

impl Port {
    pub(crate) fn new(guid: u64) -> Self {
        let mut port = Self {
            state: PortState::DOWN,
            lid: Lid(0),
            lmc: 0,
            pkeys: DEFAULT_PKEYS,
            link: Link::default(),
            counters: PortCounters::default(),
            pkey_violations: 0,
            qkey_violations: 0,
            guid,
            prefix: DEFAULT_PREFIX,
            supported: Modes::up_to(Link::default()),
            enabled: Modes::up_to(Link::default()),
            lane_tables: None,
            marginal_errors: 0,
            last_bad_packet: 0,
            gids: Vec::new(),
            netdev: Netdev::default(),
            capabilities: 0,
            disabled: false,
            retraining: false,
            info: [0; 64],
            events: Vec::new(),
        };
        port.reset_info();
        port
    }

    /// Makes the port one that supports `best`, and all below it.
    pub fn set_best_link(&mut self, best: Link) {
        self.link = best;
        self.supported = Modes::up_to(best);
        self.enabled = self.supported;
    }

    /// Returns the best link that this port and `other` have enabled, and that a cable of the quality
    /// `cable` carries.
    pub fn agree_with(&self, other: &Self, cable: Link) -> Option<Link> {
        self.enabled.agree(other.enabled, cable)
    }

    /// Returns whether this is the port that `sender` reaches with this DLID and this DGID. A LID
    /// means something only in the sender's subnet.
    pub fn is_reached(&self, sender: &Self, lid: Lid, gid: Option<Gid>) -> bool {
        if self.prefix == sender.prefix { self.has_lid(lid) } else { gid == Some(self.gid()) }
    }

    /// Returns the port's GID on InfiniBand.
    #[inline]
    pub fn gid(&self) -> Gid {
        Gid(((u128::from(self.prefix) << 64) | u128::from(self.guid)).to_be_bytes())
    }

    /// Whether `lid` is one of its own.
    #[inline]
    pub fn has_lid(&self, lid: Lid) -> bool {
        self.lid.0 != 0 && (lid.0 ^ self.lid.0) >> self.lmc == 0
    }

    /// Returns the port's LID with these path bits.
    #[inline]
    pub fn lid_with(&self, bits: u8) -> Lid {
        Lid(self.lid.0 | u16::from(self.path_bits(Lid(bits.into()))))
    }

    /// The bits of `lid` that tell its LIDs apart.
    #[inline]
    pub fn path_bits(&self, lid: Lid) -> u8 {
        (lid.0 & ((1 << self.lmc) - 1)) as u8
    }

    /// Returns whether the port lets its link come up.
    pub fn is_enabled(&self) -> bool {
        !self.disabled
    }

    /// Moves to `state`, and notes that for software.
    pub fn enter(&mut self, state: PortState) {
        self.change_state(|port| port.state = state);
    }

    /// The state that software sees. On Ethernet, `state` is that of the link alone, which carries
    /// the netdev's own frames too.
    #[inline]
    pub fn reported_state(&self) -> PortState {
        if self.netdev.is_up { self.state } else { PortState::DOWN }
    }

    /// Applies `change`, and notes for software if the port has become, or is no longer, active.
    pub(crate) fn change_state(&mut self, change: impl FnOnce(&mut Self)) {
        let was_active = self.reported_state() == PortState::ACTIVE;
        change(self);
        if was_active != (self.reported_state() == PortState::ACTIVE) {
            self.report(if was_active { EventKind::PORT_DOWN } else { EventKind::PORT_ACTIVE });
        }
    }

    pub(crate) fn report(&mut self, kind: EventKind) {
        self.events.retain(|&earlier| earlier != kind);
        self.events.push(kind);
    }
}
