//! The directory of a set-associative cache, with least-recently-used replacement.

use crate::{
    env::Env,
    observe::{Cache, Event},
};

const WAYS: usize = 4;

/// The id that tells a cache's entries apart.
pub(crate) trait EntryId: Copy + Eq {
    /// The id of an empty slot, which must never be looked up.
    const NONE: Self;
}

/// Callers' numbers have 32 bits, so none is `NONE`.
impl EntryId for u64 {
    const NONE: Self = Self::MAX;
}

/// A buffer's id, which is never zero, and a place in the buffer.
impl EntryId for (u64, u64) {
    const NONE: Self = (0, 0);
}

/// Knows which slot holds what. The data lives with the cache's owner, by slot.
pub(crate) struct Directory<K> {
    /// The last one has fewer ways, unless `entries` is a multiple of `WAYS`.
    sets: Vec<[Slot<K>; WAYS]>,
    entries: usize,
    clock: u64,
    /// The id that was looked up last, and its slot.
    recent: (K, usize),
}

#[derive(Clone, Copy)]
struct Slot<K> {
    id: K,
    last_use: u64,
}

/// The answer to a lookup.
pub(crate) enum Lookup<K> {
    Hit(usize),
    /// The slot now belongs to the id, and the caller must fill it.
    Miss {
        slot: usize,
        evicted: Option<K>,
    },
}

impl<K: EntryId> Directory<K> {
    /// Creates a directory whose slots are numbered from 0 to below `entries`, which is at least 1.
    pub(crate) fn new(entries: usize) -> Self {
        Self {
            sets: vec![[Slot { id: K::NONE, last_use: 0 }; WAYS]; entries.div_ceil(WAYS)],
            entries,
            clock: 0,
            recent: (K::NONE, 0),
        }
    }

    /// Returns the slot of `id`, if that was looked up last. The slot's age then needs no update.
    #[inline(always)]
    pub(crate) fn recent(&self, id: K, env: &Env, cache: Cache) -> Option<usize> {
        (self.recent.0 == id).then(|| {
            env.emit(Event::CacheHits(cache, 1));
            self.recent.1
        })
    }

    /// Finds `id` in the set that `hash` selects, or makes room for it there.
    #[inline(always)]
    pub(crate) fn lookup(&mut self, hash: usize, id: K, env: &Env, cache: Cache) -> Lookup<K> {
        self.clock += 1;
        let set = self.set_of(hash);
        for (way, slot) in self.sets[set].iter_mut().enumerate() {
            if slot.id == id {
                env.emit(Event::CacheHits(cache, 1));
                slot.last_use = self.clock;
                self.recent = (id, set * WAYS + way);
                return Lookup::Hit(self.recent.1);
            }
        }
        self.replace(set, id, env, cache)
    }

    /// The slot of `id`, if it has one. Nothing changes.
    pub(crate) fn find(&self, hash: usize, id: K) -> Option<usize> {
        let set = self.set_of(hash);
        self.sets[set].iter().position(|slot| slot.id == id).map(|way| set * WAYS + way)
    }

    /// Forgets `id`, if it is there.
    pub(crate) fn remove(&mut self, hash: usize, id: K) {
        self.recent.0 = K::NONE;
        let set = self.set_of(hash);
        for slot in &mut self.sets[set] {
            if slot.id == id {
                *slot = Slot { id: K::NONE, last_use: 0 };
            }
        }
    }

    /// Forgets every id that `is_stale`.
    pub(crate) fn remove_all(&mut self, is_stale: impl Fn(K) -> bool) {
        self.recent.0 = K::NONE;
        for slot in self.sets.iter_mut().flatten().filter(|slot| is_stale(slot.id)) {
            *slot = Slot { id: K::NONE, last_use: 0 };
        }
    }

    #[inline(always)]
    fn set_of(&self, hash: usize) -> usize {
        // The usual sizes are spared a division. Either way, as many consecutive hashes fit.
        if self.entries & (self.entries - 1) == 0 {
            hash & (self.sets.len() - 1)
        } else {
            hash % self.entries / WAYS
        }
    }

    #[cold]
    fn replace(&mut self, set: usize, id: K, env: &Env, cache: Cache) -> Lookup<K> {
        env.emit(Event::CacheMiss(cache));
        let slots = &mut self.sets[set];
        let ways = WAYS.min(self.entries - set * WAYS);
        let way = (0..ways).min_by_key(|&way| slots[way].last_use).unwrap_or(0);
        let old = std::mem::replace(&mut slots[way], Slot { id, last_use: self.clock });
        let evicted = (old.id != K::NONE).then_some(old.id);
        self.recent = (id, set * WAYS + way);
        if evicted.is_some() {
            env.emit(Event::CacheEviction(cache));
        }
        Lookup::Miss { slot: self.recent.1, evicted }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn env() -> Env {
        Env::new(vm_memory::MmapRegion::new(4096).unwrap().into())
    }

    #[test]
    fn the_least_recently_used_tag_is_evicted() {
        let mut directory = Directory::<u64>::new(4);
        let env = env();
        let counters = &env.counters().caches.qp;
        for id in [1, 2, 3, 4, 1] {
            directory.lookup(0, id, &env, Cache::Qp);
        }
        assert!(matches!(
            directory.lookup(0, 5, &env, Cache::Qp),
            Lookup::Miss { evicted: Some(2), .. }
        ));
        directory.remove(0, 4);
        assert!(matches!(
            directory.lookup(0, 6, &env, Cache::Qp),
            Lookup::Miss { evicted: None, .. }
        ));
        let counts =
            [&counters.hits, &counters.misses, &counters.evictions].map(|count| count.get());
        assert_eq!(counts, [1, 6, 1]);
    }

    #[test]
    fn a_cache_of_any_size_uses_exactly_its_slots() {
        for entries in 1..30 {
            let mut directory = Directory::new(entries);
            let env = env();
            let counters = &env.counters().caches.qp;
            let slots = (0..200).map(|id| match directory.lookup(id, id as u64, &env, Cache::Qp) {
                Lookup::Hit(slot) | Lookup::Miss { slot, .. } => slot,
            });
            assert!(slots.collect::<std::collections::BTreeSet<_>>().into_iter().eq(0..entries));
            let misses = counters.misses.get();
            (200 - entries..200)
                .for_each(|id| _ = directory.lookup(id, id as u64, &env, Cache::Qp));
            assert_eq!(counters.misses.get(), misses);
        }
    }
}
