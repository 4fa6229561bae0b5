// SPDX-License-Identifier: GPL-2.0

//! A user context, and the pages that its processes map.

use kernel::{device::Bound, pci, prelude::*, sync::Arc};

use crate::{
    abi::{
        ids::UarIndex,
        limits::PAGE_BYTES,
        pci::{Register, DEVICE_MEMORY_OFFSET, DOORBELL_BAR, REGISTER_BAR},
        user::UserPage,
    },
    device_memory::{Block, Blocks},
    doorbells::Owner,
    hca::Hca,
    page::Page,
    rdma::{self, Caching, Caller, Mapping},
};

pub(crate) struct UserContext<'bound> {
    pub(crate) hca: Arc<Hca<'bound>>,
    pub(crate) blocks: Blocks<'bound>,
    owner: Owner,
}

pub(crate) enum MappedPage<'bound> {
    Status(Page<'bound>),
    Wake(&'bound pci::Device<Bound>),
    Doorbell(Page<'bound>),
    BlockLength(Arc<Block<'bound>>),
    Block(Arc<Block<'bound>>),
}

impl<'bound> UserContext<'bound> {
    /// A doorbell page that this context has open.
    pub(crate) fn page(&self, number: UarIndex) -> Result<Page<'bound>> {
        Page::find(&self.hca, &self.owner, number)
    }
}

impl<'bound> rdma::Context<Hca<'bound>> for UserContext<'bound> {
    fn create(hca: &Arc<Hca<'bound>>, caller: &Caller<'_>) -> Result<Self> {
        caller.exchange_nothing()?;
        Ok(Self {
            hca: hca.clone(),
            blocks: Blocks::new()?,
            owner: Arc::new((), GFP_KERNEL)?,
        })
    }

    fn map(&self, offset: usize) -> Result<MappedPage<'bound>> {
        match UserPage(offset) {
            UserPage::STATUS => Page::open(&self.hca, &self.owner).map(MappedPage::Status),
            UserPage::WAKE => Ok(MappedPage::Wake(self.hca.function)),
            _ if offset >= UserPage::DEVICE_MEMORY.0 => {
                let place = offset - UserPage::DEVICE_MEMORY.0;
                let kind = if place % 2 == 0 {
                    MappedPage::BlockLength
                } else {
                    MappedPage::Block
                };
                self.blocks.find((place / 2).try_into()?).map(kind)
            }
            _ => {
                let number = UarIndex((offset - UserPage::DOORBELLS.0).try_into()?);
                self.page(number).map(MappedPage::Doorbell)
            }
        }
    }
}

impl rdma::Mapped for MappedPage<'_> {
    fn page(&self) -> Mapping<'_> {
        match self {
            Self::Status(page) => page.status.read_only_mapping(),
            Self::Wake(device) => Mapping::Bar {
                device,
                bar: REGISTER_BAR,
                offset: Register::WAKE.0,
                bytes: PAGE_BYTES,
                caching: Caching::Uncached,
            },
            Self::Doorbell(page) => Mapping::Bar {
                device: page.hca.function,
                bar: DOORBELL_BAR,
                offset: page.number.0 as usize * PAGE_BYTES,
                bytes: PAGE_BYTES,
                caching: Caching::WriteCombining,
            },
            Self::BlockLength(block) => block.length.read_only_mapping(),
            Self::Block(block) => Mapping::Bar {
                device: block.hca.function,
                bar: DOORBELL_BAR,
                offset: DEVICE_MEMORY_OFFSET + block.bytes.start,
                bytes: block.bytes.len(),
                caching: Caching::WriteCombining,
            },
        }
    }
}
