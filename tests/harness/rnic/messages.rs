//! RDMAP's operations, and the rules in which they differ from InfiniBand's.

use std::time::Duration;

use vhca_abi::{
    command::CmEventKind as Cm,
    cqe::{CqeFlags, CqeStatus},
    event::EventKind,
    ids::Mkey,
    memory::{Access, WindowType},
    qp::{QpState, Transport},
    queue::{PostError, Segment, SendRequest},
    wqe::{Registration, SendFlags, SendOpcode as Op, Sge},
};
use vhca_sim::{Memory, Relay};

use super::*;

/// Checks that `b` has ended the connection with a Terminate, and what each end says of it.
#[track_caller]
fn assert_terminated(pair: &mut Pair, own: &str, peers: &str) {
    pair.sim.settle();
    assert_explains(pair, 1, own);
    assert_explains(pair, 0, peers);
    assert_eq!(pair.states(), [QpState::ERROR; 2]);
    assert_eq!([0, 1].map(|node| cm_events(&mut pair.sim, node)), [[Cm::CLOSED]; 2]);
    assert!(pair.sim.take_events(0).contains(&(EventKind::QP_FATAL, pair.a.qp.number.0)));
    assert_eq!(pair.sim.counters(1).iwarp.terminates_sent.get(), 1);
    assert_eq!(pair.sim.counters(0).iwarp.terminates_received.get(), 1);
}

#[test]
fn data_streams_between_two_rnics_and_within_one() {
    for last in [1, 0] {
        let mut sim = Sim::new(2, iwarp()).unwrap();
        let [mut a, b] = [0, last].map(|node| End::of(Transport::IWARP, &mut sim, node));
        sim.connect_by_cm([&a.qp, &b.qp], Default::default(), None, Sim::settle).unwrap();
        a.stream_to(&mut sim, &b, 4);
        sim.settle();
        a.assert_streamed(&b, 4);
        assert_eq!(sim.counters(0).transport.resent_packets.get(), 0);
    }
}

#[test]
fn infinibands_own_operations_cannot_be_posted() {
    let mut pair = connected();
    for opcode in [Op::SEND_IMMEDIATE, Op::WRITE_IMMEDIATE, Op::FETCH_ADD, Op::COMPARE_SWAP] {
        let request = request(1, opcode, pair.b.mr.sge(0, 8));
        assert_eq!(
            pair.a.qp.send.post(&request, &[pair.a.mr.sge(0, 8)]),
            Err(PostError::BadOperation)
        );
    }
    pair.a.qp.send.post_unchecked(&request(1, Op::WRITE_IMMEDIATE, pair.b.mr.sge(0, 0))).unwrap();
    pair.sim.ring(&mut pair.a.qp).unwrap();
    assert_eq!(pair.settle(), [(1, CqeStatus::LOCAL_QP_OPERATION)]);
}

#[test]
fn a_send_with_no_receive_is_not_retried() {
    let mut pair = connected();
    pair.post(1, Op::SEND, 0, 8);
    assert_terminated(&mut pair, "InfiniBand would retry after an RNR NAK", "no RNR retry");
    assert_eq!(pair.a.outcomes(), [(1, OK)]);
}

#[test]
fn a_send_that_is_too_long_fails_its_receive_and_writes_no_further() {
    let mut pair = connected();
    pair.a.mr.memory.write(0, &pattern(1, 5000));
    pair.post_recv(1, 0, 4999);
    pair.post(2, Op::SEND, 0, 5000);
    assert_terminated(&mut pair, "4999", "Terminate");
    assert_eq!((pair.b.outcomes(), pair.b.word(4999)), (vec![(1, CqeStatus::LOCAL_LENGTH)], 0));
}

#[test]
fn a_bad_stag_ends_the_connection_and_moves_no_byte() {
    for opcode in [Op::WRITE, Op::READ] {
        for (case, cause) in ["STag", "range", "does not allow", "STag"].into_iter().enumerate() {
            let mut pair = connected();
            let stranger = pair.sim.open(1).unwrap();
            let (context, access) = match case {
                2 => (&pair.b.context, Access::LOCAL_WRITE),
                3 => (&stranger, Access::ALL),
                _ => (&pair.b.context, Access::ALL),
            };
            let mr = pair.sim.register(context, 64, 0, access).unwrap();
            let mut target = mr.sge(usize::from(case == 1), 64);
            target.key.0 ^= u32::from(case == 0);
            mr.memory.write(0, &[2; 64]);
            pair.a.mr.memory.write(0, &[1; 64]);
            pair.post_list(request(1, opcode, target), &[pair.a.mr.sge(0, 64)]);
            assert_terminated(&mut pair, "in the peer's", cause);
            assert_eq!([&pair.a.mr, &mr].map(|mr| mr.memory.read(0, 64)), [[1; 64], [2; 64]]);
            let status = if opcode == Op::READ { CqeStatus::FLUSHED } else { OK };
            assert_eq!(pair.a.outcomes(), [(1, status)]);
        }
    }
}

#[test]
fn a_read_needs_one_sink_with_remote_write_access_and_an_ord() {
    for (access, sges, ird, status, cause) in [
        (Access::LOCAL_WRITE, 1, 1, CqeStatus::LOCAL_PROTECTION, "though InfiniBand does not"),
        (Access::ALL, 2, 1, CqeStatus::LOCAL_QP_OPERATION, "max_sge_rd is 1"),
        (Access::ALL, 1, 0, CqeStatus::LOCAL_QP_OPERATION, "allows no READ"),
    ] {
        let mut pair = unconnected();
        connect(&mut pair, [depths(1, 1), depths(ird, 1)]);
        let sink = pair.sim.register(&pair.a.context, 8, 0, access).unwrap();
        pair.post(1, Op::WRITE, 0, 8);
        pair.post_list(request(2, Op::READ, pair.b.mr.sge(0, 8)), &vec![sink.sge(0, 8); sges]);
        pair.post(3, Op::WRITE, 0, 8);
        assert_eq!(pair.settle(), [(1, OK), (2, status), (3, CqeStatus::FLUSHED)]);
        let errors = pair.explanations();
        assert!(errors[0].contains(cause) && errors[1].contains("own QP has failed"), "{errors:?}");
    }
}

#[test]
fn reads_wait_for_the_ord_and_a_fence_waits_for_reads() {
    let mut sim = Sim::new(2, iwarp()).unwrap();
    let relay = Relay::new(&mut sim);
    let [a, b] = [0, 1].map(|node| End::of(Transport::IWARP, &mut sim, node));
    let run = |sim: &mut Sim| relay.settle(sim);
    sim.connect_by_cm([&a.qp, &b.qp], [depths(0, 8), depths(2, 0)], Some(Relay::MAC), run).unwrap();
    let mut pair = Pair { sim, a, b };
    pair.b.mr.memory.write(0, &pattern(1, 40));
    (0..5).for_each(|id| pair.post(id, Op::READ, 8 * id as usize, 8));
    let write = request(5, Op::WRITE, pair.b.mr.sge(100, 40));
    let fenced = SendRequest { flags: write.flags | SendFlags::FENCE, ..write };
    pair.post_list(fenced, &[pair.a.mr.sge(0, 40)]);
    pair.sim.settle();

    const READ_REQUEST_BYTES: usize = 52;
    let first = relay.take(&mut pair.sim);
    assert_eq!(first.iter().map(|it| it.payload.len()).sum::<usize>(), 2 * READ_REQUEST_BYTES);
    first.iter().for_each(|segment| relay.forward(&mut pair.sim, segment));
    relay.settle(&mut pair.sim);
    assert_eq!(pair.a.outcomes(), Vec::from_iter((0..6).map(|id| (id, OK))));
    assert_eq!(pair.b.mr.memory.read(100, 40), pattern(1, 40));
}

#[test]
fn the_passive_sides_first_send_waits_for_the_active_sides() {
    let passive_sends = || {
        let mut pair = connected();
        let Pair { sim, a, b } = &mut pair;
        b.post(sim, request(1, Op::WRITE, a.mr.sge(0, 8)), &[b.mr.sge(0, 8)]);
        pair.sim.run_for(Duration::from_millis(100));
        assert_eq!(pair.b.outcomes(), []);
        pair
    };
    let mut pair = passive_sends();
    pair.post(2, Op::WRITE, 0, 8);
    assert_eq!((pair.settle(), pair.b.outcomes()), (vec![(2, OK)], vec![(1, OK)]));
    assert_eq!(pair.explanations(), [""; 0]);

    let mut pair = passive_sends();
    pair.sim.run_for(LONG);
    assert_eq!(pair.b.outcomes(), [(1, OK)]);
    assert_explains(&mut pair, 1, "the passive side sends first");
}

#[test]
fn two_connections_share_an_srq() {
    let mut sim = Sim::new(2, iwarp()).unwrap();
    let mut server = End::of(Transport::IWARP, &mut sim, 1);
    let mut srq = sim.create_srq(&server.context, 4, 1, None).unwrap();
    (0..2).for_each(|id| srq.post(id, &[server.mr.sge(5000 * id as usize, 5000)]).unwrap());
    for id in 0..2 {
        let mut client = End::of(Transport::IWARP, &mut sim, 0);
        let End { context, cq, .. } = &mut server;
        let qp = sim.create_qp_of(Transport::IWARP, context, cq, CAPACITY, Some(&srq)).unwrap();
        sim.connect_by_cm([&client.qp, &qp], Default::default(), None, Sim::settle).unwrap();
        client.mr.memory.write(0, &pattern(id, 5000));
        let send = request(9, Op::SEND, Sge::default());
        client.post(&mut sim, send, &[client.mr.sge(0, 5000)]);
        sim.settle();
        assert_eq!(server.outcomes(), [(id as u64, OK)]);
        assert_eq!(server.mr.memory.read(5000 * id, 5000), pattern(id, 5000));
    }
}

/// Returns a pair whose `b` is a kernel client, and has made a fast registration of the memory.
fn registered() -> (Pair, Memory, Sge) {
    const BYTES: usize = 3 * 4096;
    let mut pair = unconnected();
    let Pair { sim, b, .. } = &mut pair;
    b.context.privileged = true;
    b.qp = sim.create_qp_of(Transport::IWARP, &b.context, &mut b.cq, CAPACITY, None).unwrap();
    connect(&mut pair, Default::default());
    let Pair { sim, b, .. } = &mut pair;
    let key = Mkey(sim.create_mw(&b.context, WindowType::FAST).unwrap().0 + 1);
    let memory = sim.machine(1).scattered(BYTES, 0x100);
    let target = Sge { address: 0x7000_0100, length: BYTES as u32, key };
    let segment = Segment::Register(Registration {
        pages: sim.machine(1).translate(&memory),
        length: BYTES as u64,
        access: Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        reserved: [0; 7],
    });
    b.post(sim, SendRequest { segment, ..request(1, Op::REGISTER, target) }, &[]);
    sim.settle();
    assert_eq!(b.outcomes(), [(1, OK)]);
    (pair, memory, target)
}

#[test]
fn a_fast_registration_mr_works_until_it_is_invalidated_in_any_of_three_ways() {
    for way in [Op::SEND_INVALIDATE, Op::INVALIDATE, Op::READ] {
        let (mut pair, memory, target) = registered();
        let length = target.length as usize;
        let write = |pair: &mut Pair, seed| {
            pair.a.mr.memory.write(0, &pattern(seed, length));
            pair.post_list(request(2, Op::WRITE, target), &[pair.a.mr.sge(0, length)]);
            pair.sim.settle();
        };
        write(&mut pair, 1);
        match way {
            Op::SEND_INVALIDATE => {
                pair.post_recv(3, 0, 0);
                pair.post_list(request(3, way, target), &[]);
            }
            Op::INVALIDATE => pair.b.post(&mut pair.sim, request(3, way, target), &[]),
            _ => {
                let read = request(3, way, pair.a.mr.sge(0, length));
                let flags = read.flags | SendFlags::INVALIDATE_SINK;
                pair.b.post(&mut pair.sim, SendRequest { flags, ..read }, &[target]);
            }
        }
        pair.sim.settle();
        let cqe = pair.b.cq.poll().unwrap().cqe;
        let is_reported = cqe.flags.contains(CqeFlags::INVALIDATED)
            && cqe.immediate == target.key.0.to_le_bytes();
        assert_eq!((cqe.status, is_reported), (OK, way == Op::SEND_INVALIDATE));
        write(&mut pair, 2);
        assert_terminated(&mut pair, "in the peer's WRITE", "STag");
        assert_eq!(memory.read(0, length), pattern(1, length));
    }
}

#[test]
fn a_peer_cannot_invalidate_an_ordinary_mr() {
    let mut pair = connected();
    pair.post_recv(1, 0, 8);
    pair.post(2, Op::SEND_INVALIDATE, 0, 8);
    assert_terminated(&mut pair, "invalidate", "invalidate");
    for End { context, cq, qp, .. } in [&mut pair.a, &mut pair.b] {
        cq.drain();
        *qp = pair.sim.create_qp_of(Transport::IWARP, context, cq, CAPACITY, None).unwrap();
    }
    connect(&mut pair, Default::default());
    pair.post(3, Op::READ, 0, 8);
    assert_eq!(pair.settle(), [(3, OK)]);
}
