//! The memory that an HCA can reach by DMA.

use std::sync::Arc;

use vhca_abi::ids::DmaAddress;
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

/// Which way a DMA moves data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// The device reads memory.
    Read,
    /// The device writes memory.
    Write,
}

#[derive(Clone)]
struct Map {
    start: u64,
    writable: bool,
    memory: Arc<MmapRegion>,
}

/// A host's DMA maps.
#[derive(Default)]
pub struct AddressSpace {
    /// Sorted by address, and disjoint.
    maps: Vec<Map>,
    /// The largest writable one again, which nearly every access is to.
    ram: Option<Map>,
}

impl AddressSpace {
    /// Puts `memory` at `start`, in place of every map that it touches.
    pub fn map(&mut self, start: u64, writable: bool, memory: Arc<MmapRegion>) {
        self.unmap(start, memory.size() as u64);
        let place = self.maps.partition_point(|map| map.start < start);
        self.maps.insert(place, Map { start, writable, memory });
        self.find_ram();
    }

    /// Removes every map that a range touches. There may be many, or none.
    pub fn unmap(&mut self, start: u64, size: u64) {
        let end = start.saturating_add(size);
        let ends_before = |map: &Map| map.start.saturating_add(map.memory.size() as u64) <= start;
        self.maps.retain(|map| map.start >= end || ends_before(map));
        self.find_ram();
    }

    /// The size of the largest writable map.
    pub fn ram_bytes(&self) -> usize {
        self.ram.as_ref().map_or(0, |ram| ram.memory.size())
    }

    /// The memory at `address`: `length` bytes, or as many of them as are in one map.
    #[inline(always)]
    pub(crate) fn piece(
        &self,
        address: DmaAddress,
        length: usize,
        direction: Direction,
    ) -> Option<VolatileSlice<'_>> {
        if let Some(ram) = &self.ram
            && let Ok(piece) =
                ram.memory.get_slice(address.0.wrapping_sub(ram.start) as usize, length)
        {
            return Some(piece);
        }
        self.search(address, length, direction)
    }

    #[cold]
    fn search(
        &self,
        address: DmaAddress,
        length: usize,
        direction: Direction,
    ) -> Option<VolatileSlice<'_>> {
        let map =
            &self.maps[self.maps.partition_point(|map| map.start <= address.0).checked_sub(1)?];
        let offset = (address.0 - map.start) as usize;
        let room = map.memory.size().checked_sub(offset).filter(|&room| room > 0)?;
        let allowed = map.writable || direction == Direction::Read;
        map.memory.get_slice(offset, length.min(room)).ok().filter(|_| allowed)
    }

    fn find_ram(&mut self) {
        let writable = self.maps.iter().filter(|map| map.writable);
        self.ram = writable.max_by_key(|map| map.memory.size()).cloned();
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
    fn one_unmap_covers_many_maps_or_none() {
        let mut space = AddressSpace::default();
        for (start, size) in [(0x1000, 0x1000), (0x2000, 0x2000), (0x4000, 0x1000)] {
            space.map(start, true, memory(size));
        }
        space.unmap(0x9000, 0x1000);
        space.unmap(0, 0x3000);
        let writes =
            [0x1000, 0x2000, 0x4000].map(|address| reach(&space, address, 8, Direction::Write));
        assert_eq!(writes, [0, 0, 8]);
    }
}
