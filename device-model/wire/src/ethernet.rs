//! Ethernet's addresses, and the short names by which a fabric routes them.
//!
//! As in TRILL, the switches forward by a 16-bit nickname along shortest paths, so a topology may
//! have loops. A port's nickname is the end of its MAC address, and stands where a LID would.

use alloc::{
    format,
    string::{String, ToString},
};

use vhca_abi::{
    ids::{Lid, Mac},
    qp::Path,
};

use crate::Gid;

/// The start of every port's MAC address, which spells "vhca" and is locally administered.
const PREFIX: [u8; 4] = *b"vhca";
/// The nickname of every node that is not in the topology. Like a multicast LID, it is in no
/// forwarding table.
pub const FOREIGN: Lid = Lid(Lid::FIRST_MULTICAST.0 + 1);

/// An Ethernet header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ethernet {
    /// The next hop.
    pub destination: Mac,
    /// The last hop.
    pub source: Mac,
    /// The id in its VLAN tag, or `NO_VLAN`. The tag's priority is the service level.
    pub vlan: u16,
    /// Whether a GRH follows, as in RoCEv1, and not IP and UDP.
    pub is_v1: bool,
}

/// The address of the port with this nickname.
#[inline]
pub fn mac_of(nickname: Lid) -> Mac {
    let [a, b, c, d] = PREFIX;
    let [high, low] = nickname.0.to_be_bytes();
    Mac([a, b, c, d, high, low])
}

/// The nickname of an address. All groups share one.
#[inline]
pub fn nickname(mac: Mac) -> Lid {
    let [prefix @ .., high, low] = mac.0;
    match u16::from_be_bytes([high, low]) {
        own if prefix == PREFIX && (1..Lid::FIRST_MULTICAST.0).contains(&own) => Lid(own),
        _ if mac.is_multicast() => Lid::FIRST_MULTICAST,
        _ => FOREIGN,
    }
}

/// The LID or the nickname to which a path leads.
pub fn peer_lid(path: &Path) -> Lid {
    path.mac().map_or(path.lid, nickname)
}

/// The GID to which a path on InfiniBand leads, if its packets have a GRH.
pub fn peer_gid(path: &Path) -> Option<Gid> {
    (path.global != 0 && path.mac().is_none()).then_some(Gid(path.gid))
}

/// What users call the other end of a path.
pub fn peer_name(path: &Path) -> String {
    path.mac().map_or_else(|| format!("LID {}", path.lid.0), |_| Gid(path.gid).ip().to_string())
}
