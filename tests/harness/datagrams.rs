//! UD: addresses, Q_Keys and the GRH.

use vhca_abi::{
    command::QueryPort,
    cqe::{CqeFlags, CqeStatus as S},
    ids::Mkey,
    limits::MAX_DATAGRAM_INLINE,
    qp::{Path, QpState, Transport},
    queue::{PostError, Segment, SendRequest},
    wqe::{SendOpcode as Op, Sge},
};
use vhca_hca::CacheSize;
use vhca_sim::{Settings, Sim};

use crate::pair::*;

const GRH: usize = 40;
const UD_MTU: usize = 4096;

fn ud() -> Pair {
    let pair = Pair::of(Transport::UD);
    pair.a.mr.memory.write(0, &pattern(1, MR_BYTES));
    pair
}

/// A SEND to `to`, with no GRH.
pub fn datagram(sim: &mut Sim, id: u64, to: &End) -> SendRequest {
    SendRequest {
        remote_key: Mkey(Settings::default().0.qkey.0),
        target: to.qp.number.0,
        segment: Segment::Datagram(Path {
            lid: sim.lid(to.context.node),
            service_level: 5,
            ..Path::default()
        }),
        ..request(id, Op::SEND, Sge::default())
    }
}

fn send(pair: &mut Pair, id: u64, length: usize, change: impl FnOnce(&mut SendRequest, &mut Path)) {
    let mut request = datagram(&mut pair.sim, id, &pair.b);
    let Segment::Datagram(mut path) = request.segment else { unreachable!() };
    change(&mut request, &mut path);
    pair.post_list(
        SendRequest { segment: Segment::Datagram(path), ..request },
        &[pair.a.mr.sge(0, length)],
    );
}

fn gid(pair: &mut Pair, node: usize) -> [u8; 16] {
    pair.sim.command(node, &QueryPort { port: 1, reserved: 0 }).unwrap().gid
}

#[test]
fn a_datagram_lands_after_forty_untouched_bytes_and_names_its_sender() {
    for length in [0, 1, UD_MTU - 1, UD_MTU] {
        let mut pair = ud();
        pair.post_recv(7, 0, GRH + length);
        send(&mut pair, 1, length, |request, _| request.opcode = Op::SEND_IMMEDIATE);
        assert_eq!(pair.settle(), [(1, OK)]);
        let cqe = pair.b.cq.drain()[0].cqe;
        assert_eq!(
            (cqe.status, cqe.length as usize, cqe.flags, cqe.immediate),
            (OK, GRH + length, CqeFlags::IMMEDIATE, [1, 2, 3, 4])
        );
        assert_eq!(
            (cqe.source_qp, cqe.source_lid, cqe.service_level),
            (pair.a.qp.number, pair.sim.lid(0), 5)
        );
        assert_eq!(
            pair.b.mr.memory.read(0, GRH + length),
            [vec![0; GRH], pattern(1, length)].concat()
        );
    }
}

#[test]
fn the_grh_is_delivered_as_it_is_on_the_wire() {
    let mut pair = ud();
    let (source, gid) = (gid(&mut pair, 0), gid(&mut pair, 1));
    let list = [pair.b.mr.sge(0, 7), pair.b.mr.sge(7, 100)];
    pair.sim.post_recv(&mut pair.b.qp, 7, &list).unwrap();
    send(&mut pair, 1, 5, |_, path| {
        *path =
            Path { global: 1, gid, flow_label: 0xabcde, traffic_class: 0x21, hop_limit: 9, ..*path }
    });
    pair.settle();
    assert_eq!(pair.b.cq.drain()[0].cqe.flags, CqeFlags::GRH);
    // The BTH, the DETH, the padded payload and the ICRC make 32 bytes.
    let expected =
        [&[0x62, 0x1a, 0xbc, 0xde, 0, 32, 0x1b, 9][..], &source, &gid, &pattern(1, 5)].concat();
    assert_eq!(pair.b.mr.memory.read(0, GRH + 5), expected);
}

#[test]
fn inline_data_of_every_length_follows_the_address() {
    let mut pair = ud();
    for length in 0..=MAX_DATAGRAM_INLINE as usize {
        let (request, bytes) = (datagram(&mut pair.sim, 1, &pair.b), pattern(length, length));
        pair.post_recv(7, 0, 1000);
        pair.a.qp.send.post_inline(&request, [bytes.as_slice()].into_iter()).unwrap();
        pair.sim.ring(&mut pair.a.qp).unwrap();
        assert_eq!((pair.settle(), pair.b.outcomes()), (vec![(1, OK)], vec![(7, OK)]));
        assert_eq!(pair.b.mr.memory.read(GRH, length), bytes);
    }
}

#[test]
fn one_qp_reaches_many_in_one_batch() {
    let mut sim = Sim::new(3, CacheSize::new(1).unwrap()).unwrap();
    let mut ends = [0, 0, 1, 2].map(|node| End::of(Transport::UD, &mut sim, node));
    for (id, end) in (0..).zip(&mut ends) {
        sim.connect(&end.qp, &end.qp, Settings::default(), QpState::RTS).unwrap();
        sim.post_recv(&mut end.qp, id, &[end.mr.sge(0, GRH)]).unwrap();
    }
    for to in 1..4 {
        let request = datagram(&mut sim, 9, &ends[to]);
        ends[0].qp.send.post(&request, &[]).unwrap();
    }
    sim.ring(&mut ends[0].qp).unwrap();
    sim.settle();
    assert_eq!(
        ends.map(|mut end| end.outcomes()),
        [vec![(9, OK); 3], vec![(1, OK)], vec![(2, OK)], vec![(3, OK)]]
    );
}

#[test]
fn a_wrong_qkey_length_or_gid_is_dropped_and_counted_and_costs_no_receive() {
    let mut pair = ud();
    send(&mut pair, 0, 8, |_, _| {});
    pair.settle();
    pair.post_recv(7, 0, GRH + 8);
    send(&mut pair, 1, 8, |request, _| request.remote_key.0 += 1);
    send(&mut pair, 2, 9, |_, _| {});
    send(&mut pair, 3, 8, |_, path| path.global = 1);
    send(&mut pair, 4, 8, |request, _| request.target += 1);
    assert_eq!(
        (pair.settle(), pair.b.outcomes()),
        (vec![(1, OK), (2, OK), (3, OK), (4, OK)], vec![])
    );
    let dropped = &pair.sim.counters(1).dropped;
    let causes = [
        &dropped.no_receive,
        &dropped.wrong_qkey,
        &dropped.invalid_request,
        &dropped.misaddressed,
        &dropped.no_qp,
    ];
    assert_eq!(causes.map(|cause| cause.get()), [1; 5]);
    assert_eq!(
        pair.sim.command(1, &QueryPort { port: 1, reserved: 0 }).unwrap().qkey_violations,
        1
    );

    // A key with the top bit set stands for the QP's own.
    send(&mut pair, 5, 8, |request, _| request.remote_key = Mkey(1 << 31));
    assert_eq!((pair.settle(), pair.b.outcomes()), (vec![(5, OK)], vec![(7, OK)]));
}

#[test]
fn a_receive_without_room_for_the_grh_takes_nothing() {
    let mut pair = ud();
    pair.post_recv(7, 0, GRH - 1);
    send(&mut pair, 1, 0, |_, _| {});
    pair.settle();
    assert_eq!(
        (pair.b.outcomes(), pair.sim.counters(1).dropped.invalid_request.get()),
        (vec![], 1)
    );
}

#[test]
fn a_bad_datagram_stops_the_send_queue() {
    type Change = fn(&mut SendRequest, &mut Path);
    let cases: [(usize, Change, S); 4] = [
        (UD_MTU + 1, |_, _| {}, S::LOCAL_LENGTH),
        (8, |_, path| path.service_level = 16, S::LOCAL_QP_OPERATION),
        (8, |_, path| (path.global, path.gid_index) = (1, 1), S::LOCAL_QP_OPERATION),
        (8, |request, _| request.target = 1 << 24, S::LOCAL_QP_OPERATION),
    ];
    for (length, change, status) in cases {
        let mut pair = ud();
        send(&mut pair, 1, 8, |_, _| {});
        send(&mut pair, 2, length, change);
        send(&mut pair, 3, 8, |_, _| {});
        assert_eq!(pair.settle(), [(1, OK), (2, status), (3, S::FLUSHED)]);
        assert_eq!(pair.states()[0], QpState::SQE);
        assert_eq!(pair.sim.counters(0).port.packets_sent.get(), 1);

        enter(&mut pair.sim, &pair.a.qp, QpState::RTS);
        pair.post_recv(7, 0, 100);
        send(&mut pair, 4, 8, |_, _| {});
        assert_eq!((pair.settle(), pair.b.outcomes()), (vec![(4, OK)], vec![(7, OK)]));
    }
}

#[test]
fn the_ring_refuses_a_datagram_without_an_address_and_any_write() {
    let mut pair = ud();
    let good = datagram(&mut pair.sim, 1, &pair.b);
    for bad in
        [SendRequest { segment: Segment::None, ..good }, SendRequest { opcode: Op::WRITE, ..good }]
    {
        assert_eq!(pair.a.qp.send.post(&bad, &[]), Err(PostError::BadOperation));
    }
}
