//! The state of doorbell pages, CQs, QPs and SRQs, and their locks.

#![forbid(unsafe_code)]

mod backlog;
mod batch;
mod completion;
mod doorbells;
mod pair;
mod shared;

use std::sync::Arc;

use vhca_abi::ring::{DeviceGone, PostError};

pub(crate) use self::{
    batch::Batch,
    completion::{Attachment, CompletionQueue, Source, Tag},
    doorbells::Doorbells,
    pair::{QueuePair, SendQueue},
    shared::SharedQueue,
};
use crate::{
    ffi::{Errno, Result},
    memory::{Allocator, Memory, Resource},
    process::Process,
    spin::Locking,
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

/// Its queues take no lock. With a UAR of its own, neither do its doorbells.
pub(crate) struct ThreadDomain {
    pub(crate) creator: Process,
    pub(crate) dedicated: Option<Arc<Doorbells>>,
    pub(crate) locking: Locking,
}

impl ThreadDomain {
    /// Its own UAR, unless that belongs to the parent of this process.
    pub(crate) fn doorbells(&self) -> Option<&Arc<Doorbells>> {
        self.dedicated.as_ref().filter(|_| self.creator.is_current())
    }
}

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
