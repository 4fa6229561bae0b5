//! A port on Ethernet. Its host fills its GID table, and no manager is involved.

use vhca_abi::{
    command::PortState,
    ids::{Lid, Mac},
    limits::{GIDS, NO_VLAN},
    qp::Path,
};
use vhca_wire::{Ethernet, Gid, Grh, Lrh, Mtu, mac_of, nickname};

use crate::Port;

const EMPTY: (Gid, u16) = (Gid([0; 16]), NO_VLAN);

/// What the driver has said of a port's netdev. The default restricts nothing.
#[derive(Clone, Copy, Debug)]
pub struct Netdev {
    /// Whether the netdev exists, and is up.
    pub is_up: bool,
    /// The address that replaces the port's permanent one.
    pub mac: Option<Mac>,
    /// The largest MTU whose packets fit its frames.
    pub mtu: Mtu,
}

impl Default for Netdev {
    fn default() -> Self {
        Self { is_up: true, mac: None, mtu: Mtu::MAX }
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

    /// Writes an entry of its GID table. Returns false if there is no such entry.
    pub fn set_gid(&mut self, index: usize, gid: Gid, vlan: u16) -> bool {
        if index < GIDS {
            self.gids.resize(self.gids.len().max(index + 1), EMPTY);
            self.gids[index] = (gid, vlan.min(NO_VLAN));
        }
        index < GIDS
    }

    /// The entries of its GID table that are not empty, each with its index and its VLAN.
    pub fn gids(&self) -> impl Iterator<Item = (usize, Gid, Option<u16>)> {
        let entries = self.gids.iter().enumerate().filter(|(_, entry)| entry.0 != EMPTY.0);
        entries.map(|(index, &(gid, vlan))| (index, gid, (vlan < NO_VLAN).then_some(vlan)))
    }

    /// Empties the port's GID table, and forgets its netdev.
    pub fn reset_ethernet(&mut self) {
        self.gids.clear();
        self.netdev = Netdev::default();
    }

    /// Returns whether the port takes multicast with this VLAN id. Frames with no VLAN tag need no
    /// GID.
    pub fn is_on_vlan(&self, vlan: u16) -> bool {
        vlan >= NO_VLAN || self.gids().any(|(_, _, own)| own == Some(vlan))
    }

    /// Whether a packet with this header is addressed to it.
    #[inline]
    pub fn has_gid(&self, grh: &Grh) -> bool {
        match grh.ethernet {
            None => grh.destination == self.gid(),
            Some(Ethernet { destination, vlan, .. }) => {
                destination == self.mac()
                    && grh.destination != EMPTY.0
                    && self.gids.contains(&(grh.destination, vlan))
            }
        }
    }

    /// The outer headers of a packet by way of `next_hop`. If the path's entry of the GID table is
    /// empty, or of the other version of IP, they lead nowhere.
    #[inline]
    pub fn route_through(&self, path: &Path, next_hop: Mac) -> (Lrh, Grh) {
        let (source, vlan) = self.gids.get(usize::from(path.gid_index)).copied().unwrap_or(EMPTY);
        let destination = Gid(path.gid);
        let can_send = source != EMPTY.0 && source.ip().is_ipv4() == destination.ip().is_ipv4();
        let lrh = Lrh {
            destination: if can_send { nickname(next_hop) } else { Lid(0) },
            source: self.lid,
            service_level: if vlan < NO_VLAN { path.service_level % 8 } else { 0 },
        };
        let ethernet = Some(Ethernet { destination: next_hop, source: self.mac(), vlan });
        let Path { flow_label, traffic_class, hop_limit, .. } = *path;
        (lrh, Grh { destination, source, flow_label, traffic_class, hop_limit, ethernet })
    }
}
