//! The state of contexts, CQs and QPs, and their locks.

#![forbid(unsafe_code)]

use std::sync::Arc;

use vhca_abi::{
    cqe::Cqe,
    doorbell::{PageState, STATE_WORD},
    ids::{PageNumber, QpNumber},
    qp::QpState,
    ring::{
        CompletionRing, DeviceGone, DoorbellWriter, PostError, QpPlan, RecvRing, SendRing, Words,
        WorkLog,
    },
};

use crate::{
    ffi::{Errno, Result},
    memory::Memory,
    spin::SpinLock,
};

impl From<DeviceGone> for Errno {
    fn from(_: DeviceGone) -> Self {
        Self::IO
    }
}

impl From<PostError> for Errno {
    fn from(error: PostError) -> Self {
        if error == PostError::Full {
            Self::NO_MEMORY
        } else {
            Self::INVALID
        }
    }
}

/// A context's doorbell page.
pub(crate) struct Doorbells {
    writer: SpinLock<DoorbellWriter<Memory>>,
    status: Memory,
    pages: [Memory; 3],
}

impl Doorbells {
    pub(crate) fn new(number: PageNumber, page: Memory, wake: Memory, status: Memory) -> Self {
        let pages = [page.clone(), wake.clone(), status.clone()];
        Self {
            writer: SpinLock::new(DoorbellWriter::new(number, page, wake, status.clone())),
            status,
            pages,
        }
    }

    /// Unmaps the pages, even if the program has not destroyed its queues. A mapping would keep
    /// the kernel's context, and all that it has pinned, until the process ends.
    pub(crate) fn close(&self) {
        self.pages.iter().for_each(Memory::detach);
    }

    #[inline]
    fn check_alive(&self) -> Result {
        if self.status.load(STATE_WORD) == PageState::DEAD.0 {
            Err(Errno::IO)
        } else {
            Ok(())
        }
    }
}

pub(crate) struct CompletionQueue {
    doorbells: Arc<Doorbells>,
    state: SpinLock<Completions>,
}

struct Completions {
    ring: CompletionRing<Memory>,
    /// The log of each work queue that completes here, by the tag that its CQEs carry.
    logs: Vec<Option<WorkLog<Memory>>>,
    free_tags: Vec<u32>,
}

impl CompletionQueue {
    pub(crate) fn new(doorbells: Arc<Doorbells>, ring: CompletionRing<Memory>) -> Self {
        Self {
            doorbells,
            state: SpinLock::new(Completions { ring, logs: Vec::new(), free_tags: Vec::new() }),
        }
    }

    /// Hands up to `most` completions to `report`, each with its place and its request's id.
    #[inline]
    pub(crate) fn poll(
        &self,
        most: usize,
        mut report: impl FnMut(usize, u64, &Cqe),
    ) -> Result<usize> {
        let mut taken = 0;
        self.state.with(|state| {
            while taken < most {
                let Some(cqe) = state.ring.pop() else { break };
                if let Some(Some(log)) = state.logs.get(cqe.tag as usize) {
                    report(taken, log.complete(cqe.wqe_index), &cqe);
                    taken += 1;
                }
            }
        });
        // A program that polls a dead device must not spin for ever.
        if taken == 0 {
            self.doorbells.check_alive()?;
        }
        Ok(taken)
    }

    pub(crate) fn arm(&self, solicited_only: bool) -> Result {
        Ok(self.state.with(|state| {
            self.doorbells.writer.with(|writer| writer.ring(state.ring.arm(solicited_only)))
        })?)
    }
}

/// A work queue's place in a CQ. Dropping it removes that queue's completions.
pub(crate) struct Attachment {
    cq: Arc<CompletionQueue>,
    pub(crate) tag: u32,
}

impl Attachment {
    pub(crate) fn new(cq: &Arc<CompletionQueue>, log: WorkLog<Memory>) -> Self {
        let tag = cq.state.with(|state| {
            let tag = state.free_tags.pop().unwrap_or_else(|| {
                state.logs.push(None);
                state.logs.len() as u32 - 1
            });
            state.logs[tag as usize] = Some(log);
            tag
        });
        Self { cq: Arc::clone(cq), tag }
    }

    fn purge(&self) {
        self.cq.state.with(|state| state.ring.purge(self.tag));
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // The log may hold the last handle to a mapping, so it is dropped outside the lock.
        let _log = self.cq.state.with(|state| {
            state.ring.purge(self.tag);
            state.free_tags.push(self.tag);
            state.logs[self.tag as usize].take()
        });
    }
}

pub(crate) struct QueuePair {
    pub(crate) signal_all: bool,
    doorbells: Arc<Doorbells>,
    send: WorkQueue<SendRing<Memory>>,
    recv: WorkQueue<RecvRing<Memory>>,
}

struct WorkQueue<R> {
    /// The ring, and whether the QP's state allows posting to it.
    state: SpinLock<(R, bool)>,
    attachment: Attachment,
}

impl QueuePair {
    pub(crate) fn new(
        number: QpNumber,
        memory: Memory,
        plan: &QpPlan,
        [send, recv]: [Attachment; 2],
        signal_all: bool,
    ) -> Self {
        Self {
            signal_all,
            doorbells: Arc::clone(&send.cq.doorbells),
            send: WorkQueue {
                state: SpinLock::new((SendRing::new(memory.clone(), plan, number), false)),
                attachment: send,
            },
            recv: WorkQueue {
                state: SpinLock::new((RecvRing::new(memory, plan, number), false)),
                attachment: recv,
            },
        }
    }

    /// Lets `post` write WQEs, and announces them even if it then fails.
    #[inline]
    pub(crate) fn post_sends(&self, post: impl FnOnce(&mut SendRing<Memory>) -> Result) -> Result {
        self.doorbells.check_alive()?;
        self.send.state.with(|(ring, open)| {
            let outcome = if *open { post(ring) } else { Err(Errno::INVALID) };
            // The WQEs are posted even if the device has died just now. Polling reports that.
            self.doorbells.writer.with(|writer| ring.ring(writer)).ok();
            outcome
        })
    }

    /// Lets `post` write WQEs, and publishes them even if it then fails.
    #[inline]
    pub(crate) fn post_recvs(&self, post: impl FnOnce(&mut RecvRing<Memory>) -> Result) -> Result {
        self.doorbells.check_alive()?;
        self.recv.state.with(|(ring, open)| {
            let outcome = if *open { post(ring) } else { Err(Errno::INVALID) };
            if let Some(flush) = ring.publish() {
                self.doorbells.writer.with(|writer| writer.ring(flush)).ok();
            }
            outcome
        })
    }

    /// Follows the QP into a state that the device has just put it in.
    pub(crate) fn enter(&self, state: QpState) {
        let reset = state == QpState::RESET;
        if reset {
            self.send.attachment.purge();
            self.recv.attachment.purge();
        }
        self.send.state.with(|(ring, open)| {
            *open = matches!(state, QpState::RTS | QpState::SQD | QpState::ERROR);
            if reset {
                ring.reset();
            }
        });
        self.recv.state.with(|(ring, open)| {
            *open = !reset;
            if reset {
                ring.reset();
            }
        });
    }
}
