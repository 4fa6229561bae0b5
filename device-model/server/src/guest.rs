//! One QEMU, as its HCA sees it: DMA maps, the doorbell BAR's memory, and interrupts.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write},
    os::unix::fs::MetadataExt,
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::{
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create},
    mm::{MapFlags, ProtFlags},
};
use vhca_abi::pci::{DOORBELL_BAR_BYTES, VECTORS};
use vhca_hca::{AddressSpace, Bus};
use vm_memory::{FileOffset, MmapRegion};

const NOT_SHARED: &str = "the guest's RAM is not shared with the device: \
    give QEMU -object memory-backend-memfd,id=ram,size=SIZE,share=on -machine memory-backend=ram";
/// A writable map this large is RAM, not some device's BAR.
const RAM_BYTES: u64 = 32 << 20;

/// A bus whose doorbell BAR is a file that QEMU can map.
pub fn new_bus() -> io::Result<Bus> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("vhca-doorbells", flags)?);
    file.set_len(DOORBELL_BAR_BYTES as u64)?;
    // QEMU gets this file too. If it could shrink it, the engine would die of SIGBUS.
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(Bus::new(Arc::new(map_file(file, 0, DOORBELL_BAR_BYTES, true)?)))
}

/// Makes one connection's DMA maps, and tells the user if they leave out the guest's RAM.
#[derive(Default)]
pub(crate) struct Mapper {
    has_private_ram: bool,
    reported: bool,
    /// Whole files, by device, inode and whether they can be written. An IOMMU maps page by page,
    /// and a process can have far fewer mappings than a guest has pages.
    files: HashMap<(u64, u64, bool), Arc<MmapRegion>>,
}

impl Mapper {
    /// Adds a DMA map. One without a file, such as a ROM, is accepted but cannot be reached.
    pub(crate) fn map(
        &mut self,
        space: &mut AddressSpace,
        (start, size): (u64, u64),
        writable: bool,
        file: Option<(File, u64)>,
    ) -> io::Result<()> {
        start.checked_add(size).ok_or(io::ErrorKind::InvalidInput)?;
        space.unmap(start, size);
        let Some((file, offset)) = file else {
            self.has_private_ram |= writable && size >= RAM_BYTES;
            if self.has_private_ram
                && space.ram_bytes() <= DOORBELL_BAR_BYTES
                && !std::mem::replace(&mut self.reported, true)
            {
                tracing::error!("{NOT_SHARED}");
            }
            return Ok(());
        };
        let facts = file.metadata()?;
        if facts.is_file() && facts.len() < offset.saturating_add(size) {
            return Err(io::Error::other("a DMA map reaches past the end of its file"));
        }
        if size >= RAM_BYTES || !facts.is_file() {
            space.map(start, writable, Arc::new(map_file(file, offset, size as usize, writable)?));
            return Ok(());
        }
        let (name, part) =
            ((facts.dev(), facts.ino(), writable), offset as usize..(offset + size) as usize);
        let whole = match self.files.get(&name).filter(|whole| whole.size() >= part.end) {
            Some(whole) => Arc::clone(whole),
            None => Arc::new(map_file(file, 0, facts.len() as usize, writable)?),
        };
        self.files.insert(name, Arc::clone(&whole));
        space.map_part(start, writable, whole, part);
        Ok(())
    }
}

/// The eventfds of an HCA's MSI-X vectors.
#[derive(Default)]
pub(crate) struct Vectors(Mutex<[Option<File>; VECTORS as usize]>);

impl Vectors {
    /// Sets the eventfd of a vector, or takes it away.
    pub(crate) fn set(&self, vector: u32, eventfd: Option<File>) -> io::Result<()> {
        *self.0.lock().get_mut(vector as usize).ok_or(io::ErrorKind::InvalidInput)? = eventfd;
        Ok(())
    }

    pub(crate) fn clear(&self) {
        *self.0.lock() = Default::default();
    }

    /// Raises the vectors whose bits are set.
    pub(crate) fn raise(&self, vectors: u32) {
        for (vector, eventfd) in self.0.lock().iter().enumerate() {
            if vectors & (1 << vector) != 0
                && let Some(mut eventfd) = eventfd.as_ref()
                && let Err(error) = eventfd.write_all(&1u64.to_ne_bytes())
            {
                tracing::warn!("cannot raise MSI-X vector {vector}: {error}");
            }
        }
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

    #[test]
    fn a_map_past_the_end_of_its_file_is_refused() {
        let mut space = AddressSpace::default();
        assert!(Mapper::default().map(&mut space, (0, 0x2000), true, ram(0x1000)).is_err());
        assert_eq!(space.ram_bytes(), 0);
    }

    #[test]
    fn private_ram_is_a_problem_and_a_rom_is_not() {
        let (mut mapper, mut space) = (Mapper::default(), AddressSpace::default());
        mapper.map(&mut space, (0xfffc_0000, 0x4_0000), false, None).unwrap();
        assert!(!mapper.reported);
        mapper.map(&mut space, (0x10_0000, 1 << 30), true, None).unwrap();
        assert!(mapper.reported);
    }
}
