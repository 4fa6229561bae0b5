// SPDX-License-Identifier: GPL-2.0

//! Opening, sharing and closing a doorbell page.
//!
//! A context opens as many as it needs: one for each process that shares it, and one for each
//! thread domain. A page is closed once no queue and no mapping uses it.

use kernel::{prelude::*, sync::Arc};

use crate::{
    abi::{
        command::{ClosePage, OpenPage},
        ids::UarIndex,
        limits::PAGE_BYTES,
    },
    commands::Commands,
    doorbells::Owner,
    hca::Hca,
    memory::DmaMemory,
};

/// Keeps a doorbell page open.
pub(crate) struct Page<'bound> {
    pub(crate) hca: Arc<Hca<'bound>>,
    pub(crate) number: UarIndex,
    pub(crate) status: Arc<DmaMemory>,
}

impl Commands<'_> {
    /// Opens a page with one user. Returns its number and its status page.
    pub(crate) fn open_page(&self, owner: &Owner) -> Result<(UarIndex, Arc<DmaMemory>)> {
        let status = Arc::new(DmaMemory::new(self.function, PAGE_BYTES)?, GFP_KERNEL)?;
        let page = self.pages.take(owner, &status)?;
        let opened = self.run(&OpenPage {
            status: status.address(),
            page,
            reserved: 0,
        });
        opened.inspect_err(|_| self.pages.give_back(page))?;
        self.pages.opened(page);
        Ok((page, status))
    }
}

impl<'bound> Page<'bound> {
    pub(crate) fn open(hca: &Arc<Hca<'bound>>, owner: &Owner) -> Result<Self> {
        let (number, status) = hca.commands.open_page(owner)?;
        Ok(Self {
            hca: hca.clone(),
            number,
            status,
        })
    }

    /// A page that `owner` has open.
    pub(crate) fn find(hca: &Arc<Hca<'bound>>, owner: &Owner, number: UarIndex) -> Result<Self> {
        let status = hca.commands.pages.share(number, owner).ok_or(EINVAL)?;
        Ok(Self {
            hca: hca.clone(),
            number,
            status,
        })
    }
}

impl Drop for Page<'_> {
    fn drop(&mut self) {
        let commands = &self.hca.commands;
        if commands.pages.leave(self.number) {
            commands.release(&ClosePage {
                page: self.number,
                reserved: 0,
            });
            commands.pages.give_back(self.number);
        }
    }
}
