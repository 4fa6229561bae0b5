//! The outcome of the latest lkey or rkey check and translation, for the small messages after it.

use vhca_abi::{
    ids::{DmaAddress, Mkey},
    wqe::Sge,
};

use super::mtt::{Buffer, Extent};
use crate::{
    env::Env,
    observe::{Cache, Event},
};

/// The rest of a page that an access has just been allowed to use, as far as its MR goes.
///
/// One of these serves the accesses of one QP with the same rights, and only while nothing else
/// uses the mkey cache or the MTT cache. Both would then hit, so their counters say that they did.
#[derive(Default)]
pub(crate) struct RecentPage {
    key: Mkey,
    /// Where the bytes begin, in the MR and on the bus.
    start: u64,
    address: DmaAddress,
    /// Zero if there is no such page.
    bytes: u64,
    /// A buffer of one page has no MTT.
    mtt_hits: usize,
}

impl RecentPage {
    /// Remembers that `extent` is behind the start of `sge`, whose MR has `in_mr` bytes from there.
    #[inline(always)]
    pub(super) fn remember(&mut self, sge: &Sge, in_mr: u64, buffer: &Buffer, extent: Extent) {
        *self = Self {
            key: sge.key,
            start: sge.address,
            address: extent.address,
            bytes: in_mr.min(extent.bytes as u64),
            mtt_hits: usize::from(buffer.pages.levels != 0),
        };
    }

    #[inline(always)]
    pub(crate) fn forget(&mut self) {
        self.bytes = 0;
    }

    /// Returns the bus address of an SGE that is not empty, if all of it lies in the page.
    #[inline(always)]
    pub(super) fn find(&self, env: &Env, sge: &Sge) -> Option<DmaAddress> {
        let offset = sge.address.wrapping_sub(self.start);
        let fits = offset < self.bytes && u64::from(sge.length) <= self.bytes - offset;
        (fits && sge.key == self.key).then(|| {
            env.emit(Event::CacheHits(Cache::Mkey, 1));
            env.emit(Event::CacheHits(Cache::Mtt, self.mtt_hits));
            self.address.plus(offset)
        })
    }
}
