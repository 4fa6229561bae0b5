//! The memory that an HCA can reach by DMA.

use std::{collections::BTreeMap, fmt, ops::Range, sync::Arc};

use vhca_abi::ids::DmaAddress;
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::{FromBytes, IntoBytes};

/// Which way a DMA moves data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The device reads guest memory.
    Read,
    /// The device writes guest memory.
    Write,
}

impl fmt::Display for Direction {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str(if *self == Self::Read { "read" } else { "write" })
    }
}

struct Map {
    writable: bool,
    memory: Arc<MmapRegion>,
    part: Range<usize>,
}

/// A guest's DMA mappings. Behind an IOMMU there is one for each page.
#[derive(Default)]
pub struct AddressSpace {
    /// The mappings, which are disjoint, by their addresses.
    maps: BTreeMap<u64, Map>,
    /// The largest writable map that is all of its memory, which nearly every access is to.
    ram: Option<(u64, Arc<MmapRegion>)>,
    /// Whether an observer or a fault rule must see every access, so that the fast path is off.
    is_watched: bool,
}

impl AddressSpace {
    /// Puts `memory` at `start`, in place of every map that it touches.
    pub fn map(&mut self, start: u64, writable: bool, memory: Arc<MmapRegion>) {
        let whole = 0..memory.size();
        self.map_part(start, writable, memory, whole);
        self.find_ram();
    }

    /// Puts a part of `memory` at `start`, in place of every mapping that the part touches.
    pub fn map_part(
        &mut self,
        start: u64,
        writable: bool,
        memory: Arc<MmapRegion>,
        part: Range<usize>,
    ) {
        self.unmap(start, part.len() as u64);
        self.maps.insert(start, Map { writable, memory, part });
    }

    /// Removes every map that a range touches. There may be many, or none.
    pub fn unmap(&mut self, start: u64, size: u64) {
        while size > 0
            && let Some((&last, map)) = self.maps.range(..start.saturating_add(size)).next_back()
            && last.saturating_add(map.part.len() as u64) > start
        {
            self.maps.remove(&last);
        }
        if self.ram.as_ref().is_some_and(|ram| !self.maps.contains_key(&ram.0)) {
            self.find_ram();
        }
    }

    /// Returns the number of DMA mappings.
    pub fn map_count(&self) -> usize {
        self.maps.len()
    }

    /// The size of the largest writable map.
    pub fn ram_bytes(&self) -> usize {
        self.maps.values().filter(|map| map.writable).map(|map| map.part.len()).max().unwrap_or(0)
    }

    /// Reads a value for an observer. That is no DMA of the device, so nothing counts it.
    pub fn peek<T: FromBytes + IntoBytes>(&self, address: DmaAddress) -> Option<T> {
        let mut value = T::new_zeroed();
        self.peek_bytes(address, value.as_mut_bytes()).map(|()| value)
    }

    /// Fills `bytes` for an observer.
    pub fn peek_bytes(&self, address: DmaAddress, bytes: &mut [u8]) -> Option<()> {
        let mut done = 0;
        while done < bytes.len() {
            let piece =
                self.piece(address.plus(done as u64), bytes.len() - done, Direction::Read)?;
            done += piece.copy_to(&mut bytes[done..]);
        }
        Some(())
    }

    /// Returns the guest's RAM, if the fast path is on.
    pub(crate) fn ram(&self) -> Option<&Arc<MmapRegion>> {
        self.ram.as_ref().map(|(_, ram)| ram)
    }

    pub(crate) fn set_fast_path(&mut self, is_on: bool) {
        self.is_watched = !is_on;
        self.find_ram();
    }

    /// Returns the `length` bytes at `address`, if the fast path is on and they lie in the guest's
    /// RAM.
    #[inline(always)]
    pub(crate) fn in_ram(&self, address: DmaAddress, length: usize) -> Option<VolatileSlice<'_>> {
        let (start, ram) = self.ram.as_ref()?;
        ram.get_slice(address.0.wrapping_sub(*start) as usize, length).ok()
    }

    /// The memory at `address`: `length` bytes, or as many of them as are in one map.
    pub(crate) fn piece(
        &self,
        address: DmaAddress,
        length: usize,
        direction: Direction,
    ) -> Option<VolatileSlice<'_>> {
        let (start, map) = self.maps.range(..=address.0).next_back()?;
        let offset = (address.0 - start) as usize;
        let room = map.part.len().checked_sub(offset).filter(|&room| room > 0)?;
        let allowed = map.writable || direction == Direction::Read;
        map.memory.get_slice(map.part.start + offset, length.min(room)).ok().filter(|_| allowed)
    }

    fn find_ram(&mut self) {
        let whole =
            self.maps.iter().filter(|(_, map)| map.writable && map.part.len() == map.memory.size());
        let largest = whole.max_by_key(|(_, map)| map.part.len()).filter(|_| !self.is_watched);
        self.ram = largest.map(|(&start, map)| (start, Arc::clone(&map.memory)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(size: usize) -> Arc<MmapRegion> {
        Arc::new(MmapRegion::new(size).unwrap())
    }

    fn reach(space: &AddressSpace, address: u64, length: usize, direction: Direction) -> usize {
        space.piece(DmaAddress(address), length, direction).map_or(0, |memory| memory.len())
    }

    #[test]
    fn dma_stops_at_the_end_of_a_map_and_respects_its_rights() {
        let mut space = AddressSpace::default();
        space.map(0x8000, false, memory(0x4000));
        space.map(0x1000, true, memory(0x2000));
        let reads = [0, 0x1000, 0x2fff, 0x3000, 0x8000, u64::MAX]
            .map(|address| reach(&space, address, 0x10_0000, Direction::Read));
        assert_eq!(reads, [0, 0x2000, 1, 0, 0x4000, 0]);
        assert_eq!(reach(&space, 0x8000, 8, Direction::Write), 0);
    }

    #[test]
    fn a_part_ends_where_it_is_said_to_and_not_with_its_memory() {
        let (mut space, ram) = (AddressSpace::default(), memory(0x8000));
        ram.get_ref(0x3010).unwrap().store(7u8);
        space.map_part(0x1000, true, ram, 0x3000..0x4000);
        assert_eq!(reach(&space, 0x1010, 0x2000, Direction::Write), 0xff0);
        let piece = space.piece(DmaAddress(0x1010), 1, Direction::Read).unwrap();
        assert_eq!(piece.get_ref::<u8>(0).unwrap().load(), 7);
        assert!(space.in_ram(DmaAddress(0x2000), 1).is_none());
    }

    #[test]
    fn one_unmap_covers_many_maps_or_none() {
        let mut space = AddressSpace::default();
        for (start, size) in [(0x1000, 0x1000), (0x2000, 0x2000), (0x4000, 0x1000)] {
            space.map(start, true, memory(size));
        }
        space.unmap(0x9000, 0x1000);
        space.unmap(0x4800, 0);
        space.unmap(0, 0x3000);
        let writes =
            [0x1000, 0x2000, 0x4000].map(|address| reach(&space, address, 8, Direction::Write));
        assert_eq!(writes, [0, 0, 8]);
    }
}
