//! The server's side of vfio-user, as QEMU's `docs/interop/vfio-user.rst` specifies it.
//!
//! The `vfio_user` crate is not used. It leaves the body of a command that it does not know in the
//! stream, reports errors with errno 0, and allocates whatever size a client names.

mod message;

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
    sync::Arc,
    thread,
    time::Duration,
};

use rustix::io::Errno;
use vfio_bindings::bindings::vfio::{
    VFIO_DEVICE_FLAGS_PCI, VFIO_DEVICE_FLAGS_RESET, VFIO_DMA_MAP_FLAG_WRITE,
    VFIO_DMA_UNMAP_FLAG_ALL, VFIO_IRQ_INFO_EVENTFD, VFIO_IRQ_SET_DATA_BOOL,
    VFIO_IRQ_SET_DATA_EVENTFD, VFIO_IRQ_SET_DATA_NONE, VFIO_PCI_ERR_IRQ_INDEX,
    VFIO_PCI_MSIX_IRQ_INDEX, VFIO_PCI_NUM_IRQS, VFIO_PCI_NUM_REGIONS, VFIO_REGION_INFO_FLAG_MMAP,
    VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE,
};
use vhca_abi::pci::{DOORBELL_BAR, VECTORS};
use vhca_hca::VfioRegion;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::message::{MAX_DATA_BYTES, MAX_FILES, Reply, Request};
use crate::{
    engine::Engine,
    guest::{Mapper, Vectors},
    mapping::Client,
};

/// Keeps a socket that fails at once, again and again, from taking a core.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

const VERSION: u16 = 1;
const DMA_MAP: u16 = 2;
const DMA_UNMAP: u16 = 3;
const DEVICE_GET_INFO: u16 = 4;
const DEVICE_GET_REGION_INFO: u16 = 5;
const DEVICE_GET_IRQ_INFO: u16 = 7;
const DEVICE_SET_IRQS: u16 = 8;
const REGION_READ: u16 = 9;
const REGION_WRITE: u16 = 10;
const DEVICE_RESET: u16 = 13;

/// Declares the fixed part of the commands' bodies. A reply has the layout of its command.
macro_rules! bodies {
    ($($name:ident { $($field:ident: $type:ty),+ })+) => {$(
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        struct $name { $($field: $type),+ }
    )+};
}

bodies! {
    Version { major: u16, minor: u16 }
    DmaMap { argsz: u32, flags: u32, offset: u64, address: u64, size: u64 }
    DmaUnmap { argsz: u32, flags: u32, address: u64, size: u64 }
    DeviceInfo { argsz: u32, flags: u32, regions: u32, irqs: u32 }
    RegionInfo { argsz: u32, flags: u32, index: u32, cap_offset: u32, size: u64, offset: u64 }
    IrqInfo { argsz: u32, flags: u32, index: u32, count: u32 }
    SetIrqs { argsz: u32, flags: u32, index: u32, start: u32, count: u32 }
    RegionAccess { offset: u64, region: u32, count: u32 }
}

/// Serves HCA `index` to one client after another.
pub(crate) fn serve(engine: &Engine, index: usize, vectors: &Vectors, listener: UnixListener) {
    let doorbells = engine.inspect(|fabric| Arc::clone(&fabric.slot(index).1.bus.bar));
    let doorbell_file = doorbells.file_offset().map(|place| place.file().as_fd());
    loop {
        let Ok((stream, _)) = listener.accept() else {
            thread::sleep(PAUSE_AFTER_FAILURE);
            continue;
        };
        let client = Arc::new(Client::new(stream));
        let mapper = Mapper::new(Arc::clone(&client));
        let mut function = Function { engine, index, vectors, doorbell_file, mapper };
        let Err(error) = function.converse(&client.stream);
        engine.update(|fabric, _| {
            let (hca, env) = fabric.slot(index);
            hca.reset();
            env.bus.memory.unmap(0, u64::MAX);
        });
        vectors.clear();
        if client.has_lost_memory() {
            tracing::error!(
                "HCA {index} dropped its client, because a file of the guest's RAM has shrunk or \
                 its file system has no pages left"
            );
        } else if error.kind() == io::ErrorKind::InvalidData {
            tracing::warn!("HCA {index} dropped a client that does not speak vfio-user");
        } else {
            tracing::debug!("HCA {index} lost its client: {error}");
        }
    }
}

struct Function<'a> {
    engine: &'a Engine,
    index: usize,
    vectors: &'a Vectors,
    doorbell_file: Option<BorrowedFd<'a>>,
    mapper: Mapper,
}

impl<'a> Function<'a> {
    fn converse(&mut self, stream: &UnixStream) -> io::Result<std::convert::Infallible> {
        loop {
            let (header, request) = message::receive(stream)?;
            let outcome = request.and_then(|request| self.execute(header.command, request));
            message::send(stream, header, outcome)?;
        }
    }

    fn execute(&mut self, command: u16, request: Request) -> Result<Reply<'a>, Errno> {
        let Request { body, files } = request;
        match command {
            VERSION => negotiate(read(&body)?),
            DMA_MAP => self.dma_map(read(&body)?, files),
            DMA_UNMAP => self.dma_unmap(read(&body)?),
            DEVICE_GET_INFO => Ok(reply(DeviceInfo {
                argsz: size_of::<DeviceInfo>() as u32,
                flags: VFIO_DEVICE_FLAGS_PCI | VFIO_DEVICE_FLAGS_RESET,
                regions: VFIO_PCI_NUM_REGIONS,
                irqs: VFIO_PCI_NUM_IRQS,
            })),
            DEVICE_GET_REGION_INFO => self.describe_region(read(&body)?),
            DEVICE_GET_IRQ_INFO => describe_irq(read(&body)?),
            DEVICE_SET_IRQS => self.set_irqs(read(&body)?, files),
            REGION_READ => self.region_read(read(&body)?),
            REGION_WRITE => self.region_write(read(&body)?, &body[size_of::<RegionAccess>()..]),
            DEVICE_RESET => {
                self.engine.inspect(|fabric| fabric.slot(self.index).0.reset());
                Ok(Reply::default())
            }
            _ => Err(Errno::NOTSUP),
        }
    }

    fn describe_region(&self, RegionInfo { index, .. }: RegionInfo) -> Result<Reply<'a>, Errno> {
        if index >= VFIO_PCI_NUM_REGIONS {
            return Err(Errno::INVAL);
        }
        let size = VfioRegion::from_index(index).map_or(0, VfioRegion::bytes) as u64;
        let file = self.doorbell_file.filter(|_| index == DOORBELL_BAR);
        let access = VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE;
        let flags = match (size, file) {
            (0, _) => 0,
            (_, None) => access,
            (_, Some(_)) => access | VFIO_REGION_INFO_FLAG_MMAP,
        };
        let argsz = size_of::<RegionInfo>() as u32;
        let info = RegionInfo { argsz, flags, index, cap_offset: 0, size, offset: 0 };
        Ok(Reply { file, ..reply(info) })
    }

    fn region_read(&self, access: RegionAccess) -> Result<Reply<'a>, Errno> {
        let region = VfioRegion::from_index(access.region).ok_or(Errno::INVAL)?;
        if access.count as usize > MAX_DATA_BYTES {
            return Err(Errno::INVAL);
        }
        let mut reply = reply(access);
        reply.body.resize(size_of::<RegionAccess>() + access.count as usize, 0);
        let data = &mut reply.body[size_of::<RegionAccess>()..];
        self.engine.inspect(|fabric| {
            let (hca, env) = fabric.slot(self.index);
            hca.read(env, region, access.offset, data).map_err(|_| Errno::INVAL)
        })?;
        Ok(reply)
    }

    fn region_write(&self, access: RegionAccess, data: &[u8]) -> Result<Reply<'a>, Errno> {
        let region = VfioRegion::from_index(access.region).ok_or(Errno::INVAL)?;
        let data = data.get(..access.count as usize).ok_or(Errno::INVAL)?;
        self.engine.update(|fabric, now| {
            let (hca, env) = fabric.slot(self.index);
            hca.write(env, now, region, access.offset, data).map_err(|_| Errno::INVAL)
        })?;
        Ok(reply(access))
    }

    fn dma_map(&mut self, map: DmaMap, mut files: Vec<File>) -> Result<Reply<'a>, Errno> {
        let DmaMap { flags, offset, address, size, .. } = map;
        let file = files.pop().map(|file| (file, offset));
        if !files.is_empty() {
            return Err(Errno::INVAL);
        }
        let writable = flags & VFIO_DMA_MAP_FLAG_WRITE != 0;
        let outcome = self.engine.inspect(|fabric| {
            self.mapper.map(
                &mut fabric.slot(self.index).1.bus.memory,
                (address, size),
                writable,
                file,
            )
        });
        outcome.map(|()| Reply::default()).map_err(|error| {
            tracing::error!("HCA {} cannot map guest memory at {address:#x}: {error}", self.index);
            Errno::from_io_error(&error).unwrap_or(Errno::INVAL)
        })
    }

    /// Taking the fabric's lock stops all DMA and ends every lease, so none is left when this replies.
    fn dma_unmap(&mut self, unmap: DmaUnmap) -> Result<Reply<'a>, Errno> {
        let (address, size) = match unmap.flags {
            0 => (unmap.address, unmap.size),
            VFIO_DMA_UNMAP_FLAG_ALL => (0, u64::MAX),
            _ => return Err(Errno::NOTSUP),
        };
        self.engine.inspect(|fabric| fabric.slot(self.index).1.bus.memory.unmap(address, size));
        self.mapper.release_unused();
        Ok(reply(unmap))
    }

    fn set_irqs(&self, set: SetIrqs, eventfds: Vec<File>) -> Result<Reply<'a>, Errno> {
        let SetIrqs { flags, index, start, count, .. } = set;
        if u64::from(start) + u64::from(count) > irq_count(index)?.into() {
            return Err(Errno::INVAL);
        }
        let vectors = match index {
            _ if flags & VFIO_IRQ_SET_DATA_BOOL != 0 => return Err(Errno::NOTSUP),
            VFIO_PCI_MSIX_IRQ_INDEX if flags & VFIO_IRQ_SET_DATA_NONE != 0 && count == 0 => {
                0..VECTORS
            }
            VFIO_PCI_MSIX_IRQ_INDEX if flags & VFIO_IRQ_SET_DATA_EVENTFD != 0 => {
                start..start + count
            }
            _ => 0..0,
        };
        // A vector that comes without an eventfd loses the one that it had.
        let mut eventfds = eventfds.into_iter();
        vectors.into_iter().try_for_each(|vector| self.vectors.set(vector, eventfds.next()))?;
        Ok(Reply::default())
    }
}

/// The client's capabilities limit only what a server sends unasked, and this one sends nothing.
fn negotiate(client: Version) -> Result<Reply<'static>, Errno> {
    if client.major != 0 {
        return Err(Errno::NOTSUP);
    }
    let limits = format!(r#""max_msg_fds":{MAX_FILES},"max_data_xfer_size":{MAX_DATA_BYTES}"#);
    let mut reply = reply(Version { major: 0, minor: 0 });
    reply.body.extend(format!("{{\"capabilities\":{{{limits}}}}}\0").bytes());
    Ok(reply)
}

fn describe_irq(IrqInfo { index, .. }: IrqInfo) -> Result<Reply<'static>, Errno> {
    let argsz = size_of::<IrqInfo>() as u32;
    Ok(reply(IrqInfo { argsz, flags: VFIO_IRQ_INFO_EVENTFD, index, count: irq_count(index)? }))
}

fn irq_count(index: u32) -> Result<u32, Errno> {
    match index {
        VFIO_PCI_MSIX_IRQ_INDEX => Ok(VECTORS),
        // This interrupt is never raised, but QEMU warns about a device without it.
        VFIO_PCI_ERR_IRQ_INDEX => Ok(1),
        _ if index < VFIO_PCI_NUM_IRQS => Ok(0),
        _ => Err(Errno::INVAL),
    }
}

fn read<T: FromBytes>(body: &[u8]) -> Result<T, Errno> {
    T::read_from_prefix(body).map(|(value, _)| value).map_err(|_| Errno::INVAL)
}

fn reply(body: impl IntoBytes + Immutable) -> Reply<'static> {
    Reply { body: body.as_bytes().into(), file: None }
}
