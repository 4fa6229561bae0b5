// SPDX-License-Identifier: GPL-2.0

//! The table of doorbell pages, with the status page that goes with each.

use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
    task::Pid,
};

use crate::{
    abi::{
        doorbell::{PageState, STATE_WORD},
        ids::UarIndex,
        pci::{DOORBELL_BAR, UARS},
        ring::Words,
    },
    memory::DmaMemory,
    rdma::WriteCombiningBar,
};

/// The last this many UARs go only to a process and a context that have less than a fair share.
/// So no one process can keep the others from opening the device.
const RESERVED_UARS: usize = 256;
const FAIR_SHARE: usize = 8;

/// Tells one context from all others by its address.
pub(crate) type Owner = Arc<()>;

struct Slot {
    status: Arc<DmaMemory>,
    owner: Owner,
    /// There are none while it is being opened or closed.
    users: usize,
    /// The thread group that opened it.
    process: Pid,
}

pub(crate) struct DoorbellPages<'bound> {
    pub(crate) bar: Arc<WriteCombiningBar<'bound>>,
    /// Memory reclaim can wait for this lock, so it has all its room from the start.
    slots: Pin<KBox<Mutex<KVVec<Option<Slot>>>>>,
}

impl<'bound> DoorbellPages<'bound> {
    pub(crate) fn new(function: &'bound pci::Device<Bound>) -> Result<Self> {
        let mut slots = KVVec::new();
        (0..UARS).try_for_each(|_| slots.push(None, GFP_KERNEL))?;
        Ok(Self {
            bar: Arc::new(
                WriteCombiningBar::new(function, DOORBELL_BAR, c"vhca")?,
                GFP_KERNEL,
            )?,
            slots: KBox::pin_init(new_mutex!(slots), GFP_KERNEL)?,
        })
    }

    /// Tells every process that the device is dead. A device that has been reset cannot.
    pub(crate) fn mark_dead(&self) {
        for slot in self.slots.lock().iter().flatten() {
            slot.status.store(STATE_WORD, PageState::DEAD.0);
        }
    }

    /// Reserves a page, which cannot be shared before it is [`opened`](Self::opened).
    pub(crate) fn take(&self, owner: &Owner, status: &Arc<DmaMemory>) -> Result<UarIndex> {
        let mut slots = self.slots.lock();
        let number = slots.iter().position(Option::is_none).ok_or(ENOMEM)?;
        let process = current!().tgid();
        let taken = slots.iter().flatten();
        // The context counts too, since the queues of a child that has exited keep their UAR.
        let held = taken
            .clone()
            .filter(|slot| slot.process == process || Arc::ptr_eq(&slot.owner, owner));
        if slots.len() - taken.count() <= RESERVED_UARS && held.count() >= FAIR_SHARE {
            return Err(ENOMEM);
        }
        slots[number] = Some(Slot {
            status: status.clone(),
            owner: owner.clone(),
            users: 0,
            process,
        });
        Ok(UarIndex(number as u32))
    }

    /// Gives a page its first user.
    pub(crate) fn opened(&self, page: UarIndex) {
        self.with(page, |slot| slot.users = 1);
    }

    /// Adds a user to a page that `owner` has open. Returns its status page.
    pub(crate) fn share(&self, page: UarIndex, owner: &Owner) -> Option<Arc<DmaMemory>> {
        self.with(page, |slot| {
            (slot.users > 0 && Arc::ptr_eq(&slot.owner, owner)).then(|| {
                slot.users += 1;
                slot.status.clone()
            })
        })?
    }

    /// Removes a user. Returns whether it was the last.
    pub(crate) fn leave(&self, page: UarIndex) -> bool {
        let left = self.with(page, |slot| {
            slot.users -= 1;
            slot.users
        });
        left == Some(0)
    }

    pub(crate) fn give_back(&self, page: UarIndex) {
        if let Some(slot) = self.slots.lock().get_mut(page.0 as usize) {
            *slot = None;
        }
    }

    fn with<T>(&self, page: UarIndex, change: impl FnOnce(&mut Slot) -> T) -> Option<T> {
        self.slots
            .lock()
            .get_mut(page.0 as usize)?
            .as_mut()
            .map(change)
    }
}
