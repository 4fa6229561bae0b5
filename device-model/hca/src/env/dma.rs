//! The DMA engine, which is the HCA's only way to guest memory.
//!
//! An access that lies in the guest's RAM takes the fast path, which only counts it. The slow path
//! searches the DMA mappings, and shows the access to the observers and the fault rules.

use std::sync::atomic::{AtomicU64, Ordering};

use vhca_abi::ids::DmaAddress;
use vhca_faults::Purpose;
use vm_memory::VolatileSlice;
use zerocopy::{FromBytes, IntoBytes};

use super::Env;
use crate::{
    bus::{Direction, word_at},
    fatal::Fatal,
    observe::Event,
};

const WORD: usize = size_of::<u64>();

impl Env {
    /// Maps payload at `address`: `length` bytes, or as many of them as one DMA mapping holds.
    #[inline(always)]
    pub(crate) fn map_payload(
        &self,
        direction: Direction,
        address: DmaAddress,
        length: usize,
    ) -> Result<VolatileSlice<'_>, Fatal> {
        match self.fast_path(Purpose::Payload, direction, address, length) {
            Some(memory) => Ok(memory),
            None => {
                self.map_payload_slowly(direction, address, length).ok_or(Fatal::Dma(address.0))
            }
        }
    }

    #[inline]
    pub(crate) fn read(
        &self,
        purpose: Purpose,
        address: DmaAddress,
        bytes: &mut [u8],
    ) -> Result<(), Fatal> {
        let length = bytes.len();
        self.access(purpose, Direction::Read, address, length, |piece, done| {
            piece.copy_to(&mut bytes[done..]);
        })
    }

    #[inline]
    pub(crate) fn read_value<T: FromBytes + IntoBytes>(
        &self,
        purpose: Purpose,
        address: DmaAddress,
    ) -> Result<T, Fatal> {
        let mut value = T::new_zeroed();
        self.read(purpose, address, value.as_mut_bytes())?;
        Ok(value)
    }

    pub(crate) fn write(
        &self,
        purpose: Purpose,
        address: DmaAddress,
        bytes: &[u8],
    ) -> Result<(), Fatal> {
        self.access(purpose, Direction::Write, address, bytes.len(), |piece, done| {
            piece.copy_from(&bytes[done..]);
        })
    }

    /// Writes aligned words in rising order, so that software can poll the last one.
    #[inline(always)]
    pub(crate) fn publish(
        &self,
        purpose: Purpose,
        address: DmaAddress,
        bytes: &[u8],
    ) -> Result<(), Fatal> {
        let memory = self.map(purpose, Direction::Write, address, bytes.len())?;
        for (index, value) in bytes.as_chunks().0.iter().enumerate() {
            let word = word_at(&memory, index).ok_or(Fatal::Dma(address.0))?;
            word.store(u64::from_ne_bytes(*value), Ordering::Release);
        }
        Ok(())
    }

    /// Reads aligned words that software may be changing. No word is torn, and what software wrote
    /// before a word is visible afterwards.
    #[inline]
    pub(crate) fn read_words<const N: usize>(
        &self,
        purpose: Purpose,
        address: DmaAddress,
    ) -> Result<[u64; N], Fatal> {
        let memory = self.map(purpose, Direction::Read, address, N * WORD)?;
        let mut values = [0; N];
        for (index, value) in values.iter_mut().enumerate() {
            *value = word_at(&memory, index).ok_or(Fatal::Dma(address.0))?.load(Ordering::Acquire);
        }
        Ok(values)
    }

    /// Reads a queue's producer or consumer index from its doorbell record.
    #[inline]
    pub(crate) fn read_index(&self, address: DmaAddress) -> Result<u32, Fatal> {
        self.read_words(Purpose::Record, address).map(|[index]| index as u32)
    }

    /// Runs an atomic instruction of the host on a word of payload. It counts as a read and a write.
    pub(crate) fn atomic(
        &self,
        address: DmaAddress,
        operation: impl FnOnce(&AtomicU64) -> u64,
    ) -> Result<u64, Fatal> {
        let direction = Direction::Read;
        self.emit(match self.bus.device_memory(address, WORD) {
            Some(_) => Event::DeviceMemory { direction, bytes: WORD },
            None => Event::Dma { purpose: Purpose::Payload, direction, address, bytes: WORD },
        });
        let memory = self.map_payload(Direction::Write, address, WORD)?;
        word_at(&memory, 0).map(operation).ok_or(Fatal::Dma(address.0))
    }

    /// Maps a range that lies within one page.
    #[inline(always)]
    fn map(
        &self,
        purpose: Purpose,
        direction: Direction,
        address: DmaAddress,
        bytes: usize,
    ) -> Result<VolatileSlice<'_>, Fatal> {
        self.fast_path(purpose, direction, address, bytes)
            .or_else(|| self.slow_path(purpose, direction, address, bytes))
            .ok_or(Fatal::Dma(address.0))
    }

    /// Hands `copy` each piece of a range, with its offset in the range.
    #[inline]
    fn access(
        &self,
        purpose: Purpose,
        direction: Direction,
        address: DmaAddress,
        bytes: usize,
        mut copy: impl FnMut(VolatileSlice<'_>, usize),
    ) -> Result<(), Fatal> {
        let mut piece = self.map(purpose, direction, address, bytes)?;
        let mut done = 0;
        loop {
            copy(piece, done);
            done += piece.len();
            if done >= bytes {
                return Ok(());
            }
            let next = address.plus(done as u64);
            piece =
                self.search(purpose, direction, next, bytes - done).ok_or(Fatal::Dma(next.0))?;
        }
    }

    /// The fast path is off while any observer wants DMA events, so only the counters need this one.
    #[inline(always)]
    fn fast_path(
        &self,
        purpose: Purpose,
        direction: Direction,
        address: DmaAddress,
        bytes: usize,
    ) -> Option<VolatileSlice<'_>> {
        let memory = self.bus.memory.in_ram(address, bytes)?;
        self.counters().count(&Event::Dma { purpose, direction, address, bytes });
        Some(memory)
    }

    /// Reports an access, and returns its first piece.
    #[cold]
    #[inline(never)]
    fn slow_path(
        &self,
        purpose: Purpose,
        direction: Direction,
        address: DmaAddress,
        bytes: usize,
    ) -> Option<VolatileSlice<'_>> {
        self.emit(Event::Dma { purpose, direction, address, bytes });
        self.search(purpose, direction, address, bytes)
    }

    #[cold]
    #[inline(never)]
    fn map_payload_slowly(
        &self,
        direction: Direction,
        address: DmaAddress,
        length: usize,
    ) -> Option<VolatileSlice<'_>> {
        if let Some(memory) = self.bus.device_memory(address, length) {
            self.emit(Event::DeviceMemory { direction, bytes: length });
            return Some(memory);
        }
        let purpose = Purpose::Payload;
        let piece = self.search(purpose, direction, address, length)?;
        self.emit(Event::Dma { purpose, direction, address, bytes: piece.len() });
        Some(piece)
    }

    /// Finds the first piece of a range in the DMA mappings, unless a fault rule fails the access.
    #[cold]
    #[inline(never)]
    fn search(
        &self,
        purpose: Purpose,
        direction: Direction,
        address: DmaAddress,
        bytes: usize,
    ) -> Option<VolatileSlice<'_>> {
        let piece = self.bus.memory.piece(address, bytes, direction);
        let rule = self.fault_rules.borrow_mut().fails_dma(purpose);
        if rule.is_none() && piece.is_some() {
            return piece;
        }
        let access =
            format!("a DMA {direction} of {bytes} bytes at {:#x} ({})", address.0, purpose.name());
        let text = match &rule {
            Some(rule) => format!("the rule `{rule}` failed {access}"),
            None => format!("{access} found no memory that the device may use"),
        };
        self.emit(Event::DmaFailed { text: &text, is_injected: rule.is_some() });
        None
    }
}
