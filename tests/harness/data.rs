//! Every operation moves the right bytes, and no others.

use vhca_abi::{
    command::{ContextKind, CreateKey},
    cqe::{CqeFlags, CqeOpcode},
    ids::{DmaAddress, Mkey, PdNumber},
    limits::{MAX_INLINE, MAX_MESSAGE_BYTES},
    memory::{Access, Translation},
    queue::{PostError, SendRequest},
    wqe::{SendFlags, SendOpcode, Sge},
};
use vhca_sim::Settings;
use vhca_wire::Operation;

use crate::pair::*;

const MOVES: [SendOpcode; 5] = [
    SendOpcode::SEND,
    SendOpcode::SEND_IMMEDIATE,
    SendOpcode::WRITE,
    SendOpcode::WRITE_IMMEDIATE,
    SendOpcode::READ,
];

fn check_move(pair: &mut Pair, opcode: SendOpcode, offset: usize, length: usize) {
    let case = format!("{:?} of {length} at {offset}", opcode.name());
    let data = pattern(length, length);
    let [source, target] =
        if opcode == SendOpcode::READ { [&pair.b, &pair.a] } else { [&pair.a, &pair.b] }
            .map(|end| end.mr.memory.clone());
    source.write(offset - 1, &[&[0xee], &data[..], &[0xee]].concat());
    target.write(offset - 1, &vec![0; length + 2]);
    let receives = !matches!(opcode, SendOpcode::WRITE | SendOpcode::READ);
    if receives {
        pair.post_recv(9, offset, length + 1);
    }
    pair.post(1, opcode, offset, length);
    assert_eq!(pair.settle(), [(1, OK)], "{case}");
    assert!(target.read(offset - 1, length + 2) == [&[0], &data[..], &[0]].concat(), "{case}");

    let received = pair.b.cq.drain();
    assert_eq!(received.len(), usize::from(receives), "{case}");
    for completion in received {
        let (cqe, has_immediate) = (completion.cqe, opcode != SendOpcode::SEND);
        let kind = if opcode == SendOpcode::WRITE_IMMEDIATE {
            CqeOpcode::RECV_WRITE
        } else {
            CqeOpcode::RECV
        };
        assert_eq!(
            (completion.id, cqe.status, cqe.opcode, cqe.length),
            (9, OK, kind, length as u32),
            "{case}"
        );
        assert_eq!(
            (cqe.qp, cqe.source_qp, cqe.source_lid),
            (pair.b.qp.number, pair.a.qp.number, pair.sim.lid(0))
        );
        assert_eq!(
            cqe.flags.contains(CqeFlags::IMMEDIATE).then_some(cqe.immediate),
            has_immediate.then_some([1, 2, 3, 4])
        );
    }
}

#[test]
fn sizes_around_every_mtu_arrive_intact_at_every_alignment() {
    for (nodes, cache) in [(2, 4096), (1, 4096), (2, 4), (1, 1)] {
        for code in 1..=5 {
            let mtu = 128 << code;
            let mut pair = Pair::build(nodes, cache, settings(|qp| qp.mtu = code));
            for length in [0, 1, 8, mtu - 1, mtu, mtu + 1, 2 * mtu + 1, 40 * mtu] {
                for offset in [1, 8, 4089, 4095, 4096] {
                    MOVES
                        .into_iter()
                        .for_each(|opcode| check_move(&mut pair, opcode, offset, length));
                }
            }
        }
    }
}

#[test]
fn a_small_cache_misses_and_writes_back() {
    let misses_and_writes = |cache| {
        let mut pair = Pair::build(1, cache, Settings::default());
        (0..10).for_each(|_| check_move(&mut pair, SendOpcode::SEND, 1, 100_000));
        let counters = pair.sim.counters(0);
        let caches = &counters.caches;
        [&caches.qp.misses, &caches.cq.misses, &caches.key.misses, &counters.dma.context.writes]
            .map(|count| count.get())
    };
    assert_eq!(misses_and_writes(4096), [2, 2, 2, 0]);
    assert!(misses_and_writes(1).iter().all(|&count| count > 20));
}

#[test]
fn lists_of_sixteen_uneven_entries_gather_and_scatter() {
    for opcode in [SendOpcode::SEND, SendOpcode::WRITE, SendOpcode::READ] {
        let mut pair = Pair::new();
        let parts: Vec<_> =
            (0..16).map(|entry| (100_000 - entry * 6000, entry * entry * 37 % 2500)).collect();
        let length = parts.iter().map(|part| part.1).sum();
        let list = |end: &End| {
            parts.iter().map(|&(offset, length)| end.mr.sge(offset, length)).collect::<Vec<_>>()
        };
        let gathered = |end: &End| {
            parts
                .iter()
                .flat_map(|&(offset, length)| end.mr.memory.read(offset, length))
                .collect::<Vec<_>>()
        };
        let source = if opcode == SendOpcode::READ { &pair.b } else { &pair.a };
        source.mr.memory.write(0, &pattern(1, MR_BYTES));

        let scatter = list(&pair.b);
        pair.sim.post_recv(&mut pair.b.qp, 2, &scatter).unwrap();
        pair.post_list(request(1, opcode, pair.b.mr.sge(5, length)), &list(&pair.a));
        assert_eq!(pair.settle(), [(1, OK)]);
        let remote = if opcode == SendOpcode::SEND {
            gathered(&pair.b)
        } else {
            pair.b.mr.memory.read(5, length)
        };
        assert!(gathered(&pair.a) == remote && !remote.contains(&0));
    }
}

#[test]
fn inline_data_of_every_length_needs_no_payload_read() {
    let mut pair = Pair::with(settings(|qp| qp.mtu = 1));
    for length in 0..=MAX_INLINE as usize {
        let data = pattern(length, length);
        let write = request(1, SendOpcode::WRITE, pair.b.mr.sge(3, length));
        pair.a.qp.send.post_inline(&write, data.chunks(100)).unwrap();
        pair.sim.ring(&mut pair.a.qp).unwrap();
        assert_eq!(pair.settle(), [(1, OK)]);
        assert_eq!(pair.b.mr.memory.read(3, length + 1), [data, vec![0]].concat());
    }
    assert_eq!(pair.sim.counters(0).dma.payload.reads.get(), 0);
}

#[test]
fn a_request_that_the_queue_cannot_hold_is_refused_and_spoils_no_other() {
    let mut pair = Pair::new();
    let (write, sge) = (request(1, SendOpcode::WRITE, pair.b.mr.sge(0, 3)), pair.a.mr.sge(0, 1));
    let ring = &mut pair.a.qp.send;
    ring.post_inline(&write, [&b"abc"[..]].into_iter()).unwrap();
    assert_eq!(
        ring.post_inline(&write, [&[9; 900][..], &[9; 89]].into_iter()),
        Err(PostError::InlineTooLong)
    );
    assert_eq!(ring.post(&write, &[sge; 33]), Err(PostError::TooManySges));
    assert_eq!(
        ring.post_inline(&SendRequest { opcode: SendOpcode::READ, ..write }, [].into_iter()),
        Err(PostError::InlineNotAllowed)
    );
    pair.sim.ring(&mut pair.a.qp).unwrap();
    assert_eq!(pair.settle(), [(1, OK)]);
    assert_eq!(pair.b.mr.memory.read(0, 3), b"abc");
}

#[test]
fn a_later_completion_frees_the_unsignalled_requests_before_it() {
    let mut pair = Pair::new();
    let (write, sge) = (request(0, SendOpcode::WRITE, pair.b.mr.sge(0, 8)), pair.a.mr.sge(0, 8));
    for _ in 0..20 {
        for id in 1..=64 {
            let flags = SendFlags::SIGNALLED.when(id == 64);
            pair.a
                .qp
                .send
                .post(&SendRequest { id, flags, ..write }, &vec![sge; id as usize % 17])
                .unwrap();
        }
        assert_eq!(pair.a.qp.send.post(&write, &[]), Err(PostError::Full));
        pair.sim.ring(&mut pair.a.qp).unwrap();
        assert_eq!(pair.settle(), [(64, OK)]);
    }
    assert_eq!(pair.sim.counters(0).completions.get(), 20);
}

#[test]
fn atomics_return_what_was_there() {
    let mut pair = Pair::new();
    let steps = [
        (SendOpcode::FETCH_ADD, 5, 0, 0, 5),
        (SendOpcode::COMPARE_SWAP, 9, 4, 5, 5),
        (SendOpcode::COMPARE_SWAP, u64::MAX, 5, 5, u64::MAX),
        (SendOpcode::FETCH_ADD, 3, 0, u64::MAX, 2),
    ];
    for (opcode, swap_or_add, compare, before, after) in steps {
        let atomic = SendRequest {
            segment: operands(swap_or_add, compare),
            ..request(1, opcode, pair.b.mr.sge(4088, 8))
        };
        pair.post_list(atomic, &[pair.a.mr.sge(4093, 8)]);
        assert_eq!(pair.settle(), [(1, OK)]);
        assert_eq!((pair.a.word(4093), pair.b.word(4088)), (before, after));
    }
}

#[test]
fn a_fence_holds_a_write_until_the_read_before_it_is_done() {
    let mut pair = Pair::new();
    pair.b.mr.memory.write(0, &pattern(1, 100_000));
    pair.post(1, SendOpcode::READ, 0, 100_000);
    let write = request(2, SendOpcode::WRITE, pair.b.mr.sge(100_000, 100_000));
    pair.post_list(
        SendRequest { flags: write.flags | SendFlags::FENCE, ..write },
        &[pair.a.mr.sge(0, 100_000)],
    );
    assert_eq!(pair.settle(), [(1, OK), (2, OK)]);
    assert!(pair.b.mr.memory.read(100_000, 100_000) == pattern(1, 100_000));
}

#[test]
fn reads_wait_for_the_limit_that_was_agreed() {
    let mut pair = Pair::with(settings(|qp| (qp.requester_reads, qp.responder_reads) = (2, 2)));
    let seen = pair.lose(&[]);
    (0..40).for_each(|id| pair.post(id, SendOpcode::READ, 0, 8));
    assert_eq!(pair.settle(), (0..40).map(|id| (id, OK)).collect::<Vec<_>>());
    let open = seen
        .lock()
        .unwrap()
        .iter()
        .scan(0, |open, packet| {
            *open += if matches!(packet.operation, Operation::ReadRequest(_)) { 1 } else { -1 };
            Some(*open)
        })
        .max();
    assert_eq!(open, Some(2));
}

#[test]
fn translation_works_at_every_depth() {
    let mut pair = Pair::new();
    pair.a.mr.memory.write(0, &pattern(3, 6000));
    for (length, levels) in [(100, 0), (1 << 20, 1), (3 << 20, 2), ((1 << 30) + 9000, 3)] {
        let mr = pair.sim.register(&pair.b.context, length, 24, Access::ALL).unwrap();
        assert_eq!(pair.sim.machine(1).translate(&mr.memory).levels, levels);
        let size = length.min(6000);
        for offset in [0, (length - size) / 2, length - size] {
            pair.post_list(
                request(1, SendOpcode::WRITE, mr.sge(offset, size)),
                &[pair.a.mr.sge(0, size)],
            );
            assert_eq!(pair.settle(), [(1, OK)]);
            assert!(mr.memory.read(offset, size) == pattern(3, size));
        }
    }
}

#[test]
fn the_longest_message_moves_between_huge_pages() {
    const GIB: usize = MAX_MESSAGE_BYTES as usize;
    let mut pair = Pair::with(settings(|qp| qp.mtu = 5));
    let [(source, from, local), (target, to, remote)] = [0, 1].map(|node| {
        let memory = pair.sim.machine(node).contiguous(2 * GIB);
        let root = DmaAddress(memory.address().0.next_multiple_of(GIB as u64));
        let key = Mkey::new(pair.sim.new_number(node, ContextKind::KEY).unwrap(), 0);
        let pages = Translation { root, page_shift: 30, ..Default::default() };
        let command = CreateKey {
            pages,
            length: GIB as u64,
            key,
            pd: PdNumber(0),
            access: Access::ALL,
            ..Default::default()
        };
        pair.sim.command(node, &command).unwrap();
        let start = (root.0 - memory.address().0) as usize;
        (memory, start, Sge { address: 0, length: GIB as u32, key })
    });
    source.write(from + GIB - 9000, &pattern(1, 9001));
    pair.post_list(request(1, SendOpcode::WRITE, remote), &[local]);
    assert_eq!(pair.settle(), [(1, OK)]);
    assert!(target.read(to + GIB - 9000, 9001) == [pattern(1, 9000), vec![0]].concat());
    assert_eq!(pair.sim.counters(1).dma.payload.write_bytes.get(), GIB as u64);
}
