// SPDX-License-Identifier: GPL-2.0 OR MIT

//! UARs and their status pages. Offsets here count 64-bit words.

use super::{ids::CqNumber, limits::LINE_BYTES};

/// The doorbells in the ring at the start of a UAR.
pub const RING_ENTRIES: u32 = 256;
/// The BlueFlame slots, for whole WQEs, after the ring.
pub const BLUEFLAME_SLOTS: u32 = 8;
/// The lines in a BlueFlame slot.
pub const BLUEFLAME_LINES: usize = 4;
/// The bits of a queue's running index that a doorbell carries.
pub const INDEX_MASK: u32 = 0xff_ffff;
/// The bits of the UAR's running count that a doorbell carries.
pub const COUNT_MASK: u32 = 0xfff;
/// The word of a status page that holds a [`PageState`].
pub const STATE_WORD: usize = 0;
/// The word of a status page that holds the number of its UAR.
pub const NUMBER_WORD: usize = 1;
/// The word of a status page that holds the device's most inline bytes.
pub const INLINE_WORD: usize = 2;
/// The word of a status page that holds the device's `Diagnostics`.
pub const DIAGNOSTICS_WORD: usize = 3;
/// The word of a status page that holds the seed for what `Diagnostics` leaves to software.
pub const SEED_WORD: usize = 4;
/// The word of a status page that holds the device's `Behaviour`.
pub const BEHAVIOUR_WORD: usize = 5;
/// The word of a status page that holds the most WQEs in a work queue.
pub const QUEUE_WQES_WORD: usize = 6;
/// The word of a status page that counts annotations, up to the latest that has been acknowledged.
pub const ANNOTATED_WORD: usize = 9;
/// The word of a status page that counts doorbells taken. It has a cache line of its own.
pub const TAKEN_WORD: usize = 8;
/// The device updates [`TAKEN_WORD`] when the count is a multiple of this.
pub const TAKEN_INTERVAL: u32 = 64;

codes! {
    /// Why a doorbell rings.
    enum DoorbellKind: u8 {
        /// A send queue has WQEs up to the line `index`.
        SEND = 1,
        /// A send queue has one new WQE, which ends at the line `index` and is also in this doorbell's BlueFlame slot.
        PUSH = 2,
        /// A QP in the error state has new receives to flush.
        FLUSH = 3,
        /// Raise an event when the CQ has a new entry at or after `index`.
        ARM = 4,
        /// Raise an event when the CQ has a new solicited or failed entry at or after `index`.
        ARM_SOLICITED = 5,
        /// An SRQ has operations on its tags, up to the count `index`.
        TAGS = 6,
        /// `index` and `queue` each hold three more bytes of an annotation.
        ANNOTATE = 7,
        /// The annotation ends, and has `index` bytes. If `queue` is 1, the device acknowledges it.
        ANNOTATE_END = 8,
    }

    /// What the device is doing with a UAR.
    enum PageState: u64 {
        /// The device is gone, or has failed.
        DEAD = 0,
        /// The device polls the UAR.
        POLLED = 1,
        /// The device does not look at the UAR until it is woken.
        PARKED = 2,
        /// The device does not look at the UAR until it is kicked. Only a UAR that was woken with `WAKE_KICKS` has this state.
        NAPPING = 3,
    }
}

/// An entry of a doorbell ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Doorbell {
    /// Why the doorbell rings.
    pub kind: DoorbellKind,
    /// The QP, CQ or SRQ.
    pub queue: u32,
    /// The queue's running index, modulo 2^24.
    pub index: u32,
}

impl Doorbell {
    /// Asks for an event about the entries of a CQ from the running index `consumer`.
    pub fn arm(cq: CqNumber, consumer: u32, solicited_only: bool) -> Self {
        let kind = if solicited_only {
            DoorbellKind::ARM_SOLICITED
        } else {
            DoorbellKind::ARM
        };
        Self {
            kind,
            queue: cq.0,
            index: consumer,
        }
    }

    /// The word for this doorbell, when `count` others have rung on its UAR.
    #[inline]
    pub fn encode(self, count: u32) -> u64 {
        u64::from(self.index & INDEX_MASK)
            | (u64::from(self.queue & INDEX_MASK) << 24)
            | (u64::from(count & COUNT_MASK) << 48)
            | (u64::from(self.kind.0) << 60)
    }

    /// The count that the doorbell in `word` carries.
    #[inline]
    pub fn count_in(word: u64) -> u32 {
        (word >> 48) as u32 & COUNT_MASK
    }

    /// The doorbell in `word`, unless the word is empty or left from another count.
    #[inline]
    pub fn decode(word: u64, count: u32) -> Option<Self> {
        let kind = DoorbellKind((word >> 60) as u8);
        let current = kind.0 != 0 && ((word >> 48) as u32 ^ count) & COUNT_MASK == 0;
        current.then_some(Self {
            kind,
            queue: (word >> 24) as u32 & INDEX_MASK,
            index: word as u32 & INDEX_MASK,
        })
    }
}

/// The word of the UAR that holds the doorbell with this count.
#[inline]
pub fn ring_word(count: u32) -> usize {
    (count % RING_ENTRIES) as usize
}

/// The first word of the BlueFlame slot of the doorbell with this count.
#[inline]
pub fn blueflame_word(count: u32) -> usize {
    RING_ENTRIES as usize + (count % BLUEFLAME_SLOTS) as usize * BLUEFLAME_LINES * LINE_BYTES / 8
}
