//! Lines of send queues, kept on chip from their fetch until their completion.
//!
//! The device keeps nothing else about a request in progress. It reads the WQE to send each packet
//! and again when the response comes, and either read can miss.

use vhca_abi::limits::LINE_BYTES;
use zerocopy::IntoBytes;

use crate::{
    bus::{Bus, Purpose},
    cache::spread,
    config::CacheSize,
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
    pub(crate) fn new(size: CacheSize) -> Self {
        Self { tags: vec![(0, 0); size.entries()], lines: vec![[0; LINE_BYTES]; size.entries()] }
    }

    #[inline]
    pub(crate) fn get(&self, bus: &Bus, queue: &Buffer, index: u32) -> Option<&Line> {
        let slot = self.slot(queue, index);
        let hit = self.tags[slot] == (queue.id, index);
        bus.counters.caches.wqe.hits.add(hit.into());
        hit.then(|| &self.lines[slot])
    }

    /// Reads line `index`, which lies at `offset`, with as many of the `wanted` as one DMA can.
    pub(crate) fn fetch(
        &mut self,
        bus: &Bus,
        translator: &mut Translator,
        queue: &Buffer,
        (index, offset): (u32, usize),
        wanted: usize,
    ) -> Result<&Line, Fault> {
        bus.counters.caches.wqe.misses.count();
        let (address, page_room) = translator.locate(bus, queue, offset as u64)?;
        let first = self.slot(queue, index);
        let count = wanted
            .min(FETCH_LINES)
            .min(page_room / LINE_BYTES)
            .min(self.lines.len() - first)
            .max(1);
        bus.read(Purpose::Wqe, address, self.lines[first..first + count].as_mut_bytes())?;
        for ahead in 0..count {
            self.claim(bus, first + ahead, (queue.id, index.wrapping_add(ahead as u32)));
        }
        Ok(&self.lines[first])
    }

    /// Takes a line that came through the doorbell page.
    #[inline]
    pub(crate) fn insert(&mut self, bus: &Bus, queue: &Buffer, index: u32, line: &Line) {
        let slot = self.slot(queue, index);
        self.claim(bus, slot, (queue.id, index));
        self.lines[slot] = *line;
    }

    /// Frees the slot of a line whose WQE has completed.
    #[inline]
    pub(crate) fn release(&mut self, queue: &Buffer, index: u32) {
        let slot = self.slot(queue, index);
        if self.tags[slot] == (queue.id, index) {
            self.tags[slot] = (0, 0);
        }
    }

    #[inline]
    fn claim(&mut self, bus: &Bus, slot: usize, tag: Tag) {
        let old = std::mem::replace(&mut self.tags[slot], tag);
        bus.counters.caches.wqe.evictions.add((old.0 != 0 && old != tag).into());
    }

    #[inline]
    fn slot(&self, queue: &Buffer, index: u32) -> usize {
        spread(queue.id).wrapping_add(index as usize) & (self.tags.len() - 1)
    }
}
