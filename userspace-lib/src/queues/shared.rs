//! A shared receive queue.

use std::sync::{
    atomic::{AtomicU32, Ordering},
    Arc,
};

use vhca_abi::{
    ring::{advance_freed, SharedRing},
    srq::SrqShape,
    user::SrqRequest,
    wqe::Sge,
};

use super::{Attachment, CompletionQueue, Domain, Source};
use crate::{
    ffi::{Errno, Result},
    memory::{Memory, Resource},
    spin::SpinLock,
};

/// An SRQ's count of freed WQEs. The pollers of many CQs move it on, with no common lock.
#[derive(Default)]
pub(crate) struct Freed(AtomicU32);

impl Freed {
    #[inline]
    pub(super) fn advance(&self, wqe_index: u32) {
        _ = self.0.fetch_update(Ordering::Release, Ordering::Relaxed, |freed| {
            Some(advance_freed(freed, wqe_index))
        });
    }

    #[inline]
    fn get(&self) -> u32 {
        self.0.load(Ordering::Acquire)
    }
}

pub(crate) struct SharedQueue {
    ring: SpinLock<SharedRing<Memory>>,
    freed: Arc<Freed>,
    /// An XRC SRQ has a CQ of its own.
    _attachment: Option<Attachment>,
    domain: Arc<Domain>,
}

impl SharedQueue {
    /// Returns the queue, and what the driver must be told of it.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        shape: SrqShape,
        cq: Option<&Arc<CompletionQueue>>,
    ) -> Result<(Self, SrqRequest)> {
        let memory = domain.ring_memory(shape.bytes(), Resource::Srq)?;
        let freed = Arc::<Freed>::default();
        let attachment = cq.map(|cq| Attachment::new(cq, Source::Shared(Arc::clone(&freed))));
        let tag = attachment.as_ref().map_or(0, |attachment| attachment.tag);
        let request = SrqRequest { buffer: memory.address(), tag, shape, reserved: 0 };
        let ring = SpinLock::new(domain.locking, SharedRing::new(memory, shape));
        Ok((Self { ring, freed, _attachment: attachment, domain: Arc::clone(domain) }, request))
    }

    pub(crate) fn source(&self) -> Source {
        Source::Shared(Arc::clone(&self.freed))
    }

    /// Lets `post` add receives, and publishes them even if it then fails.
    #[inline]
    pub(crate) fn post(
        &self,
        post: impl FnOnce(&mut dyn FnMut(u64, &[Sge]) -> Result) -> Result,
    ) -> Result {
        self.domain.doorbells.check_alive()?;
        self.ring.with(|ring| {
            let outcome = post(&mut |id, scatter| Ok(ring.post(id, scatter, self.freed.get())?));
            ring.publish();
            outcome
        })
    }

    /// Has `command` move the queue to a copy with room for `wqes`, while nobody posts. Returns the
    /// room that it then has.
    pub(crate) fn resize(
        &self,
        wqes: u32,
        command: impl FnOnce(SrqRequest) -> Result,
    ) -> Result<u32> {
        let sges = self.ring.with(|ring| ring.shape().sges);
        let shape = SrqShape::holding(wqes, sges.into()).ok_or(Errno::INVALID)?;
        let memory = self.domain.ring_memory(shape.bytes(), Resource::Srq)?;
        let _old = self.ring.with(|ring| {
            let copy =
                ring.resized(memory.clone(), shape, self.freed.get()).ok_or(Errno::INVALID)?;
            command(SrqRequest { buffer: memory.address(), shape, ..Default::default() })
                .map(|()| std::mem::replace(ring, copy))
        })?;
        Ok(shape.wqes())
    }
}
