//! The tags of a set-associative cache, with least-recently-used replacement.

use crate::{config::CacheSize, counters::CacheCounters};

const WAYS: usize = 4;

/// Knows which slot holds what. The data lives with the cache's owner, by slot.
pub(crate) struct Directory<K> {
    /// A cache of fewer than `WAYS` entries has one set, and uses only `ways` of it.
    sets: Vec<[Slot<K>; WAYS]>,
    ways: usize,
    set_mask: usize,
    clock: u64,
}

#[derive(Clone, Copy)]
struct Slot<K> {
    tag: Option<K>,
    last_use: u64,
}

/// The answer to a lookup.
pub(crate) enum Lookup<K> {
    Hit(usize),
    /// The slot now belongs to the tag, and the caller must fill it.
    Miss {
        slot: usize,
        evicted: Option<K>,
    },
}

impl<K: Copy + Eq> Directory<K> {
    pub(crate) fn new(size: CacheSize) -> Self {
        let ways = WAYS.min(size.entries());
        Self {
            sets: vec![[Slot { tag: None, last_use: 0 }; WAYS]; size.entries() / ways],
            ways,
            set_mask: size.entries() / ways - 1,
            clock: 0,
        }
    }

    /// Finds `tag` in the set that `hash` selects, or makes room for it there.
    #[inline(always)]
    pub(crate) fn lookup(&mut self, hash: usize, tag: K, counters: &CacheCounters) -> Lookup<K> {
        self.clock += 1;
        let set = hash & self.set_mask;
        for (way, slot) in self.sets[set].iter_mut().enumerate() {
            if slot.tag == Some(tag) {
                counters.hits.count();
                slot.last_use = self.clock;
                return Lookup::Hit(set * WAYS + way);
            }
        }
        self.replace(set, tag, counters)
    }

    /// Forgets `tag`, if it is there.
    pub(crate) fn remove(&mut self, hash: usize, tag: K) {
        for slot in &mut self.sets[hash & self.set_mask] {
            if slot.tag == Some(tag) {
                *slot = Slot { tag: None, last_use: 0 };
            }
        }
    }

    #[cold]
    fn replace(&mut self, set: usize, tag: K, counters: &CacheCounters) -> Lookup<K> {
        counters.misses.count();
        let slots = &mut self.sets[set];
        let way = (0..self.ways).min_by_key(|&way| slots[way].last_use).unwrap_or(0);
        let evicted =
            std::mem::replace(&mut slots[way], Slot { tag: Some(tag), last_use: self.clock }).tag;
        counters.evictions.add(evicted.is_some().into());
        Lookup::Miss { slot: set * WAYS + way, evicted }
    }
}

/// Spreads consecutive numbers evenly over a cache of any size.
#[inline]
pub(crate) fn spread(number: u64) -> usize {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    (number.wrapping_mul(GOLDEN_RATIO) >> 40) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_tag_is_evicted() {
        let mut directory = Directory::new(CacheSize::new(4).unwrap());
        let counters = CacheCounters::default();
        for tag in [1, 2, 3, 4, 1] {
            directory.lookup(0, tag, &counters);
        }
        assert!(matches!(directory.lookup(0, 5, &counters), Lookup::Miss { evicted: Some(2), .. }));
        directory.remove(0, 4);
        assert!(matches!(directory.lookup(0, 6, &counters), Lookup::Miss { evicted: None, .. }));
        let counts =
            [&counters.hits, &counters.misses, &counters.evictions].map(|count| count.get());
        assert_eq!(counts, [1, 6, 1]);
    }
}
