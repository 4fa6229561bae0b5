//! Where a ConnectX differs at the responder, and the counters under mlx5's names.

use vhca_abi::{
    command::{Behaviour, QueryDevice, QueryQueueCounters, QueueCounters},
    cqe::CqeStatus,
    ids::Mkey,
    qp::QpState,
    queue::SendRequest,
    wqe::SendOpcode as Op,
};
use vhca_fabric::Verdict;
use vhca_hca::{Config, Limits};
use vhca_sim::{Settings, Sim};
use vhca_wire::{Headers, Operation, Syndrome};

use crate::pair::*;

fn connectx(settings: Settings) -> Pair {
    let limits = Limits { behaviour: Behaviour::CONNECTX, ..Limits::default() };
    let mut sim = Sim::new(2, Config { limits, ..Config::default() }).unwrap();
    let (a, b) = connected_ends(&mut sim, [0, 1], settings);
    Pair { sim, a, b }
}

fn usual() -> Settings {
    settings(|qp| qp.requester_reads = 16)
}

fn with_bad_rkey(pair: &mut Pair, opcode: Op) {
    pair.post_recv(7, 0, 64);
    pair.post_recv(8, 0, 64);
    let request =
        SendRequest { remote_key: Mkey(0x4200), ..request(1, opcode, pair.b.mr.sge(0, 0)) };
    pair.post_list(request, &[pair.a.mr.sge(0, 8)]);
}

fn counters(pair: &mut Pair) -> [QueueCounters; 2] {
    [0, 1].map(|node| pair.sim.command(node, &QueryQueueCounters::default()).unwrap())
}

#[test]
fn a_failed_invalidation_fails_only_the_receive_and_gets_no_nak() {
    let mut pair = connectx(usual());
    let seen = pair.tap(|_, _| Verdict::Pass);
    with_bad_rkey(&mut pair, Op::SEND_INVALIDATE);
    assert_eq!(pair.settle(), [(1, OK)]);
    assert_eq!(pair.b.outcomes(), [(7, CqeStatus::WINDOW_ERROR), (8, CqeStatus::FLUSHED)]);
    assert_eq!(pair.states(), [QpState::RTS, QpState::ERROR]);
    let answers: Vec<_> =
        seen.lock().unwrap()[1..].iter().map(|headers| headers.operation).collect();
    assert!(
        matches!(answers[..], [Operation::Acknowledge(aeth)] if aeth.syndrome == Syndrome::Ack)
    );
    assert!(pair.last_error(1).contains("cannot invalidate its rkey"));
}

#[test]
fn a_write_with_immediate_data_and_a_bad_rkey_fails_its_receive() {
    for (opcode, first) in
        [(Op::WRITE_IMMEDIATE, CqeStatus::LOCAL_ACCESS), (Op::WRITE, CqeStatus::FLUSHED)]
    {
        let mut pair = connectx(usual());
        with_bad_rkey(&mut pair, opcode);
        assert_eq!(pair.settle(), [(1, CqeStatus::REMOTE_ACCESS)]);
        assert_eq!(pair.b.outcomes(), [(7, first), (8, CqeStatus::FLUSHED)]);
        let [requester, responder] = counters(&mut pair);
        assert_eq!((requester.req_cqe_error, requester.req_remote_access_errors), (1, 1));
        assert_eq!((responder.resp_cqe_error, responder.resp_remote_access_errors), (2, 1));
        assert_eq!(responder.resp_cqe_flush_error, 1 + u64::from(first == CqeStatus::FLUSHED));
    }
}

#[test]
fn the_depths_of_reads_are_equal_and_powers_of_two() {
    for (asked, granted) in [((0, 3), (1, 4)), ((5, 0), (8, 0)), ((16, 16), (16, 16))] {
        let mut pair = connectx(settings(|qp| (qp.requester_reads, qp.responder_reads) = asked));
        let qp = pair.sim.query(&pair.a.qp).unwrap();
        assert_eq!((qp.requester_reads, qp.responder_reads), granted);
        let info = pair.sim.command(0, &QueryDevice::default()).unwrap();
        assert_eq!((info.max_reads, info.max_requested_reads), (16, 16));
    }
}

#[test]
fn each_request_counts_once_and_each_response_has_its_msn() {
    let mut pair = Pair::new();
    let seen = pair.tap(|_, _| Verdict::Pass);
    for (opcode, length) in
        [(Op::WRITE, 8), (Op::READ, 3 * MTU), (Op::WRITE, 5 * MTU), (Op::FETCH_ADD, 8)]
    {
        pair.post(1, opcode, 0, length);
    }
    assert_eq!(pair.settle().len(), 4);
    let [_, counts] = counters(&mut pair);
    assert_eq!(
        (counts.rx_write_requests, counts.rx_read_requests, counts.rx_atomic_requests),
        (2, 1, 1)
    );
    let msns =
        seen.lock().unwrap().clone().into_iter().filter_map(|headers| {
            match Headers::decode(&headers.encode(&[])).unwrap().0.operation {
                Operation::ReadResponse(_, msn) | Operation::AtomicAcknowledge(_, msn) => Some(msn),
                _ => None,
            }
        });
    assert_eq!(msns.collect::<Vec<_>>(), [2, 0, 2, 4]);
}

#[test]
fn a_missing_receive_and_lost_packets_move_their_counters() {
    let mut pair = Pair::with(settings(|qp| qp.rnr_retry = 2));
    pair.lose(&[1]);
    pair.post(1, Op::WRITE, 0, 3 * MTU);
    assert_eq!(pair.after(LONG), [(1, OK)]);
    pair.post(2, Op::SEND, 0, 8);
    assert_eq!(pair.after(LONG), [(2, CqeStatus::RNR_RETRY_EXCEEDED)]);
    let [requester, responder] = counters(&mut pair);
    assert_eq!((responder.out_of_buffer, requester.rnr_nak_retry_err), (3, 3));
    assert_eq!((requester.req_rnr_retries_exceeded, requester.packet_seq_err), (1, 1));
}
