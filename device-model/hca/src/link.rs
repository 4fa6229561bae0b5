//! Packets on their way between HCAs.
//!
//! A payload is a list of references to the sender's memory, so that the receiver's copy is the
//! only one. The references borrow the sender's [`Bus`](crate::Bus): no DMA map can change while
//! one exists.

use std::{ops::Range, sync::atomic::Ordering};

use arrayvec::ArrayVec;
use vhca_abi::{
    limits::{MAX_INLINE, MAX_SGE},
    mad::MAD_BYTES,
};
use vhca_management::Mad;
use vhca_wire::Headers;
use vm_memory::{Bytes, VolatileSlice};

/// One QP's turn on the link ends at whichever of these comes first, so no QP waits long.
const TURN_PACKETS: usize = 32;
const TURN_BYTES: usize = 64 * 1024;
/// A packet is at most a page long, so each entry of a gather list gives it at most two pieces.
const PACKET_PIECES: usize = 2 * MAX_SGE as usize;

/// The packets of one QP's turn. This is the link's queue: a sender stops when it is full.
#[derive(Default)]
pub struct Burst<'m> {
    /// The port that they leave by.
    pub port: u8,
    packets: ArrayVec<(Headers, Source), TURN_PACKETS>,
    pieces: ArrayVec<VolatileSlice<'m>, { 3 * PACKET_PIECES }>,
    inline: ArrayVec<u8, 4096>,
    /// The pieces before this belong to finished packets.
    sealed_pieces: usize,
    referenced_bytes: usize,
}

enum Source {
    Pieces(Range<usize>, usize),
    Inline(Range<usize>),
}

impl<'m> Burst<'m> {
    /// The packets, in the order in which they were sent.
    #[inline]
    pub fn packets(&self) -> impl Iterator<Item = (&Headers, Payload<'_>)> {
        self.packets.iter().map(|(headers, source)| match source {
            Source::Inline(range) => (headers, Payload::from(&self.inline[range.clone()])),
            Source::Pieces(range, length) => (
                headers,
                Payload {
                    pieces: &self.pieces[range.clone()],
                    bytes: &[],
                    skip: 0,
                    length: *length,
                },
            ),
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.packets.len()
    }

    /// Whether at least half of the turn is left.
    #[inline]
    pub(crate) fn is_half_empty(&self) -> bool {
        self.packets.len() < TURN_PACKETS / 2
            && self.referenced_bytes < TURN_BYTES / 2
            && self.pieces.len() < PACKET_PIECES
    }

    /// Makes the newest packet ask for an acknowledgement.
    #[inline]
    pub(crate) fn request_ack(&mut self) {
        if let Some((headers, _)) = self.packets.last_mut() {
            headers.bth.ack_request = true;
        }
    }

    /// Whether any packet would fit. Check this before each one.
    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        !self.packets.is_full()
            && self.referenced_bytes < TURN_BYTES
            && self.pieces.remaining_capacity() >= PACKET_PIECES
            && self.inline.remaining_capacity() >= MAX_INLINE as usize
    }

    /// Adds memory to the payload of the next packet.
    #[inline]
    pub(crate) fn attach(&mut self, piece: VolatileSlice<'m>) -> Option<()> {
        self.pieces.try_push(piece).ok()
    }

    /// Drops what has been attached for the next packet.
    pub(crate) fn detach(&mut self) {
        self.pieces.truncate(self.sealed_pieces);
    }

    /// Adds a packet with the memory attached since the last one.
    #[inline]
    pub(crate) fn push(&mut self, headers: Headers) {
        let range = self.sealed_pieces..self.pieces.len();
        let length = self.pieces[range.clone()].iter().map(VolatileSlice::len).sum();
        self.sealed_pieces = range.end;
        self.referenced_bytes += length;
        self.packets.push((headers, Source::Pieces(range, length)));
    }

    /// Adds a packet with a copy of `payload`, which is at most a WQE's inline data.
    #[inline]
    pub(crate) fn push_inline(&mut self, headers: Headers, payload: &[u8]) {
        let start = self.inline.len();
        if self.inline.try_extend_from_slice(payload).is_ok() {
            self.packets.push((headers, Source::Inline(start..self.inline.len())));
        }
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.packets.clear();
        self.pieces.clear();
        self.inline.clear();
        (self.sealed_pieces, self.referenced_bytes) = (0, 0);
    }
}

/// What is left to read of a packet's payload: either pieces of guest memory, or plain bytes.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    pieces: &'a [VolatileSlice<'a>],
    bytes: &'a [u8],
    /// The bytes already read from the first piece.
    skip: usize,
    length: usize,
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { pieces: &[], bytes, skip: 0, length: bytes.len() }
    }
}

impl Payload<'_> {
    /// Its length.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// A copy, for a packet that is to be delivered later.
    pub fn to_vec(mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        self.copy_next(bytes.as_mut_slice().into());
        bytes
    }

    /// The MAD that it holds, if it has the length of one.
    pub fn to_mad(mut self) -> Option<Mad> {
        let mut mad = Mad([0; MAD_BYTES]);
        (self.length == MAD_BYTES).then(|| self.copy_next(mad.0.as_mut_slice().into()))?;
        Some(mad)
    }

    /// Fills `target` with the next bytes.
    #[inline]
    pub(crate) fn copy_next(&mut self, mut target: VolatileSlice<'_>) {
        self.length = self.length.saturating_sub(target.len());
        if let Some((bytes, rest)) = self.bytes.split_at_checked(target.len()) {
            target.copy_from(bytes);
            self.bytes = rest;
            return;
        }
        while let Some((piece, rest)) = self.pieces.split_first()
            && let Ok(source) = piece.offset(self.skip)
        {
            source.copy_to_volatile_slice(target);
            if source.len() > target.len() {
                self.skip += target.len();
                return;
            }
            (self.pieces, self.skip) = (rest, 0);
            match target.offset(source.len()) {
                Ok(unfilled) if !unfilled.is_empty() => target = unfilled,
                _ => return,
            }
        }
    }

    /// Like [`Payload::copy_next`], but the end lands last, which `memcpy` does not promise.
    /// Programs poll the end of a buffer, so an aligned last word also lands in one piece.
    #[inline]
    pub(crate) fn copy_last(&mut self, target: VolatileSlice<'_>) {
        let end = target.ptr_guard().as_ptr().addr() + target.len();
        let whole_word = target.len() >= size_of::<u64>() && end.is_multiple_of(size_of::<u64>());
        let tail_bytes = if whole_word { size_of::<u64>() } else { 1 };
        let Ok((body, tail)) = target.split_at(target.len().saturating_sub(tail_bytes)) else {
            return;
        };
        if !body.is_empty() {
            self.copy_next(body);
        }
        let mut word = [0; size_of::<u64>()];
        self.copy_next((&mut word[..tail_bytes]).into());
        let stored = if whole_word {
            tail.store(u64::from_ne_bytes(word), 0, Ordering::Release)
        } else {
            tail.store(word[0], 0, Ordering::Release)
        };
        debug_assert!(stored.is_ok(), "the tail is aligned and in range");
    }
}
