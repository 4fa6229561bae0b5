// SPDX-License-Identifier: GPL-2.0

//! The kernel's regions: the one of all memory, and fast ones.

use kernel::prelude::*;

use crate::{
    abi::{
        command::CreateKey,
        limits::PAGE_BYTES,
        memory::{Translation, WindowType, MTT_ENTRIES},
        ring::Words,
    },
    domains::Pd,
    hca::Hca,
    key::KeyEntry,
    memory::DmaMemory,
    rdma,
};

/// A fast region has one table.
pub(crate) const MAX_FAST_PAGES: u32 = MTT_ENTRIES as u32;

pub(crate) struct KernelRegion<'bound> {
    /// Dropped first, so that the device has let go of the table.
    entry: KeyEntry<'bound>,
    /// A fast region's table, and the pages that it may hold.
    table: Option<(DmaMemory, usize)>,
}

impl KernelRegion<'_> {
    /// The pages that have been set, for a range that begins at `iova`.
    pub(super) fn translation(&self, iova: u64, page_size: u32) -> Result<Translation> {
        let (table, _) = self
            .table
            .as_ref()
            .filter(|_| page_size.is_power_of_two())
            .ok_or(EINVAL)?;
        let offset = iova as u32 & (page_size - 1);
        Ok(Translation {
            paged: 0,
            root: table.address(),
            offset,
            page_shift: page_size.ilog2() as u8,
            levels: 1,
            reserved: 0,
        })
    }
}

impl<'bound> rdma::KernelMr<Hca<'bound>> for KernelRegion<'bound> {
    fn whole(pd: &Pd<'bound>, access: rdma::Access) -> Result<Self> {
        let mut entry = KeyEntry::reserve(&pd.hca)?;
        let (pages, length) = (Translation::IDENTITY, Translation::IDENTITY_BYTES);
        entry.create(&CreateKey {
            pages,
            length,
            key: entry.key(),
            pd: pd.number(),
            access: access.into(),
            ..Default::default()
        })?;
        Ok(Self { entry, table: None })
    }

    fn fast(pd: &Pd<'bound>, pages: u32) -> Result<Self> {
        if pages > MAX_FAST_PAGES {
            return Err(EINVAL);
        }
        let table = DmaMemory::new(pd.hca.function, PAGE_BYTES)?;
        let entry = KeyEntry::window(pd, WindowType::FAST)?;
        Ok(Self {
            entry,
            table: Some((table, pages as usize)),
        })
    }

    fn set_page(&self, index: usize, address: u64) -> Result {
        let (table, _) = self
            .table
            .as_ref()
            .filter(|(_, room)| index < *room)
            .ok_or(ENOMEM)?;
        table.store(index, address);
        Ok(())
    }

    fn key(&self) -> u32 {
        self.entry.key().0
    }
}
