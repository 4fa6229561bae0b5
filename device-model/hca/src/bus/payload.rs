//! A packet's payload, and the one copy that is made of it.

use std::sync::atomic::Ordering;

use vhca_abi::mad::MAD_BYTES;
use vhca_management::Mad;
use vm_memory::{ByteValued, Bytes, VolatileMemory, VolatileSlice};
use zerocopy::FromBytes;

const WORD_BYTES: usize = size_of::<u64>();

/// Collects the references to memory that make up the payload of a packet.
pub(crate) trait PayloadSink<'m> {
    /// Adds a piece to the payload. Returns `None` if there is no room for it.
    fn attach(&mut self, piece: VolatileSlice<'m>) -> Option<()>;
}

/// Either pieces of the sender's memory, or plain bytes.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    source: Source<'a>,
    length: usize,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Pieces(&'a [VolatileSlice<'a>]),
    Bytes(&'a [u8]),
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { source: Source::Bytes(bytes), length: bytes.len() }
    }
}

impl<'a> Payload<'a> {
    /// `length` is that of all the pieces together.
    #[inline]
    pub(crate) fn in_pieces(pieces: &'a [VolatileSlice<'a>], length: usize) -> Self {
        Self { source: Source::Pieces(pieces), length }
    }

    /// Returns the payload's length.
    #[inline]
    pub fn len(&self) -> usize {
        self.length
    }

    /// Returns whether the payload has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// A copy, for a packet that is to be delivered later.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        self.copy_to(&mut bytes);
        bytes
    }

    /// Fills `bytes`, which must have the payload's length.
    pub fn copy_to(self, bytes: &mut [u8]) {
        self.copy(0, bytes.into());
    }

    /// Returns the payload as a MAD, if it has the length of one.
    pub fn to_mad(self) -> Option<Mad> {
        let mut mad = Mad([0; MAD_BYTES]);
        (self.length == MAD_BYTES).then(|| self.copy(0, mad.0.as_mut_slice().into()))?;
        Some(mad)
    }

    /// Fills `target` with the bytes from `offset`.
    #[inline(always)]
    pub(crate) fn deliver(self, offset: usize, target: VolatileSlice<'_>, ends_message: bool) {
        if ends_message { self.copy_last(offset, target) } else { self.copy(offset, target) }
    }

    /// Returns the pieces of the sender's memory, unless the payload is plain bytes.
    #[inline(always)]
    pub(super) fn pieces(self) -> Option<&'a [VolatileSlice<'a>]> {
        match self.source {
            Source::Pieces(pieces) => Some(pieces),
            Source::Bytes(_) => None,
        }
    }

    #[inline(always)]
    fn copy(self, offset: usize, target: VolatileSlice<'_>) {
        match self.source {
            Source::Bytes(bytes) => target.copy_from(bytes.get(offset..).unwrap_or_default()),
            Source::Pieces([piece]) if offset == 0 => piece.copy_to_volatile_slice(target),
            Source::Pieces(pieces) => copy_pieces(pieces, offset, target),
        }
    }

    /// Copies so that the end lands last, which `memcpy` does not promise. Programs poll the end of
    /// a buffer, so an aligned last word also lands in one piece.
    #[inline(always)]
    fn copy_last(self, offset: usize, target: VolatileSlice<'_>) {
        let end = target.ptr_guard().as_ptr().addr() + target.len();
        let stored = match target.len().checked_sub(WORD_BYTES) {
            Some(body) if end.is_multiple_of(WORD_BYTES) => {
                self.copy_start(offset, target, body);
                target.store(self.value_at::<u64>(offset + body), body, Ordering::Release)
            }
            _ => {
                let body = target.len().saturating_sub(1);
                self.copy_start(offset, target, body);
                target.store(self.value_at::<u8>(offset + body), body, Ordering::Release)
            }
        };
        debug_assert!(stored.is_ok(), "the end is aligned and in range");
    }

    #[inline(always)]
    fn copy_start(self, offset: usize, target: VolatileSlice<'_>, length: usize) {
        if length > 0
            && let Ok(start) = target.subslice(0, length)
        {
            self.copy(offset, start);
        }
    }

    /// A few bytes, if possible without a call of `memcpy`.
    #[inline(always)]
    fn value_at<T: ByteValued + FromBytes + Default>(self, offset: usize) -> T {
        match self.source {
            Source::Bytes(bytes) => T::read_from_prefix(bytes.get(offset..).unwrap_or_default())
                .map_or_else(|_| T::default(), |(value, _)| value),
            Source::Pieces(pieces) => match pieces.first().map(|piece| piece.get_ref(offset)) {
                Some(Ok(value)) => value.load(),
                _ => {
                    let mut value = T::default();
                    copy_pieces(pieces, offset, value.as_mut_slice().into());
                    value
                }
            },
        }
    }
}

fn copy_pieces(pieces: &[VolatileSlice<'_>], skip: usize, target: VolatileSlice<'_>) {
    pair_pieces(pieces, skip, target, |source, target| source.copy_to_volatile_slice(target));
}

/// Hands `copy` each piece from the byte `skip` on, with what is left of `target`, until that is full.
#[inline(always)]
pub(super) fn pair_pieces<'s, 't>(
    pieces: &[VolatileSlice<'s>],
    mut skip: usize,
    mut target: VolatileSlice<'t>,
    mut copy: impl FnMut(VolatileSlice<'s>, VolatileSlice<'t>),
) {
    for piece in pieces {
        let Ok(source) = piece.offset(skip) else {
            skip -= piece.len();
            continue;
        };
        copy(source, target);
        match target.offset(source.len()) {
            Ok(unfilled) if !unfilled.is_empty() => (target, skip) = (unfilled, 0),
            _ => return,
        }
    }
}

/// A buffer takes a copy of each piece, and shrinks to what is still to be filled.
impl<'m> PayloadSink<'m> for &mut [u8] {
    fn attach(&mut self, piece: VolatileSlice<'m>) -> Option<()> {
        piece.copy_to(self.split_off_mut(..piece.len())?);
        Some(())
    }
}
