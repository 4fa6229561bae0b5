//! Moving payload to and from registered memory. An ODP page fault is detected here.

use std::sync::atomic::Ordering;

use vhca_abi::{command::PageFault, ids::Mkey, limits::PAGE_BYTES, memory::PageRights, wqe::Sge};
use vhca_wire::{AtomicOperation, Span};
use vm_memory::VolatileSlice;

use super::{
    Memory,
    access::{AccessError, Checked, SgList, check_lkey_or_rkey},
    mtt::Extent,
    recent_page::RecentPage,
};
use crate::{
    bus::{Direction, Payload, PayloadSink},
    env::Env,
    fatal::Fatal,
};

/// An access to a page for which the MTT cache lacks the right.
struct Unmapped {
    mkey: Mkey,
    /// The offset of the access in the mkey's buffer.
    position: u64,
    /// The bytes that are needed now.
    needed: u32,
    /// The bytes that the rest of the message is likely to need.
    likely: u32,
}

impl Memory {
    /// Hands `sink` references to the memory behind `span` of the list. Nothing is copied.
    #[inline(always)]
    pub(crate) fn gather<'m>(
        &mut self,
        env: &'m Env,
        list: SgList<'_>,
        span: Span,
        recent: &mut RecentPage,
        sink: &mut impl PayloadSink<'m>,
    ) -> Result<(), AccessError> {
        if span.length > 0 {
            let extent = self.find(env, list, span, PageRights::READ, recent)?;
            let done = extent.map_or(Ok(0), |extent| attach(env, extent, sink))?;
            if done < span.length {
                recent.forget();
                self.gather_rest(env, &{ list }, span.after(done), sink)?;
            }
        }
        Ok(())
    }

    /// The loop is out of line, since most payloads have one piece in a page that is mapped.
    #[inline(never)]
    fn gather_rest<'m>(
        &mut self,
        env: &'m Env,
        list: &SgList<'_>,
        mut span: Span,
        sink: &mut impl PayloadSink<'m>,
    ) -> Result<(), AccessError> {
        while span.length > 0 {
            let extent = self.locate(env, *list, span, PageRights::READ)?;
            span = span.after(attach(env, extent, sink)?);
        }
        Ok(())
    }

    /// Copies `payload` to `offset` in the list. The end of a message lands after all the rest.
    #[inline(always)]
    pub(crate) fn scatter(
        &mut self,
        env: &Env,
        list: SgList<'_>,
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
        recent: &mut RecentPage,
    ) -> Result<(), AccessError> {
        if payload.is_empty() {
            return Ok(());
        }
        let span = Span { offset, length: payload.len() as u32 };
        let target = match self.find(env, list, span, PageRights::WRITE, recent)? {
            Ok(Extent { address, bytes }) => env.map_payload(Direction::Write, address, bytes)?,
            Err(_) => VolatileSlice::from(&mut [][..]),
        };
        if target.len() < payload.len() {
            recent.forget();
            // The copy is made here, so that the common case keeps both in registers.
            return self.scatter_rest(env, &(list, target), offset, payload, ends_message);
        }
        payload.deliver(0, target, ends_message);
        Ok(())
    }

    /// Copies a payload that is longer than `target`, which is its first piece of memory, or empty.
    #[inline(never)]
    fn scatter_rest<'m>(
        &mut self,
        env: &'m Env,
        &(list, mut target): &(SgList<'_>, VolatileSlice<'m>),
        offset: u32,
        payload: Payload<'_>,
        ends_message: bool,
    ) -> Result<(), AccessError> {
        let whole = Span { offset, length: payload.len() as u32 };
        let mut done = 0;
        while done + target.len() < payload.len() {
            payload.deliver(done, target, false);
            done += target.len();
            let extent = self.locate(env, list, whole.after(done as u32), PageRights::WRITE)?;
            target = env.map_payload(Direction::Write, extent.address, extent.bytes)?;
        }
        payload.deliver(done, target, ends_message);
        Ok(())
    }

    /// Stores the 8 bytes of `payload` at once. Returns false if they are not aligned on the bus.
    pub(crate) fn store_word(
        &mut self,
        env: &Env,
        list: SgList<'_>,
        payload: Payload<'_>,
    ) -> Result<bool, AccessError> {
        let address = self.locate(env, list, WORD, PageRights::WRITE)?.address;
        let is_aligned = address.0.is_multiple_of(WORD.length.into());
        if is_aligned {
            payload.deliver(0, env.map_payload(Direction::Write, address, payload.len())?, true);
        }
        Ok(is_aligned)
    }

    /// Runs an atomic on the one aligned word in `list`. Returns the value that was there.
    pub(crate) fn atomic(
        &mut self,
        env: &Env,
        list: SgList<'_>,
        operation: AtomicOperation,
    ) -> Result<u64, AccessError> {
        let address = self.locate(env, list, WORD, PageRights::WRITE)?.address;
        Ok(env.atomic(address, |word| match operation {
            AtomicOperation::FetchAdd(add) => word.fetch_add(add, Ordering::SeqCst),
            AtomicOperation::CompareSwap { compare, swap } => word
                .compare_exchange(compare, swap, Ordering::SeqCst, Ordering::SeqCst)
                .unwrap_or_else(|found| found),
        })?)
    }

    /// Returns as much of `span` as lies in one page and one SGE.
    #[inline(always)]
    pub(super) fn locate(
        &mut self,
        env: &Env,
        list: SgList<'_>,
        span: Span,
        rights: PageRights,
    ) -> Result<Extent, AccessError> {
        self.find(env, list, span, rights, &mut RecentPage::default())?
            .or_else(|miss| self.refetch_or_fault(env, miss, rights))
    }

    /// Checks the SGE in which `span` begins, and translates by the MTT cache alone.
    #[inline(always)]
    fn find(
        &mut self,
        env: &Env,
        list: SgList<'_>,
        Span { mut offset, length }: Span,
        rights: PageRights,
        recent: &mut RecentPage,
    ) -> Result<Result<Extent, Unmapped>, AccessError> {
        for sge in list.sges {
            if offset >= sge.length {
                offset -= sge.length;
                continue;
            }
            let needed = length.min(sge.length - offset);
            if let Some(start) = recent.find(env, sge) {
                return Ok(Ok(Extent {
                    address: start.plus(offset.into()),
                    bytes: needed as usize,
                }));
            }
            let is_recv = list.recv_index.is_some();
            let checked = if is_recv { offset + needed } else { sge.length };
            let Checked { buffer, offset: start, in_mr } =
                check_lkey_or_rkey(&mut self.mkeys, env, list, &Sge { length: checked, ..*sge })?;
            let position = start.wrapping_add(offset.into());
            let extent = self.mtt.translate_for(env, buffer, position, rights)?;
            match extent {
                Some(extent) if offset == 0 && !is_recv => {
                    recent.remember(sge, in_mr, buffer, extent)
                }
                _ => recent.forget(),
            }
            // A SEND's length shows only at its end, so each page fault doubles what is mapped.
            let likely = if is_recv { checked } else { checked - offset };
            let unmapped = Unmapped { mkey: sge.key, position, needed, likely };
            return Ok(extent.map(|extent| extent.at_most(needed)).ok_or(unmapped));
        }
        Err(AccessError::Length)
    }

    /// Reads the MTT entry again, since the driver does not say when it maps an ODP page. If the
    /// page is still not mapped, this is a page fault.
    #[cold]
    #[inline(never)]
    fn refetch_or_fault(
        &mut self,
        env: &Env,
        Unmapped { mkey, position, needed, likely }: Unmapped,
        rights: PageRights,
    ) -> Result<Extent, AccessError> {
        let context = self.mkeys.get(env, mkey.index())?.ok_or(Fatal::Icm)?;
        let buffer = &context.buffer;
        let page = buffer.page_of(position);
        self.mtt.invalidate(buffer, page..page.saturating_add(1));
        if let Some(extent) = self.mtt.translate_for(env, buffer, position, rights)? {
            return Ok(extent.at_most(needed));
        }
        let in_page = position.wrapping_add(buffer.pages.offset.into()) % PAGE_BYTES as u64;
        self.odp.latest = PageFault {
            page,
            pages: (in_page + u64::from(likely)).div_ceil(PAGE_BYTES as u64) as u32,
            key: if context.is_plain_mr() { context.mkey } else { context.mr },
            write: (rights == PageRights::WRITE).into(),
            ..PageFault::default()
        };
        Err(AccessError::PageFault)
    }
}

const WORD: Span = Span { offset: 0, length: size_of::<u64>() as u32 };

/// Hands `sink` as much of `extent` as one DMA mapping holds, and returns that length.
#[inline(always)]
fn attach<'m>(env: &'m Env, extent: Extent, sink: &mut impl PayloadSink<'m>) -> Result<u32, Fatal> {
    let piece = env.map_payload(Direction::Read, extent.address, extent.bytes)?;
    sink.attach(piece).ok_or(Fatal::Dma(extent.address.0))?;
    Ok(piece.len() as u32)
}
