//! A copy of what the device has put in ICM, by which others' writes are found.

use std::collections::{BTreeMap, btree_map::Entry};

use vhca_abi::{
    command::{ContextKind, LendChunk, ReclaimChunk},
    ids::DmaAddress,
    limits::ICM_CHUNK_BYTES,
};

use crate::{
    memory::MkeyContext,
    observe::{Object, StrictRule, View},
    queues::{CqContext, SrqContext},
    transport::QpContext,
};

struct Chunk {
    command: LendChunk,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct ShadowIcm {
    /// The chunks by their addresses.
    chunks: BTreeMap<u64, Chunk>,
    /// The address of each chunk, by its table and number.
    addresses: BTreeMap<(u32, u32), u64>,
}

impl ShadowIcm {
    pub(super) fn map(&mut self, view: &View<'_>, command: LendChunk) {
        let mut chunk = Chunk { command, bytes: vec![0; ICM_CHUNK_BYTES] };
        chunk.check(view, 0, ICM_CHUNK_BYTES);
        self.chunks.insert(command.address.0, chunk);
        self.addresses.insert((command.table.0, command.chunk), command.address.0);
    }

    pub(super) fn unmap(&mut self, view: &View<'_>, ReclaimChunk { table, chunk }: ReclaimChunk) {
        // A driver may have mapped the same memory again as another chunk, which then stays.
        if let Some(address) = self.addresses.remove(&(table.0, chunk))
            && let Entry::Occupied(mapped) = self.chunks.entry(address)
            && (mapped.get().command.table, mapped.get().command.chunk) == (table, chunk)
        {
            mapped.remove().check(view, 0, ICM_CHUNK_BYTES);
        }
    }

    /// Checks a context that the device is about to read or write.
    pub(super) fn check(&mut self, view: &View<'_>, address: DmaAddress, length: usize) {
        if let Some((chunk, offset)) = self.find(address, length) {
            chunk.check(view, offset, length);
        }
    }

    /// Checks a context that the device is about to overwrite with `bytes`, and notes those.
    pub(super) fn write(&mut self, view: &View<'_>, address: DmaAddress, bytes: &[u8]) {
        if let Some((chunk, offset)) = self.find(address, bytes.len()) {
            chunk.check(view, offset, bytes.len());
            chunk.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    pub(super) fn check_all(&mut self, view: &View<'_>) {
        self.chunks.values_mut().for_each(|chunk| chunk.check(view, 0, ICM_CHUNK_BYTES));
    }

    fn find(&mut self, address: DmaAddress, length: usize) -> Option<(&mut Chunk, usize)> {
        let (start, chunk) = self.chunks.range_mut(..=address.0).next_back()?;
        let offset = (address.0 - start) as usize;
        (offset <= ICM_CHUNK_BYTES - length).then_some((chunk, offset))
    }
}

impl Chunk {
    /// Reports the first byte that differs, and updates the copy, so that one write is one report.
    fn check(&mut self, view: &View<'_>, offset: usize, length: usize) {
        let known = &mut self.bytes[offset..][..length];
        let mut found = vec![0; length];
        if view.memory.peek_bytes(self.command.address.plus(offset as u64), &mut found).is_none()
            || *known == found
        {
            return;
        }
        let place = known.iter().zip(&found).take_while(|(known, found)| known == found).count();
        let before = known[place];
        let after = found[place];
        let byte = offset + place;
        known.copy_from_slice(&found);

        let LendChunk { table, chunk, address } = self.command;
        let (object, size): (fn(u32) -> Object, _) = match table {
            ContextKind::QP => (Object::Qp, size_of::<QpContext>()),
            ContextKind::CQ => (Object::Cq, size_of::<CqContext>()),
            ContextKind::SRQ => (Object::Srq, size_of::<SrqContext>()),
            _ => (Object::Mkey, size_of::<MkeyContext>()),
        };
        let number = chunk * (ICM_CHUNK_BYTES / size) as u32 + (byte / size) as u32;
        let chunk = Object::IcmChunk(table.name().unwrap_or_default(), chunk);
        let text = format!(
            "byte {byte} of {chunk}, at {:#x}, is {after:#04x} where the device expects {before:#04x}",
            address.plus(byte as u64).0
        );
        view.log.add_breach(StrictRule::ContextWritten, object(number), text);
    }
}
