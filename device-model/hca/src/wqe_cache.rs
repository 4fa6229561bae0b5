//! Lines of send queues, kept on chip from their fetch until their completion.
//!
//! The device keeps nothing else about a request in progress. It reads the WQE to send each packet
//! and again when the response comes, and either read can miss.

use vhca_abi::{ids::DmaAddress, limits::LINE_BYTES};
use zerocopy::IntoBytes;

use crate::{
    bus::{Bus, Purpose},
    fault::Fault,
    translation::{Buffer, Translator},
};

pub(crate) type Line = [u8; LINE_BYTES];

/// The most lines that one DMA read fetches.
const FETCH_LINES: usize = 32;

/// A buffer's id and a line's running index. The id 0 marks an empty slot.
type Tag = (u64, u32);

/// It is direct-mapped, with a queue's consecutive lines in consecutive slots.
pub(crate) struct WqeCache {
    tags: Vec<Tag>,
    lines: Vec<Line>,
}

impl WqeCache {
    pub(crate) fn new(lines: usize) -> Self {
        let lines = lines.next_power_of_two();
        Self { tags: vec![(0, 0); lines], lines: vec![[0; LINE_BYTES]; lines] }
    }

    /// The slot that holds line `index`.
    #[inline(always)]
    pub(crate) fn find(&self, bus: &Bus, queue: &Buffer, index: u32) -> Option<usize> {
        let slot = self.slot(queue, index);
        (self.tags[slot] == (queue.id, index)).then(|| {
            bus.counters.caches.wqe.hits.count();
            slot
        })
    }

    #[inline(always)]
    pub(crate) fn line(&self, slot: usize) -> &Line {
        &self.lines[slot]
    }

    /// Reads line `index`, which lies at `offset`, with as many of the `wanted` as one DMA can.
    /// Returns its slot, and their number.
    pub(crate) fn fetch(
        &mut self,
        bus: &Bus,
        translator: &mut Translator,
        queue: &Buffer,
        (index, offset): (u32, usize),
        wanted: usize,
    ) -> Result<(usize, usize), Fault> {
        bus.counters.caches.wqe.misses.count();
        let (address, page_room) = translator.locate(bus, queue, offset as u64)?;
        let first = self.slot(queue, index);
        let count =
            wanted.min(FETCH_LINES).min(page_room / LINE_BYTES).min(self.lines.len()).max(1);
        if first + count > self.lines.len() {
            return self.fetch_around(bus, queue, (index, address), count).map(|()| (first, count));
        }
        bus.read(Purpose::Wqe, address, self.lines[first..first + count].as_mut_bytes())?;
        let mut evictions = 0;
        for (ahead, tag) in (0..).zip(&mut self.tags[first..first + count]) {
            evictions += usize::from(claim(tag, (queue.id, index.wrapping_add(ahead))));
        }
        bus.counters.caches.wqe.evictions.add(evictions);
        Ok((first, count))
    }

    /// Reads lines whose slots run past the last one.
    #[cold]
    fn fetch_around(
        &mut self,
        bus: &Bus,
        queue: &Buffer,
        (index, address): (u32, DmaAddress),
        count: usize,
    ) -> Result<(), Fault> {
        let mut lines = [[0; LINE_BYTES]; FETCH_LINES];
        bus.read(Purpose::Wqe, address, lines[..count].as_mut_bytes())?;
        for (ahead, line) in (0..).zip(&lines[..count]) {
            self.insert(bus, queue, index.wrapping_add(ahead), line);
        }
        Ok(())
    }

    /// Takes a line that came through the doorbell page.
    #[inline]
    pub(crate) fn insert(&mut self, bus: &Bus, queue: &Buffer, index: u32, line: &Line) {
        let slot = self.slot(queue, index);
        let evicts = claim(&mut self.tags[slot], (queue.id, index));
        bus.counters.caches.wqe.evictions.add(evicts.into());
        self.lines[slot] = *line;
    }

    /// Frees up to `most` lines from `first`, while they are here and `is_done`. Returns how many.
    #[inline]
    pub(crate) fn release_while(
        &mut self,
        bus: &Bus,
        queue: &Buffer,
        (first, most): (u32, u32),
        is_done: impl Fn(&Line) -> bool,
    ) -> u32 {
        let (slot, mut count) = (self.slot(queue, first), 0);
        for (tag, line) in self.tags[slot..].iter_mut().zip(&self.lines[slot..]).take(most as usize)
        {
            if *tag != (queue.id, first.wrapping_add(count)) || !is_done(line) {
                break;
            }
            tag.0 = 0;
            count += 1;
        }
        bus.counters.caches.wqe.hits.add(count as usize);
        count
    }

    /// Frees the slot of a line whose WQE has completed.
    #[inline]
    pub(crate) fn release(&mut self, queue: &Buffer, index: u32) {
        let slot = self.slot(queue, index);
        if self.tags[slot] == (queue.id, index) {
            self.tags[slot].0 = 0;
        }
    }

    #[inline]
    fn slot(&self, queue: &Buffer, index: u32) -> usize {
        queue.hash().wrapping_add(index as usize) & (self.tags.len() - 1)
    }
}

/// Returns whether another line loses the slot.
#[inline(always)]
fn claim(slot: &mut Tag, tag: Tag) -> bool {
    let old = std::mem::replace(slot, tag);
    old.0 != 0 && old != tag
}
