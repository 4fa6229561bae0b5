// SPDX-License-Identifier: GPL-2.0

//! Pinning a process's memory, and building the MTT that describes it to the device.

use kernel::prelude::*;
use rdma::{Access, Udata, Umem, UserRange};

use super::Vhca;
use crate::{
    abi::{
        ids::DmaAddress,
        memory::{Translation, PAGE_SHIFTS},
    },
    hw::DmaMemory,
};

/// The page sizes that an MTT can use, a bit for each.
pub(super) const PAGE_SIZES: u64 = (2 << *PAGE_SHIFTS.end()) - (1 << *PAGE_SHIFTS.start());

/// Pinned memory of a process or of a dma-buf, with its MTT.
pub(super) struct UserBuffer<'bound> {
    pub(super) translation: Translation,
    pub(super) is_writable: bool,
    _mtt: KVVec<DmaMemory>,
    _umem: Umem<'bound>,
}

impl<'bound> Vhca<'bound> {
    pub(super) fn pin(
        &self,
        udata: &Udata<'_, Self>,
        dmabuf: Option<c_int>,
        range: UserRange,
        access: Access,
    ) -> Result<UserBuffer<'bound>> {
        let umem = Umem::pin(udata, dmabuf, range, access, PAGE_SIZES)?;
        let count = umem.page_count();
        let mtt = DmaMemory::pages(self.hca.function, Translation::mtt_pages_for(count))?;
        let shift = umem.page_size().ilog2().try_into()?;
        let offset = umem.offset().try_into()?;
        let pages = umem.pages().map(DmaAddress);
        Ok(UserBuffer {
            translation: Translation::build(pages, count, shift, offset, &mtt).ok_or(EINVAL)?,
            is_writable: access.is_writable(),
            _mtt: mtt,
            _umem: umem,
        })
    }

    /// Pins the buffer of a QP, a CQ or an SRQ.
    pub(super) fn pin_queue(
        &self,
        udata: &Udata<'_, Self>,
        start: u64,
        bytes: usize,
    ) -> Result<UserBuffer<'bound>> {
        let access = Access {
            local_write: true,
            ..Access::default()
        };
        let range = UserRange::new(start, bytes as u64, start);
        self.pin(udata, None, range, access)
    }
}
