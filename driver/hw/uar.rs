// SPDX-License-Identifier: GPL-2.0

//! Opening, sharing and closing a UAR.
//!
//! A ucontext opens as many as it needs: one for each process that shares it, and one for each
//! thread domain. A UAR is closed once no queue and no mapping uses it.

use kernel::{prelude::*, sync::Arc};

use super::{Commands, DmaMemory, Hca, UarOwner};
use crate::abi::{
    command::{ClosePage, OpenPage},
    ids::UarIndex,
    limits::PAGE_BYTES,
};

/// Keeps a UAR open.
pub(crate) struct Uar<'bound> {
    pub(crate) hca: Arc<Hca<'bound>>,
    pub(crate) index: UarIndex,
    pub(crate) status: Arc<DmaMemory>,
}

impl Commands<'_> {
    /// Opens a UAR with one user. Returns its index and its status page.
    pub(super) fn open_uar(&self, owner: &UarOwner) -> Result<(UarIndex, Arc<DmaMemory>)> {
        let status = Arc::new(DmaMemory::new(self.function, PAGE_BYTES)?, GFP_KERNEL)?;
        let page = self.uars.reserve(owner, &status)?;
        let opened = self.run(&OpenPage {
            status: status.address(),
            page,
            reserved: 0,
        });
        opened.inspect_err(|_| self.uars.free(page))?;
        self.uars.opened(page);
        Ok((page, status))
    }

    /// Removes a user of a UAR, and closes the UAR if that was the last.
    pub(super) fn leave_uar(&self, page: UarIndex) {
        if self.uars.leave(page) {
            self.release(&ClosePage { page, reserved: 0 });
            self.uars.free(page);
        }
    }
}

impl<'bound> Uar<'bound> {
    pub(crate) fn open(hca: &Arc<Hca<'bound>>, owner: &UarOwner) -> Result<Self> {
        let (index, status) = hca.commands.open_uar(owner)?;
        Ok(Self {
            hca: hca.clone(),
            index,
            status,
        })
    }

    /// Shares a UAR that `owner` has open.
    pub(crate) fn find(hca: &Arc<Hca<'bound>>, owner: &UarOwner, index: UarIndex) -> Result<Self> {
        let status = hca.commands.uars.share(index, owner).ok_or(EINVAL)?;
        Ok(Self {
            hca: hca.clone(),
            index,
            status,
        })
    }
}

impl Drop for Uar<'_> {
    fn drop(&mut self) {
        self.hca.commands.leave_uar(self.index);
    }
}
