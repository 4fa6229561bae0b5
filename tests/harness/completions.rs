//! CQs, arming and events.

use std::time::Duration;

use vhca_abi::{
    command::{ModerateCq, QueryClock, Status},
    event::{self, EventKind},
    qp::QpState,
    queue::SendRequest,
    wqe::{SendFlags, SendOpcode},
};
use vhca_sim::Settings;

use crate::pair::*;

fn arm(pair: &mut Pair, solicited_only: bool) {
    pair.sim.ring_doorbell(&pair.b.context, pair.b.cq.ring.arm(solicited_only)).unwrap();
}

fn send(pair: &mut Pair, flags: SendFlags) {
    pair.post_recv(1, 0, 8);
    pair.post_list(SendRequest { flags, ..request(1, SendOpcode::SEND, pair.b.mr.sge(0, 0)) }, &[]);
}

fn completion_events(pair: &mut Pair) -> usize {
    pair.sim.settle();
    let events = pair.sim.take_events(1);
    assert!(events.iter().all(|&event| event == (EventKind::COMPLETION, pair.b.cq.number.0)));
    events.len()
}

#[test]
fn each_arming_gives_one_event() {
    let mut pair = Pair::new();
    arm(&mut pair, false);
    assert_eq!(completion_events(&mut pair), 0);
    (0..3).for_each(|_| send(&mut pair, SendFlags::NONE));
    assert_eq!(completion_events(&mut pair), 1);
    assert_eq!(pair.sim.counters(1).interrupts.get(), 1);
}

#[test]
fn arming_fires_at_once_only_if_entries_are_waiting() {
    let mut pair = Pair::new();
    send(&mut pair, SendFlags::NONE);
    assert_eq!(completion_events(&mut pair), 0);
    arm(&mut pair, false);
    assert_eq!(completion_events(&mut pair), 1);
    pair.b.cq.drain();
    arm(&mut pair, false);
    assert_eq!(completion_events(&mut pair), 0);
}

#[test]
fn arming_before_polling_gives_one_event_for_each_entry() {
    let mut pair = Pair::new();
    arm(&mut pair, false);
    for _ in 0..3 {
        send(&mut pair, SendFlags::NONE);
        assert_eq!(completion_events(&mut pair), 1);
        arm(&mut pair, false);
        assert_eq!((completion_events(&mut pair), pair.b.cq.drain().len()), (0, 1));
    }
}

#[test]
fn arming_for_solicited_entries_passes_over_the_others() {
    let mut pair = Pair::new();
    send(&mut pair, SendFlags::NONE);
    pair.sim.settle();
    arm(&mut pair, true);
    send(&mut pair, SendFlags::NONE);
    assert_eq!(completion_events(&mut pair), 0);
    send(&mut pair, SendFlags::SOLICITED);
    send(&mut pair, SendFlags::NONE);
    assert_eq!(completion_events(&mut pair), 1);
    arm(&mut pair, true);
    assert_eq!(completion_events(&mut pair), 0, "the solicited entry has had its event");
    send(&mut pair, SendFlags::SOLICITED);
    assert_eq!(completion_events(&mut pair), 1);
    send(&mut pair, SendFlags::SOLICITED);
    send(&mut pair, SendFlags::NONE);
    pair.sim.settle();
    arm(&mut pair, true);
    assert_eq!(completion_events(&mut pair), 1, "a new solicited entry is waiting");
    pair.b.cq.drain();
    arm(&mut pair, true);
    assert_eq!(completion_events(&mut pair), 0);
    pair.post_recv(1, 0, 0);
    pair.post(1, SendOpcode::SEND, 0, 8);
    assert_eq!(completion_events(&mut pair), 1, "a failure counts as solicited");
}

#[test]
fn an_overrun_overwrites_nothing_and_fails_the_qp() {
    let mut pair = Pair::new();
    pair.a.cq = pair.sim.create_cq(&pair.a.context, 4).unwrap();
    pair.a.qp = pair.sim.create_qp(&pair.a.context, &mut pair.a.cq, CAPACITY).unwrap();
    pair.b = End::new(&mut pair.sim, 1);
    pair.sim.connect(&pair.a.qp, &pair.b.qp, Settings::default(), QpState::RTS).unwrap();
    pair.sim.connect(&pair.b.qp, &pair.a.qp, Settings::default(), QpState::RTS).unwrap();
    for requests in [4, 4, 6] {
        (0..requests).for_each(|id| pair.post(id, SendOpcode::WRITE, 0, 8));
        assert_eq!(pair.settle(), [(0, OK), (1, OK), (2, OK), (3, OK)]);
    }
    assert_eq!(
        pair.sim.take_events(0),
        [(EventKind::CQ_ERROR, pair.a.cq.number.0), (EventKind::QP_FATAL, pair.a.qp.number.0)]
    );
    assert_eq!(pair.states()[0], QpState::ERROR);
}

#[test]
fn purging_keeps_the_other_queues_entries_in_order_across_the_wrap() {
    let mut pair = Pair::new();
    for round in 0..40 {
        let ids = round * 10..round * 10 + 10;
        for id in ids.clone() {
            pair.sim.post_recv(&mut pair.a.qp, id, &[]).unwrap();
            pair.b.qp.send.post(&request(0, SendOpcode::SEND, pair.a.mr.sge(0, 0)), &[]).unwrap();
            pair.sim.ring(&mut pair.b.qp).unwrap();
            pair.post(id + 1000, SendOpcode::WRITE, 0, 8);
            pair.sim.settle();
        }
        pair.b.cq.drain();
        const SEND_COOKIE: u32 = 0;
        assert_eq!(pair.a.cq.purge(SEND_COOKIE) as usize, ids.clone().count());
        assert_eq!(pair.a.outcomes(), ids.map(|id| (id, OK)).collect::<Vec<_>>());
        pair.post(7, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.settle(), [(7, OK)]);
    }
}

#[test]
fn events_wait_for_room_in_a_full_queue() {
    let mut pair = Pair::new();
    pair.sim.mask_interrupts(1, true);
    for _ in 0..event::ENTRIES + 10 {
        arm(&mut pair, false);
        pair.post_recv(1, 0, 8);
        pair.post(1, SendOpcode::SEND, 0, 8);
        assert_eq!((pair.settle(), pair.b.outcomes()), (vec![(1, OK)], vec![(1, OK)]));
    }
    assert!(pair.sim.counters(1).errors.event_queue_full.get() > 0);
    pair.sim.mask_interrupts(1, false);
    pair.sim.run_for(Duration::from_millis(2));
    assert_eq!(completion_events(&mut pair), event::ENTRIES as usize + 10);
}

#[test]
fn resizing_keeps_the_waiting_entries_in_order_wherever_they_lie() {
    let mut pair = Pair::new();
    let mut ids = 0..;
    for (entries, waiting) in [(4, 3), (16, 4), (8, 8), (1, 0), (64, 1), (2, 2)] {
        let ids: Vec<_> = ids.by_ref().take(waiting).collect();
        ids.iter().for_each(|&id| pair.post(id, SendOpcode::WRITE, 0, 8));
        pair.sim.settle();
        if waiting > 1 {
            assert_eq!(
                pair.sim.resize_cq(&mut pair.a.cq, waiting as u32 / 2),
                Err(Status::BAD_PARAMETER)
            );
        }
        pair.sim.resize_cq(&mut pair.a.cq, entries).unwrap();
        assert_eq!(pair.a.outcomes(), ids.iter().map(|&id| (id, OK)).collect::<Vec<_>>());
        for _ in 0..entries + 1 {
            pair.post(99, SendOpcode::WRITE, 0, 8);
            assert_eq!(pair.settle(), [(99, OK)]);
        }
    }
    assert_eq!(pair.sim.take_events(0), []);
}

#[test]
fn a_cq_stays_armed_through_a_resize() {
    let mut pair = Pair::new();
    arm(&mut pair, false);
    pair.sim.settle();
    pair.sim.resize_cq(&mut pair.b.cq, 8).unwrap();
    assert_eq!(completion_events(&mut pair), 0);
    send(&mut pair, SendFlags::NONE);
    assert_eq!(completion_events(&mut pair), 1);
}

fn moderate(pair: &mut Pair, count: u16, period: u16) {
    pair.sim.command(1, &ModerateCq { cq: pair.b.cq.number, count, period }).unwrap();
}

#[test]
fn moderation_holds_an_event_until_its_count_or_its_period() {
    let mut pair = Pair::new();
    let after = |pair: &mut Pair, micros| {
        pair.sim.run_for(Duration::from_micros(micros));
        completion_events(pair)
    };
    moderate(&mut pair, 3, 1000);
    arm(&mut pair, false);
    let events = [(); 3].map(|()| {
        send(&mut pair, SendFlags::NONE);
        completion_events(&mut pair)
    });
    assert_eq!((events, after(&mut pair, 2000)), ([0, 0, 1], 0));

    // The period runs from the first entry, however often software arms.
    arm(&mut pair, false);
    assert_eq!(after(&mut pair, 2000), 0);
    send(&mut pair, SendFlags::NONE);
    for _ in 0..3 {
        arm(&mut pair, false);
        assert_eq!(after(&mut pair, 300), 0);
    }
    assert_eq!([after(&mut pair, 150), after(&mut pair, 2000)], [1, 0]);

    arm(&mut pair, false);
    send(&mut pair, SendFlags::NONE);
    moderate(&mut pair, 3, 0);
    assert_eq!(completion_events(&mut pair), 1);
    arm(&mut pair, false);
    send(&mut pair, SendFlags::NONE);
    assert_eq!(completion_events(&mut pair), 1);
}

#[test]
fn an_entry_has_the_time_at_which_it_was_written() {
    let mut pair = Pair::new();
    let clock = |pair: &mut Pair| pair.sim.command(0, &QueryClock::default()).unwrap().nanoseconds;
    pair.sim.run_for(LONG);
    let before = clock(&mut pair);
    pair.post(1, SendOpcode::WRITE, 0, 8);
    pair.sim.run_for(LONG);
    assert_eq!(before, pair.a.cq.drain()[0].cqe.timestamp - 1000);
    assert!(clock(&mut pair) - before >= LONG.as_nanos() as u64);
}
