//! A shared receive queue.

use std::sync::{
    atomic::{AtomicU32, Ordering},
    Arc,
};

use vhca_abi::{
    ids::SrqNumber,
    ring::{advance_freed, SrqRing, TagRing},
    srq::SrqShape,
    tags::{TagOperation, TagShape},
    user::SrqRequest,
    wqe::Sge,
};

use super::{Attachment, CompletionQueue, Domain, Doorbells, Source, Tag};
use crate::{
    ffi::{require, Errno, Result},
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
    ring: SpinLock<SrqRing<Memory>>,
    freed: Arc<Freed>,
    tags: Option<Tags>,
    /// With XRC or tag matching it has a CQ of its own.
    _attachment: Option<Attachment>,
    doorbells: Arc<Doorbells>,
    domain: Arc<Domain>,
}

struct Tags {
    ring: SpinLock<TagRing<Memory>>,
    matched: Arc<AtomicU32>,
    _attachment: Attachment,
}

impl SharedQueue {
    /// Makes the queue, and has `command` create its SRQ.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        doorbells: Arc<Doorbells>,
        (shape, tags): (SrqShape, TagShape),
        cq: Option<&Arc<CompletionQueue>>,
        command: impl FnOnce(SrqRequest) -> Result<SrqNumber>,
    ) -> Result<Self> {
        let memory = domain.ring_memory(tags.bytes(shape), Resource::Srq)?;
        let (freed, matched) = (Arc::<Freed>::default(), Arc::<AtomicU32>::default());
        let [receives, list] = [cq, cq.filter(|_| tags.matches())].map(|cq| cq.map(Tag::reserve));
        let [tag, list_tag] =
            [&receives, &list].map(|own| own.as_ref().map_or(0, |own| own.number));
        let buffer = memory.address();
        let page = if tags.matches() { doorbells.number } else { Default::default() };
        let number =
            command(SrqRequest { buffer, tag, shape, tags, page, list_tag, ..Default::default() })?;
        let receives = receives.map(|tag| tag.attach(Source::Shared(Arc::clone(&freed))));
        let list = list.map(|tag| tag.attach(Source::Tags(Arc::clone(&matched))));
        let tags = list.map(|_attachment| Tags {
            ring: SpinLock::new(
                domain.locking(),
                TagRing::new(memory.clone(), shape, tags, number),
            ),
            matched,
            _attachment,
        });
        let ring = SpinLock::new(domain.locking(), SrqRing::new(memory, shape));
        Ok(Self { ring, freed, tags, _attachment: receives, doorbells, domain: Arc::clone(domain) })
    }

    pub(crate) fn matches_tags(&self) -> bool {
        self.tags.is_some()
    }

    /// Lets `post` add operations on the list of tags, and announces them even if it then fails.
    pub(crate) fn post_operations(
        &self,
        post: impl FnOnce(&mut dyn FnMut(TagOperation) -> Result<u32>) -> Result,
    ) -> Result {
        self.doorbells.check_alive()?;
        let Tags { ring, matched, .. } = self.tags.as_ref().ok_or(Errno::INVALID)?;
        ring.with(|ring| {
            let outcome =
                post(&mut |operation| Ok(ring.post(operation, matched.load(Ordering::Relaxed))?));
            // They are posted even if the device has died just now. Polling reports that.
            self.doorbells.ring(ring.doorbell()).ok();
            outcome
        })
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
        self.doorbells.check_alive()?;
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
        require(!self.matches_tags(), Errno::UNSUPPORTED)?;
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
