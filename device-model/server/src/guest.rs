//! One QEMU, as its HCA sees it: DMA maps, the doorbell BAR's memory, and interrupts.

use std::{
    fs::File,
    io::{self, Write},
    ops::Range,
    os::unix::fs::MetadataExt,
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::{
    fs::{FsWord, MemfdFlags, SealFlags, fcntl_add_seals, fstatfs, memfd_create},
    io::{Errno, ioctl_fionbio},
};
use vhca_abi::pci::{DOORBELL_BAR_BYTES, VECTORS};
use vhca_hca::{AddressSpace, Env};

use crate::mapping::{Client, Mapping, map_file};

const NOT_SHARED: &str = "the guest's RAM is not shared with the device: \
    give QEMU -object memory-backend-memfd,id=ram,size=SIZE,share=on -machine memory-backend=ram";
/// A writable map this large is RAM, not some device's BAR.
const RAM_BYTES: u64 = 32 << 20;
/// The most files that one client has mapped. QEMU has at most 256 DIMMs.
const MAX_FILES: usize = 512;
/// The file system that eventfds are on, and pipes, sockets and files are not.
const ANON_INODE_FS_MAGIC: FsWord = 0x0904_1934;

/// Returns an environment whose doorbell BAR is a file that QEMU can map.
pub fn new_env() -> io::Result<Env> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("vhca-doorbells", flags)?);
    file.set_len(DOORBELL_BAR_BYTES as u64)?;
    // QEMU gets this file too. If it could shrink it, the engine would die of SIGBUS.
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(Env::new(Arc::new(map_file(file, 0, DOORBELL_BAR_BYTES, true)?)))
}

/// Makes one connection's DMA maps, and tells the user if they leave out the guest's RAM.
pub(crate) struct Mapper {
    client: Arc<Client>,
    has_private_ram: bool,
    reported: bool,
    files: Vec<MappedFile>,
}

/// A file is mapped whole. hugetlbfs maps only from the start of a huge page, while q35 has RAM from
/// 1 MiB. Also, an IOMMU maps page by page, and a process can have far fewer mappings than that.
struct MappedFile {
    /// The file's device and inode.
    identity: (u64, u64),
    writable: bool,
    range: Range<u64>,
    mapping: Mapping,
}

impl Mapper {
    pub(crate) fn new(client: Arc<Client>) -> Self {
        Self { client, has_private_ram: false, reported: false, files: Vec::new() }
    }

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
        let wanted = offset..offset.checked_add(size).ok_or(io::ErrorKind::InvalidInput)?;
        if wanted.is_empty() {
            return Err(io::Error::other("a DMA map is empty"));
        }
        let mapped = self.find_or_map(file, &wanted, writable)?;
        let first = (offset - mapped.range.start) as usize;
        let part = first..first + size as usize;
        if size >= RAM_BYTES {
            space.map(start, writable, mapped.mapping.view(part)?);
        } else {
            space.map_part(start, writable, Arc::clone(&mapped.mapping.memory), part);
        }
        Ok(())
    }

    /// Unmaps and closes the files that no DMA map uses any more.
    pub(crate) fn release_unused(&mut self) {
        self.files.retain(|file| file.mapping.is_in_use());
    }

    fn find_or_map(
        &mut self,
        file: File,
        wanted: &Range<u64>,
        writable: bool,
    ) -> io::Result<&mut MappedFile> {
        let facts = file.metadata()?;
        // A device, such as DAX, does not tell its length.
        let range = if facts.is_file() { 0..facts.len() } else { wanted.clone() };
        if range.end < wanted.end {
            return Err(io::Error::other("a DMA map reaches past the end of its file"));
        }
        let identity = (facts.dev(), facts.ino());
        let known = self.files.iter().position(|mapped| {
            (mapped.identity, mapped.writable) == (identity, writable)
                && mapped.range.start <= wanted.start
                && mapped.range.end >= wanted.end
        });
        if let Some(index) = known {
            return Ok(&mut self.files[index]);
        }
        self.release_unused();
        let index = self.files.len();
        if index >= MAX_FILES {
            return Err(io::Error::other(format!("a client maps at most {MAX_FILES} files")));
        }
        let mapping = Mapping::new(&self.client, file, range.clone(), writable)?;
        self.files.push(MappedFile { identity, writable, range, mapping });
        Ok(&mut self.files[index])
    }
}

/// The eventfds of an HCA's MSI-X vectors.
#[derive(Default)]
pub(crate) struct Vectors(Mutex<[Option<File>; VECTORS as usize]>);

impl Vectors {
    /// Sets the eventfd of a vector, or takes it away.
    pub(crate) fn set(&self, vector: u32, eventfd: Option<File>) -> Result<(), Errno> {
        if let Some(eventfd) = &eventfd {
            // The engine writes to it under the fabric's lock, so a write that waits would stop
            // every HCA.
            if fstatfs(eventfd)?.f_type != ANON_INODE_FS_MAGIC {
                return Err(Errno::INVAL);
            }
            ioctl_fionbio(eventfd, true)?;
        }
        *self.0.lock().get_mut(vector as usize).ok_or(Errno::INVAL)? = eventfd;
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
                // An eventfd that is full has an interrupt pending already.
                && error.kind() != io::ErrorKind::WouldBlock
            {
                tracing::warn!("cannot raise MSI-X vector {vector}: {error}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapper() -> Mapper {
        Mapper::new(Arc::new(Client::new(std::os::unix::net::UnixStream::pair().unwrap().0)))
    }

    fn ram(size: u64) -> Option<(File, u64)> {
        let file = File::from(memfd_create("ram", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(size).unwrap();
        Some((file, 0))
    }

    #[test]
    fn a_map_past_the_end_of_its_file_is_refused() {
        let mut space = AddressSpace::default();
        assert!(mapper().map(&mut space, (0, 0x2000), true, ram(0x1000)).is_err());
        assert_eq!(space.ram_bytes(), 0);
    }

    #[test]
    fn private_ram_is_a_problem_and_a_rom_is_not() {
        let (mut mapper, mut space) = (mapper(), AddressSpace::default());
        mapper.map(&mut space, (0xfffc_0000, 0x4_0000), false, None).unwrap();
        assert!(!mapper.reported);
        mapper.map(&mut space, (0x10_0000, 1 << 30), true, None).unwrap();
        assert!(mapper.reported);
    }
}
