//! Memory protection: every byte of payload passes a key check here.

use std::sync::atomic::Ordering;

use vhca_abi::{
    command::CreateKey,
    ids::{DmaAddress, Key, PdNumber, QpNumber},
    limits::FIRST_KEY,
    memory::{Access, Translation, WindowType},
    wqe::Sge,
};
use vhca_wire::AtomicOperation;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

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

/// A region or a window. A bound window has a copy of its region's buffer, so using it takes one
/// lookup. An unbound one has the length 0.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct KeyContext {
    pub(crate) buffer: Buffer,
    /// Where `address` lies in the buffer.
    pub(crate) start: u64,
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) key: Key,
    pub(crate) pd: PdNumber,
    /// For a region, the windows that are bound to it.
    pub(crate) windows: u32,
    /// For a bound window, its region, and the QP that bound it.
    pub(crate) region: Key,
    pub(crate) qp: QpNumber,
    pub(crate) access: Access,
    /// Zero for a region.
    pub(crate) window_type: WindowType,
    pub(crate) reserved: u16,
}

impl KeyContext {
    /// The region that `command` asks for, unless a value in it is wrong.
    pub(crate) fn region(command: &CreateKey, buffer: Buffer) -> Option<Self> {
        let &CreateKey { address, length, key, pd, access, .. } = command;
        let region = Self { buffer, address, length, key, pd, access, ..Self::new_zeroed() };
        let valid = buffer.pages.covers(length)
            && key.index() >= FIRST_KEY
            && (length <= MAX_REGION_BYTES || buffer.pages == Translation::IDENTITY)
            && address.checked_add(length.saturating_sub(1)).is_some()
            && region.aligns_atomics()
            && Access::ALL.contains(access)
            && (!access.lets_peers_write() || access.contains(Access::LOCAL_WRITE));
        valid.then_some(region)
    }

    #[inline]
    pub(crate) fn is_region(&self) -> bool {
        self.window_type == WindowType::default()
    }

    /// Whether any atomic that it allows is aligned on the bus too.
    pub(crate) fn aligns_atomics(&self) -> bool {
        let on_bus = self.start.wrapping_add(self.buffer.pages.offset.into());
        !self.access.contains(Access::REMOTE_ATOMIC) || self.address % 8 == on_bus % 8
    }

    /// The offset in the buffer of a range, if it lies within this key's.
    #[inline]
    pub(crate) fn offset_of(&self, address: u64, length: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.address);
        (offset <= self.length && length <= self.length - offset)
            .then(|| self.start.wrapping_add(offset))
    }

    /// A window has no local key, and one of type 2 serves only one QP.
    #[inline]
    fn serves(&self, ranges: Ranges<'_>) -> bool {
        self.is_region()
            || self.window_type == WindowType::FAST
            || (ranges.access & Access::REMOTE != Access::NONE
                && (self.window_type == WindowType::ONE || self.qp == ranges.qp))
    }
}

impl Context for KeyContext {
    const ENTRIES: u32 = FIRST_KEY + (1 << 20);

    fn counters(caches: &Caches) -> &CacheCounters {
        &caches.key
    }

    fn exists(&self) -> bool {
        self.key.0 != 0
    }

    fn is_sane(&self) -> bool {
        self.length == 0 || self.buffer.pages.covers(self.start.saturating_add(self.length))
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
    pub(crate) qp: QpNumber,
    pub(crate) pd: PdNumber,
    pub(crate) access: Access,
    /// Only the bytes that are used must lie in their region. Adapters treat a receive so, and
    /// perftest posts receives that run past the end of theirs.
    pub(crate) may_overhang: bool,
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
            let part = length.min(sge.length - skip);
            let checked = if ranges.may_overhang { skip + part } else { sge.length };
            let (buffer, start) = self.open(bus, ranges, &Sge { length: checked, ..*sge })?;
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

    /// Checks `sge` against its key. Returns the key's buffer, and the range's offset in it.
    #[inline(always)]
    fn open(&mut self, bus: &Bus, ranges: Ranges<'_>, sge: &Sge) -> Result<(Buffer, u64), Refusal> {
        let context = self.keys.get(bus, sge.key.index())?.ok_or(Refusal::Protection)?;
        let allowed = context.key == sge.key
            && context.pd == ranges.pd
            && context.access.contains(ranges.access)
            && context.serves(ranges);
        match context.offset_of(sge.address, sge.length.into()) {
            Some(offset) if allowed => Ok((context.buffer, offset)),
            _ => Err(Refusal::Protection),
        }
    }
}
