//! Bytes that wait to leave the process.

use std::{collections::VecDeque, time::Duration};

use vhca_hca::Time;

/// With more than this waiting, HCAs are held.
const CONGESTED_BYTES: usize = 64 << 10;
/// With more than this waiting, other hosts are held too. Hosts that forward for each other would
/// wait in a circle, so this is more than the HCAs' own limits usually let them have in flight.
const CONGESTED_TRANSIT_BYTES: usize = 16 << 20;
/// This is room for one quantum of each of the most HCAs that can be held.
const MOST_BYTES: usize = 32 << 20;
/// Senders that cannot be held may have this much waiting, whatever the others have.
const MOST_UNHELD_BYTES: usize = 1 << 20;
/// A receiver that takes nothing for this long holds nobody up. What else is sent to it is lost.
const LONGEST_STALL: Duration = Duration::from_millis(250);

/// A sender that can be held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Hca(usize),
    Tunnel(usize),
}

/// Frames or datagrams, each straight after the last.
#[derive(Clone, Copy)]
pub struct Datagrams<'a> {
    /// The bytes of all the datagrams.
    pub bytes: &'a [u8],
    /// The length of each.
    pub lengths: &'a [usize],
}

impl<'a> Datagrams<'a> {
    /// Returns each datagram by itself.
    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = self.bytes;
        self.lengths.iter().map_while(move |&length| rest.split_off(..length))
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    bytes: Vec<u8>,
    /// The bytes before this have left.
    start: usize,
    lengths: Vec<usize>,
    last_progress: Time,
    /// For each datagram whose sender cannot be held, where it ends in a count of all bytes so far,
    /// and its length.
    unheld: VecDeque<(u64, usize)>,
    unheld_bytes: usize,
    /// The bytes that have left.
    taken: u64,
}

impl Outbox {
    /// Adds what `write` appends. Returns false if there is no room.
    pub(crate) fn push(
        &mut self,
        now: Time,
        origin: Option<Origin>,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> bool {
        let most = if now >= self.stalls_at() { CONGESTED_BYTES } else { MOST_BYTES };
        if self.backlog() > most || (origin.is_none() && self.unheld_bytes > MOST_UNHELD_BYTES) {
            return false;
        }
        if self.is_empty() {
            self.last_progress = now;
        }
        if self.start >= self.backlog() {
            self.bytes.drain(..std::mem::take(&mut self.start));
        }
        let before = self.bytes.len();
        write(&mut self.bytes);
        let length = self.bytes.len() - before;
        self.lengths.push(length);
        if origin.is_none() {
            self.unheld.push_back((self.taken + self.backlog() as u64, length));
            self.unheld_bytes += length;
        }
        true
    }

    /// Takes the oldest datagrams out for as long as `admit` agrees, which may change their bytes.
    pub(crate) fn take(
        &mut self,
        now: Time,
        mut admit: impl FnMut(&mut [u8]) -> bool,
        send: impl FnOnce(Datagrams<'_>),
    ) {
        let mut end = self.start;
        let mut count = 0;
        while let Some(length) = self.lengths.get(count)
            && admit(&mut self.bytes[end..end + length])
        {
            end += length;
            count += 1;
        }
        if count > 0 {
            send(Datagrams {
                bytes: &self.bytes[self.start..end],
                lengths: &self.lengths[..count],
            });
            self.lengths.drain(..count);
            self.taken += (end - self.start) as u64;
            self.start = end;
            self.last_progress = now;
            let gone = self.unheld.partition_point(|&(end, _)| end <= self.taken);
            self.unheld_bytes -= self.unheld.drain(..gone).map(|(_, length)| length).sum::<usize>();
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    /// If `origin` must wait, the latest time until which it must.
    pub(crate) fn holds_until(&self, now: Time, origin: Origin) -> Option<Time> {
        let most = if matches!(origin, Origin::Hca(_)) {
            CONGESTED_BYTES
        } else {
            CONGESTED_TRANSIT_BYTES
        };
        Some(self.stalls_at()).filter(|&end| self.backlog() > most && now < end)
    }

    fn stalls_at(&self) -> Time {
        self.last_progress + LONGEST_STALL
    }

    fn backlog(&self) -> usize {
        self.bytes.len() - self.start
    }
}
