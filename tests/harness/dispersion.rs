//! Packets that are spread over the two spines of the fat tree.

use vhca_abi::wqe::SendOpcode as Op;
use vhca_fabric::{Addressing, Dispersion, Topology};
use vhca_hca::CacheSize;
use vhca_sim::{Settings, Sim};

use crate::{pair::*, topologies::FAT_TREE};

/// Moves data in every way. Returns the packets sent to each spine, and those out of order.
fn exercise(text: &str, dispersion: Option<Dispersion>) -> ([u64; 2], u64) {
    let mut topology = Topology::parse(text.as_bytes()).unwrap();
    topology.dispersion = dispersion;
    let mut sim = Sim::with_topology(&topology, Addressing::Preset, CacheSize::default()).unwrap();
    let (a, b) = connected_ends(&mut sim, [0, 1], Settings::default());
    let mut pair = Pair { sim, a, b };
    for (seed, length) in [1, MTU, MTU + 1, 2 * MTU + 1, 100 * MTU + 7].into_iter().enumerate() {
        for opcode in [Op::WRITE, Op::SEND, Op::READ] {
            let mut ends = [pair.a.mr.memory.clone(), pair.b.mr.memory.clone()];
            if opcode == Op::READ {
                ends.reverse();
            } else if opcode == Op::SEND {
                pair.post_recv(7, 0, length);
            }
            ends[0].write(0, &pattern(seed, length));
            ends[1].write(0, &vec![0; length]);
            pair.post(1, opcode, 0, length);
            assert_eq!(pair.after(30 * LONG), [(1, OK)], "{opcode:?} of {length}, {dispersion:?}");
            assert_eq!(ends[1].read(0, length), pattern(seed, length));
            assert_eq!(pair.b.outcomes().len(), usize::from(opcode == Op::SEND));
        }
    }
    let stats = pair.sim.fabric.stats();
    // Over uneven links even a resent packet is overtaken, and no second NAK may follow the first.
    assert!(
        text != FAT_TREE || stats.hcas[0].counters.transport.timeouts.get() == 0,
        "{dispersion:?}"
    );

    let uplinks = [2, 3].map(|port| stats.switches[0].links[port].packets);
    (uplinks, stats.hcas[1].counters.dropped.out_of_sequence.get())
}

#[test]
fn without_dispersion_one_path_carries_all_in_order() {
    let (uplinks, out_of_order) = exercise(FAT_TREE, None);
    assert_eq!((uplinks[0].min(uplinks[1]), out_of_order), (0, 0));
}

#[test]
fn equal_paths_share_the_load_and_a_short_packet_overtakes() {
    for policy in [Dispersion::RoundRobin, Dispersion::QueueLength] {
        let ([first, second], out_of_order) = exercise(FAT_TREE, Some(policy));
        assert!(first.abs_diff(second) < first / 10 && out_of_order > 0, "{first} {second}");
    }
}

#[test]
fn only_the_queue_length_spares_a_slow_link() {
    let uneven = FAT_TREE.replace("\"spine0:1\"", "\"spine0:1\", width = '1X', speed = 'SDR'");
    let ([slow, fast], _) = exercise(&uneven, Some(Dispersion::RoundRobin));
    assert!(slow.abs_diff(fast) <= 1);
    let ([slow, fast], _) = exercise(&uneven, Some(Dispersion::QueueLength));
    assert!(0 < slow && 2 * slow < fast, "{slow} {fast}");
}
