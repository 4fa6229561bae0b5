//! What an Ethernet port checks before a RoCE packet leaves it, and which port the packet is for.
//!
//! Switches forward by nickname, which is the end of a port's permanent MAC address. Any other
//! address, such as a macvlan's or one that the netdev has been given, must be looked up.

use vhca_abi::ids::{Lid, Mac};
use vhca_hca::{Hca, PacketBatch};
use vhca_wire::nickname;

use super::Network;
use crate::topology::End;

impl Network {
    /// Hands `carry` the packets of a batch that may leave `from`, and counts the others.
    pub(crate) fn pass_egress(
        &mut self,
        from: End,
        batch: PacketBatch<'_>,
        carry: &mut dyn FnMut(&mut Self, PacketBatch<'_>),
    ) {
        if !self.is_ethernet() {
            carry(self, batch);
        } else if self.may_leave(from, &batch) {
            match self.new_destination(&batch) {
                Some(nickname) => batch.with_nickname(nickname, |batch| carry(self, batch)),
                None => carry(self, batch),
            }
        } else if batch.count() > 1 {
            batch.split().for_each(|packet| self.pass_egress(from, packet, carry));
        } else {
            self.port_mut(from).counters.discards += 1;
        }
    }

    /// Returns whether [`Network::pass_egress`] would pass a batch on as it is.
    pub(crate) fn passes_unchanged(&self, from: End, batch: &PacketBatch<'_>) -> bool {
        self.may_leave(from, batch) && self.new_destination(batch).is_none()
    }

    /// The port of the topology that has this nickname.
    pub(crate) fn port_named(&self, nickname: Lid) -> Option<End> {
        self.by_nickname.get(usize::from(nickname.0).checked_sub(1)?).copied()
    }

    /// The nickname of the port that now has the address `mac`. Only this host's changes are known.
    pub(crate) fn current_nickname(&self, mac: Mac) -> Lid {
        let usual = nickname(mac);
        if mac.is_multicast()
            || self.port_named(usual).is_some_and(|end| self.port(end).has_mac(mac))
        {
            return usual;
        }
        let nodes = self.hcas.iter().map(Hca::node);
        let mut ports = nodes.flat_map(|node| (1..=node.port_count()).map(|port| node.port(port)));
        ports.find(|port| port.has_mac(mac)).map_or(usual, |port| port.lid)
    }

    fn may_leave(&self, from: End, batch: &PacketBatch<'_>) -> bool {
        // A path has the nickname 0 if its entry of the GID table cannot be its source address.
        batch.first().lrh.destination != Lid(0) && self.port(from).carries(batch.longest_payload())
    }

    fn new_destination(&self, batch: &PacketBatch<'_>) -> Option<Lid> {
        let headers = batch.first();
        let nickname = self.current_nickname(headers.ethernet()?.destination);
        (nickname != headers.lrh.destination).then_some(nickname)
    }
}
