//! Carrying a section's packets along the routes that the network had when it was split.

use vhca_abi::ids::{Lid, Mac, QpNumber};
use vhca_hca::{Env, Hca, PacketBatch, Quantum, QueuedBatch, Time};

use super::ports::Egress;
use crate::{
    arbiter::Carrier,
    network::flows::{Flow, Volume, is_unicast_data},
};

/// An HCA in a section.
#[repr(align(128))]
pub(super) struct Member {
    pub(super) hca: Hca,
    /// The HCA's index in the fabric.
    pub(super) index: usize,
    /// In the order of their ports and LIDs.
    pub(super) routes: Vec<Route>,
    /// Whether a route has run out of credit, so that the HCA is held.
    pub(super) is_held: bool,
}

#[repr(align(128))]
pub(super) struct Route {
    /// The flow's volume is what the switches' counters have yet to be told.
    pub(super) flow: Flow,
    /// On Ethernet, the address of the receiving port.
    pub(super) mac: Mac,
    pub(super) way: Way,
}

pub(super) enum Way {
    /// The receiver has this place in the same section.
    Direct(usize),
    Queued(Egress),
}

/// A batch that only the whole fabric can carry.
pub(super) struct Unrouted {
    pub(super) hca: usize,
    pub(super) port: u8,
    pub(super) qp: QpNumber,
    pub(super) batch: QueuedBatch,
}

#[derive(Default)]
pub(super) struct Routes {
    pub(super) members: Vec<Member>,
    /// Once there is one, all later batches join it, so that none overtakes it.
    pub(super) unrouted: Vec<Unrouted>,
    /// The sections that have got a batch or a credit since they were last woken, a bit for each.
    pub(super) to_wake: u128,
}

impl Member {
    /// Returns the route of a batch that needs nothing but the forwarding tables.
    #[inline]
    fn route(&mut self, port: u8, batch: &PacketBatch<'_>) -> Option<&mut Route> {
        let headers = batch.first();
        let Lid(lid) = headers.lrh.destination;
        let key = |route: &Route| (route.flow.from_port, route.flow.lid.0);
        let place = self.routes.binary_search_by_key(&(port, lid), key).ok()?;
        let route = &mut self.routes[place];
        let passes_ethernet = headers.ethernet().is_none_or(|ethernet| {
            ethernet.destination == route.mac
                && self.hca.node().port(port).carries(batch.longest_payload())
        });
        (passes_ethernet && is_unicast_data(batch)).then_some(route)
    }
}

impl Routes {
    /// Lets the HCAs go on whose routes all have credit again.
    pub(super) fn take_credits(&mut self) {
        for member in self.members.iter_mut().filter(|member| member.is_held) {
            member.is_held = false;
            for route in &mut member.routes {
                let Way::Queued(egress) = &mut route.way else { continue };
                if egress.refill() {
                    self.to_wake |= 1 << egress.peer;
                }
                member.is_held |= !egress.has_credit();
            }
            member.hca.hold(member.is_held);
        }
    }
}

impl Carrier for Routes {
    #[inline(always)]
    fn hca(&mut self, index: usize) -> &mut Hca {
        &mut self.members[index].hca
    }

    #[inline(never)]
    fn send(&mut self, envs: &[Env], now: Time, index: usize, quantum: &Quantum<'_>) {
        let &Quantum { port, qp, .. } = quantum;
        for batch in quantum.batches() {
            let member = &mut self.members[index];
            let Some(route) = member.route(port, &batch).filter(|_| self.unrouted.is_empty())
            else {
                let batch = QueuedBatch::copy_of(&batch);
                self.unrouted.push(Unrouted { hca: member.index, port, qp, batch });
                continue;
            };
            route.flow.volume += Volume::of(&batch);
            match &mut route.way {
                &mut Way::Direct(to) => {
                    let port = route.flow.to_port;
                    self.members[to].hca.receive(&envs[to], now, port, &batch);
                }
                Way::Queued(egress) => {
                    egress.send(&envs[index], &batch);
                    self.to_wake |= 1 << egress.peer;
                    if !egress.has_credit() {
                        member.is_held = true;
                        member.hca.hold(true);
                    }
                }
            }
        }
    }
}
