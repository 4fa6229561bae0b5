// SPDX-License-Identifier: GPL-2.0

//! The doorbell pages, and the status page that goes with each.

use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

use crate::{
    abi::{
        doorbell::{PageState, STATE_WORD},
        ids::PageNumber,
        limits::PAGE_BYTES,
        pci::DOORBELL_BAR,
        ring::Words,
    },
    memory::DmaMemory,
};

/// The status page of each doorbell page that is in use, by number.
type StatusPages = KVec<Option<Arc<DmaMemory>>>;

pub(crate) struct DoorbellPages<'bound> {
    /// Only processes write to the pages, but the BAR must be claimed.
    _bar: pci::Bar<'bound>,
    count: usize,
    status: Pin<KBox<Mutex<StatusPages>>>,
}

impl<'bound> DoorbellPages<'bound> {
    pub(crate) fn new(function: &'bound pci::Device<Bound>) -> Result<Self> {
        Ok(Self {
            _bar: function.iomap_region(DOORBELL_BAR, c"vhca")?,
            count: usize::try_from(function.resource_len(DOORBELL_BAR)?)? / PAGE_BYTES,
            status: KBox::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?,
        })
    }

    /// Finds a free page to go with `status`.
    pub(crate) fn take(&self, status: Arc<DmaMemory>) -> Result<PageNumber> {
        let mut pages = self.status.lock();
        let number = pages
            .iter()
            .position(Option::is_none)
            .unwrap_or(pages.len());
        match pages.get_mut(number) {
            Some(free) => *free = Some(status),
            None if number < self.count => pages.push(Some(status), GFP_KERNEL)?,
            None => return Err(ENOMEM),
        }
        Ok(PageNumber(number as u32))
    }

    pub(crate) fn give_back(&self, page: PageNumber) {
        if let Some(status) = self.status.lock().get_mut(page.0 as usize) {
            *status = None;
        }
    }

    /// Tells every process that the device is dead. A device that has been reset cannot.
    pub(crate) fn mark_dead(&self) {
        for status in self.status.lock().iter().flatten() {
            status.store(STATE_WORD, PageState::DEAD.0);
        }
    }
}
