//! Paced links. The clock is virtual, so the rates are exact.

use std::time::Duration;

use vhca_abi::{
    command::Attach,
    ids::{Lid, QpNumber},
    qp::{Path, QpState, Transport},
    queue::{Segment, SendRequest},
    wqe::SendOpcode,
};
use vhca_fabric::{Addressing, Topology};
use vhca_hca::CacheSize;
use vhca_sim::{Settings, Sim};

use crate::{datagrams::datagram, manager::*, pair::*, topologies::FAT_TREE};

const RING: &str = include_str!("../../qemu-config/topologies/ring.toml");
const CLUSTER: &str = include_str!("../../qemu-config/topologies/cluster.toml");
const FACTOR: f64 = 0.001;
const SECOND: Duration = Duration::from_secs(1);

/// Five senders on `west`, and two receivers on `east`. The link between the switches is the fastest.
const DUMBBELL: &str = r#"version = 1
hca = [
    { name = "a0", node = 0 }, { name = "a1", node = 1 }, { name = "a2", node = 2 }, { name = "a3", node = 3 },
    { name = "innocent", node = 4 }, { name = "hot", node = 5 }, { name = "cold", node = 6 },
]
switch = [{ name = "west", ports = 6 }, { name = "east", ports = 3 }]
link = [
    { from = "a0", to = "west" }, { from = "a1", to = "west" }, { from = "a2", to = "west" }, { from = "a3", to = "west" },
    { from = "innocent", to = "west" }, { from = "hot", to = "east" }, { from = "cold", to = "east" },
    { from = "west", to = "east", speed = "NDR" },
]"#;
const HOT: usize = 5;
const COLD: usize = 6;
const WEST: u16 = 8;

pub fn paced(text: &str) -> Sim {
    let mut topology = Topology::parse(text.as_bytes()).unwrap();
    topology.pace = Some(FACTOR);
    Sim::with_topology(&topology, Addressing::Preset, CacheSize::default()).unwrap()
}

/// Starts more WRITEs than a second has time for.
fn flow(sim: &mut Sim, nodes: [usize; 2], service_level: u8) -> (End, End) {
    let mut settings = Settings::largest_mtu();
    settings.0.path.service_level = service_level;
    let (mut a, b) = connected_ends(sim, nodes, settings);
    a.stream_to(sim, &b, 60);
    (a, b)
}

/// The share of an EDR link that each of these ports fills in half a second, once the queues have settled.
fn shares<const N: usize>(sim: &mut Sim, ports: [&str; N]) -> [f64; N] {
    let bytes = |sim: &Sim| {
        let survey = sim.fabric.survey();
        let all = || survey.links.iter().flat_map(|link| &link.ports);
        ports.map(|name| {
            all()
                .find(|it| format!("{}:{}", survey.nodes[it.node].name, it.number) == name)
                .unwrap()
                .bytes
        })
    };
    sim.run_for(SECOND / 10);
    let before = bytes(sim);
    sim.run_for(SECOND / 2);
    let after = bytes(sim);
    std::array::from_fn(|index| (after[index] - before[index]) as f64 / (12.5e9 * FACTOR / 2.0))
}

#[track_caller]
fn assert_near<const N: usize>(got: [f64; N], wanted: [f64; N]) {
    assert!(
        got.iter().zip(wanted).all(|(got, wanted)| (got - wanted).abs() <= 0.02 * wanted + 0.002),
        "{got:?}"
    );
}

#[test]
fn one_flow_gets_the_rate_of_its_slowest_link_and_its_data_is_intact() {
    for (link, share) in [("", 1.0), (", width = '1X'", 0.25), (", speed = 'QDR'", 0.32)] {
        let mut sim = paced(&FAT_TREE.replace("\"spine1:2\"", &format!("\"spine1:2\"{link}")));
        let (mut a, b) = flow(&mut sim, [0, 1], 0);
        assert_near(shares(&mut sim, ["node0:1", "leaf1:1"]), [share; 2]);
        sim.run_for(6 * SECOND);
        a.assert_streamed(&b, 60);
        assert_eq!((sim.counters(0).transport.resent_packets.get(), errors(&sim)), (0, Vec::new()));
        assert_eq!(sim.fabric.next_own_deadline(), None);
    }
}

#[test]
fn congestion_spreads_to_an_innocent_flow_unless_that_has_a_lane_of_its_own() {
    for (service_level, innocent) in [(0, 0.25), (1, 1.0)] {
        let mut sim = paced(DUMBBELL);
        let _flows = [0, 1, 2, 3].map(|node| flow(&mut sim, [node, HOT], 0));
        let _innocent = flow(&mut sim, [4, COLD], service_level);
        let got = shares(&mut sim, ["a0:1", "a1:1", "a2:1", "a3:1", "innocent:1"]);
        assert_near(got, [0.25, 0.25, 0.25, 0.25, innocent]);
        assert_eq!(sim.counters(0).transport.resent_packets.get(), 0);
    }
}

#[test]
fn a_full_lane_holds_up_no_other_of_its_hca_and_the_qps_of_one_lane_take_turns() {
    let mut sim = paced(DUMBBELL);
    let _others = [1, 2, 3].map(|node| flow(&mut sim, [node, HOT], 0));
    let _held = flow(&mut sim, [0, HOT], 0);
    let mut free = [(); 3].map(|()| flow(&mut sim, [0, COLD], 1));
    assert_near(shares(&mut sim, ["a0:1", "east:2"]), [1.0, 0.75]);
    assert_eq!(free.each_mut().map(|flow| flow.0.outcomes().len()), [7; 3]);
}

#[test]
fn hundreds_of_qps_share_a_link_and_send_nothing_twice() {
    let mut sim = paced(FAT_TREE);
    let mut flows: Vec<_> =
        (0..400).map(|_| connected_ends(&mut sim, [0, 1], Settings::largest_mtu())).collect();
    for (a, b) in &mut flows {
        let list = [a.mr.sge(0, 32 << 10)];
        a.post(&mut sim, request(1, SendOpcode::WRITE, b.mr.sge(0, 32 << 10)), &list);
    }
    sim.run_for(2 * SECOND);
    assert!(flows.iter_mut().all(|flow| flow.0.outcomes() == [(1, OK)]));
    assert_eq!(sim.counters(0).transport.resent_packets.get(), 0);
}

#[test]
fn a_qp_that_is_stuck_on_a_lane_with_no_weight_works_again_on_another() {
    let mut sim = paced(FAT_TREE);
    Manager::new(&mut sim).set(&mut sim, 1, ARBITRATION, 1 << 16, &[0, 64]);
    let (a, b) = flow(&mut sim, [0, 1], 1);
    let mut pair = Pair { sim, a, b };
    assert_eq!(pair.after(SECOND / 5), []);
    pair.connect();
    pair.post(1, SendOpcode::WRITE, 0, 8);
    assert_eq!(pair.after(SECOND / 5), [(1, OK)]);
}

#[test]
fn a_blocked_port_counts_the_bytes_that_it_could_have_sent() {
    let mut sim = paced(DUMBBELL);
    let _flows = [0, 1, 2, 3].map(|node| flow(&mut sim, [node, HOT], 0));
    sim.run_for(SECOND);
    let ticks = [0, HOT].map(|node| sim.fabric.slot(node).0.node().port(1).counters.wait_ticks);
    assert_near(ticks.map(|ticks| 4.0 * ticks as f64 / (12.5e9 * FACTOR)), [0.75, 0.0]);
}

#[test]
fn the_managers_tables_choose_the_lanes_and_their_shares() {
    let [low, high] = [1 << 16, 3 << 16];
    let uplink = 6;
    let mut sim = paced(&DUMBBELL.replace("NDR", "EDR"));
    let mut manager = Manager::new(&mut sim);
    let _flows = [flow(&mut sim, [1, HOT], 0), flow(&mut sim, [4, COLD], 1)];
    let senders = ["a1:1", "innocent:1"];
    manager.set(&mut sim, WEST, ARBITRATION, low | uplink, &[0, 64, 1, 192]);
    assert_near(shares(&mut sim, senders), [0.25, 0.75]);

    manager.set(&mut sim, WEST, ARBITRATION, high | uplink, &[0, 64]);
    manager.set(&mut sim, WEST, ARBITRATION, low | uplink, &[1, 64]);
    let high_limit = (38, 4);
    manager.set_port(&mut sim, WEST, uplink, &[high_limit]);
    assert_near(shares(&mut sim, senders), [0.8, 0.2]);

    manager.set(&mut sim, WEST, LANE_MAP, (5 << 8) | uplink, &[0x0f]);
    assert_near(shares(&mut sim, ["a1:1", "east:2"]), [1.0, 0.0]);
    assert_eq!(error_names(&sim), ["west:6 PortXmitDiscards"]);
}

#[test]
fn a_credit_loop_deadlocks_until_the_lifetime_ends_it() {
    let ring = ["switch0:2", "switch1:2", "switch2:2", "switch3:2", "switch4:2"];
    let mut sim = paced(RING);
    inject(&mut sim, "traffic=shift,by=1,for=1s");
    assert_near(shares(&mut sim, ring), [1.0; 5]);
    sim.run_for(SECOND);

    inject(&mut sim, "traffic=shift,by=2,for=900ms");
    assert_eq!((shares(&mut sim, ring), errors(&sim)), ([0.0; 5], Vec::new()));
    sim.run_for(SECOND);
    assert!(error_names(&sim).iter().any(|name| name.ends_with(":2 PortXmitDiscards")));
    sim.run_for(60 * SECOND);
    assert_eq!(sim.fabric.next_own_deadline(), None);
}

#[test]
fn a_packet_that_only_waits_its_turn_does_not_expire() {
    let slow = CLUSTER.replace("\"leaf3:1\"", "\"leaf3:1\", width = '1X', speed = 'SDR'");
    let mut topology = Topology::parse(slow.as_bytes()).unwrap();
    topology.pace = Some(1e-5);
    let mut sim = Sim::with_topology(&topology, Addressing::Preset, CacheSize::default()).unwrap();
    inject(&mut sim, "traffic=incast,to=host12");
    sim.run_for(60 * SECOND);
    assert!(sim.fabric.survey().links[1].ports[0].waited_seconds > 50.0 * 1e-5);
    assert_eq!(errors(&sim), []);
}

#[test]
fn a_pattern_has_its_senders_its_receivers_and_its_load() {
    for (rule, wanted) in [
        ("shift,from=host01,to=host05,load=30%", [0.3, 0.0, 0.3, 0.0]),
        ("incast,from=host0?,to=node1,load=10%", [0.1, 0.1, 0.0, 0.9]),
        ("permutation,load=20%", [0.2, 0.2, 0.2, 0.0]),
        ("uniform,load=20%", [0.2, 0.2, 0.2, 0.0]),
    ] {
        let mut sim = paced(CLUSTER);
        inject(&mut sim, &format!("traffic={rule}"));
        let ports = ["host01:1", "host02:1", "leaf1:2", "leaf3:4"];
        assert_near(shares(&mut sim, ports), wanted);
        assert_eq!(sim.counters(1).port.packets_received.get(), 0);
        sim.fabric.clear_rules();
        assert_eq!(shares(&mut sim, ports), [0.0; 4]);
    }
}

#[test]
fn traffic_that_cannot_flow_is_refused() {
    let problem = |sim: Sim, rule: &str| {
        sim.fabric.check_rule(&rule.parse().unwrap()).unwrap_err().to_string()
    };
    assert!(problem(Pair::new().sim, "traffic=uniform").contains("start the cluster with --pace"));
    assert!(problem(paced(CLUSTER), "traffic=uniform,from=node0").contains("without a VM"));
    assert!(problem(paced(CLUSTER), "traffic=incast,to=leaf0").contains("`leaf0`: no HCA"));
    assert!(problem(paced(DUMBBELL), "traffic=uniform").contains("no HCA without a VM"));
}

#[test]
fn data_survives_a_bad_cable_and_a_link_that_flaps() {
    let mut sim = paced(FAT_TREE);
    inject(&mut sim, "symbol-errors=1%,link=leaf0:4,for=30s");
    inject(&mut sim, "link-down=leaf1:4,at=50ms,for=120ms,every=700ms,count=3");
    inject(&mut sim, "traffic=uniform,for=5s");
    let (mut a, b) = flow(&mut sim, [0, 1], 0);
    sim.run_for(60 * SECOND);
    a.assert_streamed(&b, 60);
    assert_eq!(sim.fabric.next_own_deadline(), None);
}

#[test]
fn a_switch_copies_multicast_and_returns_every_credit() {
    const GROUP: [u8; 16] = [0xff; 16];
    let mut sim = paced(DUMBBELL);
    Manager::new(&mut sim).set(&mut sim, WEST, MULTICAST_TABLE, 0, &[0, 0b1110]);
    let mut ends = [0, 1, 2].map(|node| End::of(Transport::UD, &mut sim, node));
    for end in &mut ends {
        sim.connect(&end.qp, &end.qp, Settings::default(), QpState::RTS).unwrap();
        let attach =
            Attach { gid: GROUP, qp: end.qp.number, lid: Lid::FIRST_MULTICAST, reserved: 0 };
        sim.command(end.context.node, &attach).unwrap();
        (0..40).for_each(|_| sim.post_recv(&mut end.qp, 7, &[end.mr.sge(0, 4200)]).unwrap());
    }
    let path = Path { lid: Lid::FIRST_MULTICAST, gid: GROUP, global: 1, ..Path::default() };
    let request = SendRequest {
        target: QpNumber::MULTICAST.0,
        segment: Segment::Datagram(path),
        ..datagram(&mut sim, 1, &ends[0])
    };
    let list = [ends[0].mr.sge(8192, 4000)];
    (0..40).for_each(|_| ends[0].post(&mut sim, request, &list));
    sim.run_for(SECOND);
    assert_eq!(
        ends.each_mut().map(|end| end.outcomes().iter().filter(|&&got| got == (7, OK)).count()),
        [40; 3]
    );
}
