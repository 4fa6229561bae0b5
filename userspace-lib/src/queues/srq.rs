//! An SRQ, and its tag list.

use std::sync::{atomic::AtomicU32, Arc};

use vhca_abi::{
    ids::SrqNumber,
    queue::{Counter, SharedRecvQueue, TagQueue, WorkQueue},
    srq::SrqShape,
    tags::{TagOperation, TagShape},
    user::SrqRequest,
    wqe::Sge,
};

use super::{
    cq::{Attachment, Cookie, Source},
    Domain, UserCq, UserUar,
};
use crate::sys::{
    ffi::{require, Errno, Result},
    memory::{Memory, Resource},
    spin::SpinLock,
};

pub(crate) struct UserSrq {
    queue: SpinLock<SharedRecvQueue<Memory>>,
    freed: Arc<AtomicU32>,
    tag_list: Option<TagList>,
    /// With XRC or tag matching, the SRQ has a CQ of its own.
    _attachment: Option<Attachment>,
    uar: Arc<UserUar>,
    domain: Arc<Domain>,
}

struct TagList {
    queue: SpinLock<TagQueue<Memory>>,
    matched: Arc<AtomicU32>,
    _attachment: Attachment,
}

impl UserSrq {
    /// Makes the queue, and has `command` create its SRQ.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        uar: Arc<UserUar>,
        shape: SrqShape,
        tags: TagShape,
        cq: Option<&Arc<UserCq>>,
        command: impl FnOnce(SrqRequest) -> Result<SrqNumber>,
    ) -> Result<Self> {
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
        Ok(Self { queue, freed, tag_list, _attachment, uar, domain: Arc::clone(domain) })
    }

    pub(crate) fn matches_tags(&self) -> bool {
        self.tag_list.is_some()
    }

    pub(super) fn source(&self) -> Source {
        Source::Srq(Arc::clone(&self.freed))
    }

    /// Lets `post` add operations on the tag list, and announces them even if it then fails.
    pub(crate) fn post_operations(
        &self,
        post: impl FnOnce(&mut dyn FnMut(TagOperation) -> Result<u32>) -> Result,
    ) -> Result {
        let TagList { queue, matched, .. } = self.tag_list.as_ref().ok_or(Errno::INVALID)?;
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
        post: impl FnOnce(&mut dyn FnMut(u64, &[Sge]) -> Result) -> Result,
    ) -> Result {
        self.queue.with(|queue| {
            queue.post_list(&*self.uar, |queue| {
                post(&mut |id, scatter| Ok(queue.post(id, scatter, self.freed.get())?))
            })
        })
    }

    /// Has `command` move the queue to a copy with room for `wqes`, while nobody posts. Returns the
    /// room that the queue then has.
    pub(crate) fn resize(
        &self,
        wqes: u32,
        command: impl FnOnce(SrqRequest) -> Result,
    ) -> Result<u32> {
        require(!self.matches_tags(), Errno::UNSUPPORTED)?;
        let sges = self.queue.with(|queue| queue.shape().sges);
        let shape = SrqShape::holding(wqes, sges.into()).ok_or(Errno::INVALID)?;
        let memory = self.domain.ring_memory(shape.bytes(), Resource::Srq)?;
        let _old = self.queue.with(|queue| {
            let copy =
                queue.resized(memory.clone(), shape, self.freed.get()).ok_or(Errno::INVALID)?;
            command(SrqRequest { buffer: memory.address(), shape, ..Default::default() })
                .map(|()| std::mem::replace(queue, copy))
        })?;
        Ok(shape.wqes())
    }
}
