//! The HCA's only way to the guest's memory. Every access is counted here.

use std::sync::atomic::{AtomicU64, Ordering};

use vhca_abi::ids::DmaAddress;
use vm_memory::{VolatileMemory, VolatileSlice};
use zerocopy::{FromBytes, IntoBytes};

use crate::{
    counters::{Counters, TransferCounters},
    fault::Fault,
};

/// Which way a DMA moves data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// The device reads memory.
    Read,
    /// The device writes memory.
    Write,
}

/// The machine that an HCA is plugged into.
pub trait Host {
    /// The memory at `address`: `length` bytes, or as many of them as are in one piece.
    fn memory(
        &self,
        address: DmaAddress,
        length: usize,
        direction: Direction,
    ) -> Option<VolatileSlice<'_>>;

    /// The memory behind the doorbell BAR.
    fn doorbell_bar(&self) -> VolatileSlice<'_>;
}

/// A host, with the counters of the HCA in it.
pub struct Bus<H: ?Sized = dyn Host> {
    /// What the HCA has done.
    pub counters: Counters,
    /// The machine.
    pub host: H,
}

/// Why the device uses the bus.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Command,
    Context,
    Translation,
    Wqe,
    Payload,
    Cqe,
    Event,
    Record,
}

impl Bus {
    /// Hands each piece of a range to `visit`, for it to read or write.
    #[inline]
    pub(crate) fn access<'m>(
        &'m self,
        purpose: Purpose,
        direction: Direction,
        mut address: DmaAddress,
        mut length: usize,
        mut visit: impl FnMut(VolatileSlice<'m>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.count(purpose, direction, length);
        while length > 0 {
            let piece = self.host.memory(address, length, direction);
            let piece = piece.filter(|piece| (1..=length).contains(&piece.len()));
            let piece = piece.ok_or(Fault::Dma(address.0))?;
            address = address.plus(piece.len() as u64);
            length -= piece.len();
            visit(piece)?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn read(
        &self,
        purpose: Purpose,
        address: DmaAddress,
        bytes: &mut [u8],
    ) -> Result<(), Fault> {
        let mut done = 0;
        self.access(purpose, Direction::Read, address, bytes.len(), |piece| {
            done += piece.copy_to(&mut bytes[done..]);
            Ok(())
        })
    }

    #[inline]
    pub(crate) fn read_value<T: FromBytes + IntoBytes>(
        &self,
        purpose: Purpose,
        address: DmaAddress,
    ) -> Result<T, Fault> {
        let mut value = T::new_zeroed();
        self.read(purpose, address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub(crate) fn write(
        &self,
        purpose: Purpose,
        address: DmaAddress,
        bytes: &[u8],
    ) -> Result<(), Fault> {
        let mut done = 0;
        self.access(purpose, Direction::Write, address, bytes.len(), |piece| {
            piece.copy_from(&bytes[done..]);
            done += piece.len();
            Ok(())
        })
    }

    /// Writes aligned words in rising order, so that software can poll the last one.
    #[inline]
    pub(crate) fn publish(
        &self,
        purpose: Purpose,
        address: DmaAddress,
        bytes: &[u8],
    ) -> Result<(), Fault> {
        self.count(purpose, Direction::Write, bytes.len());
        let fault = Fault::Dma(address.0);
        let memory = self.host.memory(address, bytes.len(), Direction::Write).ok_or(fault)?;
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            word_at(&memory, index)
                .ok_or(fault)?
                .store(u64::from_ne_bytes(*word), Ordering::Release);
        }
        Ok(())
    }

    /// Reads a queue's running index. What software wrote before the index is visible afterwards.
    #[inline]
    pub(crate) fn read_index(&self, address: DmaAddress) -> Result<u32, Fault> {
        self.count(Purpose::Record, Direction::Read, size_of::<u64>());
        self.with_word(address, Direction::Read, |word| word.load(Ordering::Acquire) as u32)
    }

    /// Does an atomic of the host's on a word of payload.
    pub(crate) fn atomic(
        &self,
        address: DmaAddress,
        operation: impl FnOnce(&AtomicU64) -> u64,
    ) -> Result<u64, Fault> {
        self.count(Purpose::Payload, Direction::Read, size_of::<u64>());
        self.count(Purpose::Payload, Direction::Write, size_of::<u64>());
        self.with_word(address, Direction::Write, operation)
    }

    #[inline]
    fn with_word<T>(
        &self,
        address: DmaAddress,
        direction: Direction,
        operation: impl FnOnce(&AtomicU64) -> T,
    ) -> Result<T, Fault> {
        let fault = Fault::Dma(address.0);
        let memory = self.host.memory(address, size_of::<u64>(), direction).ok_or(fault)?;
        word_at(&memory, 0).map(operation).ok_or(fault)
    }

    #[inline]
    fn count(&self, purpose: Purpose, direction: Direction, bytes: usize) {
        let dma = &self.counters.dma;
        let counters: &TransferCounters = match purpose {
            Purpose::Command => &dma.command,
            Purpose::Context => &dma.context,
            Purpose::Translation => &dma.translation,
            Purpose::Wqe => &dma.wqe,
            Purpose::Payload => &dma.payload,
            Purpose::Cqe => &dma.cqe,
            Purpose::Event => &dma.event,
            Purpose::Record => &dma.record,
        };
        let (transfers, volume) = match direction {
            Direction::Read => (&counters.reads, &counters.read_bytes),
            Direction::Write => (&counters.writes, &counters.write_bytes),
        };
        transfers.count();
        volume.add(bytes);
    }
}

/// Word `index` of `memory`, if it is there and aligned.
#[inline]
pub(crate) fn word_at<'a>(memory: &'a VolatileSlice<'_>, index: usize) -> Option<&'a AtomicU64> {
    memory.get_atomic_ref(index * size_of::<u64>()).ok()
}
