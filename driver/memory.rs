// SPDX-License-Identifier: GPL-2.0

//! Memory that the device reaches: the driver's own, and that of processes.

use kernel::{
    device::Bound,
    dma::Coherent,
    io::{io_read, io_write},
    pci,
    prelude::*,
    sync::barrier::{dma_mb, mb, Full, Read, Write},
};

use crate::{
    abi::{
        ids::DmaAddress,
        limits::PAGE_BYTES,
        memory::{MttPage, Translation, PAGE_SHIFTS},
        ring::{Words, WORD_BYTES},
    },
    rdma::{Access, Caller, Mapping, Umem, UserRange},
};

/// The page sizes that a translation can use, a bit for each.
pub(crate) const PAGE_SIZES: u64 = (2 << *PAGE_SHIFTS.end()) - (1 << *PAGE_SHIFTS.start());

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

    /// `count` separate pages.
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

/// Pinned memory of a process or of a dma-buf, with the tables that describe it to the device.
pub(crate) struct UserBuffer {
    pub(crate) translation: Translation,
    pub(crate) is_writable: bool,
    _tables: KVVec<DmaMemory>,
    _umem: Umem,
}

impl UserBuffer {
    pub(crate) fn pin(
        function: &pci::Device<Bound>,
        caller: &Caller<'_>,
        dmabuf: Option<c_int>,
        range: UserRange,
        access: Access,
    ) -> Result<Self> {
        let umem = caller.pin(dmabuf, range, access, PAGE_SIZES)?;
        let tables = DmaMemory::pages(function, Translation::mtt_pages_for(umem.page_count()))?;
        let (shift, offset) = (
            umem.page_size().ilog2().try_into()?,
            umem.offset().try_into()?,
        );
        let translation = Translation::build(
            umem.pages().map(DmaAddress),
            umem.page_count(),
            shift,
            offset,
            &tables,
        )
        .ok_or(EINVAL)?;
        Ok(Self {
            translation,
            is_writable: access.is_writable(),
            _tables: tables,
            _umem: umem,
        })
    }

    /// Pins the buffer of a QP, a CQ or an SRQ.
    pub(crate) fn pin_queue(
        function: &pci::Device<Bound>,
        caller: &Caller<'_>,
        start: u64,
        bytes: usize,
    ) -> Result<Self> {
        let range = UserRange {
            start,
            length: bytes as u64,
            iova: start,
        };
        Self::pin(
            function,
            caller,
            None,
            range,
            Access {
                local_write: true,
                ..Access::default()
            },
        )
    }
}
