//! A node's RAM, and buffers in it.

use std::{
    cell::Cell,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering, fence},
    },
};

use vhca_abi::{
    ids::{DmaAddress, UarIndex},
    limits::PAGE_BYTES,
    memory::{MttPage, Translation},
    pci::{DEVICE_MEMORY_OFFSET, DOORBELL_BAR_BYTES},
    ring::{WORD_BYTES, Words},
};
use vhca_hca::Env;
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice, mmap::MmapRegionError};

/// The host backs only the pages that are touched.
const RAM_BYTES: usize = 8 << 30;
/// The base-2 logarithm of a huge page's size.
pub const HUGE_PAGE_SHIFT: u8 = 21;
/// The huge page at the end of RAM is behind every scratch region.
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
        let (ram, bar) = (MmapRegion::new(RAM_BYTES)?, MmapRegion::new(DOORBELL_BAR_BYTES)?);
        Ok(Self { ram: Arc::new(ram), bar: Arc::new(bar), used_pages: Cell::new(1) })
    }

    pub(crate) fn env(&self) -> Env {
        let mut env = Env::new(Arc::clone(&self.bar));
        env.bus.memory.map(0, true, Arc::clone(&self.ram));
        env
    }

    /// Zeroed memory that is contiguous on the bus.
    pub fn contiguous(&self, bytes: usize) -> Memory {
        Memory {
            region: Arc::clone(&self.ram),
            pages: self.take_pages(bytes).map(Cell::new).collect(),
            offset: 0,
        }
    }

    /// Zeroed memory that begins at `offset` in a page, and whose pages run backwards on the bus.
    pub fn scattered(&self, bytes: usize, offset: usize) -> Memory {
        Memory {
            region: Arc::clone(&self.ram),
            pages: self.take_pages(offset + bytes).rev().map(Cell::new).collect(),
            offset,
        }
    }

    /// Builds the tables that describe `memory` to the device.
    pub fn translate(&self, memory: &Memory) -> Translation {
        self.tables(memory.pages.iter().map(Cell::get), PAGE_BYTES.ilog2() as u8, memory.offset)
    }

    /// Builds tables for `bytes` in pages of 4 KiB to 2 MiB, all of which are the same memory.
    pub(crate) fn scratch(&self, bytes: u64, page_shift: u8) -> Translation {
        let pages = 0..bytes.div_ceil(1 << page_shift).max(1) as usize;
        self.tables(pages.map(|_| SCRATCH), page_shift, 0)
    }

    fn tables(
        &self,
        pages: impl ExactSizeIterator<Item = usize>,
        page_shift: u8,
        offset: usize,
    ) -> Translation {
        let count = pages.len();
        let tables: Vec<_> =
            (0..Translation::mtt_pages_for(count)).map(|_| self.contiguous(PAGE_BYTES)).collect();
        let pages = pages.map(|page| DmaAddress(page as u64));
        Translation::build(pages, count, page_shift, offset as u32, &tables).unwrap_or_default()
    }

    /// Zeroed memory for a queue, with its tables.
    pub fn queue(&self, bytes: usize) -> (Memory, Translation) {
        let memory = self.scattered(bytes, 0);
        let pages = self.translate(&memory);
        (memory, pages)
    }

    /// A page of the doorbell BAR.
    pub fn uar(&self, page: UarIndex) -> Memory {
        Memory {
            region: Arc::clone(&self.bar),
            pages: Rc::new([Cell::new(page.0 as usize * PAGE_BYTES)]),
            offset: 0,
        }
    }

    /// Whole pages of device memory.
    pub(crate) fn device_memory(&self, offset: usize, bytes: usize) -> Memory {
        let start = DEVICE_MEMORY_OFFSET + offset;
        let pages = (start..start + bytes).step_by(PAGE_BYTES).map(Cell::new).collect();
        Memory { region: Arc::clone(&self.bar), pages, offset: 0 }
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

/// A buffer, as software sees it. Like a slice, it panics if it is used past its end.
#[derive(Clone)]
pub struct Memory {
    region: Arc<MmapRegion>,
    pages: Rc<[Cell<usize>]>,
    offset: usize,
}

impl Memory {
    /// A copy of `length` bytes from `offset`.
    pub fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.each_part(offset, length, |part, done| {
            part.copy_to_volatile_slice((&mut bytes[done..]).into())
        });
        bytes
    }

    /// Stores `bytes` at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.each_part(offset, bytes.len(), |part, done| part.copy_from(&bytes[done..]));
    }

    /// Where its first byte is on the bus.
    pub fn address(&self) -> DmaAddress {
        DmaAddress(self.place(0) as u64)
    }

    /// Where each of its pages is on the bus.
    pub(crate) fn pages(&self) -> impl ExactSizeIterator<Item = DmaAddress> {
        self.pages.iter().map(|page| DmaAddress(page.get() as u64))
    }

    fn each_part(
        &self,
        offset: usize,
        length: usize,
        mut visit: impl FnMut(VolatileSlice<'_>, usize),
    ) {
        let mut done = 0;
        while done < length {
            let place = self.place(offset + done);
            let part = (length - done).min(PAGE_BYTES - place % PAGE_BYTES);
            visit(in_ram(self.region.get_slice(place, part)), done);
            done += part;
        }
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        in_ram(self.region.get_atomic_ref(self.place(index * WORD_BYTES)))
    }

    #[inline]
    fn place(&self, offset: usize) -> usize {
        let position = self.offset + offset;
        self.pages[position / PAGE_BYTES].get() + position % PAGE_BYTES
    }
}

#[expect(clippy::expect_used, reason = "it is the caller's bug, as an index past a slice's end is")]
fn in_ram<T, E: std::fmt::Debug>(access: Result<T, E>) -> T {
    access.expect("the simulated machine has run out of RAM")
}

impl Words for Memory {
    #[inline]
    fn load(&self, index: usize) -> u64 {
        self.word(index).load(Ordering::Acquire)
    }

    #[inline]
    fn store(&self, index: usize, value: u64) {
        self.word(index).store(value, Ordering::Release);
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

impl MttPage for Memory {
    fn address(&self) -> DmaAddress {
        self.address()
    }
}
