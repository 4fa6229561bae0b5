//! From an offset in a buffer to a bus address, through the driver's tables and a cache.

use vhca_abi::{
    ids::DmaAddress,
    limits::LINE_BYTES,
    memory::{TABLE_ENTRIES, TABLE_SHIFT, Translation},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    bus::{Bus, Purpose},
    cache::{Directory, Lookup, spread},
    config::CacheSize,
    fault::Fault,
};

/// The page addresses in one cache entry, which one DMA read fetches.
const GROUP: usize = LINE_BYTES / size_of::<DmaAddress>();

/// A buffer in guest memory: a region, or the memory of a queue.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Buffer {
    pub(crate) pages: Translation,
    /// Tags the buffer's cache entries. It is never zero and never reused, so nothing has to be
    /// invalidated when a buffer goes away.
    pub(crate) id: u64,
}

impl Buffer {
    /// Whether it can hold a queue of `bytes`, none of whose lines crosses a page.
    pub(crate) fn holds_queue(&self, bytes: usize) -> bool {
        self.pages.covers(bytes as u64) && (self.pages.offset as usize).is_multiple_of(LINE_BYTES)
    }
}

pub(crate) struct Translator {
    directory: Directory<(u64, u64)>,
    groups: Vec<[DmaAddress; GROUP]>,
    last_id: u64,
}

impl Translator {
    pub(crate) fn new(size: CacheSize) -> Self {
        Self {
            directory: Directory::new(size),
            groups: vec![Default::default(); size.entries()],
            last_id: 0,
        }
    }

    pub(crate) fn new_buffer(&mut self, pages: Translation) -> Buffer {
        self.last_id += 1;
        Buffer { pages, id: self.last_id }
    }

    /// The address of `offset` in `buffer`, and the bytes from there to the end of its page.
    #[inline(always)]
    pub(crate) fn locate(
        &mut self,
        bus: &Bus,
        buffer: &Buffer,
        offset: u64,
    ) -> Result<(DmaAddress, usize), Fault> {
        let position = offset.wrapping_add(buffer.pages.offset.into());
        let page_bytes = 1u64 << buffer.pages.page_shift;
        let page = self.page(bus, buffer, position >> buffer.pages.page_shift)?;
        let within = position & (page_bytes - 1);
        Ok((DmaAddress((page.0 & !(page_bytes - 1)) | within), (page_bytes - within) as usize))
    }

    /// The address of something that cannot cross a page.
    #[inline]
    pub(crate) fn address(
        &mut self,
        bus: &Bus,
        buffer: &Buffer,
        offset: usize,
    ) -> Result<DmaAddress, Fault> {
        Ok(self.locate(bus, buffer, offset as u64)?.0)
    }

    /// Hands `visit` the address and length of each page's part of a range.
    #[inline(always)]
    pub(crate) fn walk(
        &mut self,
        bus: &Bus,
        buffer: &Buffer,
        mut offset: u64,
        mut length: usize,
        mut visit: impl FnMut(DmaAddress, usize) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        while length > 0 {
            let (address, room) = self.locate(bus, buffer, offset)?;
            let part = room.min(length);
            visit(address, part)?;
            offset = offset.wrapping_add(part as u64);
            length -= part;
        }
        Ok(())
    }

    /// Fills `bytes` with a WQE, which may cross a page.
    #[inline]
    pub(crate) fn read_wqe(
        &mut self,
        bus: &Bus,
        buffer: &Buffer,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<(), Fault> {
        let mut done = 0;
        self.walk(bus, buffer, offset as u64, bytes.len(), |address, length| {
            done += length;
            bus.read(Purpose::Wqe, address, &mut bytes[done - length..done])
        })
    }

    #[inline(always)]
    fn page(&mut self, bus: &Bus, buffer: &Buffer, page: u64) -> Result<DmaAddress, Fault> {
        if buffer.pages.levels == 0 {
            return Ok(buffer.pages.root);
        }
        let group = page / GROUP as u64;
        let hash = spread(buffer.id).wrapping_add(group as usize);
        let slot =
            match self.directory.lookup(hash, (buffer.id, group), &bus.counters.caches.translation)
            {
                Lookup::Hit(slot) => slot,
                Lookup::Miss { slot, .. } => {
                    self.groups[slot] = fetch_group(bus, &buffer.pages, group * GROUP as u64)?;
                    slot
                }
            };
        Ok(self.groups[slot][page as usize % GROUP])
    }
}

/// Walks the tables down to the addresses of the pages from `first_page`.
#[cold]
fn fetch_group(
    bus: &Bus,
    pages: &Translation,
    first_page: u64,
) -> Result<[DmaAddress; GROUP], Fault> {
    let entry = |table: DmaAddress, level: u8| {
        let index = (first_page >> (u32::from(level) * TABLE_SHIFT)) % TABLE_ENTRIES as u64;
        table.plus(index * size_of::<DmaAddress>() as u64)
    };
    let mut table = pages.root;
    for level in (1..pages.levels).rev() {
        table = bus.read_value(Purpose::Translation, entry(table, level))?;
    }
    bus.read_value(Purpose::Translation, entry(table, 0))
}
