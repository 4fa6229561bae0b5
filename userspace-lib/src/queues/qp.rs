//! The two work queues of a QP.

use std::sync::{atomic::AtomicU32, Arc};

use vhca_abi::{
    annotation::ObjectKind,
    ids::QpNumber,
    qp::{QpState, Transport},
    queue::{PostError, QpCapacity, QpPlan, RecvQueue, SendQueue, Source, WorkQueue},
    user::QpRequest,
};

use super::{
    cq::{Attachment, Cookie},
    Batch, Domain, Flaw, Posted, UserCq, UserSrq,
};
use crate::{
    annotate::{Annotator, Object},
    sys::{
        memory::{Memory, Resource},
        refusal::Outcome,
        spin::SpinLock,
    },
    uar::UserUar,
};

pub(crate) struct UserQp {
    pub(crate) transport: Transport,
    pub(crate) signal_all: bool,
    pub(crate) is_connectx: bool,
    pub(crate) capacity: QpCapacity,
    /// How often the send queue and the receive queue have been found full.
    pub(crate) overflows: [AtomicU32; 2],
    number: QpNumber,
    checker: Option<Arc<Annotator>>,
    /// The thread that the device takes to be posting sends.
    poster: AtomicU32,
    pub(crate) send: SpinLock<SendSide>,
    /// A QP that uses an SRQ, or only sends, has no receive queue.
    recv: Option<SpinLock<RecvQueue<Memory>>>,
    /// If the QP's SRQ matches tags, the device uses the send queue and the program may not.
    pub(crate) may_send: bool,
    uar: Arc<UserUar>,
    attachments: [Option<Attachment>; 2],
    _domain: Arc<Domain>,
}

pub(crate) struct SendSide {
    pub(crate) queue: SendQueue<Memory>,
    /// The state of `ibv_wr_*`, if the QP was made for that interface.
    pub(crate) batch: Option<Box<Batch>>,
}

/// The objects that a new QP uses.
pub(crate) struct QpParts<'a> {
    pub(crate) domain: &'a Arc<Domain>,
    pub(crate) uar: Arc<UserUar>,
    pub(crate) checker: Option<Arc<Annotator>>,
    pub(crate) send_cq: &'a Arc<UserCq>,
    pub(crate) recv_cq: Option<&'a Arc<UserCq>>,
    pub(crate) srq: Option<&'a UserSrq>,
}

impl UserQp {
    /// Makes the queues, and has `command` create their QP.
    pub(crate) fn new(
        QpParts { domain, uar, checker, send_cq, recv_cq, srq }: QpParts<'_>,
        plan: &QpPlan,
        signal_all: bool,
        command: impl FnOnce(QpRequest) -> Outcome<QpNumber>,
    ) -> Outcome<Self> {
        let memory = domain.ring_memory(plan.bytes(), Resource::Qp)?;
        let send = Cookie::reserve(send_cq);
        let recv = recv_cq.map(Cookie::reserve);
        let number = command(QpRequest {
            buffer: memory.address(),
            send_tag: send.number,
            recv_tag: recv.as_ref().map_or(0, |recv| recv.number),
            shape: plan.shape,
            page: uar.number,
        })?;
        let receives =
            srq.map_or_else(|| Source::Qp(plan.recv_log(memory.clone())), UserSrq::source);
        let send = send.attach(Source::Qp(plan.send_log(memory.clone())));
        let recv = recv.map(|recv| recv.attach(receives));
        let queue = SendQueue::new(memory.clone(), plan, number);
        let recv_queue =
            (recv.is_some() && srq.is_none()).then(|| RecvQueue::new(memory, plan, number));
        Ok(Self {
            transport: plan.transport,
            signal_all,
            is_connectx: uar.is_connectx(),
            poster: AtomicU32::new(u32::MAX),
            capacity: plan.capacity,
            overflows: Default::default(),
            number,
            checker,
            send: SpinLock::new(domain.locking(), SendSide { queue, batch: None }),
            recv: recv_queue.map(|queue| SpinLock::new(domain.locking(), queue)),
            may_send: !srq.is_some_and(UserSrq::matches_tags),
            uar,
            attachments: [Some(send), recv],
            _domain: Arc::clone(domain),
        })
    }

    /// Lets `post` write send WQEs, and announces them even if it then fails.
    #[inline]
    pub(crate) fn post_sends(&self, post: impl FnOnce(&mut SendQueue<Memory>) -> Posted) -> Posted {
        self.send.with(|send| {
            send.queue.post_list(&*self.uar, |queue| {
                let outcome = post(queue);
                self.show_sends(queue);
                outcome
            })
        })
    }

    /// Posts as a ConnectX does, which ignores a doorbell before RTS. Such WQEs wait for the next one.
    pub(crate) fn post_sends_in_any_state(
        &self,
        post: impl FnOnce(&mut SendQueue<Memory>) -> Posted,
    ) -> Posted {
        match self.send.with(|send| self.is_early(&send.queue)) {
            true => self.send.with(|send| post(&mut send.queue)),
            false => self.post_sends(post),
        }
    }

    /// Lets `post` write receive WQEs, and announces them even if it then fails.
    #[inline]
    pub(crate) fn post_recvs(&self, post: impl FnOnce(&mut RecvQueue<Memory>) -> Posted) -> Posted {
        self.recv.as_ref().ok_or(Flaw::NoQueue)?.with(|queue| {
            match queue.check_open(&*self.uar) {
                Err(PostError::BadState) if self.is_connectx => {
                    self.tolerate(|| {
                        "the QP is in RESET, and receives can be posted only from INIT on".into()
                    });
                }
                outcome => outcome?,
            }
            let outcome = post(queue);
            if let Some(checker) = &self.checker {
                checker.receives(Object(ObjectKind::QP, self.number.0), queue.unannounced());
            }
            _ = queue.announce(&*self.uar);
            outcome
        })
    }

    /// Tells the checker of a mistake in a post that a ConnectX lets pass.
    #[cold]
    pub(crate) fn tolerate(&self, text: impl FnOnce() -> String) {
        if let Some(checker) = &self.checker {
            checker.tolerated(Object(ObjectKind::QP, self.number.0), &text());
        }
    }

    /// Whether a ConnectX takes a send WR only because it does not look at the QP's state.
    #[cold]
    fn is_early(&self, queue: &SendQueue<Memory>) -> bool {
        let is_early = self.is_connectx
            && self.may_send
            && queue.check_open(&*self.uar) == Err(PostError::BadState);
        if is_early {
            self.tolerate(|| {
                let state = queue.state().name().unwrap_or_default();
                format!("a send is posted in {state}; a ConnectX runs it only with a later one that is posted in RTS")
            });
        }
        is_early
    }

    /// Announces all of the batch in this QP's `send` side or, after any error or if it is not
    /// wanted, none of it.
    #[inline]
    pub(crate) fn end_batch(&self, send: &mut SendSide, is_wanted: bool) -> Posted {
        let SendSide { queue, batch } = send;
        let posted = batch.as_mut().map_or(Ok(()), |batch| batch.finish(queue));
        let outcome = queue.check_open(&*self.uar).map_err(Flaw::from).and(posted);
        if is_wanted && outcome.is_ok() {
            self.show_sends(queue);
            _ = queue.announce(&*self.uar);
        } else if is_wanted && posted.is_ok() && self.is_early(queue) {
            return Ok(());
        } else {
            queue.abandon();
        }
        outcome
    }

    #[inline(always)]
    fn show_sends(&self, queue: &SendQueue<Memory>) {
        if let Some(checker) = &self.checker {
            checker.thread(self.number, &self.poster);
            checker.sends(self.number, queue.unannounced(), queue.announced_line());
        }
    }

    /// Follows the QP into the state that a `MODIFY_QP` has just given it.
    pub(crate) fn enter(&self, state: QpState) {
        if state == QpState::RESET {
            self.attachments.iter().flatten().for_each(Attachment::purge);
        }
        if self.may_send {
            self.send.with(|send| {
                send.queue.enter(state);
                // What a ConnectX has taken before RTS is flushed too.
                if state == QpState::ERROR && self.is_connectx {
                    _ = send.queue.announce(&*self.uar);
                }
            });
        }
        if let Some(recv) = &self.recv {
            recv.with(|queue| queue.enter(state));
        }
    }
}
