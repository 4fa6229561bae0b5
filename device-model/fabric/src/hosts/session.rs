//! Decides which process of another host is its present one, and takes each of its datagrams once.
//!
//! An authentic datagram may have been recorded at any time, so a process must prove that it is
//! alive before it is believed. A host that gets a hello which does not name its own process sends
//! an answer, which names the hello's process and quotes the hello's number. That process *meets*
//! the one that has answered, if it sent the quoted datagram after it last met any. It answers the
//! answer, and so is met in turn:
//!
//! ```text
//! A -> B   hello 1, for nobody
//! B -> A   answer 7, for A, quoting 1     A meets B, and takes only B's numbers above 7
//! A -> B   answer 2, for B, quoting 7     B meets A, and takes only A's numbers above 2
//! ```
//!
//! A recording cannot name a receiver that has started since. After the sender has restarted, an
//! answer of its earlier process quotes a number from before the last meeting. So neither host
//! needs a clock, or any state on disk.

use std::net::SocketAddr;

use super::cipher::{Cipher, Key, Opened, Run, Unreadable};

/// A datagram that has been overtaken by this many is taken for a replay.
const REPLAY_WINDOW: usize = 1024;
/// The receiver that a host names before it has met any process.
pub(crate) const NOBODY: Run = [0; 16];

pub(crate) struct Session {
    pub(crate) own_run: Run,
    /// The process that was last met.
    pub(crate) far_run: Run,
    outgoing: Cipher,
    incoming: Cipher,
    /// The number of the last datagram that was sealed. The number is the nonce, so it never goes
    /// back.
    sealed: u64,
    /// The value of `sealed` at the last meeting.
    met_after: u64,
    /// For each remainder of a number, the highest number that has been taken.
    taken: Box<[u64; REPLAY_WINDOW]>,
    highest: u64,
    latest_hello: u64,
}

impl Session {
    pub(crate) fn new(key: &Key, own_run: Run, own: SocketAddr, far: SocketAddr) -> Self {
        Self {
            own_run,
            far_run: NOBODY,
            outgoing: Cipher::new(key, own, far),
            incoming: Cipher::new(key, far, own),
            sealed: 0,
            met_after: 0,
            taken: Box::new([0; REPLAY_WINDOW]),
            highest: 0,
            latest_hello: 0,
        }
    }

    pub(crate) fn seal(&mut self, datagram: &mut [u8]) {
        self.sealed += 1;
        self.outgoing.seal(self.own_run, self.sealed, datagram);
    }

    pub(crate) fn open<'a>(&mut self, datagram: &'a mut [u8]) -> Result<Opened<'a>, Unreadable> {
        self.incoming.open(datagram)
    }

    /// Meets the sender of an answer, unless the number that it has `quoted` is out of date.
    pub(crate) fn meet(&mut self, answer: &Opened<'_>, quoted: u64) -> bool {
        let is_fresh = self.met_after < quoted && quoted <= self.sealed;
        if is_fresh {
            self.far_run = answer.sender;
            self.met_after = self.sealed;
            self.taken.fill(answer.number);
            (self.highest, self.latest_hello) = (answer.number, answer.number);
        }
        is_fresh
    }

    /// Notes a number of the present process. Returns false if it has been taken or is too old.
    pub(crate) fn admit(&mut self, number: u64, is_hello: bool) -> bool {
        let slot = &mut self.taken[number as usize % REPLAY_WINDOW];
        // A hello that has been overtaken by another would put the links into an earlier state.
        let is_new = number > *slot
            && self.highest.saturating_sub(number) < REPLAY_WINDOW as u64
            && (!is_hello || number > self.latest_hello);
        if is_new {
            *slot = number;
            self.highest = self.highest.max(number);
            if is_hello {
                self.latest_hello = number;
            }
        }
        is_new
    }
}
