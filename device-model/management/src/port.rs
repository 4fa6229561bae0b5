//! A port: its link, its state, its addresses and its counters.

use vhca_abi::{command::PortState, event::EventKind, ids::Lid, limits::PKEYS};
use vhca_wire::{DEFAULT_PKEY, Gid};

use crate::{GidEntry, Netdev};

const DEFAULT_PREFIX: u64 = 0xfe80 << 48;
const FULL_MEMBER: u16 = 0x8000;

/// A link's lanes. The values are InfiniBand's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are the specification's")]
pub enum Width {
    X1 = 1,
    #[default]
    X4 = 2,
    X8 = 4,
    X12 = 8,
    X2 = 16,
}

/// A lane's speed. The values are those of `enum ib_port_speed`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are the specification's")]
pub enum Speed {
    Sdr = 1,
    Ddr = 2,
    Qdr = 4,
    Fdr = 16,
    #[default]
    Edr = 32,
    Hdr = 64,
    Ndr = 128,
}

impl Width {
    /// Every width, with its name and its lanes. The usual one is first.
    pub const ALL: [(Self, &str, u32); 5] = [
        (Self::X4, "4X", 4),
        (Self::X1, "1X", 1),
        (Self::X2, "2X", 2),
        (Self::X8, "8X", 8),
        (Self::X12, "12X", 12),
    ];
}

impl Speed {
    /// Every speed, with its name and the nominal Gb/s of four lanes.
    pub const ALL: [(Self, &str, u32); 7] = [
        (Self::Sdr, "SDR", 10),
        (Self::Ddr, "DDR", 20),
        (Self::Qdr, "QDR", 40),
        (Self::Fdr, "FDR", 56),
        (Self::Edr, "EDR", 100),
        (Self::Hdr, "HDR", 200),
        (Self::Ndr, "NDR", 400),
    ];
}

/// The width and speed that a link reports. Its real rate is that at which the host can copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// The number of lanes.
    pub width: Width,
    /// The speed of each lane.
    pub speed: Speed,
}

impl Link {
    /// Returns the link with this nominal rate in Gb/s, if there is one.
    pub fn of_rate(gbps: u32) -> Option<Self> {
        Width::ALL.into_iter().find_map(|(width, _, lanes)| {
            let (speed, ..) = Speed::ALL.into_iter().find(|speed| speed.2 * lanes == 4 * gbps)?;
            Some(Self { width, speed })
        })
    }

    /// Returns the time for which a byte of data occupies the link.
    pub fn picoseconds_per_byte(self) -> u64 {
        let on_one_lane = match self.speed {
            Speed::Sdr => 4000,
            Speed::Ddr => 2000,
            Speed::Qdr => 1000,
            Speed::Fdr => 587,
            Speed::Edr => 320,
            Speed::Hdr => 160,
            Speed::Ndr => 80,
        };
        let lanes =
            Width::ALL.into_iter().find(|width| width.0 == self.width).map_or(1, |width| width.2);
        on_one_lane / u64::from(lanes)
    }
}

/// The counters that the PMA reports, and can reset.
#[derive(Clone, Debug, Default)]
pub struct PortCounters {
    /// The words of 4 bytes sent on the link.
    pub sent_words: u64,
    /// The words received.
    pub received_words: u64,
    /// The packets sent.
    pub sent_packets: u64,
    /// The packets received.
    pub received_packets: u64,
    /// The multicast packets sent.
    pub sent_multicast: u64,
    /// The multicast packets received.
    pub received_multicast: u64,
    /// The packets that could not leave or enter, since the port was not active. On Ethernet
    /// also those longer than its MTU, or sent from an empty entry of its GID table.
    pub discards: u64,
    /// The packets received for which a switch had no route.
    pub relay_errors: u64,
    /// The packets received with a wrong CRC.
    pub receive_errors: u64,
    /// The times that the link went down.
    pub link_downs: u64,
}

/// A port of an HCA or a switch. Of a switch's, only port 0 has addresses.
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
    /// The width and speed of the link.
    pub link: Link,
    /// The PMA's counters.
    pub counters: PortCounters,
    /// The packets dropped for a wrong P_Key.
    pub pkey_violations: u16,
    /// The datagrams dropped for a wrong Q_Key.
    pub qkey_violations: u16,
    pub(crate) guid: u64,
    pub(crate) prefix: u64,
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
        let mut pkeys = [0; PKEYS];
        pkeys[0] = DEFAULT_PKEY;
        let mut port = Self {
            state: PortState::DOWN,
            lid: Lid(0),
            lmc: 0,
            pkeys,
            link: Link::default(),
            counters: PortCounters::default(),
            pkey_violations: 0,
            qkey_violations: 0,
            guid,
            prefix: DEFAULT_PREFIX,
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

    /// Returns entry `index` of the P_Key table, or the P_Key of no partition.
    #[inline]
    pub fn pkey(&self, index: u16) -> u16 {
        self.pkeys.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// Whether entry `index` takes a packet with `pkey`. Two limited members cannot talk.
    #[inline]
    pub fn admits(&self, index: u16, pkey: u16) -> bool {
        let own = self.pkey(index);
        (own ^ pkey) & !FULL_MEMBER == 0
            && own & !FULL_MEMBER != 0
            && (own | pkey) & FULL_MEMBER != 0
    }

    /// The first entry that takes a packet with `pkey`.
    pub fn find_pkey(&self, pkey: u16) -> Option<u16> {
        (0..PKEYS as u16).find(|&index| self.admits(index, pkey))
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
