//! Flows between the two leaves of a fat tree, on the real fabric. Nothing here is timed.

use std::time::Duration;

use vhca_abi::{
    cqe::CqeStatus,
    memory::Access,
    queue::{QpCapacity, SendRequest},
    wqe::{SendFlags, SendOpcode},
};
use vhca_fabric::{Addressing, Dispersion, Topology};
use vhca_sim::Sim;

use super::{Experiment, Outcome, Setting, Settings, Sweep, random, variants};
use crate::Error;

/// Each flow's WRITEs, of random lengths up to `size`.
const MESSAGES: usize = 32;
/// The random choices of who sends to whom, of which the figures are the mean.
const PATTERNS: u32 = 8;

pub(super) const EXPERIMENT: Experiment = Experiment {
    name: "dispersion",
    summary: "WRITEs from random nodes of one leaf of a fat tree to random nodes of the other, on fixed routes or spread over the spines",
    settings: &[
        Setting::new("flows", "the flows; each leaf has four nodes for each spine", 1..=64),
        Setting::new("spines", "the spines", 1..=8),
        Setting::new("size", "the bytes of the longest WRITE", 1..=1 << 16),
    ],
    sweeps: |_| vec![Sweep::new("flows", &[1, 2, 4, 8, 16], &[("spines", 4), ("size", 1 << 14)])],
    run: |_, settings| {
        let policies = [
            ("fixed", None),
            ("round-robin", Some(Dispersion::RoundRobin)),
            ("queue-length", Some(Dispersion::QueueLength)),
        ];
        variants(policies, |dispersion| run(settings, dispersion))
    },
};

fn fat_tree(nodes_per_leaf: usize, spines: usize) -> Result<Topology, Error> {
    let mut text = String::from("version = 1\n");
    let link = |from: String, to: String| format!("[[link]]\nfrom = '{from}'\nto = '{to}'\n");
    for leaf in 0..2 {
        text += &format!("[[switch]]\nname = 'leaf{leaf}'\nports = {}\n", nodes_per_leaf + spines);
        for node in leaf * nodes_per_leaf..(leaf + 1) * nodes_per_leaf {
            text += &format!("[[hca]]\nname = 'node{node}'\nnode = {node}\n");
            text += &link(format!("node{node}"), format!("leaf{leaf}"));
        }
        text.extend((0..spines).map(|spine| link(format!("leaf{leaf}"), format!("spine{spine}"))));
    }
    text.extend((0..spines).map(|spine| format!("[[switch]]\nname = 'spine{spine}'\nports = 2\n")));
    Ok(Topology::parse(text.as_bytes()).map_err(vhca_sim::Error::host)?)
}

fn run(settings: &Settings, dispersion: Option<Dispersion>) -> Result<Outcome, Error> {
    let [flows, spines, size] = ["flows", "spines", "size"].map(|name| settings.get(name) as usize);
    let nodes = 4 * spines;
    let mut topology = fat_tree(nodes, spines)?;
    topology.dispersion = dispersion;
    let mut sim = Sim::with_topology(&topology, Addressing::Preset, vhca_hca::Config::default())?;
    let uplinks = |sim: &Sim| {
        sim.fabric.stats().switches[0].links[nodes..]
            .iter()
            .map(|link| link.bytes)
            .collect::<Vec<_>>()
    };
    let mut random = random();
    let mut contention = 0.0;
    for _ in 0..PATTERNS {
        let before = uplinks(&sim);
        for _ in 0..flows {
            let ends = [random.usize(..nodes), nodes + random.usize(..nodes)];
            flow(&mut sim, ends, size, &mut random)?;
        }
        let loads =
            uplinks(&sim).into_iter().zip(before).map(|(now, before)| (now - before) as f64);
        contention += loads.clone().fold(0.0, f64::max) * spines as f64 / loads.sum::<f64>();
    }
    let stats = sim.fabric.stats();
    let total = |count: fn(&vhca_hca::Counters) -> u64| {
        stats.hcas.iter().map(|hca| count(&hca.counters)).sum::<u64>() as f64
    };
    let requests =
        stats.hcas[..nodes].iter().map(|hca| hca.counters.port.packets_sent.get()).sum::<u64>()
            as f64;
    Ok(Outcome::new(&[
        ("contention", contention / f64::from(PATTERNS)),
        ("out_of_order", total(|counters| counters.dropped.out_of_sequence.get()) / requests),
        ("resent", total(|counters| counters.transport.resent_packets.get()) / requests),
    ]))
}

/// Makes a connection, and completes its WRITEs one at a time.
fn flow(
    sim: &mut Sim,
    ends: [usize; 2],
    size: usize,
    random: &mut fastrand::Rng,
) -> Result<(), Error> {
    let mut end = |node| {
        let context = sim.open(node)?;
        let mut cq = sim.create_cq(&context, 1)?;
        let qp = sim.create_qp(&context, &mut cq, QpCapacity::default())?;
        Ok::<_, Error>((qp, cq, sim.register(&context, size, 0, Access::ALL)?))
    };
    let (mut qp, mut cq, source) = end(ends[0])?;
    let (peer, _, target) = end(ends[1])?;
    sim.connect_pair(&qp, &peer, vhca_sim::Settings::largest_mtu())?;
    let request = SendRequest {
        flags: SendFlags::SIGNALLED,
        ..SendRequest::new(SendOpcode::WRITE, target.mkey, target.address)
    };
    for _ in 0..MESSAGES {
        qp.send.post(&request, &[source.sge(0, random.usize(1..=size))])?;
        sim.ring(&mut qp)?;
        let status = loop {
            sim.settle();
            match cq.poll() {
                Some(done) => break done.cqe.status,
                None => sim.sleep(Duration::MAX),
            }
        };
        if status != CqeStatus::SUCCESS {
            return Err(status.into());
        }
    }
    Ok(())
}
