//! Moving payload to and from memory. Every byte of it passes a key check here.

pub(crate) mod mkey;
pub(crate) mod mtt;
pub(crate) mod mw;
pub(crate) mod odp;

use std::sync::atomic::Ordering;

use vhca_abi::{
    command::PageFault,
    ids::{DmaAddress, Mkey},
    limits::PAGE_BYTES,
    memory::PageRights,
    wqe::Sge,
};
use vhca_wire::AtomicOperation;
use vm_memory::VolatileSlice;

use self::{
    mkey::{MkeyContext, SgList},
    mtt::{Buffer, Mtt},
};
use crate::{
    bus::address_space::Direction,
    config::CacheSizes,
    env::Env,
    fatal::Fatal,
    icm::table::IcmTable,
    link::{
        payload::Payload,
        quantum::{Attached, Quantum},
    },
};

/// Why data was not moved.
#[derive(Clone, Copy)]
pub(crate) enum AccessError {
    /// A key is unknown, of another domain, without the right, or too small for the range.
    Protection,
    /// The list ends before the data does.
    Length,
    /// A page is not there. [`Memory::absent`] says which.
    Absent,
    Fatal(Fatal),
}

impl AccessError {
    /// `Protection`, made where the data path's code does not have to prepare for it.
    #[cold]
    #[inline(never)]
    fn rarely() -> Self {
        std::hint::black_box(Self::Protection)
    }
}

impl From<Fatal> for AccessError {
    fn from(fatal: Fatal) -> Self {
        Self::Fatal(fatal)
    }
}

/// An access to a page that the cache knows no right for.
struct Lack {
    key: Mkey,
    /// Its place in the key's buffer.
    position: u64,
    /// The bytes that are wanted now.
    part: u32,
    /// Those that will be.
    ahead: u32,
}

/// The key table, and the translation that comes after it.
pub(crate) struct Memory {
    pub(crate) keys: IcmTable<MkeyContext>,
    pub(crate) mtt: Mtt,
    /// The page that was last found absent.
    pub(crate) absent: PageFault,
}

impl Memory {
    pub(crate) fn new(caches: &CacheSizes) -> Self {
        Self {
            keys: IcmTable::new(caches.keys),
            mtt: Mtt::new(caches.translations),
            absent: PageFault::default(),
        }
    }

    /// Checks every range, and moves nothing.
    #[inline]
    pub(crate) fn check(&mut self, env: &Env, ranges: SgList<'_>) -> Result<(), AccessError> {
        for sge in ranges.list.iter().filter(|sge| sge.length > 0) {
            Self::open(&mut self.keys, env, ranges, sge)?;
        }
        Ok(())
    }

    /// Attaches `length` bytes, from `offset` in the ranges, for the burst's next packet.
    #[inline(always)]
    pub(crate) fn gather<'m>(
        &mut self,
        env: &'m Env,
        ranges: SgList<'_>,
        (offset, length): (u32, u32),
        quantum: &mut Quantum<'m>,
    ) -> Result<Attached, AccessError> {
        let attached = quantum.begin_payload();
        if length > 0 {
            let place = self.find(env, ranges, (offset, length), PageRights::READ)?;
            let done = place.map_or(Ok(0), |place| attach(env, place, quantum))?;
            if done < length {
                self.gather_rest(env, &{ ranges }, (offset + done, length - done), quantum)?;
            }
        }
        Ok(attached)
    }

    /// The loop is kept apart, since most payloads have one piece, in a page that is present.
    #[inline(never)]
    fn gather_rest<'m>(
        &mut self,
        env: &'m Env,
        ranges: &SgList<'_>,
        (offset, length): (u32, u32),
        quantum: &mut Quantum<'m>,
    ) -> Result<(), AccessError> {
        let mut done = 0;
        while done < length {
            let place =
                self.locate(env, *ranges, (offset + done, length - done), PageRights::READ)?;
            done += attach(env, place, quantum)?;
        }
        Ok(())
    }

    /// Copies `payload` to `offset` in the ranges. The end of a message lands after all the rest.
    #[inline(always)]
    pub(crate) fn scatter(
        &mut self,
        env: &Env,
        ranges: SgList<'_>,
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), AccessError> {
        if payload.is_empty() {
            return Ok(());
        }
        let target =
            match self.find(env, ranges, (offset, payload.len() as u32), PageRights::WRITE)? {
                Ok((address, part)) => env.map_payload(Direction::Write, address, part)?,
                Err(_) => VolatileSlice::from(&mut [][..]),
            };
        if target.len() < payload.len() {
            return self.scatter_pieces(env, &{ ranges }, offset, (payload, target), ends_message);
        }
        payload.deliver(0, target, ends_message);
        Ok(())
    }

    /// Copies a payload that does not fit `target`, which is the first piece of the ranges, or empty.
    #[inline(never)]
    fn scatter_pieces<'m>(
        &mut self,
        env: &'m Env,
        ranges: &SgList<'_>,
        offset: u32,
        (payload, mut target): (Payload<'_>, VolatileSlice<'m>),
        ends_message: bool,
    ) -> Result<(), AccessError> {
        let mut done = 0;
        while done + target.len() < payload.len() {
            payload.deliver(done, target, false);
            done += target.len();
            let (address, part) = self.locate(
                env,
                *ranges,
                (offset + done as u32, (payload.len() - done) as u32),
                PageRights::WRITE,
            )?;
            target = env.map_payload(Direction::Write, address, part)?;
        }
        payload.deliver(done, target, ends_message);
        Ok(())
    }

    /// Stores the 8 bytes of `payload` in one piece. Returns false if they are not aligned in memory.
    pub(crate) fn store(
        &mut self,
        env: &Env,
        ranges: SgList<'_>,
        payload: Payload<'_>,
    ) -> Result<bool, AccessError> {
        let (address, _) =
            self.locate(env, ranges, (0, payload.len() as u32), PageRights::WRITE)?;
        let is_aligned = address.0.is_multiple_of(payload.len() as u64);
        if is_aligned {
            payload.deliver(0, env.map_payload(Direction::Write, address, payload.len())?, true);
        }
        Ok(is_aligned)
    }

    /// Does an atomic on the one aligned word in `ranges`. Returns the value that was there.
    pub(crate) fn atomic(
        &mut self,
        env: &Env,
        ranges: SgList<'_>,
        operation: AtomicOperation,
    ) -> Result<u64, AccessError> {
        let (address, _) =
            self.locate(env, ranges, (0, size_of::<u64>() as u32), PageRights::WRITE)?;
        Ok(env.atomic(address, |word| match operation {
            AtomicOperation::FetchAdd(add) => word.fetch_add(add, Ordering::SeqCst),
            AtomicOperation::CompareSwap { compare, swap } => word
                .compare_exchange(compare, swap, Ordering::SeqCst, Ordering::SeqCst)
                .unwrap_or_else(|found| found),
        })?)
    }

    /// The address of `offset` in the ranges, and how many of `length` bytes follow it in one page.
    #[inline(always)]
    fn locate(
        &mut self,
        env: &Env,
        ranges: SgList<'_>,
        part: (u32, u32),
        needed: PageRights,
    ) -> Result<(DmaAddress, usize), AccessError> {
        self.find(env, ranges, part, needed)?.or_else(|lack| self.look_again(env, lack, needed))
    }

    /// The same, unless the cache says that the page lacks the right.
    #[inline(always)]
    fn find(
        &mut self,
        env: &Env,
        ranges: SgList<'_>,
        (mut offset, length): (u32, u32),
        needed: PageRights,
    ) -> Result<Result<(DmaAddress, usize), Lack>, AccessError> {
        for sge in ranges.list {
            if offset >= sge.length {
                offset -= sge.length;
                continue;
            }
            let part = length.min(sge.length - offset);
            let checked = if ranges.may_overhang { offset + part } else { sge.length };
            let (buffer, start) =
                Self::open(&mut self.keys, env, ranges, &Sge { length: checked, ..*sge })?;
            let position = start.wrapping_add(offset.into());
            let place = self.mtt.locate_with(env, buffer, position, needed)?;
            // How long a SEND is shows only at its end, so each fault asks for as much again.
            let ahead = if ranges.may_overhang { checked } else { checked - offset };
            let lack = Lack { key: sge.key, position, part, ahead };
            return Ok(place.map(|(address, room)| (address, room.min(part as usize))).ok_or(lack));
        }
        Err(AccessError::Length)
    }

    /// The driver does not say when it adds a page, so the tables may know more than the cache.
    #[cold]
    #[inline(never)]
    fn look_again(
        &mut self,
        env: &Env,
        Lack { key, position, part, ahead }: Lack,
        needed: PageRights,
    ) -> Result<(DmaAddress, usize), AccessError> {
        let context = self.keys.get(env, key.index())?.ok_or(Fatal::Icm)?;
        let (buffer, page) = (&context.buffer, context.buffer.page_of(position));
        self.mtt.invalidate(buffer, page..page.saturating_add(1));
        if let Some((address, room)) = self.mtt.locate_with(env, buffer, position, needed)? {
            return Ok((address, room.min(part as usize)));
        }
        let within = position.wrapping_add(buffer.pages.offset.into()) % PAGE_BYTES as u64;
        self.absent = PageFault {
            page,
            pages: (within + u64::from(ahead)).div_ceil(PAGE_BYTES as u64) as u32,
            key: if context.is_region() { key } else { context.region },
            write: (needed == PageRights::WRITE).into(),
            ..PageFault::default()
        };
        Err(AccessError::Absent)
    }

    /// Checks every range, even an empty one, and moves nothing.
    pub(crate) fn check_all(&mut self, env: &Env, ranges: SgList<'_>) -> Result<(), AccessError> {
        ranges
            .list
            .iter()
            .try_for_each(|sge| Self::open(&mut self.keys, env, ranges, sge).map(drop))
    }

    /// Checks `sge` against its key. Returns the key's buffer, and the range's offset in it.
    #[inline(always)]
    fn open<'k>(
        keys: &'k mut IcmTable<MkeyContext>,
        env: &Env,
        ranges: SgList<'_>,
        sge: &Sge,
    ) -> Result<(&'k Buffer, u64), AccessError> {
        let context = keys.get(env, sge.key.index())?.ok_or_else(AccessError::rarely)?;
        Ok((&context.buffer, context.admit(ranges, sge).map_err(|_| AccessError::rarely())?))
    }

    /// Says which check the first bad range fails, of those that `length` bytes reach.
    pub(crate) fn explain(&self, env: &Env, ranges: SgList<'_>, mut length: u32) -> Option<String> {
        ranges.list.iter().find_map(|sge| {
            let reached = sge.length.min(length);
            length -= reached;
            let sge =
                Sge { length: if ranges.may_overhang { reached } else { sge.length }, ..*sge };
            self.explain_entry(env, ranges, &sge).filter(|_| sge.length > 0)
        })
    }

    /// Says which check one range fails.
    pub(crate) fn explain_entry(&self, env: &Env, ranges: SgList<'_>, sge: &Sge) -> Option<String> {
        match self.keys.peek(env, sge.key.index()) {
            None => Some(format!("there is no key {:#x}", sge.key.0)),
            Some(context) => Some(context.explain(context.admit(ranges, sge).err()?, ranges, sge)),
        }
    }
}

/// Adds memory to the payload of the burst's next packet. Returns how much of it there is in one piece.
#[inline(always)]
fn attach<'m>(
    env: &'m Env,
    (address, length): (DmaAddress, usize),
    quantum: &mut Quantum<'m>,
) -> Result<u32, Fatal> {
    let piece = env.map_payload(Direction::Read, address, length)?;
    quantum.attach(piece).ok_or(Fatal::Dma(address.0))?;
    Ok(piece.len() as u32)
}
