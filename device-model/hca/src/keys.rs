//! Memory protection: every byte of payload passes a key check here.

use std::sync::atomic::Ordering;

use vhca_abi::{
    command::CreateKey,
    ids::{DmaAddress, Key, PdNumber},
    limits::FIRST_KEY,
    memory::Access,
    wqe::Sge,
};
use vhca_wire::AtomicOperation;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    bus::{Bus, Direction, Purpose},
    config::CacheSize,
    contexts::{Context, ContextTable},
    counters::{CacheCounters, Caches},
    fault::Fault,
    link::{Burst, Payload},
    translation::{Buffer, Translator},
};

/// What three levels of tables reach with the smallest pages, wherever in a page a region begins.
pub(crate) const MAX_REGION_BYTES: u64 = (1 << 39) - 4096;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct KeyContext {
    buffer: Buffer,
    address: u64,
    length: u64,
    pub(crate) key: Key,
    pd: PdNumber,
    access: Access,
    reserved: [u8; 15],
}

impl KeyContext {
    /// The context that `command` asks for, unless a value in it is wrong.
    pub(crate) fn new(command: &CreateKey, buffer: Buffer) -> Option<Self> {
        let &CreateKey { address, length, key, pd, access, .. } = command;
        let peers_write =
            access.contains(Access::REMOTE_WRITE) || access.contains(Access::REMOTE_ATOMIC);
        let context = Self { buffer, address, length, key, pd, access, reserved: [0; 15] };
        let valid = context.is_sane()
            && key.index() >= FIRST_KEY
            && length <= MAX_REGION_BYTES
            && address.checked_add(length.saturating_sub(1)).is_some()
            // An aligned atomic must be aligned on the bus too.
            && address % 8 == u64::from(buffer.pages.offset % 8)
            && Access::ALL.contains(access)
            && (!peers_write || access.contains(Access::LOCAL_WRITE));
        valid.then_some(context)
    }
}

impl Context for KeyContext {
    const ENTRIES: u32 = FIRST_KEY + (1 << 20);

    fn counters(caches: &Caches) -> &CacheCounters {
        &caches.key
    }

    fn exists(&self) -> bool {
        self.buffer.id != 0
    }

    fn is_sane(&self) -> bool {
        self.buffer.pages.covers(self.length)
    }
}

/// Why data was not moved.
#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    /// A key is unknown, of another domain, without the right, or too small for the range.
    Protection,
    /// The list ends before the data does.
    Length,
    Fault(Fault),
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

/// A list of ranges, and the rights under which a QP uses them.
#[derive(Clone, Copy)]
pub(crate) struct Ranges<'a> {
    pub(crate) list: &'a [Sge],
    pub(crate) pd: PdNumber,
    pub(crate) access: Access,
}

/// The key table, and the translation that comes after it.
pub(crate) struct Memory {
    pub(crate) keys: ContextTable<KeyContext>,
    pub(crate) translator: Translator,
}

impl Memory {
    pub(crate) fn new(cache: CacheSize) -> Self {
        Self { keys: ContextTable::new(cache), translator: Translator::new(cache) }
    }

    /// Checks every range, and moves nothing.
    #[inline]
    pub(crate) fn check(&mut self, bus: &Bus, ranges: Ranges<'_>) -> Result<(), Refusal> {
        for sge in ranges.list.iter().filter(|sge| sge.length > 0) {
            self.open(bus, ranges, sge)?;
        }
        Ok(())
    }

    /// Makes `length` bytes, from `offset` in the ranges, the payload of the burst's next packet.
    #[inline]
    pub(crate) fn gather<'m>(
        &mut self,
        bus: &'m Bus,
        ranges: Ranges<'_>,
        (offset, length): (u32, u32),
        burst: &mut Burst<'m>,
    ) -> Result<(), Refusal> {
        self.walk(bus, ranges, offset, length, |address, length| {
            bus.access(Purpose::Payload, Direction::Read, address, length, |piece| {
                burst.attach(piece).ok_or(Fault::Dma(address.0))
            })
        })
        .inspect_err(|_| burst.detach())
    }

    /// Copies `payload` to `offset` in the ranges. The end of a message lands after all the rest.
    #[inline]
    pub(crate) fn scatter(
        &mut self,
        bus: &Bus,
        ranges: Ranges<'_>,
        offset: u32,
        mut payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), Refusal> {
        self.walk(bus, ranges, offset, payload.len() as u32, |address, length| {
            bus.access(Purpose::Payload, Direction::Write, address, length, |target| {
                if ends_message && target.len() == payload.len() {
                    payload.copy_last(target);
                } else {
                    payload.copy_next(target);
                }
                Ok(())
            })
        })
    }

    /// Does an atomic on the one aligned word in `ranges`. Returns the value that was there.
    pub(crate) fn atomic(
        &mut self,
        bus: &Bus,
        ranges: Ranges<'_>,
        operation: AtomicOperation,
    ) -> Result<u64, Refusal> {
        let mut original = 0;
        self.walk(bus, ranges, 0, size_of::<u64>() as u32, |address, _| {
            original = bus.atomic(address, |word| match operation {
                AtomicOperation::FetchAdd(add) => word.fetch_add(add, Ordering::SeqCst),
                AtomicOperation::CompareSwap { compare, swap } => word
                    .compare_exchange(compare, swap, Ordering::SeqCst, Ordering::SeqCst)
                    .unwrap_or_else(|found| found),
            })?;
            Ok(())
        })?;
        Ok(original)
    }

    /// Hands `visit` each page's part of `length` bytes, from `skip` in the ranges.
    #[inline]
    fn walk(
        &mut self,
        bus: &Bus,
        ranges: Ranges<'_>,
        mut skip: u32,
        mut length: u32,
        mut visit: impl FnMut(DmaAddress, usize) -> Result<(), Fault>,
    ) -> Result<(), Refusal> {
        let mut list = ranges.list.iter();
        while length > 0 {
            let sge = list.next().ok_or(Refusal::Length)?;
            if skip >= sge.length {
                skip -= sge.length;
                continue;
            }
            let (buffer, start) = self.open(bus, ranges, sge)?;
            let part = length.min(sge.length - skip);
            self.translator.walk(
                bus,
                &buffer,
                start + u64::from(skip),
                part as usize,
                &mut visit,
            )?;
            (skip, length) = (0, length - part);
        }
        Ok(())
    }

    /// Checks `sge` against its key. Returns the region, and the range's offset in it.
    #[inline]
    fn open(&mut self, bus: &Bus, ranges: Ranges<'_>, sge: &Sge) -> Result<(Buffer, u64), Refusal> {
        let region = self.keys.get(bus, sge.key.index())?.ok_or(Refusal::Protection)?;
        let offset = sge.address.wrapping_sub(region.address);
        let allowed = region.key == sge.key
            && region.pd == ranges.pd
            && region.access.contains(ranges.access)
            && offset <= region.length
            && u64::from(sge.length) <= region.length - offset;
        if allowed { Ok((region.buffer, offset)) } else { Err(Refusal::Protection) }
    }
}
