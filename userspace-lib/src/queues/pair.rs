//! The two queues of a QP.

use std::sync::Arc;

use vhca_abi::{
    ids::QpNumber,
    qp::{QpState, Transport},
    ring::{QpPlan, RecvRing, SendRing},
    user::QpRequest,
    wqe::Sge,
};

use super::{Attachment, Batch, CompletionQueue, Domain, Doorbells, SharedQueue, Source, Tag};
use crate::{
    ffi::{require, Errno, Result},
    memory::{Memory, Resource},
    spin::SpinLock,
};

pub(crate) struct QueuePair {
    pub(crate) transport: Transport,
    pub(crate) signal_all: bool,
    pub(crate) send: SpinLock<SendQueue>,
    /// A QP that uses an SRQ, or only sends, has none.
    recv: Option<SpinLock<RecvQueue>>,
    /// With an SRQ that matches tags, the send queue is the device's.
    may_send: bool,
    doorbells: Arc<Doorbells>,
    attachments: [Option<Attachment>; 2],
    _domain: Arc<Domain>,
}

pub(crate) struct SendQueue {
    pub(crate) ring: SendRing<Memory>,
    /// For `ibv_wr_*`, if the QP was made for that.
    pub(crate) batch: Option<Box<Batch>>,
    /// Whether the QP's state allows posting.
    open: bool,
}

struct RecvQueue {
    ring: RecvRing<Memory>,
    open: bool,
}

impl QueuePair {
    /// Makes the queues, and has `command` create their QP.
    pub(crate) fn new(
        domain: &Arc<Domain>,
        doorbells: Arc<Doorbells>,
        plan: &QpPlan,
        (send_cq, recv_cq): (&Arc<CompletionQueue>, Option<&Arc<CompletionQueue>>),
        srq: Option<&SharedQueue>,
        signal_all: bool,
        command: impl FnOnce(QpRequest) -> Result<QpNumber>,
    ) -> Result<Self> {
        let memory = domain.ring_memory(plan.bytes(), Resource::Qp)?;
        let receives =
            || srq.map_or_else(|| Source::Log(plan.recv_log(memory.clone())), SharedQueue::source);
        let (send, recv) = (Tag::reserve(send_cq), recv_cq.map(Tag::reserve));
        let number = command(QpRequest {
            buffer: memory.address(),
            send_tag: send.number,
            recv_tag: recv.as_ref().map_or(0, |recv| recv.number),
            shape: plan.shape,
            page: doorbells.number,
        })?;
        let send = send.attach(Source::Log(plan.send_log(memory.clone())));
        let recv = recv.map(|recv| recv.attach(receives()));
        let send_queue = SendQueue {
            ring: SendRing::new(memory.clone(), plan, number),
            batch: None,
            open: false,
        };
        let recv_queue = (recv.is_some() && srq.is_none())
            .then(|| RecvQueue { ring: RecvRing::new(memory, plan, number), open: false });
        Ok(Self {
            transport: plan.transport,
            signal_all,
            send: SpinLock::new(domain.locking(), send_queue),
            recv: recv_queue.map(|queue| SpinLock::new(domain.locking(), queue)),
            may_send: !srq.is_some_and(SharedQueue::matches_tags),
            doorbells,
            attachments: [Some(send), recv],
            _domain: Arc::clone(domain),
        })
    }

    /// Whether anything may be posted to this QP's `queue`.
    #[inline]
    pub(crate) fn check_open(&self, queue: &SendQueue) -> Result {
        self.doorbells.check_alive()?;
        require(queue.open, Errno::INVALID)
    }

    /// Announces the new WQEs of this QP's `queue`.
    #[inline]
    pub(crate) fn announce(&self, queue: &mut SendQueue) {
        // The WQEs are posted even if the device has died just now. Polling reports that.
        self.doorbells.writer.with(|writer| queue.ring.ring(writer)).ok();
    }

    /// Lets `post` write WQEs, and announces them even if it then fails.
    #[inline]
    pub(crate) fn post_sends(&self, post: impl FnOnce(&mut SendRing<Memory>) -> Result) -> Result {
        self.send.with(|queue| {
            self.check_open(queue)?;
            let outcome = post(&mut queue.ring);
            self.announce(queue);
            outcome
        })
    }

    /// Lets `post` add receives, and publishes them even if it then fails.
    #[inline]
    pub(crate) fn post_recvs(
        &self,
        post: impl FnOnce(&mut dyn FnMut(u64, &[Sge]) -> Result) -> Result,
    ) -> Result {
        self.doorbells.check_alive()?;
        self.recv.as_ref().ok_or(Errno::INVALID)?.with(|queue| {
            require(queue.open, Errno::INVALID)?;
            let outcome = post(&mut |id, scatter| Ok(queue.ring.post(id, scatter)?));
            if let Some(flush) = queue.ring.publish() {
                self.doorbells.ring(flush).ok();
            }
            outcome
        })
    }

    /// Follows the QP into a state that the device has just put it in.
    pub(crate) fn enter(&self, state: QpState) {
        let reset = state == QpState::RESET;
        if reset {
            self.attachments.iter().flatten().for_each(Attachment::purge);
        }
        self.send.with(|queue| {
            queue.open =
                self.may_send && matches!(state, QpState::RTS | QpState::SQD | QpState::ERROR);
            if reset {
                queue.ring.reset();
            }
        });
        if let Some(recv) = &self.recv {
            recv.with(|queue| {
                queue.open = !reset;
                if reset {
                    queue.ring.reset();
                }
            });
        }
    }
}
