//! A buffer in a node's RAM or in its doorbell BAR.

use std::{
    cell::Cell,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering, fence},
    },
};

use vhca_abi::{
    ids::DmaAddress,
    limits::PAGE_BYTES,
    memory::MttPage,
    ring::{WORD_BYTES, Words},
};
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

/// A buffer, as software sees it. Like a slice, it panics if it is used past its end.
#[derive(Clone)]
pub struct Memory {
    pub(super) mapping: Arc<MmapRegion>,
    pub(super) pages: Rc<[Cell<usize>]>,
    pub(super) offset: usize,
}

impl Memory {
    pub(super) fn new(mapping: &Arc<MmapRegion>, pages: impl IntoIterator<Item = usize>) -> Self {
        let pages = pages.into_iter().map(Cell::new).collect();
        Self { mapping: Arc::clone(mapping), pages, offset: 0 }
    }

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

    /// The bus address of the first byte.
    pub fn address(&self) -> DmaAddress {
        DmaAddress(self.place(0) as u64)
    }

    /// The bus address of each page.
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
            visit(in_ram(self.mapping.get_slice(place, part)), done);
            done += part;
        }
    }

    #[inline]
    fn word(&self, index: usize) -> &AtomicU64 {
        in_ram(self.mapping.get_atomic_ref(self.place(index * WORD_BYTES)))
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
