// SPDX-License-Identifier: GPL-2.0

//! Device memory. It is allocated in whole pages, so that no process can map another's.

use core::ops::Range;

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::{new_mutex, Arc, Mutex},
};

use super::{ucontext::Ucontext, Vhca};
use crate::{
    abi::{command::ClearMemory, limits::PAGE_BYTES, pci::DEVICE_MEMORY_BYTES, ring::Words},
    hw::DmaMemory,
};

const PAGES: usize = DEVICE_MEMORY_BYTES / PAGE_BYTES;

/// Records which pages are taken.
#[derive(Clone)]
pub(super) struct Pool(Arc<Mutex<KVec<bool>>>);

impl Pool {
    pub(crate) fn new() -> Result<Self> {
        let taken = KVec::from_elem(false, PAGES, GFP_KERNEL)?;
        Arc::pin_init(new_mutex!(taken), GFP_KERNEL).map(Self)
    }

    fn take(&self, bytes: usize, alignment: usize) -> Result<Range<usize>> {
        let mut taken = self.0.lock();
        let pages = bytes.div_ceil(PAGE_BYTES);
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

/// Pages that stay taken while a handle, an MR or a mapping has them.
pub(crate) struct Block {
    pool: Pool,
    pub(crate) bytes: Range<usize>,
    /// A page from which a process that imports the block learns the length that was asked for.
    pub(crate) length: DmaMemory,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.0.lock()[self.bytes.start / PAGE_BYTES..self.bytes.end / PAGE_BYTES].fill(false);
    }
}

/// A ucontext's blocks, by their handles.
pub(super) type Blocks = Arc<Mutex<RBTree<u32, Arc<Block>>>>;

/// A handle to a block.
pub(crate) struct DeviceMemory {
    pub(crate) block: Arc<Block>,
    blocks: Blocks,
    handle: u32,
}

impl rdma::DmOps for Vhca<'_> {
    type Dm = DeviceMemory;

    fn alloc_dm(
        &self,
        context: &Ucontext,
        handle: u32,
        length: u64,
        log_alignment: u32,
    ) -> Result<DeviceMemory> {
        if !(1..=DEVICE_MEMORY_BYTES as u64).contains(&length)
            || log_alignment > DEVICE_MEMORY_BYTES.ilog2()
        {
            return Err(EINVAL);
        }
        let page = DmaMemory::new(self.hca.function, PAGE_BYTES)?;
        page.store(0, length);
        let block = Block {
            bytes: self
                .device_memory
                .take(length as usize, 1 << log_alignment)?,
            pool: self.device_memory.clone(),
            length: page,
        };
        self.hca.commands.run(&ClearMemory {
            offset: block.bytes.start as u32,
            length: block.bytes.len() as u32,
        })?;
        let block = Arc::new(block, GFP_KERNEL)?;
        let blocks = context.blocks.clone();
        blocks
            .lock()
            .try_create_and_insert(handle, block.clone(), GFP_KERNEL)?;
        Ok(DeviceMemory {
            block,
            blocks,
            handle,
        })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.blocks.lock().remove(&self.handle);
    }
}
