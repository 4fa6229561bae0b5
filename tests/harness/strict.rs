//! Each rule of `--strict`, broken.

use vhca_abi::{
    command::*,
    doorbell::{Doorbell, DoorbellKind},
    ids::{DmaAddress, Mkey},
    memory::{Access, Translation},
    pci::Register,
    ring::Words,
    wqe::SendOpcode,
};
use vhca_hca::{CacheSize, Strict};
use vhca_sim::{Memory, Settings, Sim};

use crate::{commands::Raw, pair::*};

const EMPTY_SEND: Doorbell = Doorbell { kind: DoorbellKind::SEND, queue: 4, index: 0 };

fn checked(cache: usize) -> Pair {
    let mut sim = Sim::new(2, CacheSize::new(cache).unwrap()).unwrap();
    sim.fabric.envs().iter_mut().for_each(|env| env.attach(Strict::default()));
    let (a, b) = connected_ends(&mut sim, [0, 1], Settings::default());
    Pair { sim, a, b }
}

fn breaches(pair: &mut Pair) -> Vec<String> {
    pair.sim.settle();
    let now = pair.sim.now();
    pair.sim.fabric.audit(now);
    let reports = &pair.sim.fabric.reports().breaches;
    reports
        .iter()
        .map(|report| format!("{}: {}: {}", report.rule.unwrap(), report.object, report.text))
        .collect()
}

/// Checks that `breach` brings one report, which begins with `said`.
#[track_caller]
fn assert_reported(said: &str, breach: impl FnOnce(&mut Pair)) {
    let mut pair = checked(1);
    breach(&mut pair);
    let found = breaches(&mut pair);
    assert!(found.len() == 1 && found[0].starts_with(said), "{found:#?}");
}

/// An MR of node 0 whose one table lists `page` throughout.
fn mr_on(pair: &mut Pair, page: DmaAddress) -> (Mkey, Memory) {
    let table = pair.sim.machine(0).contiguous(4096);
    (0..512).for_each(|entry| table.store(entry, page.0));
    let pages =
        Translation { root: table.address(), page_shift: 12, levels: 1, ..Default::default() };
    let (key, pd) =
        (Mkey::new(pair.sim.new_number(0, ContextKind::KEY).unwrap(), 1), pair.a.context.pd());
    pair.sim
        .command(
            0,
            &CreateKey { pages, length: 8192, key, pd, access: Access::ALL, ..Default::default() },
        )
        .unwrap();
    (key, table)
}

#[test]
fn good_work_and_a_programs_own_errors_are_no_breach() {
    for cache in [1, 4096] {
        let mut pair = checked(cache);
        let other = End::new(&mut pair.sim, 0);
        pair.post(1, SendOpcode::READ, 0, 50_000);
        pair.post(2, SendOpcode::WRITE, MR_BYTES - 4, 8);
        assert_eq!(pair.settle().len(), 2);
        for end in [&pair.a, &other] {
            pair.sim.command(0, &DestroyQp { qp: end.qp.number, reserved: 0 }).unwrap();
            pair.sim.command(0, &DestroyCq { cq: end.cq.number, reserved: 0 }).unwrap();
        }
        pair.sim.command(0, &ReclaimChunk { table: ContextKind::CQ, chunk: 0 }).unwrap();
        assert_eq!(breaches(&mut pair), [""; 0]);
    }
}

#[test]
fn reserved_bits() {
    assert_reported("reserved-bits: command QUERY_PORT: ", |pair| {
        _ = pair.sim.command(0, &QueryPort { port: 1, reserved: 1 })
    });
    assert_reported("reserved-bits: command QUERY_CLOCK: ", |pair| {
        _ = pair.sim.command(0, &Raw::<3>(std::array::from_fn(|word| (word == 9).into())))
    });
    assert_reported(
        "reserved-bits: QP 4: in request 0, reserved bits are set: the WQE's flags are 0x81",
        |pair| {
            for id in 0..2 {
                pair.a
                    .qp
                    .send
                    .post(&request(id, SendOpcode::WRITE, pair.b.mr.sge(0, 0)), &[])
                    .unwrap();
            }
            pair.a.qp.memory.write(1, &[0x81]);
            pair.sim.ring(&mut pair.a.qp).unwrap();
        },
    );
}

#[test]
fn bad_register() {
    assert_reported(
        "bad-register: register 0x18: a write of 0x1 is not what START takes now",
        |pair| pair.sim.write_register(0, Register::START, 1),
    );
    assert_reported("bad-register: register 0x40: a read of 4 bytes", |pair| {
        _ = pair.sim.read_register(0, Register(0x40))
    });
}

#[test]
fn bad_doorbell() {
    assert_reported("bad-doorbell: UAR 0: there is no kind of doorbell 9", |pair| {
        pair.sim
            .ring_doorbell(&pair.a.context, Doorbell { kind: DoorbellKind(9), queue: 4, index: 0 })
            .unwrap();
    });
    assert_reported("bad-doorbell: QP 4: UAR 1 rang for this queue", |pair| {
        let other = pair.sim.open(0).unwrap();
        pair.sim
            .ring_doorbell(&other, Doorbell { kind: DoorbellKind::SEND, queue: 4, index: 0 })
            .unwrap();
    });
}

#[test]
fn a_doorbell_with_a_wrong_count() {
    let said = "bad-doorbell: UAR 0: entry 0 of the ring has a doorbell with the count 1, and the device waits for the count 0 in entry 0";
    assert_reported(said, |pair| {
        pair.sim.machine(0).uar(pair.a.context.uar).store(0, EMPTY_SEND.encode(1));
        pair.sim.write_register(0, Register::WAKE, pair.a.context.uar.0);
        pair.watch(LONG);
    });
}

#[test]
fn missed_wake() {
    let ring_without_wake = |pair: &mut Pair| {
        pair.sim.ring_doorbell(&pair.a.context, EMPTY_SEND).unwrap();
        pair.a.context.take_wake().unwrap()
    };
    assert_reported("missed-wake: UAR 0: doorbell 0 has rung while the UAR is parked", |pair| {
        ring_without_wake(pair);
        pair.watch(LONG);
    });
    // A vCPU may be descheduled between the two stores.
    let mut pair = checked(1);
    let uar = ring_without_wake(&mut pair);
    pair.watch(LONG / 10);
    pair.sim.write_register(0, Register::WAKE, uar.0);
    pair.watch(LONG);
    assert_eq!(breaches(&mut pair), [""; 0]);
}

#[test]
fn doorbell_overrun() {
    assert_reported(
        "doorbell-overrun: QP 4: a doorbell adds 1025 lines to the 0 in use, and the send queue has 1024",
        |pair| {
            pair.sim
                .ring_doorbell(
                    &pair.a.context,
                    Doorbell { kind: DoorbellKind::SEND, queue: 4, index: 1025 },
                )
                .unwrap();
        },
    );
    assert_reported("doorbell-overrun: the device: the command doorbell says 999", |pair| {
        pair.sim.write_register(0, Register::COMMAND_DOORBELL, 999)
    });
    let mut pair = checked(1);
    pair.b.qp.memory.write(pair.b.qp.plan.shape.recv_producer_offset(), &[65]);
    pair.post(1, SendOpcode::SEND, 0, 8);
    assert!(
        breaches(&mut pair)[0]
            .starts_with("doorbell-overrun: QP 4: the receive queue's producer index is 65")
    );
}

#[test]
fn destroyed_in_use() {
    assert_reported("destroyed-in-use: CQ 0: DESTROY_CQ came", |pair| {
        _ = pair.sim.command(0, &DestroyCq { cq: pair.a.cq.number, reserved: 0 })
    });
    assert_reported("destroyed-in-use: UAR 0: ", |pair| {
        _ = pair.sim.command(0, &ClosePage::default())
    });
    assert_reported("destroyed-in-use: QP ICM chunk 0: ", |pair| {
        _ = pair.sim.command(0, &ReclaimChunk { table: ContextKind::QP, chunk: 0 })
    });
}

#[test]
fn stale_dma() {
    assert_reported(
        "stale-dma: the device: a DMA read of 8 bytes at 0x10000000000 (payload) found no memory",
        |pair| {
            const FAR: u64 = 1 << 40;
            let env = pair.sim.fabric.slot(0).1;
            env.bus.memory.map_part(FAR, true, env.bus.bar.clone(), 0x8000..0x9000);
            let (key, _table) = mr_on(pair, DmaAddress(FAR));
            let (target, list) =
                (pair.b.mr.sge(0, 8), [vhca_abi::wqe::Sge { address: 0, length: 8, key }]);
            pair.post_list(request(1, SendOpcode::WRITE, target), &list);
            assert_eq!(pair.settle(), [(1, OK)]);
            pair.sim.fabric.slot(0).1.bus.memory.unmap(FAR, 0x1000);
            pair.post_list(request(2, SendOpcode::WRITE, target), &list);
        },
    );
}

#[test]
fn table_changed() {
    assert_reported("table-changed: mkey 0x2xx: the MTT at ", |pair| {
        let (key, table) = mr_on(pair, DmaAddress(0));
        table.store(1, 0x6b6b_6b6b);
        pair.sim.command(0, &DestroyKey { key, reserved: 0 }).unwrap();
    });
}

#[test]
fn context_written() {
    assert_reported("context-written: CQ 1: byte 70 of CQ ICM chunk 0, at ", |pair| {
        pair.sim.icm_chunks(0, ContextKind::CQ)[0].write(70, &[7])
    });
    // The device is about to write over this, from its cache.
    assert_reported("context-written: CQ 0: byte 60 ", |pair| {
        pair.sim.icm_chunks(0, ContextKind::CQ)[0].write(60, &[7]);
        End::new(&mut pair.sim, 0);
    });
}

#[test]
fn objects_left() {
    let all = "without destroying QP 4, CQ 0, mkey 0x1xx, QP ICM chunk 0, KEY ICM chunk 0, CQ ICM chunk 0, UAR 0";
    assert_reported(&format!("objects-left: QP 4: the driver reset the device {all}"), |pair| {
        pair.sim.probe(0).unwrap()
    });
    assert_reported("objects-left: QP 4: the driver turned bus mastering off", |pair| {
        let (hca, env) = pair.sim.fabric.slot(0);
        hca.write_config(env, 4, &[2]);
    });
}

#[test]
fn a_machine_that_restarts_is_no_breach() {
    let mut pair = checked(1);
    let (hca, env) = pair.sim.fabric.slot(0);
    hca.write_config(env, 4, &[0]);
    pair.sim.probe(0).unwrap();
    assert_eq!(breaches(&mut pair), [""; 0]);
}

#[test]
fn what_a_fault_rule_causes_is_no_breach() {
    for rule in [
        "fatal",
        "remove,for=1ms",
        "hang-command,nth=1",
        "fail-command=DESTROY_QP",
        "fail-dma,nth=1",
    ] {
        let mut pair = checked(1);
        pair.inject(rule);
        pair.sim.step();
        assert!(pair.sim.command(0, &DestroyQp { qp: pair.a.qp.number, reserved: 0 }).is_err());
        pair.sim.run_for(LONG);
        pair.sim.probe(0).unwrap();
        assert_eq!(breaches(&mut pair), [""; 0], "{rule}");
    }
}
