//! An SRQ, and its tag list.

use std::sync::{atomic::AtomicU32, Arc};

use vhca_abi::{
    annotation::ObjectKind,
    ids::SrqNumber,
    queue::{Counter, SharedRecvQueue, TagQueue, WorkQueue},
    srq::SrqShape,
    tags::{TagOperation, TagShape},
    user::SrqRequest,
    wqe::Sge,
};

use super::{
    cq::{Attachment, Cookie, Source},
    Domain, Flaw, Posted, UserCq,
};
use crate::{
    annotate::{Annotator, Object},
    sys::{
        ffi::Errno,
        memory::{Memory, Resource},
        refusal::{ensure, Outcome},
        spin::SpinLock,
    },
    uar::UserUar,
};

pub(crate) struct UserSrq {
    pub(crate) number: SrqNumber,
    /// How often the queue and the tag list have been found full.
    pub(crate) overflows: [AtomicU32; 2],
    checker: Option<Arc<Annotator>>,
    queue: SpinLock<SharedRecvQueue<Memory>>,
    freed: Arc<AtomicU32>,
    tag_list: Option<TagList>,
    /// With XRC or tag matching, the SRQ has a CQ of its own.
    _attachment: Option<Attachment>,
    uar: Arc<UserUar>,
    domain: Arc<Domain>,
}

/// The objects that a new SRQ uses.
pub(crate) struct SrqParts<'a> {
    pub(crate) domain: &'a Arc<Domain>,
    pub(crate) uar: Arc<UserUar>,
    pub(crate) checker: Option<Arc<Annotator>>,
    pub(crate) cq: Option<&'a Arc<UserCq>>,
}

struct TagList {
    queue: SpinLock<TagQueue<Memory>>,
    matched: Arc<AtomicU32>,
    _attachment: Attachment,
}

impl UserSrq {
    /// Makes the queue, and has `command` create its SRQ.
    pub(crate) fn new(
        SrqParts { domain, uar, checker, cq }: SrqParts<'_>,
        shape: SrqShape,
        tags: TagShape,
        command: impl FnOnce(SrqRequest) -> Outcome<SrqNumber>,
    ) -> Outcome<Self> {
        let memory = domain.ring_memory(tags.bytes(shape), Resource::Srq)?;
        let cookie = cq.map(Cookie::reserve);
        let list_cookie = cq.filter(|_| tags.matches()).map(Cookie::reserve);
        let number = command(SrqRequest {
            buffer: memory.address(),
            tag: cookie.as_ref().map_or(0, |cookie| cookie.number),
            shape,
            tags,
            page: if tags.matches() { uar.number } else { Default::default() },
            list_tag: list_cookie.as_ref().map_or(0, |cookie| cookie.number),
            ..Default::default()
        })?;
        let freed = Arc::<AtomicU32>::default();
        let tag_list = list_cookie.map(|cookie| {
            let queue = TagQueue::new(memory.clone(), shape, tags, number);
            let matched = Arc::<AtomicU32>::default();
            let _attachment = cookie.attach(Source::TagList(Arc::clone(&matched)));
            TagList { queue: SpinLock::new(domain.locking(), queue), matched, _attachment }
        });
        let _attachment = cookie.map(|cookie| cookie.attach(Source::Srq(Arc::clone(&freed))));
        let queue = SpinLock::new(domain.locking(), SharedRecvQueue::new(memory, shape));
        Ok(Self {
            number,
            overflows: Default::default(),
            checker,
            queue,
            freed,
            tag_list,
            _attachment,
            uar,
            domain: Arc::clone(domain),
        })
    }

    pub(crate) fn matches_tags(&self) -> bool {
        self.tag_list.is_some()
    }

    /// The most WRs in the queue, and the most SGEs in each.
    pub(crate) fn capacity(&self) -> (u32, u32) {
        self.queue.with(|queue| (queue.capacity(), queue.shape().sges.into()))
    }

    /// Lets the queue hold no more than `wqes` WRs.
    pub(crate) fn limit(&self, wqes: u32) {
        self.queue.with(|queue| queue.limit(wqes));
    }

    pub(super) fn source(&self) -> Source {
        Source::Srq(Arc::clone(&self.freed))
    }

    /// Lets `post` add operations on the tag list, and announces them even if it then fails.
    pub(crate) fn post_operations(
        &self,
        post: impl FnOnce(&mut dyn FnMut(TagOperation) -> Posted<u32>) -> Posted,
    ) -> Posted {
        let TagList { queue, matched, .. } = self.tag_list.as_ref().ok_or(Flaw::NoQueue)?;
        queue.with(|queue| {
            queue.post_list(&*self.uar, |queue| {
                post(&mut |operation| Ok(queue.post(operation, matched.get())?))
            })
        })
    }

    /// Lets `post` add receives, and announces them even if it then fails.
    #[inline]
    pub(crate) fn post(
        &self,
        post: impl FnOnce(&mut dyn FnMut(u64, &[Sge]) -> Posted) -> Posted,
    ) -> Posted {
        self.queue.with(|queue| {
            queue.post_list(&*self.uar, |queue| {
                let first = queue.producer();
                let outcome =
                    post(&mut |id, scatter| Ok(queue.post(id, scatter, self.freed.get())?));
                if let Some(checker) = &self.checker {
                    checker
                        .receives(Object(ObjectKind::SRQ, self.number.0), first..queue.producer());
                }
                outcome
            })
        })
    }

    /// Has `command` move the queue to a copy with room for `wqes`, while nobody posts.
    pub(crate) fn resize(&self, wqes: u32, command: impl FnOnce(SrqRequest) -> Outcome) -> Outcome {
        ensure!(!self.matches_tags(), UNSUPPORTED, "an SRQ that matches tags cannot be resized");
        let sges = self.queue.with(|queue| queue.shape().sges);
        let shape = SrqShape::holding(wqes, sges.into()).ok_or(Errno::INVALID)?;
        let memory = self.domain.ring_memory(shape.bytes(), Resource::Srq)?;
        let _old = self.queue.with(|queue| {
            let freed = self.freed.get();
            let copy = queue.resized(memory.clone(), shape, freed).ok_or_else(|| {
                let posted = queue.producer().wrapping_sub(freed);
                Errno::INVALID.because(format!("max_wr is {wqes}, and the SRQ holds {posted} WRs"))
            })?;
            command(SrqRequest { buffer: memory.address(), shape, ..Default::default() })
                .map(|()| std::mem::replace(queue, copy))
        })?;
        Ok(())
    }
}
