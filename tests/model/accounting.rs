//! PCIe traffic, counted on the real device path.

use vhca_abi::{
    qp::Transport,
    queue::SendRequest,
    wqe::{SendFlags, SendOpcode},
};
use vhca_hca::{Config, PcieHeaders, QpCounters, Traffic};
use vhca_sim::{Settings, Sim};

use crate::pair::*;

/// What `work` costs one node, once the fabric has settled.
fn cost(pair: &mut Pair, node: usize, work: impl FnOnce(&mut Pair)) -> Traffic {
    let before = pair.sim.fabric.stats().hcas[node].pcie;
    work(pair);
    pair.settle();
    let after = pair.sim.fabric.stats().hcas[node].pcie;
    Traffic {
        mmio_writes: after.mmio_writes - before.mmio_writes,
        dma_reads: after.dma_reads - before.dma_reads,
        dma_writes: after.dma_writes - before.dma_writes,
        bytes_to_device: after.bytes_to_device - before.bytes_to_device,
        bytes_to_host: after.bytes_to_host - before.bytes_to_host,
    }
}

/// A header of 36 bytes and 29 inline ones.
fn post_65_bytes(pair: &mut Pair) {
    let write = request(0, SendOpcode::WRITE, pair.b.mr.sge(0, 0));
    let write = SendRequest { flags: SendFlags::NONE, ..write };
    pair.a.qp.send.post_inline(&write, [&[1; 29][..]].into_iter()).unwrap();
}

fn warm_pair(config: Config) -> Pair {
    let mut sim = Sim::new(2, config).unwrap();
    let (a, b) = connected_ends(&mut sim, [0, 1], Settings::default());
    let mut pair = Pair { sim, a, b };
    // Only a batch is fetched, and so has its queue's MTT cached.
    (0..2).for_each(|_| post_65_bytes(&mut pair));
    pair.post(1, SendOpcode::WRITE, 0, 8);
    assert_eq!(pair.settle(), [(1, OK)]);
    pair
}

fn ten_by_doorbell(pair: &mut Pair) {
    (0..10).for_each(|_| post_65_bytes(pair));
    pair.sim.ring(&mut pair.a.qp).unwrap();
}

#[test]
fn ten_wqes_of_65_bytes_cost_1800_by_mmio_and_1534_by_doorbell() {
    let by_mmio = cost(&mut warm_pair(Config::default()), 0, |pair| {
        for _ in 0..10 {
            post_65_bytes(pair);
            pair.sim.ring(&mut pair.a.qp).unwrap();
            pair.settle();
        }
    });
    assert_eq!(by_mmio, Traffic { mmio_writes: 20, bytes_to_device: 1800, ..Traffic::default() });

    // In the small cache the batch's slots run past the last one.
    for wqe_lines in [4096, 32] {
        let mut config = Config::default();
        config.caches.wqe_lines = wqe_lines;
        let mut pair = warm_pair(config);
        for _ in 0..2 {
            let expected = Traffic {
                mmio_writes: 1,
                dma_reads: 1,
                dma_writes: 0,
                bytes_to_device: 1534,
                bytes_to_host: 26,
            };
            assert_eq!(cost(&mut pair, 0, ten_by_doorbell), expected);
        }
    }
}

#[test]
fn pcie_2_has_shorter_headers() {
    let config = Config { pcie: PcieHeaders::of_generation(2), ..Config::default() };
    assert_eq!(
        cost(&mut warm_pair(config), 0, ten_by_doorbell).bytes_to_device,
        32 + 1280 + 10 * 20
    );
}

#[test]
fn a_long_transfer_has_a_header_for_each_of_its_packets() {
    let write = |pair: &mut Pair| pair.post(2, SendOpcode::WRITE, 0, 1000);
    let requester = cost(&mut warm_pair(Config::default()), 0, write);
    assert_eq!((requester.bytes_to_device, requester.bytes_to_host), (90 + 1000 + 8 * 22, 26 + 90));
    let responder = cost(&mut warm_pair(Config::default()), 1, write);
    assert_eq!((responder.bytes_to_device, responder.bytes_to_host), (0, 1000 + 4 * 26));
}

#[test]
fn a_receive_costs_two_writes_or_one_without_a_payload() {
    for (length, writes) in [(0, 1), (8, 2)] {
        let mut pair = Pair::of(Transport::UC);
        pair.post_recv(1, 0, 8);
        pair.sim.step();
        assert_eq!(
            cost(&mut pair, 1, |pair| pair.post(2, SendOpcode::SEND, 0, length)).dma_writes,
            writes
        );
    }
}

#[test]
fn each_qp_is_charged_with_its_own_work_and_together_they_have_it_all() {
    let mut pair = Pair::build(1, 2, Settings::default());
    let (mut other, peer) = connected_ends(&mut pair.sim, [0, 0], Settings::default());
    let before = pair.sim.fabric.stats().hcas[0].counters.clone();
    pair.sim.fabric.envs()[0].attach(QpCounters::default());
    for id in 0..5 {
        pair.post(id, SendOpcode::WRITE, 0, 70_000);
        let target = other.mr.sge(0, 3000);
        other.post(&mut pair.sim, request(id, SendOpcode::READ, peer.mr.sge(0, 0)), &[target]);
    }
    pair.settle();

    let hca = &pair.sim.fabric.stats().hcas[0];
    let payload = hca.qps.iter().map(|qp| {
        let dma = &qp.activity.dma;
        (qp.qp, dma.payload.read_bytes.get(), dma.payload.write_bytes.get(), dma.cqe.writes.get())
    });
    let [a, b, c, d] = [&pair.a, &pair.b, &other, &peer].map(|end| end.qp.number.0);
    assert_eq!(
        payload.collect::<Vec<_>>(),
        [(a, 350_000, 0, 5), (b, 0, 350_000, 0), (c, 0, 15_000, 5), (d, 15_000, 0, 0)]
    );
    let misses: u64 = hca.qps.iter().map(|qp| qp.activity.caches.qp.misses.get()).sum();
    assert!(misses > 0);
    assert_eq!(misses, hca.counters.caches.qp.misses.get() - before.caches.qp.misses.get());
}
