//! UC: messages arrive whole or not at all, and the sender never hears which.

use vhca_abi::{
    cqe::CqeStatus as S,
    ids::Mkey,
    qp::{QpState, Transport},
    queue::PostError,
    wqe::{SendOpcode as Op, Sge},
};
use vhca_fabric::Verdict;
use vhca_wire::Service;

use crate::pair::*;

fn uc() -> Pair {
    let pair = Pair::of(Transport::UC);
    pair.a.mr.memory.write(0, &pattern(1, MR_BYTES));
    pair
}

#[test]
fn sizes_around_the_mtu_arrive_intact_and_are_never_acknowledged() {
    for opcode in [Op::SEND, Op::SEND_IMMEDIATE, Op::WRITE, Op::WRITE_IMMEDIATE] {
        for length in [0, 1, MTU - 1, MTU, MTU + 1, 2 * MTU + 1, MR_BYTES - 4] {
            let mut pair = uc();
            let seen = pair.lose(&[]);
            pair.post_recv(7, 3, length);
            pair.post(1, opcode, 3, length);
            assert_eq!(pair.settle(), [(1, OK)]);
            let lengths: Vec<_> =
                pair.b.cq.drain().iter().map(|done| done.cqe.length as usize).collect();
            assert_eq!(lengths, if opcode == Op::WRITE { vec![] } else { vec![length] });
            assert!(pair.b.mr.memory.read(3, length) == pair.a.mr.memory.read(3, length));
            assert_eq!(pair.b.mr.memory.read(3 + length, 1), [0]);
            let seen = seen.lock().unwrap();
            assert_eq!(seen.len(), length.div_ceil(MTU).max(1));
            assert!(
                seen.iter().all(|packet| packet.service == Service::Uc && !packet.bth.ack_request)
            );
        }
    }
}

#[test]
fn a_send_completes_only_after_its_packets_have_been_delivered() {
    let mut pair = uc();
    let cq = pair.sim.counters(0).completions.get();
    pair.post_recv(7, 0, MR_BYTES);
    pair.post(1, Op::SEND, 0, MR_BYTES);
    while pair.sim.counters(0).completions.get() == cq {
        pair.sim.step();
    }
    let [sent, received] = [&mut pair.a, &mut pair.b].map(|end| end.cq.drain()[0].cqe.timestamp);
    assert!(received <= sent);
}

#[test]
fn losing_any_packet_loses_its_message_and_leaves_the_receive_for_the_next() {
    for lost in [&[0][..], &[1], &[2], &[0, 1, 2]] {
        let mut pair = uc();
        pair.lose(lost);
        pair.post_recv(7, 0, 3 * MTU);
        pair.post(1, Op::SEND, 0, 3 * MTU);
        pair.post(2, Op::SEND, 5000, MTU + 1);
        assert_eq!(pair.after(LONG), [(1, OK), (2, OK)]);
        let done = pair.b.cq.drain();
        assert_eq!(
            (done.len(), done[0].id, done[0].cqe.length),
            (1, 7, MTU as u32 + 1),
            "{lost:?}"
        );
        assert_eq!(pair.b.mr.memory.read(0, MTU + 1), pair.a.mr.memory.read(5000, MTU + 1));
    }
}

#[test]
fn the_ends_of_two_messages_are_never_joined() {
    let mut pair = uc();
    pair.tap(|place, _| if (1..=2).contains(&place) { Verdict::Drop } else { Verdict::Pass });
    pair.post_recv(7, 0, 2 * MTU);
    pair.post(1, Op::SEND, 0, 2 * MTU);
    pair.post(2, Op::SEND, 0, 2 * MTU);
    pair.settle();
    assert_eq!(pair.b.outcomes(), []);
    assert_eq!(pair.sim.counters(1).dropped.out_of_sequence.get(), 1);
}

#[test]
fn a_message_that_cannot_be_taken_is_dropped_and_harms_neither_end() {
    let mut pair = uc();
    let source = [pair.a.mr.sge(0, 2 * MTU)];
    pair.post(1, Op::SEND, 0, 2 * MTU);
    pair.post(2, Op::WRITE_IMMEDIATE, 0, 8);
    pair.settle();
    pair.post_recv(7, 0, 8);

    pair.post_list(request(4, Op::WRITE, Sge { key: Mkey(77), ..pair.b.mr.sge(0, 0) }), &source);
    pair.post_list(request(5, Op::WRITE, pair.b.mr.sge(MR_BYTES - MTU, 0)), &source);
    assert_eq!(pair.settle(), [(4, OK), (5, OK)]);
    assert!(pair.b.mr.memory.read(0, MR_BYTES).iter().all(|&byte| byte == 0));
    let dropped = &pair.sim.counters(1).dropped;
    assert_eq!((dropped.no_receive.get(), dropped.invalid_request.get()), (2, 2));

    pair.post(6, Op::SEND, 0, 8);
    assert_eq!((pair.settle(), pair.b.outcomes()), (vec![(6, OK)], vec![(7, OK)]));
    assert_eq!((pair.states(), pair.sim.take_events(1)), ([QpState::RTS; 2], vec![]));
}

#[test]
fn a_receive_that_is_too_short_or_has_a_bad_key_fails_only_the_receiver() {
    for (key, status) in [(None, S::LOCAL_LENGTH), (Some(Mkey(77)), S::LOCAL_PROTECTION)] {
        let mut pair = uc();
        let short = pair.b.mr.sge(0, MTU + 8);
        pair.sim
            .post_recv(&mut pair.b.qp, 7, &[Sge { key: key.unwrap_or(short.key), ..short }])
            .unwrap();
        pair.post_recv(8, 0, 8);
        pair.post(1, Op::SEND, 0, MTU + 9);
        assert_eq!(pair.settle(), [(1, OK)]);
        assert_eq!(pair.b.outcomes(), [(7, status), (8, S::FLUSHED)]);
        assert_eq!(pair.states(), [QpState::RTS, QpState::ERROR]);
    }
}

#[test]
fn a_failed_send_flushes_only_the_send_queue_until_the_qp_is_ready_again() {
    let mut pair = uc();
    let list = [pair.a.mr.sge(0, 2 * MTU), Sge { key: Mkey(77), ..pair.a.mr.sge(0, 8) }];
    pair.sim.post_recv(&mut pair.a.qp, 9, &[]).unwrap();
    pair.post(1, Op::WRITE, 0, 8);
    pair.post_list(request(2, Op::WRITE, pair.b.mr.sge(0, 0)), &list);
    pair.post(3, Op::WRITE, 0, 5 * MTU);
    assert_eq!(pair.settle(), [(1, OK), (2, S::LOCAL_PROTECTION), (3, S::FLUSHED)]);
    assert_eq!(pair.states(), [QpState::SQE, QpState::RTS]);

    pair.post(4, Op::WRITE, 0, 8);
    pair.b.post(&mut pair.sim, request(5, Op::SEND, Sge::default()), &[]);
    assert_eq!(pair.settle(), [(4, S::FLUSHED), (9, OK)]);

    enter(&mut pair.sim, &pair.a.qp, QpState::RTS);
    pair.post(6, Op::WRITE, 9000, 3 * MTU);
    assert_eq!(pair.settle(), [(6, OK)]);
    assert_eq!(pair.b.mr.memory.read(9000, 3 * MTU), pair.a.mr.memory.read(9000, 3 * MTU));
}

#[test]
fn sqd_finishes_the_message_that_has_begun() {
    let mut pair = uc();
    pair.post(1, Op::WRITE, 0, MR_BYTES);
    pair.post(2, Op::WRITE, 0, 8);
    pair.sim.step();
    enter(&mut pair.sim, &pair.a.qp, QpState::SQD);
    assert_eq!(pair.settle(), [(1, OK)]);
    assert_eq!(pair.sim.query(&pair.a.qp).unwrap().draining, 0);
    enter(&mut pair.sim, &pair.a.qp, QpState::RTS);
    assert_eq!(pair.settle(), [(2, OK)]);
}

#[test]
fn what_needs_an_answer_is_refused_by_the_ring_and_by_the_device() {
    for opcode in [Op::READ, Op::FETCH_ADD, Op::COMPARE_SWAP, Op::SEND_INVALIDATE] {
        let mut pair = uc();
        let (target, list) = (pair.b.mr.sge(0, 8), [pair.a.mr.sge(0, 8)]);
        assert_eq!(
            pair.a.qp.send.post(&request(1, opcode, target), &list),
            Err(PostError::BadOperation)
        );
        for id in 1..=2 {
            pair.a.qp.send.post(&request(id, Op::WRITE, target), &list).unwrap();
        }
        pair.a.qp.memory.write(0, &[opcode.0]);
        pair.sim.ring(&mut pair.a.qp).unwrap();
        assert_eq!(pair.settle(), [(1, S::LOCAL_QP_OPERATION), (2, S::FLUSHED)]);
    }
}

#[test]
fn a_qp_takes_no_packet_of_another_transport() {
    for (from, to) in [
        (Transport::UC, Transport::RC),
        (Transport::RC, Transport::UC),
        (Transport::RC, Transport::UD),
        (Transport::XRC_INITIATOR, Transport::RC),
        (Transport::RC, Transport::XRC_INITIATOR),
    ] {
        let mut pair = uc();
        (pair.a, pair.b) = (End::of(from, &mut pair.sim, 0), End::of(to, &mut pair.sim, 1));
        pair.connect();
        pair.a.mr.memory.write(0, &[1]);
        pair.post(1, Op::WRITE, 0, 8);
        pair.settle();
        assert_eq!((pair.b.word(0), pair.sim.counters(1).dropped.wrong_transport.get()), (0, 1));
    }
}
