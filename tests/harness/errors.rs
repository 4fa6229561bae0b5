//! A bad request fails its own connection, with the right status on each side.

use vhca_abi::{
    command::DestroyKey,
    cqe::CqeStatus as S,
    doorbell::{Doorbell, DoorbellKind},
    event::EventKind,
    ids::Mkey,
    limits::MAX_MESSAGE_BYTES,
    memory::Access,
    qp::{QpMask, QpState},
    queue::SendRequest,
    ring::Words,
    wqe::{SendFlags, SendHeader, SendOpcode as Op, Sge},
};
use vhca_sim::Settings;
use zerocopy::{FromBytes, IntoBytes};

use crate::pair::*;

const ONE_SIDED: [Op; 5] =
    [Op::WRITE, Op::WRITE_IMMEDIATE, Op::READ, Op::COMPARE_SWAP, Op::FETCH_ADD];

/// Checks that a new connection between the same nodes works.
pub fn assert_still_serving(pair: &mut Pair) {
    let (mut a, b) = connected_ends(&mut pair.sim, [0, 1], Settings::default());
    a.qp.send.post(&request(1, Op::FETCH_ADD, b.mr.sge(0, 8)), &[a.mr.sge(0, 8)]).unwrap();
    pair.sim.ring(&mut a.qp).unwrap();
    pair.sim.settle();
    assert_eq!((a.outcomes(), b.word(0)), (vec![(1, OK)], 1));
}

/// Posts a good READ, the unsignalled bad request, and a good WRITE.
fn assert_fails(pair: &mut Pair, opcode: Op, target: Sge, list: &[Sge], status: S) {
    pair.post(1, Op::READ, 5000, 3 * MTU);
    pair.post_list(SendRequest { flags: SendFlags::NONE, ..request(2, opcode, target) }, list);
    pair.post(3, Op::WRITE, 0, 0);
    assert_eq!(
        pair.settle(),
        [(1, OK), (2, status), (3, S::FLUSHED)],
        "{:?} to {target:?} with {list:?}",
        opcode.name()
    );
    assert_still_serving(pair);
}

fn assert_refused(pair: &mut Pair, opcode: Op, target: Sge, status: S, event: EventKind) {
    pair.a.mr.memory.write(0, &pattern(1, 4096));
    pair.post_recv(9, 0, 8);
    assert_fails(pair, opcode, target, &[pair.a.mr.sge(0, target.length as usize)], status);
    assert_eq!(pair.states(), [QpState::ERROR; 2]);
    assert_eq!(pair.sim.take_events(1), [(event, pair.b.qp.number.0)]);
    assert_eq!(pair.b.outcomes(), [(9, S::FLUSHED)]);
    assert!(pair.b.mr.memory.read(0, MR_BYTES).iter().all(|&byte| byte == 0));
}

/// Entries of 8 bytes that `end` may not use with the right `needed`.
fn bad_entries(pair: &mut Pair, node: usize, needed: Access) -> Vec<Sge> {
    let end = if node == 0 { &pair.a } else { &pair.b };
    let good = end.mr.sge(0, 8);
    let stranger = pair.sim.open(node).unwrap();
    let gone = pair.sim.register(&end.context, 8, 0, Access::ALL).unwrap();
    pair.sim.command(node, &DestroyKey { key: gone.mkey, reserved: 0 }).unwrap();
    let mut entries = vec![
        Sge { key: Mkey(0), ..good },
        Sge { key: Mkey(good.key.0 + 1), ..good },
        Sge { key: Mkey(u32::MAX), ..good },
        Sge { address: good.address - 8, ..good },
        Sge { address: u64::MAX - 7, ..good },
        end.mr.sge(MR_BYTES, 8),
        gone.sge(0, 8),
        pair.sim.register(&stranger, 8, 0, Access::ALL).unwrap().sge(0, 8),
    ];
    if needed != Access::NONE {
        let others = if needed == Access::LOCAL_WRITE {
            Access::REMOTE_READ
        } else {
            Access(Access::ALL.0 & !needed.0)
        };
        entries.push(pair.sim.register(&end.context, 8, 0, others).unwrap().sge(0, 8));
    }
    entries
}

fn for_each_bad_entry(node: usize, needed: Access, check: impl Fn(&mut Pair, Sge)) {
    for case in 0..bad_entries(&mut Pair::new(), node, needed).len() {
        let mut pair = Pair::new();
        let entry = bad_entries(&mut pair, node, needed)[case];
        check(&mut pair, entry);
    }
}

fn remote_right(opcode: Op) -> Access {
    match opcode {
        Op::READ => Access::REMOTE_READ,
        _ if opcode.is_atomic() => Access::REMOTE_ATOMIC,
        _ => Access::REMOTE_WRITE,
    }
}

#[test]
fn a_bad_rkey_or_range_is_an_access_error() {
    for opcode in ONE_SIDED {
        for_each_bad_entry(1, remote_right(opcode), |pair, target| {
            assert_refused(pair, opcode, target, S::REMOTE_ACCESS, EventKind::QP_ACCESS_ERROR);
        });
    }
}

#[test]
fn a_write_that_would_leave_its_mr_writes_nothing() {
    let mut pair = Pair::new();
    let target = pair.b.mr.sge(MR_BYTES - 3 * MTU, 3 * MTU + 1);
    assert_refused(&mut pair, Op::WRITE, target, S::REMOTE_ACCESS, EventKind::QP_ACCESS_ERROR);
}

#[test]
fn a_right_that_the_qp_lacks_is_an_invalid_request() {
    for opcode in ONE_SIDED {
        let mut pair =
            Pair::with(settings(|qp| qp.access = Access(Access::ALL.0 & !remote_right(opcode).0)));
        pair.post(1, opcode, 0, 8);
        assert_eq!(pair.settle(), [(1, S::REMOTE_INVALID_REQUEST)]);
        assert_eq!(pair.sim.take_events(1), [(EventKind::QP_INVALID_REQUEST, pair.b.qp.number.0)]);
    }
}

#[test]
fn a_misaligned_atomic_is_an_invalid_request() {
    let mut pair = Pair::new();
    let target = pair.b.mr.sge(4, 8);
    assert_refused(
        &mut pair,
        Op::FETCH_ADD,
        target,
        S::REMOTE_INVALID_REQUEST,
        EventKind::QP_INVALID_REQUEST,
    );
}

#[test]
fn more_reads_than_the_responder_allows_are_an_invalid_request() {
    let mut pair = Pair::with(settings(|qp| qp.responder_reads = 2));
    (1..=3).for_each(|id| pair.post(id, Op::READ, 0, 8));
    assert_eq!(pair.settle(), [(1, OK), (2, OK), (3, S::REMOTE_INVALID_REQUEST)]);
}

#[test]
fn a_peer_with_another_mtu_is_an_invalid_request() {
    let mut pair = Pair::new();
    pair.sim.modify(&pair.b.qp, QpState::RESET, QpMask::NONE, Default::default()).unwrap();
    pair.sim.connect(&pair.b.qp, &pair.a.qp, settings(|qp| qp.mtu = 2), QpState::RTS).unwrap();
    pair.post(1, Op::WRITE, 0, MTU);
    assert_eq!(pair.settle(), [(1, S::REMOTE_INVALID_REQUEST)]);
}

#[test]
fn an_empty_read_or_write_ignores_its_key() {
    let mut pair = Pair::new();
    let nowhere = Sge { address: u64::MAX, length: 0, key: Mkey(0) };
    pair.post_list(request(1, Op::WRITE, nowhere), &[nowhere]);
    pair.post_list(request(2, Op::READ, nowhere), &[]);
    assert_eq!(pair.settle(), [(1, OK), (2, OK)]);
}

#[test]
fn a_bad_lkey_is_a_protection_error_and_spares_the_peer() {
    for opcode in [Op::SEND, Op::WRITE, Op::READ, Op::FETCH_ADD] {
        for_each_bad_entry(0, Access::LOCAL_WRITE.when(opcode.is_rd_atomic()), |pair, entry| {
            assert_fails(pair, opcode, pair.b.mr.sge(0, 8), &[entry], S::LOCAL_PROTECTION);
            assert_eq!(pair.states(), [QpState::ERROR, QpState::RTS]);
        });
    }
}

#[test]
fn a_bad_local_length_is_a_length_error() {
    for (opcode, lengths) in
        [(Op::FETCH_ADD, [4, 0]), (Op::WRITE, [MAX_MESSAGE_BYTES, 1]), (Op::READ, [u32::MAX, 9])]
    {
        let mut pair = Pair::new();
        let (target, list) =
            (pair.b.mr.sge(0, 8), lengths.map(|length| pair.a.mr.sge(0, length as usize)));
        assert_fails(&mut pair, opcode, target, &list, S::LOCAL_LENGTH);
    }
}

#[test]
fn a_receive_that_is_too_short_fails_both_ends() {
    for room in [0, 7, 2 * MTU] {
        let mut pair = Pair::new();
        pair.a.mr.memory.write(0, &pattern(1, 3 * MTU));
        pair.post_recv(1, 0, room);
        pair.post_recv(2, 0, 4 * MTU);
        pair.post(1, Op::SEND, 0, room + 1);
        assert_eq!(pair.settle(), [(1, S::REMOTE_INVALID_REQUEST)]);
        assert_eq!(pair.b.outcomes(), [(1, S::LOCAL_LENGTH), (2, S::FLUSHED)]);
        assert_eq!((pair.b.word(room), pair.sim.take_events(1)), (0, vec![]));
    }
}

#[test]
fn a_receive_with_a_bad_key_is_the_responders_error() {
    for_each_bad_entry(1, Access::LOCAL_WRITE, |pair, entry| {
        pair.sim.post_recv(&mut pair.b.qp, 1, &[entry]).unwrap();
        pair.post(1, Op::SEND, 0, 8);
        assert_eq!(pair.settle(), [(1, S::REMOTE_OPERATION)]);
        assert_eq!(pair.b.outcomes(), [(1, S::LOCAL_PROTECTION)]);
    });
}

#[test]
fn a_receive_may_run_past_its_mr_as_long_as_the_message_does_not() {
    for (length, status) in [(2 * MTU, OK), (2 * MTU + 1, S::LOCAL_PROTECTION)] {
        let mut pair = Pair::new();
        pair.post_recv(7, MR_BYTES - 2 * MTU, 4 * MTU);
        pair.post(1, Op::SEND, 0, length);
        pair.settle();
        assert_eq!(pair.b.outcomes(), [(7, status)]);
    }
}

#[test]
fn a_key_that_goes_away_in_the_middle_of_a_message_stops_it() {
    for (opcode, node, status) in [
        (Op::READ, 1, S::REMOTE_ACCESS),
        (Op::WRITE, 1, S::REMOTE_ACCESS),
        (Op::READ, 0, S::LOCAL_PROTECTION),
        (Op::WRITE, 0, S::LOCAL_PROTECTION),
    ] {
        let mut pair = Pair::new();
        pair.post(1, opcode, 0, MR_BYTES);
        pair.sim.step();
        let key = if node == 0 { pair.a.mr.mkey } else { pair.b.mr.mkey };
        pair.sim.command(node, &DestroyKey { key, reserved: 0 }).unwrap();
        let moved = |pair: &mut Pair| {
            let payload = &pair.sim.counters(node).dma.payload;
            payload.read_bytes.get() + payload.write_bytes.get()
        };
        let before = moved(&mut pair);
        assert_eq!(pair.settle(), [(1, status)]);
        assert!(before > 0 && moved(&mut pair) == before);
    }
}

#[test]
fn a_malformed_wqe_is_an_operation_error() {
    let damages: [fn(&mut SendHeader); 12] = [
        |wqe| wqe.opcode = Op(0),
        |wqe| wqe.opcode = Op(200),
        |wqe| wqe.flags = SendFlags(0x80),
        |wqe| wqe.flags = SendFlags::INLINE,
        |wqe| wqe.lines = 0,
        |wqe| wqe.lines = 255,
        |wqe| wqe.sge_count = 3,
        |wqe| wqe.sge_count = 255,
        |wqe| wqe.reserved = 1,
        |wqe| wqe.target = 1,
        |wqe| wqe.flags = SendFlags::DATAGRAM,
        |wqe| wqe.opcode = Op::INVALIDATE,
    ];
    for damage in damages {
        let mut pair = Pair::new();
        for id in 1..=2 {
            pair.a
                .qp
                .send
                .post(&request(id, Op::WRITE, pair.b.mr.sge(0, 8)), &[pair.a.mr.sge(0, 8)])
                .unwrap();
        }
        let mut header = SendHeader::read_from_bytes(&pair.a.qp.memory.read(64, 32)).unwrap();
        damage(&mut header);
        pair.a.qp.memory.write(64, header.as_bytes());
        pair.sim.ring(&mut pair.a.qp).unwrap();
        assert_eq!(pair.settle(), [(1, OK), (2, S::LOCAL_QP_OPERATION)], "{header:?}");
        assert_still_serving(&mut pair);
    }
}

#[test]
fn an_index_past_the_room_of_a_queue_fails_its_qp() {
    let mut pair = Pair::new();
    let (queue, index) = (pair.a.qp.number.0, pair.a.qp.plan.shape.send_lines() + 1);
    pair.sim
        .ring_doorbell(&pair.a.context, Doorbell { kind: DoorbellKind::SEND, queue, index })
        .unwrap();
    assert_eq!(pair.settle(), []);
    assert_eq!(pair.sim.take_events(0), [(EventKind::QP_FATAL, queue)]);
    assert_eq!(pair.states(), [QpState::ERROR, QpState::RTS]);

    let mut pair = Pair::new();
    pair.b.qp.memory.store(pair.b.qp.plan.shape.recv_producer_offset() / 8, 65);
    pair.post(1, Op::SEND, 0, 8);
    assert_eq!(pair.after(LONG), [(1, S::RETRY_EXCEEDED)]);
    assert_eq!(pair.sim.take_events(1), [(EventKind::QP_FATAL, pair.b.qp.number.0)]);
    assert_still_serving(&mut pair);
}

#[test]
fn a_third_port_cannot_speak_on_a_connection() {
    let mut pair = Pair::build(3, 4096, Settings::default());
    let mut third = End::new(&mut pair.sim, 1);
    pair.sim.connect(&third.qp, &pair.b.qp, Settings::default(), QpState::RTS).unwrap();
    third
        .qp
        .send
        .post(&request(1, Op::FETCH_ADD, pair.b.mr.sge(0, 8)), &[third.mr.sge(0, 8)])
        .unwrap();
    pair.sim.ring(&mut third.qp).unwrap();
    pair.sim.run_for(LONG);
    assert_eq!((third.outcomes(), pair.b.word(0)), (vec![(1, S::RETRY_EXCEEDED)], 0));
    assert_eq!(pair.sim.counters(2).dropped.misaddressed.get(), 8);
}
