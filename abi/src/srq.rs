// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Shared receive queues: their WQEs, and the buffer that holds them.

use super::{
    limits::{LINE_BYTES, MAX_QUEUE_WQES, MAX_SGE},
    wqe::Sge,
};

/// The offset of the word in which software counts the receives that it has posted.
pub const PRODUCER_OFFSET: usize = 0;

flags! {
    /// What `MODIFY_SRQ` changes.
    enum SrqMask: u16 {
        /// `pages` and `shape`: the SRQ moves to a new buffer.
        BUFFER = 1,
        /// `limit`.
        LIMIT = 2,
    }
}

layout! {
    /// The start of a WQE of an SRQ, before its scatter list.
    struct SrqHeader[16] {
        /// What the CQE carries as its `id`.
        id: u64,
        /// Ignored. Write zero.
        reserved: u64,
    }

    /// The geometry of an SRQ's buffer.
    struct SrqShape[2] {
        /// The base-2 logarithm of the WQEs, at most 15.
        log_wqes: u8,
        /// The SGEs in each WQE, 1 to 32.
        sges: u8,
    }
}

impl SrqShape {
    /// The smallest shape with `wqes` WQEs of `sges` entries, if there is one.
    pub fn holding(wqes: u32, sges: u32) -> Option<Self> {
        ((1..=MAX_QUEUE_WQES).contains(&wqes) && sges <= MAX_SGE).then(|| Self {
            log_wqes: wqes.next_power_of_two().ilog2() as u8,
            sges: sges.max(1) as u8,
        })
    }

    /// Whether every field is in range. The other methods rely on that.
    pub fn is_valid(&self) -> bool {
        u32::from(self.log_wqes) <= MAX_QUEUE_WQES.ilog2()
            && (1..=MAX_SGE).contains(&self.sges.into())
    }

    /// The WQEs in the queue.
    #[inline]
    pub fn wqes(&self) -> u32 {
        1 << self.log_wqes
    }

    /// The size of a WQE.
    #[inline]
    pub fn wqe_bytes(&self) -> usize {
        size_of::<SrqHeader>() + usize::from(self.sges) * size_of::<Sge>()
    }

    /// The offset of the WQE with this running index.
    #[inline]
    pub fn wqe_offset(&self, index: u32) -> usize {
        LINE_BYTES + (index & (self.wqes() - 1)) as usize * self.wqe_bytes()
    }

    /// The size of the buffer.
    pub fn bytes(&self) -> usize {
        LINE_BYTES + self.wqes() as usize * self.wqe_bytes()
    }
}
