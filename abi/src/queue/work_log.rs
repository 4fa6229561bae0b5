// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What software remembers about the WRs in a work queue.

use super::super::{
    cqe::{Cqe, CqeOpcode, CqeStatus},
    ids::QpNumber,
    words::{Words, WORD_BYTES},
    wqe::LogShape,
};

/// One word counts the WRs completed. The next has the QP's number and counts the WRs announced.
const HEADER_WORDS: usize = LogShape::HEADER_WORDS;

/// The ids of a work queue's WRs, and how many have been announced and completed.
///
/// Each word is written by only the poster or only the poller, so they need no common lock.
pub struct WorkLog<M> {
    memory: M,
    count_word: usize,
    index_mask: u32,
    /// The most WRs in progress.
    wqes: u32,
    opcode: CqeOpcode,
}

impl<M: Words> WorkLog<M> {
    pub(super) fn new(memory: M, shape: LogShape, wqes: u32, opcode: CqeOpcode) -> Self {
        Self {
            memory,
            count_word: shape.offset / WORD_BYTES,
            index_mask: shape.ids - 1,
            wqes,
            opcode,
        }
    }

    /// Frees the WR that a CQE names, and the unsignalled ones before it. Returns its id.
    #[inline]
    pub fn complete(&self, wqe_index: u32) -> u64 {
        let id = self.memory.load(self.id_word(wqe_index));
        self.memory
            .store(self.count_word, wqe_index.wrapping_add(1).into());
        id
    }

    /// The CQE that flushes the oldest WR, which a dead device can no longer write.
    pub fn flushed(&self) -> Option<Cqe> {
        let wqe_index = self.memory.load(self.count_word) as u32;
        let announced = self.memory.load(self.count_word + 1);
        (1..=self.wqes)
            .contains(&(announced as u32).wrapping_sub(wqe_index))
            .then(|| Cqe {
                qp: QpNumber((announced >> 32) as u32),
                wqe_index,
                opcode: self.opcode,
                status: CqeStatus::FLUSHED,
                ..Cqe::default()
            })
    }

    /// Notes that the device is being given the WRs before `wqe_index`.
    #[inline]
    pub(super) fn announce(&self, qp: QpNumber, wqe_index: u32) {
        self.memory.store(
            self.count_word + 1,
            (u64::from(qp.0) << 32) | u64::from(wqe_index),
        );
    }

    /// The count of WRs that have been announced.
    pub(super) fn announced(&self) -> u32 {
        self.memory.load(self.count_word + 1) as u32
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
        (0..HEADER_WORDS).for_each(|word| self.memory.store(self.count_word + word, 0));
    }

    #[inline]
    fn id_word(&self, wqe_index: u32) -> usize {
        self.count_word + HEADER_WORDS + (wqe_index & self.index_mask) as usize
    }
}
