//! Routers, which forward between subnets by the GRH.
//!
//! A real router learns the LID for a GID from that subnet's SA. These look it up in the fabric.

use std::collections::{HashMap, VecDeque};

use vhca_management::NodeType;
use vhca_wire::{Grh, Headers, Lrh};

use super::{Network, forwarding::is_smp, losses::Discard};
use crate::topology::{End, Topology};

#[derive(Default)]
pub(crate) struct Routers {
    /// The ports of the HCAs in the routed subnets.
    by_guid: HashMap<u64, End>,
    /// By a router's node, and the subnet that a packet is for.
    steps: HashMap<(usize, usize), Step>,
}

#[derive(Clone, Copy)]
struct Step {
    exit: End,
    /// The next router's port, unless the exit is in the packet's own subnet.
    gateway: Option<End>,
}

impl Routers {
    /// Finds the way with the fewest routers from each router to each subnet.
    pub(super) fn new(topology: &Topology) -> Self {
        let mut routers = Self::default();
        let subnets = &topology.subnets;
        let mut router_ports = vec![Vec::new(); subnets.list.len()];
        for [end, _] in topology.directions() {
            let member = &topology.members[end.node];
            match (subnets.of(end).filter(|&it| subnets.list[it].is_routed), member.node_type) {
                (Some(subnet), NodeType::Router) => router_ports[subnet].push(end),
                (Some(_), NodeType::Hca) => {
                    _ = routers.by_guid.insert(member.port_guids[usize::from(end.port) - 1], end)
                }
                _ => {}
            }
        }
        for target in 0..subnets.list.len() {
            let mut waiting = VecDeque::from([(target, None)]);
            while let Some((subnet, gateway)) = waiting.pop_front() {
                for &exit in &router_ports[subnet] {
                    routers.steps.entry((exit.node, target)).or_insert_with(|| {
                        let entries = topology
                            .ports_of(exit.node)
                            .filter_map(|end| Some((subnets.of(end)?, Some(end))));
                        waiting.extend(entries);
                        Step { exit, gateway }
                    });
                }
            }
        }
        routers
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }
}

impl Network {
    /// Returns whether packets that have reached `at` are for a router to forward. SMPs stay in their subnet.
    pub(crate) fn is_in_transit(&self, at: End, headers: &Headers) -> bool {
        let port = self.port(at);
        self.node(at.node).node_type == NodeType::Router
            && !is_smp(headers)
            && port.has_lid(headers.lrh.destination)
            && headers
                .grh
                .map_or(headers.bth.destination.0 > 1, |grh| grh.destination != port.gid())
    }

    /// Returns the port by which the router at `at` forwards packets, and their headers from there on.
    fn next_subnet(&self, at: End, headers: &Headers) -> Result<(End, Headers), Discard> {
        let grh = headers.grh.ok_or(Discard::NoGrh(at))?;
        let hop_limit =
            grh.hop_limit.checked_sub(1).filter(|&left| left > 0).ok_or(Discard::HopLimit(at))?;
        let to = self.routers.by_guid.get(&grh.destination.guid()).copied();
        let to = to
            .filter(|&to| self.port(to).gid() == grh.destination)
            .ok_or(Discard::UnknownGid(at))?;
        let step =
            self.subnets.of(to).and_then(|subnet| self.routers.steps.get(&(at.node, subnet)));
        let &Step { exit, gateway } = step.ok_or(Discard::UnknownGid(at))?;
        let lrh = Lrh {
            source: self.port(exit).lid,
            destination: self.port(gateway.unwrap_or(to)).lid,
            ..headers.lrh
        };
        Ok((exit, Headers { lrh, grh: Some(Grh { hop_limit, ..grh }), ..*headers }))
    }

    /// Does what [`Network::next_subnet`] does, and counts the `packets` that have no way on.
    pub(crate) fn pass_router(
        &mut self,
        at: End,
        headers: &Headers,
        packets: u64,
    ) -> Result<(End, Headers), Discard> {
        self.next_subnet(at, headers)
            .inspect_err(|_| self.port_mut(at).counters.count_unrouted(packets))
    }

    /// The links over which switches and routers lead a packet that leaves by `from`.
    pub(crate) fn whole_path(&self, mut from: End, headers: &Headers) -> Vec<[End; 2]> {
        let mut headers = *headers;
        let mut links = Vec::new();
        loop {
            let before = links.len();
            links.extend(self.path(from, headers.lrh.destination));
            let last = links[before..]
                .last()
                .map(|&[_, at]| at)
                .filter(|&at| self.is_in_transit(at, &headers));
            match last.map(|at| self.next_subnet(at, &headers)) {
                Some(Ok(next)) => (from, headers) = next,
                _ => return links,
            }
        }
    }
}
