// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The queue layer: posting, polling and flushing, for the provider, kernel clients and `vhca-sim`.
//!
//! The layer never allocates, locks or sleeps, so it can run with interrupts off. Its user supplies
//! memory as [`Words`], a lock around each queue, a [`Uar`], and for each CQ a table of [`Sources`].
//!
//! | verb | with the queue's lock held |
//! |---|---|
//! | create a QP or SRQ | Choose its cookies, and enter a [`Source`] for each in its CQ's table. |
//! | post | [`WorkQueue::post_list`], whose closure calls the queue's `post` for each WR. |
//! | poll | [`CompletionQueue::poll`] |
//! | arm | [`Uar::ring`] with [`CompletionQueue::arm`] |
//! | modify a QP | After the command, [`SendQueue::enter`] and [`RecvQueue::enter`]. For RESET, first [`CompletionQueue::purge`] both cookies. |
//! | destroy a QP or SRQ | After the command, purge its cookies and then remove its sources. |
//!
//! A poster and a poller need no common lock, because they share only a [`WorkLog`] or a
//! [`Counter`]. The UAR's lock nests inside a work queue's, and the layer nests no others.
//!
//! # A dead device
//!
//! A dead device writes no CQEs, so polling completes in its place. It returns the CQEs that the
//! device did write, then one `FLUSHED` completion for each announced WR, in each queue's order,
//! and from then on [`PollError::DeviceDead`]. For example, if WRs 1 to 3 are posted and the device
//! dies after the CQE of WR 1, polling gives 1 (success), 2 (flushed), 3 (flushed) and the error.
//! An SRQ's receives are not flushed, because they belong to no QP yet.
//!
//! [`Uar::late_posts`] decides what a post does after the death. No interrupt announces a flush, so
//! a driver whose clients wait for one asks [`CompletionQueue::has_pending_flush`] of each armed CQ
//! and calls the completion handler itself.

mod completion;
mod plan;
mod recv;
mod send;
mod source;
mod srq;
mod tags;
mod work_log;
mod work_queue;

#[cfg(doc)]
use super::words::Words;

pub use self::{
    completion::{CompletionQueue, PollError},
    plan::{QpCapacity, QpPlan},
    recv::RecvQueue,
    send::{Segment, SendQueue, SendRequest},
    source::{Completion, Counter, Source, Sources},
    srq::SharedRecvQueue,
    tags::TagQueue,
    work_log::WorkLog,
    work_queue::{LatePosts, PostError, Uar, WorkQueue},
};
