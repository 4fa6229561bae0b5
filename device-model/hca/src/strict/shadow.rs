//! A copy of what the device has put in context memory, by which others' writes are found.

use std::collections::{BTreeMap, btree_map::Entry};

use vhca_abi::{
    command::{ContextKind, LendChunk, ReclaimChunk},
    ids::DmaAddress,
    limits::ICM_CHUNK_BYTES,
};

use super::StrictRule;
use crate::{
    bus::Bus,
    memory::mkey::MkeyContext,
    observe::error_log::Object,
    qp::context::QpContext,
    queues::{cq::CqContext, srq::SrqContext},
};

struct Chunk {
    loan: LendChunk,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct Shadow {
    /// By their addresses.
    chunks: BTreeMap<u64, Chunk>,
    /// The address of each chunk, by its table and number.
    addresses: BTreeMap<(u32, u32), u64>,
}

impl Shadow {
    pub(super) fn lend(&mut self, bus: &Bus, loan: LendChunk) {
        let mut chunk = Chunk { loan, bytes: vec![0; ICM_CHUNK_BYTES] };
        chunk.check(bus, 0, ICM_CHUNK_BYTES);
        self.chunks.insert(loan.address.0, chunk);
        self.addresses.insert((loan.table.0, loan.chunk), loan.address.0);
    }

    pub(super) fn reclaim(&mut self, bus: &Bus, ReclaimChunk { table, chunk }: ReclaimChunk) {
        // A driver may have lent the same memory again as another chunk, which then stays.
        if let Some(address) = self.addresses.remove(&(table.0, chunk))
            && let Entry::Occupied(lent) = self.chunks.entry(address)
            && (lent.get().loan.table, lent.get().loan.chunk) == (table, chunk)
        {
            lent.remove().check(bus, 0, ICM_CHUNK_BYTES);
        }
    }

    /// Checks a context that the device is about to read or write.
    pub(crate) fn check(&mut self, bus: &Bus, address: DmaAddress, length: usize) {
        if let Some((chunk, offset)) = self.find(address, length) {
            chunk.check(bus, offset, length);
        }
    }

    /// Notes a context that the device has written.
    pub(crate) fn write(&mut self, address: DmaAddress, bytes: &[u8]) {
        if let Some((chunk, offset)) = self.find(address, bytes.len()) {
            chunk.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    pub(super) fn check_all(&mut self, bus: &Bus) {
        self.chunks.values_mut().for_each(|chunk| chunk.check(bus, 0, ICM_CHUNK_BYTES));
    }

    fn find(&mut self, address: DmaAddress, length: usize) -> Option<(&mut Chunk, usize)> {
        let (start, chunk) = self.chunks.range_mut(..=address.0).next_back()?;
        let offset = (address.0 - start) as usize;
        (offset <= ICM_CHUNK_BYTES - length).then_some((chunk, offset))
    }
}

impl Chunk {
    /// Reports the first byte that differs, and takes on the others, so that one write is one report.
    fn check(&mut self, bus: &Bus, offset: usize, length: usize) {
        let (known, mut found) = (&mut self.bytes[offset..][..length], vec![0; length]);
        if bus.peek_bytes(self.loan.address.plus(offset as u64), &mut found).is_none()
            || *known == found
        {
            return;
        }
        let place = known.iter().zip(&found).take_while(|(known, found)| known == found).count();
        let (before, after, byte) = (known[place], found[place], offset + place);
        known.copy_from_slice(&found);

        let LendChunk { table, chunk, address } = self.loan;
        let (object, size): (fn(u32) -> Object, _) = match table {
            ContextKind::QP => (Object::Qp, size_of::<QpContext>()),
            ContextKind::CQ => (Object::Cq, size_of::<CqContext>()),
            ContextKind::SRQ => (Object::Srq, size_of::<SrqContext>()),
            _ => (Object::Key, size_of::<MkeyContext>()),
        };
        let number = chunk * (ICM_CHUNK_BYTES / size) as u32 + (byte / size) as u32;
        bus.breach(StrictRule::ContextWritten, object(number), || {
            let chunk = Object::Chunk(table.name().unwrap_or_default(), chunk);
            format!("byte {byte} of {chunk}, at {:#x}, is {after:#04x} where the device expects {before:#04x}", address.plus(byte as u64).0)
        });
    }
}
