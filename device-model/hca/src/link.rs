//! Packets on their way between HCAs.
//!
//! A payload is a list of references to the sender's memory, so that the receiver's copy is the
//! only one. The references borrow the sender's [`Bus`](crate::Bus): no DMA map can change while
//! one exists.

use arrayvec::ArrayVec;
use vhca_abi::{
    ids::{Lid, Psn, QpNumber},
    limits::{MAX_INLINE, MAX_SGE},
};
use vhca_wire::{Bth, Grh, Headers, Lrh, Operation, Service};
use vm_memory::VolatileSlice;

use crate::Payload;

/// One QP's turn on the link ends at whichever of these comes first, so no QP waits long.
const TURN_PACKETS: usize = 32;
const TURN_BYTES: usize = 128 * 1024;
/// The bytes of a turn that others are waiting behind.
const SHORT_TURN_BYTES: usize = 16 * 1024;
/// A packet is at most a page long, so each entry of a gather list gives it at most two pieces.
const PACKET_PIECES: usize = 2 * MAX_SGE as usize;

/// The packets of one QP's turn. This is the link's queue: a sender stops when it is full.
pub struct Burst<'m> {
    /// The port that they leave by.
    pub port: u8,
    /// The QP that sends them.
    pub qp: QpNumber,
    /// One for a connection, and one for each datagram.
    envelopes: ArrayVec<Envelope, TURN_PACKETS>,
    packets: ArrayVec<Packet, TURN_PACKETS>,
    pieces: ArrayVec<VolatileSlice<'m>, { TURN_PACKETS + PACKET_PIECES }>,
    inline: ArrayVec<u8, { TURN_PACKETS * MAX_INLINE as usize }>,
    used_bytes: usize,
    turn_bytes: usize,
    /// What a packet takes from the turn at least. So does each piece of its payload.
    least_bytes: usize,
    /// What the latest envelope adds to each of its packets.
    outer_bytes: usize,
    wire_bytes: usize,
}

/// The part of the headers that all packets of a train have in common.
#[derive(Clone, Copy)]
struct Envelope {
    lrh: Lrh,
    grh: Option<Grh>,
    destination: QpNumber,
    pkey: u16,
    migrated: bool,
}

/// The rest of a packet's headers, and where its payload is.
pub struct Packet {
    psn: Psn,
    solicited: bool,
    ack_request: bool,
    service: Service,
    operation: Operation,
    /// Where its payload begins, in the pieces or in the inline bytes.
    start: u32,
    /// Zero if the payload is inline, or empty.
    pieces: u32,
    length: u32,
}

/// Where the pieces that have been attached for the next packet begin.
#[derive(Clone, Copy)]
pub(crate) struct Attached(u32);

impl Envelope {
    #[inline(always)]
    fn of(headers: &Headers) -> Self {
        let &Headers { lrh, grh, bth: Bth { destination, pkey, migrated, .. }, .. } = headers;
        Self { lrh, grh, destination, pkey, migrated }
    }
}

impl Packet {
    #[inline(always)]
    fn new(headers: &Headers, start: u32, pieces: u32, length: u32) -> Self {
        let &Headers { bth: Bth { psn, solicited, ack_request, .. }, service, operation, .. } =
            headers;
        Self { psn, solicited, ack_request, service, operation, start, pieces, length }
    }
}

impl Default for Burst<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self {
            port: 0,
            qp: QpNumber(0),
            envelopes: ArrayVec::new(),
            packets: ArrayVec::new(),
            pieces: ArrayVec::new(),
            inline: ArrayVec::new(),
            used_bytes: 0,
            turn_bytes: TURN_BYTES,
            least_bytes: TURN_BYTES / TURN_PACKETS,
            outer_bytes: 0,
            wire_bytes: 0,
        }
    }
}

impl<'m> Burst<'m> {
    /// The packets, in the order in which they were sent. Those of a connection are one train.
    #[inline(always)]
    pub fn trains(&self) -> impl Iterator<Item = Train<'_>> {
        let Self { envelopes, packets, pieces, inline, wire_bytes, .. } = self;
        envelopes.iter().enumerate().map(move |(index, envelope)| {
            let whole = Train { envelope, packets, pieces, inline, wire_bytes: *wire_bytes };
            if envelopes.len() == 1 { whole } else { whole.only(&packets[index]) }
        })
    }

    /// Makes the turns from now on short ones.
    #[inline]
    pub fn shorten(&mut self) {
        (self.turn_bytes, self.least_bytes) = (SHORT_TURN_BYTES, SHORT_TURN_BYTES / TURN_PACKETS);
    }

    /// Whether the turn has room for another packet. Check this before each one.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.used_bytes < self.turn_bytes
    }

    /// Whether the turn has packets, was not filled, and asks for no more than would fit one.
    #[inline]
    pub fn is_small(&self) -> bool {
        let is_long = |packet: &Packet| matches!(packet.operation, Operation::ReadRequest(reth) if reth.length as usize > TURN_BYTES);
        self.has_room() && self.packets.last().is_some_and(|packet| !is_long(packet))
    }

    /// Whether at least half of the turn is left.
    #[inline]
    pub(crate) fn is_half_empty(&self) -> bool {
        self.used_bytes < self.turn_bytes / 2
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
    pub(crate) fn begin_payload(&self) -> Attached {
        Attached(self.pieces.len() as u32)
    }

    /// Adds memory to it.
    #[inline(always)]
    pub(crate) fn attach(&mut self, piece: VolatileSlice<'m>) -> Option<()> {
        self.used_bytes += piece.len().max(self.least_bytes);
        self.pieces.try_push(piece).ok()
    }

    /// Adds a packet whose payload is the `length` bytes that have been attached.
    #[inline(always)]
    pub(crate) fn push_attached(
        &mut self,
        headers: Headers,
        Attached(start): Attached,
        length: u32,
    ) {
        if length == 0 {
            return self.push(headers);
        }
        self.add(&headers, start, self.pieces.len() as u32 - start, length);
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

    /// It is out of line, so that a loop over packets need not keep the addresses at hand.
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
        (self.used_bytes, self.wire_bytes) = (0, 0);
    }
}

/// One or more packets that follow each other from one QP to another.
///
/// They have the same LRH, GRH, P_Key, destination QP and transport, so they are routed and
/// admitted together.
#[derive(Clone, Copy)]
pub struct Train<'a> {
    envelope: &'a Envelope,
    packets: &'a [Packet],
    pieces: &'a [VolatileSlice<'a>],
    inline: &'a [u8],
    wire_bytes: usize,
}

impl<'a> Train<'a> {
    /// Hands `carry` a train of one packet that is not from a burst.
    pub fn with_one<T>(headers: Headers, payload: &[u8], carry: impl FnOnce(&Train<'_>) -> T) -> T {
        carry(&Train {
            envelope: &Envelope::of(&headers),
            packets: &[Packet::new(&headers, 0, 0, payload.len() as u32)],
            pieces: &[],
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

    /// Their size on a link.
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
        let (start, length) = (packet.start as usize, packet.length as usize);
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
    pub fn with_nickname(&self, destination: Lid, carry: impl FnOnce(Train<'_>)) {
        let lrh = Lrh { destination, ..self.envelope.lrh };
        carry(Train { envelope: &Envelope { lrh, ..*self.envelope }, ..*self });
    }

    /// Each packet as a train of its own.
    pub fn split(self) -> impl Iterator<Item = Self> {
        self.packets.iter().map(move |packet| self.only(packet))
    }

    #[inline]
    fn only(self, packet: &'a Packet) -> Self {
        let wire_bytes = self.headers(packet).wire_bytes(packet.length as usize);
        Self { packets: std::slice::from_ref(packet), wire_bytes, ..self }
    }
}
