//! Address translation: from an offset in a buffer to a bus address, through the MTT and its cache.

use std::ops::Range;

use vhca_abi::{
    ids::DmaAddress,
    limits::LINE_BYTES,
    memory::{MTT_ENTRIES, MTT_SHIFT, PageRights, Translation},
    wqe::Sge,
};
use vhca_faults::Purpose;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    env::Env,
    fatal::Fatal,
    icm::{Directory, Lookup},
    observe::Cache,
};

/// The page addresses in one cache entry, which one DMA read fetches.
const GROUP: usize = LINE_BYTES / size_of::<DmaAddress>();

/// A buffer in guest memory: that of an MR, or of a queue.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Buffer {
    /// The MTT.
    pub pages: Translation,
    /// Identifies the buffer's cache entries. An id is never zero and never reused, so nothing has
    /// to be invalidated when a buffer goes away.
    pub id: u64,
}

/// Memory that is contiguous on the bus.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) address: DmaAddress,
    pub(crate) bytes: usize,
}

impl Extent {
    #[inline(always)]
    pub(super) fn at_most(self, bytes: u32) -> Self {
        Self { bytes: self.bytes.min(bytes as usize), ..self }
    }
}

impl Buffer {
    /// Returns where the buffer's entries begin in a cache.
    #[inline(always)]
    pub(crate) fn hash(&self) -> usize {
        (self.id >> 40) as usize
    }

    /// Returns the MTT index of the page that holds `offset`.
    #[inline(always)]
    pub(crate) fn page_of(&self, offset: u64) -> u64 {
        offset.wrapping_add(self.pages.offset.into()) >> self.pages.page_shift
    }

    /// Returns the extent from `offset`, which lies in `page`, to the end of that page.
    #[inline(always)]
    fn extent(&self, page: DmaAddress, offset: u64) -> Extent {
        let page_bytes = 1u64 << self.pages.page_shift;
        let within = offset.wrapping_add(self.pages.offset.into()) & (page_bytes - 1);
        let address = DmaAddress((page.0 & !PageRights::ALL.0) | within);
        Extent { address, bytes: (page_bytes - within) as usize }
    }

    /// The value at `offset`, for an observer: no cache is used, and nothing is counted.
    pub fn peek<T: FromBytes + IntoBytes>(&self, env: &Env, offset: usize) -> Option<T> {
        env.bus.memory.peek(self.peek_extent(env, offset as u64)?.address)
    }

    /// Translates `offset` for an observer, unless its ODP page is not mapped.
    pub(super) fn peek_extent(&self, env: &Env, offset: u64) -> Option<Extent> {
        let mut page = self.pages.root;
        for level in (0..self.pages.levels).rev() {
            page = env.bus.memory.peek(entry(page, level, self.page_of(offset)))?;
            if self.pages.paged != 0 && page.0 == 0 {
                return None;
            }
        }
        Some(self.extent(page, offset))
    }

    /// Reads `count` SGEs from `offset`, for an observer.
    pub fn peek_sges(&self, env: &Env, offset: usize, count: usize) -> Option<Vec<Sge>> {
        (0..count).map(|entry| self.peek(env, offset + entry * size_of::<Sge>())).collect()
    }

    /// Returns whether the buffer can hold a queue of `bytes`, none of whose lines crosses a page.
    pub(crate) fn holds_queue(&self, bytes: usize) -> bool {
        self.pages.covers(bytes as u64)
            && self.pages.paged == 0
            && (self.pages.offset as usize).is_multiple_of(LINE_BYTES)
    }
}

pub(crate) struct Mtt {
    directory: Directory<(u64, u64)>,
    /// The low bits of each address are the [`PageRights`] that its page lacks.
    groups: Vec<[DmaAddress; GROUP]>,
    last_id: u64,
}

impl Mtt {
    pub(crate) fn new(entries: usize) -> Self {
        let entries = entries.max(1);
        Self {
            directory: Directory::new(entries),
            groups: vec![Default::default(); entries],
            last_id: 0,
        }
    }

    pub(crate) fn new_buffer(&mut self, pages: Translation) -> Buffer {
        // The golden ratio spreads the hashes evenly over a cache of any size. The step is odd, so
        // no id comes twice.
        const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
        self.last_id = self.last_id.wrapping_add(STEP);
        Buffer { pages, id: self.last_id }
    }

    /// The address of `offset` in `buffer`, and the bytes from there to the end of its page.
    #[inline(always)]
    pub(crate) fn translate(
        &mut self,
        env: &Env,
        buffer: &Buffer,
        offset: u64,
    ) -> Result<Extent, Fatal> {
        Ok(buffer.extent(self.page(env, buffer, buffer.page_of(offset))?, offset))
    }

    /// Translates `offset`, unless the cache says that its ODP page lacks a needed right.
    #[inline(always)]
    pub(crate) fn translate_for(
        &mut self,
        env: &Env,
        buffer: &Buffer,
        offset: u64,
        needed: PageRights,
    ) -> Result<Option<Extent>, Fatal> {
        let page = self.page(env, buffer, buffer.page_of(offset))?;
        Ok((page.0 & needed.0 == 0).then(|| buffer.extent(page, offset)))
    }

    /// Drops the cached MTT entries of some pages of a buffer.
    pub(crate) fn invalidate(&mut self, buffer: &Buffer, pages: Range<u64>) {
        let groups = pages.start / GROUP as u64..pages.end.div_ceil(GROUP as u64);
        if groups.end - groups.start > self.groups.len() as u64 {
            return self
                .directory
                .remove_all(|(id, group)| id == buffer.id && groups.contains(&group));
        }
        for group in groups {
            self.directory.remove(buffer.hash().wrapping_add(group as usize), (buffer.id, group));
        }
    }

    /// The address of something that cannot cross a page.
    #[inline]
    pub(crate) fn address(
        &mut self,
        env: &Env,
        buffer: &Buffer,
        offset: usize,
    ) -> Result<DmaAddress, Fatal> {
        Ok(self.translate(env, buffer, offset as u64)?.address)
    }

    /// Fills `bytes` with a WQE, which may cross a page.
    #[inline]
    pub(crate) fn read_wqe(
        &mut self,
        env: &Env,
        buffer: &Buffer,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<(), Fatal> {
        let mut done = 0;
        while done < bytes.len() {
            let Extent { address, bytes: room } =
                self.translate(env, buffer, (offset + done) as u64)?;
            let end = bytes.len().min(done + room);
            env.read(Purpose::Wqe, address, &mut bytes[done..end])?;
            done = end;
        }
        Ok(())
    }

    #[inline(always)]
    fn page(&mut self, env: &Env, buffer: &Buffer, page: u64) -> Result<DmaAddress, Fatal> {
        if buffer.pages.levels == 0 {
            return Ok(DmaAddress(buffer.pages.root.0 & page_mask(&buffer.pages)));
        }
        let group = page / GROUP as u64;
        let slot = match self.directory.recent((buffer.id, group), env, Cache::Mtt) {
            Some(slot) => slot,
            None => self.search(env, buffer, group)?,
        };
        Ok(self.groups[slot][page as usize % GROUP])
    }

    #[inline(never)]
    fn search(&mut self, env: &Env, buffer: &Buffer, group: u64) -> Result<usize, Fatal> {
        let hash = buffer.hash().wrapping_add(group as usize);
        match self.directory.lookup(hash, (buffer.id, group), env, Cache::Mtt) {
            Lookup::Hit(slot) => Ok(slot),
            Lookup::Miss { slot, .. } => {
                self.groups[slot] = fetch_group(env, &buffer.pages, group * GROUP as u64)?;
                Ok(slot)
            }
        }
    }
}

/// Walks the MTT down to the addresses of the pages from `first_page`.
#[cold]
fn fetch_group(
    env: &Env,
    pages: &Translation,
    first_page: u64,
) -> Result<[DmaAddress; GROUP], Fatal> {
    let mut table = pages.root;
    let rights = PageRights::ALL.0;
    for level in (1..pages.levels).rev() {
        [table] =
            env.read_words(Purpose::Translation, entry(table, level, first_page))?.map(DmaAddress);
        if pages.paged != 0 && table.0 == 0 {
            return Ok([DmaAddress(rights); GROUP]);
        }
    }
    let cached = |entry: u64| {
        DmaAddress((entry & page_mask(pages)) | if pages.paged == 0 { 0 } else { !entry & rights })
    };
    Ok(env.read_words(Purpose::Translation, entry(table, 0, first_page))?.map(cached))
}

/// The bits that the address of a page has.
#[inline(always)]
fn page_mask(pages: &Translation) -> u64 {
    u64::MAX << pages.page_shift
}

/// Returns the address of the entry for `page`, in an MTT page at `level`.
fn entry(table: DmaAddress, level: u8, page: u64) -> DmaAddress {
    let index = (page >> (u32::from(level) * MTT_SHIFT)) % MTT_ENTRIES as u64;
    table.plus(index * size_of::<DmaAddress>() as u64)
}
