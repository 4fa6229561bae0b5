//! Completion queues.

use std::{rc::Rc, sync::atomic::AtomicU32};

use vhca_abi::{
    command::{ContextKind, CreateCq, ResizeCq, Status},
    cqe::CqShape,
    ids::CqNumber,
    queue::{self, Completion, CompletionQueue, PollError, Sources},
};

use super::Context;
use crate::{
    driver::{COMPLETION_QUEUE, Sim},
    machine::Memory,
};

/// A completion queue.
pub struct Cq {
    /// The CQ's number.
    pub number: CqNumber,
    /// The queue layer's side of the CQ.
    pub ring: CompletionQueue<Memory>,
    context: Context,
    sources: SourceTable,
}

pub(crate) type Source = queue::Source<Memory, Rc<AtomicU32>>;

/// The work queues of a CQ. A cookie is an index.
#[derive(Default)]
struct SourceTable(Vec<Source>);

impl Sources for SourceTable {
    type Memory = Memory;
    type Counter = Rc<AtomicU32>;
    type Owner = ();

    #[inline]
    fn find(&mut self, cookie: u32) -> Option<(&Source, ())> {
        Some((self.0.get(cookie as usize)?, ()))
    }

    fn next_cookie(&mut self, first: u32) -> Option<u32> {
        (first < self.0.len() as u32).then_some(first)
    }
}

impl Cq {
    /// Takes the oldest completion, or says why there is none.
    #[inline]
    pub fn try_poll(&mut self) -> Result<Completion, PollError> {
        self.ring.poll(&mut self.sources, &self.context)
    }

    /// Takes the oldest completion, if there is one.
    pub fn poll(&mut self) -> Option<Completion> {
        self.try_poll().ok()
    }

    /// Whether a poll would give a completion, given that the device is dead.
    pub fn has_pending_flush(&mut self) -> bool {
        self.ring.has_pending_flush(&mut self.sources)
    }

    /// Removes the CQEs that have `cookie`, and returns their number.
    pub fn purge(&mut self, cookie: u32) -> u32 {
        self.ring.purge(cookie, &mut self.sources)
    }

    /// Takes every completion.
    pub fn drain(&mut self) -> Vec<Completion> {
        std::iter::from_fn(|| self.poll()).collect()
    }

    /// Adds a work queue, and returns its cookie.
    pub(crate) fn attach(&mut self, source: Source) -> u32 {
        self.sources.0.push(source);
        self.sources.0.len() as u32 - 1
    }
}

impl Sim {
    /// Creates a CQ of at least `entries` entries.
    pub fn create_cq(&mut self, context: &Context, entries: u32) -> Result<Cq, Status> {
        let node = context.node;
        let shape = CqShape::holding(entries).ok_or(Status::BAD_PARAMETER)?;
        let (memory, pages) = self.machine(node).queue(shape.bytes());
        let cq = CqNumber(self.new_number(node, ContextKind::CQ)?);
        let command = CreateCq {
            pages,
            cq,
            page: context.uar,
            shape,
            event_queue: COMPLETION_QUEUE,
            ..Default::default()
        };
        self.command(node, &command)?;
        Ok(Cq {
            number: cq,
            ring: CompletionQueue::new(memory, shape, cq),
            context: context.clone(),
            sources: SourceTable::default(),
        })
    }

    /// Gives a CQ room for at least `entries` entries.
    pub fn resize_cq(&mut self, cq: &mut Cq, entries: u32) -> Result<(), Status> {
        let shape = CqShape::holding(entries).ok_or(Status::BAD_PARAMETER)?;
        let (memory, pages) = self.machine(cq.context.node).queue(shape.bytes());
        self.command(cq.context.node, &ResizeCq { pages, cq: cq.number, shape, reserved: [0; 3] })?;
        cq.ring = CompletionQueue::new(memory, shape, cq.number);
        Ok(())
    }
}
