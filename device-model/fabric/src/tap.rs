//! A place on the links to watch packets, and to lose, delay or repeat them.

use std::{collections::BTreeMap, time::Duration};

use vhca_hca::{Payload, Time};
use vhca_wire::Headers;

use crate::network::End;

/// What happens to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It goes on.
    Pass,
    /// It is lost.
    Drop,
    /// It arrives this much later, so others can overtake it.
    Delay(Duration),
    /// It goes on, and arrives again this much later.
    Duplicate(Duration),
}

/// Sees every packet that an HCA sends.
pub trait Tap: Send {
    /// Decides the fate of a packet.
    fn inspect(&mut self, now: Time, headers: &Headers, payload: Payload<'_>) -> Verdict;
}

impl<F: FnMut(&Headers) -> Verdict + Send> Tap for F {
    fn inspect(&mut self, _: Time, headers: &Headers, _: Payload<'_>) -> Verdict {
        self(headers)
    }
}

/// Packets that arrive later. They own their bytes: their WQEs may be gone by then.
#[derive(Default)]
pub(crate) struct DelayLine {
    packets: BTreeMap<(Time, u64), (End, Headers, Vec<u8>)>,
    pushed: u64,
}

impl DelayLine {
    pub(crate) fn push(&mut self, due: Time, from: End, headers: Headers, payload: Vec<u8>) {
        self.pushed += 1;
        self.packets.insert((due, self.pushed), (from, headers, payload));
    }

    #[inline]
    pub(crate) fn pop_due(&mut self, now: Time) -> Option<(End, Headers, Vec<u8>)> {
        self.packets.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }

    pub(crate) fn next_due(&self) -> Option<Time> {
        self.packets.first_key_value().map(|(&(due, _), _)| due)
    }
}
