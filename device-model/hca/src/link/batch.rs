//! Packet batches: how packets travel from one HCA to another.

use vhca_abi::ids::{Lid, Psn, QpNumber};
use vhca_wire::{Bth, Grh, Headers, Lrh, Operation, Service};
use vm_memory::{MmapRegion, VolatileSlice};

use crate::bus::Payload;

/// The headers that all packets of a batch have in common.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    lrh: Lrh,
    pub(super) grh: Option<Grh>,
    destination: QpNumber,
    pkey: u16,
    migrated: bool,
}

/// The rest of a packet's headers, and where its payload is.
#[derive(Clone, Copy)]
pub struct Packet {
    psn: Psn,
    solicited: bool,
    pub(super) ack_request: bool,
    service: Service,
    pub(super) operation: Operation,
    /// Where the payload begins, in the pieces or in the inline bytes.
    start: u32,
    /// Zero if the payload is inline, or empty.
    pieces: u32,
    length: u32,
}

impl Envelope {
    #[inline(always)]
    pub(super) fn of(headers: &Headers) -> Self {
        let &Headers { lrh, grh, bth: Bth { destination, pkey, migrated, .. }, .. } = headers;
        Self { lrh, grh, destination, pkey, migrated }
    }
}

impl Packet {
    #[inline(always)]
    pub(crate) fn payload_bytes(&self) -> u32 {
        self.length
    }

    /// Returns the next packet of a run, which differs only in its PSN and its pieces.
    #[inline(always)]
    pub(super) fn following(self, start: u32, pieces: u32) -> Self {
        Self { psn: self.psn.plus(1), start, pieces, ..self }
    }

    /// Returns the same packet with its payload at `start` in the inline bytes.
    pub(super) fn inline_at(self, start: usize) -> Self {
        Self { start: start as u32, pieces: 0, ..self }
    }

    #[inline(always)]
    pub(super) fn new(headers: &Headers, start: u32, pieces: u32, length: u32) -> Self {
        let &Headers { bth: Bth { psn, solicited, ack_request, .. }, service, operation, .. } =
            headers;
        Self { psn, solicited, ack_request, service, operation, start, pieces, length }
    }
}

/// One or more consecutive packets from one QP to another.
///
/// The packets have the same LRH, GRH, P_Key, destination QP and transport service, so they are
/// routed and admitted together.
#[derive(Clone, Copy)]
pub struct PacketBatch<'a> {
    pub(super) envelope: &'a Envelope,
    pub(super) packets: &'a [Packet],
    pub(super) pieces: &'a [VolatileSlice<'a>],
    /// The sender's RAM, in which most pieces lie.
    pub(crate) ram: Option<&'a MmapRegion>,
    pub(super) inline: &'a [u8],
    pub(super) wire_bytes: usize,
}

impl<'a> PacketBatch<'a> {
    /// Hands `carry` a batch of one packet, which is not from a quantum.
    pub fn with_one<T>(
        headers: Headers,
        payload: &[u8],
        carry: impl FnOnce(&PacketBatch<'_>) -> T,
    ) -> T {
        carry(&PacketBatch {
            envelope: &Envelope::of(&headers),
            packets: &[Packet::new(&headers, 0, 0, payload.len() as u32)],
            pieces: &[],
            ram: None,
            inline: payload,
            wire_bytes: headers.wire_bytes(payload.len()),
        })
    }

    /// The packets, of which there is at least one.
    #[inline(always)]
    pub fn packets(&self) -> &'a [Packet] {
        self.packets
    }

    /// The number of packets.
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.packets.len()
    }

    /// Returns the size of all the packets on a link.
    #[inline(always)]
    pub fn wire_bytes(&self) -> usize {
        self.wire_bytes
    }

    /// The headers of the first packet.
    #[inline(always)]
    pub fn first(&self) -> Headers {
        self.headers(&self.packets[0])
    }

    /// The headers of one of its packets.
    #[inline(always)]
    pub fn headers(&self, packet: &Packet) -> Headers {
        let &Envelope { lrh, grh, destination, pkey, migrated } = self.envelope;
        let &Packet { psn, solicited, ack_request, service, operation, .. } = packet;
        Headers {
            lrh,
            grh,
            bth: Bth { destination, psn, pkey, migrated, solicited, ack_request },
            service,
            operation,
        }
    }

    /// The payload of one of its packets.
    #[inline(always)]
    pub fn payload(&self, packet: &Packet) -> Payload<'a> {
        let start = packet.start as usize;
        let length = packet.length as usize;
        match packet.pieces as usize {
            0 => Payload::from(&self.inline[start..start + length]),
            count => Payload::in_pieces(&self.pieces[start..start + count], length),
        }
    }

    /// The payload bytes of its longest packet.
    pub fn longest_payload(&self) -> usize {
        self.packets.iter().map(|packet| packet.length as usize).max().unwrap_or(0)
    }

    /// Hands `carry` the same packets, routed to the Ethernet port with this nickname.
    pub fn with_nickname(&self, destination: Lid, carry: impl FnOnce(PacketBatch<'_>)) {
        let lrh = Lrh { destination, ..self.envelope.lrh };
        carry(PacketBatch { envelope: &Envelope { lrh, ..*self.envelope }, ..*self });
    }

    /// Hands `carry` the same packets, with the LRH and the GRH of `route`.
    pub fn with_route(&self, route: &Headers, carry: impl FnOnce(PacketBatch<'_>)) {
        let envelope = &Envelope { lrh: route.lrh, grh: route.grh, ..*self.envelope };
        carry(PacketBatch { envelope, ..*self });
    }

    /// Returns each packet as a batch of its own.
    pub fn split(self) -> impl Iterator<Item = Self> {
        self.packets.iter().map(move |packet| self.only(packet))
    }

    #[inline]
    pub(super) fn only(self, packet: &'a Packet) -> Self {
        let wire_bytes = self.headers(packet).wire_bytes(packet.length as usize);
        Self { packets: std::slice::from_ref(packet), wire_bytes, ..self }
    }
}
