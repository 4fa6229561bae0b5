// SPDX-License-Identifier: GPL-2.0

//! Object numbers, and the ICM: the host memory in which the device keeps their contexts.

use kernel::{
    bitmap::BitmapVec,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_mutex, Arc, Mutex},
};

use super::{DmaMemory, Hca};
use crate::abi::{
    command::{ContextKind, LendChunk, ReclaimChunk, TableInfo},
    ids::QpNumber,
    limits::ICM_CHUNK_BYTES,
};

/// Allocates the numbers of one kind of object. An ICM chunk is mapped while it has one in use.
///
/// Allocation is cyclic, so that a late packet or event finds no new object under an old number.
pub(crate) struct IcmTable {
    kind: ContextKind,
    info: TableInfo,
    first: u32,
    state: Pin<KBox<Mutex<State>>>,
}

struct State {
    chunks: Chunks,
    in_use: u32,
    next: u32,
    generation: u8,
}

/// The chunks that are mapped, by their index.
type Chunks = RBTree<u32, Chunk>;

struct Chunk {
    taken: BitmapVec,
    _memory: DmaMemory,
}

/// A number whose context has ICM. Dropping it frees the number.
pub(crate) struct IcmEntry<'bound> {
    pub(crate) hca: Arc<Hca<'bound>>,
    pub(crate) number: u32,
    /// How often the numbers had wrapped, which tells this use of the number from the last.
    pub(crate) generation: u8,
    table: TableOf<'bound>,
}

type TableOf<'bound> = for<'a> fn(&'a Hca<'bound>) -> &'a IcmTable;

impl<'bound> IcmEntry<'bound> {
    pub(crate) fn new(hca: &Arc<Hca<'bound>>, table: TableOf<'bound>) -> Result<Self> {
        let (number, generation) = table(hca).allocate(hca)?;
        Ok(Self {
            hca: hca.clone(),
            number,
            generation,
            table,
        })
    }

    /// Returns the entry of a port's SMI or GSI QP.
    pub(crate) fn special_qp(hca: &Arc<Hca<'bound>>, QpNumber(number): QpNumber) -> Result<Self> {
        hca.qps.allocate_reserved(hca, number)?;
        Ok(Self {
            hca: hca.clone(),
            number,
            generation: 0,
            table: |hca| &hca.qps,
        })
    }
}

impl Drop for IcmEntry<'_> {
    fn drop(&mut self) {
        (self.table)(&self.hca).free(&self.hca, self.number);
    }
}

impl IcmTable {
    /// Returns a table of the numbers from `first`.
    pub(crate) fn new(kind: ContextKind, info: TableInfo, first: u32) -> Result<Self> {
        if info.entries_per_chunk == 0 || info.entries <= first {
            return Err(EIO);
        }
        let state = State {
            chunks: RBTree::new(),
            in_use: 0,
            next: first,
            generation: 0,
        };
        Ok(Self {
            kind,
            info,
            first,
            state: KBox::pin_init(new_mutex!(state), GFP_KERNEL)?,
        })
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.info.entries - self.first
    }

    fn allocate(&self, hca: &Hca<'_>) -> Result<(u32, u8)> {
        let state = &mut *self.state.lock();
        if state.in_use == self.capacity() {
            return Err(ENOMEM);
        }
        loop {
            if state.next >= self.info.entries {
                state.next = self.first;
                state.generation = state.generation.wrapping_add(1);
            }
            let (index, from) = self.place(state.next);
            let chunk = self.map_chunk(hca, &mut state.chunks, index)?;
            let first_of_chunk = index * self.info.entries_per_chunk;
            let free = chunk.taken.next_zero_bit(from).unwrap_or(chunk.taken.len());
            state.next = first_of_chunk + free as u32;
            if free < chunk.taken.len() && state.next < self.info.entries {
                chunk.taken.set_bit(free);
                state.in_use += 1;
                state.next += 1;
                return Ok((state.next - 1, state.generation));
            }
        }
    }

    /// Allocates one of the numbers below `first`, which are all in the first chunk.
    fn allocate_reserved(&self, hca: &Hca<'_>, number: u32) -> Result {
        if number >= self.first.min(self.info.entries_per_chunk) {
            return Err(EINVAL);
        }
        let state = &mut *self.state.lock();
        let chunk = self.map_chunk(hca, &mut state.chunks, 0)?;
        if chunk.taken.next_zero_bit(number as usize) != Some(number as usize) {
            return Err(EBUSY);
        }
        chunk.taken.set_bit(number as usize);
        Ok(())
    }

    /// Returns a chunk, and first maps it if it has no number in use.
    fn map_chunk<'a>(
        &self,
        hca: &Hca<'_>,
        all: &'a mut Chunks,
        index: u32,
    ) -> Result<&'a mut Chunk> {
        if all.get(&index).is_none() {
            let _memory = DmaMemory::new(hca.function, ICM_CHUNK_BYTES)?;
            let address = _memory.address();
            let taken = BitmapVec::new(self.info.entries_per_chunk as usize, GFP_KERNEL)?;
            let node = RBTreeNode::new(index, Chunk { taken, _memory }, GFP_KERNEL)?;
            hca.commands.run(&LendChunk {
                table: self.kind,
                chunk: index,
                address,
            })?;
            all.insert(node);
        }
        all.get_mut(&index).ok_or(EIO)
    }

    fn free(&self, hca: &Hca<'_>, number: u32) {
        let state = &mut *self.state.lock();
        let (index, bit) = self.place(number);
        let Some(chunk) = state.chunks.get_mut(&index) else {
            return;
        };
        chunk.taken.clear_bit(bit);
        state.in_use -= u32::from(number >= self.first);
        if chunk.taken.last_bit().is_none() {
            hca.commands.release(&ReclaimChunk {
                table: self.kind,
                chunk: index,
            });
            state.chunks.remove(&index);
        }
    }

    /// Returns a number's chunk, and its place in that chunk.
    fn place(&self, number: u32) -> (u32, usize) {
        let entries = self.info.entries_per_chunk;
        (number / entries, (number % entries) as usize)
    }
}
