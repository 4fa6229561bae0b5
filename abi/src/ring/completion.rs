// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reading and arming a completion queue.

use super::{
    super::{
        cqe::{phase_of, CqShape, Cqe},
        doorbell::Doorbell,
        ids::CqNumber,
    },
    load_value, store_value, Words, WORD_BYTES,
};

/// Software's side of a CQ.
///
/// An entry is software's from when its phase is right until the consumer count passes it.
pub struct CompletionRing<M> {
    memory: M,
    shape: CqShape,
    number: CqNumber,
    consumer: u32,
}

impl<M: Words> CompletionRing<M> {
    /// A queue in zeroed `memory` of `shape.bytes()`.
    pub fn new(memory: M, shape: CqShape, number: CqNumber) -> Self {
        Self {
            memory,
            shape,
            number,
            consumer: 0,
        }
    }

    /// Its number.
    pub fn number(&self) -> CqNumber {
        self.number
    }

    /// Takes the oldest completion.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Cqe> {
        if !self.is_written(self.consumer) {
            return None;
        }
        let cqe = load_value(&self.memory, self.shape.entry_offset(self.consumer));
        self.release(1);
        Some(cqe)
    }

    /// The doorbell that asks for an event about entries that have not been taken yet.
    pub fn arm(&self, solicited_only: bool) -> Doorbell {
        Doorbell::arm(self.number, self.consumer, solicited_only)
    }

    /// Whether no completion is waiting.
    pub fn is_empty(&self) -> bool {
        !self.is_written(self.consumer)
    }

    /// The count of entries taken.
    #[inline]
    pub fn consumer(&self) -> u32 {
        self.consumer
    }

    /// Removes the entries of a work queue that has been reset or destroyed, and shows each to
    /// `removed`.
    pub fn purge(&mut self, tag: u32, mut removed: impl FnMut(&Cqe)) {
        let first = self.consumer;
        let written = (0..self.shape.entries())
            .take_while(|&ahead| self.is_written(first.wrapping_add(ahead)))
            .count() as u32;
        // The device may be adding entries at the far end, so the survivors move towards it.
        let mut purged = 0;
        for index in (0..written).rev().map(|ahead| first.wrapping_add(ahead)) {
            let mut cqe: Cqe = load_value(&self.memory, self.shape.entry_offset(index));
            if cqe.tag == tag {
                removed(&cqe);
                purged += 1;
            } else if purged > 0 {
                let index = index.wrapping_add(purged);
                cqe.phase = phase_of(index, self.shape.log_entries);
                store_value(&self.memory, self.shape.entry_offset(index), &cqe);
            }
        }
        self.release(purged);
    }

    #[inline]
    fn is_written(&self, index: u32) -> bool {
        let last_word = self.shape.entry_offset(index) + size_of::<Cqe>() - WORD_BYTES;
        let [.., phase] = load_value::<[u8; WORD_BYTES]>(&self.memory, last_word);
        phase == phase_of(index, self.shape.log_entries)
    }

    #[inline]
    fn release(&mut self, entries: u32) {
        self.consumer = self.consumer.wrapping_add(entries);
        store_value(
            &self.memory,
            self.shape.consumer_offset(),
            &u64::from(self.consumer),
        );
    }
}
