//! The QP state machine.

use vhca_abi::{
    command::{DestroyQp, Status},
    cqe::CqeStatus,
    event::EventKind,
    ids::{Lid, Psn, QKey, QpNumber},
    qp::{Path, QpAttributes, QpMask as M, QpState as S},
    wqe::SendOpcode,
};
use vhca_sim::Settings;

use crate::pair::*;

const FLUSHED: CqeStatus = CqeStatus::FLUSHED;

fn enter(pair: &mut Pair, state: S, mask: M) -> Result<(), Status> {
    pair.sim.modify(&pair.a.qp, state, mask, Settings::default().0)
}

#[test]
fn only_the_specifications_transitions_exist() {
    let allowed_without_attributes = [
        (S::RESET, &[S::RESET][..]),
        (S::INIT, &[S::RESET, S::INIT, S::ERROR]),
        (S::RTR, &[S::RESET, S::ERROR]),
        (S::RTS, &[S::RESET, S::RTS, S::SQD, S::ERROR]),
        (S::SQD, &[S::RESET, S::RTS, S::SQD, S::ERROR]),
        (S::ERROR, &[S::RESET, S::ERROR]),
    ];
    let mut pair = Pair::new();
    for (from, allowed) in allowed_without_attributes {
        for to in (0..=7).map(S) {
            enter(&mut pair, S::RESET, M::NONE).unwrap();
            pair.sim.connect(&pair.a.qp, &pair.b.qp, Settings::default(), from).unwrap();
            if matches!(from, S::SQD | S::ERROR) {
                enter(&mut pair, from, M::NONE).unwrap();
            }
            let expected = if allowed.contains(&to) {
                (Ok(()), to)
            } else {
                (Err(Status::BAD_TRANSITION), from)
            };
            assert_eq!(
                (enter(&mut pair, to, M::NONE), pair.states()[0]),
                expected,
                "{from:?} to {to:?}"
            );
        }
    }
}

#[test]
fn a_value_out_of_range_is_refused() {
    let changes: [fn(&mut QpAttributes); 14] = [
        |qp| qp.access.0 = 0x40,
        |qp| qp.port = 2,
        |qp| qp.pkey_index = 32,
        |qp| qp.mtu = 0,
        |qp| qp.mtu = 6,
        |qp| qp.path.service_level = 16,
        |qp| (qp.path.global, qp.path.gid_index) = (1, 1),
        |qp| qp.recv_psn = Psn(1 << 24),
        |qp| qp.responder_reads = 17,
        |qp| qp.requester_reads = 129,
        |qp| qp.rnr_timer = 32,
        |qp| qp.timeout = 32,
        |qp| qp.retry = 8,
        |qp| qp.rnr_retry = 8,
    ];
    let mut pair = Pair::new();
    for change in changes {
        enter(&mut pair, S::RESET, M::NONE).unwrap();
        assert_eq!(
            pair.sim.connect(&pair.a.qp, &pair.b.qp, settings(change), S::RTS),
            Err(Status::BAD_PARAMETER)
        );
    }
}

#[test]
fn a_query_reports_what_was_set_and_a_refused_change_sets_nothing() {
    let mut pair = Pair::new();
    let path = Path { lid: Lid(2), ..Default::default() };
    let expected = QpAttributes {
        state: S::RTS,
        path,
        remote_qp: pair.b.qp.number,
        qkey: QKey(0),
        ..Settings::default().0
    };
    let change = QpAttributes { rnr_timer: 1, ..Default::default() };
    assert_eq!(
        pair.sim.modify(&pair.a.qp, S::RTS, M::RNR_TIMER | M::MTU, change),
        Err(Status::BAD_TRANSITION)
    );
    assert_eq!(pair.sim.query(&pair.a.qp), Ok(expected));
}

#[test]
fn the_error_state_flushes_sends_then_receives_then_whatever_comes_later() {
    let mut pair = Pair::new();
    pair.sim.post_recv(&mut pair.a.qp, 10, &[]).unwrap();
    (1..=2).for_each(|id| pair.post(id, SendOpcode::SEND, 0, 8));
    assert_eq!(pair.settle(), []);
    enter(&mut pair, S::ERROR, M::NONE).unwrap();
    assert_eq!(pair.a.outcomes(), [(1, FLUSHED), (2, FLUSHED), (10, FLUSHED)]);
    pair.post(3, SendOpcode::SEND, 0, 8);
    assert_eq!(pair.after(LONG), [(3, FLUSHED)]);
    pair.sim.post_recv(&mut pair.a.qp, 11, &[]).unwrap();
    assert_eq!(pair.settle(), [(11, FLUSHED)]);
}

#[test]
fn a_receive_is_flushed_on_a_qp_that_the_device_failed() {
    let mut pair = Pair::new();
    pair.post(1, SendOpcode::WRITE, MR_BYTES, 8);
    assert_eq!(pair.after(LONG), [(1, CqeStatus::LOCAL_PROTECTION)]);
    pair.sim.post_recv(&mut pair.a.qp, 2, &[]).unwrap();
    assert_eq!(pair.settle(), [(2, FLUSHED)]);
}

#[test]
fn sqd_finishes_what_it_has_begun_and_holds_the_rest() {
    let mut pair = Pair::new();
    pair.post(1, SendOpcode::WRITE, 0, MR_BYTES);
    pair.post(2, SendOpcode::WRITE, 0, 8);
    pair.sim.step();
    enter(&mut pair, S::SQD, M::DRAIN_EVENT).unwrap();
    assert_eq!(pair.sim.query(&pair.a.qp).unwrap().draining, 1);
    assert_eq!(enter(&mut pair, S::SQD, M::TIMEOUT), Err(Status::BAD_TRANSITION));
    pair.post(3, SendOpcode::WRITE, 0, 8);
    assert_eq!(pair.after(LONG), [(1, OK)]);
    assert_eq!(pair.sim.take_events(0), [(EventKind::SQ_DRAINED, pair.a.qp.number.0)]);
    assert_eq!(pair.sim.query(&pair.a.qp).unwrap().draining, 0);
    enter(&mut pair, S::SQD, M::TIMEOUT).unwrap();
    enter(&mut pair, S::RTS, M::NONE).unwrap();
    assert_eq!(pair.settle(), [(2, OK), (3, OK)]);
}

#[test]
fn a_qp_in_rtr_answers_and_reports_its_first_packet() {
    let mut pair = Pair::new();
    pair.sim.modify(&pair.b.qp, S::RESET, M::NONE, Default::default()).unwrap();
    pair.post(1, SendOpcode::WRITE, 0, 8);
    pair.post(2, SendOpcode::READ, 0, 8);
    assert_eq!(pair.settle(), []);
    pair.sim.connect(&pair.b.qp, &pair.a.qp, Settings::default(), S::RTR).unwrap();
    assert_eq!(pair.after(LONG), [(1, OK), (2, OK)]);
    assert_eq!(pair.sim.take_events(1), [(EventKind::QP_ESTABLISHED, pair.b.qp.number.0)]);
}

#[test]
fn a_reset_qp_forgets_its_wqes_and_works_again() {
    let mut pair = Pair::new();
    (1..=3).for_each(|id| pair.post(id, SendOpcode::SEND, 0, 8));
    assert_eq!(pair.settle(), []);
    enter(&mut pair, S::RESET, M::NONE).unwrap();
    pair.a.qp.enter(S::RESET, &mut pair.a.cq);
    assert_eq!(pair.after(LONG), []);
    pair.sim.connect(&pair.a.qp, &pair.b.qp, Settings::default(), S::RTS).unwrap();
    // A batch is fetched from the queue, so it would find any WQE that the cache had kept.
    for id in 4..=5 {
        pair.a
            .qp
            .send
            .post(&request(id, SendOpcode::FETCH_ADD, pair.b.mr.sge(0, 8)), &[pair.a.mr.sge(0, 8)])
            .unwrap();
    }
    pair.sim.ring(&mut pair.a.qp).unwrap();
    assert_eq!((pair.settle(), pair.b.word(0)), (vec![(4, OK), (5, OK)], 2));
}

#[test]
fn a_destroyed_qp_stops_in_the_middle_of_a_message() {
    let mut pair = Pair::new();
    pair.post(1, SendOpcode::WRITE, 0, MR_BYTES);
    pair.sim.step();
    pair.sim.command(0, &DestroyQp { qp: pair.a.qp.number, reserved: 0 }).unwrap();
    let sent = pair.sim.counters(0).port.packets_sent.get();
    assert_eq!(pair.after(LONG), []);
    assert_eq!(pair.sim.counters(0).port.packets_sent.get(), sent);
    assert_eq!(pair.sim.fabric.next_deadline(), None);
}

#[test]
fn packets_for_nobody_are_dropped_and_counted() {
    let right_gid = 0xfe80_0000_0000_0000_7668_6361_0000_0002_u128.to_be_bytes();
    let global = |gid| Path { lid: Lid(2), global: 1, gid, ..Default::default() };
    for (path, status) in [
        (global(right_gid), OK),
        (global([7; 16]), CqeStatus::RETRY_EXCEEDED),
        (Path { lid: Lid(99), ..Default::default() }, CqeStatus::RETRY_EXCEEDED),
    ] {
        let mut pair = Pair::new();
        enter(&mut pair, S::SQD, M::NONE).unwrap();
        pair.sim
            .modify(&pair.a.qp, S::SQD, M::PATH, QpAttributes { path, ..Default::default() })
            .unwrap();
        enter(&mut pair, S::RTS, M::NONE).unwrap();
        pair.post(1, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.after(LONG), [(1, status)]);
        let dropped = pair.sim.fabric.stats().switches[0].no_route
            + pair.sim.counters(1).dropped.misaddressed.get();
        assert_eq!(dropped, if status == OK { 0 } else { 8 });
    }
    let mut pair = Pair::new();
    pair.b.qp.number = QpNumber(0xff_ffff);
    enter(&mut pair, S::RESET, M::NONE).unwrap();
    pair.sim.connect(&pair.a.qp, &pair.b.qp, Settings::default(), S::RTS).unwrap();
    pair.post(1, SendOpcode::WRITE, 0, 8);
    assert_eq!(pair.after(LONG), [(1, CqeStatus::RETRY_EXCEEDED)]);
    assert_eq!(pair.sim.counters(1).dropped.no_qp.get(), 8);
}
