//! Lines of send queues, kept on chip from their fetch until their completion.
//!
//! The device keeps nothing else about a request in progress. It reads the WQE to send each packet,
//! and again when the response comes, and either read can miss.

use std::{collections::BTreeMap, ops::Range};

use rustc_hash::FxHashMap;
use vhca_abi::{ids::DmaAddress, limits::LINE_BYTES};
use vhca_faults::Purpose;
use zerocopy::IntoBytes;

use crate::{
    env::Env,
    fatal::Fatal,
    memory::{Buffer, Extent},
    observe::{Cache, Event},
};

pub(crate) type Line = [u8; LINE_BYTES];

/// The most lines that one DMA read fetches.
const FETCH_LINES: usize = 32;

/// A buffer's id and a line's running index. The id 0 marks an empty slot.
type LineId = (u64, u32);

/// A fully associative cache, so that only its size decides what misses.
///
/// A queue's consecutive lines have consecutive slots, which makes the usual lookup cheap. A line
/// whose slot another line needs moves to a victim buffer, whose oldest line is the first to be
/// evicted.
pub(crate) struct WqeCache {
    ids: Vec<LineId>,
    lines: Vec<Line>,
    /// The number of lines that still fit, beside those in slots and in the victim buffer.
    room: usize,
    victims: Victims,
}

#[derive(Default)]
struct Victims {
    /// With the serial number of each. The guest does not choose a buffer's id, and the cache's size
    /// bounds the lines, so a quick hash will do.
    lines: FxHashMap<LineId, (u64, Line)>,
    order: BTreeMap<u64, LineId>,
    serial: u64,
}

impl WqeCache {
    pub(crate) fn new(lines: usize) -> Self {
        let room = lines.next_power_of_two();
        Self {
            ids: vec![(0, 0); room],
            lines: vec![[0; LINE_BYTES]; room],
            room,
            victims: Victims::default(),
        }
    }

    /// The slot of line `index`, if the line is in it.
    #[inline(always)]
    pub(crate) fn find(&self, env: &Env, queue: &Buffer, index: u32) -> Option<usize> {
        let slot = self.slot(queue, index);
        (self.ids[slot] == (queue.id, index)).then(|| {
            env.emit(Event::CacheHits(Cache::Wqe, 1));
            slot
        })
    }

    /// Brings line `index` back to its slot, if it is in the victim buffer.
    #[inline]
    pub(crate) fn recall(&mut self, env: &Env, queue: &Buffer, index: u32) -> Option<usize> {
        let line = self.victims.take((queue.id, index))?;
        env.emit(Event::CacheHits(Cache::Wqe, 1));
        self.room += 1;
        self.insert(env, queue, index, &line);
        Some(self.slot(queue, index))
    }

    #[inline(always)]
    pub(crate) fn line(&self, slot: usize) -> &Line {
        &self.lines[slot]
    }

    /// Reads line `index` from `source`, with as many of the `wanted` lines as one DMA can read.
    /// Returns a range that begins at the line's slot, and is as long as the lines that were read.
    pub(crate) fn fetch(
        &mut self,
        env: &Env,
        queue: &Buffer,
        index: u32,
        Extent { address, bytes: page_room }: Extent,
        wanted: usize,
    ) -> Result<Range<usize>, Fatal> {
        let first = self.slot(queue, index);
        let count =
            wanted.min(FETCH_LINES).min(page_room / LINE_BYTES).min(self.lines.len()).max(1);
        let is_empty = self.room == self.ids.len();
        // A line in the victim buffer must not get a second copy in a slot.
        let may_fit = count <= self.room && self.victims.order.is_empty();
        match self.ids.get_mut(first..first + count) {
            Some(ids) if is_empty || (may_fit && ids.iter().all(|id| id.0 == 0)) => {
                env.read(Purpose::Wqe, address, self.lines[first..first + count].as_mut_bytes())?;
                for (ahead, id) in (0..).zip(ids) {
                    *id = (queue.id, index.wrapping_add(ahead));
                }
                self.room -= count;
            }
            _ => self.fetch_among_others(env, queue, index, address, count)?,
        }
        Ok(first..first + count)
    }

    /// Reads lines whose slots are not all free, or run past the last one.
    #[cold]
    fn fetch_among_others(
        &mut self,
        env: &Env,
        queue: &Buffer,
        index: u32,
        address: DmaAddress,
        count: usize,
    ) -> Result<(), Fatal> {
        let mut lines = [[0; LINE_BYTES]; FETCH_LINES];
        env.read(Purpose::Wqe, address, lines[..count].as_mut_bytes())?;
        for (ahead, line) in (0..).zip(&lines[..count]) {
            self.release(queue, index.wrapping_add(ahead));
            self.insert(env, queue, index.wrapping_add(ahead), line);
        }
        Ok(())
    }

    /// Adds a line that is not in the cache.
    #[inline]
    pub(crate) fn insert(&mut self, env: &Env, queue: &Buffer, index: u32, line: &Line) {
        let slot = self.slot(queue, index);
        if self.ids[slot].0 != 0 || self.room == 0 {
            self.make_room(env, slot);
        }
        self.ids[slot] = (queue.id, index);
        self.lines[slot] = *line;
        self.room -= 1;
    }

    #[cold]
    fn make_room(&mut self, env: &Env, slot: usize) {
        if self.ids[slot].0 != 0 {
            // Damaged ICM can make a line come twice.
            self.room += usize::from(self.victims.take(self.ids[slot]).is_some());
            self.victims.put(self.ids[slot], self.lines[slot]);
        }
        // A full cache with a free slot has a line in the victim buffer.
        if self.room == 0 {
            self.victims.drop_oldest();
            self.room = 1;
            env.emit(Event::CacheEviction(Cache::Wqe));
        }
    }

    /// Frees up to `most` lines from `first`, while they are in their slots and `is_done`. Returns
    /// how many.
    #[inline]
    pub(crate) fn release_while(
        &mut self,
        queue: &Buffer,
        first: u32,
        most: u32,
        is_done: impl Fn(&Line) -> bool,
    ) -> u32 {
        let slot = self.slot(queue, first);
        let mut count = 0;
        for (id, line) in self.ids[slot..].iter_mut().zip(&self.lines[slot..]).take(most as usize) {
            if *id != (queue.id, first.wrapping_add(count)) || !is_done(line) {
                break;
            }
            id.0 = 0;
            count += 1;
        }
        self.room += count as usize;
        count
    }

    /// Frees a line whose WQE has completed.
    #[inline]
    pub(crate) fn release(&mut self, queue: &Buffer, index: u32) {
        let slot = self.slot(queue, index);
        if self.ids[slot] == (queue.id, index) {
            self.ids[slot].0 = 0;
            self.room += 1;
        } else {
            self.room += usize::from(self.victims.take((queue.id, index)).is_some());
        }
    }

    #[inline]
    fn slot(&self, queue: &Buffer, index: u32) -> usize {
        queue.hash().wrapping_add(index as usize) & (self.ids.len() - 1)
    }
}

impl Victims {
    fn put(&mut self, id: LineId, line: Line) {
        self.serial += 1;
        self.lines.insert(id, (self.serial, line));
        self.order.insert(self.serial, id);
    }

    #[inline]
    fn take(&mut self, id: LineId) -> Option<Line> {
        if self.order.is_empty() { None } else { self.search(id) }
    }

    #[cold]
    fn search(&mut self, id: LineId) -> Option<Line> {
        let (serial, line) = self.lines.remove(&id)?;
        self.order.remove(&serial);
        Some(line)
    }

    fn drop_oldest(&mut self) {
        if let Some((_, id)) = self.order.pop_first() {
            self.lines.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use vm_memory::MmapRegion;

    use super::*;
    use crate::memory::Mtt;

    #[test]
    fn lines_that_want_one_slot_are_all_kept_until_it_is_full() {
        let env = Env::new(Arc::new(MmapRegion::new(4096).unwrap()));
        let (mut cache, queue) = (WqeCache::new(4), Mtt::new(1).new_buffer(Default::default()));
        for index in [0, 4, 8, 12, 1] {
            cache.insert(&env, &queue, index, &[index as u8; LINE_BYTES]);
        }
        let found = [0, 4, 8, 12, 1].map(|index| {
            let slot =
                cache.find(&env, &queue, index).or_else(|| cache.recall(&env, &queue, index));
            slot.map(|slot| cache.line(slot)[0])
        });
        assert_eq!(found, [None, Some(4), Some(8), Some(12), Some(1)]);
        [4, 8, 12, 1].into_iter().for_each(|index| cache.release(&queue, index));
        assert_eq!((cache.room, env.counters().caches.wqe.evictions.get()), (4, 1));
    }
}
