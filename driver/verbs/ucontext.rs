// SPDX-License-Identifier: GPL-2.0

//! The verbs for a ucontext, and for the pages that its processes map.

use kernel::{
    device::Bound,
    pci,
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc},
};
use rdma::{Mapping, Udata};

use super::{
    dm::{Block, Blocks},
    Vhca,
};
use crate::{
    abi::{
        ids::UarIndex,
        limits::PAGE_BYTES,
        pci::{Register, DEVICE_MEMORY_OFFSET, DOORBELL_BAR, REGISTER_BAR},
        user::UserPage,
    },
    hw::{KickPage, Uar, UarOwner},
};

pub(crate) struct Ucontext {
    pub(super) blocks: Blocks,
    owner: UarOwner,
}

pub(crate) enum MmapEntry<'bound> {
    StatusPage(Uar<'bound>),
    WakeRegister(&'bound pci::Device<Bound>),
    KickRegister(KickPage),
    Uar(Uar<'bound>),
    BlockLength(Arc<Block>),
    Block(&'bound pci::Device<Bound>, Arc<Block>),
}

impl<'bound> Vhca<'bound> {
    /// Shares a UAR that `context` has open.
    pub(super) fn find_uar(&self, context: &Ucontext, index: UarIndex) -> Result<Uar<'bound>> {
        Uar::find(&self.hca, &context.owner, index)
    }
}

#[vtable]
impl<'bound> rdma::UcontextOps for Vhca<'bound> {
    type Ucontext = Ucontext;
    type MmapEntry = MmapEntry<'bound>;

    fn alloc_ucontext(&self, udata: &Udata<'_, Self>) -> Result<Ucontext> {
        rdma::no_udata_io(Some(udata))?;
        Ok(Ucontext {
            blocks: Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL)?,
            owner: Arc::new((), GFP_KERNEL)?,
        })
    }

    fn mmap(&self, context: &Ucontext, offset: usize) -> Result<Self::MmapEntry> {
        match UserPage(offset) {
            UserPage::STATUS => Uar::open(&self.hca, &context.owner).map(MmapEntry::StatusPage),
            UserPage::WAKE => Ok(MmapEntry::WakeRegister(self.hca.function)),
            UserPage::KICK => self
                .hca
                .kick
                .clone()
                .map(MmapEntry::KickRegister)
                .ok_or(ENODEV),
            _ if offset >= UserPage::DEVICE_MEMORY.0 => {
                let place = offset - UserPage::DEVICE_MEMORY.0;
                let handle = u32::try_from(place / 2)?;
                let block = context.blocks.lock().get(&handle).cloned().ok_or(EINVAL)?;
                Ok(match place % 2 {
                    0 => MmapEntry::BlockLength(block),
                    _ => MmapEntry::Block(self.hca.function, block),
                })
            }
            _ => {
                let index = UarIndex((offset - UserPage::DOORBELLS.0).try_into()?);
                self.find_uar(context, index).map(MmapEntry::Uar)
            }
        }
    }

    fn mapping(entry: &Self::MmapEntry) -> Mapping<'_> {
        let in_bar = |device, bar, offset, length| Mapping::Bar {
            device,
            bar,
            bytes: offset..offset + length,
            write_combining: bar == DOORBELL_BAR,
        };
        match entry {
            MmapEntry::StatusPage(uar) => uar.status.read_only_mapping(),
            MmapEntry::WakeRegister(device) => {
                in_bar(device, REGISTER_BAR, Register::WAKE.0, PAGE_BYTES)
            }
            MmapEntry::KickRegister(page) => Mapping::Sibling(&page.0),
            MmapEntry::Uar(uar) => {
                let offset = uar.index.0 as usize * PAGE_BYTES;
                in_bar(uar.hca.function, DOORBELL_BAR, offset, PAGE_BYTES)
            }
            MmapEntry::BlockLength(block) => block.length.read_only_mapping(),
            MmapEntry::Block(device, block) => {
                let offset = DEVICE_MEMORY_OFFSET + block.bytes.start;
                in_bar(device, DOORBELL_BAR, offset, block.bytes.len())
            }
        }
    }
}
