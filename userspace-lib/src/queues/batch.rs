//! The WRs between `ibv_wr_start` and `ibv_wr_complete`.
//!
//! A WR's data and address are set in any order, so it becomes a WQE only when the next one
//! begins or the batch ends. After the first error the rest of the batch is ignored.

use vhca_abi::{
    limits::{MAX_INLINE, MAX_SGE},
    queue::{SendQueue, SendRequest},
    wqe::Sge,
};

use crate::sys::{
    ffi::{Errno, Result},
    memory::Memory,
};

pub(crate) struct Batch {
    request: Option<SendRequest>,
    data: Data,
    list: [Sge; MAX_SGE as usize],
    inline: [u8; MAX_INLINE as usize],
    outcome: Result,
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
        }
    }

    /// Posts the WR in progress, and begins another.
    #[inline]
    pub(crate) fn begin(&mut self, queue: &mut SendQueue<Memory>, request: Result<SendRequest>) {
        self.post(queue);
        self.outcome = self.outcome.and(request.map(|request| self.request = Some(request)));
    }

    /// Changes the WR in progress.
    #[inline]
    pub(crate) fn amend(&mut self, change: impl FnOnce(&mut SendRequest) -> Result) {
        self.outcome = self.outcome.and(self.request.as_mut().map_or(Err(Errno::INVALID), change));
    }

    #[inline]
    pub(crate) fn set_list(&mut self, list: &[Sge]) {
        match self.list.get_mut(..list.len()) {
            Some(place) if self.request.is_some() => {
                place.copy_from_slice(list);
                self.data = Data::List(list.len());
            }
            _ => self.fail(),
        }
    }

    #[inline]
    pub(crate) fn set_inline<'a>(&mut self, pieces: impl Iterator<Item = &'a [u8]>) {
        let mut end = 0;
        for piece in pieces {
            match self.inline[end..].get_mut(..piece.len()) {
                Some(place) if self.request.is_some() => place.copy_from_slice(piece),
                _ => return self.fail(),
            }
            end += piece.len();
        }
        self.data = Data::Inline(end);
    }

    /// Posts the WR in progress. Returns the batch's first error, and forgets it.
    #[inline]
    pub(crate) fn finish(&mut self, queue: &mut SendQueue<Memory>) -> Result {
        self.post(queue);
        std::mem::replace(&mut self.outcome, Ok(()))
    }

    #[inline]
    fn post(&mut self, queue: &mut SendQueue<Memory>) {
        let data = std::mem::replace(&mut self.data, Data::List(0));
        if let (Some(request), Ok(())) = (&self.request, self.outcome) {
            self.outcome = match data {
                Data::List(entries) => queue.post(request, &self.list[..entries]),
                Data::Inline(end) => {
                    queue.post_inline(request, std::iter::once(&self.inline[..end]))
                }
            }
            .map_err(Errno::from);
        }
        self.request = None;
    }

    fn fail(&mut self) {
        self.outcome = self.outcome.and(Err(Errno::INVALID));
    }
}
