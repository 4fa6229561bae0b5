//! Each kind of `--adversarial`, and its seed. The simulation shows that no promise is broken.

use std::time::Duration;

use vhca_abi::{ids::Mkey, qp::QpState, wqe::SendOpcode};
use vhca_fabric::Diagnostics;
use vhca_hca::{Adversary, Awkwardness, CacheSize, Time};
use vhca_sim::{Settings, Sim};

use crate::pair::*;

fn against(kinds: &[Awkwardness], seed: u64) -> Pair {
    let mut sim = Sim::new(2, CacheSize::default()).unwrap();
    sim.fabric.diagnose(&Diagnostics { check: None, adversary: Adversary::new(kinds, seed) });
    let (a, b) = connected_ends(&mut sim, [0, 1], Settings::default());
    a.mr.memory.write(0, &pattern(1, MR_BYTES));
    Pair { sim, a, b }
}

#[test]
fn a_send_buffer_is_read_late() {
    let mut pair = against(&[Awkwardness::LateRead], 1);
    pair.post(1, SendOpcode::WRITE, 0, 64);
    assert_eq!(pair.after(Duration::from_millis(10)), []);
    pair.a.mr.memory.write(0, &pattern(2, 64));
    assert_eq!(pair.after(LONG), [(1, OK)]);
    assert_eq!(pair.b.mr.memory.read(0, 64), pattern(2, 64));
}

#[test]
fn the_end_of_a_message_lands_first_and_its_completions_last() {
    const BYTES: usize = 5000;
    let mut pair = against(&[Awkwardness::Placement], 1);
    pair.post_recv(2, 0, BYTES);
    pair.post(1, SendOpcode::SEND, 0, BYTES);
    assert_eq!((pair.after(Duration::from_millis(5)), pair.b.outcomes()), (vec![], vec![]));
    let end = &pattern(1, BYTES)[BYTES - 8..];
    assert!(pair.b.mr.memory.read(0, BYTES) == [&[0; BYTES - 8], end].concat());
    assert_eq!((pair.after(LONG), pair.b.outcomes()), (vec![(1, OK)], vec![(2, OK)]));
    assert!(pair.b.mr.memory.read(0, BYTES) == pattern(1, BYTES));
}

#[test]
fn a_flag_that_is_written_after_a_message_does_not_pass_it() {
    let mut pair = against(&Awkwardness::ALL, 1);
    pair.post(1, SendOpcode::WRITE, 8, 5000);
    pair.post(2, SendOpcode::WRITE, 0, 8);
    while pair.b.word(0) == 0 {
        pair.sim.sleep(Duration::from_millis(1));
        pair.sim.step();
    }
    assert!(pair.b.mr.memory.read(0, 5008) == pattern(1, 5008));
}

#[test]
fn a_cqe_is_written_late_but_before_a_command_runs() {
    let mut pair = against(&[Awkwardness::Completion], 1);
    pair.post(1, SendOpcode::WRITE, 0, 8);
    assert_eq!(pair.after(Duration::from_millis(3)), []);
    assert_ne!(pair.b.word(0), 0);
    enter(&mut pair.sim, &pair.a.qp, QpState::ERROR);
    assert_eq!(pair.a.outcomes(), [(1, OK)]);
}

#[test]
fn either_of_two_qps_can_win() {
    let winners = (0..10).map(|seed| {
        let mut pair = against(&[Awkwardness::Interleave], seed);
        let (mut other, peer) = connected_ends(&mut pair.sim, [0, 1], Settings::default());
        pair.post(1, SendOpcode::WRITE, 0, 8);
        let list = [other.mr.sge(0, 8)];
        other.post(&mut pair.sim, request(1, SendOpcode::WRITE, peer.mr.sge(0, 8)), &list);
        while pair.a.cq.ring.is_empty() && other.cq.ring.is_empty() {
            pair.sim.sleep(LONG);
            pair.sim.step();
        }
        pair.a.cq.ring.is_empty()
    });
    assert!((1..10).contains(&winners.filter(|&has_lost| has_lost).count()));
}

#[test]
fn an_mr_with_two_keys_takes_each_only_in_its_place() {
    let explain = |local: u32, remote: u32| {
        let mut pair = against(&[Awkwardness::Keys], 1);
        for (node, end) in [&pair.a, &pair.b].into_iter().enumerate() {
            let (hca, env) = pair.sim.fabric.slot(node);
            hca.separate_lkey(env, end.mr.mkey);
        }
        let (mut source, mut target) = (pair.a.mr.sge(0, 8), pair.b.mr.sge(0, 8));
        (source.key, target.key) = (Mkey(local), Mkey(remote));
        pair.post_list(request(1, SendOpcode::WRITE, target), &[source]);
        pair.explanations().pop()
    };
    let [lkey, rkey] = [0x1da, 0x15a];
    assert_eq!(explain(lkey, rkey), None);
    let [as_rkey, as_lkey] = [lkey, rkey].map(|key| explain(key, key).unwrap());
    assert!(as_rkey.ends_with("rkey 0x1da is the MR's lkey, and its rkey is 0x15a"), "{as_rkey}");
    assert!(as_lkey.ends_with("lkey 0x15a is the MR's rkey, and its lkey is 0x1da"), "{as_lkey}");
}

#[test]
fn a_seed_fixes_the_delays() {
    let completions = |seed| -> Vec<Time> {
        let mut pair = against(&Awkwardness::ALL, seed);
        let mut complete = |id| {
            pair.post(id, SendOpcode::WRITE, 0, 100);
            while pair.settle().is_empty() {
                pair.sim.sleep(LONG);
            }
            pair.sim.now()
        };
        (0..40).map(&mut complete).collect()
    };
    assert_eq!(completions(1), completions(1));
    assert_ne!(completions(1), completions(2));
}
