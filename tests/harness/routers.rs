//! Subnets that routers join.

use vhca_abi::{
    cqe::CqeStatus,
    ids::Lid,
    qp::{Path, QpAttributes, QpState, Transport},
    queue::{Segment, SendRequest},
    wqe::SendOpcode,
};
use vhca_fabric::{Addressing, Topology};
use vhca_sim::{Settings, Sim};

use crate::{datagrams::datagram, manager::*, pace::paced, pair::*, topologies::fabric};

/// Three subnets in a row, and a second router between the last two.
const CHAIN: &str = r#"version = 1
hca = [{ name = "node0", node = 0 }, { name = "node1", node = 1 }]
switch = [{ name = "west", ports = 2, prefix = "0xfec0000000000002" }, { name = "middle", ports = 3 }, { name = "east", ports = 3 }]
router = [{ name = "r0" }, { name = "r1" }, { name = "r2" }]
link = [
    { from = "node0", to = "west" }, { from = "node1", to = "east" },
    { from = "r0", to = "west" }, { from = "r0", to = "middle" },
    { from = "r1", to = "middle" }, { from = "r1", to = "east" },
    { from = "r2", to = "middle" }, { from = "r2", to = "east" },
]"#;
/// Each node's router. The requests arrive from r1, and the answers leave by r2.
const GATEWAYS: [Lid; 2] = [Lid(6), Lid(11)];

fn path_from(sim: &mut Sim, node: usize) -> Path {
    let gid = sim.fabric.slot(1 - node).0.node().port(1).gid().0;
    Path { lid: GATEWAYS[node], gid, global: 1, hop_limit: 3, ..Path::default() }
}

fn routed_pair(mut sim: Sim, change: impl Fn(&mut Path)) -> Pair {
    let ends = [0, 1].map(|node| End::new(&mut sim, node));
    for node in [0, 1] {
        let mut path = path_from(&mut sim, node);
        change(&mut path);
        let attributes =
            QpAttributes { path, remote_qp: ends[1 - node].qp.number, ..Settings::default().0 };
        sim.bring_up(&ends[node].qp, attributes, QpState::RTS).unwrap();
    }
    let [a, b] = ends;
    Pair { sim, a, b }
}

#[test]
fn rc_crosses_routers_with_or_without_a_pace_and_a_bad_cable_beyond_them_is_blamed() {
    for sim in [fabric(CHAIN, Addressing::Preset), paced(CHAIN)] {
        let mut pair = routed_pair(sim, |_| ());
        pair.inject("corrupt=1%,link=r1:2,to=node1");
        pair.a.stream_to(&mut pair.sim, &pair.b, 4);
        pair.sim.run_for(10 * LONG);
        pair.a.assert_streamed(&pair.b, 4);
        assert_eq!(error_names(&pair.sim), ["east:2 PortRcvErrors"]);
    }
}

#[test]
fn a_datagram_arrives_from_the_last_router_with_its_senders_gid() {
    let mut sim = fabric(CHAIN, Addressing::Preset);
    let [mut a, mut b] = [0, 1].map(|node| End::of(Transport::UD, &mut sim, node));
    for end in [&a, &b] {
        sim.connect(&end.qp, &end.qp, Settings::default(), QpState::RTS).unwrap();
    }
    sim.post_recv(&mut b.qp, 7, &[b.mr.sge(0, 100)]).unwrap();
    let request = SendRequest {
        segment: Segment::Datagram(path_from(&mut sim, 0)),
        ..datagram(&mut sim, 1, &b)
    };
    a.post(&mut sim, request, &[]);
    sim.settle();
    assert_eq!(b.cq.drain()[0].cqe.source_lid, Lid(9));
    let grh = b.mr.memory.read(0, 40);
    let hop_limit = grh[7];
    assert_eq!(
        (hop_limit, &grh[8..16], &grh[24..32]),
        (1, &[0xfe, 0xc0, 0, 0, 0, 0, 0, 2][..], &[0xfe, 0xc0, 0, 0, 0, 0, 0, 1][..])
    );
}

#[test]
fn a_packet_that_no_router_may_forward_is_explained() {
    type Change = fn(&mut Path);
    let cases: [(Change, &str); 3] = [
        (|path| path.hop_limit = 2, "the GRH's hop limit ran out at the router `r1`"),
        (|path| path.global = 0, "the router `r0` forwards only packets with a GRH"),
        (|path| path.gid[7] = 9, "the router `r0` has no route to the DGID"),
    ];
    for (change, cause) in cases {
        let mut pair = routed_pair(fabric(CHAIN, Addressing::Preset), change);
        pair.post(1, SendOpcode::WRITE, 0, 8);
        assert_eq!(pair.after(LONG), [(1, CqeStatus::RETRY_EXCEEDED)]);
        assert!(pair.last_error(0).ends_with(cause), "{}", pair.last_error(0));
    }
}

#[test]
fn each_subnet_has_one_prefix_and_one_manager() {
    let read = |text: &str| Topology::parse(text.as_bytes()).map_err(|error| error.to_string());
    let topology = read(CHAIN).unwrap();
    assert!([0, 1].iter().all(|&node| topology.attachment(node).unwrap().is_manager));
    assert_eq!((topology.out_of_reach(), topology.unmanaged_member()), (None, Some("middle")));
    let with = |prefix| {
        read(&CHAIN.replace("\"east\", ports", &format!("\"east\", prefix = '{prefix}', ports")))
            .unwrap_err()
    };
    assert_eq!(
        with("0xfec0000000000002"),
        "line 3: the switch `east`: another subnet has its prefix"
    );
    assert!(with("0xfe80000000000000").ends_with("no router forwards to the link-local prefix"));
}
