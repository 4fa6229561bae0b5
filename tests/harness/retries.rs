//! Loss, duplicates, reordering and waiting.

use std::time::Duration;

use proptest::prelude::*;
use vhca_abi::{cqe::CqeStatus, ids::Psn, wqe::SendOpcode};
use vhca_fabric::Verdict;
use vhca_sim::Settings;
use vhca_wire::{Headers, Nak, Operation, Syndrome};

use crate::pair::*;

/// The ACK timeout of the default settings: 4.096 µs x 2^14.
const TIMEOUT: Duration = Duration::from_nanos(4096 << 14);

fn first_psn() -> Psn {
    Settings::default().0.send_psn
}

fn syndromes(seen: &[Headers]) -> Vec<(Syndrome, u32)> {
    let syndrome = |packet: &Headers| match packet.operation {
        Operation::Acknowledge(aeth) => Some((aeth.syndrome, packet.bth.psn.since(first_psn()))),
        _ => None,
    };
    seen.iter().filter_map(syndrome).collect()
}

#[test]
fn a_gap_gets_one_nak_and_the_retry_resumes_in_the_list() {
    let mut pair = Pair::new();
    pair.a.mr.memory.write(0, &pattern(1, MR_BYTES));
    let seen = pair.lose(&[2]);
    let list = [pair.a.mr.sge(9000, 1500), pair.a.mr.sge(10, 6 * MTU - 1500)];
    pair.post_list(request(1, SendOpcode::WRITE, pair.b.mr.sge(0, 6 * MTU)), &list);
    assert_eq!(pair.settle(), [(1, OK)]);
    assert_eq!(
        syndromes(&seen.lock().unwrap()),
        [(Syndrome::Nak(Nak::SequenceError), 2), (Syndrome::Ack, 5)]
    );
    let sent =
        [pair.a.mr.memory.read(9000, 1500), pair.a.mr.memory.read(10, 6 * MTU - 1500)].concat();
    assert!(pair.b.mr.memory.read(0, 6 * MTU) == sent);
    assert_eq!(pair.sim.counters(0).transport.resent_packets.get(), 4);
}

#[test]
fn a_send_whose_ack_is_lost_is_sent_again_after_the_timeout_and_received_once() {
    let mut pair = Pair::new();
    pair.lose(&[1]);
    (1..=2).for_each(|id| pair.post_recv(id, 0, 8));
    pair.post(1, SendOpcode::SEND, 0, 8);
    assert_eq!(pair.after(TIMEOUT.mul_f64(0.99)), []);
    assert_eq!(pair.after(TIMEOUT.mul_f64(0.02)), [(1, OK)]);
    assert_eq!(pair.b.outcomes(), [(1, OK)]);
    assert_eq!(pair.sim.counters(1).transport.duplicate_requests.get(), 1);
}

#[test]
fn a_repeated_atomic_gets_the_saved_result() {
    let mut pair = Pair::new();
    pair.b.mr.memory.write(0, &41u64.to_le_bytes());
    pair.lose(&[1, 3]);
    pair.post(1, SendOpcode::FETCH_ADD, 0, 8);
    assert_eq!(pair.after(LONG), [(1, OK)]);
    assert_eq!((pair.a.word(0), pair.b.word(0)), (41, 42));
}

#[test]
fn a_read_asks_again_only_for_its_remainder() {
    let mut pair = Pair::new();
    pair.b.mr.memory.write(0, &pattern(2, 5 * MTU));
    let seen = pair.lose(&[3]);
    pair.post(1, SendOpcode::READ, 0, 5 * MTU);
    assert_eq!(pair.settle(), [(1, OK)]);
    assert!(pair.a.mr.memory.read(0, 5 * MTU) == pattern(2, 5 * MTU));
    let seen = seen.lock().unwrap();
    let requests = seen.iter().filter_map(|packet| match packet.operation {
        Operation::ReadRequest(reth) => {
            Some((packet.bth.psn.since(first_psn()), reth.length as usize))
        }
        _ => None,
    });
    assert_eq!(requests.collect::<Vec<_>>(), [(0, 5 * MTU), (2, 3 * MTU)]);
    assert_eq!(pair.sim.query(&pair.a.qp).unwrap().send_psn, first_psn().plus(5));
}

#[test]
fn a_later_ack_does_not_complete_an_unanswered_read() {
    let mut pair = Pair::new();
    pair.b.mr.memory.write(0, &pattern(2, 8));
    pair.lose(&[2]);
    pair.post(1, SendOpcode::READ, 0, 8);
    pair.post(2, SendOpcode::WRITE, 100, 8);
    assert_eq!(pair.settle(), [(1, OK), (2, OK)]);
    assert_eq!(pair.a.mr.memory.read(0, 8), pattern(2, 8));
    assert_eq!(pair.sim.counters(0).transport.resent_packets.get(), 2);
}

#[test]
fn total_loss_ends_after_the_retries() {
    for retry in [0, 3, 7] {
        let mut pair = Pair::with(settings(|qp| qp.retry = retry));
        let seen = pair.tap(|_, _| Verdict::Drop);
        pair.post(1, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.after(TIMEOUT * u32::from(retry) + TIMEOUT / 2), []);
        assert_eq!(pair.after(TIMEOUT), [(1, CqeStatus::RETRY_EXCEEDED)]);
        assert_eq!(seen.lock().unwrap().len(), usize::from(retry) + 1);
    }
}

#[test]
fn a_timeout_of_zero_waits_for_ever() {
    let mut pair = Pair::with(settings(|qp| qp.timeout = 0));
    let seen = pair.tap(|_, _| Verdict::Drop);
    pair.post(1, SendOpcode::WRITE, 0, 8);
    assert_eq!(pair.after(Duration::from_secs(100_000)), []);
    assert_eq!(seen.lock().unwrap().len(), 1);
}

#[test]
fn progress_reloads_the_retries() {
    let mut pair = Pair::with(settings(|qp| qp.retry = 1));
    pair.tap(|place, _| if place % 3 == 0 { Verdict::Drop } else { Verdict::Pass });
    for id in 0..10 {
        pair.post(id, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.after(LONG), [(id, OK)]);
    }
    assert_eq!(pair.sim.counters(0).transport.timeouts.get(), 10);
}

#[test]
fn a_retry_waits_while_the_peer_ends_its_first_response() {
    const PACKETS: u32 = 12;
    let length = PACKETS as usize * MTU;
    let mut pair = Pair::with(settings(|qp| qp.retry = 2));
    pair.b.mr.memory.write(0, &pattern(1, length));
    // The READ is packet 0, and the first part of its response is lost.
    let seen = pair.tap(|place, headers| match (place as u32, headers.operation) {
        (_, Operation::ReadRequest(_)) => Verdict::Pass,
        (1, _) => Verdict::Drop,
        (place @ ..=PACKETS, _) => Verdict::Delay(TIMEOUT / 2 * (place - 1)),
        _ => Verdict::Delay(TIMEOUT / 2 * (PACKETS - 1)),
    });
    pair.post(1, SendOpcode::READ, 0, length);
    assert_eq!(pair.after(TIMEOUT * PACKETS), [(1, OK)]);
    assert!(pair.a.mr.memory.read(0, length) == pattern(1, length));
    assert_eq!(seen.lock().unwrap().len(), 2 * (1 + PACKETS as usize));
}

#[test]
fn endless_rnr_retries_are_sparse_and_end_when_a_receive_is_posted() {
    for opcode in [SendOpcode::SEND, SendOpcode::WRITE_IMMEDIATE] {
        let mut pair = Pair::with(settings(|qp| qp.rnr_timer = 1));
        pair.a.mr.memory.write(0, &pattern(1, 3 * MTU));
        pair.post(1, opcode, 0, 3 * MTU);
        assert_eq!(pair.after(Duration::from_secs(10)), []);
        assert!((1000..2500).contains(&pair.sim.counters(0).transport.rnr_naks_received.get()));
        pair.post_recv(2, 0, 3 * MTU);
        assert_eq!(pair.after(Duration::from_millis(6)), [(1, OK)]);
        assert_eq!(pair.b.outcomes(), [(2, OK)]);
        assert!(pair.b.mr.memory.read(0, 3 * MTU) == pattern(1, 3 * MTU));
    }
}

#[test]
fn counted_rnr_retries_wait_their_full_time_and_then_fail() {
    // The wait, 491.52 ms, is far longer than the ACK timeout.
    let mut pair = Pair::with(settings(|qp| (qp.rnr_timer, qp.rnr_retry) = (31, 2)));
    pair.post(1, SendOpcode::SEND, 0, 8);
    assert_eq!(pair.after(Duration::from_millis(980)), []);
    assert_eq!(pair.after(Duration::from_millis(10)), [(1, CqeStatus::RNR_RETRY_EXCEEDED)]);
    assert_eq!(pair.sim.counters(1).transport.rnr_naks_sent.get(), 3);
    assert_eq!(pair.sim.counters(0).transport.timeouts.get(), 0);
}

fn verdicts() -> impl Strategy<Value = Verdict> {
    let time = || (1..300u64).prop_map(Duration::from_micros);
    prop_oneof![
        20 => Just(Verdict::Pass),
        1 => Just(Verdict::Drop),
        1 => time().prop_map(Verdict::Delay),
        1 => time().prop_map(Verdict::Duplicate),
    ]
}

proptest! {
    #[test]
    fn on_a_bad_link_each_request_takes_effect_once_and_in_order(
        work in prop::collection::vec((1..=7u8, 0..4 * MTU), 1..60),
        verdicts in prop::collection::vec(verdicts(), 0..600),
        cache in prop::sample::select(vec![1, 4, 4096]),
        nodes in 1..=2usize,
    ) {
        const SLOT: usize = 4 * MTU;
        let mut pair = Pair::build(nodes, cache, Settings::default());
        pair.tap(move |place, _| verdicts.get(place).copied().unwrap_or(Verdict::Pass));
        let (mut receives, mut adds) = (Vec::new(), Vec::new());
        for (id, &(opcode, length)) in (1..).zip(&work) {
            let (opcode, offset) = (SendOpcode(opcode), id as usize * SLOT);
            if opcode.is_atomic() {
                pair.post_list(request(id, SendOpcode::FETCH_ADD, pair.b.mr.sge(0, 8)), &[pair.a.mr.sge(offset, 8)]);
                adds.push(offset);
                continue;
            }
            let source = if opcode == SendOpcode::READ { &pair.b } else { &pair.a };
            source.mr.memory.write(offset, &pattern(offset, length));
            if !matches!(opcode, SendOpcode::WRITE | SendOpcode::READ) {
                pair.post_recv(id, offset, SLOT);
                receives.push((id, OK));
            }
            pair.post(id, opcode, offset, length);
        }
        prop_assert_eq!(pair.after(LONG * 100), (1..).zip(&work).map(|(id, _)| (id, OK)).collect::<Vec<_>>());
        prop_assert_eq!(pair.b.outcomes(), receives);
        prop_assert_eq!(pair.b.word(0), adds.len() as u64);
        prop_assert!((0..).zip(adds).all(|(count, offset)| pair.a.word(offset) == count));
        for (id, &(_, length)) in (1..).zip(&work).filter(|(_, work)| !SendOpcode(work.0).is_atomic()) {
            let expected = [pattern(id * SLOT, length), vec![0; SLOT - length]].concat();
            prop_assert!([&pair.a, &pair.b].iter().all(|end| end.mr.memory.read(id * SLOT, SLOT) == expected));
        }
    }
}
