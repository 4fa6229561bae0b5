//! An Ethernet port obeys what its driver says of its netdev: the state, the MTU and the addresses.

use std::net::Ipv6Addr;

use vhca_abi::{
    command::{Attach, PortState, QueryDevice, QueryPort, SetGid, SetNetdev, Status},
    cqe::CqeStatus,
    event::EventKind,
    ids::{Lid, Mac, QpNumber},
    limits::NO_VLAN,
    qp::{Path, QpAttributes, QpState, Transport},
    queue::{Segment, SendRequest},
    wqe::SendOpcode as Op,
};
use vhca_fabric::Lan;
use vhca_sim::{Settings, Sim};
use vhca_wire::{Headers, mac_of};

use crate::{
    datagrams::datagram,
    pair::*,
    roce::{Side, capture, ends, frames_for, roce},
};

const UP: SetNetdev =
    SetNetdev { port: 1, mac: Mac([0; 6]), up: 1, mtu: 5, ip_mtu: 0, reserved: 0 };
const DOWN: SetNetdev = SetNetdev { up: 0, ..UP };
/// Its MTU is 512 bytes, which is half of the default path MTU.
const NARROW: SetNetdev = SetNetdev { mtu: 2, ..UP };
const OTHER_MAC: Mac = Mac([2, 0, 0, 0, 0, 9]);
const LOST: CqeStatus = CqeStatus::RETRY_EXCEEDED;

fn write(pair: &mut Pair, length: usize) -> CqeStatus {
    pair.a.mr.memory.write(0, &pattern(1, length));
    pair.b.mr.memory.write(0, &vec![0; length]);
    pair.post(1, Op::WRITE, 0, length);
    let status = pair.after(LONG)[0].1;
    let expected = if status == OK { pattern(1, length) } else { vec![0; length] };
    assert!(pair.b.mr.memory.read(0, length) == expected, "{status:?}");
    status
}

/// Returns the sender's status, and whether the datagram has arrived.
fn send(pair: &mut Pair, path: Path, target: QpNumber, length: usize) -> (CqeStatus, bool) {
    pair.post_recv(1, 0, 8192);
    let usual = datagram(&mut pair.sim, 2, &pair.b);
    let request = SendRequest { segment: Segment::Datagram(path), target: target.0, ..usual };
    pair.post_list(request, &[pair.a.mr.sge(0, length)]);
    (pair.settle()[0].1, !pair.b.outcomes().is_empty())
}

/// Attaches `b` to a group, and returns the path to that.
fn join_group(pair: &mut Pair) -> Path {
    let gid = "::ffff:239.1.1.1".parse::<Ipv6Addr>().unwrap().octets();
    pair.sim.command(1, &Attach { gid, qp: pair.b.qp.number, ..Attach::default() }).unwrap();
    Path { gid, ..Path::default() }.through(Mac([1, 0, 0x5e, 1, 1, 1]))
}

#[test]
fn a_port_that_is_down_neither_sends_nor_receives() {
    for node in 0..2 {
        let mut pair = ends(Transport::RC);
        let frames = capture(&mut pair.sim);
        pair.sim.command(node, &DOWN).unwrap();
        assert_eq!(write(&mut pair, 8), LOST);
        assert_eq!(frames.lock().unwrap().is_empty(), node == 0);
        let error = pair.last_error(0);
        assert!(error.contains(&format!("the netdev of node{node}:1 is down")), "{error}");

        pair.sim.command(node, &UP).unwrap();
        pair.connect();
        assert_eq!(write(&mut pair, 8), OK);
    }
}

#[test]
fn a_port_that_is_down_carries_no_multicast_and_no_loopback() {
    for node in 0..2 {
        let mut pair = ends(Transport::UD);
        let group = join_group(&mut pair);
        pair.sim.command(node, &DOWN).unwrap();
        assert_eq!(send(&mut pair, group, QpNumber::MULTICAST, 8), (OK, false));
    }
    let stops: [fn(&mut Pair); 2] =
        [|pair| pair.sim.command(0, &DOWN).unwrap(), |pair| pair.inject("link-down=node0")];
    for stop in stops {
        let mut sim = Sim::new(2, roce()).unwrap();
        let (a, b) = connected_ends(&mut sim, [0, 0], Settings::default());
        let mut pair = Pair { sim, a, b };
        stop(&mut pair);
        pair.sim.step();
        assert_eq!(write(&mut pair, 8), LOST);
    }
}

#[test]
fn a_port_that_is_down_exchanges_nothing_with_a_foreign_device() {
    let [mut a, mut b] = Side::both();
    a.end.stream_to(&mut a.sim, &b.end, 1);
    b.sim.command(0, &DOWN).unwrap();
    assert!(a.pass_to(&mut b) > 0);
    assert_eq!((b.pass_to(&mut a), b.end.word(0)), (0, 0));
    a.sim.command(0, &DOWN).unwrap();
    a.sim.run_for(LONG);
    assert_eq!(a.pass_to(&mut b), 0);
}

#[test]
fn the_port_is_active_only_with_both_its_link_and_its_netdev() {
    let mut pair = ends(Transport::RC);
    let mut after = |change: fn(&mut Pair)| {
        change(&mut pair);
        pair.sim.settle();
        let events: Vec<_> = pair.sim.take_events(0).iter().map(|event| event.0).collect();
        (pair.sim.command(0, &QueryPort { port: 1, reserved: 0 }).unwrap().state, events)
    };
    let down = |pair: &mut Pair| pair.sim.command(0, &DOWN).unwrap();
    let up = |pair: &mut Pair| pair.sim.command(0, &UP).unwrap();
    assert_eq!(after(down), (PortState::DOWN, vec![EventKind::PORT_DOWN]));
    assert_eq!(after(|pair| pair.inject("link-down=node0")), (PortState::DOWN, vec![]));
    assert_eq!(after(up), (PortState::DOWN, vec![]));
    assert_eq!(after(down), (PortState::DOWN, vec![]));
    assert_eq!(after(|pair| pair.inject("link-up=node0")), (PortState::DOWN, vec![]));
    assert_eq!(after(up), (PortState::ACTIVE, vec![EventKind::PORT_ACTIVE]));
}

#[test]
fn a_packet_longer_than_the_mtu_of_either_port_is_lost() {
    for node in 0..2 {
        let mut pair = ends(Transport::RC);
        pair.sim.command(node, &NARROW).unwrap();
        assert_eq!(pair.sim.command(node, &QueryPort { port: 1, reserved: 0 }).unwrap().mtu, 2);
        assert_eq!(write(&mut pair, 512), OK);
        assert_eq!(write(&mut pair, 513), LOST);
        let error = pair.last_error(0);
        assert!(error.contains(&format!("the active MTU of node{node}:1 is 512")), "{error}");

        // The short one is in the same batch of packets as the long one.
        pair.connect();
        pair.post(1, Op::WRITE, 0, 8);
        pair.post(2, Op::WRITE, 0, MTU);
        assert_eq!(pair.after(LONG), [(1, OK), (2, LOST)]);
        pair.connect();
        pair.post(3, Op::READ, 0, MTU);
        assert_eq!(pair.after(LONG), [(3, LOST)]);
    }
}

#[test]
fn a_datagram_must_fit_the_mtu_of_both_ports() {
    for (node, status) in [(0, CqeStatus::LOCAL_LENGTH), (1, OK)] {
        for is_multicast in [false, true] {
            let mut pair = ends(Transport::UD);
            let (path, target) = if is_multicast {
                (join_group(&mut pair), QpNumber::MULTICAST)
            } else {
                (pair.sim.path_to(Lid(2), Path::default()), pair.b.qp.number)
            };
            pair.sim.command(node, &NARROW).unwrap();
            assert_eq!(send(&mut pair, path, target, 512), (OK, true));
            assert_eq!(send(&mut pair, path, target, 513), (status, false));
        }
    }
}

/// Connects `end` to `peer` on `node`, by way of `mac`.
fn connect_through(sim: &mut Sim, end: &End, peer: QpNumber, node: u16, mac: Mac) {
    let Settings(usual) = Settings::default();
    let path = sim.path_to(Lid(node + 1), usual.path).through(mac);
    enter(sim, &end.qp, QpState::RESET);
    sim.bring_up(&end.qp, QpAttributes { path, remote_qp: peer, ..usual }, QpState::RTS).unwrap();
}

#[test]
fn a_port_sends_and_receives_with_its_netdevs_address_alone() {
    let readdressed = SetNetdev { mac: OTHER_MAC, ..UP };
    let mut pair = ends(Transport::RC);
    pair.sim.command(1, &readdressed).unwrap();
    assert_eq!(write(&mut pair, 8), LOST);

    let mut pair = ends(Transport::RC);
    let plug = pair.sim.fabric.plug(Lan::Data, Box::new(|| {}));
    let frames = capture(&mut pair.sim);
    pair.sim.command(1, &readdressed).unwrap();
    connect_through(&mut pair.sim, &pair.a, pair.b.qp.number, 1, OTHER_MAC);
    assert_eq!(write(&mut pair, 8), OK);
    let ack = Headers::decode_frame(&frames.lock().unwrap()[1].bytes).unwrap().0;
    assert_eq!(ack.ethernet().unwrap().source, OTHER_MAC);
    assert!(frames_for(&mut pair.sim, plug).is_empty());
    let port = pair.sim.command(1, &QueryPort { port: 1, reserved: 0 }).unwrap();
    assert_eq!(port.mac, mac_of(Lid(2)));
}

#[test]
fn a_removed_gid_neither_sends_nor_receives() {
    for node in 0..2 {
        let mut pair = ends(Transport::RC);
        let frames = capture(&mut pair.sim);
        pair.sim.command(node, &SetGid { port: 1, ..SetGid::default() }).unwrap();
        assert_eq!(write(&mut pair, 8), LOST);
        assert_eq!(frames.lock().unwrap().is_empty(), node == 0);
    }
}

#[test]
fn multicast_reaches_only_the_ports_that_are_on_its_vlan() {
    let mut pair = ends(Transport::UD);
    let group = Path { gid_index: 1, ..join_group(&mut pair) };
    let entry = |node: u8, vlan| {
        let gid = std::net::Ipv4Addr::new(192, 0, 2, node).to_ipv6_mapped().octets();
        SetGid { gid, port: 1, index: 1, vlan, ..SetGid::default() }
    };
    pair.sim.command(0, &entry(0, 7)).unwrap();
    for (vlan, arrives) in [(7, true), (8, false), (NO_VLAN, false)] {
        pair.sim.command(1, &entry(1, vlan)).unwrap();
        assert_eq!(send(&mut pair, group, QpNumber::MULTICAST, 8), (OK, arrives), "{vlan}");
    }
}

#[test]
fn a_reset_forgets_the_netdev_so_that_a_driver_need_not_know_the_command() {
    let mut sim = Sim::new(2, roce()).unwrap();
    sim.command(1, &SetNetdev { mac: OTHER_MAC, up: 0, ..NARROW }).unwrap();
    sim.probe(1).unwrap();
    let (a, b) = connected_ends(&mut sim, [0, 1], Settings::default());
    assert_eq!(write(&mut Pair { sim, a, b }, MTU), OK);
}

#[test]
fn a_bad_netdev_is_refused() {
    let mut sim = Sim::new(1, roce()).unwrap();
    for bad in [
        SetNetdev { up: 2, ..UP },
        SetNetdev { mtu: 0, ..UP },
        SetNetdev { mtu: 6, ..UP },
        SetNetdev { mac: Mac([1, 0, 0, 0, 0, 0]), ..UP },
        SetNetdev { reserved: 1, ..UP },
    ] {
        assert_eq!(sim.command(0, &bad), Err(Status::BAD_PARAMETER), "{bad:?}");
    }
    assert_eq!(sim.command(0, &SetNetdev { port: 2, ..UP }), Err(Status::NO_SUCH_OBJECT));
    assert_eq!(Pair::new().sim.command(0, &UP), Err(Status::BAD_OPCODE));
}

#[test]
fn the_device_reports_the_lengths_of_its_ports_tables() {
    for (mut sim, lengths) in [(Pair::new().sim, (8, 32)), (ends(Transport::RC).sim, (64, 1))] {
        let info = sim.command(0, &QueryDevice::default()).unwrap();
        assert_eq!((info.gids, info.pkeys), lengths);
    }
}

/// Connects the pair through a second entry of each GID table, which `change` completes.
fn connect_by_second_gids(pair: &mut Pair, change: impl Fn(u8, SetGid) -> SetGid) {
    let entries = [0, 1].map(|node| {
        let gid = std::net::Ipv4Addr::new(192, 0, 2, node).to_ipv6_mapped().octets();
        change(node, SetGid { gid, port: 1, index: 1, vlan: NO_VLAN, ..SetGid::default() })
    });
    let numbers = [pair.a.qp.number, pair.b.qp.number];
    for (node, end) in [&mut pair.a, &mut pair.b].into_iter().enumerate() {
        pair.sim.command(node, &entries[node]).unwrap();
        let peer = entries[1 - node];
        let mac = Some(peer.mac)
            .filter(|&mac| mac != Mac::default())
            .unwrap_or(mac_of(Lid(2 - node as u16)));
        let path =
            Path { gid: peer.gid, gid_index: 1, hop_limit: 1, ..Path::default() }.through(mac);
        enter(&mut pair.sim, &end.qp, QpState::RESET);
        end.qp.enter(QpState::RESET, &mut end.cq);
        let attributes =
            QpAttributes { path, remote_qp: numbers[1 - node], ..Settings::default().0 };
        pair.sim.bring_up(&end.qp, attributes, QpState::RTS).unwrap();
    }
}

#[test]
fn a_macvlans_gid_sends_and_receives_with_its_own_address() {
    let mut pair = ends(Transport::RC);
    connect_by_second_gids(&mut pair, |node, it| SetGid {
        mac: [it.mac, OTHER_MAC][usize::from(node)],
        ..it
    });
    let seen = pair.tap(|_, _| vhca_fabric::Verdict::Pass);
    assert_eq!(write(&mut pair, 8), OK);
    let frames: Vec<_> =
        seen.lock().unwrap().iter().map(|headers| headers.ethernet().unwrap()).collect();
    assert_eq!((frames[0].destination, frames[1].source), (OTHER_MAC, OTHER_MAC));
}

#[test]
fn roce_v1_has_a_grh_in_its_frame_and_reaches_only_a_gid_of_that_version() {
    let mut pair = ends(Transport::RC);
    connect_by_second_gids(&mut pair, |_, entry| SetGid { is_v1: 1, ..entry });
    let seen = pair.tap(|_, _| vhca_fabric::Verdict::Pass);
    assert_eq!(write(&mut pair, 8), OK);
    let headers = seen.lock().unwrap()[0];
    let mut frame = headers.encode(&[5; 8]);
    assert_eq!(
        (&frame[12..14], frame[20], frame.len()),
        (&[0x89, 0x15][..], 0x1b, 14 + 40 + 12 + 16 + 8 + 4)
    );
    assert_eq!(Headers::decode_frame(&frame).unwrap(), (headers, &[5; 8][..]));
    frame[85] ^= 1;
    assert!(Headers::decode_frame(&frame).is_err());

    connect_by_second_gids(&mut pair, |node, entry| SetGid { is_v1: node, ..entry });
    assert_eq!(write(&mut pair, 8), LOST);
}
