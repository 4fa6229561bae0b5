// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What software remembers about the requests in a work queue.

use super::{Words, WORD_BYTES};

/// The size of a log for `wqes` requests.
pub(super) fn bytes(wqes: u32) -> usize {
    (1 + wqes as usize) * WORD_BYTES
}

/// The ids of a work queue's requests, after a count of those that have completed.
///
/// The poster writes the ids and the poller writes the count, so they need no common lock.
pub struct WorkLog<M> {
    memory: M,
    count_word: usize,
    wqes: u32,
}

impl<M: Words> WorkLog<M> {
    pub(super) fn new(memory: M, offset: usize, wqes: u32) -> Self {
        Self {
            memory,
            count_word: offset / WORD_BYTES,
            wqes,
        }
    }

    /// Frees the request that a CQE names, and the unsignalled ones before it. Returns its id.
    #[inline]
    pub fn complete(&self, wqe_index: u32) -> u64 {
        let id = self.memory.load(self.id_word(wqe_index));
        self.memory
            .store(self.count_word, wqe_index.wrapping_add(1).into());
        id
    }

    #[inline]
    pub(super) fn memory(&self) -> &M {
        &self.memory
    }

    #[inline]
    pub(super) fn has_room_for(&self, wqe_index: u32) -> bool {
        wqe_index.wrapping_sub(self.memory.load(self.count_word) as u32) < self.wqes
    }

    #[inline]
    pub(super) fn record(&self, wqe_index: u32, id: u64) {
        self.memory.store(self.id_word(wqe_index), id);
    }

    pub(super) fn reset(&self) {
        self.memory.store(self.count_word, 0);
    }

    #[inline]
    fn id_word(&self, wqe_index: u32) -> usize {
        self.count_word + 1 + (wqe_index & (self.wqes - 1)) as usize
    }
}
