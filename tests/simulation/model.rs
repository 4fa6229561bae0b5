//! The reference model: what verbs promise. It knows nothing of packets, PSNs or retries.
//!
//! A reliable request takes effect on the heap's expected bytes when it is posted, as if the link
//! were instant. Memory must agree by the time that a completion says so.

use std::collections::{BTreeMap, VecDeque};

use vhca_abi::{
    cqe::{CqeFlags, CqeOpcode, CqeStatus},
    qp::Transport,
    queue::SendRequest,
    wqe::{AtomicOperands, SendFlags, SendOpcode as Op},
};
use vhca_sim::Completion;

use crate::{
    heap::{Heap, Span},
    link::{Address, Faults},
};

const GRH_BYTES: usize = 40;
/// Where a GRH has its two GIDs.
const GRH_GIDS: usize = 8;

/// A send request that has not been seen to complete.
pub struct Work {
    pub id: u64,
    pub opcode: Op,
    pub signalled: bool,
    pub length: usize,
    /// The peer's memory that a reliable request uses.
    pub remote: Option<Span>,
    /// What is software's again after it.
    pub buffers: Vec<Span>,
}

/// What a receive's CQE says of its message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Envelope {
    pub opcode: CqeOpcode,
    pub length: usize,
    pub flags: CqeFlags,
    pub immediate: [u8; 4],
}

impl Envelope {
    pub fn of(request: &SendRequest, length: usize, channel: &Channel) -> Self {
        let (kind, immediate) = match request.opcode {
            Op::SEND_IMMEDIATE | Op::WRITE_IMMEDIATE => (CqeFlags::IMMEDIATE, request.immediate),
            Op::SEND_INVALIDATE => (CqeFlags::INVALIDATED, request.remote_key.0.to_le_bytes()),
            _ => Default::default(),
        };
        let is_write = request.opcode == Op::WRITE_IMMEDIATE;
        Self {
            opcode: if is_write { CqeOpcode::RECV_WRITE } else { CqeOpcode::RECV },
            length: length + if channel.transport == Transport::UD { GRH_BYTES } else { 0 },
            flags: kind
                | CqeFlags::SOLICITED.when(request.flags.contains(SendFlags::SOLICITED))
                | CqeFlags::GRH.when(channel.gids.is_some()),
            immediate,
        }
    }
}

/// A request that uses up a receive.
pub struct Message {
    pub id: u64,
    pub envelope: Envelope,
    pub bytes: Vec<u8>,
    /// Where a UC WRITE puts them.
    pub target: Option<Span>,
    pub arrivals: u32,
}

/// The messages from one send queue, through one QP, to one receive queue.
pub struct Channel {
    pub sender: usize,
    pub inbox: usize,
    pub transport: Transport,
    pub from: Address,
    pub to: Address,
    /// The source and destination GIDs, for datagrams with a GRH.
    pub gids: Option<Vec<u8>>,
    pub messages: Vec<Message>,
    pub arrived: usize,
    pub last_receive: u64,
}

/// A receive queue: a QP's own, or an SRQ.
pub struct Receives {
    pub is_shared: bool,
    /// By id, which is the order of posting.
    pub posted: BTreeMap<u64, Vec<Span>>,
}

pub struct Model {
    pub heap: Heap,
    pub senders: Vec<VecDeque<Work>>,
    pub inboxes: Vec<Receives>,
    pub channels: Vec<Channel>,
    /// A UC WRITE can land long after it completes, so its target is not used again.
    pub unreliable_writes: Vec<(Span, Vec<u8>)>,
    pub faults: Faults,
    /// Whether a responder's CQE is visible before its ACK. The specification does not promise it.
    pub has_prompt_cqes: bool,
}

impl Model {
    /// Does a reliable WRITE, READ or atomic.
    pub fn access(&mut self, opcode: Op, local: &[Span], remote: Span, operands: AtomicOperands) {
        let heap = &mut self.heap;
        if matches!(opcode, Op::WRITE | Op::WRITE_IMMEDIATE) {
            return heap.expect(&[remote], &heap.expected(local));
        }
        let old = heap.expected(&[remote]);
        heap.expect(local, &old);
        if opcode != Op::READ {
            let old = u64::from_le_bytes(old.try_into().unwrap());
            let new = match opcode {
                Op::FETCH_ADD => old.wrapping_add(operands.swap_or_add),
                Op::ATOMIC_WRITE => operands.swap_or_add,
                _ if old == operands.compare => operands.swap_or_add,
                _ => old,
            };
            heap.expect(&[remote], &new.to_le_bytes());
        }
    }

    /// The requests in progress that use any of `span`.
    pub fn users(&self, sender: usize, span: Span) -> impl Iterator<Item = &Work> {
        let uses = move |work: &&Work| work.remote.is_some_and(|remote| remote.overlaps(span));
        self.senders[sender].iter().filter(uses)
    }

    /// Takes a send CQE. The receives that completed with it or earlier must have been taken.
    pub fn complete_send(&mut self, sender: usize, Completion { id, cqe, .. }: Completion) {
        let queue = &mut self.senders[sender];
        let place = queue.iter().position(|work| work.signalled).expect("a CQE for no request");
        let done: Vec<_> = queue.drain(..=place).collect();
        let work = &done[place];
        assert_eq!(
            (id, cqe.status, cqe.opcode, cqe.length as usize),
            (work.id, CqeStatus::SUCCESS, completes_as(work.opcode), work.length),
            "the completion of a {:?}",
            work.opcode
        );
        for channel in &self.channels {
            if self.has_prompt_cqes && channel.sender == sender && channel.transport.is_reliable() {
                let awaited = channel.messages.get(channel.arrived);
                assert!(
                    awaited.is_none_or(|next| next.id > id),
                    "{id} completed before it arrived"
                );
            }
        }
        for remote in done.iter().filter_map(|work| work.remote) {
            if self.users(sender, remote).next().is_none() {
                self.heap.check_and_overwrite(&[remote]);
            }
        }
        done.iter().for_each(|work| self.heap.recycle(&work.buffers));
    }

    /// Takes a receive's CQE, which came on a CQ of the QP at `to`.
    pub fn complete_receive(&mut self, to: Address, Completion { id, cqe, .. }: Completion) {
        assert_eq!(cqe.status, CqeStatus::SUCCESS, "receive {id}");
        let inbox = self.inboxes.iter().position(|inbox| inbox.posted.contains_key(&id));
        let inbox = inbox.expect("a CQE for no receive");
        let Receives { is_shared, posted } = &mut self.inboxes[inbox];
        assert!(*is_shared || posted.keys().next() == Some(&id), "receive {id} is not the oldest");
        let list = posted.remove(&id).unwrap();

        let route = (inbox, (cqe.source_lid, cqe.source_qp), to);
        let index = self.channels.iter().position(|it| (it.inbox, it.from, it.to) == route);
        let index = index.expect("a message from a QP that sends nothing here");
        let (opcode, length) = (cqe.opcode, cqe.length as usize);
        let envelope = Envelope { opcode, length, flags: cqe.flags, immediate: cqe.immediate };
        let place = self.identify(&self.channels[index], envelope, &list);

        let channel = &mut self.channels[index];
        assert!(channel.last_receive < id, "a QP took receive {id} out of order");
        (channel.last_receive, channel.arrived) = (id, channel.arrived + 1);
        let message = &mut channel.messages[place];
        message.arrivals += 1;
        assert!(message.arrivals <= self.faults.most_copies(), "{} came too often", message.id);
        if let Some(target) = message.target {
            self.heap.expect(&[target], &message.bytes);
            self.heap.check(&[target]);
        }
        let (sender, message_id) = (channel.sender, message.id);
        self.tolerate_fragments(&list, |other| other == index);
        let channel = &self.channels[index];
        if opcode == CqeOpcode::RECV {
            let header = self.header(channel, &list);
            self.heap.expect(&list, &[header.as_slice(), &channel.messages[place].bytes].concat());
        }
        self.heap.recycle(&list);
        self.check_writes_up_to(sender, message_id);
    }

    /// Whether every request has completed, and every message that must arrive has.
    pub fn is_done(&self) -> bool {
        let has_all = |it: &Channel| self.may_lose(it) || it.arrived == it.messages.len();
        self.senders.iter().all(VecDeque::is_empty) && self.channels.iter().all(has_all)
    }

    /// Checks all memory, once the link is empty.
    pub fn finish(&mut self) {
        for (target, bytes) in &self.unreliable_writes {
            if self.faults.any() {
                self.heap.tolerate(&[*target], &[bytes]);
            } else {
                self.heap.expect(&[*target], bytes);
            }
        }
        for inbox in 0..self.inboxes.len() {
            let feeds: Vec<_> = self.channels.iter().map(|it| it.inbox == inbox).collect();
            for list in std::mem::take(&mut self.inboxes[inbox].posted).values() {
                self.tolerate_fragments(list, |channel| feeds[channel]);
            }
        }
        self.heap.check_every_mr();
    }

    fn may_lose(&self, channel: &Channel) -> bool {
        self.faults.any() && !channel.transport.is_reliable()
    }

    /// Which of the channel's messages a receive has got.
    fn identify(&self, channel: &Channel, envelope: Envelope, list: &[Span]) -> usize {
        if !self.may_lose(channel) {
            let next = channel.messages.get(channel.arrived).map(|message| message.envelope);
            assert_eq!(Some(envelope), next, "not the next message from {:?}", channel.from);
            return channel.arrived;
        }
        let received = self.heap.actual(list);
        let data = &received[self.header(channel, list).len()..];
        let fits = |message: &Message| {
            message.envelope == envelope
                && (message.target.is_some() || data.starts_with(&message.bytes))
        };
        // Short messages can be alike.
        let alike = channel.messages.iter().enumerate().filter(|(_, message)| fits(message));
        let least_seen = alike.min_by_key(|(_, message)| message.arrivals);
        least_seen.unwrap_or_else(|| panic!("{:?} sent no such {envelope:?}", channel.from)).0
    }

    /// What a receive should have before its message.
    fn header(&self, channel: &Channel, list: &[Span]) -> Vec<u8> {
        match &channel.gids {
            Some(gids) => [&self.heap.actual(list)[..GRH_GIDS], gids].concat(),
            None if channel.transport == Transport::UD => {
                self.heap.expected(list)[..GRH_BYTES].to_vec()
            }
            None => Vec::new(),
        }
    }

    /// A UC SEND that loses a packet leaves its first ones in the receive.
    fn tolerate_fragments(&mut self, list: &[Span], is_source: impl Fn(usize) -> bool) {
        let sources = self.channels.iter().enumerate().filter(|&(index, channel)| {
            self.faults.any() && channel.transport == Transport::UC && is_source(index)
        });
        let sends = sources.flat_map(|(_, it)| &it.messages).filter(|it| it.target.is_none());
        let sends: Vec<_> = sends.map(|message| message.bytes.as_slice()).collect();
        if !sends.is_empty() {
            self.heap.tolerate(list, &sends);
        }
    }

    /// A message's arrival shows that the WRITEs and atomics up to it have landed.
    fn check_writes_up_to(&self, sender: usize, id: u64) {
        let earlier = self.senders[sender].iter().take_while(|work| work.id <= id);
        for remote in earlier.filter(|work| work.opcode != Op::READ).filter_map(|work| work.remote)
        {
            if self.users(sender, remote).all(|user| user.id <= id) {
                self.heap.check(&[remote]);
            }
        }
    }
}

fn completes_as(opcode: Op) -> CqeOpcode {
    match opcode {
        Op::WRITE | Op::WRITE_IMMEDIATE => CqeOpcode::WRITE,
        Op::READ => CqeOpcode::READ,
        Op::COMPARE_SWAP => CqeOpcode::COMPARE_SWAP,
        Op::FETCH_ADD => CqeOpcode::FETCH_ADD,
        Op::FLUSH => CqeOpcode::FLUSH,
        Op::ATOMIC_WRITE => CqeOpcode::ATOMIC_WRITE,
        Op::BIND => CqeOpcode::BIND,
        Op::INVALIDATE => CqeOpcode::INVALIDATE,
        _ => CqeOpcode::SEND,
    }
}
