//! A packet batch that waits in a queue, and so outlives its quantum.

use std::{ops::Range, sync::Arc};

use arrayvec::ArrayVec;
use vhca_wire::{Operation, Service};
use vm_memory::{MmapRegion, VolatileMemory};

use super::{
    batch::{Envelope, Packet, PacketBatch},
    quantum::QUANTUM_PIECES,
};
use crate::bus::{AddressSpace, offset_in};

/// Packets up to this size are copied, which costs less than another core's misses on their memory.
const LONGEST_COPIED: usize = 256;

/// Packets with either a copy of their payload, or a lease on the sender's RAM.
///
/// It keeps its allocations from one batch to the next.
#[derive(Default)]
pub struct QueuedBatch {
    envelope: Option<Envelope>,
    packets: Vec<Packet>,
    wire_bytes: usize,
    /// The copied or inline payload. Bytes of earlier batches may follow it.
    bytes: Vec<u8>,
    /// The leased payload, as offsets in `ram`.
    pieces: Vec<Range<usize>>,
    ram: Option<Arc<MmapRegion>>,
}

impl QueuedBatch {
    /// Returns a copy of `batch`.
    pub fn copy_of(batch: &PacketBatch<'_>) -> Self {
        let mut queued = Self::default();
        queued.copy(batch);
        queued
    }

    /// Takes the place of `batch`, whose sender has `memory`. Returns whether it holds a lease, which
    /// the sender's [`Lender`](crate::Lender) must then be able to recall.
    pub fn fill(&mut self, batch: &PacketBatch<'_>, memory: &AddressSpace) -> bool {
        let is_leased = is_worth_a_lease(batch)
            && memory.ram().and_then(|ram| self.lease(batch, ram)).is_some();
        if !is_leased {
            self.copy(batch);
        }
        is_leased
    }

    /// Ends the lease, by copying the payload.
    pub fn end_lease(&mut self) {
        let mut copy = Self::default();
        self.with_batch(|batch| copy.copy(batch));
        *self = copy;
    }

    /// Hands `carry` the packets, if there are any.
    pub fn with_batch(&self, carry: impl FnOnce(&PacketBatch<'_>)) {
        let in_ram =
            |piece: &Range<usize>| self.ram.as_ref()?.get_slice(piece.start, piece.len()).ok();
        let pieces: ArrayVec<_, QUANTUM_PIECES> = self.pieces.iter().filter_map(in_ram).collect();
        let Self { packets, bytes: inline, wire_bytes, .. } = self;
        if let Some(envelope) = &self.envelope {
            carry(&PacketBatch {
                envelope,
                packets,
                pieces: &pieces,
                ram: self.ram.as_deref(),
                inline,
                wire_bytes: *wire_bytes,
            });
        }
    }

    fn copy(&mut self, batch: &PacketBatch<'_>) {
        self.begin(batch);
        let mut end = 0;
        for packet in batch.packets {
            let payload = batch.payload(packet);
            let place = end..end + payload.len();
            end = place.end;
            self.bytes.resize(self.bytes.len().max(end), 0);
            self.packets.push(packet.inline_at(place.start));
            payload.copy_to(&mut self.bytes[place]);
        }
    }

    /// Returns `None` if a piece is not in `ram`, as device memory is not.
    fn lease(&mut self, batch: &PacketBatch<'_>, ram: &Arc<MmapRegion>) -> Option<()> {
        self.begin(batch);
        for piece in batch.pieces {
            let start = offset_in(ram, *piece, piece.len())?;
            self.pieces.push(start..start + piece.len());
        }
        self.packets.extend_from_slice(batch.packets);
        self.bytes.clear();
        self.bytes.extend_from_slice(batch.inline);
        // The count shares a cache line with what every DMA of the sender reads.
        if !self.ram.as_ref().is_some_and(|own| Arc::ptr_eq(own, ram)) {
            self.ram = Some(Arc::clone(ram));
        }
        Some(())
    }

    fn begin(&mut self, batch: &PacketBatch<'_>) {
        self.envelope = Some(*batch.envelope);
        self.wire_bytes = batch.wire_bytes;
        self.packets.clear();
        self.pieces.clear();
    }
}

/// A UC or UD WQE completes with no ACK, so its lease would be recalled at once. The receiver of a
/// SEND with Invalidate recalls its own leases and then reads on, which [`Lender`](crate::Lender)
/// does not allow on a leased batch.
fn is_worth_a_lease(batch: &PacketBatch<'_>) -> bool {
    let invalidates =
        |packet: &Packet| matches!(packet.operation, Operation::Send { invalidate: Some(_), .. });
    batch.longest_payload() > LONGEST_COPIED
        && !matches!(batch.first().service, Service::Uc | Service::Ud(_))
        && !batch.packets.iter().any(invalidates)
}
