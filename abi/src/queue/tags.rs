// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting operations on an SRQ's tag list.

use super::{
    super::{
        doorbell::{Doorbell, DoorbellKind},
        ids::SrqNumber,
        ring::DeviceGone,
        srq::SrqShape,
        tags::{TagOpcode, TagOperation, TagRecord, TagShape},
        words::{load_value, store_value, Words},
    },
    PostError, Uar, WorkQueue,
};

/// Software's side of a tag list.
pub struct TagQueue<M> {
    memory: M,
    srq: SrqShape,
    shape: TagShape,
    number: SrqNumber,
    producer: u32,
    added: u32,
}

impl<M: Words> TagQueue<M> {
    /// The queue in an SRQ's zeroed `memory` of `shape.bytes(srq)`.
    pub fn new(memory: M, srq: SrqShape, shape: TagShape, number: SrqNumber) -> Self {
        Self {
            memory,
            srq,
            shape,
            number,
            producer: 0,
            added: 0,
        }
    }

    /// Writes an operation, and returns its handle, which is a new one for an addition. `matched` is
    /// the value of the counter in [`Source::TagList`](super::Source::TagList).
    pub fn post(&mut self, mut operation: TagOperation, matched: u32) -> Result<u32, PostError> {
        let record: TagRecord = load_value(&self.memory, TagShape::record_offset(self.srq));
        if self.producer.wrapping_sub(record.operations) >= self.shape.operations() {
            return Err(PostError::Full);
        }
        if operation.opcode == TagOpcode::ADD {
            let listed = self
                .added
                .wrapping_sub(matched)
                .wrapping_sub(record.dropped);
            if listed >= self.shape.tags.into() {
                return Err(PostError::Full);
            }
            operation.handle = self.added;
            self.added = self.added.wrapping_add(1);
        }
        store_value(
            &self.memory,
            self.shape.operation_offset(self.srq, self.producer),
            &operation,
        );
        self.producer = self.producer.wrapping_add(1);
        Ok(operation.handle)
    }
}

impl<M: Words> WorkQueue for TagQueue<M> {
    fn announce(&mut self, uar: &impl Uar) -> Result<(), DeviceGone> {
        let doorbell = Doorbell {
            kind: DoorbellKind::TAGS,
            queue: self.number.0,
            index: self.producer,
        };
        uar.ring(doorbell, &[])
    }
}
