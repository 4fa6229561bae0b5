//! The WRs between `ibv_wr_start` and `ibv_wr_complete`.
//!
//! A WR's data and address are set in any order, so it becomes a WQE only when the next one
//! begins or the batch ends. After the first error the rest of the batch is ignored.

use vhca_abi::{
    limits::{MAX_INLINE, MAX_SGE},
    queue::{PostError, SendQueue, SendRequest},
    wqe::Sge,
};

use super::{BadWr, Flaw, Posted};
use crate::sys::memory::Memory;

pub(crate) struct Batch {
    request: Option<SendRequest>,
    data: Data,
    list: [Sge; MAX_SGE as usize],
    inline: [u8; MAX_INLINE as usize],
    outcome: Posted,
    /// The WR of the latest batch's first error.
    pub(crate) bad: BadWr,
}

#[derive(Clone, Copy)]
enum Data {
    List(usize),
    Inline(usize),
}

impl Batch {
    pub(crate) fn new() -> Self {
        Self {
            request: None,
            data: Data::List(0),
            list: Default::default(),
            inline: [0; MAX_INLINE as usize],
            outcome: Ok(()),
            bad: BadWr::default(),
        }
    }

    /// Posts the WR in progress, and begins another, which has `wr_id` and `wr_flags`.
    #[inline]
    pub(crate) fn begin(
        &mut self,
        queue: &mut SendQueue<Memory>,
        request: Posted<SendRequest>,
        (wr_id, wr_flags): (u64, u32),
    ) {
        self.post(queue);
        match request {
            Ok(request) => self.request = Some(request),
            Err(flaw) if self.outcome.is_ok() => {
                self.outcome = Err(flaw);
                self.bad = BadWr { id: Some(wr_id), raw_flags: wr_flags, ..BadWr::default() };
            }
            Err(_) => {}
        }
    }

    /// Changes the WR in progress.
    #[inline]
    pub(crate) fn amend(&mut self, change: impl FnOnce(&mut SendRequest) -> Posted) {
        if let Err(flaw) = self.request.as_mut().map_or(Err(Flaw::NoWr), change) {
            self.fail(flaw, self.data);
        }
    }

    #[inline]
    pub(crate) fn set_list(&mut self, list: &[Sge]) {
        match self.list.get_mut(..list.len()) {
            Some(place) if self.request.is_some() => {
                place.copy_from_slice(list);
                self.data = Data::List(list.len());
            }
            _ => self.fail(PostError::TooManySges.into(), Data::List(list.len())),
        }
    }

    #[inline]
    pub(crate) fn set_inline<'a>(&mut self, mut pieces: impl Iterator<Item = &'a [u8]>) {
        let mut end = 0;
        while let Some(piece) = pieces.next() {
            match self.inline[end..].get_mut(..piece.len()) {
                Some(place) if self.request.is_some() => place.copy_from_slice(piece),
                _ => {
                    let bytes =
                        pieces.map(<[u8]>::len).fold(end + piece.len(), usize::saturating_add);
                    return self.fail(PostError::InlineTooLong.into(), Data::Inline(bytes));
                }
            }
            end += piece.len();
        }
        self.data = Data::Inline(end);
    }

    /// Posts the WR in progress. Returns the batch's first error, and forgets it.
    #[inline]
    pub(crate) fn finish(&mut self, queue: &mut SendQueue<Memory>) -> Posted {
        self.post(queue);
        std::mem::replace(&mut self.outcome, Ok(()))
    }

    #[inline]
    fn post(&mut self, queue: &mut SendQueue<Memory>) {
        let data = std::mem::replace(&mut self.data, Data::List(0));
        if let (Some(request), Ok(())) = (&self.request, self.outcome) {
            let outcome = match data {
                Data::List(entries) => queue.post(request, &self.list[..entries]),
                Data::Inline(end) => {
                    queue.post_inline(request, std::iter::once(&self.inline[..end]))
                }
            };
            if let Err(error) = outcome {
                self.fail(error.into(), data);
            }
        }
        self.request = None;
    }

    /// Notes an error of the WR in progress, unless the batch has had one.
    #[cold]
    fn fail(&mut self, flaw: Flaw, data: Data) {
        if self.outcome.is_ok() {
            self.outcome = Err(self.request.map_or(Flaw::NoWr, |_| flaw));
            let (id, opcode) = self.request.map(|request| (request.id, request.opcode)).unzip();
            self.bad = match data {
                Data::List(sges) => BadWr { id, opcode, sges: sges as i64, ..BadWr::default() },
                Data::Inline(bytes) => {
                    BadWr { id, opcode, inline_bytes: bytes as u64, ..BadWr::default() }
                }
            };
        }
    }
}
