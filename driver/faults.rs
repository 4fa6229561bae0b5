// SPDX-License-Identifier: GPL-2.0

//! Answering the device's page faults, and prefetching.

use core::ops::Range;

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
    time::{delay::fsleep, Delta},
};

use crate::{
    abi::{
        command::{PageFault, ResolveFault, TakeFault},
        ids::{Mkey, PdNumber},
    },
    commands::Commands,
    paged::PagedMemory,
    rdma::{Demand, Sge, Workers},
};

/// Advice is only a hint, so what does not fit is dropped.
const MAX_ADVICE: usize = 4096;
/// The wait before the device asks again for a page that the kernel is too busy or too full to give.
const PAUSE: Delta = Delta::from_millis(1);

/// A prefetch that is left to the workers.
struct Advice {
    key: Mkey,
    addresses: Range<u64>,
    demand: Demand,
}

struct State<'bound> {
    regions: RBTree<u32, Arc<PagedMemory<'bound>>>,
    advice: KVVec<Advice>,
}

/// The paged regions, by their keys.
pub(crate) struct Faults<'bound>(Pin<KBox<Mutex<State<'bound>>>>);

impl<'bound> Faults<'bound> {
    pub(crate) fn new() -> Result<Self> {
        let state = State {
            regions: RBTree::new(),
            advice: KVVec::new(),
        };
        KBox::pin_init(new_mutex!(state), GFP_KERNEL).map(Self)
    }

    pub(crate) fn add(&self, key: Mkey, memory: &Arc<PagedMemory<'bound>>) -> Result {
        self.0
            .lock()
            .regions
            .try_create_and_insert(key.0, memory.clone(), GFP_KERNEL)
            .map(drop)
    }

    pub(crate) fn remove(&self, key: Mkey) {
        let mut state = self.0.lock();
        state.advice.retain(|advice| advice.key != key);
        state.regions.remove(&key.0);
    }

    /// Works until nothing is left. Faults go first, since a QP waits for each.
    pub(crate) fn serve(&self, commands: &Commands<'_>) {
        loop {
            // A QP would wait for ever for an answer that is lost, so a failure stops the device.
            match commands.insist(&TakeFault::default()) {
                Some(fault) if fault != PageFault::default() => {
                    let refused = match self.map(&fault) {
                        Err(error) if error == EBUSY || error == ENOMEM => {
                            fsleep(PAUSE);
                            0
                        }
                        outcome => outcome.is_err().into(),
                    };
                    commands.insist(&ResolveFault {
                        qp: fault.qp,
                        serial: fault.serial,
                        refused,
                        reserved: [0; 7],
                    });
                }
                _ => {
                    let oldest = self.0.lock().advice.remove(0);
                    let Ok(advice) = oldest else { return };
                    self.follow(advice).ok();
                }
            }
        }
    }

    /// Does a little of it, and leaves the rest for when no fault waits.
    fn follow(&self, mut advice: Advice) -> Result {
        self.find(advice.key)?
            .prefetch_some(&mut advice.addresses, advice.demand)?;
        self.defer(advice);
        Ok(())
    }

    fn defer(&self, advice: Advice) {
        let waiting = &mut self.0.lock().advice;
        if waiting.len() < MAX_ADVICE && !advice.addresses.is_empty() {
            waiting.push(advice, GFP_KERNEL).ok();
        }
    }

    /// Nothing is mapped unless every range is in a paged region of `pd` that allows it.
    pub(crate) fn prefetch(
        &self,
        pd: PdNumber,
        ranges: &[Sge],
        demand: Demand,
        workers: Option<&Workers>,
    ) -> Result {
        ranges
            .iter()
            .try_for_each(|range| self.check(pd, range, demand).map(drop))?;
        for range in ranges {
            let (memory, mut addresses) = self.check(pd, range, demand)?;
            while workers.is_none() && !addresses.is_empty() {
                memory.prefetch_some(&mut addresses, demand)?;
            }
            self.defer(Advice {
                key: Mkey(range.key),
                addresses,
                demand,
            });
        }
        workers.inspect(|workers| workers.wake());
        Ok(())
    }

    /// The region that a range is in, and the range's addresses in the process.
    fn check(
        &self,
        pd: PdNumber,
        range: &Sge,
        demand: Demand,
    ) -> Result<(Arc<PagedMemory<'bound>>, Range<u64>)> {
        let memory = self.find(Mkey(range.key))?;
        if memory.pd != pd || (demand == Demand::Write && !memory.is_writable) {
            return Err(EPERM);
        }
        let offset = range.address.checked_sub(memory.iova).ok_or(EFAULT)?;
        let start = memory.addresses.start.saturating_add(offset);
        let end = start
            .checked_add(range.length.into())
            .filter(|&end| end <= memory.addresses.end);
        Ok((memory, start..end.ok_or(EFAULT)?))
    }

    fn map(&self, fault: &PageFault) -> Result {
        let demand = if fault.write == 0 {
            Demand::Read
        } else {
            Demand::Write
        };
        self.find(fault.key)?.fault(fault.page, fault.pages, demand)
    }

    fn find(&self, key: Mkey) -> Result<Arc<PagedMemory<'bound>>> {
        self.0.lock().regions.get(&key.0).cloned().ok_or(ENOENT)
    }
}
