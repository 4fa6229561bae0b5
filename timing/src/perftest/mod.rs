//! perftest on the timing model: what its tests would print, and the profile that matches what they have printed.

mod fit;
mod output;

use vhca_abi::{
    limits::{LINE_BYTES, PAGE_BYTES},
    qp::Transport,
    wqe::SendOpcode,
};
use vhca_profile::Profile;
use vhca_wire::Mtu;

pub use self::{
    fit::{Fit, fit},
    output::{MAX_OUTPUT_BYTES, OutputError, Reading, parse, print},
};
use crate::{
    Error,
    model::{
        Card, Resource,
        transfer::{self, Way},
        workload::{Place, Request, Thread, Workload},
    },
};

/// The longest message.
pub const MAX_BYTES: u32 = 1 << 26;
/// The most QPs of a test.
pub const MAX_QPS: u32 = 256;
/// A longer message of a stream is played as several of this size.
const SLICE_BYTES: u32 = 1 << 18;
/// A rate is measured over about this many packets.
const PACKETS: u32 = 2000;
/// A deeper send queue is played with this depth, which already hides the latency of any link.
const MAX_DEPTH: u32 = 1024;

/// What a test posts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are those of the verbs")]
pub enum Verb {
    Write,
    Read,
    Send,
    Atomic,
}

/// What a test measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Microseconds for one message.
    Latency,
    /// Millions of messages a second.
    Bandwidth,
    /// The same, in both directions together.
    Bidirectional,
}

/// One of perftest's tests on RC, with its options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    /// What it posts.
    pub verb: Verb,
    /// What it measures.
    pub kind: Kind,
    /// Whether the link is Ethernet.
    pub is_roce: bool,
    /// The path MTU.
    pub mtu: Mtu,
    /// The longest message that is inline.
    pub inline: u32,
    /// The QPs, which take the posts in turn.
    pub qps: u32,
    /// The requests that each send queue holds.
    pub depth: u32,
    /// One request in this many is signalled.
    pub moderation: u32,
    /// The requests in each post.
    pub post_list: u32,
    /// The READs or atomics in progress on a QP.
    pub reads: u32,
}

/// What a test would measure.
pub struct Figure {
    /// The figure, in the unit of the test's [`Kind`].
    pub value: f64,
    /// For a rate, what limits it.
    pub limit: Option<Resource>,
}

impl Test {
    /// The test with the options that `-a` has by default, and nothing inline.
    pub fn new(verb: Verb, kind: Kind) -> Self {
        Self {
            verb,
            kind,
            is_roce: false,
            mtu: Mtu::MAX,
            inline: 0,
            qps: 1,
            depth: 128,
            moderation: 100,
            post_list: 1,
            reads: 16,
        }
    }

    /// Runs the test on two cards of `profile`, with messages of `bytes`.
    pub fn predict(&self, profile: &Profile, bytes: u32) -> Result<Figure, Error> {
        let card = Card { is_roce: self.is_roce, ..Card::real(profile) };
        let (way, opcode) = match self.verb {
            Verb::Write => (Way::Write, SendOpcode::WRITE),
            Verb::Read => (Way::Read, SendOpcode::READ),
            Verb::Send => (Way::Send, SendOpcode::SEND),
            Verb::Atomic if profile.limits.atomics => (Way::Atomic, SendOpcode::FETCH_ADD),
            Verb::Atomic => return Err(Error::Lacks("atomics")),
        };
        if self.kind == Kind::Latency {
            return Ok(Figure {
                value: transfer::time(card, way, bytes, self.mtu, self.inline)?,
                limit: None,
            });
        }
        let length = bytes.min(SLICE_BYTES);
        let round = self.qps * self.post_list;
        let requests =
            (PACKETS / self.mtu.packets(length)).max(16).max(4 * round).next_multiple_of(round);
        let measurement = self.stream(card, opcode, length).steady(0, requests.into())?;
        let played = measurement.requests.iter().sum::<u64>() as f64;
        let value = played * 1e3 / measurement.nanoseconds * f64::from(length) / f64::from(bytes);
        Ok(Figure { value, limit: Some(measurement.limit.0) })
    }

    fn stream(&self, card: Card, opcode: SendOpcode, length: u32) -> Workload {
        let mut workload = Workload::between([card; 2]);
        let mrs =
            [0, 1].map(|node| workload.add_mr(node, u64::from(length).max(PAGE_BYTES as u64)));
        let depth = self.depth.min(MAX_DEPTH);
        let pairs: Vec<_> =
            (0..self.qps).map(|_| workload.add_pair(Transport::RC, depth)).collect();
        for qp in &mut workload.qps {
            (qp.mtu, qp.reads) =
                (Some(self.mtu.code()), Some(self.reads.min(u8::MAX.into()) as u8));
        }
        let moderation = self.moderation.min(depth);
        let is_inline =
            !opcode.is_rd_atomic() && length <= self.inline.min(card.profile.limits.inline_bytes);
        // perftest's atomics go round the cache lines of a page.
        let lines = if opcode.is_atomic() { (PAGE_BYTES / LINE_BYTES) as u32 } else { 1 };
        for node in 0..=usize::from(self.kind == Kind::Bidirectional) {
            let mut requests = Vec::new();
            for post in
                0..moderation.max(lines).next_multiple_of(moderation).div_ceil(self.post_list)
            {
                for pair in &pairs {
                    let first = post * self.post_list;
                    requests.extend((first + 1..=first + self.post_list).map(|nth| Request {
                        qp: pair[node],
                        peer: pair[1 - node],
                        is_signalled: nth.is_multiple_of(moderation),
                        is_inline,
                        local: mrs[node],
                        remote: Place {
                            offset: u64::from(nth % lines) * LINE_BYTES as u64,
                            ..mrs[1 - node]
                        },
                        ends_batch: nth == first + self.post_list,
                        ..Request::single(opcode, length)
                    }));
                }
            }
            workload.threads.push(Thread::new(node, requests, depth * self.qps));
        }
        workload
    }
}
