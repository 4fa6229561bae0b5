//! Bad cables and the counters that blame them, link training, and partitions in switches.

use std::time::Duration;

use vhca_abi::{
    command::{ProcessMad, QueryPort},
    cqe::CqeStatus,
    mad::MAD_BYTES,
    wqe::SendOpcode,
};
use vhca_sim::{Settings, Sim};

use crate::{
    manager::*,
    pair::*,
    topologies::{FAT_TREE, pair_on},
};

/// The LIDs of the fat tree's leaves. Both nodes' packets go by way of spine1.
const LEAF0: u16 = 5;
const LEAF1: u16 = 6;

fn fat_tree() -> Pair {
    pair_on(FAT_TREE, Settings::default())
}

fn stream(pair: &mut Pair) {
    pair.a.stream_to(&mut pair.sim, &pair.b, 4);
    pair.sim.run_for(10 * LONG);
    pair.a.assert_streamed(&pair.b, 4);
}

fn rate(sim: &Sim, link: usize) -> String {
    sim.fabric.survey().links[link].rate.clone()
}

#[test]
fn a_corrupt_packet_is_counted_at_the_end_of_its_cable_and_nowhere_else() {
    for (link, blamed) in [
        (",link=leaf0:4", ["leaf0:4", "spine1:1"]),
        (",link=spine1:2", ["leaf1:4", "spine1:2"]),
        (",link=node1", ["node1:1", "leaf1:1"]),
        ("", ["leaf0:1", "leaf1:1"]),
    ] {
        let mut pair = fat_tree();
        pair.inject(&format!("corrupt=3%{link}"));
        stream(&mut pair);
        assert_eq!(error_names(&pair.sim), blamed.map(|port| format!("{port} PortRcvErrors")));
        let counted: u64 = errors(&pair.sim).iter().map(|error| error.1).sum();
        assert_eq!(counted, pair.sim.fabric.rules()[0].fired);
    }
}

#[test]
fn symbol_errors_spoil_packets_on_their_cable_alone() {
    for rate in ["2%", "2e-6", "200000/s"] {
        let mut pair = fat_tree();
        inject(&mut pair.sim, &format!("symbol-errors={rate},link=leaf0:4"));
        stream(&mut pair);
        let counters = ["SymbolErrorCounter", "PortRcvErrors"];
        let expected =
            ["leaf0:4", "spine1:1"].map(|port| counters.map(|counter| format!("{port} {counter}")));
        assert_eq!(error_names(&pair.sim), expected.concat(), "{rate}");
    }
}

#[test]
fn an_idle_cable_counts_symbol_errors_at_their_rate_until_the_rule_ends() {
    for rate in ["1e-9", "100/s"] {
        let mut sim = fat_tree().sim;
        inject(&mut sim, &format!("symbol-errors={rate},link=spine0:2,for=3s"));
        sim.run_for(Duration::from_secs(10));
        let counts: Vec<_> = errors(&sim).iter().map(|error| error.1).collect();
        assert!(matches!(counts[..], [299..=300, 299..=300]), "{counts:?}");
        assert_eq!(sim.fabric.next_own_deadline(), None);
    }
}

#[test]
fn a_run_of_bad_packets_is_an_integrity_error_with_a_trap_and_is_explained() {
    let mut pair = fat_tree();
    let mut manager = Manager::new(&mut pair.sim);
    manager.adopt(&mut pair.sim, LEAF1);
    inject(&mut pair.sim, "symbol-errors=100%,link=leaf1:4");
    pair.post(1, SendOpcode::WRITE, 0, 64 * MTU);
    assert_eq!(pair.after(LONG), [(1, CqeStatus::RETRY_EXCEEDED)]);
    assert!(pair.last_error(0).ends_with("lost, since the cable at leaf1:4 has symbol errors"));
    assert!(errors(&pair.sim).contains(&("leaf1:4 LocalLinkIntegrityErrors".into(), 8 * 64 / 16)));
    let [(129, notice)] = manager.take_traps(&mut pair.sim)[..] else { panic!() };
    assert_eq!(notice[12..15], [0, LEAF1 as u8, 4]);
}

#[test]
fn a_link_trains_down_with_a_trap_and_comes_back() {
    let mut pair = fat_tree();
    let mut manager = Manager::new(&mut pair.sim);
    manager.adopt(&mut pair.sim, LEAF1);
    for (rule, link) in
        [("", "1X EDR"), (",speed=QDR", "4X QDR"), (",width=2X,speed=FDR10", "1X QDR")]
    {
        inject(&mut pair.sim, &format!("train-down=node1{rule}"));
        assert_eq!(rate(&pair.sim, 2), link);
        assert_eq!(manager.take_traps(&mut pair.sim)[0].0, 128);
        pair.sim.fabric.clear_rules();
        assert_eq!(rate(&pair.sim, 2), "4X EDR");
    }
    stream(&mut pair);
}

#[test]
fn enabled_widths_and_speeds_take_effect_when_the_link_is_reset() {
    let [width, speed, extended_speed, reset] = [29, 35, 63, 33];
    let mut sim = fat_tree().sim;
    let mut manager = Manager::new(&mut sim);
    for (bytes, link) in [
        (&[(width, 1)][..], "1X EDR"),
        (&[(width, 255), (extended_speed, 1)], "4X FDR"),
        (&[(speed, 3), (extended_speed, 30)], "4X DDR"),
        (&[(speed, 15), (extended_speed, 31)], "4X EDR"),
        (&[(width, 8), (extended_speed, 8)], "4X EDR"),
    ] {
        let before = rate(&sim, 2);
        assert_eq!(manager.set_port(&mut sim, LEAF1, 1, bytes), 0);
        assert_eq!(rate(&sim, 2), before);
        manager.set_port(&mut sim, LEAF1, 1, &[(reset, 2 << 4)]);
        assert_eq!(rate(&sim, 2), link);
    }
}

#[test]
fn a_port_reports_xdr_and_its_lanes_to_the_driver() {
    let mut sim = pair_on(
        &FAT_TREE.replace("\"leaf0:1\"", "\"leaf0:1\", speed = 'XDR'"),
        Settings::default(),
    )
    .sim;
    let port = sim.command(0, &QueryPort { port: 1, reserved: 0 }).unwrap();
    assert_eq!((port.speed, port.extended_speed, port.vl_cap), (128, 256, 4));
}

/// Reads an attribute of node 0's PMA, having reset the counters that `select` names.
fn counters(sim: &mut Sim, attribute: u8, select: u16) -> Vec<u8> {
    let mad = sim.machine(0).contiguous(MAD_BYTES);
    mad.write(0, &[1, 4, 1, 2]);
    mad.write(17, &[attribute]);
    mad.write(65, &[&[1], &select.to_be_bytes()[..]].concat());
    sim.command(0, &ProcessMad { address: mad.address(), port: 1, reserved: 0 }).unwrap();
    mad.read(64, 192)
}

#[test]
fn counters_stop_at_their_largest_value_and_each_resets_alone() {
    let [basic, details, extended] = [0x12, 0x15, 0x1d];
    let long = |data: Vec<u8>, place: usize| {
        u64::from_be_bytes(data[place..place + 8].try_into().unwrap())
    };
    let mut pair = fat_tree();
    inject(&mut pair.sim, "symbol-errors=100000/s,link=node0,for=1s");
    stream(&mut pair);
    let sim = &mut pair.sim;
    let before = counters(sim, basic, 0);
    assert_eq!(before[4..6], [0xff; 2]);
    assert!(long(counters(sim, extended, 0), 72) > 99_000);
    let after = counters(sim, basic, 1);
    assert_eq!((&after[4..6], &after[6..]), (&[0; 2][..], &before[6..]));

    assert_eq!(counters(sim, details, 0)[4..6], before[8..10]);
    assert_eq!(counters(sim, details, 1)[4..6], [0; 2]);
    assert!(counters(sim, basic, 0)[8..10] != [0; 2]);

    let [all, unicast] = [24, 40];
    let sent = long(counters(sim, extended, 0), all);
    assert_eq!(long(counters(sim, extended, 1 << 2), unicast), sent);
    assert_eq!([all, unicast].map(|place| long(counters(sim, extended, 1 << 4), place)), [0, 0]);
}

#[test]
fn a_switch_keeps_a_packet_out_of_a_partition_and_reports_it() {
    let enforce_both_ways = (43, 0x4c);
    for (lid, entry, blamed) in [
        (LEAF0, 0x7fff_u16, Some("leaf0:1 PortRcvConstraintErrors")),
        (LEAF1, 0x8001, Some("leaf1:1 PortXmitConstraintErrors")),
        (LEAF1, 0xffff, None),
    ] {
        let mut pair = fat_tree();
        let mut manager = Manager::new(&mut pair.sim);
        manager.adopt(&mut pair.sim, lid);
        manager.set(
            &mut pair.sim,
            lid,
            PKEY_TABLE,
            1 << 16,
            &[entry.to_be_bytes(), [0x80, 2]].concat(),
        );
        pair.post(1, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.after(LONG), [(1, OK)]);
        assert_eq!(manager.set_port(&mut pair.sim, lid, 1, &[enforce_both_ways]), 0);
        pair.post(2, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.after(LONG), [(2, blamed.map_or(OK, |_| CqeStatus::RETRY_EXCEEDED))]);
        assert_eq!(error_names(&pair.sim), Vec::from_iter(blamed));
        let traps: Vec<_> =
            manager.take_traps(&mut pair.sim).iter().map(|trap| (trap.0, trap.1[60])).collect();
        assert_eq!(traps, Vec::from_iter(blamed.map(|_| (259, 1))));
        assert!(blamed.is_none() || pair.last_error(0).contains("does not admit the P_Key 0xffff"));
    }
}
