//! Keeping a send queue from its WQEs for a while, as a busy card may, and saying what it waits for.

use vhca_abi::qp::{QpState, Transport};

use super::{
    context::{Flag, QpContext},
    qp::Qp,
};
use crate::{env::Awkwardness, link::TxClass};

/// Who holds a send queue back. Each has a flag of its own, so neither ends the other's hold.
#[derive(Clone, Copy)]
pub(crate) enum Hold {
    Checker,
    Adversary,
}

/// What the oldest WQE of a send queue waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendWait {
    /// The checker or the adversary holds the queue back.
    Held,
    /// The responder answers with RNR NAKs.
    Rnr,
    /// The driver has not resolved a page fault.
    PageFault,
    /// The QP is in SQD, and begins no WQE.
    Drained,
    /// The WQE has been sent, and has had no response.
    Response,
    /// On iWARP, TCP has no room for the WQE's bytes, or a READ has had no response.
    Stream,
    /// On iWARP, the passive side waits for the active side to send first.
    FirstFpdu,
    /// The link takes no packets, or other QPs have it.
    Link,
}

impl QpContext {
    /// Returns what the oldest send WQE waits for, if there is one.
    pub fn send_wait(&self) -> Option<SendWait> {
        let has = |flag| self.flags.has(flag);
        let is_iwarp = self.wq.transport == Transport::IWARP;
        Some(match self.attributes.state {
            // A QP whose CQ has overrun keeps its WQEs, since it cannot flush them.
            QpState::ERROR => return None,
            _ if self.wq.sq.head == self.wq.sq.producer => return None,
            _ if is_iwarp && !has(Flag::Established) => SendWait::FirstFpdu,
            _ if is_iwarp && self.has_begun_oldest() => SendWait::Stream,
            _ if has(Flag::PageWait) => SendWait::PageFault,
            _ if self.requester.rnr_retries > 0 && self.requester.retries == 0 => SendWait::Rnr,
            _ if self.has_begun_oldest() && self.wq.transport.is_reliable() => SendWait::Response,
            QpState::SQD => SendWait::Drained,
            _ if has(Flag::HeldByChecker) || has(Flag::HeldByAdversary) => SendWait::Held,
            _ => SendWait::Link,
        })
    }

    /// Returns whether the announced WQE at `line` has neither been begun nor completed.
    pub fn is_untouched(&self, line: u32) -> bool {
        (1..=self.wq.lines_from(self.requester.frontier_line)).contains(&self.wq.lines_from(line))
    }
}

impl Qp<'_, '_> {
    /// Keeps the requester from beginning WQEs, or lets it go on. The responder is not affected.
    pub(crate) fn hold(&mut self, by: Hold, is_held: bool) {
        let flag = match by {
            Hold::Checker => Flag::HeldByChecker,
            Hold::Adversary => Flag::HeldByAdversary,
        };
        if self.context.flags.replace(flag, is_held) && !is_held {
            self.schedule(TxClass::Latency);
        }
    }

    /// Delays the WQEs from the line `first`, if the requester had nothing else to send. Later WQEs
    /// join them without a delay of their own, so a stream of doorbells cannot starve the QP.
    #[cold]
    pub(super) fn delay_sends(&mut self, first: u32) {
        let QpContext { wq, requester, flags, .. } = &*self.context;
        if wq.is_privileged() || requester.next.line != first || flags.has(Flag::HeldByAdversary) {
            return;
        }
        let Self { number: qp, now, .. } = *self;
        let delay = |kind| self.env.adversary.delay(kind, qp);
        let delay = delay(Awkwardness::LateRead) + delay(Awkwardness::Interleave);
        if !delay.is_zero() {
            self.hold(Hold::Adversary, true);
            self.unit_mut().delays.set(qp.0, Some(now + delay));
        }
    }
}
