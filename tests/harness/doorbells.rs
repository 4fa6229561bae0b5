//! UARs: BlueFlame, fetching, parking and ownership.

use std::time::Duration;

use vhca_abi::{
    command::{ClosePage, Status},
    doorbell::{Doorbell, DoorbellKind, PageState, STATE_WORD},
    pci::{Register, UARS, WAKE_KICKS},
    ring::{DeviceGone, Words},
    wqe::SendOpcode,
};
use vhca_hca::CacheSize;
use vhca_sim::Sim;

use crate::pair::*;

fn page_state(pair: &Pair) -> PageState {
    PageState(pair.a.context.status.load(STATE_WORD))
}

#[test]
fn a_lone_wqe_goes_by_blueflame_and_a_batch_takes_one_read() {
    let mut pair = Pair::new();
    pair.post(0, SendOpcode::WRITE, 0, 8);
    assert_eq!(pair.settle().len(), 1);
    let counters = pair.sim.counters(0);
    assert_eq!((counters.doorbells.push.get(), counters.dma.wqe.reads.get()), (1, 0));

    let write = request(1, SendOpcode::WRITE, pair.b.mr.sge(0, 29));
    (0..10).for_each(|_| pair.a.qp.send.post_inline(&write, [&[1; 29][..]].into_iter()).unwrap());
    pair.sim.ring(&mut pair.a.qp).unwrap();
    assert_eq!(pair.settle().len(), 10);
    let counters = pair.sim.counters(0);
    assert_eq!(
        [&counters.doorbells.send, &counters.dma.wqe.reads, &counters.dma.wqe.read_bytes]
            .map(|count| count.get()),
        [1, 1, 1280]
    );
}

#[test]
fn wqes_have_the_line_counts_of_a_connectx() {
    for (inline, lines) in [(28, 1), (29, 2), (92, 2), (93, 3), (220, 4), (221, 5)] {
        let mut pair = Pair::new();
        pair.a
            .qp
            .send
            .post_inline(
                &request(1, SendOpcode::SEND, pair.b.mr.sge(0, 0)),
                [&vec![1; inline][..]].into_iter(),
            )
            .unwrap();
        assert_eq!(pair.a.qp.memory.read(2, 1), [lines], "{inline} bytes");
    }
}

#[test]
fn an_overwritten_blueflame_wqe_is_fetched_from_the_queue() {
    let mut pair = Pair::new();
    pair.a.mr.memory.write(0, &pattern(1, 20));
    (0..20).for_each(|id| pair.post(id, SendOpcode::WRITE, id as usize, 1));
    assert_eq!(pair.settle().len(), 20);
    assert_eq!(pair.b.mr.memory.read(0, 20), pattern(1, 20));
    assert_eq!(pair.sim.counters(0).doorbells.push_fallback.get(), 12);
}

#[test]
fn an_idle_page_parks_and_one_wake_serves_a_busy_spell() {
    let mut pair = Pair::new();
    for spell in 1..=3 {
        assert_eq!(page_state(&pair), PageState::PARKED);
        assert!(!pair.sim.fabric.is_polling());
        let trapped = pair.sim.counters(0).trapped.writes.get();
        for id in 0..2000 {
            pair.post(id, SendOpcode::WRITE, 0, 8);
            assert_eq!(pair.after(Duration::from_millis(1)), [(id, OK)]);
        }
        assert_eq!(page_state(&pair), PageState::POLLED);
        let counters = &pair.sim.counters(0).trapped;
        assert_eq!((counters.wakes.get(), counters.writes.get()), (spell, trapped + 1));
        pair.sim.run_for(LONG);
    }
    assert_eq!(pair.sim.fabric.next_deadline(), None);
}

#[test]
fn no_doorbell_is_lost_when_more_ring_than_the_page_holds() {
    let mut pair = Pair::new();
    for _ in 0..5000 {
        pair.sim.ring_doorbell(&pair.a.context, pair.a.cq.ring.arm(false)).unwrap();
    }
    pair.sim.settle();
    assert_eq!(pair.sim.counters(0).doorbells.arm.get(), 5000);
}

#[test]
fn a_page_cannot_ring_for_anothers_queue() {
    let mut pair = Pair::new();
    let stranger = pair.sim.open(0).unwrap();
    pair.post(1, SendOpcode::WRITE, 0, 8);
    pair.sim.settle();
    pair.a.qp.send.post(&request(2, SendOpcode::WRITE, pair.b.mr.sge(0, 0)), &[]).unwrap();
    let queue = pair.a.qp.number.0;
    for doorbell in [
        Doorbell { kind: DoorbellKind::SEND, queue, index: 2 },
        Doorbell { kind: DoorbellKind::SEND, queue, index: 0xff_0000 },
        Doorbell { kind: DoorbellKind::SEND, queue: 0xff_ffff, index: 1 },
        Doorbell { kind: DoorbellKind(15), queue, index: 2 },
        pair.a.cq.ring.arm(false),
    ] {
        pair.sim.ring_doorbell(&stranger, doorbell).unwrap();
    }
    assert_eq!((pair.settle(), pair.sim.take_events(0)), (vec![(1, OK)], vec![]));
    assert_eq!(pair.sim.counters(0).doorbells.ignored.get(), 5);
    pair.sim.ring(&mut pair.a.qp).unwrap();
    assert_eq!(pair.settle(), [(2, OK)]);
}

#[test]
fn every_page_opens_and_a_closed_one_is_dead() {
    let mut sim = Sim::new(1, CacheSize::default()).unwrap();
    let contexts: Vec<_> = (0..UARS).map(|_| sim.open(0).unwrap()).collect();
    assert_eq!(sim.open(0).err(), Some(Status::BAD_PARAMETER));
    let last = contexts.last().unwrap();
    sim.command(0, &ClosePage { page: last.uar, reserved: 0 }).unwrap();
    assert_eq!(
        sim.ring_doorbell(last, Doorbell { kind: DoorbellKind::ARM, queue: 0, index: 0 }),
        Err(DeviceGone)
    );
}

#[test]
fn the_device_naps_only_if_the_software_of_every_polled_uar_kicks() {
    let mut pair = Pair::new();
    pair.sim.write_register(0, Register::WAKE, pair.a.context.uar.0 | WAKE_KICKS);
    let counted = serde_json::to_value(pair.sim.fabric.stats()).unwrap();
    assert!(pair.sim.fabric.can_nap());
    for (is_napping, state) in [(true, PageState::NAPPING), (false, PageState::POLLED)] {
        pair.sim.fabric.set_napping(is_napping);
        assert_eq!(page_state(&pair), state);
        assert_eq!(pair.b.context.status.load(STATE_WORD), PageState::PARKED.0);
    }
    assert_eq!(serde_json::to_value(pair.sim.fabric.stats()).unwrap(), counted);

    // The driver's mark of a dead device stays.
    pair.a.context.status.store(STATE_WORD, PageState::DEAD.0);
    [true, false].into_iter().for_each(|is_napping| pair.sim.fabric.set_napping(is_napping));
    assert_eq!(page_state(&pair), PageState::DEAD);

    pair.sim.write_register(1, Register::WAKE, pair.b.context.uar.0);
    assert!(!pair.sim.fabric.can_nap());
}
