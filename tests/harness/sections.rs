//! HCAs in different sections, as on different threads. Each test decides which one runs when.

use std::time::Duration;

use vhca_abi::{
    command::{ContextKind, CreateKey, DestroyKey, LinkLayer},
    cqe::CqeStatus as S,
    doorbell::{Doorbell, DoorbellKind},
    ids::{DmaAddress, Mkey},
    memory::{Access, PageRights, Translation, WindowType},
    qp::{QpState, Transport},
    queue::{Segment, SendRequest, Uar},
    wqe::{Binding, SendOpcode as Op, Sge},
};
use vhca_fabric::Verdict;
use vhca_hca::Config;
use vhca_sim::{Settings, Sim};

use crate::pair::*;

const A: usize = 0;
const B: usize = 1;
/// Three quanta, which a queue has the credits for.
const LENGTH: usize = 96 * MTU;

impl Pair {
    /// Uses the routes both ways, and then gives each node a section.
    fn split(&mut self) {
        self.sim.fabric.meter(true);
        self.a.post(&mut self.sim, request(0, Op::WRITE, self.b.mr.sge(0, 0)), &[]);
        self.b.post(&mut self.sim, request(0, Op::WRITE, self.a.mr.sge(0, 0)), &[]);
        self.sim.settle();
        self.a.outcomes();
        self.b.outcomes();
        self.a.mr.memory.write(0, &pattern(1, LENGTH));
        self.b.mr.memory.write(LENGTH, &pattern(2, LENGTH));
        self.sim.split(&[A, B]);
    }

    fn run(&mut self, section: usize) {
        while self.sim.step_section(section) {}
    }

    /// Leaves a WRITE from `a` in the queue to `b`.
    fn queue_write(&mut self) {
        self.post(1, Op::WRITE, 0, LENGTH);
        self.run(A);
    }

    /// Leaves the response to a READ of `b`'s memory, under `key`, in the queue to `a`.
    fn queue_response(&mut self, key: Mkey) {
        let source = Sge { key, ..self.b.mr.sge(LENGTH, LENGTH) };
        self.post_list(request(1, Op::READ, source), &[self.a.mr.sge(LENGTH, LENGTH)]);
        self.run(A);
        self.run(B);
    }

    /// `a`'s software reuses its buffer. Returns whether `b` then gets what the buffer held before.
    fn write_survives_reuse(&mut self) -> bool {
        self.a.mr.memory.write(0, &pattern(9, LENGTH));
        self.sim.settle();
        self.b.mr.memory.read(0, LENGTH) == pattern(1, LENGTH)
    }

    fn response_survives_reuse(&mut self) -> bool {
        self.b.mr.memory.write(LENGTH, &pattern(9, LENGTH));
        self.sim.settle();
        self.a.mr.memory.read(LENGTH, LENGTH) == pattern(2, LENGTH)
    }

    fn bound_mw(&mut self) -> Mkey {
        let key = self.sim.create_mw(&self.b.context, WindowType::TWO).unwrap().next();
        let binding = Binding {
            length: LENGTH as u64,
            region: self.b.mr.mkey,
            access: Access::REMOTE,
            window_type: WindowType::TWO,
            ..Binding::default()
        };
        let bind = request(0, Op::BIND, Sge { key, ..self.b.mr.sge(LENGTH, 0) });
        self.b.post(&mut self.sim, SendRequest { segment: Segment::Bind(binding), ..bind }, &[]);
        key
    }
}

fn split_pair() -> Pair {
    let mut pair = Pair::new();
    pair.split();
    pair
}

#[test]
fn a_queued_packet_refers_to_the_senders_memory_until_it_is_delivered() {
    let mut pair = split_pair();
    pair.queue_write();
    assert_eq!(pair.a.outcomes(), []);
    assert!(!pair.write_survives_reuse());
    assert!(pair.b.mr.memory.read(0, LENGTH) == pattern(9, LENGTH));
    assert_eq!(pair.a.outcomes(), [(1, OK)]);

    pair.queue_response(pair.b.mr.mkey);
    assert!(!pair.response_survives_reuse());
}

#[test]
fn a_flush_ends_the_lease_first() {
    let mut pair = split_pair();
    pair.queue_write();
    let (kind, queue) = (DoorbellKind::SEND, pair.a.qp.number.0);
    pair.sim.ring_doorbell(&pair.a.context, Doorbell { kind, queue, index: 5000 }).unwrap();
    pair.run(A);
    assert_eq!(pair.a.outcomes(), [(1, S::FLUSHED)]);
    assert!(pair.write_survives_reuse());
}

#[test]
fn a_uc_write_that_has_completed_has_no_lease() {
    let mut pair = Pair::of(Transport::UC);
    pair.split();
    pair.queue_write();
    assert_eq!(pair.a.outcomes(), [(1, OK)]);
    assert!(pair.write_survives_reuse());
}

#[test]
fn a_local_invalidation_ends_the_lease_first() {
    let mut pair = Pair::new();
    let key = pair.bound_mw();
    pair.split();
    pair.queue_response(key);
    pair.b.post(&mut pair.sim, request(2, Op::INVALIDATE, Sge { key, ..Sge::default() }), &[]);
    pair.run(B);
    assert_eq!(pair.b.outcomes(), [(2, OK)]);
    assert!(pair.response_survives_reuse());
}

#[test]
fn a_send_with_invalidate_ends_the_lease_first() {
    let mut pair = Pair::new();
    let key = pair.bound_mw();
    pair.split();
    pair.post_recv(3, 0, LENGTH);
    pair.queue_response(key);
    let send = request(2, Op::SEND_INVALIDATE, Sge { key, ..Sge::default() });
    pair.post_list(send, &[pair.a.mr.sge(0, MTU)]);
    // One pass takes only the response's first quantum.
    pair.sim.step_section(A);
    pair.run(B);
    assert_eq!(pair.b.outcomes(), [(3, OK)]);
    assert!(pair.response_survives_reuse());
}

#[test]
fn a_fatal_error_ends_the_lease_first() {
    let mut pair = Pair::new();
    let (mut other, peer) = connected_ends(&mut pair.sim, [A, B], Settings::default());
    let key = Mkey::new(pair.sim.new_number(A, ContextKind::KEY).unwrap(), 1);
    let pages = pair.sim.machine(A).translate(&pair.sim.machine(A).contiguous(8));
    let pages = Translation { root: DmaAddress(1 << 50), ..pages };
    let outside_ram =
        CreateKey { pages, length: 8, key, pd: other.context.pd(), ..Default::default() };
    pair.sim.command(A, &outside_ram).unwrap();
    other.post(&mut pair.sim, request(0, Op::WRITE, peer.mr.sge(0, 0)), &[]);
    pair.split();
    pair.queue_write();
    other.post(
        &mut pair.sim,
        request(1, Op::WRITE, peer.mr.sge(0, 8)),
        &[Sge { address: 0, length: 8, key }],
    );
    pair.run(A);
    assert!(pair.a.context.is_dead());
    assert!(pair.write_survives_reuse());
}

#[test]
fn deregistration_reset_and_dma_unmap_wait_for_the_queues() {
    let endings: [fn(&mut Pair); 3] = [
        |pair| pair.sim.command(A, &DestroyKey { key: pair.a.mr.mkey, reserved: 0 }).unwrap(),
        |pair| pair.sim.whole().slot(A).0.reset(),
        |pair| pair.sim.whole().slot(A).1.bus.memory.unmap(0, u64::MAX),
    ];
    for end in endings {
        let mut pair = split_pair();
        pair.queue_write();
        end(&mut pair);
        assert!(pair.write_survives_reuse());
    }
}

#[test]
fn an_odp_invalidation_waits_for_the_queues() {
    let mut pair = Pair::new();
    let odp = pair.sim.register_odp(&pair.a.context, LENGTH, 0, Access::ALL).unwrap();
    odp.map(0..odp.pages(), PageRights::ALL);
    odp.mr.memory.write(0, &pattern(1, LENGTH));
    pair.split();
    pair.post_list(request(1, Op::WRITE, pair.b.mr.sge(0, LENGTH)), &[odp.mr.sge(0, LENGTH)]);
    pair.run(A);
    // The old pages get other bytes.
    pair.sim.evict(&odp, 0..odp.pages()).unwrap();
    assert_eq!(pair.settle(), [(1, OK)]);
    assert!(pair.b.mr.memory.read(0, LENGTH) == pattern(1, LENGTH));
}

#[test]
fn a_receiver_that_does_not_run_holds_the_sender_and_costs_no_retry() {
    let mut pair = Pair::with(settings(|it| (it.timeout, it.retry) = (1, 0)));
    pair.split();
    pair.post(1, Op::WRITE, 0, MR_BYTES);
    // The ACK timeout is 8 µs, and each pass takes one.
    (0..100).for_each(|_| _ = pair.sim.step_section(A));
    assert_eq!(pair.sim.counters(B).port.packets_received.get(), 2 + 4 * 32);
    assert_eq!(pair.after(Duration::from_millis(1)), [(1, OK)]);
    assert_eq!(pair.sim.counters(A).transport.timeouts.get(), 0);
}

#[test]
fn acks_that_overflow_a_queue_all_arrive() {
    for joins in [false, true] {
        let mut pair = Pair::new();
        let mut ends: Vec<_> =
            (0..20).map(|_| connected_ends(&mut pair.sim, [A, B], Settings::default())).collect();
        pair.sim.fabric.meter(true);
        for is_split in [false, true] {
            if is_split {
                pair.sim.split(&[A, B]);
            }
            for (a, b) in &mut ends {
                a.post(&mut pair.sim, request(1, Op::WRITE, b.mr.sge(0, 8)), &[a.mr.sge(0, 8)]);
            }
            if is_split && joins {
                pair.sim.step_section(A);
                pair.run(B);
                pair.sim.whole();
            }
            pair.sim.settle();
            assert!(ends.iter_mut().all(|(a, _)| a.outcomes() == [(1, OK)]));
        }
    }
}

#[test]
fn every_counter_is_as_on_one_thread() {
    for link_layer in [LinkLayer::INFINIBAND, LinkLayer::ETHERNET] {
        let [whole, split] = [false, true].map(|is_split| {
            let mut sim = Sim::new(2, Config { link_layer, ..Config::default() }).unwrap();
            let (a, b) = connected_ends(&mut sim, [A, B], Settings::default());
            let mut pair = Pair { sim, a, b };
            pair.split();
            if !is_split {
                pair.sim.whole();
            }
            for (id, opcode) in [(1, Op::WRITE), (2, Op::READ), (3, Op::FETCH_ADD)] {
                pair.post(id, opcode, 0, if opcode.is_atomic() { 8 } else { 8 * MTU });
                assert_eq!(pair.settle(), [(id, OK)]);
            }
            assert_eq!(pair.sim.section_passes() >= 9, is_split);
            let ports = [A, B]
                .map(|node| format!("{:?}", pair.sim.whole().slot(node).0.node().port(1).counters));
            (ports, serde_json::to_value(pair.sim.whole().stats()).unwrap())
        });
        assert_eq!(whole, split);
    }
}

#[test]
fn a_new_route_and_an_error_are_left_to_the_whole_fabric() {
    let mut pair = Pair::new();
    pair.post(0, Op::WRITE, 0, 8);
    pair.settle();
    pair.sim.split(&[A, B]);
    pair.post(1, Op::WRITE, 0, LENGTH);
    assert_eq!(pair.settle(), [(1, OK)]);

    pair.split();
    let target = Sge { key: Mkey(0x7700), ..pair.b.mr.sge(0, 8) };
    pair.post_list(request(2, Op::WRITE, target), &[pair.a.mr.sge(0, 8)]);
    assert_eq!(pair.settle(), [(2, S::REMOTE_ACCESS)]);
    assert_eq!(pair.states(), [QpState::ERROR; 2]);
    assert!(pair.last_error(A).contains("there is no rkey 0x7700"), "{}", pair.last_error(A));
}

#[test]
fn a_fabric_whose_packets_are_watched_stays_whole() {
    let mut pair = Pair::new();
    assert!(pair.sim.fabric.can_split());
    pair.inject("drop=1%");
    assert!(!pair.sim.fabric.can_split());
    pair.sim.fabric.clear_rules();
    assert!(pair.sim.fabric.can_split());
    pair.tap(|_, _| Verdict::Pass);
    assert!(!pair.sim.fabric.can_split());
}
