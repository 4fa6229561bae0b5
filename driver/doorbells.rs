// SPDX-License-Identifier: GPL-2.0

//! The doorbell pages, and the status page that goes with each.
//!
//! A context opens as many as it needs: one for each process that shares it, and one for each
//! thread domain. A page is closed once no queue and no mapping uses it.

use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

use crate::{
    abi::{
        command::{ClosePage, OpenPage},
        doorbell::{PageState, STATE_WORD},
        ids::PageNumber,
        limits::PAGE_BYTES,
        pci::{DOORBELL_BAR, DOORBELL_PAGES},
        ring::Words,
    },
    commands::Commands,
    hca::Hca,
    memory::DmaMemory,
};

pub(crate) type DoorbellBar<'bound> = pci::Bar<'bound>;

/// Tells one context from all others by its address.
pub(crate) type Owner = Arc<()>;

struct Slot {
    status: Arc<DmaMemory>,
    owner: Owner,
    /// The [`Page`]s for it. There are none while it is being opened or closed.
    users: usize,
}

pub(crate) struct DoorbellPages<'bound> {
    pub(crate) bar: Arc<DoorbellBar<'bound>>,
    /// Memory reclaim can wait for this lock, so it has all its room from the start.
    slots: Pin<KBox<Mutex<KVVec<Option<Slot>>>>>,
}

/// Keeps a doorbell page open.
pub(crate) struct Page<'bound> {
    pub(crate) hca: Arc<Hca<'bound>>,
    pub(crate) number: PageNumber,
    pub(crate) status: Arc<DmaMemory>,
}

impl Commands<'_> {
    /// Opens a page with one user. Returns its number and its status page.
    pub(crate) fn open_page(&self, owner: &Owner) -> Result<(PageNumber, Arc<DmaMemory>)> {
        let status = Arc::new(DmaMemory::new(self.function, PAGE_BYTES)?, GFP_KERNEL)?;
        let page = self.pages.take(Slot {
            status: status.clone(),
            owner: owner.clone(),
            users: 0,
        })?;
        let opened = self.run(&OpenPage {
            status: status.address(),
            page,
            reserved: 0,
        });
        opened.inspect_err(|_| self.pages.give_back(page))?;
        self.pages.with(page, |slot| slot.users = 1);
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
    pub(crate) fn find(hca: &Arc<Hca<'bound>>, owner: &Owner, number: PageNumber) -> Result<Self> {
        let share = |slot: &mut Slot| {
            (slot.users > 0 && Arc::ptr_eq(&slot.owner, owner)).then(|| {
                slot.users += 1;
                slot.status.clone()
            })
        };
        let status = hca
            .commands
            .pages
            .with(number, share)
            .flatten()
            .ok_or(EINVAL)?;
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
        let leave = |slot: &mut Slot| {
            slot.users -= 1;
            slot.users
        };
        if commands.pages.with(self.number, leave) == Some(0) {
            commands.release(&ClosePage {
                page: self.number,
                reserved: 0,
            });
            commands.pages.give_back(self.number);
        }
    }
}

impl<'bound> DoorbellPages<'bound> {
    pub(crate) fn new(function: &'bound pci::Device<Bound>) -> Result<Self> {
        let mut slots = KVVec::new();
        (0..DOORBELL_PAGES).try_for_each(|_| slots.push(None, GFP_KERNEL))?;
        Ok(Self {
            bar: Arc::new(function.iomap_region(DOORBELL_BAR, c"vhca")?, GFP_KERNEL)?,
            slots: KBox::pin_init(new_mutex!(slots), GFP_KERNEL)?,
        })
    }

    /// Tells every process that the device is dead. A device that has been reset cannot.
    pub(crate) fn mark_dead(&self) {
        for slot in self.slots.lock().iter().flatten() {
            slot.status.store(STATE_WORD, PageState::DEAD.0);
        }
    }

    fn take(&self, slot: Slot) -> Result<PageNumber> {
        let mut slots = self.slots.lock();
        let number = slots.iter().position(Option::is_none).ok_or(ENOMEM)?;
        slots[number] = Some(slot);
        Ok(PageNumber(number as u32))
    }

    fn give_back(&self, page: PageNumber) {
        if let Some(slot) = self.slots.lock().get_mut(page.0 as usize) {
            *slot = None;
        }
    }

    fn with<T>(&self, page: PageNumber, change: impl FnOnce(&mut Slot) -> T) -> Option<T> {
        self.slots
            .lock()
            .get_mut(page.0 as usize)?
            .as_mut()
            .map(change)
    }
}
