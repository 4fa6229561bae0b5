// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The way from a CQE back to its work queue.

use core::ops::Deref;

use super::{
    super::{
        cqe::{Cqe, CqeFlags},
        limits::MAX_QUEUE_WQES,
        words::Words,
    },
    WorkLog,
};

/// A count that starts at 0. The pollers of many CQs change it, with no common lock.
pub trait Counter {
    /// Reads the count, with acquire ordering.
    fn get(&self) -> u32;

    /// Replaces the count atomically, with release ordering.
    fn change(&self, next: impl Fn(u32) -> u32);
}

/// The kernel has its own memory model, and so its own atomics.
#[cfg(not(MODULE))]
impl Counter for core::sync::atomic::AtomicU32 {
    #[inline]
    fn get(&self) -> u32 {
        self.load(core::sync::atomic::Ordering::Acquire)
    }

    #[inline]
    fn change(&self, next: impl Fn(u32) -> u32) {
        use core::sync::atomic::Ordering::{Relaxed, Release};
        _ = self.fetch_update(Release, Relaxed, |count| Some(next(count)));
    }
}

/// The poller's side of a work queue. `C` is a shared pointer to a [`Counter`].
pub enum Source<M, C> {
    /// A QP's send queue or receive queue.
    Qp(WorkLog<M>),
    /// An SRQ, with its count of freed WQEs.
    Srq(C),
    /// An SRQ's tag list, with its count of the tags that are known to have matched.
    TagList(C),
}

/// A work completion.
#[derive(Clone, Copy, Debug)]
pub struct Completion<O = ()> {
    /// The WR's id.
    pub id: u64,
    /// The CQE.
    pub cqe: Cqe,
    /// What [`Sources::find`] gave with the work queue.
    pub owner: O,
}

/// A CQ's table of work queues, by the cookie that their CQEs carry in [`Cqe::tag`].
pub trait Sources {
    /// The memory of a QP.
    type Memory: Words;
    /// A shared pointer to a counter.
    type Counter: Deref<Target: Counter>;
    /// What a completion needs besides its CQE, such as the kernel's `ib_qp`.
    type Owner;

    /// The work queue that has `cookie`, and its owner.
    #[allow(clippy::type_complexity)]
    fn find(&mut self, cookie: u32) -> Option<(&Source<Self::Memory, Self::Counter>, Self::Owner)>;

    /// The lowest cookie from `first` up that may be in use. No cookie is `u32::MAX`.
    fn next_cookie(&mut self, first: u32) -> Option<u32>;

    /// Frees the WQE that `cqe` names. A CQE whose cookie no work queue has gives `None`.
    #[inline(always)]
    fn complete(&mut self, cqe: Cqe) -> Option<Completion<Self::Owner>> {
        let (source, owner) = self.find(cqe.tag)?;
        let id = match source {
            Source::Qp(log) => log.complete(cqe.wqe_index),
            Source::Srq(freed) => {
                freed.change(|freed| advance_freed(freed, cqe.wqe_index));
                cqe.id
            }
            Source::TagList(matched) => {
                let more = u32::from(cqe.flags.contains(CqeFlags::MATCHED));
                matched.change(|matched| matched.wrapping_add(more));
                cqe.id
            }
        };
        Some(Completion { id, cqe, owner })
    }
}

/// An SRQ's count of freed WQEs after a CQE with `wqe_index`. A late CQE does not move it back.
#[inline]
fn advance_freed(freed: u32, wqe_index: u32) -> u32 {
    if wqe_index.wrapping_sub(freed) < MAX_QUEUE_WQES {
        wqe_index.wrapping_add(1)
    } else {
        freed
    }
}
