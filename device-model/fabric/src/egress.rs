//! What an Ethernet port checks before a RoCE packet leaves it, and which port the packet is for.
//!
//! Switches forward by nickname, which is the end of a port's permanent MAC address. A port whose
//! netdev has been given another address keeps its nickname, so that address must be looked up.

use vhca_abi::ids::{Lid, Mac};
use vhca_hca::{Hca, Train};
use vhca_wire::nickname;

use crate::network::{End, Network};

impl Network {
    /// Hands `carry` those packets of a train that may leave `from`, and counts the others.
    pub(crate) fn pass_egress(
        &mut self,
        from: End,
        train: Train<'_>,
        carry: &mut dyn FnMut(&mut Self, Train<'_>),
    ) {
        if !self.is_ethernet() {
            carry(self, train);
        } else if self.may_leave(from, &train) {
            match self.new_destination(&train) {
                Some(nickname) => train.with_nickname(nickname, |train| carry(self, train)),
                None => carry(self, train),
            }
        } else if train.count() > 1 {
            train.split().for_each(|packet| self.pass_egress(from, packet, carry));
        } else {
            self.node_mut(from.station).port_mut(from.port).counters.discards += 1;
        }
    }

    /// Whether [`Network::pass_egress`] would pass a train on as it is.
    pub(crate) fn passes_unchanged(&self, from: End, train: &Train<'_>) -> bool {
        self.may_leave(from, train) && self.new_destination(train).is_none()
    }

    /// The nickname of the port that now has the address `mac`. Only this host's changes are known.
    pub(crate) fn current_nickname(&self, mac: Mac) -> Lid {
        let port = |end: &End| self.node(end.station).port(end.port);
        let usual = nickname(mac);
        let named = usize::from(usual.0).checked_sub(1).and_then(|index| self.nicknamed.get(index));
        if mac.is_multicast() || named.is_some_and(|end| port(end).mac() == mac) {
            return usual;
        }
        let nodes = self.hcas.iter().map(Hca::node);
        let mut ports = nodes.flat_map(|node| (1..=node.port_count()).map(|port| node.port(port)));
        ports.find(|port| port.mac() == mac).map_or(usual, |port| port.lid)
    }

    fn may_leave(&self, from: End, train: &Train<'_>) -> bool {
        // A path has the nickname 0 if its entry of the GID table cannot be its source address.
        train.first().lrh.destination != Lid(0)
            && self.node(from.station).port(from.port).carries(train.longest_payload())
    }

    fn new_destination(&self, train: &Train<'_>) -> Option<Lid> {
        let headers = train.first();
        let nickname = self.current_nickname(headers.ethernet()?.destination);
        (nickname != headers.lrh.destination).then_some(nickname)
    }
}
