//! `--check` and stalls, with annotations as the provider sends them. `tests/vm` has whole programs.

use std::time::Duration;

use vhca_abi::{
    annotation::{Annotation, AnnotationKind, ObjectKind},
    qp::QpState,
    wqe::{SendFlags, SendOpcode},
};
use vhca_diagnosis::Rule;
use vhca_fabric::Diagnostics;
use vhca_hca::CacheSize;
use vhca_sim::{Settings, Sim};

use crate::pair::*;

fn annotate(sim: &mut Sim, end: &End, header: Annotation, text: &str) {
    for doorbell in header.doorbells(text.as_bytes(), false) {
        sim.ring_doorbell(&end.context, doorbell).unwrap();
    }
    sim.step();
}

fn introduce(sim: &mut Sim, end: &End) {
    annotate(sim, end, Annotation::new(AnnotationKind::PROCESS, ObjectKind::NONE, 77), "app");
    let qp = Annotation::new(AnnotationKind::CREATED, ObjectKind::QP, end.qp.number.0);
    annotate(sim, end, qp, "");
}

fn checked(settings: Settings) -> Pair {
    let mut sim = Sim::new(2, CacheSize::default()).unwrap();
    sim.fabric.diagnose(&Diagnostics { check: Some(Vec::new()), ..Diagnostics::default() });
    let (a, b) = connected_ends(&mut sim, [0, 1], settings);
    [&a, &b].into_iter().for_each(|end| introduce(&mut sim, end));
    Pair { sim, a, b }
}

/// Posts a request between the first 64 bytes of the two MRs.
fn post(pair: &mut Pair, opcode: SendOpcode, flags: SendFlags) {
    let mut request = request(1, opcode, pair.b.mr.sge(0, 64));
    request.flags = request.flags | flags;
    let send = &mut pair.a.qp.send;
    send.post(&request, &[pair.a.mr.sge(0, 64)]).unwrap();
    let header = Annotation {
        arguments: [send.unannounced().start, 1, 0, send.announced_line(), 0],
        ..Annotation::new(AnnotationKind::SENDS, ObjectKind::QP, pair.a.qp.number.0)
    };
    annotate(&mut pair.sim, &pair.a, header, "");
    pair.sim.ring(&mut pair.a.qp).unwrap();
}

fn wait(pair: &mut Pair) {
    let header = Annotation::new(AnnotationKind::WAITING, ObjectKind::NONE, 0);
    annotate(&mut pair.sim, &pair.a, header, "");
    while pair.settle().is_empty() {
        pair.sim.sleep(LONG);
    }
}

fn found(pair: &Pair) -> Vec<(Rule, u64)> {
    pair.sim.fabric.findings().unwrap().list.iter().map(|it| (it.rule, it.count)).collect()
}

#[test]
fn a_buffer_may_change_only_after_its_completion_and_equal_reports_are_counted() {
    for (is_early, expected) in [(false, vec![]), (true, vec![(Rule::BufferReused, 3)])] {
        let mut pair = checked(Settings::default());
        for round in 0..3 {
            post(&mut pair, SendOpcode::WRITE, SendFlags::NONE);
            assert_eq!(pair.after(Duration::from_millis(5)), []);
            if is_early {
                pair.a.mr.memory.write(63, &[100 + round]);
            }
            wait(&mut pair);
            pair.a.mr.memory.write(0, &[1 + round]);
        }
        assert_eq!(found(&pair), expected);
    }
}

#[test]
fn a_fence_orders_a_send_after_a_read() {
    for (flags, expected) in
        [(SendFlags::FENCE, vec![]), (SendFlags::NONE, vec![(Rule::MissingFence, 1)])]
    {
        let mut pair = checked(Settings::default());
        pair.b.mr.memory.write(0, &pattern(1, 64));
        post(&mut pair, SendOpcode::READ, SendFlags::NONE);
        post(&mut pair, SendOpcode::WRITE, flags);
        assert_eq!(pair.after(LONG).len(), 2);
        assert_eq!(found(&pair), expected);
    }
}

#[test]
fn a_read_that_was_not_sampled_may_fill_a_fenced_sends_buffer() {
    let mut pair = checked(Settings::default());
    pair.b.mr.memory.write(0, &pattern(1, 64));
    pair.inject("delay=100%,by=2ms");
    pair.post(1, SendOpcode::READ, 0, 64);
    pair.sim.step();
    post(&mut pair, SendOpcode::WRITE, SendFlags::FENCE);
    assert_eq!(pair.after(LONG).len(), 2);
    assert_eq!(found(&pair), []);
}

#[test]
fn reading_debug_information_does_not_use_up_a_hold() {
    let mut pair = checked(Settings::default());
    post(&mut pair, SendOpcode::READ, SendFlags::NONE);
    let stack = Annotation::new(AnnotationKind::STACK, ObjectKind::NONE, 0);
    annotate(&mut pair.sim, &pair.a, stack, "");
    pair.sim.run_for(Duration::from_secs(2));
    annotate(&mut pair.sim, &pair.a, Annotation { stack: 1, ..stack }, "main");
    post(&mut pair, SendOpcode::WRITE, SendFlags::NONE);
    assert_eq!(found(&pair), [(Rule::MissingFence, 1)]);
    assert_eq!(pair.after(LONG).len(), 2);
}

#[test]
fn a_program_that_never_polls_is_delayed_for_a_bounded_share_of_its_run() {
    const PAUSE: Duration = Duration::from_millis(1);
    const ROUNDS: u32 = 5000;
    let mut pair = checked(Settings::default());
    let start = pair.sim.now();
    for _ in 0..ROUNDS {
        post(&mut pair, SendOpcode::WRITE, SendFlags::NONE);
        while pair.settle().is_empty() {
            pair.sim.sleep(LONG);
        }
        pair.sim.run_for(PAUSE);
    }
    let time = pair.sim.now().since(start);
    assert!(time > PAUSE * ROUNDS + LONG / 2 && time < PAUSE * ROUNDS * 3 / 2, "{time:?}");
}

#[test]
fn the_checkers_memory_does_not_grow_with_the_run() {
    let mut pair = checked(Settings::default());
    let mut run = |rounds: u32| {
        let growth = allocation_counter::measure(|| {
            for round in 0..rounds {
                post(&mut pair, SendOpcode::WRITE, SendFlags::NONE);
                pair.a.mr.memory.write(0, &round.to_le_bytes());
                wait(&mut pair);
            }
        });
        growth.bytes_current
    };
    run(1000);
    let growth = run(20_000);
    assert!(growth < 1000, "{growth} bytes");
    assert!(found(&pair)[0].1 > 1000);
}

#[test]
fn a_qp_that_waits_for_ever_is_explained_once() {
    type Mistake = fn(&mut Pair);
    let cases: [(Mistake, &str); 3] = [
        (
            |_| {},
            "gets RNR NAKs: the responder, QP 4 at LID 2, has no receive posted, and rnr_retry is 7, which retries for ever",
        ),
        (
            |pair| enter(&mut pair.sim, &pair.b.qp, QpState::RESET),
            "has had no answer from the responder, QP 4 at LID 2, and timeout is 0, which waits for ever: that QP is in RESET",
        ),
        (
            |pair| enter(&mut pair.sim, &pair.a.qp, QpState::SQD),
            "waits for the QP to be moved from SQD to RTS",
        ),
    ];
    for (mistake, cause) in cases {
        let mut pair = checked(settings(|qp| qp.timeout = 0));
        mistake(&mut pair);
        pair.post(1, SendOpcode::SEND, 0, 8);
        pair.watch(LONG);
        let line = format!("node0: app (pid 77): QP 4: request 0 (SEND, 8 bytes) {cause}");
        assert_eq!(pair.explanations(), [line]);
    }
}

#[test]
fn a_qp_whose_cq_has_overrun_does_not_wait() {
    let mut pair = checked(settings(|qp| qp.timeout = 0));
    pair.sim.resize_cq(&mut pair.a.cq, 2).unwrap();
    (0..6).for_each(|id| pair.post(id, SendOpcode::WRITE, 0, 8));
    let lines = pair.explanations();
    assert!(lines.len() == 2 && lines.iter().all(|line| line.contains("overran")), "{lines:#?}");
}

#[test]
fn a_receive_that_comes_soon_is_no_stall() {
    let mut pair = checked(Settings::default());
    for id in 0..10 {
        pair.post(id, SendOpcode::SEND, 0, 8);
        pair.sim.run_for(LONG / 5);
        let now = pair.sim.now();
        pair.sim.fabric.watch(now);
        pair.post_recv(id, 0, 8);
        assert_eq!(pair.after(Duration::from_millis(5)), [(id, OK)]);
    }
    assert_eq!(pair.explanations(), [""; 0]);
}
