// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What posting has in common for every kind of work queue.

use super::super::{doorbell::Doorbell, ring::DeviceGone};

/// Why a WR was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostError {
    /// The queue is full.
    Full,
    /// The WR has more SGEs than the queue was made for.
    TooManySges,
    /// The WR has more inline data than the queue was made for.
    InlineTooLong,
    /// Only a SEND or a WRITE can be inline.
    InlineNotAllowed,
    /// The QP's transport has no such operation, or the WR lacks the segment that it needs.
    BadOperation,
    /// The QP's state allows no posting to this queue.
    BadState,
    /// The device is dead, and the UAR has [`LatePosts::Refuse`].
    DeviceDead,
}

/// What becomes of a WR that is posted after the device has died.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LatePosts {
    /// The post fails. A process learns of the death from that, even if it never polls.
    Refuse,
    /// The WR is flushed, as on a QP in the error state. `ib_drain_qp` waits for such a flush.
    Flush,
}

/// The UAR through which queues reach the device.
pub trait Uar {
    /// Whether the UAR's status page says that the device is dead.
    fn is_dead(&self) -> bool;

    /// The policy for posts to a dead device.
    fn late_posts(&self) -> LatePosts;

    /// Takes the UAR's lock and calls [`push`](super::super::ring::DoorbellWriter::push).
    fn ring(&self, doorbell: Doorbell, blueflame: &[u64]) -> Result<(), DeviceGone>;
}

/// A queue to which software posts.
pub trait WorkQueue {
    /// Whether the QP's state allows posting, given whether the device is dead.
    #[inline]
    fn is_open(&self, _is_dead: bool) -> bool {
        true
    }

    /// Hands the device the WQEs that have been written since the last call.
    fn announce(&mut self, uar: &impl Uar) -> Result<(), DeviceGone>;

    /// Fails unless WRs may be posted now.
    #[inline]
    fn check_open(&self, uar: &impl Uar) -> Result<(), PostError> {
        let is_dead = uar.is_dead();
        if is_dead && uar.late_posts() == LatePosts::Refuse {
            return Err(PostError::DeviceDead);
        }
        self.is_open(is_dead)
            .then_some(())
            .ok_or(PostError::BadState)
    }

    /// Lets `post` write WQEs, and announces them with one doorbell. If `post` fails, the WRs
    /// before the bad one are still posted, as the verbs require.
    #[inline]
    fn post_list<T, E: From<PostError>>(
        &mut self,
        uar: &impl Uar,
        post: impl FnOnce(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        self.check_open(uar)?;
        let outcome = post(self);
        // The WRs count as posted even if the device has died just now. Polling reports the death.
        self.announce(uar).ok();
        outcome
    }
}
