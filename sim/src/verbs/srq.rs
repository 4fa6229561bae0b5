//! Shared receive queues.

use std::{rc::Rc, sync::atomic::AtomicU32};

use vhca_abi::{
    command::{ContextKind, CreateSrq, ModifySrq, Status},
    ids::{SrqNumber, XrcDomain},
    queue::{Counter, PostError, SharedRecvQueue, TagQueue, WorkQueue},
    srq::{SrqMask, SrqShape},
    tags::{TagOperation, TagShape},
    wqe::Sge,
};

use super::{Context, Cq, cq::Source};
use crate::{driver::Sim, machine::Memory};

/// A shared receive queue.
pub struct Srq {
    /// The SRQ's number.
    pub number: SrqNumber,
    /// The SRQ's buffer.
    pub memory: Memory,
    context: Context,
    ring: SharedRecvQueue<Memory>,
    freed: Rc<AtomicU32>,
}

impl Srq {
    /// Posts and announces a receive.
    pub fn post(&mut self, id: u64, scatter: &[Sge]) -> Result<(), PostError> {
        self.ring.post_list(&self.context, |ring| ring.post(id, scatter, self.freed.get()))
    }

    pub(crate) fn source(&self) -> Source {
        Source::Srq(Rc::clone(&self.freed))
    }
}

/// An SRQ's tag list.
pub struct TagList {
    context: Context,
    ring: TagQueue<Memory>,
    matched: Rc<AtomicU32>,
}

impl TagList {
    /// Posts and announces an operation, and returns its handle. The UAR must have room.
    pub fn post(&mut self, operation: TagOperation) -> Result<u32, PostError> {
        self.ring.post_list(&self.context, |ring| ring.post(operation, self.matched.get()))
    }
}

impl Sim {
    /// Creates an SRQ of at least `wqes` WQEs that matches tags, and completes to `cq`.
    pub fn create_matching_srq(
        &mut self,
        context: &Context,
        wqes: u32,
        sges: u32,
        tags: TagShape,
        cq: &mut Cq,
    ) -> Result<(Srq, TagList), Status> {
        let shape = SrqShape::holding(wqes, sges).ok_or(Status::BAD_PARAMETER)?;
        let (srq, plain) = self.plan_srq(context, shape, tags.bytes(shape))?;
        let ring = TagQueue::new(srq.memory.clone(), shape, tags, srq.number);
        let matched = Rc::default();
        let tag = cq.attach(srq.source());
        let list_tag = cq.attach(Source::TagList(Rc::clone(&matched)));
        self.command(
            context.node,
            &CreateSrq { cq: cq.number, tag, tags, page: context.uar, list_tag, ..plain },
        )?;
        Ok((srq, TagList { context: context.clone(), ring, matched }))
    }

    /// Posts and announces an operation on a tag list, and returns its handle.
    pub fn post_tag(
        &mut self,
        tags: &mut TagList,
        operation: TagOperation,
    ) -> Result<u32, PostError> {
        self.make_room(&tags.context);
        tags.post(operation)
    }

    /// Allocates an SRQ's buffer and number, and returns them with the command for a plain SRQ.
    fn plan_srq(
        &mut self,
        context: &Context,
        shape: SrqShape,
        bytes: usize,
    ) -> Result<(Srq, CreateSrq), Status> {
        let (memory, pages) = self.machine(context.node).queue(bytes);
        let number = SrqNumber(self.new_number(context.node, ContextKind::SRQ)?);
        let ring = SharedRecvQueue::new(memory.clone(), shape);
        let command =
            CreateSrq { pages, srq: number, pd: context.pd(), shape, ..Default::default() };
        Ok((Srq { number, memory, context: context.clone(), ring, freed: Rc::default() }, command))
    }

    /// Creates an SRQ of at least `wqes` WQEs. With `xrc` it belongs to that domain and CQ.
    pub fn create_srq(
        &mut self,
        context: &Context,
        wqes: u32,
        sges: u32,
        xrc: Option<(XrcDomain, &mut Cq)>,
    ) -> Result<Srq, Status> {
        let shape = SrqShape::holding(wqes, sges).ok_or(Status::BAD_PARAMETER)?;
        let (srq, mut command) = self.plan_srq(context, shape, shape.bytes())?;
        if let Some((domain, cq)) = xrc {
            command.xrc_domain = domain;
            command.cq = cq.number;
            command.tag = cq.attach(srq.source());
        }
        self.command(context.node, &command).map(|()| srq)
    }

    /// Gives an SRQ room for at least `wqes` WQEs.
    pub fn resize_srq(&mut self, srq: &mut Srq, wqes: u32) -> Result<(), Status> {
        let shape =
            SrqShape::holding(wqes, srq.ring.shape().sges.into()).ok_or(Status::BAD_PARAMETER)?;
        let (memory, pages) = self.machine(srq.context.node).queue(shape.bytes());
        let ring = srq
            .ring
            .resized(memory.clone(), shape, srq.freed.get())
            .ok_or(Status::BAD_PARAMETER)?;
        self.modify_srq(srq, SrqMask::BUFFER, ModifySrq { pages, shape, ..Default::default() })?;
        srq.memory = memory;
        srq.ring = ring;
        Ok(())
    }

    /// Asks for an event when an SRQ has fewer than `limit` WQEs.
    pub fn limit_srq(&mut self, srq: &Srq, limit: u32) -> Result<(), Status> {
        self.modify_srq(srq, SrqMask::LIMIT, ModifySrq { limit, ..Default::default() })
    }

    fn modify_srq(&mut self, srq: &Srq, mask: SrqMask, values: ModifySrq) -> Result<(), Status> {
        self.command(srq.context.node, &ModifySrq { srq: srq.number, mask, ..values })
    }
}
