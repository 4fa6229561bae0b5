// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Access to the memory that software and the device share.

use zerocopy::{FromBytes, Immutable, IntoBytes};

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

    /// Stores words from `first` on, in rising order.
    #[inline(always)]
    fn store_all(&self, first: usize, values: &[u64]) {
        for (index, value) in values.iter().enumerate() {
            self.store(first + index, *value);
        }
    }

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

/// Stores `value`, a whole number of words, in rising order from byte `offset`.
#[inline]
pub(super) fn store_value<T: IntoBytes + Immutable + ?Sized>(
    memory: &impl Words,
    offset: usize,
    value: &T,
) {
    for (index, bytes) in value.as_bytes().chunks_exact(WORD_BYTES).enumerate() {
        let mut word = 0u64;
        word.as_mut_bytes().copy_from_slice(bytes);
        memory.store(offset / WORD_BYTES + index, word);
    }
}

/// Loads a value, a whole number of words, from byte `offset`.
#[inline]
pub(super) fn load_value<T: FromBytes + IntoBytes>(memory: &impl Words, offset: usize) -> T {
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
