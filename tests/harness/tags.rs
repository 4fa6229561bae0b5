//! Tag matching. The seeded simulation has the order of many messages; these are the corners.

use vhca_abi::{
    command::{ClosePage, Status},
    cqe::{CqeFlags, CqeOpcode, CqeStatus},
    doorbell::{Doorbell, DoorbellKind},
    event::EventKind,
    qp::{QpState, Transport},
    queue::PostError,
    tags::{TagFlags, TagOpcode, TagOperation, TagShape},
    wqe::SendOpcode as Op,
};
use vhca_fabric::Query;
use vhca_sim::{Srq, TagList};
use vhca_wire::{RendezvousHeader, Reth, TagHeader, TagKind};

use crate::pair::*;

const NONE: CqeFlags = CqeFlags::NONE;
const MATCHED: CqeFlags = CqeFlags::MATCHED;
const VALID: CqeFlags = CqeFlags::DATA_VALID;
const WHOLE: CqeFlags = CqeFlags(MATCHED.0 | VALID.0);
/// Where the SRQ's own receives are, and the data of a rendezvous.
const FAR: usize = MR_BYTES / 2;

/// The QP of `pair.b` matches, with a list of two tags.
struct Matcher {
    pair: Pair,
    srq: Srq,
    tags: TagList,
}

impl Matcher {
    fn new() -> Self {
        let mut pair = Pair::new();
        let (sim, b) = (&mut pair.sim, &mut pair.b);
        let shape = TagShape::holding(2, 8).unwrap();
        let (mut srq, tags) = sim.create_matching_srq(&b.context, 4, 1, shape, &mut b.cq).unwrap();
        b.qp =
            sim.create_qp_of(Transport::RC, &b.context, &mut b.cq, CAPACITY, Some(&srq)).unwrap();
        (0..4).for_each(|_| srq.post(99, &[b.mr.sge(FAR, FAR)]).unwrap());
        pair.connect();
        pair.a.mr.memory.write(0, &pattern(1, MR_BYTES));
        Self { pair, srq, tags }
    }

    /// The tag is also the id.
    fn add(&mut self, tag: u64, length: usize) -> Result<u32, PostError> {
        let buffer = self.pair.b.mr.sge(0, length);
        self.operate(TagOperation {
            opcode: TagOpcode::ADD,
            recv_id: tag,
            tag,
            mask: 0xff,
            buffer,
            ..Default::default()
        })
    }

    fn operate(&mut self, operation: TagOperation) -> Result<u32, PostError> {
        let handle = self.pair.sim.post_tag(&mut self.tags, operation);
        self.pair.sim.settle();
        handle
    }

    fn send(&mut self, kind: TagKind, tag: u64, length: usize) {
        let source = self.pair.a.mr.sge(FAR, length);
        let offer = RendezvousHeader(Reth {
            address: source.address,
            rkey: source.key,
            length: source.length,
        });
        let header = TagHeader { kind, context: [0; 4], tag }.encode();
        self.pair.a.mr.memory.write(0, &[header, offer.encode()].concat());
        self.pair.post(1, Op::SEND, 0, if kind == TagKind::Eager { 16 + length } else { 32 });
    }

    fn completions(&mut self) -> Vec<(u64, CqeStatus, CqeFlags)> {
        self.pair.sim.settle();
        self.pair.b.cq.drain().iter().map(|it| (it.id, it.cqe.status, it.cqe.flags)).collect()
    }
}

#[test]
fn a_message_of_one_packet_has_one_cqe_and_a_longer_one_two() {
    let mut it = Matcher::new();
    for (length, cqes) in
        [(MTU - 16, vec![(5, OK, WHOLE)]), (MTU, vec![(5, OK, MATCHED), (5, OK, VALID)])]
    {
        it.add(5, length).unwrap();
        it.send(TagKind::Eager, 0x105, length);
        assert_eq!(it.completions(), cqes);
        assert!(it.pair.b.mr.memory.read(0, length) == it.pair.a.mr.memory.read(16, length));
    }
}

#[test]
fn a_tag_matches_only_once_software_has_seen_every_unexpected_message() {
    let mut it = Matcher::new();
    it.add(1, 8).unwrap();
    it.send(TagKind::Eager, 2, 8);
    assert_eq!(it.completions(), [(99, OK, NONE)]);
    it.add(2, 8).unwrap();
    for (tag, cqe) in [(2, (99, OK, NONE)), (1, (1, OK, WHOLE))] {
        it.send(TagKind::Eager, tag, 8);
        assert_eq!(it.completions(), [cqe]);
    }
    let srq = it.pair.sim.fabric.inspect(Some("node1"), Query::Srq(Some(it.srq.number.0))).unwrap();
    assert_eq!((&srq["unexpected"], &srq["tags"][0]["active"]), (&2.into(), &false.into()));
    for (unexpected, flags) in [(1, CqeFlags::SYNC_NEEDED), (2, NONE)] {
        it.operate(TagOperation {
            opcode: TagOpcode::SYNC,
            flags: TagFlags::ALL,
            unexpected,
            ..Default::default()
        })
        .unwrap();
        assert_eq!(it.completions(), [(0, OK, flags)]);
    }
    it.send(TagKind::Eager, 2, 8);
    assert_eq!(it.completions(), [(2, OK, WHOLE)]);
}

#[test]
fn a_full_list_refuses_a_tag_until_one_has_matched_or_been_removed() {
    let mut it = Matcher::new();
    let [first, second] = [1, 2].map(|tag| it.add(tag, 8).unwrap());
    let delete =
        |handle| TagOperation { opcode: TagOpcode::DELETE, handle, id: 7, ..Default::default() };
    assert_eq!(it.add(3, 8), Err(PostError::Full));
    it.operate(delete(second)).unwrap();
    it.add(3, 8).unwrap();
    it.send(TagKind::Eager, 1, 8);
    assert_eq!(it.completions(), [(1, OK, WHOLE)]);
    it.operate(delete(first)).unwrap();
    assert_eq!(it.completions(), [(7, CqeStatus::TAG_ERROR, NONE)]);
    assert_eq!([4, 5].map(|tag| it.add(tag, 8).err()), [None, Some(PostError::Full)]);
}

#[test]
fn the_device_fetches_a_rendezvous_and_tells_the_sender() {
    let mut it = Matcher::new();
    it.pair.sim.post_recv(&mut it.pair.a.qp, 2, &[it.pair.a.mr.sge(100, 32)]).unwrap();
    it.add(5, FAR).unwrap();
    it.send(TagKind::Rendezvous, 5, FAR - 1);
    assert_eq!(it.completions(), [(5, OK, MATCHED), (5, OK, VALID)]);
    let (from, to) = (it.pair.a.mr.memory.clone(), &it.pair.b.mr.memory);
    assert!(to.read(0, FAR) == [from.read(FAR, FAR - 1), vec![0]].concat());
    assert_eq!(it.pair.settle(), [(1, OK), (2, OK)]);
    assert_eq!(from.read(100, 32), [vec![TagKind::Finished as u8], from.read(1, 31)].concat());
}

#[test]
fn a_rendezvous_that_does_not_fit_is_left_to_software_and_one_that_fails_ends_its_tag() {
    let mut it = Matcher::new();
    it.add(5, 100).unwrap();
    it.send(TagKind::Rendezvous, 5, 101);
    assert_eq!(it.completions(), [(5, CqeStatus::RENDEZVOUS_INCOMPLETE, WHOLE)]);
    assert_eq!(it.pair.b.mr.memory.read(0, 32), it.pair.a.mr.memory.read(0, 32));
    assert_eq!(it.pair.states(), [QpState::RTS; 2]);
    it.add(5, 8).unwrap();
    it.send(TagKind::Rendezvous, 5, 101);
    it.pair.sim.settle();
    assert_eq!(it.pair.b.cq.poll().unwrap().cqe.length, 8);

    it.add(6, MR_BYTES).unwrap();
    it.send(TagKind::Rendezvous, 6, FAR + 1);
    assert_eq!(it.completions(), [(6, OK, MATCHED), (6, CqeStatus::REMOTE_ACCESS, NONE)]);
}

#[test]
fn an_eager_message_that_does_not_fit_fails_its_tag_and_leaves_the_others() {
    let mut it = Matcher::new();
    (1..=2).for_each(|tag| _ = it.add(tag, 8).unwrap());
    it.send(TagKind::Eager, 1, 9);
    assert_eq!(it.completions(), [(1, CqeStatus::LOCAL_LENGTH, MATCHED)]);
    it.pair.connect();
    it.send(TagKind::Eager, 2, 8);
    assert_eq!(it.completions(), [(2, OK, WHOLE)]);
}

#[test]
fn an_unexpected_message_that_is_cut_short_is_not_waited_for() {
    for state in [QpState::ERROR, QpState::RESET] {
        let mut it = Matcher::new();
        it.pair.lose(&[1]);
        it.send(TagKind::Eager, 1, MTU);
        it.pair.sim.settle();
        it.add(2, 8).unwrap();
        enter(&mut it.pair.sim, &it.pair.b.qp, state);
        it.pair.connect();
        it.send(TagKind::Eager, 2, 8);
        assert_eq!(it.completions(), [(2, OK, WHOLE)]);
    }
}

#[test]
fn a_message_with_no_tag_takes_a_plain_receive() {
    let mut it = Matcher::new();
    it.pair.a.mr.memory.write(0, &[0]);
    for (opcode, length) in [(Op::SEND, 0), (Op::SEND, 100), (Op::WRITE_IMMEDIATE, 8)] {
        it.pair.post(1, opcode, 0, length);
    }
    it.pair.sim.settle();
    let opcodes: Vec<_> = it.pair.b.cq.drain().iter().map(|it| it.cqe.opcode).collect();
    assert_eq!(
        opcodes,
        [CqeOpcode::UNTAGGED_RECV, CqeOpcode::UNTAGGED_RECV, CqeOpcode::RECV_WRITE]
    );
}

#[test]
fn only_its_own_page_rings_for_a_list_and_nobody_for_the_send_queue() {
    let Matcher { mut pair, mut srq, .. } = Matcher::new();
    let (sim, b) = (&mut pair.sim, &mut pair.b);
    let (stranger, too_far) = (
        sim.open(1).unwrap(),
        Doorbell { kind: DoorbellKind::TAGS, queue: srq.number.0, index: 9 },
    );
    sim.ring_doorbell(&stranger, too_far).unwrap();
    b.post(sim, request(1, Op::WRITE, pair.a.mr.sge(0, 0)), &[]);
    sim.settle();
    assert_eq!((sim.counters(1).doorbells.ignored.get(), sim.take_events(1)), (2, vec![]));
    sim.ring_doorbell(&b.context, too_far).unwrap();
    sim.settle();
    assert_eq!(sim.take_events(1), [(EventKind::SRQ_ERROR, srq.number.0)]);

    let uc = sim.create_qp_of(Transport::UC, &b.context, &mut b.cq, CAPACITY, Some(&srq));
    assert_eq!(uc.err(), Some(Status::BAD_PARAMETER));
    assert_eq!(sim.resize_srq(&mut srq, 8), Err(Status::BAD_PARAMETER));
    sim.create_matching_srq(&stranger, 1, 1, TagShape::holding(1, 1).unwrap(), &mut b.cq).unwrap();
    assert_eq!(sim.command(1, &ClosePage { page: stranger.uar, reserved: 0 }), Err(Status::IN_USE));
}
