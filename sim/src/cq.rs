//! Completion queues.

use std::{cell::Cell, rc::Rc};

use vhca_abi::{
    command::{ContextKind, CreateCq, ResizeCq, Status},
    cqe::{CqShape, Cqe, CqeFlags},
    ids::CqNumber,
    ring::{CompletionRing, WorkLog, advance_freed},
};

use crate::{Context, Memory, Sim, driver::COMPLETION_QUEUE};

/// A completion queue.
pub struct Cq {
    /// Its number.
    pub number: CqNumber,
    /// Its ring.
    pub ring: CompletionRing<Memory>,
    node: usize,
    /// By tag.
    sources: Vec<Source>,
}

/// A queue that completes to a CQ.
pub(crate) enum Source {
    Log(WorkLog<Memory>),
    /// An SRQ's count of freed WQEs.
    Shared(Rc<Cell<u32>>),
    /// A list's count of the tags that are known to have matched.
    TagList(Rc<Cell<u32>>),
}

/// A CQE, with the id of its request.
#[derive(Clone, Copy, Debug)]
pub struct Completion {
    /// The id.
    pub id: u64,
    /// The entry.
    pub cqe: Cqe,
}

impl Cq {
    /// Takes the oldest completion.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        loop {
            let cqe = self.ring.pop()?;
            let id = match self.sources.get(cqe.tag as usize) {
                Some(Source::Log(log)) => log.complete(cqe.wqe_index),
                Some(Source::Shared(freed)) => {
                    freed.set(advance_freed(freed.get(), cqe.wqe_index));
                    cqe.id
                }
                Some(Source::TagList(matched)) => {
                    matched.set(
                        matched.get().wrapping_add(cqe.flags.contains(CqeFlags::MATCHED).into()),
                    );
                    cqe.id
                }
                None => continue,
            };
            return Some(Completion { id, cqe });
        }
    }

    /// Takes every completion.
    pub fn drain(&mut self) -> Vec<Completion> {
        std::iter::from_fn(|| self.poll()).collect()
    }

    /// Returns the tag for `source`.
    pub(crate) fn attach(&mut self, source: Source) -> u32 {
        self.sources.push(source);
        self.sources.len() as u32 - 1
    }
}

impl Sim {
    /// Creates a CQ of at least `entries` entries.
    pub fn create_cq(&mut self, context: &Context, entries: u32) -> Result<Cq, Status> {
        let (node, shape) = (context.node, CqShape::holding(entries).ok_or(Status::BAD_PARAMETER)?);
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
            ring: CompletionRing::new(memory, shape, cq),
            node,
            sources: Vec::new(),
        })
    }

    /// Gives a CQ room for at least `entries` entries.
    pub fn resize_cq(&mut self, cq: &mut Cq, entries: u32) -> Result<(), Status> {
        let shape = CqShape::holding(entries).ok_or(Status::BAD_PARAMETER)?;
        let (memory, pages) = self.machine(cq.node).queue(shape.bytes());
        self.command(cq.node, &ResizeCq { pages, cq: cq.number, shape, reserved: [0; 3] })?;
        cq.ring = CompletionRing::new(memory, shape, cq.number);
        Ok(())
    }
}
