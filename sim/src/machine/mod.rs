//! A node's RAM, and its allocator.

mod memory;

use std::{cell::Cell, rc::Rc, sync::Arc};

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
        Memory {
            mapping: Arc::clone(&self.ram),
            pages: self.take_pages(bytes).map(Cell::new).collect(),
            offset: 0,
        }
    }

    /// Zeroed memory that begins at `offset` in a page, and whose pages run backwards on the bus.
    pub fn scattered(&self, bytes: usize, offset: usize) -> Memory {
        Memory {
            mapping: Arc::clone(&self.ram),
            pages: self.take_pages(offset + bytes).rev().map(Cell::new).collect(),
            offset,
        }
    }

    /// Builds the MTT that describes `memory` to the device.
    pub fn translate(&self, memory: &Memory) -> Translation {
        self.build_mtt(memory.pages.iter().map(Cell::get), PAGE_BYTES.ilog2() as u8, memory.offset)
    }

    /// Builds an MTT for `bytes` in pages of 4 KiB to 2 MiB, all of which are the same memory.
    pub(crate) fn scratch(&self, bytes: u64, page_shift: u8) -> Translation {
        let pages = 0..bytes.div_ceil(1 << page_shift).max(1) as usize;
        self.build_mtt(pages.map(|_| SCRATCH), page_shift, 0)
    }

    fn build_mtt(
        &self,
        pages: impl ExactSizeIterator<Item = usize>,
        page_shift: u8,
        offset: usize,
    ) -> Translation {
        let count = pages.len();
        let mtt_pages: Vec<_> =
            (0..Translation::mtt_pages_for(count)).map(|_| self.contiguous(PAGE_BYTES)).collect();
        let pages = pages.map(|page| DmaAddress(page as u64));
        Translation::build(pages, count, page_shift, offset as u32, &mtt_pages).unwrap_or_default()
    }

    /// Zeroed memory for a queue, with its MTT.
    pub fn queue(&self, bytes: usize) -> (Memory, Translation) {
        let memory = self.scattered(bytes, 0);
        let pages = self.translate(&memory);
        (memory, pages)
    }

    /// The memory of a UAR.
    pub fn uar(&self, uar: UarIndex) -> Memory {
        Memory {
            mapping: Arc::clone(&self.bar),
            pages: Rc::new([Cell::new(uar.0 as usize * PAGE_BYTES)]),
            offset: 0,
        }
    }

    /// Whole pages of device memory.
    pub(crate) fn device_memory(&self, offset: usize, bytes: usize) -> Memory {
        let start = DEVICE_MEMORY_OFFSET + offset;
        let pages = (start..start + bytes).step_by(PAGE_BYTES).map(Cell::new).collect();
        Memory { mapping: Arc::clone(&self.bar), pages, offset: 0 }
    }

    /// Moves one of the pages of `memory` elsewhere, and leaves other bytes in its old place.
    pub(crate) fn move_page(&self, memory: &Memory, page: usize) {
        let new = self.contiguous(PAGE_BYTES);
        let old = Memory { pages: Rc::new([memory.pages[page].clone()]), ..new.clone() };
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
