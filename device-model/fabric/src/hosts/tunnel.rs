//! The tunnel between this host and one other, which carries their links and the two LANs.
//!
//! Each side may have as much in flight as the other's socket can buffer, so no datagram is lost to
//! a full buffer.

use vhca_hca::Time;
use zerocopy::IntoBytes;

use super::{
    cipher::{Opened, Unreadable},
    datagram::{Header, Hello, Kind, Phase},
    session::Session,
};
use crate::{
    outbox::{Datagrams, Outbox},
    topology::{End, Host},
};

/// The smallest credit window holds several of the longest datagrams, so a quarter of it is in use
/// before a sender stops.
pub(crate) const LEAST_WINDOW: u32 = 64 << 10;
/// In the byte for a link's end, the bit which says that it lets the link come up. The others
/// count the times that it has trained the link.
pub(crate) const READY: u8 = 0x80;

pub(crate) struct SharedLink {
    pub(crate) own: End,
    pub(crate) far: End,
    pub(crate) trainings: u8,
    /// What the other host last said of its end.
    pub(crate) far_state: u8,
}

pub(crate) struct Tunnel {
    pub(crate) host: Host,
    pub(crate) links: Vec<SharedLink>,
    pub(crate) outbox: Outbox,
    /// There is none until this host has joined the others.
    pub(crate) session: Option<Session>,
    /// Why datagrams from the host's address did not open, since the host was last heard. The
    /// latest is last.
    pub(crate) doubts: Vec<Unreadable>,
    /// The host's phase, while each host hears the other.
    pub(crate) phase: Option<Phase>,
    pub(crate) refusal: Option<String>,
    /// Whether the host's latest process has said that it is shutting down.
    pub(crate) has_finished: bool,
    /// This host's heartbeats since it last heard the other. A host that has itself been stopped
    /// for a while thus blames nobody.
    pub(crate) silence: u32,
    pub(crate) must_greet: bool,
    /// Whether flow control withholds credit from the host.
    pub(crate) is_held: bool,
    window: u64,
    sent: u64,
    acknowledged: u64,
    taken: u64,
    credited: u64,
    pub(crate) datagrams_sent: u64,
    pub(crate) datagrams_received: u64,
}

/// About what Linux charges a socket for a datagram.
fn cost(datagram: &[u8]) -> u64 {
    2 * datagram.len() as u64 + 1024
}

impl Tunnel {
    pub(crate) fn new(host: Host) -> Self {
        Self {
            host,
            links: Vec::new(),
            outbox: Outbox::default(),
            session: None,
            doubts: Vec::new(),
            phase: None,
            refusal: None,
            has_finished: false,
            silence: 0,
            must_greet: true,
            is_held: false,
            window: 0,
            sent: 0,
            acknowledged: 0,
            taken: 0,
            credited: 0,
            datagrams_sent: 0,
            datagrams_received: 0,
        }
    }

    pub(crate) fn is_up(&self) -> bool {
        self.phase.is_some()
    }

    /// Begins afresh with a process that has just been met.
    pub(crate) fn restart(&mut self) {
        (self.sent, self.acknowledged, self.taken, self.credited) = (0, 0, 0, 0);
        self.refusal = None;
        self.has_finished = false;
        self.must_greet = true;
        self.doubts.clear();
    }

    /// Notes a hello that has not been refused.
    pub(crate) fn agree(&mut self, own: &Hello, hello: &Hello) {
        // This host's socket must hold what has not yet left, too.
        self.window = hello.window.get().min(own.window.get()).max(LEAST_WINDOW).into();
        self.refusal = None;
        self.doubts.clear();
    }

    /// Takes the counts of a header that is from and for the processes that run now.
    pub(crate) fn hear(&mut self, header: &Header) {
        self.taken = self.taken.max(header.sent.get());
        self.acknowledged = self.acknowledged.max(header.taken.get()).min(self.sent);
        self.silence = 0;
        self.datagrams_received += 1;
    }

    /// Sends as much of the outbox as the other host has room for.
    pub(crate) fn flush(&mut self, now: Time, send: impl FnOnce(Datagrams<'_>)) {
        let mut outbox = std::mem::take(&mut self.outbox);
        let admit = |datagram: &mut [u8]| {
            let fits = self.sent - self.acknowledged + cost(datagram) <= self.window;
            if fits {
                self.sent += cost(datagram);
                self.seal(datagram);
            }
            fits
        };
        outbox.take(now, admit, send);
        self.outbox = outbox;
    }

    /// Whether the other host should hear of the room that this one has made.
    pub(crate) fn owes_credit(&self) -> bool {
        !self.is_held && self.taken - self.credited > self.window / 4
    }

    /// A datagram that does not wait for credit: a hello, with the links' states, or mere credit.
    pub(crate) fn notice(&mut self, hello: Option<(&Hello, &[u8])>) -> Vec<u8> {
        let mut datagram = Vec::new();
        Header::new(hello.map_or(Kind::CREDIT, |_| Kind::HELLO), 0, 0).append(
            &mut datagram,
            |bytes| {
                bytes.extend(
                    hello.iter().flat_map(|(hello, links)| hello.as_bytes().iter().chain(*links)),
                );
            },
        );
        self.seal(&mut datagram);
        datagram
    }

    /// The datagram that proves to the sender of `question` that this process is alive.
    pub(crate) fn answer(&mut self, question: &Opened<'_>) -> Vec<u8> {
        let header = Header { receiver: question.sender, ..Header::new(Kind::ANSWER, 0, 0) };
        let mut datagram = Vec::new();
        header.append(&mut datagram, |bytes| bytes.extend(question.number.to_be_bytes()));
        self.datagrams_sent += 1;
        self.session.iter_mut().for_each(|session| session.seal(&mut datagram));
        datagram
    }

    fn seal(&mut self, datagram: &mut [u8]) {
        if !self.is_held {
            self.credited = self.taken;
        }
        self.datagrams_sent += 1;
        let (Some(session), Some(header)) = (&mut self.session, Header::of(datagram)) else {
            return datagram.fill(0);
        };
        header.receiver = session.far_run;
        header.sent = self.sent.into();
        header.taken = self.credited.into();
        session.seal(datagram);
    }
}
