//! RoCE: between our own HCAs, and as frames with a device on the Ethernet switch.

use std::{
    net::Ipv6Addr,
    sync::{Arc, Mutex},
    time::Duration,
};

use vhca_abi::{
    command::{Attach, LinkLayer, SetGid, Status},
    cqe::{CqeFlags, CqeStatus},
    ids::{Lid, Mac, QpNumber},
    limits::NO_VLAN,
    qp::{Path, QpAttributes, QpState, Transport},
    queue::{Segment, SendRequest},
    wqe::SendOpcode as Op,
};
use vhca_fabric::{Addressing, Lan, Plug, Topology};
use vhca_hca::Config;
use vhca_hca::{Event, WirePacket};
use vhca_sim::{Settings, Sim};
use vhca_wire::{Headers, mac_of};

use crate::{datagrams::datagram, pair::*, topologies::FAT_TREE};

pub fn roce() -> Config {
    Config { link_layer: LinkLayer::ETHERNET, ..Config::default() }
}

fn gid(address: &str) -> [u8; 16] {
    address.parse::<Ipv6Addr>().unwrap().octets()
}

pub fn ends(transport: Transport) -> Pair {
    let mut sim = Sim::new(2, roce()).unwrap();
    let [a, b] = [0, 1].map(|node| End::of(transport, &mut sim, node));
    let mut pair = Pair { sim, a, b };
    pair.connect();
    pair
}

pub fn capture(sim: &mut Sim) -> Arc<Mutex<Vec<WirePacket>>> {
    let all = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&all);
    sim.fabric.capture(move |event: Event<'_>| {
        if let Event::OnWire(packet) = event {
            log.lock().unwrap().push(packet.clone())
        }
    });
    all
}

/// Sends 5 bytes from `a` along `path`, with a receive at both ends.
fn send_along(pair: &mut Pair, path: Path, target: QpNumber) {
    pair.post_recv(1, 0, 100);
    pair.sim.post_recv(&mut pair.a.qp, 1, &[pair.a.mr.sge(0, 100)]).unwrap();
    let usual = datagram(&mut pair.sim, 2, &pair.b);
    let request = SendRequest { segment: Segment::Datagram(path), target: target.0, ..usual };
    pair.post_list(request, &[pair.a.mr.sge(200, 5)]);
    pair.sim.settle();
}

#[test]
fn data_crosses_a_topology_with_loops_and_is_captured_as_frames() {
    let topology = Topology::parse(FAT_TREE.as_bytes()).unwrap();
    let mut sim = Sim::with_topology(&topology, Addressing::Managed, roce()).unwrap();
    let frames = capture(&mut sim);
    let (mut a, b) = connected_ends(&mut sim, [0, 1], Settings::default());
    a.stream_to(&mut sim, &b, 2);
    sim.settle();
    a.assert_streamed(&b, 2);

    let frames = frames.lock().unwrap();
    let first = Headers::decode_frame(&frames[0].bytes).unwrap().0.ethernet().unwrap();
    assert_eq!(
        [first.source, first.destination],
        [0, 1].map(|node| topology.macs_of(node).next().unwrap())
    );
    let sent = [0, 1].map(|node| sim.counters(node).port.bytes_sent.get() as usize);
    assert_eq!(frames.iter().map(|frame| frame.bytes.len()).sum::<usize>(), sent[0] + sent[1]);
}

#[test]
fn a_datagram_needs_the_right_address_and_vlan_and_brings_its_ip_header() {
    let (four, six) = (["::ffff:192.0.2.1", "::ffff:192.0.2.2"], ["2001:db8::1", "2001:db8::2"]);
    for (addresses, vlans, arrives) in [
        (four, [NO_VLAN; 2], true),
        (four, [7, 7], true),
        (six, [7, 7], true),
        (six, [7, 8], false),
        (four, [NO_VLAN, 7], false),
        ([four[0], six[1]], [NO_VLAN; 2], false),
        (["::", six[1]], [NO_VLAN; 2], false),
    ] {
        let mut pair = ends(Transport::UD);
        let (frames, gids) = (capture(&mut pair.sim), addresses.map(gid));
        for node in 0..2 {
            pair.sim
                .command(
                    node,
                    &SetGid {
                        gid: gids[node],
                        port: 1,
                        index: 63,
                        vlan: vlans[node],
                        ..SetGid::default()
                    },
                )
                .unwrap();
        }
        let path = Path {
            gid: gids[1],
            gid_index: 63,
            hop_limit: 9,
            traffic_class: 0x68,
            service_level: 3,
            ..Path::default()
        };
        send_along(&mut pair, path.through(mac_of(Lid(2))), QpNumber(4));
        let got = pair.b.cq.drain();
        assert_eq!(got.len(), usize::from(arrives), "{addresses:?} {vlans:?}");
        let Some(cqe) = got.first().map(|got| got.cqe) else { continue };

        let is_tagged = vlans[0] != NO_VLAN;
        assert_eq!((cqe.flags.contains(CqeFlags::VLAN), cqe.source_lid), (is_tagged, Lid(0)));
        assert_eq!((cqe.vlan, cqe.service_level), if is_tagged { (7, 3) } else { (0, 0) });
        let ip_bytes = if addresses == four { 20 } else { 40 };
        let frame = &frames.lock().unwrap()[0].bytes[if is_tagged { 18 } else { 14 }..];
        assert_eq!(pair.b.mr.memory.read(40 - ip_bytes, ip_bytes), frame[..ip_bytes]);
    }
}

#[test]
fn a_group_gets_multicast_at_every_port_and_on_the_switch() {
    let mut pair = ends(Transport::UD);
    let (group, plug) = (gid("::ffff:239.1.1.1"), pair.sim.fabric.plug(Lan::Data, Box::new(|| {})));
    let attach = |gid| Attach { gid, qp: QpNumber(4), lid: Lid(0), reserved: 0 };
    assert_eq!(pair.sim.command(0, &attach(gid("::ffff:192.0.2.1"))), Err(Status::BAD_PARAMETER));
    (0..2).for_each(|node| pair.sim.command(node, &attach(group)).unwrap());
    send_along(
        &mut pair,
        Path { gid: group, ..Path::default() }.through(Mac([1, 0, 0x5e, 1, 1, 1])),
        QpNumber::MULTICAST,
    );
    assert_eq!((pair.a.outcomes(), pair.b.outcomes()), (vec![(1, OK), (2, OK)], vec![(1, OK)]));
    assert_eq!(frames_for(&mut pair.sim, plug).len(), 1);
}

#[test]
fn a_path_for_the_other_kind_of_link_is_refused() {
    let on_infiniband = Path { lid: Lid(2), ..Path::default() };
    let on_ethernet = Path::default().through(mac_of(Lid(2)));
    for (mut pair, path) in
        [(ends(Transport::UD), on_infiniband), (Pair::of(Transport::UD), on_ethernet)]
    {
        send_along(&mut pair, path, QpNumber(4));
        assert_eq!(pair.a.outcomes(), [(2, CqeStatus::LOCAL_QP_OPERATION)]);
        let end = End::new(&mut pair.sim, 0);
        let attributes = QpAttributes { path, ..Settings::default().0 };
        assert_eq!(
            pair.sim.bring_up(&end.qp, attributes, QpState::RTR),
            Err(Status::BAD_PARAMETER)
        );
    }
    let entry = SetGid { index: 64, port: 1, ..SetGid::default() };
    assert_eq!(ends(Transport::UD).sim.command(0, &entry), Err(Status::BAD_PARAMETER));
    assert_eq!(Pair::new().sim.command(0, &entry), Err(Status::BAD_OPCODE));
}

pub fn frames_for(sim: &mut Sim, plug: Plug) -> Vec<Vec<u8>> {
    let (now, mut frames) = (sim.now(), Vec::new());
    assert!(sim.fabric.give_frames(now, plug, |batch| frames.extend(batch.iter().map(Vec::from))));
    frames
}

/// One of two fabrics, to each of which the other's node is a foreign device.
pub struct Side {
    pub sim: Sim,
    plug: Plug,
    pub end: End,
}

impl Side {
    pub fn both() -> [Self; 2] {
        [0, 1].map(|node| {
            let mut topology = Topology::star(2).unwrap();
            topology.set_foreign_nodes(&[1 - node]);
            let mut sim = Sim::with_topology(&topology, Addressing::Preset, roce()).unwrap();
            let (plug, end) = (sim.fabric.plug(Lan::Data, Box::new(|| {})), End::new(&mut sim, 0));
            end.connect_to(&mut sim, 2 - u16::from(node), end.qp.number);
            Self { sim, plug, end }
        })
    }

    fn take(&mut self, frame: &[u8]) {
        let now = self.sim.now();
        self.sim.fabric.take_frame(now, self.plug, frame);
    }

    fn inject(&mut self, rule: &str) {
        let now = self.sim.now();
        self.sim.fabric.add_rule(now, rule.parse().unwrap()).unwrap();
    }

    /// Runs for 5 ms, and then passes its frames on. Returns their bytes.
    pub fn pass_to(&mut self, other: &mut Self) -> usize {
        self.sim.run_for(Duration::from_millis(5));
        frames_for(&mut self.sim, self.plug)
            .iter()
            .inspect(|frame| other.take(frame))
            .map(Vec::len)
            .sum()
    }
}

#[test]
fn a_slow_device_holds_its_sender_and_nothing_is_sent_twice() {
    let [mut a, mut b] = Side::both();
    a.end.stream_to(&mut a.sim, &b.end, 20);
    for _ in 0..200 {
        assert!(a.pass_to(&mut b).max(b.pass_to(&mut a)) < 128 << 10);
    }
    a.end.assert_streamed(&b.end, 20);
    assert_eq!(a.sim.counters(0).transport.resent_packets.get(), 0);
}

#[test]
fn a_device_that_takes_nothing_holds_nobody_for_long() {
    let [mut a, b] = Side::both();
    a.end.stream_to(&mut a.sim, &b.end, 20);
    a.sim.settle();
    let (mut own, peer) = connected_ends(&mut a.sim, [0, 0], Settings::default());
    own.stream_to(&mut a.sim, &peer, 1);
    a.sim.run_for(Duration::from_millis(300));
    own.assert_streamed(&peer, 1);
    assert!(a.sim.fabric.stats().dropped.overflow > 0);
}

#[test]
fn rules_fire_for_what_a_foreign_device_sends() {
    let [mut a, mut b] = Side::both();
    ["drop=1%,from=node0", "delay=1%,by=1us,from=node0"].iter().for_each(|rule| b.inject(rule));
    a.end.stream_to(&mut a.sim, &b.end, 2);
    (0..1000).for_each(|_| _ = (a.pass_to(&mut b), b.pass_to(&mut a)));
    a.end.assert_streamed(&b.end, 2);
    assert!(b.sim.fabric.rules().iter().all(|rule| rule.fired > 0));
    assert!(b.sim.counters(0).transport.naks_sent.get() > 0);
}

#[test]
fn a_frame_that_is_cut_damaged_or_misaddressed_is_dropped_and_counted() {
    let [mut a, mut b] = Side::both();
    a.end.mr.memory.write(0, &[7; 8]);
    a.end.post(&mut a.sim, request(1, Op::WRITE, b.end.mr.sge(0, 8)), &[a.end.mr.sge(0, 8)]);
    a.sim.settle();
    let frame = frames_for(&mut a.sim, a.plug).remove(0);
    let damaged = |side: &Side| side.sim.fabric.stats().dropped.damaged as usize;

    // Until its ports are there, it is a frame like any other, for the port's netdev.
    const ETHERNET: usize = 14;
    const UP_TO_PORTS: usize = ETHERNET + 24;
    (0..frame.len()).for_each(|length| b.take(&frame[..length]));
    assert_eq!(damaged(&b), ETHERNET + frame.len() - UP_TO_PORTS);
    let (before, unprotected) = (damaged(&b), [40, 41, 46]);
    for place in (UP_TO_PORTS..frame.len()).filter(|place| !unprotected.contains(place)) {
        let mut flipped = frame.clone();
        flipped[place] ^= 0x10;
        b.take(&flipped);
    }
    assert_eq!(damaged(&b) - before, frame.len() - UP_TO_PORTS - unprotected.len());

    let (mut headers, payload) = Headers::decode_frame(&frame).unwrap();
    headers.grh.as_mut().unwrap().destination.0[15] = 99;
    b.take(&headers.encode(payload));
    assert_eq!(b.sim.counters(0).dropped.misaddressed.get(), 1);
    b.inject("link-down=node0,for=1ms");
    b.sim.step();
    b.take(&frame);
    assert_eq!((b.sim.fabric.stats().dropped.link_down, b.end.word(0)), (1, 0));

    b.sim.run_for(Duration::from_millis(2));
    b.take(&[&frame[..], &[0; 20]].concat());
    assert_eq!(b.end.mr.memory.read(0, 8), [7; 8]);
}

#[test]
fn the_switch_learns_addresses_and_keeps_its_lans_apart() {
    let mut sim = Sim::new(1, roce()).unwrap();
    let plugs = [Lan::Data, Lan::Data, Lan::Data, Lan::Management]
        .map(|lan| sim.fabric.plug(lan, Box::new(|| {})));
    let mut copies = |from: u8, to: u8| {
        let (now, frame) = (sim.now(), [[2, 0, 0, 0, 0, to], [2, 0, 0, 0, 0, from], [0; 6]]);
        sim.fabric.take_frame(now, plugs[usize::from(from)], frame.as_flattened());
        plugs.map(|plug| frames_for(&mut sim, plug).len())
    };
    assert_eq!(
        [copies(0, 1), copies(1, 0), copies(0, 1), copies(3, 0)],
        [[0, 1, 1, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0; 4]]
    );
}
