//! A CQ, and its table of work queues.

use std::sync::{
    atomic::{AtomicBool, AtomicU32, Ordering},
    Arc,
};

use vhca_abi::{
    annotation::Diagnostics,
    cqe::{CqShape, Cqe},
    doorbell::Doorbell,
    ids::CqNumber,
    queue::{self, Completion, CompletionQueue, PollError, Sources, Uar},
};

use super::{backlog::Backlog, late_arm::LateArm, Domain};
use crate::{
    annotate::{note_wait, wait_until},
    sys::{
        ffi::{Errno, Result},
        memory::{Memory, Resource},
        refusal::{ensure, Outcome},
        spin::{Locking, SpinLock},
    },
    uar::UserUar,
};

/// A purge of a CQ up to this size moves the CQEs within the ring. A larger CQ uses its backlog.
const SHORT_RING: usize = 256;

pub(super) type Source = queue::Source<Memory, Arc<AtomicU32>>;

pub(crate) struct UserCq {
    pub(crate) state: SpinLock<PollState>,
    uar: Arc<UserUar>,
    pub(crate) number: CqNumber,
    /// The count of completion events that the program has got.
    pub(crate) events: AtomicU32,
    /// Whether a poll has failed.
    pub(crate) has_failed: AtomicBool,
    is_checked: bool,
    late_arm: Option<LateArm>,
    /// The count of CQEs that the program has taken. It is not in `state`, because programs arm
    /// while they hold that lock.
    consumer: AtomicU32,
    /// A view of the ring that takes no CQE. Its lock keeps an arm from meeting a resize, which
    /// restarts the counts.
    counting: SpinLock<CompletionQueue<Memory>>,
    arrivals: Arc<SpinLock<Arrivals>>,
    domain: Arc<Domain>,
}

/// What a new CQ uses.
pub(crate) struct CqParts {
    pub(crate) domain: Arc<Domain>,
    pub(crate) uar: Arc<UserUar>,
    pub(crate) locking: Locking,
    pub(crate) memory: Memory,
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
        CqParts { domain, uar, locking, memory }: CqParts,
        shape: CqShape,
        number: CqNumber,
    ) -> Self {
        let arrivals = Arc::new(SpinLock::new(Locking::NEEDED, Arrivals::default()));
        let state = PollState {
            current: Cqe::default(),
            queue: CompletionQueue::new(memory.clone(), shape, number),
            capacity: shape.entries() as usize,
            backlog: Backlog::default(),
            sources: SourceTable { by_cookie: Vec::new(), arrivals: Arc::clone(&arrivals) },
        };
        let asks_for = |diagnostics| uar.diagnostics().contains(diagnostics);
        Self {
            state: SpinLock::new(locking, state),
            is_checked: asks_for(Diagnostics::CHECK),
            late_arm: asks_for(Diagnostics::LATE_ARM).then(|| LateArm::new(uar.seed(), number)),
            uar,
            number,
            events: AtomicU32::new(0),
            has_failed: AtomicBool::new(false),
            consumer: AtomicU32::new(0),
            counting: SpinLock::new(Locking::NEEDED, CompletionQueue::new(memory, shape, number)),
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

    /// Tells a checker that this thread has found nothing to poll, or has armed the CQ.
    #[inline(always)]
    pub(crate) fn note_wait(&self) {
        if self.is_checked {
            note_wait();
        }
    }

    /// Arming cannot fail, even on a dead device: programs arm first, and then poll for the flushes.
    pub(crate) fn arm(&self, solicited_only: bool) {
        self.note_wait();
        let consumer = || self.consumer.load(Ordering::Relaxed);
        if let Some(late_arm) = &self.late_arm {
            wait_until(late_arm.next_wait(), || {
                self.counting.with(|ring| ring.written_from(consumer())) > 0
            });
        }
        self.counting.with(|ring| {
            // The verbs promise an event only for a CQE that comes after the arming.
            let first = consumer();
            let unpolled = self.late_arm.as_ref().map_or(0, |_| ring.written_from(first));
            let first = first.wrapping_add(unpolled);
            self.uar.ring(Doorbell::arm(self.number, first, solicited_only), &[]).ok();
        })
    }

    /// Has `command` move the CQ to the buffer at an address, while nobody polls.
    pub(crate) fn resize(&self, shape: CqShape, command: impl FnOnce(u64) -> Outcome) -> Outcome {
        let memory = self.domain.ring_memory(shape.bytes(), Resource::Cq)?;
        let address = memory.address();
        let [mut queue, mut view] =
            [memory.clone(), memory].map(|it| CompletionQueue::new(it, shape, self.number));
        self.state.with(|state| {
            self.counting.with(|ring| {
                let waiting = state.backlog.len();
                ensure!(
                    waiting <= shape.entries() as usize,
                    INVALID,
                    "the CQ holds {waiting} CQEs"
                );
                command(address)?;
                std::mem::swap(ring, &mut view);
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
