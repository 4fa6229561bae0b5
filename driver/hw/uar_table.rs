// SPDX-License-Identifier: GPL-2.0

//! The table of UARs, with the status page that goes with each.

use kernel::{
    device::Bound,
    pci,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
    task::Pid,
};

use rdma::pci::WriteCombiningBar;

use super::DmaMemory;
use crate::abi::{
    doorbell::{PageState, STATE_WORD},
    ids::UarIndex,
    pci::{DOORBELL_BAR, UARS},
    ring::Words,
};

/// The last this many UARs go only to a process and a ucontext that have less than a fair share.
/// So no one process can keep the others from opening the device.
const RESERVED_UARS: usize = 256;
const FAIR_SHARE: usize = 8;

/// Tells one ucontext from all others by its address.
pub(crate) type UarOwner = Arc<()>;

struct Slot {
    status: Arc<DmaMemory>,
    owner: UarOwner,
    /// There are none while the UAR is being opened or closed.
    users: usize,
    /// The thread group that opened the UAR.
    process: Pid,
}

pub(super) struct UarTable<'bound> {
    pub(super) bar: Arc<WriteCombiningBar<'bound>>,
    /// Memory reclaim can wait for this lock, so the vector has all its room from the start.
    slots: Pin<KBox<Mutex<KVVec<Option<Slot>>>>>,
}

impl<'bound> UarTable<'bound> {
    pub(super) fn new(function: &'bound pci::Device<Bound>) -> Result<Self> {
        let mut slots = KVVec::new();
        (0..UARS).try_for_each(|_| slots.push(None, GFP_KERNEL))?;
        let bar = WriteCombiningBar::new(function, DOORBELL_BAR, c"vhca")?;
        Ok(Self {
            bar: Arc::new(bar, GFP_KERNEL)?,
            slots: KBox::pin_init(new_mutex!(slots), GFP_KERNEL)?,
        })
    }

    /// Tells every process that the device is dead, which a device that has been reset cannot do.
    pub(super) fn mark_dead(&self) {
        for slot in self.slots.lock().iter().flatten() {
            slot.status.store(STATE_WORD, PageState::DEAD.0);
        }
    }

    /// Reserves a UAR, which cannot be shared before it is [`opened`](Self::opened).
    pub(super) fn reserve(&self, owner: &UarOwner, status: &Arc<DmaMemory>) -> Result<UarIndex> {
        let mut slots = self.slots.lock();
        let index = slots.iter().position(Option::is_none).ok_or(ENOMEM)?;
        let process = current!().tgid();
        let taken = slots.iter().flatten();
        // The ucontext counts too, since the queues of a child that has exited keep their UAR.
        let held = taken
            .clone()
            .filter(|slot| slot.process == process || Arc::ptr_eq(&slot.owner, owner));
        if slots.len() - taken.count() <= RESERVED_UARS && held.count() >= FAIR_SHARE {
            return Err(ENOMEM);
        }
        slots[index] = Some(Slot {
            status: status.clone(),
            owner: owner.clone(),
            users: 0,
            process,
        });
        Ok(UarIndex(index as u32))
    }

    /// Gives a UAR its first user.
    pub(super) fn opened(&self, index: UarIndex) {
        self.with(index, |slot| slot.users = 1);
    }

    /// Adds a user to a UAR that `owner` has open. Returns its status page.
    pub(super) fn share(&self, index: UarIndex, owner: &UarOwner) -> Option<Arc<DmaMemory>> {
        self.with(index, |slot| {
            (slot.users > 0 && Arc::ptr_eq(&slot.owner, owner)).then(|| {
                slot.users += 1;
                slot.status.clone()
            })
        })?
    }

    /// Removes a user. Returns whether it was the last.
    pub(super) fn leave(&self, index: UarIndex) -> bool {
        let left = self.with(index, |slot| {
            slot.users -= 1;
            slot.users
        });
        left == Some(0)
    }

    pub(super) fn free(&self, index: UarIndex) {
        if let Some(slot) = self.slots.lock().get_mut(index.0 as usize) {
            *slot = None;
        }
    }

    fn with<T>(&self, index: UarIndex, change: impl FnOnce(&mut Slot) -> T) -> Option<T> {
        self.slots
            .lock()
            .get_mut(index.0 as usize)?
            .as_mut()
            .map(change)
    }
}
