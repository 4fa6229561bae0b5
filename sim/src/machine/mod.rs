//! A node's RAM, and its allocator.

mod memory;

use std::{cell::Cell, sync::Arc};

use vhca_abi::{
    ids::{DmaAddress, UarIndex},
    limits::PAGE_BYTES,
    memory::Translation,
    pci::{DEVICE_MEMORY_OFFSET, DOORBELL_BAR_BYTES},
};
use vhca_hca::Env;
use vm_memory::{MmapRegion, mmap::MmapRegionError};

pub use self::memory::Memory;

/// The host backs only the pages that are touched.
const RAM_BYTES: usize = 8 << 30;
/// The base-2 logarithm of a small page's size.
pub const PAGE_SHIFT: u8 = PAGE_BYTES.ilog2() as u8;
/// The base-2 logarithm of a huge page's size.
pub const HUGE_PAGE_SHIFT: u8 = 21;
/// The huge page at the end of RAM is behind every scratch MR.
const SCRATCH: usize = RAM_BYTES - (1 << HUGE_PAGE_SHIFT);

/// RAM at bus address 0, and the memory behind the doorbell BAR.
pub struct Machine {
    ram: Arc<MmapRegion>,
    bar: Arc<MmapRegion>,
    /// RAM is handed out once, so it is always zeroed and a stale DMA harms no other buffer.
    used_pages: Cell<usize>,
}

impl Machine {
    pub(crate) fn new() -> Result<Self, MmapRegionError> {
        let ram = Arc::new(MmapRegion::new(RAM_BYTES)?);
        let bar = Arc::new(MmapRegion::new(DOORBELL_BAR_BYTES)?);
        Ok(Self { ram, bar, used_pages: Cell::new(1) })
    }

    pub(crate) fn env(&self) -> Env {
        let mut env = Env::new(Arc::clone(&self.bar));
        env.bus.memory.map(0, true, Arc::clone(&self.ram));
        env
    }

    /// Zeroed memory that is contiguous on the bus.
    pub fn contiguous(&self, bytes: usize) -> Memory {
        Memory::new(&self.ram, self.take_pages(bytes))
    }

    /// Zeroed memory that begins at `offset` in a page, and whose pages run backwards on the bus.
    pub fn scattered(&self, bytes: usize, offset: usize) -> Memory {
        Memory { offset, ..Memory::new(&self.ram, self.take_pages(offset + bytes).rev()) }
    }

    /// Builds the MTT that describes `memory` to the device.
    pub fn translate(&self, memory: &Memory) -> Translation {
        let count = memory.pages.len();
        let offset = memory.offset as u32;
        Translation::build(memory.pages(), count, PAGE_SHIFT, offset, &self.mtt_pages(count))
            .unwrap_or_default()
    }

    /// Builds an MTT for `bytes` in pages of 4 KiB to 2 MiB, all of which are the same memory.
    pub(crate) fn scratch(&self, bytes: u64, page_shift: u8) -> Translation {
        let count = bytes.div_ceil(1 << page_shift).max(1) as usize;
        let pages = std::iter::repeat(DmaAddress(SCRATCH as u64));
        Translation::build(pages, count, page_shift, 0, &self.mtt_pages(count)).unwrap_or_default()
    }

    /// The zeroed pages of an MTT over `count` pages.
    pub(crate) fn mtt_pages(&self, count: usize) -> Vec<Memory> {
        (0..Translation::mtt_pages_for(count)).map(|_| self.contiguous(PAGE_BYTES)).collect()
    }

    /// Zeroed memory for a queue, with its MTT.
    pub fn queue(&self, bytes: usize) -> (Memory, Translation) {
        let memory = self.scattered(bytes, 0);
        let pages = self.translate(&memory);
        (memory, pages)
    }

    /// The memory of a UAR.
    pub fn uar(&self, uar: UarIndex) -> Memory {
        Memory::new(&self.bar, [uar.0 as usize * PAGE_BYTES])
    }

    /// Whole pages of device memory.
    pub(crate) fn device_memory(&self, offset: usize, bytes: usize) -> Memory {
        let start = DEVICE_MEMORY_OFFSET + offset;
        Memory::new(&self.bar, (start..start + bytes).step_by(PAGE_BYTES))
    }

    /// Moves one of the pages of `memory` elsewhere, and leaves other bytes in its old place.
    pub(crate) fn move_page(&self, memory: &Memory, page: usize) {
        let new = self.contiguous(PAGE_BYTES);
        let old = Memory::new(&self.ram, [memory.pages[page].get()]);
        new.write(0, &old.read(0, PAGE_BYTES));
        old.write(0, &[0xdd; PAGE_BYTES]);
        memory.pages[page].set(new.pages[0].get());
    }

    fn take_pages(&self, bytes: usize) -> impl DoubleEndedIterator<Item = usize> {
        let first = self.used_pages.get();
        self.used_pages.set(first + bytes.div_ceil(PAGE_BYTES).max(1));
        (first..self.used_pages.get()).map(|page| page * PAGE_BYTES)
    }
}
