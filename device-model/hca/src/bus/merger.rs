//! Copying the payload of consecutive packets together.

use vm_memory::{MmapRegion, VolatileMemory, VolatileSlice};

use super::payload::{Payload, pair_pieces};

/// Makes one copy of the pieces that follow each other in the RAM of both the sender and the
/// receiver. It is for middle packets, and has copied all of them when it is dropped.
pub(crate) struct Merger<'a> {
    /// The sender's RAM and the receiver's.
    rams: Option<[&'a MmapRegion; 2]>,
    /// The first source and target that wait, and the length with all that follow them.
    first: [VolatileSlice<'a>; 2],
    length: usize,
}

impl<'a> Merger<'a> {
    #[inline]
    pub(crate) fn new(sender: Option<&'a MmapRegion>, receiver: Option<&'a MmapRegion>) -> Self {
        let nothing = VolatileSlice::from(&mut [][..]);
        Self { rams: sender.zip(receiver).map(Into::into), first: [nothing; 2], length: 0 }
    }

    /// Fills `target` with the bytes of `payload` from `offset`, now or later.
    #[inline(always)]
    pub(crate) fn copy(&mut self, payload: Payload<'a>, offset: usize, target: VolatileSlice<'a>) {
        match payload.pieces() {
            Some(&[source]) if offset == 0 => self.add(source, target),
            _ => self.add_each(payload, offset, target),
        }
    }

    #[inline(never)]
    fn add_each(&mut self, payload: Payload<'a>, offset: usize, target: VolatileSlice<'a>) {
        match payload.pieces() {
            Some(pieces) => pair_pieces(pieces, offset, target, |from, to| self.add(from, to)),
            // A run has pieces or plain bytes, and never both, so this passes no copy that waits.
            None => payload.deliver(offset, target, false),
        }
    }

    #[inline(always)]
    fn add(&mut self, source: VolatileSlice<'a>, target: VolatileSlice<'a>) {
        let length = source.len().min(target.len());
        let follows = |piece, first| address(piece) == address(first) + self.length;
        if follows(source, self.first[0])
            && follows(target, self.first[1])
            && self.offsets(self.length + length).is_some()
        {
            self.length += length;
        } else {
            self.flush();
            (self.first, self.length) = ([source, target], length);
        }
    }

    /// Returns where the bytes that wait begin in each RAM, if `length` of them would lie there.
    #[inline(always)]
    fn offsets(&self, length: usize) -> Option<[usize; 2]> {
        let ([from, to], [source, target]) = (self.rams?, self.first);
        Some([offset_in(from, source, length)?, offset_in(to, target, length)?])
    }

    #[inline(always)]
    fn flush(&mut self) {
        let [source, target] = self.first;
        if self.length == source.len().min(target.len()) {
            source.copy_to_volatile_slice(target);
        } else {
            self.copy_merged();
        }
    }

    #[inline(never)]
    fn copy_merged(&self) {
        if let Some(([from, to], [source, target])) = self.rams.zip(self.offsets(self.length))
            && let Ok(source) = from.get_slice(source, self.length)
            && let Ok(target) = to.get_slice(target, self.length)
        {
            source.copy_to_volatile_slice(target);
        }
    }
}

impl Drop for Merger<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}

#[inline(always)]
fn address(piece: VolatileSlice<'_>) -> usize {
    piece.ptr_guard().as_ptr().addr()
}

/// Returns where `piece` begins in `ram`, if the `length` bytes from there lie in it.
#[inline(always)]
pub(crate) fn offset_in(
    ram: &MmapRegion,
    piece: VolatileSlice<'_>,
    length: usize,
) -> Option<usize> {
    let offset = address(piece).wrapping_sub(ram.as_ptr().addr());
    (offset < ram.size() && length <= ram.size() - offset).then_some(offset)
}
