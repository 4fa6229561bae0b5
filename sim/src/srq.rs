//! Shared receive queues.

use std::{cell::Cell, rc::Rc};

use vhca_abi::{
    command::{ContextKind, CreateSrq, ModifySrq, Status},
    ids::{SrqNumber, XrcDomain},
    ring::{PostError, SharedRing},
    srq::{SrqMask, SrqShape},
    wqe::Sge,
};

use crate::{Context, Cq, Memory, Sim, cq::Source};

/// A shared receive queue.
pub struct Srq {
    /// Its number.
    pub number: SrqNumber,
    /// Its buffer.
    pub memory: Memory,
    node: usize,
    ring: SharedRing<Memory>,
    freed: Rc<Cell<u32>>,
}

impl Srq {
    /// Posts and publishes a receive.
    pub fn post(&mut self, id: u64, scatter: &[Sge]) -> Result<(), PostError> {
        self.ring.post(id, scatter, self.freed.get())?;
        self.ring.publish();
        Ok(())
    }

    pub(crate) fn source(&self) -> Source {
        Source::Shared(Rc::clone(&self.freed))
    }
}

impl Sim {
    /// Creates an SRQ of at least `wqes` WQEs. With `xrc` it belongs to that domain and CQ.
    pub fn create_srq(
        &mut self,
        context: &Context,
        wqes: u32,
        sges: u32,
        xrc: Option<(XrcDomain, &mut Cq)>,
    ) -> Result<Srq, Status> {
        let (node, shape) =
            (context.node, SrqShape::holding(wqes, sges).ok_or(Status::BAD_PARAMETER)?);
        let (memory, pages) = self.machine(node).queue(shape.bytes());
        let number = SrqNumber(self.new_number(node, ContextKind::SRQ)?);
        let ring = SharedRing::new(memory.clone(), shape);
        let srq = Srq { number, memory, node, ring, freed: Rc::default() };
        let mut command =
            CreateSrq { pages, srq: number, pd: context.pd(), shape, ..Default::default() };
        if let Some((domain, cq)) = xrc {
            (command.xrc_domain, command.cq, command.tag) =
                (domain, cq.number, cq.attach(srq.source()));
        }
        self.command(node, &command).map(|()| srq)
    }

    /// Gives an SRQ room for at least `wqes` WQEs.
    pub fn resize_srq(&mut self, srq: &mut Srq, wqes: u32) -> Result<(), Status> {
        let shape =
            SrqShape::holding(wqes, srq.ring.shape().sges.into()).ok_or(Status::BAD_PARAMETER)?;
        let (memory, pages) = self.machine(srq.node).queue(shape.bytes());
        let ring = srq
            .ring
            .resized(memory.clone(), shape, srq.freed.get())
            .ok_or(Status::BAD_PARAMETER)?;
        self.command(
            srq.node,
            &ModifySrq {
                pages,
                srq: srq.number,
                shape,
                mask: SrqMask::BUFFER,
                ..Default::default()
            },
        )?;
        (srq.memory, srq.ring) = (memory, ring);
        Ok(())
    }

    /// Asks for an event when an SRQ has fewer than `limit` WQEs.
    pub fn limit_srq(&mut self, srq: &Srq, limit: u32) -> Result<(), Status> {
        self.command(
            srq.node,
            &ModifySrq { srq: srq.number, limit, mask: SrqMask::LIMIT, ..Default::default() },
        )
    }
}
