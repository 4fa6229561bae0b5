//! Moving the HCAs from the network into sections, and back.

use std::sync::Arc;

use vhca_hca::{Env, Time};

use super::{
    Section,
    ports::{BatchQueue, Egress, Ingress, Leases},
    routes::{Member, Route, Unrouted, Way},
};
use crate::{
    network::{
        Network,
        flows::{Flow, Volume},
        forwarding::Load,
    },
    topology::End,
};

/// Moves each HCA to the section that `assignment` has for it, with a route for each metered flow.
pub(crate) fn split(
    network: &mut Network,
    envs: &mut Vec<Env>,
    assignment: &[usize],
) -> Vec<Section> {
    let count = assignment.iter().max().map_or(1, |last| last + 1);
    let mut sections: Vec<_> = (0..count).map(|_| Section::default()).collect();
    let mut leases: Vec<_> = assignment.iter().map(|_| Leases::default()).collect();
    let mut routes: Vec<_> = assignment.iter().map(|_| Vec::new()).collect();
    for flow @ Flow { from, to, to_port, .. } in network.routed_flows() {
        let member = assignment[..to].iter().filter(|&&it| it == assignment[to]).count();
        let way = if assignment[from] == assignment[to] {
            Way::Direct(member)
        } else {
            let queue = Arc::new(BatchQueue::new());
            let ingress = Ingress::new(&queue, member, to_port, assignment[from]);
            sections[assignment[to]].ingresses.push(ingress);
            leases[from].sent.push(Arc::clone(&queue));
            leases[to].received.push(Arc::clone(&queue));
            Way::Queued(Egress::new(&queue, assignment[to]))
        };
        let mac = network.hcas[to].node().port(to_port).mac();
        routes[from].push(Route { flow: Flow { volume: Volume::default(), ..flow }, mac, way });
    }
    let hcas = network.hcas.drain(..).zip(envs.drain(..)).zip(routes.into_iter().zip(leases));
    for (index, ((hca, mut env), (routes, leases))) in hcas.enumerate() {
        env.lender = Some(Box::new(leases));
        let section = &mut sections[assignment[index]];
        section.routes.members.push(Member { hca, index, routes, is_held: false });
        section.envs.push(env);
    }
    sections
}

/// Takes the HCAs back, and delivers all that waits, the oldest of each route first.
pub(crate) fn join(
    network: &mut Network,
    envs: &mut Vec<Env>,
    now: Time,
    mut sections: Vec<Section>,
) {
    for section in &mut sections {
        while section.receive(now) {}
    }
    let mut members = Vec::new();
    let mut unrouted = Vec::new();
    for Section { envs, mut routes, .. } in sections {
        members.extend(routes.members.into_iter().zip(envs));
        unrouted.append(&mut routes.unrouted);
    }
    members.sort_by_cached_key(|(member, _)| member.index);
    let mut all_routes = Vec::new();
    for (Member { mut hca, mut routes, .. }, mut env) in members {
        hca.hold(false);
        env.lender = None;
        network.hcas.push(hca);
        envs.push(env);
        all_routes.append(&mut routes);
    }
    for Route { flow, way, .. } in all_routes {
        // No link or table can have changed since the split, so the sum counts as its packets would have.
        let from = End { node: network.local[flow.from], port: flow.from_port };
        network.route(from, Load::sum(flow.lid, flow.volume));
        network.add_to_flow(from, flow.lid, flow.volume);
        let Way::Queued(egress) = way else { continue };
        let (hca, env) = (&mut network.hcas[flow.to], &envs[flow.to]);
        for queued in egress.overflow {
            queued.with_batch(|batch| hca.receive(env, now, flow.to_port, batch));
        }
    }
    for Unrouted { hca, port, qp, batch } in unrouted {
        let from = End { node: network.local[hca], port };
        network.losses.sender = qp;
        batch.with_batch(|batch| network.carry_hooked(envs, now, from, qp, *batch));
    }
}
