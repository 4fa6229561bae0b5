// SPDX-License-Identifier: GPL-2.0

//! Telling a device that checks programs which pages of a pinned MR its process has given up.

use core::ops::Range;

use kernel::{prelude::*, sync::Arc};
use rdma::{Udata, UnmapNotifier, Unmapped, UserRange};

use super::Vhca;
use crate::{
    abi::{annotation::Diagnostics, command::InvalidatePages, ids::Mkey, limits::PAGE_BYTES},
    hw::Hca,
};

const PAGE: u64 = PAGE_BYTES as u64;

pub(super) type StaleWatch<'bound> = Option<UnmapNotifier<'bound, StalePages<'bound>>>;

pub(crate) struct StalePages<'bound> {
    hca: Arc<Hca<'bound>>,
    mkey: Mkey,
    /// The address of the page in which the MR begins.
    base: u64,
}

impl<'bound> rdma::UnmapOps for Vhca<'bound> {
    type Owner = StalePages<'bound>;
}

impl Unmapped for StalePages<'_> {
    fn unmapped(&self, Range { start, end }: Range<u64>) {
        self.hca.commands.release(&InvalidatePages {
            page: (start - self.base) / PAGE,
            pages: (end - start).div_ceil(PAGE),
            key: self.mkey,
            reserved: 0,
        });
    }
}

impl<'bound> Vhca<'bound> {
    /// Watches a range that has just been pinned, if the device asks for that.
    pub(super) fn watch_pages(
        &self,
        udata: &Udata<'_, Self>,
        mkey: Mkey,
        range: UserRange,
    ) -> Result<StaleWatch<'bound>> {
        if !self
            .hca
            .kernel_uar
            .diagnostics()
            .contains(Diagnostics::CHECK)
        {
            return Ok(None);
        }
        let base = range.start - range.start % PAGE;
        let hca = self.hca.clone();
        let addresses = base..range.start.saturating_add(range.length);
        UnmapNotifier::new(udata, addresses, StalePages { hca, mkey, base }).map(Some)
    }
}
