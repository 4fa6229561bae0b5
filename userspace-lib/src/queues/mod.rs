//! The provider's CQs, QPs and SRQs: `vhca_abi::queue` with locks and memory.

#![forbid(unsafe_code)]

mod backlog;
mod batch;
mod cq;
mod flaw;
mod late_arm;
mod qp;
mod srq;

use std::sync::Arc;

pub(crate) use self::{
    batch::Batch,
    cq::{CqParts, PollState, UserCq},
    flaw::{BadWr, Flaw, Posted},
    qp::{QpParts, SendSide, UserQp},
    srq::{SrqParts, UserSrq},
};
use crate::{
    sys::{
        ffi::Result,
        memory::{Allocator, Memory, Resource},
        process::Process,
        spin::Locking,
    },
    uar::UserUar,
};

/// What a queue takes from its protection or parent domain. A domain is busy while a queue has it.
pub(crate) struct Domain {
    pub(crate) thread: Option<Arc<ThreadDomain>>,
    pub(crate) allocator: Option<Allocator>,
    /// For a parent domain, the protection domain that it stands for.
    pub(crate) protection: Option<Arc<Domain>>,
}

impl Domain {
    /// A domain that any thread may use.
    pub(crate) fn plain() -> Arc<Self> {
        Arc::new(Self { thread: None, allocator: None, protection: None })
    }

    pub(crate) fn locking(&self) -> Locking {
        self.thread.as_ref().map_or(Locking::NEEDED, |thread| thread.locking)
    }

    pub(crate) fn ring_memory(&self, bytes: usize, resource: Resource) -> Result<Memory> {
        Memory::ring(bytes, self.allocator, resource)
    }
}

/// A thread domain's queues take no lock. If it has a UAR of its own, neither does that UAR.
pub(crate) struct ThreadDomain {
    pub(crate) creator: Process,
    pub(crate) dedicated: Option<Arc<UserUar>>,
    pub(crate) locking: Locking,
}

impl ThreadDomain {
    /// The domain's own UAR, unless that belongs to the parent of this process.
    pub(crate) fn uar(&self) -> Option<&Arc<UserUar>> {
        self.dedicated.as_ref().filter(|_| self.creator.is_current())
    }
}
