// SPDX-License-Identifier: GPL-2.0

//! A process's context: it owns a doorbell page and that page's status page.

use kernel::{prelude::*, sync::Arc};

use crate::{
    abi::{
        command::{ClosePage, OpenPage},
        ids::PageNumber,
        limits::PAGE_BYTES,
        pci::{Register, DOORBELL_BAR, REGISTER_BAR},
        user::{ContextResponse, UserPage},
    },
    hca::Hca,
    memory::DmaMemory,
    rdma::{self, Caller, Mapping},
};

pub(crate) struct UserContext<'bound> {
    pub(crate) hca: Arc<Hca<'bound>>,
    pub(crate) page: PageNumber,
    status: Arc<DmaMemory>,
}

impl<'bound> rdma::Context<Hca<'bound>> for UserContext<'bound> {
    fn create(hca: &Arc<Hca<'bound>>, caller: &Caller<'_>) -> Result<Self> {
        caller.request::<()>()?;
        let status = Arc::new(DmaMemory::new(hca.function, PAGE_BYTES)?, GFP_KERNEL)?;
        let page = hca.commands.pages.take(status.clone())?;
        let opened = hca.commands.run(&OpenPage {
            status: status.address(),
            page,
            reserved: 0,
        });
        opened.inspect_err(|_| hca.commands.pages.give_back(page))?;
        let this = Self {
            hca: hca.clone(),
            page,
            status,
        };
        caller.respond(&ContextResponse { page, reserved: 0 })?;
        Ok(this)
    }

    fn mapping(&self, offset: usize) -> Result<Mapping<'_>> {
        let bar = |bar, offset| Mapping::Bar {
            device: self.hca.function,
            bar,
            offset,
        };
        match UserPage(offset) {
            UserPage::DOORBELL => Ok(bar(DOORBELL_BAR, self.page.0 as usize * PAGE_BYTES)),
            UserPage::WAKE => Ok(bar(REGISTER_BAR, Register::WAKE.0)),
            UserPage::STATUS => Ok(self.status.read_only_mapping()),
            _ => Err(EINVAL),
        }
    }
}

impl Drop for UserContext<'_> {
    fn drop(&mut self) {
        self.hca.commands.release(&ClosePage {
            page: self.page,
            reserved: 0,
        });
        self.hca.commands.pages.give_back(self.page);
    }
}
