// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting operations on an SRQ's list of tags.

use super::{
    super::{
        doorbell::{Doorbell, DoorbellKind},
        ids::SrqNumber,
        srq::SrqShape,
        tags::{TagOpcode, TagOperation, TagRecord, TagShape},
    },
    load_value, store_value, PostError, Words,
};

/// Software's side of a list of tags. The owner counts the CQEs with `MATCHED` that it has taken.
pub struct TagRing<M> {
    memory: M,
    srq: SrqShape,
    shape: TagShape,
    number: SrqNumber,
    producer: u32,
    added: u32,
}

impl<M: Words> TagRing<M> {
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

    /// Writes an operation, and returns its handle, which is a new one for an addition. The device
    /// does not see it before [`TagRing::doorbell`] has rung.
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
            (operation.handle, self.added) = (self.added, self.added.wrapping_add(1));
        }
        store_value(
            &self.memory,
            self.shape.operation_offset(self.srq, self.producer),
            &operation,
        );
        self.producer = self.producer.wrapping_add(1);
        Ok(operation.handle)
    }

    /// The doorbell that announces every operation so far.
    pub fn doorbell(&self) -> Doorbell {
        Doorbell {
            kind: DoorbellKind::TAGS,
            queue: self.number.0,
            index: self.producer,
        }
    }
}
