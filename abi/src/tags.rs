// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Tag matching: operations on an SRQ's tag list, and the buffer that holds them.

use super::{
    limits::{LINE_BYTES, MAX_TAGS},
    srq::SrqShape,
    wqe::Sge,
};

/// The WRs that the send queue of a matching QP is made for. A rendezvous takes four lines.
pub const RENDEZVOUS_WQES: u32 = 64;

codes! {
    /// What an operation on a tag list does.
    enum TagOpcode: u8 {
        /// Puts a tag at the end of the list.
        ADD = 1,
        /// Removes the tag with `handle`.
        DELETE = 2,
        /// Nothing but what its flags say.
        SYNC = 3,
    }
}

flags! {
    /// Options of an operation on a tag list.
    enum TagFlags: u8 {
        /// Write a CQE on success too.
        SIGNALLED = 1,
        /// `unexpected` is valid.
        SYNC = 2,
    }
}

layout! {
    /// An operation on a tag list.
    struct TagOperation[64] {
        /// A `TagOpcode`.
        opcode: TagOpcode,
        /// `TagFlags`.
        flags: TagFlags,
        /// Zero.
        reserved: [u8; 6],
        /// Software's name for the tag that is added or removed.
        handle: u32,
        /// The unexpected messages that software has handled.
        unexpected: u32,
        /// What the operation's own CQE carries as its `id`.
        id: u64,
        /// What the CQEs of the matching message carry as their `id`.
        recv_id: u64,
        /// A message matches if its tag, under `mask`, is this one under `mask`.
        tag: u64,
        /// The bits that count.
        mask: u64,
        /// Where the message's data goes, as an `Sge`.
        buffer: Sge,
    }

    /// What the device tells software of a list. The device writes it before any CQE that follows from it.
    struct TagRecord[8] {
        /// The operations that the device has done.
        operations: u32,
        /// The tags that have left the list, or been refused, with no CQE that has `MATCHED`.
        dropped: u32,
    }

    /// The size of an SRQ's tag list, and of its queue of operations.
    struct TagShape[4] {
        /// The most tags, up to 1024. Zero for an SRQ that does not match.
        tags: u16,
        /// The base-2 logarithm of the operations, at most 10.
        log_operations: u8,
        /// Zero.
        reserved: u8,
    }
}

impl TagShape {
    /// The smallest shape for `tags` and `operations`, if there is one.
    pub fn holding(tags: u32, operations: u32) -> Option<Self> {
        ((1..=MAX_TAGS).contains(&tags) && operations <= MAX_TAGS).then(|| Self {
            tags: tags as u16,
            log_operations: operations.next_power_of_two().ilog2() as u8,
            reserved: 0,
        })
    }

    /// Whether the SRQ matches tags.
    pub fn matches(&self) -> bool {
        self.tags > 0
    }

    /// Whether every field is in range. The other methods rely on that.
    pub fn is_valid(&self) -> bool {
        u32::from(self.tags) <= MAX_TAGS
            && u32::from(self.log_operations) <= if self.matches() { MAX_TAGS.ilog2() } else { 0 }
            && self.reserved == 0
    }

    /// The operations in the queue.
    pub fn operations(&self) -> u32 {
        1 << self.log_operations
    }

    /// The offset of the [`TagRecord`], in the line after the SRQ's own queue.
    pub fn record_offset(srq: SrqShape) -> usize {
        srq.bytes().next_multiple_of(LINE_BYTES)
    }

    /// The offset of the operation with this running index.
    pub fn operation_offset(&self, srq: SrqShape, index: u32) -> usize {
        Self::record_offset(srq) + (1 + (index % self.operations()) as usize) * LINE_BYTES
    }

    /// The size of the SRQ's whole buffer.
    pub fn bytes(&self, srq: SrqShape) -> usize {
        if self.matches() {
            self.operation_offset(srq, self.operations() - 1) + LINE_BYTES
        } else {
            srq.bytes()
        }
    }
}
