//! Random work on many QPs over a bad link, checked against a reference model.
//!
//! `SEEDS=10000` runs that many seeds in place of the quick share, and `SEED=N` replays one.

mod heap;
mod iwarp;
mod kernel;
mod link;
mod matching;
mod model;
mod random;
mod run;
mod seeds;
mod tally;
mod workload;
mod world;

use vhca_abi::{qp::Transport, wqe::SendOpcode};

use crate::tally::Tally;

/// What the seeds must have made happen, besides every opcode on every transport.
const EXERCISED: [&str; 24] = [
    "transport.timeouts",
    "transport.naks_received",
    "transport.rnr_naks_received",
    "transport.duplicate_requests",
    "dropped.unexpected_response",
    "dropped.no_receive",
    "caches.qp.evictions",
    "caches.cq.evictions",
    "caches.srq.evictions",
    "caches.key.evictions",
    "caches.translation.evictions",
    "caches.wqe.evictions",
    "doorbells.push",
    "doorbells.send",
    "paging.faults",
    "paging.invalidations",
    "PSN wraps",
    "inline WQEs",
    "needed fences",
    "accesses through MWs",
    "CQ resizes",
    "SRQ resizes",
    "drained send queues",
    "faultless links",
];

#[test]
fn random_work_agrees_with_the_model() {
    let seeds = seeds::chosen();
    let tally = seeds::run_all(seeds.clone(), run::run);
    println!("seeds {seeds:?}: {tally:#?}");
    if seeds.count() >= seeds::QUICK {
        assert_exercised(&tally);
    }
}

#[test]
fn the_adversary_agrees_with_the_model() {
    let tally = seeds::run_all(seeds::chosen(), run::run_adversarial);
    assert!(tally.get("doorbells.send") > 0);
}

#[test]
fn hcas_in_sections_agree_with_the_model() {
    let seeds = seeds::chosen();
    let tally = seeds::run_all(seeds.clone(), run::run_in_sections);
    println!("seeds {seeds:?}: {tally:#?}");
    let missing = ["passes of sections", "paging.invalidations", "transport.rnr_naks_received"]
        .into_iter()
        .find(|name| tally.get(name) == 0);
    assert!(seeds.count() < seeds::QUICK || missing.is_none(), "no seed had {missing:?}");
}

/// In this seed a receive is scattered over most of the only ODP MR.
#[test]
fn a_packet_on_many_pages_arrives_when_thrashing_ends() {
    assert!(run::run(2585).get("paging.faults") > 300);
}

#[test]
fn tags_match_as_in_mpi() {
    let seeds = seeds::chosen();
    let tally = seeds::run_all(seeds.clone(), matching::run);
    let missing = matching::EXERCISED.iter().find(|name| tally.get(name) == 0);
    assert!(seeds.count() < seeds::QUICK || missing.is_none(), "no seed had {missing:?}");
}

#[test]
fn iwarp_carries_random_work_over_a_bad_network() {
    let seeds = seeds::chosen();
    let tally = seeds::run_all(seeds.clone(), iwarp::run);
    let missing = iwarp::EXERCISED.iter().find(|name| tally.get(name) == 0);
    assert!(seeds.count() < seeds::QUICK || missing.is_none(), "no seed had {missing:?}");
}

/// Each seed takes over a thousand runs, so this test has few.
#[test]
fn iwarp_carries_random_work_wherever_tcp_splits_it() {
    let (first, last) = seeds::chosen().into_inner();
    let tally = seeds::run_all(first..=first + (last - first) / 500, iwarp::run_with_every_split);
    // The other offsets are between two segments already.
    assert!(tally.get("split segments") > tally.get("offsets") * 9 / 10, "{tally:?}");
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    for seed in seeds::chosen().take(8) {
        for run in [run::run, run::run_in_sections, iwarp::run] {
            let [first, second] = [seed; 2].map(|seed| seeds::run_all(seed..=seed, run));
            assert_eq!(first, second, "seed {seed} does not repeat");
        }
    }
}

fn assert_exercised(tally: &Tally) {
    let mut names = EXERCISED.map(String::from).to_vec();
    for transport in world::TRANSPORTS {
        let opcodes = (0..=u8::MAX).map(SendOpcode).filter(|&opcode| transport.allows(opcode));
        // An XRC target has no send queue, so it cannot bind an MW for its peer to invalidate.
        let possible = opcodes.filter(|&opcode| {
            (transport, opcode) != (Transport::XRC_INITIATOR, SendOpcode::SEND_INVALIDATE)
        });
        // The simulated QPs are those of processes, which may not register.
        let possible = possible.filter(|&opcode| opcode != SendOpcode::REGISTER);
        names.extend(possible.map(|opcode| tally::work_name(transport, opcode)));
    }
    names.retain(|name| tally.get(name) == 0);
    assert!(names.is_empty(), "no seed had any of these: {names:?}");
}
