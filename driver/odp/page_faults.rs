// SPDX-License-Identifier: GPL-2.0

//! Resolving the device's page faults, and prefetching.

use core::ops::Range;

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
    time::{delay::fsleep, Delta},
};

use rdma::{pci::Workers, FaultMode, Sge};

use super::OdpMemory;
use crate::{
    abi::{
        command::{PageFault, ResolveFault, TakeFault},
        ids::{Mkey, PdNumber},
    },
    hw::Commands,
};

/// Advice is only a hint, so what does not fit is dropped.
const MAX_ADVICE: usize = 4096;
/// The wait before the device asks again for a page that the kernel cannot give just now.
const PAUSE: Delta = Delta::from_millis(1);

/// A prefetch that is left to the workers.
struct Advice {
    mkey: Mkey,
    addresses: Range<u64>,
    mode: FaultMode,
}

struct State<'bound> {
    mrs: RBTree<u32, Arc<OdpMemory<'bound>>>,
    advice: KVVec<Advice>,
}

/// The ODP MRs by their mkeys, and the prefetches that are waiting.
pub(crate) struct PageFaults<'bound>(Pin<KBox<Mutex<State<'bound>>>>);

impl<'bound> PageFaults<'bound> {
    pub(crate) fn new() -> Result<Self> {
        let state = State {
            mrs: RBTree::new(),
            advice: KVVec::new(),
        };
        KBox::pin_init(new_mutex!(state), GFP_KERNEL).map(Self)
    }

    pub(crate) fn add(&self, mkey: Mkey, memory: &Arc<OdpMemory<'bound>>) -> Result {
        self.0
            .lock()
            .mrs
            .try_create_and_insert(mkey.0, memory.clone(), GFP_KERNEL)
            .map(drop)
    }

    pub(crate) fn remove(&self, mkey: Mkey) {
        let mut state = self.0.lock();
        state.advice.retain(|advice| advice.mkey != mkey);
        state.mrs.remove(&mkey.0);
    }

    /// Works until nothing is left. Page faults go first, since a QP waits for each.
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
                    self.prefetch_step(advice).ok();
                }
            }
        }
    }

    /// Prefetches one interval, and leaves the rest for when no page fault is waiting.
    fn prefetch_step(&self, mut advice: Advice) -> Result {
        self.find(advice.mkey)?
            .prefetch_some(&mut advice.addresses, advice.mode)?;
        self.defer(advice);
        Ok(())
    }

    fn defer(&self, advice: Advice) {
        let waiting = &mut self.0.lock().advice;
        if waiting.len() < MAX_ADVICE && !advice.addresses.is_empty() {
            waiting.push(advice, GFP_KERNEL).ok();
        }
    }

    /// Prefetches now, or leaves that to `workers`. Nothing is mapped unless every range is in an
    /// ODP MR of `pd` that allows the access.
    pub(crate) fn prefetch(
        &self,
        pd: PdNumber,
        ranges: &[Sge],
        mode: FaultMode,
        workers: Option<&Workers>,
    ) -> Result {
        ranges
            .iter()
            .try_for_each(|range| self.check(pd, range, mode).map(drop))?;
        for range in ranges {
            let (memory, mut addresses) = self.check(pd, range, mode)?;
            while workers.is_none() && !addresses.is_empty() {
                memory.prefetch_some(&mut addresses, mode)?;
            }
            self.defer(Advice {
                mkey: Mkey(range.lkey),
                addresses,
                mode,
            });
        }
        workers.inspect(|workers| workers.wake());
        Ok(())
    }

    /// Returns the MR that a range is in, and the range's addresses in the process.
    fn check(
        &self,
        pd: PdNumber,
        range: &Sge,
        mode: FaultMode,
    ) -> Result<(Arc<OdpMemory<'bound>>, Range<u64>)> {
        let memory = self.find(Mkey(range.lkey))?;
        if memory.pd != pd || (mode == FaultMode::Write && !memory.is_writable) {
            return Err(EPERM);
        }
        let offset = range.addr.checked_sub(memory.iova).ok_or(EFAULT)?;
        let start = memory.addresses.start.saturating_add(offset);
        let end = start
            .checked_add(range.length.into())
            .filter(|&end| end <= memory.addresses.end);
        Ok((memory, start..end.ok_or(EFAULT)?))
    }

    fn map(&self, fault: &PageFault) -> Result {
        let mode = if fault.write == 0 {
            FaultMode::Read
        } else {
            FaultMode::Write
        };
        self.find(fault.key)?.fault(fault.page, fault.pages, mode)
    }

    fn find(&self, mkey: Mkey) -> Result<Arc<OdpMemory<'bound>>> {
        self.0.lock().mrs.get(&mkey.0).cloned().ok_or(ENOENT)
    }
}
