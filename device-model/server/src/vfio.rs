//! The adapter to the `vfio_user` crate. No other file names it.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixListener,
    },
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    thread,
    time::Duration,
};

use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_SET_DATA_EVENTFD, VFIO_IRQ_SET_DATA_NONE,
    VFIO_PCI_ERR_IRQ_INDEX, VFIO_PCI_MSIX_IRQ_INDEX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS,
    VFIO_REGION_INFO_FLAG_MMAP, VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE,
    vfio_region_info, vfio_region_sparse_mmap_area,
};
use vfio_user::{
    DmaMapFlags, DmaUnmapFlags, IrqInfo, Server, ServerBackend, ServerRegion, SparseArea,
};
use vhca_abi::pci::{DOORBELL_BAR, VECTORS};
use vhca_hca::Region;

use crate::{
    engine::Engine,
    guest::{Mapper, Vectors},
};

/// The protocol's flag. The crate's constant of that name is one bit too high.
const UNMAP_ALL: u32 = 1 << 1;
/// Keeps a socket that fails at once, again and again, from taking a core.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Serves HCA `index` to one client after another.
pub(crate) fn serve(engine: &Engine, index: usize, vectors: &Vectors, listener: UnixListener) {
    let doorbells = engine.inspect(|fabric| Arc::clone(&fabric.slot(index).1.doorbells));
    let doorbell_fd = doorbells.file_offset().map(|place| place.file().as_raw_fd());
    let regions =
        (0..VFIO_PCI_NUM_REGIONS).map(|region| describe_region(region, doorbell_fd)).collect();
    let irqs = (0..VFIO_PCI_NUM_IRQS).map(describe_irq).collect();
    let server = Server::from_owned_fd(listener.into(), true, irqs, regions);
    loop {
        let mut function = Function { engine, index, vectors, mapper: Mapper::default() };
        // The crate panics on a malformed VERSION message, which must end only that connection.
        let outcome = catch_unwind(AssertUnwindSafe(|| server.run(&mut function)));
        engine.update(|fabric, _| {
            let (hca, bus) = fabric.slot(index);
            hca.reset();
            bus.memory.unmap(0, u64::MAX);
        });
        vectors.clear();
        match outcome {
            Ok(Ok(())) => continue,
            Ok(Err(error)) => tracing::debug!("HCA {index} lost its client: {error}"),
            Err(_) => tracing::warn!("HCA {index} dropped a client that does not speak vfio-user"),
        }
        thread::sleep(PAUSE_AFTER_FAILURE);
    }
}

fn describe_region(index: u32, doorbell_fd: Option<RawFd>) -> ServerRegion {
    let size = Region::from_index(index).map_or(0, Region::bytes) as u64;
    let flags =
        if size == 0 { 0 } else { VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE };
    let region_info = vfio_region_info {
        argsz: size_of::<vfio_region_info>() as u32,
        index,
        size,
        flags,
        ..Default::default()
    };
    let mut region = ServerRegion { region_info, sparse_areas: Vec::new(), mmap_fd: None };
    if index == DOORBELL_BAR {
        region.region_info.flags |= VFIO_REGION_INFO_FLAG_MMAP;
        region.mmap_fd = doorbell_fd;
        // The crate sends the file only for a region that has a sparse area.
        region
            .sparse_areas
            .push(SparseArea { area: vfio_region_sparse_mmap_area { offset: 0, size } });
    }
    region
}

fn describe_irq(index: u32) -> IrqInfo {
    let count = match index {
        VFIO_PCI_MSIX_IRQ_INDEX => VECTORS,
        // It is never raised, but QEMU warns about a device without it.
        VFIO_PCI_ERR_IRQ_INDEX => 1,
        _ => 0,
    };
    IrqInfo { index, flags: VFIO_IRQ_INFO_EVENTFD, count }
}

fn find_region(index: u32) -> io::Result<Region> {
    Region::from_index(index).ok_or(io::ErrorKind::InvalidInput.into())
}

struct Function<'a> {
    engine: &'a Engine,
    index: usize,
    vectors: &'a Vectors,
    mapper: Mapper,
}

impl ServerBackend for Function<'_> {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        let region = find_region(region)?;
        self.engine.inspect(|fabric| {
            let (hca, bus) = fabric.slot(self.index);
            hca.read(bus, region, offset, data).map_err(io::Error::other)
        })
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let region = find_region(region)?;
        self.engine.update(|fabric, now| {
            let (hca, bus) = fabric.slot(self.index);
            hca.write(bus, now, region, offset, data).map_err(io::Error::other)
        })
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        let (writable, file) =
            (flags.contains(DmaMapFlags::WRITE), file.map(|file| (file, offset)));
        self.engine
            .inspect(|fabric| {
                self.mapper.map(
                    &mut fabric.slot(self.index).1.memory,
                    (address, size),
                    writable,
                    file,
                )
            })
            .inspect_err(|error| {
                tracing::error!(
                    "HCA {} cannot map guest memory at {address:#x}: {error}",
                    self.index
                )
            })
    }

    /// DMA happens only under the fabric's lock, so none is in flight when this replies.
    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let (address, size) =
            if flags.bits() & UNMAP_ALL != 0 { (0, u64::MAX) } else { (address, size) };
        self.engine.inspect(|fabric| fabric.slot(self.index).1.memory.unmap(address, size));
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.engine.inspect(|fabric| fabric.slot(self.index).0.reset());
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        eventfds: Vec<File>,
    ) -> io::Result<()> {
        let vectors = match index {
            VFIO_PCI_MSIX_IRQ_INDEX if flags & VFIO_IRQ_SET_DATA_NONE != 0 && count == 0 => {
                0..VECTORS
            }
            VFIO_PCI_MSIX_IRQ_INDEX if flags & VFIO_IRQ_SET_DATA_EVENTFD != 0 => {
                start..start.saturating_add(count)
            }
            _ => return Ok(()),
        };
        // A vector that comes without an eventfd loses the one that it had.
        let mut eventfds = eventfds.into_iter();
        vectors.into_iter().try_for_each(|vector| self.vectors.set(vector, eventfds.next()))
    }
}
