//! No QP, and no direction, is kept waiting by another's traffic.

use vhca_abi::wqe::SendOpcode;
use vhca_sim::Settings;

use crate::pair::{MR_BYTES, OK, Pair, connected_ends, request, settings};

#[test]
fn a_small_message_does_not_wait_for_a_large_one_on_another_qp() {
    let mut pair = Pair::new();
    let (mut small, peer) = connected_ends(&mut pair.sim, [0, 1], Settings::default());
    (0..8).for_each(|id| pair.post(id, SendOpcode::WRITE, 0, MR_BYTES));
    pair.sim.step();
    small
        .qp
        .send
        .post(&request(1, SendOpcode::READ, peer.mr.sge(0, 8)), &[small.mr.sge(0, 8)])
        .unwrap();
    pair.sim.ring(&mut small.qp).unwrap();
    pair.sim.step();
    assert_eq!(small.outcomes(), [(1, OK)]);
    assert!(pair.a.outcomes().len() < 2);
}

#[test]
fn responses_to_a_peers_reads_do_not_starve_a_qps_own_requests() {
    // Each quantum is sure of its ACK, so no retry is needed however short the timeout is.
    let mut pair = Pair::with(settings(|qp| (qp.mtu, qp.timeout, qp.retry) = (1, 1, 0)));
    for id in 0..60 {
        let read = request(id, SendOpcode::READ, pair.a.mr.sge(0, MR_BYTES));
        pair.b.qp.send.post(&read, &[pair.b.mr.sge(0, MR_BYTES)]).unwrap();
    }
    pair.sim.ring(&mut pair.b.qp).unwrap();
    pair.post(1, SendOpcode::WRITE, 0, 77);
    pair.post(2, SendOpcode::WRITE, 0, MR_BYTES);
    for _ in 0..160 {
        pair.sim.step();
    }
    assert_eq!(pair.a.outcomes(), [(1, OK), (2, OK)]);
    assert!(pair.b.outcomes().len() < 10);
    pair.sim.settle();
    assert_eq!(pair.b.outcomes().last(), Some(&(59, OK)));
}

#[test]
fn acks_for_an_incoming_stream_do_not_starve_the_other_direction() {
    let mut pair = Pair::new();
    (0..8).for_each(|id| pair.post(id, SendOpcode::WRITE, 0, MR_BYTES));
    let write = request(1, SendOpcode::WRITE, pair.a.mr.sge(0, 8));
    pair.b.qp.send.post(&write, &[pair.b.mr.sge(0, 8)]).unwrap();
    pair.sim.ring(&mut pair.b.qp).unwrap();
    pair.sim.step();
    assert_eq!((pair.a.outcomes(), pair.b.outcomes()), (vec![], vec![(1, OK)]));
}

#[test]
fn a_small_read_waits_for_no_quantum_of_many_streams_in_both_directions() {
    let mut sim = Pair::new().sim;
    let (mut small, peer) = connected_ends(&mut sim, [0, 1], Settings::default());
    let mut streams: Vec<_> = [[0, 1], [1, 0]]
        .repeat(10)
        .into_iter()
        .map(|nodes| connected_ends(&mut sim, nodes, Settings::default()))
        .collect();
    for (from, to) in &mut streams {
        let whole = from.mr.sge(0, MR_BYTES);
        from.post(&mut sim, request(1, SendOpcode::WRITE, to.mr.sge(0, MR_BYTES)), &[whole]);
    }
    for _ in 0..streams.len() {
        sim.step();
    }
    let before = sim.counters(0).port.bytes_sent.get();
    let word = small.mr.sge(0, 8);
    small.post(&mut sim, request(1, SendOpcode::READ, peer.mr.sge(0, 8)), &[word]);
    sim.step();
    assert_eq!(small.outcomes(), [(1, OK)]);
    assert!(sim.counters(0).port.bytes_sent.get() - before < 64 * 1024);
    assert!(streams.iter_mut().all(|(from, _)| from.outcomes().is_empty()));
}

#[test]
fn small_messages_do_not_shut_a_large_one_out() {
    let mut pair = Pair::new();
    let mut others: Vec<_> =
        (0..40).map(|_| connected_ends(&mut pair.sim, [0, 1], Settings::default())).collect();
    pair.post(1, SendOpcode::WRITE, 0, MR_BYTES);
    // A short quantum has 16 KiB.
    for id in 0..(MR_BYTES >> 14) as u64 + 4 {
        for (from, to) in &mut others {
            let word = from.mr.sge(0, 8);
            from.post(&mut pair.sim, request(id, SendOpcode::WRITE, to.mr.sge(0, 8)), &[word]);
        }
        pair.sim.step();
    }
    assert_eq!(pair.a.outcomes(), [(1, OK)]);
}

#[test]
fn a_stream_of_long_reads_keeps_its_long_quanta_while_more_are_posted() {
    let mut pair = Pair::with(settings(|qp| (qp.mtu, qp.requester_reads) = (5, 2)));
    for id in 0..20 {
        pair.post(id, SendOpcode::READ, 0, MR_BYTES);
        pair.sim.step();
    }
    assert!(pair.a.outcomes().len() >= 9);
}
