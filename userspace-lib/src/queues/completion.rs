//! A CQ, and the queues that complete to it.

use std::sync::{
    atomic::{AtomicU32, Ordering},
    Arc,
};

use vhca_abi::{
    cqe::{CqShape, Cqe, CqeFlags},
    doorbell::Doorbell,
    ids::CqNumber,
    ring::{CompletionRing, WorkLog},
};

use super::{backlog::Backlog, shared::Freed, Domain, Doorbells};
use crate::{
    ffi::{require, Errno, Result},
    memory::{Memory, Resource},
    spin::{Locking, SpinLock},
};

/// A purge of a CQ up to this size moves the CQEs within the ring. A larger CQ uses its backlog.
const SHORT_RING: usize = 256;

pub(crate) struct CompletionQueue {
    pub(crate) state: SpinLock<Completions>,
    doorbells: Arc<Doorbells>,
    number: CqNumber,
    /// The count of CQEs that the program has taken. It is not in `state`, since programs arm while they hold the lock for polling.
    consumer: AtomicU32,
    /// Held to arm, and while a resize makes the counts begin again.
    counting: SpinLock<()>,
    /// It has its own lock, since programs create QPs during a poll, or beside one that takes no lock.
    arrivals: SpinLock<Arrivals>,
    domain: Arc<Domain>,
}

pub(crate) struct Completions {
    /// The entry that was taken last.
    pub(crate) current: Cqe,
    ring: CompletionRing<Memory>,
    capacity: usize,
    /// These come before the CQEs in the ring.
    backlog: Backlog,
    /// By the tag that their CQEs carry.
    sources: Vec<Option<Source>>,
    /// The source that was last flushed.
    flushing: usize,
}

/// The queues that have been attached, and that polling has not yet met.
#[derive(Default)]
struct Arrivals {
    sources: Vec<(u32, Source)>,
    free_tags: Vec<u32>,
    tags: usize,
    /// An empty table with room for every tag, so that polling never allocates.
    larger_table: Vec<Option<Source>>,
}

/// A queue that completes to a CQ.
pub(crate) enum Source {
    Log(WorkLog<Memory>),
    Shared(Arc<Freed>),
    /// A list of tags, with the count of those that are known to have matched.
    Tags(Arc<AtomicU32>),
}

impl Source {
    /// Frees the request that `cqe` names, and returns its id.
    #[inline]
    fn complete(&self, cqe: &Cqe) -> u64 {
        match self {
            Self::Log(log) => log.complete(cqe.wqe_index),
            Self::Shared(freed) => {
                freed.advance(cqe.wqe_index);
                cqe.id
            }
            Self::Tags(matched) => {
                matched.fetch_add(cqe.flags.contains(CqeFlags::MATCHED).into(), Ordering::Relaxed);
                cqe.id
            }
        }
    }
}

impl CompletionQueue {
    pub(crate) fn new(
        domain: Arc<Domain>,
        doorbells: Arc<Doorbells>,
        locking: Locking,
        memory: Memory,
        shape: CqShape,
        number: CqNumber,
    ) -> Self {
        let state = Completions {
            current: Cqe::default(),
            ring: CompletionRing::new(memory, shape, number),
            capacity: shape.entries() as usize,
            backlog: Backlog::default(),
            sources: Vec::new(),
            flushing: 0,
        };
        Self {
            state: SpinLock::new(locking, state),
            doorbells,
            number,
            consumer: AtomicU32::new(0),
            counting: SpinLock::new(Locking::NEEDED, ()),
            arrivals: SpinLock::new(Locking::NEEDED, Arrivals::default()),
            domain,
        }
    }

    /// Takes the oldest completion from this CQ's `state`, with its request's id.
    #[inline]
    pub(crate) fn next(&self, state: &mut Completions) -> Result<(u64, Cqe)> {
        match self.pop(state) {
            Some(completion) => Ok(completion),
            None if self.doorbells.check_alive().is_ok() => Err(Errno::EMPTY),
            None => self.flush(state),
        }
    }

    #[inline]
    fn pop(&self, state: &mut Completions) -> Option<(u64, Cqe)> {
        if state.backlog.len() > 0 {
            if let Some(completion) = self.pop_backlog(state) {
                return Some(completion);
            }
        }
        self.pop_from(state, |state| state.ring.pop())
    }

    #[cold]
    #[inline(never)]
    fn pop_backlog(&self, state: &mut Completions) -> Option<(u64, Cqe)> {
        self.pop_from(state, |state| state.backlog.pop())
    }

    #[inline]
    fn pop_from(
        &self,
        state: &mut Completions,
        take: impl Fn(&mut Completions) -> Option<Cqe>,
    ) -> Option<(u64, Cqe)> {
        loop {
            let cqe = take(state)?;
            self.publish(state);
            for _ in 0..2 {
                match state.sources.get(cqe.tag as usize) {
                    Some(Some(source)) => return Some((source.complete(&cqe), cqe)),
                    _ => self.admit_arrivals(state),
                }
            }
        }
    }

    /// Completes a request in place of a dead device. With none left it fails, so that a program
    /// does not poll for ever.
    #[cold]
    fn flush(&self, state: &mut Completions) -> Result<(u64, Cqe)> {
        // The device may have written one more entry before it died.
        if let Some(completion) = self.pop(state) {
            return Ok(completion);
        }
        self.admit_arrivals(state);
        for tag in (state.flushing..state.sources.len()).chain(0..state.flushing) {
            let Some(Source::Log(log)) = &state.sources[tag] else { continue };
            if let Some(cqe) = log.flushed() {
                state.flushing = tag;
                return Ok((log.complete(cqe.wqe_index), cqe));
            }
        }
        Err(Errno::IO)
    }

    /// It succeeds on a dead device too: programs arm before they poll, and have flushes to get.
    pub(crate) fn arm(&self, solicited_only: bool) -> Result {
        self.counting.with(|()| {
            let consumer = self.consumer.load(Ordering::Relaxed);
            self.doorbells.ring(Doorbell::arm(self.number, consumer, solicited_only)).or(Ok(()))
        })
    }

    /// Has `command` move the CQ to the buffer at an address, while nobody polls.
    pub(crate) fn resize(&self, shape: CqShape, command: impl FnOnce(u64) -> Result) -> Result {
        let memory = self.domain.ring_memory(shape.bytes(), Resource::Cq)?;
        let (address, mut ring) =
            (memory.address(), CompletionRing::new(memory, shape, self.number));
        self.state.with(|state| {
            self.counting.with(|()| {
                require(state.backlog.len() <= shape.entries() as usize, Errno::INVALID)?;
                command(address)?;
                std::mem::swap(&mut state.ring, &mut ring);
                state.capacity = shape.entries() as usize;
                self.publish(state);
                Ok(())
            })
        })
    }

    #[cold]
    fn admit_arrivals(&self, state: &mut Completions) {
        self.arrivals.with(|arrivals| {
            if arrivals.tags > state.sources.capacity() {
                arrivals.larger_table.append(&mut state.sources);
                state.sources = std::mem::take(&mut arrivals.larger_table);
            }
            state.sources.resize_with(arrivals.tags, || None);
            for (tag, source) in arrivals.sources.drain(..) {
                state.sources[tag as usize] = Some(source);
            }
        });
    }

    #[inline]
    fn publish(&self, state: &Completions) {
        let taken = state.ring.consumer().wrapping_sub(state.backlog.len() as u32);
        self.consumer.store(taken, Ordering::Relaxed);
    }
}

/// The number that a queue's CQEs will carry. It can be taken and dropped during a poll.
pub(crate) struct Tag {
    cq: Arc<CompletionQueue>,
    pub(crate) number: u32,
}

impl Tag {
    pub(crate) fn reserve(cq: &Arc<CompletionQueue>) -> Self {
        let number = cq.arrivals.with(|arrivals| {
            arrivals.free_tags.pop().unwrap_or_else(|| {
                arrivals.tags += 1;
                arrivals.larger_table.reserve(arrivals.tags.next_power_of_two());
                arrivals.tags as u32 - 1
            })
        });
        Self { cq: Arc::clone(cq), number }
    }

    pub(crate) fn attach(self, source: Source) -> Attachment {
        self.cq.arrivals.with(|arrivals| arrivals.sources.push((self.number, source)));
        Attachment(self)
    }
}

impl Drop for Tag {
    fn drop(&mut self) {
        self.cq.arrivals.with(|arrivals| arrivals.free_tags.push(self.number));
    }
}

/// A queue's place in a CQ. Dropping it removes that queue's completions.
pub(crate) struct Attachment(Tag);

impl Attachment {
    pub(super) fn purge(&self) {
        let Tag { cq, number } = &self.0;
        cq.state.with(|state| {
            cq.admit_arrivals(state);
            let Completions { ring, capacity, backlog, sources, .. } = state;
            let source = sources[*number as usize].as_ref();
            // An SRQ outlives the QP, and must get the places of these receives back.
            let removed = |cqe: &Cqe| _ = source.map(|source| source.complete(cqe));
            if *capacity > SHORT_RING {
                // A CQ that nobody polls must still overrun in the end, so the backlog is bounded.
                let room = capacity.saturating_sub(backlog.len());
                std::iter::from_fn(|| ring.pop()).take(room).for_each(|cqe| backlog.push(cqe));
            }
            backlog.purge(*number, removed);
            ring.purge(*number, removed);
            cq.publish(state);
        });
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.purge();
        // A log may hold the last handle to a mapping, so it is dropped outside the lock.
        let _source = self.0.cq.state.with(|state| state.sources[self.0.number as usize].take());
    }
}
