//! Bytes that wait to leave the process.

use std::time::Duration;

use vhca_hca::Time;

use super::Origin;

/// With more than this waiting, the senders are held.
const CONGESTED_BYTES: usize = 64 << 10;
/// Room for a turn of each of the most HCAs that can be held.
const MOST_BYTES: usize = 32 << 20;
/// The same for those who cannot be held.
const MOST_UNHELD_BYTES: usize = 1 << 20;
/// A receiver that takes nothing for this long holds nobody up. What else is sent to it is lost.
const LONGEST_STALL: Duration = Duration::from_millis(250);

/// Frames or datagrams, each straight after the last.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    /// All of them.
    pub bytes: &'a [u8],
    /// The length of each.
    pub lengths: &'a [usize],
}

impl<'a> Batch<'a> {
    /// Each by itself.
    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = self.bytes;
        self.lengths.iter().map_while(move |&length| rest.split_off(..length))
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    bytes: Vec<u8>,
    /// The bytes before this have left.
    start: usize,
    lengths: Vec<usize>,
    last_progress: Time,
}

impl Outbox {
    /// Adds what `write` appends. Returns false if there is no room.
    pub(super) fn push(
        &mut self,
        now: Time,
        origin: Option<Origin>,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> bool {
        let most = match origin {
            _ if now >= self.stalls_at() => CONGESTED_BYTES,
            Some(_) => MOST_BYTES,
            None => MOST_UNHELD_BYTES,
        };
        if self.backlog() > most {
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
        self.lengths.push(self.bytes.len() - before);
        true
    }

    /// Takes the oldest out for as long as `admit` agrees. It may change their bytes.
    pub(super) fn take(
        &mut self,
        now: Time,
        mut admit: impl FnMut(&mut [u8]) -> bool,
        send: impl FnOnce(Batch<'_>),
    ) {
        let (mut end, mut count) = (self.start, 0);
        while let Some(length) = self.lengths.get(count)
            && admit(&mut self.bytes[end..end + length])
        {
            (end, count) = (end + length, count + 1);
        }
        if count > 0 {
            send(Batch { bytes: &self.bytes[self.start..end], lengths: &self.lengths[..count] });
            self.lengths.drain(..count);
            (self.start, self.last_progress) = (end, now);
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    /// If its senders must wait, the latest time until which they must.
    pub(super) fn holds_until(&self, now: Time) -> Option<Time> {
        Some(self.stalls_at()).filter(|&end| self.backlog() > CONGESTED_BYTES && now < end)
    }

    fn stalls_at(&self) -> Time {
        self.last_progress + LONGEST_STALL
    }

    fn backlog(&self) -> usize {
        self.bytes.len() - self.start
    }
}
