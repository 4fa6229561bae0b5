// SPDX-License-Identifier: GPL-2.0

//! A queue's memory is single pages, so that a large queue needs no large allocation.

use kernel::{device::Bound, pci, prelude::*, sync::Arc};

use crate::{
    abi::{
        limits::PAGE_BYTES,
        memory::Translation,
        ring::{Words, WORD_BYTES},
    },
    hw::DmaMemory,
};

const PAGE_WORDS: usize = PAGE_BYTES / WORD_BYTES;

/// A handle to zeroed pages, followed by the MTT pages that describe them.
#[derive(Clone)]
pub(super) struct QueueMemory(Arc<KVVec<DmaMemory>>);

impl QueueMemory {
    pub(super) fn new(function: &pci::Device<Bound>, bytes: usize) -> Result<(Self, Translation)> {
        let count = bytes.div_ceil(PAGE_BYTES);
        let all = DmaMemory::pages(function, count + Translation::mtt_pages_for(count))?;
        let (pages, mtt) = all.split_at(count);
        let addresses = pages.iter().map(DmaMemory::address);
        let translation =
            Translation::build(addresses, count, PAGE_BYTES.ilog2() as u8, 0, mtt).ok_or(EINVAL)?;
        Ok((Self(Arc::new(all, GFP_KERNEL)?), translation))
    }
}

/// The rings mask their indices to the size that the memory was made with.
impl Words for QueueMemory {
    fn load(&self, index: usize) -> u64 {
        self.0[index / PAGE_WORDS].load(index % PAGE_WORDS)
    }

    fn store(&self, index: usize, value: u64) {
        self.0[index / PAGE_WORDS].store(index % PAGE_WORDS, value);
    }

    fn fence(&self) {
        self.0[0].fence();
    }
}
