// SPDX-License-Identifier: GPL-2.0

//! The MTT of an ODP MR. Page faults fill it, and MMU invalidations empty it.
//!
//! An MR is cut into intervals, each with one MTT page and one MMU interval notifier. They are made
//! when first used, so that an MR of any size costs nothing to register, and a sweep frees the
//! empty ones from time to time.

use core::ops::Range;

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        new_mutex, Arc, Mutex,
    },
};

use rdma::{Access, AddressSpace, FaultMode, IntervalNotifier, Invalidate, MappedPage, UserRange};

use crate::{
    abi::{
        command::InvalidatePages,
        ids::{Mkey, PdNumber},
        limits::PAGE_BYTES,
        memory::{PageRights, Translation, MTT_ENTRIES, MTT_SHIFT},
        ring::Words,
    },
    hw::{DmaMemory, Hca},
};

const PAGE: u64 = PAGE_BYTES as u64;
const INTERVAL: u64 = PAGE << MTT_SHIFT;
/// The intervals that may be added after a sweep, beyond as many as it has left.
const SLACK: usize = 64;

/// The memory of an ODP MR.
pub(crate) struct OdpMemory<'bound> {
    pub(crate) translation: Translation,
    pub(super) pd: PdNumber,
    pub(super) is_writable: bool,
    /// The MR's addresses in the process.
    pub(super) addresses: Range<u64>,
    /// The address of the first byte under the mkey.
    pub(super) iova: u64,
    tree: Pin<KBox<Mutex<Tree<'bound>>>>,
    top: Arc<DmaMemory>,
    space: AddressSpace<'bound, Leaf<'bound>>,
    mkey: Mkey,
    hca: Arc<Hca<'bound>>,
}

/// An MTT page's level, with 0 for a leaf, and its place among those of that level.
type Place = (u8, u64);

struct Tree<'bound> {
    intervals: RBTree<u64, Arc<Interval<'bound>>>,
    /// The MTT pages between the leaves and the top.
    directories: RBTree<Place, DmaMemory>,
    until_sweep: usize,
}

#[pin_data]
struct Interval<'bound> {
    /// Page faults run one at a time, since they share `ib_core`'s list of the interval's pages.
    #[pin]
    notifier: Mutex<IntervalNotifier<'bound, Leaf<'bound>>>,
    /// The page faults that are using the interval. The count rises only under the tree's lock.
    users: Atomic<usize>,
}

/// An interval's MTT page.
pub(crate) struct Leaf<'bound> {
    mtt: Arc<DmaMemory>,
    mkey: Mkey,
    /// The address in the process of the MR's first interval.
    base: u64,
    hca: Arc<Hca<'bound>>,
}

impl Leaf<'_> {
    fn entry(address: u64) -> usize {
        (address % INTERVAL / PAGE) as usize
    }
}

impl Invalidate for Leaf<'_> {
    fn invalidate(&self, Range { start, end }: Range<u64>) {
        let entries = (start..end).step_by(PAGE_BYTES).map(Self::entry);
        let present = entries.filter(|&entry| self.mtt.load(entry) != 0);
        if present.inspect(|&entry| self.mtt.store(entry, 0)).count() > 0 {
            self.hca.commands.release(&InvalidatePages {
                page: (start - self.base) / PAGE,
                pages: (end - start).div_ceil(PAGE),
                key: self.mkey,
                reserved: 0,
            });
        }
    }
}

fn is_empty(mtt: &DmaMemory) -> bool {
    (0..MTT_ENTRIES).all(|entry| mtt.load(entry) == 0)
}

impl<'bound> OdpMemory<'bound> {
    /// `range` must lie below [`MAX_ODP_BYTES`](crate::abi::memory::MAX_ODP_BYTES).
    pub(crate) fn new(
        hca: &Arc<Hca<'bound>>,
        space: AddressSpace<'bound, Leaf<'bound>>,
        mkey: Mkey,
        pd: PdNumber,
        range: UserRange,
        access: Access,
    ) -> Result<Self> {
        let top = Arc::new(DmaMemory::new(hca.function, PAGE_BYTES)?, GFP_KERNEL)?;
        let offset = (range.start % INTERVAL) as u32;
        let tree = Tree {
            intervals: RBTree::new(),
            directories: RBTree::new(),
            until_sweep: SLACK,
        };
        Ok(Self {
            translation: Translation::odp(top.address(), offset, range.length).ok_or(EINVAL)?,
            pd,
            is_writable: access.is_writable(),
            addresses: range.start..range.start + range.length,
            iova: if access.zero_based { 0 } else { range.iova },
            tree: KBox::pin_init(new_mutex!(tree), GFP_KERNEL)?,
            top,
            space,
            mkey,
            hca: hca.clone(),
        })
    }

    /// Maps the page at this index in the MTT, and what it can of the `pages` from there.
    pub(super) fn fault(&self, page: u64, pages: u32, mode: FaultMode) -> Result {
        let start = self.base().saturating_add(page.saturating_mul(PAGE));
        let room = self
            .addresses
            .end
            .checked_sub(start)
            .filter(|&room| room > 0)
            .ok_or(EFAULT)?
            .min(INTERVAL - start % INTERVAL);
        let mut pages = u64::from(pages).min(room.div_ceil(PAGE)).max(1);
        loop {
            match self.map_in_interval(start..start + pages * PAGE, mode) {
                Err(_) if pages > 1 => pages /= 2,
                outcome => return outcome,
            }
        }
    }

    /// Maps the first interval's worth of a part of the MR, and takes that out of `addresses`.
    pub(super) fn prefetch_some(&self, addresses: &mut Range<u64>, mode: FaultMode) -> Result {
        let start = addresses.start - addresses.start % PAGE;
        addresses.start = (start + 1)
            .next_multiple_of(INTERVAL)
            .min(addresses.end.next_multiple_of(PAGE));
        self.map_in_interval(start..addresses.start, mode)
    }

    fn base(&self) -> u64 {
        self.addresses.start - self.addresses.start % INTERVAL
    }

    fn map_in_interval(&self, addresses: Range<u64>, mode: FaultMode) -> Result {
        let interval = self.use_interval((addresses.start - self.base()) / INTERVAL)?;
        let enter = |leaf: &Leaf<'_>, page: MappedPage| {
            let rights = PageRights::READ | PageRights::WRITE.when(page.is_writable);
            leaf.mtt
                .store(Leaf::entry(page.address), page.dma_address | rights.0);
        };
        let outcome = interval.notifier.lock().fault(addresses, mode, enter);
        interval.users.fetch_add(usize::MAX, Release);
        outcome
    }

    fn use_interval(&self, index: u64) -> Result<Arc<Interval<'bound>>> {
        let tree = &mut *self.tree.lock();
        if tree.intervals.get(&index).is_none() {
            self.add_interval(tree, index)?;
        }
        let interval = tree.intervals.get(&index).ok_or(EFAULT)?;
        interval.users.fetch_add(1, Relaxed);
        Ok(interval.clone())
    }

    fn add_interval(&self, tree: &mut Tree<'bound>, index: u64) -> Result {
        if tree.until_sweep == 0 {
            self.sweep(tree)?;
        }
        tree.until_sweep -= 1;
        let new_page = || DmaMemory::new(self.hca.function, PAGE_BYTES);
        for level in (1..self.translation.levels - 1).rev() {
            let place = (level, index >> (MTT_SHIFT * u32::from(level)));
            if tree.directories.get(&place).is_none() {
                let mtt = new_page()?;
                let address = mtt.address().0;
                tree.directories
                    .try_create_and_insert(place, mtt, GFP_KERNEL)?;
                self.link(tree, place, address);
            }
        }
        let is_top = self.translation.levels == 1;
        let mtt = if is_top {
            self.top.clone()
        } else {
            Arc::new(new_page()?, GFP_KERNEL)?
        };
        let address = mtt.address().0;
        let start = self.base() + index * INTERVAL;
        let leaf = Leaf {
            mtt,
            mkey: self.mkey,
            base: self.base(),
            hca: self.hca.clone(),
        };
        let notifier = self
            .space
            .insert(start..start.checked_add(INTERVAL).ok_or(EFAULT)?, leaf)?;
        let interval = Arc::pin_init(
            pin_init!(Interval { notifier <- new_mutex!(notifier), users: Atomic::new(0) }),
            GFP_KERNEL,
        )?;
        tree.intervals
            .try_create_and_insert(index, interval, GFP_KERNEL)?;
        if !is_top {
            self.link(tree, (0, index), address);
        }
        Ok(())
    }

    /// Writes the entry for an MTT page in the one above it.
    fn link(&self, tree: &Tree<'bound>, (level, index): Place, address: u64) {
        let above = tree
            .directories
            .get(&(level + 1, index >> MTT_SHIFT))
            .unwrap_or(&self.top);
        above.store(index as usize % MTT_ENTRIES, address);
    }

    /// Frees the intervals that have no page, and the MTT pages that lead to nothing.
    fn sweep(&self, tree: &mut Tree<'bound>) -> Result {
        let mut empty: KVVec<Place> = KVVec::with_capacity(
            tree.intervals.keys().count() + tree.directories.keys().count(),
            GFP_KERNEL,
        )?;
        for (&index, interval) in &tree.intervals {
            if interval.users.load(Acquire) == 0 && is_empty(&interval.notifier.lock().owner().mtt)
            {
                empty.push_within_capacity((0, index)).map_err(|_| ENOMEM)?;
                self.link(tree, (0, index), 0);
            }
        }
        // The keys sort by level, so an MTT page is looked at after all below it.
        for (&place, _) in tree.directories.iter().filter(|(_, mtt)| is_empty(mtt)) {
            empty.push_within_capacity(place).map_err(|_| ENOMEM)?;
            self.link(tree, place, 0);
        }
        // The device may be walking these pages until it has run a command.
        self.hca.commands.release(&InvalidatePages {
            key: self.mkey,
            ..Default::default()
        });
        for place in &empty {
            match place {
                (0, index) => drop(tree.intervals.remove(index)),
                _ => drop(tree.directories.remove(place)),
            }
        }
        tree.until_sweep = tree.intervals.keys().count() + SLACK;
        Ok(())
    }
}
