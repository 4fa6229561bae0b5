// SPDX-License-Identifier: GPL-2.0

//! The pages of a paged region: tables that fill as the device asks, and empty as the kernel does.
//!
//! A region is cut into chunks of one table each. They are made when first used, so that a region
//! of any size costs nothing to register, and the empty ones are freed from time to time.

use core::ops::Range;

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        new_mutex, Arc, Mutex,
    },
};

use crate::{
    abi::{
        command::InvalidatePages,
        ids::{Mkey, PdNumber},
        limits::PAGE_BYTES,
        memory::{PageRights, Translation, MTT_ENTRIES, MTT_SHIFT},
        ring::Words,
    },
    hca::Hca,
    memory::DmaMemory,
    rdma::{Access, AddressSpace, Caller, Demand, Mirror, Revoke},
};

const PAGE: u64 = PAGE_BYTES as u64;
const CHUNK: u64 = PAGE << MTT_SHIFT;
/// The chunks that may be added after a sweep, beyond as many as it has left.
const SLACK: usize = 64;

pub(crate) struct PagedMemory<'bound> {
    pub(crate) translation: Translation,
    pub(crate) pd: PdNumber,
    pub(crate) is_writable: bool,
    /// The region's addresses in the process.
    pub(crate) addresses: Range<u64>,
    /// The address of its first byte under its key.
    pub(crate) iova: u64,
    tree: Pin<KBox<Mutex<Tree<'bound>>>>,
    top: Arc<DmaMemory>,
    space: AddressSpace,
    key: Mkey,
    hca: Arc<Hca<'bound>>,
}

/// A table's level, with 0 for a chunk's, and its place among those of that level.
type Place = (u8, u64);

struct Tree<'bound> {
    chunks: RBTree<u64, Arc<Chunk<'bound>>>,
    /// Those between the chunks and the top.
    tables: RBTree<Place, DmaMemory>,
    until_sweep: usize,
}

#[pin_data]
struct Chunk<'bound> {
    /// Faults take turns, since they share ib_core's list of its pages.
    #[pin]
    mirror: Mutex<Mirror<Leaf<'bound>>>,
    /// The faults that have found it. It is counted up only under the tree's lock.
    users: Atomic<usize>,
}

/// A chunk's table.
struct Leaf<'bound> {
    table: Arc<DmaMemory>,
    key: Mkey,
    /// The address in the process of the region's first chunk.
    base: u64,
    hca: Arc<Hca<'bound>>,
}

impl Leaf<'_> {
    fn entry(address: u64) -> usize {
        (address % CHUNK / PAGE) as usize
    }
}

impl Revoke for Leaf<'_> {
    fn revoke(&self, Range { start, end }: Range<u64>) {
        let entries = (start..end).step_by(PAGE_BYTES).map(Self::entry);
        let present = entries.filter(|&entry| self.table.load(entry) != 0);
        if present.inspect(|&entry| self.table.store(entry, 0)).count() > 0 {
            self.hca.commands.release(&InvalidatePages {
                page: (start - self.base) / PAGE,
                pages: (end - start).div_ceil(PAGE),
                key: self.key,
                reserved: 0,
            });
        }
    }
}

fn is_empty(table: &DmaMemory) -> bool {
    (0..MTT_ENTRIES).all(|entry| table.load(entry) == 0)
}

impl<'bound> PagedMemory<'bound> {
    pub(crate) fn new(
        hca: &Arc<Hca<'bound>>,
        caller: &Caller<'_>,
        (key, pd): (Mkey, PdNumber),
        (addresses, iova): (Range<u64>, u64),
        access: Access,
    ) -> Result<Self> {
        let top = Arc::new(DmaMemory::new(hca.function, PAGE_BYTES)?, GFP_KERNEL)?;
        let (offset, length) = (
            (addresses.start % CHUNK) as u32,
            addresses.end - addresses.start,
        );
        let tree = Tree {
            chunks: RBTree::new(),
            tables: RBTree::new(),
            until_sweep: SLACK,
        };
        Ok(Self {
            translation: Translation::odp(top.address(), offset, length).ok_or(EINVAL)?,
            pd,
            is_writable: access.is_writable(),
            addresses,
            iova,
            tree: KBox::pin_init(new_mutex!(tree), GFP_KERNEL)?,
            top,
            space: caller.address_space(access)?,
            key,
            hca: hca.clone(),
        })
    }

    /// Maps the page at this place in the tables, and what it can of the `pages` from there.
    pub(crate) fn fault(&self, page: u64, pages: u32, demand: Demand) -> Result {
        let start = self.base().saturating_add(page.saturating_mul(PAGE));
        let room = self
            .addresses
            .end
            .checked_sub(start)
            .filter(|&room| room > 0)
            .ok_or(EFAULT)?
            .min(CHUNK - start % CHUNK);
        let mut pages = u64::from(pages).min(room.div_ceil(PAGE)).max(1);
        loop {
            match self.map_in_chunk(start..start + pages * PAGE, demand) {
                Err(_) if pages > 1 => pages /= 2,
                outcome => return outcome,
            }
        }
    }

    /// Maps the first chunk's worth of a part of the region, and takes that out of `addresses`.
    pub(crate) fn prefetch_some(&self, addresses: &mut Range<u64>, demand: Demand) -> Result {
        let start = addresses.start - addresses.start % PAGE;
        addresses.start = (start + 1)
            .next_multiple_of(CHUNK)
            .min(addresses.end.next_multiple_of(PAGE));
        self.map_in_chunk(start..addresses.start, demand)
    }

    fn base(&self) -> u64 {
        self.addresses.start - self.addresses.start % CHUNK
    }

    fn map_in_chunk(&self, addresses: Range<u64>, demand: Demand) -> Result {
        let chunk = self.use_chunk((addresses.start - self.base()) / CHUNK)?;
        let outcome =
            chunk
                .mirror
                .lock()
                .map(addresses, demand, |leaf, page, on_bus, is_writable| {
                    let rights = PageRights::READ | PageRights::WRITE.when(is_writable);
                    leaf.table.store(Leaf::entry(page), on_bus | rights.0);
                });
        chunk.users.fetch_add(usize::MAX, Release);
        outcome
    }

    fn use_chunk(&self, index: u64) -> Result<Arc<Chunk<'bound>>> {
        let tree = &mut *self.tree.lock();
        if tree.chunks.get(&index).is_none() {
            self.add_chunk(tree, index)?;
        }
        let chunk = tree.chunks.get(&index).ok_or(EFAULT)?;
        chunk.users.fetch_add(1, Relaxed);
        Ok(chunk.clone())
    }

    fn add_chunk(&self, tree: &mut Tree<'bound>, index: u64) -> Result {
        if tree.until_sweep == 0 {
            self.sweep(tree)?;
        }
        tree.until_sweep -= 1;
        let new_table = || DmaMemory::new(self.hca.function, PAGE_BYTES);
        for level in (1..self.translation.levels - 1).rev() {
            let place = (level, index >> (MTT_SHIFT * u32::from(level)));
            if tree.tables.get(&place).is_none() {
                let table = new_table()?;
                let address = table.address().0;
                tree.tables
                    .try_create_and_insert(place, table, GFP_KERNEL)?;
                self.link(tree, place, address);
            }
        }
        let is_top = self.translation.levels == 1;
        let table = if is_top {
            self.top.clone()
        } else {
            Arc::new(new_table()?, GFP_KERNEL)?
        };
        let (address, start) = (table.address().0, self.base() + index * CHUNK);
        let leaf = Leaf {
            table,
            key: self.key,
            base: self.base(),
            hca: self.hca.clone(),
        };
        let mirror = self
            .space
            .mirror(start..start.checked_add(CHUNK).ok_or(EFAULT)?, leaf)?;
        let chunk = Arc::pin_init(
            pin_init!(Chunk { mirror <- new_mutex!(mirror), users: Atomic::new(0) }),
            GFP_KERNEL,
        )?;
        tree.chunks
            .try_create_and_insert(index, chunk, GFP_KERNEL)?;
        if !is_top {
            self.link(tree, (0, index), address);
        }
        Ok(())
    }

    /// Writes the entry for a table in the one above it.
    fn link(&self, tree: &Tree<'bound>, (level, index): Place, address: u64) {
        let above = tree
            .tables
            .get(&(level + 1, index >> MTT_SHIFT))
            .unwrap_or(&self.top);
        above.store(index as usize % MTT_ENTRIES, address);
    }

    /// Frees the chunks that have no page, and the tables that lead to nothing.
    fn sweep(&self, tree: &mut Tree<'bound>) -> Result {
        let mut empty: KVVec<Place> = KVVec::with_capacity(
            tree.chunks.keys().count() + tree.tables.keys().count(),
            GFP_KERNEL,
        )?;
        for (&index, chunk) in &tree.chunks {
            if chunk.users.load(Acquire) == 0 && is_empty(&chunk.mirror.lock().owner().table) {
                empty.push_within_capacity((0, index)).map_err(|_| ENOMEM)?;
                self.link(tree, (0, index), 0);
            }
        }
        // They come level by level, so a table is looked at after all below it.
        for (&place, _) in tree.tables.iter().filter(|(_, table)| is_empty(table)) {
            empty.push_within_capacity(place).map_err(|_| ENOMEM)?;
            self.link(tree, place, 0);
        }
        // The device may be on its way through them until it has run a command.
        self.hca.commands.release(&InvalidatePages {
            key: self.key,
            ..Default::default()
        });
        for place in &empty {
            match place {
                (0, index) => drop(tree.chunks.remove(index)),
                _ => drop(tree.tables.remove(place)),
            }
        }
        tree.until_sweep = tree.chunks.keys().count() + SLACK;
        Ok(())
    }
}
