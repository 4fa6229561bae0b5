//! One QEMU, as its HCA sees it: DMA maps, the doorbell BAR's memory, and interrupts.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsRawFd, RawFd},
};

use rustix::{
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create},
    mm::{MapFlags, ProtFlags},
};
use vhca_abi::{
    ids::DmaAddress,
    pci::{DOORBELL_BAR_BYTES, VECTORS},
};
use vhca_hca::{Direction, Host};
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

const NOT_SHARED: &str = "the guest's RAM is not shared with the device: \
    give QEMU -object memory-backend-memfd,id=ram,size=SIZE,share=on -machine memory-backend=ram";
/// A writable map this large is RAM, not some device's BAR.
const RAM_BYTES: u64 = 32 << 20;

struct DmaMap {
    start: u64,
    writable: bool,
    memory: MmapRegion,
}

pub(crate) struct Guest {
    /// Sorted by address, and disjoint.
    maps: Vec<DmaMap>,
    doorbells: MmapRegion,
    doorbell_fd: RawFd,
    vectors: [Option<File>; VECTORS as usize],
    has_private_ram: bool,
    /// Whether the guest's RAM has been found to be private, and the user told.
    reported: bool,
}

impl Guest {
    pub(crate) fn new() -> io::Result<Self> {
        let file = File::from(memfd_create(
            "vhca-doorbells",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?);
        file.set_len(DOORBELL_BAR_BYTES as u64)?;
        // QEMU gets this file too. If it could shrink it, the engine would die of SIGBUS.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(Self {
            maps: Vec::new(),
            doorbell_fd: file.as_raw_fd(),
            doorbells: map_file(file, 0, DOORBELL_BAR_BYTES, true)?,
            vectors: Default::default(),
            has_private_ram: false,
            reported: false,
        })
    }

    /// The file behind the doorbell BAR. It stays open as long as the guest exists.
    pub(crate) fn doorbell_fd(&self) -> RawFd {
        self.doorbell_fd
    }

    /// Adds a DMA map. One without a file, such as a ROM, is accepted but cannot be reached.
    pub(crate) fn map(
        &mut self,
        start: u64,
        size: u64,
        writable: bool,
        file: Option<(File, u64)>,
    ) -> io::Result<()> {
        start.checked_add(size).ok_or(io::ErrorKind::InvalidInput)?;
        self.unmap(start, size);
        let Some((file, offset)) = file else {
            self.has_private_ram |= writable && size >= RAM_BYTES;
            self.report_private_ram();
            return Ok(());
        };
        if file
            .metadata()
            .is_ok_and(|file| file.is_file() && file.len() < offset.saturating_add(size))
        {
            return Err(io::Error::other("a DMA map reaches past the end of its file"));
        }
        let memory = map_file(file, offset, size as usize, writable)?;
        let place = self.maps.partition_point(|map| map.start < start);
        self.maps.insert(place, DmaMap { start, writable, memory });
        Ok(())
    }

    /// Removes every map that a range touches. There may be many, or none.
    pub(crate) fn unmap(&mut self, start: u64, size: u64) {
        let end = start.saturating_add(size);
        self.maps.retain(|map| map.start >= end || map.start + map.memory.size() as u64 <= start);
    }

    /// Sets the eventfd of a vector, or takes it away.
    pub(crate) fn set_vector(&mut self, vector: u32, eventfd: Option<File>) -> io::Result<()> {
        *self.vectors.get_mut(vector as usize).ok_or(io::ErrorKind::InvalidInput)? = eventfd;
        Ok(())
    }

    /// Raises the vectors whose bits are set.
    pub(crate) fn interrupt(&self, vectors: u32) {
        for (vector, eventfd) in self.vectors.iter().enumerate() {
            if vectors & (1 << vector) != 0
                && let Some(mut eventfd) = eventfd.as_ref()
                && let Err(error) = eventfd.write_all(&1u64.to_ne_bytes())
            {
                tracing::warn!("cannot raise MSI-X vector {vector}: {error}");
            }
        }
    }

    /// Forgets a QEMU that has gone.
    pub(crate) fn disconnect(&mut self) {
        self.maps.clear();
        self.vectors = Default::default();
        (self.has_private_ram, self.reported) = (false, false);
    }

    fn report_private_ram(&mut self) {
        let has_shared_ram =
            self.maps.iter().any(|map| map.writable && map.memory.size() > DOORBELL_BAR_BYTES);
        if self.has_private_ram && !has_shared_ram && !std::mem::replace(&mut self.reported, true) {
            tracing::error!("{NOT_SHARED}");
        }
    }
}

impl Host for Guest {
    #[inline]
    fn memory(
        &self,
        address: DmaAddress,
        length: usize,
        direction: Direction,
    ) -> Option<VolatileSlice<'_>> {
        // Most memory is in the last map: what lies below 1 MiB comes in many small ones.
        let map = match self.maps.last()? {
            last if last.start <= address.0 => last,
            _ => self
                .maps
                .get(self.maps.partition_point(|map| map.start <= address.0).checked_sub(1)?)?,
        };
        let offset = (address.0 - map.start) as usize;
        let room = map.memory.size().checked_sub(offset)?;
        let allowed = map.writable || direction == Direction::Read;
        map.memory.get_slice(offset, length.min(room)).ok().filter(|_| allowed)
    }

    #[inline]
    fn doorbell_bar(&self) -> VolatileSlice<'_> {
        self.doorbells.as_volatile_slice()
    }
}

fn map_file(file: File, offset: u64, size: usize, writable: bool) -> io::Result<MmapRegion> {
    let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    let flags = MapFlags::SHARED | MapFlags::NORESERVE;
    MmapRegion::build(
        Some(FileOffset::new(file, offset)),
        size,
        protection.bits() as i32,
        flags.bits() as i32,
    )
    .map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ram(size: u64) -> Option<(File, u64)> {
        let file = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(size).unwrap();
        Some((file, 0))
    }

    fn reach(guest: &Guest, address: u64, direction: Direction) -> usize {
        guest.memory(DmaAddress(address), 0x10_0000, direction).map_or(0, |memory| memory.len())
    }

    #[test]
    fn dma_stops_at_the_end_of_a_map_and_respects_its_rights() {
        let mut guest = Guest::new().unwrap();
        guest.map(0x8000, 0x1000, false, ram(0x1000)).unwrap();
        guest.map(0x1000, 0x2000, true, ram(0x2000)).unwrap();
        let reads = [0, 0x1000, 0x2fff, 0x3000, 0x8000, u64::MAX]
            .map(|address| reach(&guest, address, Direction::Read));
        assert_eq!(reads, [0, 0x2000, 1, 0, 0x1000, 0]);
        assert_eq!(reach(&guest, 0x8000, Direction::Write), 0);
    }

    #[test]
    fn one_unmap_covers_many_maps_or_none() {
        let mut guest = Guest::new().unwrap();
        for start in [0x1000, 0x2000, 0x3000] {
            guest.map(start, 0x1000, true, ram(0x1000)).unwrap();
        }
        guest.unmap(0x9000, 0x1000);
        guest.unmap(0, 0x3000);
        assert_eq!(
            [0x1000, 0x2000, 0x3000].map(|address| reach(&guest, address, Direction::Write)),
            [0, 0, 0x1000]
        );
    }

    #[test]
    fn a_map_past_the_end_of_its_file_is_refused() {
        assert!(Guest::new().unwrap().map(0, 0x2000, true, ram(0x1000)).is_err());
    }

    #[test]
    fn private_ram_is_a_problem_and_a_rom_is_not() {
        let mut guest = Guest::new().unwrap();
        guest.map(0xfffc_0000, 0x4_0000, false, None).unwrap();
        assert!(!guest.reported);
        guest.map(0x10_0000, 1 << 30, true, None).unwrap();
        assert!(guest.reported);
    }
}
