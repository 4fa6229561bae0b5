// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The software side of every ring, written once for the provider, the driver and the harness.
//!
//! The rings neither allocate nor lock. Their owner supplies memory as [`Words`], and keeps two
//! threads from using one ring at once.

mod command;
mod completion;
mod doorbell;
mod event;
mod plan;
mod recv;
mod send;
mod shared;
mod tags;
mod work_log;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::{
    command::CommandRing,
    completion::CompletionRing,
    doorbell::{DeviceGone, DoorbellReader, DoorbellWriter},
    event::EventRing,
    plan::{QpCapacity, QpPlan},
    recv::RecvRing,
    send::{Segment, SendRequest, SendRing},
    shared::{advance_freed, SrqRing},
    tags::TagRing,
    work_log::WorkLog,
};

use super::wqe::Sge;

/// The size of a word.
pub const WORD_BYTES: usize = 8;

/// Memory that software and the device share, as 64-bit words.
///
/// Every ring relies on the orderings below: what was stored before a word is visible to whoever
/// loads that word.
pub trait Words {
    /// Loads a word, with acquire ordering.
    fn load(&self, index: usize) -> u64;

    /// Stores a word, with release ordering.
    fn store(&self, index: usize, value: u64);

    /// Orders every earlier store before every later load, to any memory.
    ///
    /// In a guest this must be a real `mfence`. With one possible vCPU, QEMU's TCG drops the
    /// ordering of the locked instructions that compilers use for a full fence.
    fn fence(&self);

    /// Orders every earlier store, to any memory, before every later one to this memory.
    ///
    /// Only a write-combining mapping needs this, since release ordering does not hold there.
    #[inline]
    fn store_fence(&self) {}
}

/// Why a work request was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostError {
    /// The queue is full.
    Full,
    /// The list has more entries than the queue was made for.
    TooManySges,
    /// There is more inline data than the queue was made for.
    InlineTooLong,
    /// Only a SEND or a WRITE can be inline.
    InlineNotAllowed,
    /// The QP's transport has no such operation, or the request lacks the segment that it needs.
    BadOperation,
}

/// Stores `value`, a whole number of words, in rising order from byte `offset`.
#[inline]
fn store_value<T: IntoBytes + Immutable + ?Sized>(memory: &impl Words, offset: usize, value: &T) {
    for (index, bytes) in value.as_bytes().chunks_exact(WORD_BYTES).enumerate() {
        let mut word = 0u64;
        word.as_mut_bytes().copy_from_slice(bytes);
        memory.store(offset / WORD_BYTES + index, word);
    }
}

/// Stores a scatter list, and empty entries after it until there are `entries`.
#[inline]
fn store_list(memory: &impl Words, offset: usize, list: &[Sge], entries: usize) {
    store_value(memory, offset, list);
    for unused in list.len()..entries {
        store_value(memory, offset + unused * size_of::<Sge>(), &Sge::default());
    }
}

/// Loads a value, a whole number of words, from byte `offset`.
#[inline]
fn load_value<T: FromBytes + IntoBytes>(memory: &impl Words, offset: usize) -> T {
    let mut value = T::new_zeroed();
    for (index, bytes) in value
        .as_mut_bytes()
        .chunks_exact_mut(WORD_BYTES)
        .enumerate()
    {
        bytes.copy_from_slice(memory.load(offset / WORD_BYTES + index).as_bytes());
    }
    value
}
