// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting to a shared receive queue.

use super::{
    super::{
        ring::DeviceGone,
        srq::{SrqHeader, SrqShape, PRODUCER_OFFSET},
        words::{store_value, Words, WORD_BYTES},
        wqe::Sge,
    },
    recv::store_sges,
    PostError, Uar, WorkQueue,
};

/// Software's side of an SRQ.
///
/// Receives complete in any order and on any CQ, but the device takes its copies of them in order.
/// So a CQE frees its WQE's place and every earlier one. `freed` counts those places, and is the
/// value of the counter in [`Source::Srq`](super::Source::Srq).
pub struct SharedRecvQueue<M> {
    memory: M,
    shape: SrqShape,
    /// The most WQEs in the queue.
    capacity: u32,
    producer: u32,
}

impl<M: Words> SharedRecvQueue<M> {
    /// A queue in zeroed `memory` of `shape.bytes()`.
    pub fn new(memory: M, shape: SrqShape) -> Self {
        Self {
            memory,
            shape,
            capacity: shape.wqes(),
            producer: 0,
        }
    }

    /// Lets the queue hold no more than `wqes` WQEs.
    pub fn limit(&mut self, wqes: u32) {
        self.capacity = self.capacity.min(wqes);
    }

    /// The most WQEs in the queue.
    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// The count of WQEs that have been written.
    pub fn producer(&self) -> u32 {
        self.producer
    }

    /// The geometry of the buffer.
    pub fn shape(&self) -> SrqShape {
        self.shape
    }

    /// Writes a WQE. The device does not see it before [`WorkQueue::announce`].
    #[inline]
    pub fn post(&mut self, id: u64, scatter: &[Sge], freed: u32) -> Result<(), PostError> {
        let entries = usize::from(self.shape.sges);
        if scatter.len() > entries {
            return Err(PostError::TooManySges);
        }
        if self.producer.wrapping_sub(freed) >= self.capacity {
            return Err(PostError::Full);
        }
        let wqe = self.shape.wqe_offset(self.producer);
        store_value(&self.memory, wqe, &SrqHeader { id, reserved: 0 });
        store_sges(&self.memory, wqe + size_of::<SrqHeader>(), scatter, entries);
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }

    #[inline]
    fn publish(&self) {
        store_value(&self.memory, PRODUCER_OFFSET, &u64::from(self.producer));
    }

    /// A copy of the queue in zeroed `memory` of `shape.bytes()`, unless its WQEs do not fit.
    pub fn resized(&self, memory: M, shape: SrqShape, freed: u32) -> Option<Self> {
        let waiting = self.producer.wrapping_sub(freed);
        if waiting > shape.wqes() || shape.sges != self.shape.sges {
            return None;
        }
        for index in (0..waiting).map(|ahead| freed.wrapping_add(ahead)) {
            let [from, to] = [self.shape, shape].map(|shape| shape.wqe_offset(index) / WORD_BYTES);
            for word in 0..shape.wqe_bytes() / WORD_BYTES {
                memory.store(to + word, self.memory.load(from + word));
            }
        }
        let copy = Self {
            memory,
            shape,
            capacity: shape.wqes(),
            producer: self.producer,
        };
        copy.publish();
        Some(copy)
    }
}

impl<M: Words> WorkQueue for SharedRecvQueue<M> {
    #[inline]
    fn announce(&mut self, _: &impl Uar) -> Result<(), DeviceGone> {
        self.publish();
        Ok(())
    }
}
