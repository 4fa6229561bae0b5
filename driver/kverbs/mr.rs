// SPDX-License-Identifier: GPL-2.0

//! The MRs of kernel clients: the DMA MR of all memory, and fast-registration MRs.

use kernel::{prelude::*, sync::Arc};
use rdma::Keyed;

use crate::{
    abi::{
        command::CreateKey,
        ids::PdNumber,
        limits::PAGE_BYTES,
        memory::{Translation, WindowType, MTT_ENTRIES},
        ring::Words,
    },
    hw::{DmaMemory, Hca, MkeyEntry},
};

/// A fast-registration MR has one MTT page.
pub(crate) const MAX_FAST_PAGES: u32 = MTT_ENTRIES as u32;

pub(crate) struct KernelMr<'bound> {
    /// This is dropped first, so that the device has let go of the MTT before that is freed.
    _entry: MkeyEntry<'bound>,
    /// Only a fast-registration MR has an MTT.
    mtt: Option<DmaMemory>,
    max_pages: usize,
}

impl<'bound> KernelMr<'bound> {
    pub(crate) fn dma(
        hca: &Arc<Hca<'bound>>,
        pd: PdNumber,
        access: rdma::Access,
    ) -> Result<Keyed<Self>> {
        let mut entry = MkeyEntry::reserve(hca)?;
        entry.create(&CreateKey {
            pages: Translation::IDENTITY,
            length: Translation::IDENTITY_BYTES,
            key: entry.mkey(),
            pd,
            access: access.into(),
            ..Default::default()
        })?;
        Ok(Self::keyed(entry, None, 0))
    }

    pub(crate) fn fast(hca: &Arc<Hca<'bound>>, pd: PdNumber, pages: u32) -> Result<Keyed<Self>> {
        if pages > MAX_FAST_PAGES {
            return Err(EINVAL);
        }
        let mtt = DmaMemory::new(hca.function, PAGE_BYTES)?;
        let entry = MkeyEntry::unbound(hca, pd, WindowType::FAST)?;
        Ok(Self::keyed(entry, Some(mtt), pages as usize))
    }

    fn keyed(_entry: MkeyEntry<'bound>, mtt: Option<DmaMemory>, max_pages: usize) -> Keyed<Self> {
        MkeyEntry::keyed(
            _entry.mkey(),
            Self {
                _entry,
                mtt,
                max_pages,
            },
        )
    }

    pub(crate) fn set_page(&self, index: usize, address: u64) -> Result {
        let mtt = self.mtt.as_ref().filter(|_| index < self.max_pages);
        mtt.map(|mtt| mtt.store(index, address)).ok_or(ENOMEM)
    }

    /// Describes the pages that have been set, for a range that begins at `iova`.
    pub(super) fn translation(&self, iova: u64, page_size: u32) -> Result<Translation> {
        let mtt = self.mtt.as_ref().filter(|_| page_size.is_power_of_two());
        Ok(Translation {
            root: mtt.ok_or(EINVAL)?.address(),
            offset: iova as u32 & (page_size - 1),
            page_shift: page_size.ilog2() as u8,
            levels: 1,
            ..Default::default()
        })
    }
}
