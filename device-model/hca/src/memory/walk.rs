//! Going through an SGE page by page, for a run of middle packets.

use vhca_abi::memory::PageRights;
use vm_memory::VolatileSlice;

use super::{
    Memory,
    access::{AccessError, Checked, SgList, check_lkey_or_rkey},
    mtt::{Buffer, Mtt},
};
use crate::{
    bus::{Direction, Merger, Payload, PayloadSink},
    env::Env,
    fatal::Fatal,
    observe::{Cache, Event},
};

/// The rest of an SGE whose lkey or rkey has been checked.
///
/// It stops where anything is unusual, and leaves that packet to the slow path. Each piece counts
/// as a hit of the mkey cache, as its own check would have been.
pub(crate) struct Walk<'a, 'm> {
    env: &'m Env,
    mtt: &'a mut Mtt,
    buffer: &'a Buffer,
    /// The next byte, and the end of the SGE, as offsets in the buffer.
    position: u64,
    end: u64,
    /// The first piece has had the real lookup.
    hits_per_piece: usize,
}

impl Memory {
    /// Begins a walk at `offset` in the list. Returns `None` if the SGE there fails its checks.
    #[inline(always)]
    pub(crate) fn walk<'a, 'm>(
        &'a mut self,
        env: &'m Env,
        list: SgList<'_>,
        mut offset: u32,
    ) -> Result<Option<Walk<'a, 'm>>, Fatal> {
        for sge in list.sges {
            if offset >= sge.length {
                offset -= sge.length;
                continue;
            }
            return match check_lkey_or_rkey(&mut self.mkeys, env, list, sge) {
                Ok(Checked { buffer, offset: start, .. }) => Ok(Some(Walk {
                    env,
                    mtt: &mut self.mtt,
                    buffer,
                    position: start.wrapping_add(offset.into()),
                    end: start.wrapping_add(sge.length.into()),
                    hits_per_piece: 0,
                })),
                Err(AccessError::Fatal(fatal)) => Err(fatal),
                Err(_) => Ok(None),
            };
        }
        Ok(None)
    }
}

impl<'m> Walk<'_, 'm> {
    /// Hands `sink` the next `bytes`. Returns false if the SGE ends or a page is not mapped first.
    #[inline(always)]
    pub(crate) fn gather(
        &mut self,
        bytes: u32,
        sink: &mut impl PayloadSink<'m>,
    ) -> Result<bool, Fatal> {
        self.take(
            bytes as usize,
            Direction::Read,
            #[inline(always)]
            |piece, _| sink.attach(piece),
        )
    }

    /// Copies `payload` to the next bytes. Returns false as [`Walk::gather`] does.
    #[inline(always)]
    pub(crate) fn scatter<'p>(
        &mut self,
        payload: Payload<'p>,
        merger: &mut Merger<'p>,
    ) -> Result<bool, Fatal>
    where
        'm: 'p,
    {
        self.take(
            payload.len(),
            Direction::Write,
            #[inline(always)]
            |piece, done| {
                merger.copy(payload, done, piece);
                Some(())
            },
        )
    }

    /// Hands `visit` each piece of the next `bytes`, with the bytes before it.
    #[inline(always)]
    fn take(
        &mut self,
        bytes: usize,
        direction: Direction,
        mut visit: impl FnMut(VolatileSlice<'m>, usize) -> Option<()>,
    ) -> Result<bool, Fatal> {
        if self.end.wrapping_sub(self.position) < bytes as u64 {
            return Ok(false);
        }
        let rights =
            if direction == Direction::Read { PageRights::READ } else { PageRights::WRITE };
        let mut done = 0;
        while done < bytes {
            self.env.emit(Event::CacheHits(
                Cache::Mkey,
                std::mem::replace(&mut self.hits_per_piece, 1),
            ));
            let Some(extent) =
                self.mtt.translate_for(self.env, self.buffer, self.position, rights)?
            else {
                return Ok(false);
            };
            let piece =
                self.env.map_payload(direction, extent.address, extent.bytes.min(bytes - done))?;
            visit(piece, done).ok_or(Fatal::Dma(extent.address.0))?;
            done += piece.len();
            self.position = self.position.wrapping_add(piece.len() as u64);
        }
        Ok(true)
    }
}
