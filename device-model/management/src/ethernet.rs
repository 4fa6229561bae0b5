//! A port on Ethernet. Its host fills its GID table, and no manager is involved.

use vhca_abi::{
    command::PortState,
    ids::{Lid, Mac},
    limits::NO_VLAN,
    qp::Path,
};
use vhca_wire::{Ethernet, Gid, Grh, Lrh, Mtu, mac_of, nickname};

use crate::Port;

const EMPTY: GidEntry = GidEntry { gid: Gid([0; 16]), vlan: NO_VLAN, mac: None, is_v1: false };

/// An entry of a GID table.
#[derive(Clone, Copy, Debug)]
pub struct GidEntry {
    /// The IP address, or zero if the entry is empty.
    pub gid: Gid,
    /// The VLAN id, or `NO_VLAN`.
    pub vlan: u16,
    /// The address of the entry's macvlan, which replaces the port's.
    pub mac: Option<Mac>,
    /// Whether its packets are RoCEv1.
    pub is_v1: bool,
}

/// What the driver has said of a port's netdev. The default restricts no RoCE packet.
#[derive(Clone, Copy, Debug)]
pub struct Netdev {
    /// Whether the netdev exists, and is up.
    pub is_up: bool,
    /// The address that replaces the port's permanent one.
    pub mac: Option<Mac>,
    /// The largest MTU whose packets fit its frames.
    pub mtu: Mtu,
    /// The longest IP packet.
    pub ip_mtu: u16,
}

impl Default for Netdev {
    fn default() -> Self {
        Self { is_up: true, mac: None, mtu: Mtu::MAX, ip_mtu: 1500 }
    }
}

impl Port {
    /// The address with which it sends and receives, if it is on Ethernet.
    #[inline]
    pub fn mac(&self) -> Mac {
        self.netdev.mac.unwrap_or(mac_of(self.lid))
    }

    /// Returns what the port knows of its netdev.
    #[inline]
    pub fn netdev(&self) -> &Netdev {
        &self.netdev
    }

    /// Whether a RoCE packet with this much payload may leave or enter.
    #[inline]
    pub fn carries(&self, payload_bytes: usize) -> bool {
        self.reported_state() == PortState::ACTIVE
            && payload_bytes <= self.netdev.mtu.bytes() as usize
    }

    /// Writes an entry of its GID table.
    pub fn set_gid(&mut self, index: usize, entry: GidEntry) {
        self.gids.resize(self.gids.len().max(index + 1), EMPTY);
        self.gids[index] = GidEntry { vlan: entry.vlan.min(NO_VLAN), ..entry };
    }

    /// Whether this is the port's address, or that of an entry of its GID table.
    #[inline]
    pub fn has_mac(&self, mac: Mac) -> bool {
        self.mac() == mac || self.gids().any(|(_, entry)| entry.mac == Some(mac))
    }

    /// The entries of its GID table that are not empty, each with its index.
    pub fn gids(&self) -> impl Iterator<Item = (usize, &GidEntry)> {
        self.gids.iter().enumerate().filter(|(_, entry)| entry.gid != EMPTY.gid)
    }

    /// Empties the port's GID table, and forgets its netdev.
    pub fn reset_ethernet(&mut self) {
        self.gids.clear();
        self.netdev = Netdev::default();
    }

    /// Returns whether the port takes multicast with this VLAN id. Frames with no VLAN tag need no
    /// GID.
    pub fn is_on_vlan(&self, vlan: u16) -> bool {
        vlan >= NO_VLAN || self.gids().any(|(_, entry)| entry.vlan == vlan)
    }

    /// Whether a packet with this header is addressed to it.
    #[inline]
    pub fn has_gid(&self, grh: &Grh) -> bool {
        match grh.ethernet {
            None => grh.destination == self.gid(),
            Some(Ethernet { destination, vlan, is_v1, .. }) => self.gids().any(|(_, entry)| {
                (entry.gid, entry.vlan, entry.is_v1) == (grh.destination, vlan, is_v1)
                    && entry.mac.unwrap_or(self.mac()) == destination
            }),
        }
    }

    /// The outer headers of a packet by way of `next_hop`. If the path's entry of the GID table is
    /// empty, or of the other version of IP, they lead nowhere.
    #[inline]
    pub fn route_through(&self, path: &Path, next_hop: Mac) -> (Lrh, Grh) {
        let GidEntry { gid: source, vlan, mac, is_v1 } =
            *self.gids.get(usize::from(path.gid_index)).unwrap_or(&EMPTY);
        let destination = Gid(path.gid);
        let can_send =
            source != EMPTY.gid && (is_v1 || source.ip().is_ipv4() == destination.ip().is_ipv4());
        let lrh = Lrh {
            destination: if can_send { nickname(next_hop) } else { Lid(0) },
            source: self.lid,
            service_level: if vlan < NO_VLAN { path.service_level % 8 } else { 0 },
        };
        let ethernet = Some(Ethernet {
            destination: next_hop,
            source: mac.unwrap_or(self.mac()),
            vlan,
            is_v1,
        });
        let Path { flow_label, traffic_class, hop_limit, .. } = *path;
        (lrh, Grh { destination, source, flow_label, traffic_class, hop_limit, ethernet })
    }
}
