// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Polling, arming and purging a CQ, and flushing in place of a dead device.

use super::{
    super::{
        cqe::{phase_of, CqShape, Cqe},
        doorbell::Doorbell,
        ids::CqNumber,
        words::{load_value, store_value, Words, WORD_BYTES},
    },
    Completion, Source, Sources, Uar,
};

/// Why a poll gave no completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollError {
    /// No completion is waiting.
    Empty,
    /// The device is dead and every WR has been flushed, so further polling is in vain.
    DeviceDead,
}

/// Software's side of a CQ.
///
/// Software owns a CQE from when its phase is right until the consumer count passes it.
pub struct CompletionQueue<M> {
    memory: M,
    shape: CqShape,
    number: CqNumber,
    consumer: u32,
    /// The cookie that was last flushed. Resuming there keeps a flush of N QPs linear in N.
    flush_cursor: u32,
}

impl<M: Words> CompletionQueue<M> {
    /// A queue in zeroed `memory` of `shape.bytes()`.
    pub fn new(memory: M, shape: CqShape, number: CqNumber) -> Self {
        Self {
            memory,
            shape,
            number,
            consumer: 0,
            flush_cursor: 0,
        }
    }

    /// Takes the oldest completion, and frees its WQE.
    #[inline(always)]
    pub fn poll<S: Sources>(
        &mut self,
        sources: &mut S,
        uar: &impl Uar,
    ) -> Result<Completion<S::Owner>, PollError> {
        match self.next_written(sources) {
            Some(completion) => Ok(completion),
            None if !uar.is_dead() => Err(PollError::Empty),
            None => self.poll_dead(sources).ok_or(PollError::DeviceDead),
        }
    }

    /// Whether a poll would give a completion, given that the device is dead.
    pub fn has_pending_flush(&mut self, sources: &mut impl Sources) -> bool {
        !self.is_empty() || self.next_flushed(sources).is_some()
    }

    /// Takes the oldest CQE from the ring. The caller must pass it to [`Sources::complete`].
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Cqe> {
        if !self.is_written(self.consumer) {
            return None;
        }
        let cqe = load_value(&self.memory, self.shape.entry_offset(self.consumer));
        self.release(1);
        Some(cqe)
    }

    /// The doorbell that asks for an event about the CQEs that have not been taken yet.
    pub fn arm(&self, solicited_only: bool) -> Doorbell {
        Doorbell::arm(self.number, self.consumer, solicited_only)
    }

    /// Whether the ring holds no CQE.
    pub fn is_empty(&self) -> bool {
        !self.is_written(self.consumer)
    }

    /// The CQEs that the ring holds from the running index `first` on.
    pub fn written_from(&self, first: u32) -> u32 {
        (0..self.shape.entries())
            .take_while(|&ahead| self.is_written(first.wrapping_add(ahead)))
            .count() as u32
    }

    /// The count of CQEs taken.
    #[inline]
    pub fn consumer(&self) -> u32 {
        self.consumer
    }

    /// Removes the CQEs of a work queue that has been reset or destroyed, and returns their number.
    /// Their WQEs are freed, because an SRQ outlives its QPs and must get those places back.
    pub fn purge(&mut self, cookie: u32, sources: &mut impl Sources) -> u32 {
        let first = self.consumer;
        let written = self.written_from(first);
        // The device may be adding CQEs at the far end, so the survivors move towards it.
        let mut purged = 0;
        for index in (0..written).rev().map(|ahead| first.wrapping_add(ahead)) {
            let mut cqe: Cqe = load_value(&self.memory, self.shape.entry_offset(index));
            if cqe.tag == cookie {
                sources.complete(cqe);
                purged += 1;
            } else if purged > 0 {
                let index = index.wrapping_add(purged);
                cqe.phase = phase_of(index, self.shape.log_entries);
                store_value(&self.memory, self.shape.entry_offset(index), &cqe);
            }
        }
        self.release(purged);
        purged
    }

    #[inline(always)]
    fn next_written<S: Sources>(&mut self, sources: &mut S) -> Option<Completion<S::Owner>> {
        loop {
            if let Some(completion) = sources.complete(self.pop()?) {
                return Some(completion);
            }
        }
    }

    #[cold]
    fn poll_dead<S: Sources>(&mut self, sources: &mut S) -> Option<Completion<S::Owner>> {
        // The device may have written one more CQE between the last look and its death.
        self.next_written(sources).or_else(|| {
            let cqe = self.next_flushed(sources)?;
            sources.complete(cqe)
        })
    }

    /// Makes up the CQE that flushes the oldest WR of some work queue.
    fn next_flushed(&mut self, sources: &mut impl Sources) -> Option<Cqe> {
        for mut first in [self.flush_cursor, 0] {
            while let Some(cookie) = sources.next_cookie(first) {
                if let Some((Source::Qp(log), _)) = sources.find(cookie) {
                    if let Some(cqe) = log.flushed() {
                        self.flush_cursor = cookie;
                        return Some(Cqe { tag: cookie, ..cqe });
                    }
                }
                first = cookie + 1;
            }
        }
        None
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
