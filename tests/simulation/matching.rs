//! Tag matching over a bad link, with a receiver that shares the work with its device as MPI does.
//!
//! However the posts and the arrivals interleave, each message must get the oldest receive that
//! matches it and that no earlier message has got.

use std::collections::{BTreeMap, HashMap, VecDeque};

use fastrand::Rng;
use vhca_abi::{
    cqe::{CqeFlags, CqeOpcode, CqeStatus},
    event::EventKind,
    ids::Lid,
    qp::{QpState, Transport},
    queue::{QpCapacity, SendRequest},
    tags::{TagFlags, TagOpcode, TagOperation, TagShape},
    wqe::{SendFlags, SendOpcode},
};
use vhca_hca::CacheSize;
use vhca_sim::{Completion, Context, Cq, Qp, Settings, Sim, Srq, TagList};
use vhca_wire::{RendezvousHeader, Reth, TagHeader, TagKind};

use crate::{
    heap::{Heap, Span},
    link::{Faults, Link},
    random::Draw,
    run::PATIENCE,
    tally::Tally,
};

pub const EXERCISED: [&str; 7] = [
    "tags.matched",
    "tags.rendezvous",
    "tags.unexpected",
    "paging.faults",
    "transport.timeouts",
    "transport.rnr_naks_sent",
    "tags taken back",
];
const MESSAGES: usize = 24;
const LONGEST: usize = 1500;
const HEADERS: usize = TagHeader::BYTES + RendezvousHeader::BYTES;
const BOUNCE_BUFFERS: u32 = 4;

struct Message {
    sender: usize,
    header: TagHeader,
    /// What is sent.
    wire: Span,
    data: Span,
}

#[derive(Clone, Copy)]
struct Receive {
    tag: u64,
    mask: u64,
    buffer: Span,
}

impl Receive {
    fn matches(&self, message: &Message) -> bool {
        (self.tag ^ message.header.tag) & self.mask == 0
    }
}

struct Run {
    rng: Rng,
    sim: Sim,
    heap: Heap,
    tally: Tally,
    /// The senders', and the receiver's.
    contexts: [Context; 2],
    cqs: [Cq; 2],
    senders: Vec<Qp>,
    srq: Srq,
    tags: TagList,
    messages: Vec<Message>,
    receives: Vec<Receive>,
    bounce_buffers: Vec<Span>,
    /// Where the senders take the end of a rendezvous.
    answers: Vec<Span>,
    /// The receives in the device's list, with their handles.
    posted: Vec<(usize, u32)>,
    unexpected: VecDeque<usize>,
    handled: u32,
    /// The message of each receive.
    pairs: BTreeMap<usize, usize>,
    /// The CQEs that are still to come, on both sides.
    awaited: usize,
}

/// Panics if a message has gone to the wrong receive, or has not arrived whole.
pub fn run(seed: u64) -> Tally {
    let mut run = Run::new(Rng::with_seed(seed));
    let (mut sent, mut posted, eagerness) = (0, 0, run.rng.pick(&[1, 4, 16]));
    for passes in 0.. {
        if sent < MESSAGES && run.rng.one_in(4) {
            run.send(sent);
            sent += 1;
        }
        if posted < MESSAGES && run.rng.one_in(eagerness) {
            run.post(posted);
            posted += 1;
        }
        if !run.sim.step() {
            run.sim.sleep(8 * run.rng.duration());
        }
        run.serve_faults();
        if run.rng.bool() {
            run.poll();
        }
        if (sent, posted, run.awaited) == (MESSAGES, MESSAGES, 0) {
            break;
        }
        assert!(passes < PATIENCE, "{} CQEs never came", run.awaited);
    }
    assert_eq!(run.pairs, run.right_pairs());
    run.heap.check_every_mr();
    run.sim.fabric.stats().hcas.iter().for_each(|hca| run.tally.add_counters(&hca.counters));
    run.tally
}

impl Run {
    fn new(mut rng: Rng) -> Self {
        let faults = Faults::random(&mut rng);
        let mut sim = Sim::new(2, CacheSize::new(rng.pick(&[1, 4, 512])).unwrap()).unwrap();
        let contexts = [0, 1].map(|node| sim.open(node).unwrap());
        let mut cqs = contexts.each_ref().map(|context| sim.create_cq(context, 256).unwrap());
        let shape = TagShape::holding(MESSAGES as u32, 64).unwrap();
        let (srq, tags) =
            sim.create_matching_srq(&contexts[1], BOUNCE_BUFFERS, 1, shape, &mut cqs[1]).unwrap();
        let (mut senders, mut peers) = (Vec::new(), HashMap::new());
        for _ in 0..rng.u32(1..=3) {
            let capacity = QpCapacity { send_wqes: 32, recv_wqes: 32, ..QpCapacity::default() };
            let near = sim.create_qp(&contexts[0], &mut cqs[0], capacity).unwrap();
            let capacity = QpCapacity { send_wqes: rng.pick(&[4, 16]), ..QpCapacity::default() };
            let far = sim
                .create_qp_of(Transport::RC, &contexts[1], &mut cqs[1], capacity, Some(&srq))
                .unwrap();
            let mut settings = Settings::default();
            (settings.0.mtu, settings.0.timeout) = (rng.u8(1..=4), rng.u8(5..=14));
            sim.connect(&near, &far, settings, QpState::RTS).unwrap();
            sim.connect(&far, &near, settings, QpState::RTS).unwrap();
            let ends = [(Lid(1), near.number), (Lid(2), far.number)];
            peers.extend([(ends[0], ends[1]), (ends[1], ends[0])]);
            senders.push(near);
        }
        sim.fabric.set_tap(Some(Box::new(Link::new(faults, rng.fork(), peers))));
        let mut run = Self {
            heap: Heap::new(rng.fork(), faults.has_odp),
            rng,
            sim,
            tally: Tally::default(),
            contexts,
            cqs,
            senders,
            srq,
            tags,
            messages: Vec::new(),
            receives: Vec::new(),
            bounce_buffers: Vec::new(),
            answers: Vec::new(),
            posted: Vec::new(),
            unexpected: VecDeque::new(),
            handled: 0,
            pairs: BTreeMap::new(),
            awaited: 0,
        };
        for id in 0..BOUNCE_BUFFERS {
            let buffer = run.take(1, HEADERS + LONGEST);
            run.srq.post(id.into(), &[run.heap.sge(buffer)]).unwrap();
            run.bounce_buffers.push(buffer);
        }
        run
    }

    fn take(&mut self, node: usize, length: usize) -> Span {
        self.heap.take(&mut self.sim, &self.contexts[node], length, 1)
    }

    /// It names its sender, since nothing orders the messages of two.
    fn any_tag(&mut self) -> (usize, u64) {
        let sender = self.rng.usize(..self.senders.len());
        (sender, ((sender as u64) << 60) | self.rng.u64(..4))
    }

    fn send(&mut self, index: usize) {
        let ((sender, tag), kind) =
            (self.any_tag(), self.rng.pick(&[TagKind::Eager, TagKind::Rendezvous]));
        let header = TagHeader { kind, context: (index as u32).to_be_bytes(), tag };
        let length = self.rng.length(256, LONGEST);
        let whole = self.take(0, HEADERS + length);
        let (wire, data) = match kind {
            TagKind::Eager => {
                (whole.part(0, TagHeader::BYTES + length), whole.part(TagHeader::BYTES, length))
            }
            _ => (whole.part(0, HEADERS), whole.part(HEADERS, length)),
        };
        let source = self.heap.sge(data);
        let offer = RendezvousHeader(Reth {
            address: source.address,
            rkey: source.key,
            length: source.length,
        });
        self.heap.write(whole, &[header.encode(), offer.encode()].concat());
        if kind == TagKind::Rendezvous {
            let answer = self.take(0, HEADERS);
            self.sim
                .post_recv(
                    &mut self.senders[sender],
                    self.answers.len() as u64,
                    &[self.heap.sge(answer)],
                )
                .unwrap();
            self.answers.push(answer);
        }
        let request = SendRequest {
            opcode: SendOpcode::SEND,
            flags: SendFlags::SIGNALLED,
            ..Default::default()
        };
        self.senders[sender].send.post(&request, &[self.heap.sge(wire)]).unwrap();
        self.sim.ring(&mut self.senders[sender]).unwrap();
        self.messages.push(Message { sender, header, wire, data });
        self.awaited += 2;
    }

    fn post(&mut self, index: usize) {
        let ((_, tag), mask) = (self.any_tag(), self.rng.pick(&[u64::MAX, !1, !3]));
        let receive = Receive { tag, mask, buffer: self.take(1, LONGEST) };
        self.receives.push(receive);
        match self.unexpected.iter().position(|&message| receive.matches(&self.messages[message])) {
            Some(place) => _ = self.pairs.insert(index, self.unexpected.remove(place).unwrap()),
            None => {
                let (recv_id, buffer) = (index as u64, self.heap.sge(receive.buffer));
                let handle = self.operate(TagOperation {
                    opcode: TagOpcode::ADD,
                    recv_id,
                    tag,
                    mask,
                    buffer,
                    ..Default::default()
                });
                self.posted.push((index, handle));
            }
        }
    }

    fn operate(&mut self, operation: TagOperation) -> u32 {
        let operation =
            TagOperation { flags: TagFlags::SYNC, unexpected: self.handled, ..operation };
        self.sim.post_tag(&mut self.tags, operation).unwrap()
    }

    fn serve_faults(&mut self) {
        for node in 0..2 {
            for (kind, _) in self.sim.take_events(node) {
                assert_eq!(kind, EventKind::PAGE_FAULT);
                self.heap.kernel.take_faults(&mut self.sim, node);
            }
        }
        self.heap.kernel.act(&mut self.sim);
    }

    fn poll(&mut self) {
        for completion @ Completion { id, cqe, .. } in
            [self.cqs[1].drain(), self.cqs[0].drain()].concat()
        {
            assert_eq!(cqe.status, CqeStatus::SUCCESS, "{completion:?}");
            match cqe.opcode {
                CqeOpcode::SEND => self.awaited -= 1,
                CqeOpcode::RECV => self.take_answer(id, &completion),
                _ if cqe.flags == CqeFlags::NONE => self.take_unexpected(&completion),
                _ => self.take_match(&completion),
            }
        }
    }

    fn take_match(&mut self, &Completion { id, cqe, .. }: &Completion) {
        let receive = id as usize;
        if cqe.flags.contains(CqeFlags::MATCHED) {
            let message = u32::from_be_bytes(cqe.message_context) as usize;
            assert_eq!(cqe.message_tag, self.messages[message].header.tag);
            assert_eq!(self.pairs.insert(receive, message), None);
            self.posted.retain(|posted| posted.0 != receive);
            self.awaited += usize::from(self.messages[message].header.kind == TagKind::Rendezvous);
        }
        if cqe.flags.contains(CqeFlags::DATA_VALID) {
            let (data, buffer) =
                (self.messages[self.pairs[&receive]].data, self.receives[receive].buffer);
            assert_eq!(cqe.length as usize, data.length);
            self.heap.expect(&[buffer], &self.heap.expected(&[data]));
            self.heap.check(&[buffer]);
            self.awaited -= 1;
        }
    }

    fn take_unexpected(&mut self, &Completion { id, cqe, .. }: &Completion) {
        let buffer = self.bounce_buffers[id as usize];
        let header = TagHeader::decode(&self.heap.actual(&[buffer])).unwrap();
        let index = u32::from_be_bytes(header.context) as usize;
        let message = &self.messages[index];
        assert_eq!((cqe.opcode, cqe.length as usize), (CqeOpcode::TAG_RECV, message.wire.length));
        self.heap.expect(&[buffer], &self.heap.expected(&[message.wire]));
        self.heap.check(&[buffer]);
        self.srq.post(id, &[self.heap.sge(buffer)]).unwrap();
        (self.handled, self.awaited) = (self.handled + 1, self.awaited - 1);
        // A tag that was added too late for it is taken back. That cannot fail, and so has no CQE.
        let operation =
            match self.posted.iter().position(|posted| self.receives[posted.0].matches(message)) {
                Some(place) => {
                    let (receive, handle) = self.posted.remove(place);
                    self.pairs.insert(receive, index);
                    self.tally.add("tags taken back", 1);
                    TagOperation { opcode: TagOpcode::DELETE, handle, ..Default::default() }
                }
                None => {
                    self.unexpected.push_back(index);
                    TagOperation { opcode: TagOpcode::SYNC, ..Default::default() }
                }
            };
        self.operate(operation);
    }

    /// Takes the SEND that ends a rendezvous.
    fn take_answer(&mut self, id: u64, Completion { cqe, .. }: &Completion) {
        let buffer = self.answers[id as usize];
        let header = TagHeader::decode(&self.heap.actual(&[buffer])).unwrap();
        let message = &self.messages[u32::from_be_bytes(header.context) as usize];
        assert_eq!((cqe.qp, cqe.length as usize), (self.senders[message.sender].number, HEADERS));
        self.heap.expect(&[buffer], &self.heap.expected(&[message.wire]));
        self.heap.expect(&[buffer], &[TagKind::Finished as u8]);
        self.heap.check(&[buffer]);
        self.awaited -= 1;
    }

    fn right_pairs(&self) -> BTreeMap<usize, usize> {
        let mut pairs = BTreeMap::new();
        for (index, message) in self.messages.iter().enumerate() {
            let is_its = |receive: &usize| {
                !pairs.contains_key(receive) && self.receives[*receive].matches(message)
            };
            if let Some(receive) = (0..MESSAGES).find(is_its) {
                pairs.insert(receive, index);
            }
        }
        pairs
    }
}
