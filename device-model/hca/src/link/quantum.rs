//! The packets that a QP sends in one scheduling quantum.
//!
//! A payload is a list of references to the sender's memory, so that the receiver's copy is the
//! only one. The references borrow the sender's [`Env`](crate::Env): no DMA map can change while
//! one exists.

use arrayvec::ArrayVec;
use vhca_abi::{
    ids::QpNumber,
    limits::{MAX_INLINE, MAX_SGE},
};
use vhca_wire::{Headers, Operation, Service};
use vm_memory::{MmapRegion, VolatileSlice};

use super::batch::{Envelope, Packet, PacketBatch};
use crate::bus::PayloadSink;

/// A quantum ends at whichever of these two limits comes first, so that no QP waits long.
const QUANTUM_PACKETS: usize = 32;
const QUANTUM_BYTES: usize = 128 * 1024;
/// The bytes of a quantum while small messages are likely to wait behind it.
const SHORT_QUANTUM_BYTES: usize = 16 * 1024;
/// A packet is at most a page long, so each entry of a gather list gives it at most two pieces.
const PACKET_PIECES: usize = 2 * MAX_SGE as usize;
pub(super) const QUANTUM_PIECES: usize = QUANTUM_PACKETS + PACKET_PIECES;

/// The packets that one QP sends in one scheduling quantum. The QP stops when this is full.
pub struct Quantum<'m> {
    /// The port that they leave by.
    pub port: u8,
    /// The QP that sends them.
    pub qp: QpNumber,
    /// The sender's RAM.
    pub(crate) ram: Option<&'m MmapRegion>,
    /// One envelope for a connection, and one for each datagram.
    envelopes: ArrayVec<Envelope, QUANTUM_PACKETS>,
    packets: ArrayVec<Packet, QUANTUM_PACKETS>,
    pieces: ArrayVec<VolatileSlice<'m>, QUANTUM_PIECES>,
    inline: ArrayVec<u8, { QUANTUM_PACKETS * MAX_INLINE as usize }>,
    used_bytes: usize,
    limit_bytes: usize,
    /// The least that a packet, or a piece of its payload, takes from the quantum.
    least_bytes: usize,
    /// The header bytes that the latest envelope adds to each of its packets.
    outer_bytes: usize,
    wire_bytes: usize,
}

/// Where the pieces that have been attached for the next packet begin.
#[derive(Clone, Copy)]
pub(crate) struct PayloadStart(u32);

impl Default for Quantum<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self {
            port: 0,
            qp: QpNumber(0),
            ram: None,
            envelopes: ArrayVec::new(),
            packets: ArrayVec::new(),
            pieces: ArrayVec::new(),
            inline: ArrayVec::new(),
            used_bytes: 0,
            limit_bytes: QUANTUM_BYTES,
            least_bytes: QUANTUM_BYTES / QUANTUM_PACKETS,
            outer_bytes: 0,
            wire_bytes: 0,
        }
    }
}

impl<'m> Quantum<'m> {
    /// Returns the packets in the order in which they were sent. Those of a connection are one
    /// batch.
    #[inline(always)]
    pub fn batches(&self) -> impl Iterator<Item = PacketBatch<'_>> {
        let Self { envelopes, packets, pieces, inline, wire_bytes, .. } = self;
        envelopes.iter().enumerate().map(move |(index, envelope)| {
            let whole = PacketBatch {
                envelope,
                packets,
                pieces,
                ram: self.ram,
                inline,
                wire_bytes: *wire_bytes,
            };
            if envelopes.len() == 1 { whole } else { whole.only(&packets[index]) }
        })
    }

    /// Makes the quanta from now on short ones.
    #[inline]
    pub fn shorten(&mut self) {
        self.limit_bytes = SHORT_QUANTUM_BYTES;
        self.least_bytes = SHORT_QUANTUM_BYTES / QUANTUM_PACKETS;
    }

    /// Returns whether there is room for another packet. A QP must check this before each one.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.used_bytes < self.limit_bytes
    }

    /// Returns whether the quantum was used but not filled, and asks for no READ longer than a
    /// quantum.
    #[inline]
    pub fn is_small(&self) -> bool {
        let is_long = |packet: &Packet| matches!(packet.operation, Operation::ReadRequest(reth) if reth.length as usize > QUANTUM_BYTES);
        self.has_room() && self.packets.last().is_some_and(|packet| !is_long(packet))
    }

    /// Returns whether at least half of the quantum is left.
    #[inline]
    pub(crate) fn is_half_empty(&self) -> bool {
        self.used_bytes < self.limit_bytes / 2
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.packets.len()
    }

    #[inline]
    pub(crate) fn wire_bytes(&self) -> usize {
        self.wire_bytes
    }

    /// Makes the newest packet ask for an acknowledgement.
    #[inline]
    pub(crate) fn request_ack(&mut self) {
        if let Some(packet) = self.packets.last_mut() {
            packet.ack_request = true;
        }
    }

    /// Begins the payload of the next packet.
    #[inline(always)]
    pub(crate) fn begin_payload(&self) -> PayloadStart {
        PayloadStart(self.pieces.len() as u32)
    }

    /// Adds a packet whose payload is the `length` bytes that have been attached.
    #[inline(always)]
    pub(crate) fn push_gathered(
        &mut self,
        headers: Headers,
        PayloadStart(start): PayloadStart,
        length: u32,
    ) {
        if length == 0 {
            return self.push(headers);
        }
        self.add(&headers, start, self.pieces.len() as u32 - start, length);
    }

    /// Adds up to `most` packets of `length` bytes, with `headers` and consecutive PSNs, for as long as
    /// `attach` gives the next one its payload. Returns how many it has added.
    #[inline(always)]
    pub(crate) fn push_run<E>(
        &mut self,
        headers: &Headers,
        length: u32,
        most: u32,
        mut attach: impl FnMut(&mut Self) -> Result<bool, E>,
    ) -> Result<u32, E> {
        let mut previous: Option<Packet> = None;
        let mut count = 0;
        while count < most && self.has_room() {
            let PayloadStart(start) = self.begin_payload();
            if !attach(self)? {
                break;
            }
            let pieces = self.pieces.len() as u32 - start;
            match &mut previous {
                Some(packet) => {
                    *packet = packet.following(start, pieces);
                    self.packets.push(*packet);
                }
                None => {
                    self.add(headers, start, pieces, length);
                    previous = self.packets.last().copied();
                }
            }
            count += 1;
        }
        let each = self.outer_bytes + headers.transport_bytes(length as usize);
        self.wire_bytes += each * count.saturating_sub(1) as usize;
        Ok(count)
    }

    /// Adds a packet with no payload.
    #[inline(always)]
    pub(crate) fn push(&mut self, headers: Headers) {
        self.used_bytes += self.least_bytes;
        self.add(&headers, 0, 0, 0);
    }

    /// Adds a packet with a copy of `payload`, which is at most a WQE's inline data.
    #[inline(always)]
    pub(crate) fn push_inline(&mut self, headers: Headers, payload: &[u8]) {
        let start = self.inline.len() as u32;
        self.used_bytes += self.least_bytes;
        if self.inline.try_extend_from_slice(payload).is_ok() {
            self.add(&headers, start, 0, payload.len() as u32);
        }
    }

    #[inline(always)]
    fn add(&mut self, headers: &Headers, start: u32, pieces: u32, length: u32) {
        if self.packets.is_empty() || matches!(headers.service, Service::Ud(_)) {
            self.envelopes.push(Envelope::of(headers));
            self.outer_bytes = Headers::outer_bytes(None);
            if headers.grh.is_some() {
                self.measure_envelope();
            }
        }
        self.wire_bytes += self.outer_bytes + headers.transport_bytes(length as usize);
        self.packets.push(Packet::new(headers, start, pieces, length));
    }

    /// This is out of line, so that a loop over packets need not keep the addresses in registers.
    #[inline(never)]
    fn measure_envelope(&mut self) {
        self.outer_bytes =
            Headers::outer_bytes(self.envelopes.last().and_then(|last| last.grh.as_ref()));
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.envelopes.clear();
        self.packets.clear();
        self.pieces.clear();
        self.inline.clear();
        self.used_bytes = 0;
        self.wire_bytes = 0;
    }
}

impl<'m> PayloadSink<'m> for Quantum<'m> {
    #[inline(always)]
    fn attach(&mut self, piece: VolatileSlice<'m>) -> Option<()> {
        self.used_bytes += piece.len().max(self.least_bytes);
        self.pieces.try_push(piece).ok()
    }
}
