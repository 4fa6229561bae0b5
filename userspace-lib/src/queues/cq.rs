//! A CQ, and its table of work queues.

use std::sync::{
    atomic::{AtomicU32, Ordering},
    Arc,
};

use vhca_abi::{
    cqe::{CqShape, Cqe},
    doorbell::Doorbell,
    ids::CqNumber,
    queue::{self, Completion, CompletionQueue, PollError, Sources, Uar},
};

use super::{backlog::Backlog, Domain, UserUar};
use crate::sys::{
    ffi::{require, Errno, Result},
    memory::{Memory, Resource},
    spin::{Locking, SpinLock},
};

/// A purge of a CQ up to this size moves the CQEs within the ring. A larger CQ uses its backlog.
const SHORT_RING: usize = 256;

pub(super) type Source = queue::Source<Memory, Arc<AtomicU32>>;

pub(crate) struct UserCq {
    pub(crate) state: SpinLock<PollState>,
    uar: Arc<UserUar>,
    number: CqNumber,
    /// The count of CQEs that the program has taken. It is not in `state`, because programs arm
    /// while they hold that lock.
    consumer: AtomicU32,
    /// This lock keeps an arm from meeting a resize, which restarts the counts.
    counting: SpinLock<()>,
    arrivals: Arc<SpinLock<Arrivals>>,
    domain: Arc<Domain>,
}

pub(crate) struct PollState {
    /// The CQE that `ibv_wc_read_*` read from.
    pub(crate) current: Cqe,
    queue: CompletionQueue<Memory>,
    capacity: usize,
    /// These CQEs come before those in `queue`.
    backlog: Backlog,
    sources: SourceTable,
}

struct SourceTable {
    by_cookie: Vec<Option<Source>>,
    arrivals: Arc<SpinLock<Arrivals>>,
}

/// The work queues that are not yet in the [`SourceTable`]. They have a lock of their own, because
/// programs create QPs during a poll, or beside a poll that takes no lock.
#[derive(Default)]
struct Arrivals {
    sources: Vec<(u32, Source)>,
    free_cookies: Vec<u32>,
    cookies: usize,
    /// An empty table with room for every cookie, so that polling never allocates.
    larger_table: Vec<Option<Source>>,
}

impl SourceTable {
    #[cold]
    fn admit_arrivals(&mut self) {
        self.arrivals.with(|arrivals| {
            if arrivals.cookies > self.by_cookie.capacity() {
                arrivals.larger_table.append(&mut self.by_cookie);
                self.by_cookie = std::mem::take(&mut arrivals.larger_table);
            }
            self.by_cookie.resize_with(arrivals.cookies, || None);
            for (cookie, source) in arrivals.sources.drain(..) {
                self.by_cookie[cookie as usize] = Some(source);
            }
        });
    }
}

impl Sources for SourceTable {
    type Memory = Memory;
    type Counter = Arc<AtomicU32>;
    type Owner = ();

    #[inline(always)]
    fn find(&mut self, cookie: u32) -> Option<(&Source, ())> {
        if !matches!(self.by_cookie.get(cookie as usize), Some(Some(_))) {
            self.admit_arrivals();
        }
        Some((self.by_cookie.get(cookie as usize)?.as_ref()?, ()))
    }

    fn next_cookie(&mut self, first: u32) -> Option<u32> {
        self.admit_arrivals();
        (first < self.by_cookie.len() as u32).then_some(first)
    }
}

impl PollState {
    #[cold]
    #[inline(never)]
    fn poll_backlog(&mut self) -> Option<Completion> {
        std::iter::from_fn(|| self.backlog.pop()).find_map(|cqe| self.sources.complete(cqe))
    }
}

impl UserCq {
    pub(crate) fn new(
        domain: Arc<Domain>,
        uar: Arc<UserUar>,
        locking: Locking,
        memory: Memory,
        shape: CqShape,
        number: CqNumber,
    ) -> Self {
        let arrivals = Arc::new(SpinLock::new(Locking::NEEDED, Arrivals::default()));
        let state = PollState {
            current: Cqe::default(),
            queue: CompletionQueue::new(memory, shape, number),
            capacity: shape.entries() as usize,
            backlog: Backlog::default(),
            sources: SourceTable { by_cookie: Vec::new(), arrivals: Arc::clone(&arrivals) },
        };
        Self {
            state: SpinLock::new(locking, state),
            uar,
            number,
            consumer: AtomicU32::new(0),
            counting: SpinLock::new(Locking::NEEDED, ()),
            arrivals,
            domain,
        }
    }

    /// Takes the oldest completion. `state` must be this CQ's.
    #[inline(always)]
    pub(crate) fn poll(&self, state: &mut PollState) -> Result<Completion> {
        if state.backlog.len() > 0 {
            if let Some(completion) = state.poll_backlog() {
                self.publish(state);
                return Ok(completion);
            }
        }
        match state.queue.poll(&mut state.sources, &*self.uar) {
            Ok(completion) => {
                self.publish(state);
                Ok(completion)
            }
            Err(PollError::Empty) => Err(Errno::EMPTY),
            Err(PollError::DeviceDead) => Err(Errno::IO),
        }
    }

    /// Arming cannot fail, even on a dead device: programs arm first, and then poll for the flushes.
    pub(crate) fn arm(&self, solicited_only: bool) {
        self.counting.with(|()| {
            let consumer = self.consumer.load(Ordering::Relaxed);
            self.uar.ring(Doorbell::arm(self.number, consumer, solicited_only), &[]).ok();
        })
    }

    /// Has `command` move the CQ to the buffer at an address, while nobody polls.
    pub(crate) fn resize(&self, shape: CqShape, command: impl FnOnce(u64) -> Result) -> Result {
        let memory = self.domain.ring_memory(shape.bytes(), Resource::Cq)?;
        let address = memory.address();
        let mut queue = CompletionQueue::new(memory, shape, self.number);
        self.state.with(|state| {
            self.counting.with(|()| {
                require(state.backlog.len() <= shape.entries() as usize, Errno::INVALID)?;
                command(address)?;
                std::mem::swap(&mut state.queue, &mut queue);
                state.capacity = shape.entries() as usize;
                self.publish(state);
                Ok(())
            })
        })
    }

    #[inline]
    fn publish(&self, state: &PollState) {
        let taken = state.queue.consumer().wrapping_sub(state.backlog.len() as u32);
        self.consumer.store(taken, Ordering::Relaxed);
    }
}

/// The number that a work queue's CQEs will carry. It can be reserved and dropped during a poll.
pub(super) struct Cookie {
    cq: Arc<UserCq>,
    pub(super) number: u32,
}

impl Cookie {
    pub(super) fn reserve(cq: &Arc<UserCq>) -> Self {
        let number = cq.arrivals.with(|arrivals| {
            arrivals.free_cookies.pop().unwrap_or_else(|| {
                arrivals.cookies += 1;
                arrivals.larger_table.reserve(arrivals.cookies.next_power_of_two());
                arrivals.cookies as u32 - 1
            })
        });
        Self { cq: Arc::clone(cq), number }
    }

    pub(super) fn attach(self, source: Source) -> Attachment {
        self.cq.arrivals.with(|arrivals| arrivals.sources.push((self.number, source)));
        Attachment(self)
    }
}

impl Drop for Cookie {
    fn drop(&mut self) {
        self.cq.arrivals.with(|arrivals| arrivals.free_cookies.push(self.number));
    }
}

/// A work queue's place in a CQ's table. Dropping it removes that queue's completions.
pub(super) struct Attachment(Cookie);

impl Attachment {
    pub(super) fn purge(&self) {
        let Cookie { cq, number } = &self.0;
        cq.state.with(|state| {
            let PollState { queue, capacity, backlog, sources, .. } = state;
            if *capacity > SHORT_RING {
                // A CQ that nobody polls must still overrun in the end, so the backlog is bounded.
                let room = capacity.saturating_sub(backlog.len());
                std::iter::from_fn(|| queue.pop()).take(room).for_each(|cqe| backlog.push(cqe));
            }
            backlog.purge(*number, |cqe| _ = sources.complete(cqe));
            queue.purge(*number, sources);
            cq.publish(state);
        });
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.purge();
        // A source may hold the last handle to a mapping, so it is dropped outside the lock.
        let _source = self.0.cq.state.with(|state| {
            state.sources.admit_arrivals();
            state.sources.by_cookie[self.0.number as usize].take()
        });
    }
}
