//! Reading an MR's memory for an observer. No cache is used, and nothing is counted.

use vhca_abi::{limits::PAGE_BYTES, wqe::Sge};
use vm_memory::VolatileSlice;

use super::mkey::MkeyContext;
use crate::{bus::Direction, env::Env};

impl MkeyContext {
    /// Hands `take` the bytes of `sge`, in pieces. Returns `None` if the MR cannot give them all.
    pub fn peek_bytes(&self, env: &Env, sge: &Sge, mut take: impl FnMut(&[u8])) -> Option<()> {
        let mut room = [0; PAGE_BYTES];
        let mut done = 0;
        while done < sge.length as usize {
            let wanted = (sge.length as usize - done).min(PAGE_BYTES);
            let piece = self.peek_piece(env, sge.address.wrapping_add(done as u64), wanted)?;
            let length = piece.copy_to(&mut room);
            take(&room[..length]);
            done += length;
        }
        Some(())
    }

    /// Returns a number for the byte at `address`, which is the same through every MR that has it.
    pub fn identify(&self, env: &Env, address: u64) -> Option<usize> {
        Some(self.peek_piece(env, address, 1)?.ptr_guard().as_ptr().addr())
    }

    fn peek_piece<'m>(&self, env: &'m Env, address: u64, most: usize) -> Option<VolatileSlice<'m>> {
        let extent = self.buffer.peek_extent(env, self.offset_of(address, most as u64)?)?;
        let length = extent.bytes.min(most);
        let on_device = env.bus.device_memory(extent.address, length);
        on_device.or_else(|| env.bus.memory.piece(extent.address, length, Direction::Read))
    }
}
