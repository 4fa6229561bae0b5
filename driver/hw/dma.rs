// SPDX-License-Identifier: GPL-2.0

//! The driver's own memory that the device reaches by DMA.

use kernel::{
    device::Bound,
    dma::Coherent,
    io::{io_read, io_write},
    pci,
    prelude::*,
    sync::barrier::{dma_mb, mb, Full, Read, Write},
};

use rdma::Mapping;

use crate::abi::{
    ids::DmaAddress,
    limits::PAGE_BYTES,
    memory::MttPage,
    ring::{Words, WORD_BYTES},
};

/// Zeroed, coherent memory.
pub(crate) struct DmaMemory(Coherent<[u64]>);

impl DmaMemory {
    pub(crate) fn new(function: &pci::Device<Bound>, bytes: usize) -> Result<Self> {
        // Processes decide how much of this there is, so running out is no cause for a warning.
        Coherent::zeroed_slice(
            function.as_ref(),
            bytes / WORD_BYTES,
            GFP_KERNEL | __GFP_NOWARN,
        )
        .map(Self)
    }

    /// Allocates `count` separate pages.
    pub(crate) fn pages(function: &pci::Device<Bound>, count: usize) -> Result<KVVec<Self>> {
        let mut pages = KVVec::with_capacity(count, GFP_KERNEL)?;
        for _ in 0..count {
            pages.push(Self::new(function, PAGE_BYTES)?, GFP_KERNEL)?;
        }
        Ok(pages)
    }

    pub(crate) fn address(&self) -> DmaAddress {
        DmaAddress(self.0.dma_address())
    }

    /// Fills the start of the memory, which must have room.
    pub(crate) fn write<const WORDS: usize>(&self, words: [u64; WORDS]) {
        (0..)
            .zip(words)
            .for_each(|(index, word)| self.store(index, word));
    }

    /// Reads the start of the memory, which must be that long.
    pub(crate) fn read<const WORDS: usize>(&self) -> [u64; WORDS] {
        core::array::from_fn(|index| self.load(index))
    }

    pub(crate) fn read_only_mapping(&self) -> Mapping<'_> {
        Mapping::ReadOnly(&self.0)
    }
}

/// Every caller masks its index to the memory's size.
impl Words for DmaMemory {
    fn load(&self, index: usize) -> u64 {
        let word = io_read!(self.0, [panic: index]);
        dma_mb(Read);
        word
    }

    fn store(&self, index: usize, value: u64) {
        dma_mb(Write);
        io_write!(self.0, [panic: index], value);
    }

    fn fence(&self) {
        mb(Full);
    }
}

impl MttPage for DmaMemory {
    fn address(&self) -> DmaAddress {
        self.address()
    }
}
