//! The LIDs and routes that a fabric gives itself when it has no subnet manager.

use std::collections::VecDeque;

use vhca_abi::{command::PortState, ids::Lid};

use super::Network;
use crate::topology::End;

impl Network {
    /// Numbers the HCAs' linked ports and then the switches, and routes each by a shortest path.
    /// On Ethernet every port of an HCA needs an address, and no switch does.
    pub(crate) fn preset_addresses(&mut self) {
        let mut lids = (1..).map(Lid);
        // By switch: the LIDs that end there, each with its port.
        let mut ending = vec![Vec::new(); self.nodes.len()];
        for node_index in 0..self.nodes.len() {
            let links: Vec<_> = self.links(node_index).collect();
            links.iter().for_each(|&(port, _)| {
                self.node_mut(node_index).port_mut(port).enter(PortState::ACTIVE)
            });
            let addressed: Vec<_> = match (self.is_switch(node_index), self.is_ethernet()) {
                (true, false) => vec![(0, Some(End { node: node_index, port: 0 }))],
                (false, true) if node_index != self.beyond().node => {
                    let ports = (1..=self.node(node_index).port_count())
                        .map(|port| End { node: node_index, port });
                    self.by_nickname.extend(ports.clone());
                    ports.map(|end| (end.port, self.peer(end))).collect()
                }
                (_, true) => Vec::new(),
                (false, false) => {
                    links.into_iter().map(|(port, peer)| (port, Some(peer))).collect()
                }
            };
            for ((port, last_hop), lid) in addressed.into_iter().zip(&mut lids) {
                self.node_mut(node_index).port_mut(port).lid = lid;
                last_hop.into_iter().for_each(|hop| ending[hop.node].push((lid, hop.port)));
            }
        }
        for (last, lids) in ending.iter().enumerate() {
            if self.is_switch(last) {
                self.route_to(last, lids);
            }
        }
    }

    fn route_to(&mut self, last: usize, lids: &[(Lid, u8)]) {
        let mut distances = vec![usize::MAX; self.nodes.len()];
        distances[last] = 0;
        let mut waiting = VecDeque::from([last]);
        while let Some(switch) = waiting.pop_front() {
            let mut nearer = Vec::new();
            for (port, peer) in self.links(switch).filter(|link| self.is_switch(link.1.node)) {
                if distances[peer.node] == usize::MAX {
                    distances[peer.node] = distances[switch] + 1;
                    waiting.push_back(peer.node);
                } else if distances[peer.node] < distances[switch] {
                    nearer.push(port);
                }
            }
            if let Some(tables) = &mut self.node_mut(switch).tables {
                for &(lid, own_port) in lids {
                    // The LIDs are spread over equal paths.
                    let choice = usize::from(lid.0).checked_rem(nearer.len());
                    tables.set_route(lid, choice.map_or(own_port, |choice| nearer[choice]));
                }
            }
        }
    }

    pub(crate) fn is_switch(&self, node_index: usize) -> bool {
        self.node(node_index).tables.is_some()
    }

    /// Returns each port of a node that has a link, with the link's other end.
    pub(crate) fn links(&self, node_index: usize) -> impl Iterator<Item = (u8, End)> {
        (0..=u8::MAX)
            .zip(self.nodes[node_index].cables.iter().map(|cable| &cable.peer))
            .filter_map(|(port, peer)| Some((port, (*peer)?)))
    }
}
