//! The length of the routes between a topology's guests.

use std::collections::{BTreeMap, VecDeque};

use super::Topology;

/// The most links between two HCAs. InfiniBand's directed routes have no more hops.
const MAX_ROUTE_LINKS: usize = 63;

/// Returns for each node the fewest links from one of `starts`, given each node's neighbours.
pub fn distances(
    neighbours: &[Vec<usize>],
    starts: impl IntoIterator<Item = usize>,
) -> Vec<Option<usize>> {
    let mut distances = vec![None; neighbours.len()];
    let mut waiting: VecDeque<_> = starts.into_iter().map(|start| (start, 0)).collect();
    waiting.iter().for_each(|&(start, _)| distances[start] = Some(0));
    while let Some((node_index, distance)) = waiting.pop_front() {
        for &next in &neighbours[node_index] {
            if distances[next].is_none() {
                distances[next] = Some(distance + 1);
                waiting.push_back((next, distance + 1));
            }
        }
    }
    distances
}

impl Topology {
    /// Returns for each switch the switch at the end of each of its links. Other nodes have none.
    pub(crate) fn neighbouring_switches(&self) -> Vec<Vec<usize>> {
        let mut neighbours = vec![Vec::new(); self.members.len()];
        for [from, to] in self.directions() {
            if self.members[from.node].is_switch() && self.members[to.node].is_switch() {
                neighbours[from.node].push(to.node);
            }
        }
        neighbours
    }

    /// Fails if the shortest route between two guests is too long.
    pub(super) fn check_routes(&self) -> Result<(), String> {
        let neighbours = self.neighbouring_switches();
        // One guest's HCA on each switch stands for all the HCAs on that switch.
        let mut edge = BTreeMap::new();
        for [port, peer] in self.directions() {
            let hca = &self.members[port.node];
            if hca.node.is_some() {
                edge.entry(peer.node).or_insert(&hca.name);
            }
        }
        for (&start, first) in &edge {
            let distances = distances(&neighbours, [start]);
            for (&end, second) in &edge {
                // The HCAs' own links count too.
                if let Some(links) =
                    distances[end].map(|it| it + 2).filter(|&it| it > MAX_ROUTE_LINKS)
                {
                    return Err(format!(
                        "a route has at most {MAX_ROUTE_LINKS} links, and the shortest from `{first}` to `{second}` has {links}"
                    ));
                }
            }
        }
        Ok(())
    }
}
