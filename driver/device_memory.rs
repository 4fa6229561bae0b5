// SPDX-License-Identifier: GPL-2.0

//! Device memory. It is given out in whole pages, so that no process can map another's.

use core::ops::Range;

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};

use crate::{
    abi::{command::ClearMemory, limits::PAGE_BYTES, pci::DEVICE_MEMORY_BYTES, ring::Words},
    context::UserContext,
    hca::Hca,
    memory::DmaMemory,
    rdma,
};

const PAGES: usize = DEVICE_MEMORY_BYTES / PAGE_BYTES;

/// Which pages are taken.
pub(crate) struct Pool(Pin<KBox<Mutex<KVec<bool>>>>);

impl Pool {
    pub(crate) fn new() -> Result<Self> {
        let taken = KVec::from_elem(false, PAGES, GFP_KERNEL)?;
        KBox::pin_init(new_mutex!(taken), GFP_KERNEL).map(Self)
    }

    fn take(&self, bytes: usize, alignment: usize) -> Result<Range<usize>> {
        let (mut taken, pages) = (self.0.lock(), bytes.div_ceil(PAGE_BYTES));
        let is_free = |first: &usize| {
            taken
                .get(*first..first + pages)
                .is_some_and(|run| !run.contains(&true))
        };
        let first = (0..PAGES)
            .step_by(alignment.div_ceil(PAGE_BYTES))
            .find(is_free)
            .ok_or(ENOMEM)?;
        taken[first..first + pages].fill(true);
        Ok(first * PAGE_BYTES..(first + pages) * PAGE_BYTES)
    }
}

/// Pages that stay taken while a handle, a region or a mapping has them.
pub(crate) struct Block<'bound> {
    pub(crate) hca: Arc<Hca<'bound>>,
    pub(crate) bytes: Range<usize>,
    /// A page from which a process that imports the block learns the length that was asked for.
    pub(crate) length: DmaMemory,
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        self.hca.device_memory.0.lock()[self.bytes.start / PAGE_BYTES..self.bytes.end / PAGE_BYTES]
            .fill(false);
    }
}

/// A context's blocks, by their handles.
#[derive(Clone)]
pub(crate) struct Blocks<'bound>(Arc<Mutex<RBTree<u32, Arc<Block<'bound>>>>>);

impl<'bound> Blocks<'bound> {
    pub(crate) fn new() -> Result<Self> {
        Arc::pin_init(new_mutex!(RBTree::new()), GFP_KERNEL).map(Self)
    }

    pub(crate) fn find(&self, handle: u32) -> Result<Arc<Block<'bound>>> {
        self.0.lock().get(&handle).cloned().ok_or(EINVAL)
    }
}

/// A handle to a block.
pub(crate) struct DeviceMemory<'bound> {
    pub(crate) block: Arc<Block<'bound>>,
    blocks: Blocks<'bound>,
    handle: u32,
}

impl<'bound> rdma::DeviceMemory<Hca<'bound>> for DeviceMemory<'bound> {
    fn allocate(
        context: &UserContext<'bound>,
        handle: u32,
        length: u64,
        log_alignment: u32,
    ) -> Result<Self> {
        if !(1..=DEVICE_MEMORY_BYTES as u64).contains(&length)
            || log_alignment > DEVICE_MEMORY_BYTES.ilog2()
        {
            return Err(EINVAL);
        }
        let (hca, page) = (
            context.hca.clone(),
            DmaMemory::new(context.hca.function, PAGE_BYTES)?,
        );
        page.store(0, length);
        let bytes = hca
            .device_memory
            .take(length as usize, 1 << log_alignment)?;
        let block = Block {
            hca,
            bytes,
            length: page,
        };
        block.hca.commands.run(&ClearMemory {
            offset: block.bytes.start as u32,
            length: block.bytes.len() as u32,
        })?;
        let (block, blocks) = (Arc::new(block, GFP_KERNEL)?, context.blocks.clone());
        blocks
            .0
            .lock()
            .try_create_and_insert(handle, block.clone(), GFP_KERNEL)?;
        Ok(Self {
            block,
            blocks,
            handle,
        })
    }
}

impl Drop for DeviceMemory<'_> {
    fn drop(&mut self) {
        self.blocks.0.lock().remove(&self.handle);
    }
}
