//! A learning Ethernet switch, for QEMU's netdevs.
//!
//! Each host has one switch for each LAN. Every host reaches every other directly, so a frame from
//! one host is never passed to another, and there are no loops.

use std::collections::{BTreeMap, HashMap};

use vhca_abi::ids::Mac;

use crate::outbox::Outbox;

/// The longest frame that the switch takes.
pub const MAX_FRAME_BYTES: usize = 16 * 1024;
const HEADER_BYTES: usize = 14;
/// A switch that has learnt this many addresses forgets them all.
const MOST_ADDRESSES: usize = 1 << 16;

/// One of the fabric's two Ethernet LANs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lan {
    /// The LAN that RoCE runs on.
    Data,
    /// The LAN over which the guests log in to each other. No fault rule or capture sees it.
    Management,
}

/// A netdev's port on the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Plug(pub(crate) u64);

/// Where a frame leaves the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Plug(Plug),
    /// The tunnel to the other host with this index.
    Tunnel(usize),
}

pub(crate) struct Netdev {
    pub(crate) lan: Lan,
    pub(crate) outbox: Outbox,
    pub(crate) wake: Box<dyn Fn() + Send>,
    /// Whether this is the netdev of one of our ports, so that the port takes its RoCE packets.
    pub(crate) is_port_netdev: bool,
}

#[derive(Default)]
pub(crate) struct Bridge {
    pub(crate) netdevs: BTreeMap<Plug, Netdev>,
    pub(crate) plugged: u64,
    pub(crate) addresses: HashMap<(Lan, Mac), Exit>,
}

/// A frame's destination and source.
pub(crate) fn addresses(frame: &[u8]) -> Option<[Mac; 2]> {
    let (&destination, rest) = frame.split_first_chunk()?;
    let pair = [destination, *rest.first_chunk()?].map(Mac);
    ((HEADER_BYTES..=MAX_FRAME_BYTES).contains(&frame.len()) && !pair[1].is_multicast())
        .then_some(pair)
}

impl Bridge {
    pub(crate) fn learn(&mut self, address: (Lan, Mac), entry: Exit, is_port_netdev: bool) {
        if self.addresses.len() >= MOST_ADDRESSES {
            self.addresses.clear();
        }
        self.addresses.insert(address, entry);
        if let Exit::Plug(plug) = entry
            && let Some(netdev) = self.netdevs.get_mut(&plug)
        {
            netdev.is_port_netdev |= is_port_netdev;
        }
    }
}
