//! A port on Ethernet. Its host fills its GID table, and no manager is involved.

use vhca_abi::{
    ids::{Lid, Mac},
    limits::{GIDS, NO_VLAN},
    qp::Path,
};
use vhca_wire::{Ethernet, Gid, Grh, Lrh, mac_of, nickname};

use crate::Port;

const EMPTY: (Gid, u16) = (Gid([0; 16]), NO_VLAN);

impl Port {
    /// Its address, if it is on Ethernet.
    pub fn mac(&self) -> Mac {
        mac_of(self.lid)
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

    /// Empties its GID table.
    pub fn clear_gids(&mut self) {
        self.gids.clear();
    }

    /// Whether a packet with this header is addressed to it.
    #[inline]
    pub fn has_gid(&self, grh: &Grh) -> bool {
        match grh.ethernet {
            None => grh.destination == self.gid(),
            Some(Ethernet { vlan, .. }) => {
                grh.destination != EMPTY.0 && self.gids.contains(&(grh.destination, vlan))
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
