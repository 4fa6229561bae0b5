//! The HCA's only way to the guest's memory. Every access is counted here.

pub(crate) mod address_space;

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use vhca_abi::{
    ids::DmaAddress,
    pci::{DEVICE_MEMORY, DEVICE_MEMORY_BYTES, DEVICE_MEMORY_OFFSET},
};
use vhca_faults::Purpose;
use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::{FromBytes, IntoBytes};

use self::address_space::{AddressSpace, Direction};
use crate::{
    env::fault_rules::Injection,
    fatal::Fatal,
    observe::{
        counters::Counters,
        error_log::ErrorLog,
        qp_counters::QpCounters,
        recording::Recording,
        trace::{Step, Tracer},
    },
    strict::Strict,
};

/// What an HCA is plugged into, with the counters of that HCA.
pub struct Bus {
    /// What the HCA has done.
    pub counters: Counters,
    /// What it can reach.
    pub memory: AddressSpace,
    /// The memory behind its doorbell BAR, with device memory.
    pub doorbells: Arc<MmapRegion>,
    /// Each QP's share of the counters, if that is wanted.
    pub ledger: Option<Box<RefCell<QpCounters>>>,
    /// A sample of the requests, if that is wanted.
    pub recording: Option<Box<RefCell<Recording>>>,
    /// What has gone wrong, and why.
    pub journal: ErrorLog,
    pub(crate) strict: Option<Box<RefCell<Strict>>>,
    pub(crate) tracer: Option<Box<RefCell<Tracer>>>,
    pub(crate) injection: RefCell<Injection>,
    /// The tracer or a fault rule must see each request as it begins.
    pub(crate) watches_requests: bool,
}

/// Does work that is rarely wanted, out of the way of the data path's code.
#[cold]
#[inline(never)]
pub(crate) fn aside<T>(work: impl FnOnce() -> T) -> T {
    work()
}

impl Bus {
    /// A bus with no memory yet.
    pub fn new(doorbells: Arc<MmapRegion>) -> Self {
        Self {
            counters: Counters::default(),
            memory: AddressSpace::default(),
            doorbells,
            ledger: None,
            recording: None,
            journal: ErrorLog::default(),
            strict: None,
            tracer: None,
            injection: RefCell::default(),
            watches_requests: false,
        }
    }

    #[inline(always)]
    pub(crate) fn with_ledger(&self, change: impl FnOnce(&mut QpCounters, &Counters)) {
        if let Some(ledger) = &self.ledger {
            aside(|| change(&mut ledger.borrow_mut(), &self.counters));
        }
    }

    /// Ends the work that a QP is charged with.
    #[inline(always)]
    pub(crate) fn close_account(&self) {
        self.with_ledger(QpCounters::close);
    }

    /// Sends accesses and requests the long way if anything must see them, and otherwise the short.
    pub(crate) fn choose_ways(&mut self) {
        let (is_traced, injection) = (self.tracer.is_some(), self.injection.get_mut());
        self.memory.set_watched(is_traced || injection.watches_dma());
        self.watches_requests = is_traced || injection.watches_requests();
    }

    /// Reads for an observer, which is not the device and so is not counted.
    pub(crate) fn peek<T: FromBytes + IntoBytes>(&self, address: DmaAddress) -> Option<T> {
        let mut value = T::new_zeroed();
        self.peek_bytes(address, value.as_mut_bytes()).map(|()| value)
    }

    /// The same, to fill `bytes`.
    pub(crate) fn peek_bytes(&self, address: DmaAddress, bytes: &mut [u8]) -> Option<()> {
        let mut done = 0;
        while done < bytes.len() {
            let piece = self.memory.piece(
                address.plus(done as u64),
                bytes.len() - done,
                Direction::Read,
            )?;
            done += piece.copy_to(&mut bytes[done..]);
        }
        Some(())
    }

    /// Payload memory from `address`: `length` bytes, or as many of them as are in one piece.
    #[inline(always)]
    pub(crate) fn payload(
        &self,
        direction: Direction,
        address: DmaAddress,
        length: usize,
    ) -> Result<VolatileSlice<'_>, Fatal> {
        match self.memory.in_ram(address, length) {
            Some(piece) => {
                self.count(Purpose::Payload, direction, length);
                Ok(piece)
            }
            None => self.search_payload(direction, address, length).ok_or(Fatal::Dma(address.0)),
        }
    }

    #[cold]
    #[inline(never)]
    fn search_payload(
        &self,
        direction: Direction,
        address: DmaAddress,
        length: usize,
    ) -> Option<VolatileSlice<'_>> {
        if let Some(piece) = self.device_memory(address, length) {
            self.count_on_device(direction, length);
            return Some(piece);
        }
        let piece = self.search(Purpose::Payload, direction, address, length)?;
        self.count(Purpose::Payload, direction, piece.len());
        Some(piece)
    }

    /// The `length` bytes at `address`, if they are all in device memory.
    pub(crate) fn device_memory(
        &self,
        address: DmaAddress,
        length: usize,
    ) -> Option<VolatileSlice<'_>> {
        let offset = address.0.checked_sub(DEVICE_MEMORY.0)? as usize;
        let whole = self.doorbells.get_slice(DEVICE_MEMORY_OFFSET, DEVICE_MEMORY_BYTES).ok()?;
        whole.subslice(offset, length).ok()
    }

    fn count_on_device(&self, direction: Direction, length: usize) {
        let counters = &self.counters.device_memory;
        let (accesses, bytes) = match direction {
            Direction::Read => (&counters.reads, &counters.read_bytes),
            Direction::Write => (&counters.writes, &counters.write_bytes),
        };
        accesses.count();
        bytes.add(length);
    }

    #[inline(always)]
    fn piece(
        &self,
        purpose: Purpose,
        direction: Direction,
        address: DmaAddress,
        length: usize,
    ) -> Result<VolatileSlice<'_>, Fatal> {
        match self.memory.in_ram(address, length) {
            Some(piece) => Ok(piece),
            None => self.search(purpose, direction, address, length).ok_or(Fatal::Dma(address.0)),
        }
    }

    /// The long way to memory.
    #[cold]
    #[inline(never)]
    fn search(
        &self,
        purpose: Purpose,
        direction: Direction,
        address: DmaAddress,
        length: usize,
    ) -> Option<VolatileSlice<'_>> {
        let is_write = direction == Direction::Write;
        let piece = self.memory.piece(address, length, direction);
        let bytes = piece.map_or(length, |piece| piece.len());
        self.trace(|| Step::Dma { purpose, is_write, address, bytes });
        let access = || {
            format!(
                "a DMA {} of {bytes} bytes at {:#x} ({})",
                if is_write { "write" } else { "read" },
                address.0,
                purpose.name()
            )
        };
        if let Some(rule) = self.injection.borrow_mut().fails_dma(purpose) {
            self.journal.note_failed_dma(format!("the rule `{rule}` failed {}", access()), true);
            return None;
        }
        if piece.is_none() {
            self.journal.note_failed_dma(
                format!("{} found no memory that the device may use", access()),
                false,
            );
        }
        piece
    }

    /// Hands each piece of a range to `visit`, for it to read or write.
    #[inline]
    fn access(
        &self,
        purpose: Purpose,
        direction: Direction,
        mut address: DmaAddress,
        mut length: usize,
        mut visit: impl FnMut(VolatileSlice<'_>),
    ) -> Result<(), Fatal> {
        self.count(purpose, direction, length);
        while length > 0 {
            let piece = self.piece(purpose, direction, address, length)?;
            address = address.plus(piece.len() as u64);
            length -= piece.len();
            visit(piece);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn read(
        &self,
        purpose: Purpose,
        address: DmaAddress,
        bytes: &mut [u8],
    ) -> Result<(), Fatal> {
        let mut done = 0;
        self.access(purpose, Direction::Read, address, bytes.len(), |piece| {
            done += piece.copy_to(&mut bytes[done..]);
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
        let mut done = 0;
        self.access(purpose, Direction::Write, address, bytes.len(), |piece| {
            piece.copy_from(&bytes[done..]);
            done += piece.len();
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
        self.count(purpose, Direction::Write, bytes.len());
        let fatal = Fatal::Dma(address.0);
        let memory = self.piece(purpose, Direction::Write, address, bytes.len())?;
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            word_at(&memory, index)
                .ok_or(fatal)?
                .store(u64::from_ne_bytes(*word), Ordering::Release);
        }
        Ok(())
    }

    /// Reads a queue's running index. What software wrote before the index is visible afterwards.
    #[inline]
    pub(crate) fn read_index(&self, address: DmaAddress) -> Result<u32, Fatal> {
        self.count(Purpose::Record, Direction::Read, size_of::<u64>());
        self.with_word(Purpose::Record, address, Direction::Read, |word| {
            word.load(Ordering::Acquire) as u32
        })
    }

    /// Reads aligned words of a table that software may be changing. None is torn.
    pub(crate) fn read_entries<const N: usize>(
        &self,
        address: DmaAddress,
    ) -> Result<[u64; N], Fatal> {
        let (mut entries, bytes) = ([0; N], N * size_of::<u64>());
        self.count(Purpose::Translation, Direction::Read, bytes);
        let memory = self.piece(Purpose::Translation, Direction::Read, address, bytes)?;
        for (index, entry) in entries.iter_mut().enumerate() {
            *entry = word_at(&memory, index).ok_or(Fatal::Dma(address.0))?.load(Ordering::Acquire);
        }
        Ok(entries)
    }

    /// Does an atomic of the host's on a word of payload.
    pub(crate) fn atomic(
        &self,
        address: DmaAddress,
        operation: impl FnOnce(&AtomicU64) -> u64,
    ) -> Result<u64, Fatal> {
        if let Some(memory) = self.device_memory(address, size_of::<u64>()) {
            self.count_on_device(Direction::Read, size_of::<u64>());
            self.count_on_device(Direction::Write, size_of::<u64>());
            return word_at(&memory, 0).map(operation).ok_or(Fatal::Dma(address.0));
        }
        self.count(Purpose::Payload, Direction::Read, size_of::<u64>());
        self.count(Purpose::Payload, Direction::Write, size_of::<u64>());
        self.with_word(Purpose::Payload, address, Direction::Write, operation)
    }

    #[inline]
    fn with_word<T>(
        &self,
        purpose: Purpose,
        address: DmaAddress,
        direction: Direction,
        operation: impl FnOnce(&AtomicU64) -> T,
    ) -> Result<T, Fatal> {
        let fatal = Fatal::Dma(address.0);
        let memory = self.piece(purpose, direction, address, size_of::<u64>())?;
        word_at(&memory, 0).map(operation).ok_or(fatal)
    }

    #[inline(always)]
    fn count(&self, purpose: Purpose, direction: Direction, bytes: usize) {
        let counters = self.counters.dma.of(purpose);
        match direction {
            Direction::Read => counters.count_read(bytes),
            Direction::Write => counters.count_write(bytes),
        }
    }
}

/// Word `index` of `memory`, if it is there and aligned.
#[inline]
pub(crate) fn word_at<'a>(memory: &'a VolatileSlice<'_>, index: usize) -> Option<&'a AtomicU64> {
    memory.get_atomic_ref(index * size_of::<u64>()).ok()
}
