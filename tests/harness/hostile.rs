//! Random damage. The device never panics or hangs, and a process harms only itself.

use proptest::prelude::*;
use vhca_abi::{
    command::{ContextKind, CreateKey},
    cqe::CqeStatus,
    doorbell::{Doorbell, DoorbellKind},
    ids::Mkey,
    memory::{Access, Translation},
    qp::QpState,
    queue::SendRequest,
    ring::Words,
    wqe::SendOpcode,
};
use vhca_hca::{Event, QpCounters};
use vhca_sim::{Memory, Settings};

use crate::{commands::Raw, errors::assert_still_serving, pair::*};

/// A place, a byte to put there, and whether the fabric then gets a pass.
type Damage = (usize, u8, bool);

fn damage(places: usize) -> impl Strategy<Value = Vec<Damage>> {
    let byte = prop_oneof![any::<u8>(), 0..11u8, Just(0xff)];
    prop::collection::vec((0..places, byte, prop::bool::weighted(0.2)), 1..40)
}

/// Puts every kind of request in flight, with more than one quantum's worth of data.
fn busy_pair(cache: usize) -> Pair {
    let mut pair = Pair::build(2, cache, Settings::default());
    for env in pair.sim.fabric.envs() {
        env.attach(QpCounters::default());
        env.attach(|_: Event<'_>| {});
    }
    // With a second connection at work, a cache of one entry writes contexts back all the time.
    let (mut other, peer) = connected_ends(&mut pair.sim, [0, 1], Settings::default());
    for id in 0..14 {
        let opcode = SendOpcode(1 + id as u8 % 7);
        pair.post_recv(id, 0, MR_BYTES);
        pair.post(id, opcode, 0, if opcode.is_atomic() { 8 } else { 50_000 });
        other
            .qp
            .send
            .post(&request(id, SendOpcode::WRITE, peer.mr.sge(0, 0)), &[other.mr.sge(0, 50_000)])
            .unwrap();
    }
    pair.sim.ring(&mut other.qp).unwrap();
    pair
}

fn inflict(pair: &mut Pair, memory: &Memory, start: usize, damage: &[Damage]) {
    for &(place, byte, step) in damage {
        memory.write(start + place, &[byte]);
        if step {
            pair.sim.step();
        }
    }
}

#[test]
fn a_bad_table_in_the_middle_of_a_long_message_stops_its_hca() {
    const TABLE_REACH: usize = 2 << 20;
    for (opcode, node) in [
        (SendOpcode::WRITE, 0),
        (SendOpcode::WRITE, 1),
        (SendOpcode::READ, 0),
        (SendOpcode::READ, 1),
    ] {
        let mut pair = Pair::new();
        let (machine, context) = (pair.sim.machine(node), [&pair.a, &pair.b][node].context.clone());
        let [root, table, page] = [(); 3].map(|()| machine.contiguous(4096));
        (0..512).for_each(|entry| table.store(entry, page.address().0));
        root.store(0, table.address().0);
        root.store(1, 1 << 60);
        let pages =
            Translation { root: root.address(), page_shift: 12, levels: 2, ..Default::default() };
        let key = Mkey::new(pair.sim.new_number(node, ContextKind::KEY).unwrap(), 1);
        let mr = CreateKey {
            pages,
            length: 2 * TABLE_REACH as u64,
            key,
            pd: context.pd(),
            access: Access::ALL,
            ..Default::default()
        };
        pair.sim.command(node, &mr).unwrap();

        let mut ends = [&pair.a, &pair.b].map(|end| end.mr.sge(0, 8 * MTU));
        (ends[node].key, ends[node].address) = (key, (TABLE_REACH - 4 * MTU) as u64);
        pair.post_list(request(1, opcode, ends[1]), &[ends[0]]);
        pair.sim.settle();
        assert_eq!(
            (pair.a.cq.ring.is_empty(), pair.sim.counters(node).errors.faults.get()),
            (true, 1),
            "{opcode:?} {node}"
        );
    }
}

#[test]
fn a_wqe_that_grows_while_its_queue_drains_lets_nothing_unannounced_out() {
    // The same addresses and keys are valid in each pair.
    let [mut pair, mut draft] = [(); 2].map(|()| Pair::build(2, 1, Settings::default()));
    let empty = [draft.a.mr.sge(0, 0); 3];
    draft.post_list(request(1, SendOpcode::WRITE, draft.b.mr.sge(0, 0)), &empty);
    let add = request(2, SendOpcode::FETCH_ADD, draft.b.mr.sge(0, 8));
    draft.post_list(SendRequest { segment: operands(1, 0), ..add }, &[draft.a.mr.sge(0, 8)]);

    pair.post(1, SendOpcode::SEND, 0, 8);
    pair.sim.step();
    enter(&mut pair.sim, &pair.a.qp, QpState::SQD);
    pair.post(2, SendOpcode::SEND, 0, 8);
    pair.sim.step();
    let before = pair.b.word(0);
    (0..4 * 8).for_each(|word| pair.a.qp.memory.store(word, draft.a.qp.memory.load(word)));
    assert_eq!(pair.after(LONG)[0], (1, CqeStatus::LOCAL_QP_OPERATION));
    assert_eq!(pair.b.word(0), before);
    assert_still_serving(&mut pair);
}

proptest! {
    #[test]
    fn scribbling_on_ones_rings_and_doorbells_harms_nobody_else(
        send in damage(14 * 64),
        recv in damage(128 + 14 * 256),
        page in damage(4096),
        doorbells in prop::collection::vec((0..16u8, 0..4u32, 0..600u32), 0..10),
        cache in prop::sample::select(vec![1, 4096]),
    ) {
        let mut pair = busy_pair(cache);
        let (a, b) = (pair.a.qp.memory.clone(), pair.b.qp.memory.clone());
        let (bar, records) = (pair.sim.machine(0).uar(pair.a.context.uar), pair.b.qp.plan.shape.recv_producer_offset());
        inflict(&mut pair, &a, 0, &send);
        inflict(&mut pair, &b, records, &recv);
        for (kind, queue, index) in doorbells {
            pair.sim.ring_doorbell(&pair.a.context, Doorbell { kind: DoorbellKind(kind), queue, index }).unwrap();
        }
        inflict(&mut pair, &bar, 0, &page);
        pair.sim.run_for(LONG);
        assert_still_serving(&mut pair);
    }

    #[test]
    fn scribbling_on_context_memory_stops_at_most_that_hca(
        qps in damage(5000),
        others in damage(192),
        node in 0..2usize,
    ) {
        let mut pair = busy_pair(1);
        pair.sim.step();
        let [qp, cq, key] = [ContextKind::QP, ContextKind::CQ, ContextKind::KEY].map(|table| pair.sim.icm_chunks(node, table)[0].clone());
        inflict(&mut pair, &qp, 0, &qps);
        inflict(&mut pair, if others.len() % 2 == 0 { &cq } else { &key }, 0, &others[..others.len() / 8]);
        // A damaged length can describe hours of work, but each pass is bounded.
        for _ in 0..200 {
            pair.sim.step();
        }
        pair.sim.probe(node).unwrap();
        pair.sim.run_for(LONG);
        prop_assert_eq!(pair.sim.counters(1 - node).errors.faults.get(), 0);
    }

    #[test]
    fn random_commands_stop_at_most_that_hca(
        commands in prop::collection::vec((0..19usize, prop::collection::vec((0..20usize, prop_oneof![0..5u32, any::<u32>()]), 0..4)), 1..30),
    ) {
        let mut pair = busy_pair(4);
        for (opcode, fields) in commands {
            let mut body = [0u64; 31];
            fields.into_iter().for_each(|(place, value)| body[place / 2] |= u64::from(value) << (32 * (place % 2)));
            macro_rules! run {
                ($($code:literal)+) => { [$(|sim: &mut vhca_sim::Sim, body| sim.command(0, &Raw::<$code>(body)),)+] };
            }
            run!(0x10 0x11 0x20 0x30 0x31 0x40 0x41 0x42 0x43 0x50 0x51 0x52 0x53 0x60 0x61 0x63 0x70 0x71 0x73)[opcode](&mut pair.sim, body).ok();
            pair.sim.step();
        }
        pair.sim.probe(0).unwrap();
        prop_assert_ne!(pair.b.context.status.load(0), 0);
        assert_still_serving(&mut pair);
    }
}
