//! Which HCAs of a topology can reach each other, and over how many links.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::{End, Topology};

/// The most links between two HCAs. InfiniBand's directed routes have no more hops.
pub(super) const MAX_ROUTE_LINKS: usize = 63;

/// The links of a topology, arranged for searches.
struct Graph {
    peers: HashMap<End, End>,
    /// By node: the switches that a switch is linked to. An HCA forwards nothing, so it has none.
    neighbours: Vec<Vec<usize>>,
}

impl Graph {
    fn new(topology: &Topology) -> Self {
        let ends = || topology.links.iter().flat_map(|&([a, b], _)| [(a, b), (b, a)]);
        let mut neighbours = vec![Vec::new(); topology.members().count()];
        for (from, to) in ends().filter(|(a, b)| a.node.min(b.node) >= topology.hcas.len()) {
            neighbours[from.node].push(to.node);
        }
        Self { peers: ends().collect(), neighbours }
    }

    /// Returns for each node the fewest links from `start` through switches.
    fn distances(&self, start: usize) -> Vec<Option<usize>> {
        let mut distances = vec![None; self.neighbours.len()];
        distances[start] = Some(0);
        let mut waiting = VecDeque::from([(start, 0)]);
        while let Some((node_index, distance)) = waiting.pop_front() {
            for &next in &self.neighbours[node_index] {
                if distances[next].is_none() {
                    distances[next] = Some(distance + 1);
                    waiting.push_back((next, distance + 1));
                }
            }
        }
        distances
    }
}

impl Topology {
    /// The name of a guest's first HCA whose first port has no way to that of node 0, if there is one.
    pub fn out_of_reach(&self) -> Option<&str> {
        let graph = Graph::new(self);
        let first_port = |node| {
            Some(End { node: self.hcas.iter().position(|hca| hca.node == Some(node))?, port: 1 })
        };
        let manager = first_port(0)?;
        let Some(&entry) = graph.peers.get(&manager) else {
            return Some(&self.hcas[manager.node].name);
        };
        let distances = graph.distances(entry.node);
        let is_reached = |port: &End| {
            graph.peers.get(port).is_some_and(|&peer| {
                let is_switch = peer.node >= self.hcas.len();
                peer == manager || (is_switch && distances[peer.node].is_some())
            })
        };
        let lost = (1..self.nodes()).filter_map(first_port).find(|port| !is_reached(port))?;
        Some(&self.hcas[lost.node].name)
    }

    /// Two HCAs of guests whose shortest route has more than [`MAX_ROUTE_LINKS`], and its length.
    pub(super) fn overlong_route(&self) -> Option<([&str; 2], usize)> {
        // A route has one link more than it has switches.
        if self.switches.len() < MAX_ROUTE_LINKS {
            return None;
        }
        let graph = Graph::new(self);
        // One guest's HCA on each switch stands for all the HCAs on that switch.
        let mut edge = BTreeMap::new();
        for (port, peer) in self.links.iter().flat_map(|&([a, b], _)| [(a, b), (b, a)]) {
            if let Some(hca) = self.hcas.get(port.node).filter(|hca| hca.node.is_some()) {
                edge.entry(peer.node).or_insert(hca.name.as_str());
            }
        }
        edge.iter().find_map(|(&start, &first)| {
            let distances = graph.distances(start);
            edge.iter().find_map(|(&end, &second)| {
                let links = distances[end]? + 2;
                (links > MAX_ROUTE_LINKS).then_some(([first, second], links))
            })
        })
    }
}
