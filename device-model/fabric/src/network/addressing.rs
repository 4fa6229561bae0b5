//! The LIDs and routes that a fabric gives itself when it has no subnet manager.

use vhca_abi::{command::PortState, ids::Lid};

use super::Network;
use crate::topology::{End, Topology, reach::distances};

impl Network {
    /// Numbers the HCAs' linked ports, then the switches and the routers' ports, and routes each by a
    /// shortest path. On Ethernet every port of an HCA needs an address, and no switch does.
    pub(crate) fn preset_addresses(&mut self, topology: &Topology) {
        let mut lids = (1..).map(Lid);
        // By switch: the LIDs that end there, each with its port.
        let mut ending = vec![Vec::new(); self.members.len()];
        for node_index in 0..self.members.len() {
            let linked = self.ends_of(node_index);
            for port in 0..=self.node(node_index).port_count() {
                let end = End { node: node_index, port };
                let subnet =
                    self.subnets.of(end).or(self.subnets.first_of(node_index).map(|it| it.1));
                let prefix = subnet.and_then(|subnet| self.subnets.list[subnet].prefix);
                let port = self.port_mut(end);
                port.lid = Lid(0);
                port.prefix = prefix.unwrap_or(port.prefix);
            }
            linked.iter().for_each(|&end| self.port_mut(end).enter(PortState::ACTIVE));
            let addressed = match (self.is_switch(node_index), self.is_ethernet()) {
                (true, false) => vec![End { node: node_index, port: 0 }],
                (true, true) => Vec::new(),
                (false, false) => linked,
                (false, true) => {
                    let ports = (1..=self.node(node_index).port_count())
                        .map(|port| End { node: node_index, port });
                    self.by_nickname.extend(ports.clone());
                    ports.collect()
                }
            };
            for (end, lid) in addressed.into_iter().zip(&mut lids) {
                self.port_mut(end).lid = lid;
                let last_hop = if end.port == 0 { Some(end) } else { self.peer(end) };
                last_hop.into_iter().for_each(|hop| ending[hop.node].push((lid, hop.port)));
            }
        }
        let neighbours = topology.neighbouring_switches();
        let switches: Vec<_> = (0..ending.len()).filter(|&it| self.is_switch(it)).collect();
        for &last in &switches {
            let distances = distances(&neighbours, [last]);
            for &switch in switches.iter().filter(|&&switch| distances[switch].is_some()) {
                self.add_routes(switch, &ending[last], &distances);
            }
        }
    }

    /// Gives `switch` routes to LIDs that end at the switch from which `distances` count.
    fn add_routes(&mut self, switch: usize, lids: &[(Lid, u8)], distances: &[Option<usize>]) {
        let is_nearer =
            |peer: End| distances[peer.node].is_some() && distances[peer.node] < distances[switch];
        let nearer: Vec<_> = self.links(switch).filter(|link| is_nearer(link.1)).collect();
        if let Some(tables) = &mut self.node_mut(switch).tables {
            for &(lid, own_port) in lids {
                // The LIDs are spread over equal paths.
                let choice = usize::from(lid.0).checked_rem(nearer.len());
                tables.set_route(lid, choice.map_or(own_port, |choice| nearer[choice].0));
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
