//! `--check`: finding the bugs that a fast device hides.
//!
//! The checker does not track the order between threads and nodes, most of which it cannot see. It
//! holds a send queue back after a post, as a busy card may. While the device has not begun a WR,
//! no completion, flag or message anywhere can depend on that WR. So whatever a program does in
//! that time is certainly not ordered after it, and a correct program only waits a little longer.

mod backlog;
mod buffers;
mod findings;
mod holds;
mod lifetimes;
mod posts;

use std::time::Duration;

use vhca_abi::{
    annotation::{Annotation, AnnotationKind, ObjectKind},
    ids::{Mkey, UarIndex},
    wqe::Sge,
};
use vhca_hca::{SendWait, Time, WrIndex};

pub use self::findings::{Call, Finding, Findings, Rule};
use self::{
    backlog::Backlog,
    buffers::Scene,
    holds::{ContextId, Holds, Poster},
    posts::{Posts, Request, part},
};
use crate::{
    guest::{Caller, Context, Guest, ObjectId},
    hcas::{Hcas, QpId},
};

/// A verb that would cut held WRs short waits for them for at most this long.
const LONGEST_DRAIN: Duration = Duration::from_millis(100);
const DRAIN_POLL: Duration = Duration::from_micros(200);
const MAX_DRAINS: usize = 1024;

/// A verb that waits for QPs to finish what they would have finished without a hold.
struct Drain {
    context: ContextId,
    ack: u32,
    qps: Vec<QpId>,
    until: Time,
}

pub(crate) struct Checker {
    pub(crate) findings: Findings,
    holds: Holds,
    posts: Posts,
    drains: Vec<Drain>,
    next_drain_poll: Time,
}

impl Checker {
    pub(crate) fn new(ignored: &[Rule]) -> Self {
        Self {
            findings: Findings::ignoring(ignored),
            holds: Holds::default(),
            posts: Posts::default(),
            drains: Vec::new(),
            next_drain_poll: Time::default(),
        }
    }

    /// Acts on an annotation. Returns its `ack`, unless the checker will give that later.
    pub(crate) fn annotate(
        &mut self,
        hcas: &mut Hcas<'_>,
        context @ (hca, _): ContextId,
        guest: &Guest,
        caller: Caller,
        header: &Annotation,
        ack: Option<u32>,
    ) -> Option<u32> {
        let qp = QpId { hca, number: header.number };
        let mut released = match (header.kind, header.object) {
            (AnnotationKind::SENDS, ObjectKind::QP) => {
                self.post(hcas, context, &caller, header);
                Vec::new()
            }
            (AnnotationKind::RECEIVES, ObjectKind::QP | ObjectKind::SRQ) => {
                self.posts.add_receives(hcas, hca, caller.clone(), header);
                Vec::new()
            }
            (AnnotationKind::WAITING, ObjectKind::QP) => vec![qp],
            (AnnotationKind::WAITING, ObjectKind::CQ) => self.holds.qps_of(context),
            (AnnotationKind::WAITING, _) => {
                for qp in self.holds.wait(hcas.now, context, header.arguments[2]) {
                    self.check_buffers(
                        hcas,
                        qp,
                        Some((&caller, "had changed it before it waited for a completion")),
                    );
                }
                Vec::new()
            }
            (AnnotationKind::STACK, _) => {
                self.holds.pause(hcas.now, context, header.stack == 0);
                Vec::new()
            }
            (AnnotationKind::DESTROYING, ObjectKind::MR) => {
                self.scene(hcas).check_deregistration(hca, guest, &caller, Mkey(header.number))
            }
            (AnnotationKind::DESTROYED, _) => {
                self.posts.forget(hca, ObjectId::of(header));
                Vec::new()
            }
            (AnnotationKind::LEAVING, _) => self.holds.qps_of(context),
            _ => Vec::new(),
        };
        released.retain(|&qp| self.release(hcas, qp));
        if released.is_empty() || self.drains.len() >= MAX_DRAINS {
            return ack;
        }
        let until = hcas.now + LONGEST_DRAIN;
        self.drains.extend(ack.map(|ack| Drain { context, ack, qps: released, until }));
        self.next_drain_poll = hcas.now + DRAIN_POLL;
        None
    }

    /// Reports a verb that has succeeded only because the device behaves as a ConnectX.
    pub(crate) fn tolerate(&mut self, hcas: &Hcas<'_>, hca: usize, caller: &Caller, text: &str) {
        let call = part(hcas, hca, caller, "made the call");
        self.findings.add(Rule::NonPortable, text.into(), vec![call], None);
    }

    /// Checks a WR that has failed.
    pub(crate) fn fail(&mut self, hcas: &Hcas<'_>, qp: QpId, guest: &Guest, request: WrIndex) {
        self.scene(hcas).check_failure(qp, guest, request);
    }

    /// Checks an access to an MR of which some pages have been given up.
    pub(crate) fn access(
        &mut self,
        hcas: &Hcas<'_>,
        qp: QpId,
        guest: &Guest,
        sge: Sge,
        recv_index: Option<u32>,
    ) {
        self.scene(hcas).check_access(qp, guest, sge, recv_index);
    }

    /// Checks and forgets a context whose UAR has been closed.
    pub(crate) fn close(
        &mut self,
        hcas: &mut Hcas<'_>,
        id @ (hca, _): (usize, UarIndex),
        context: &Context,
    ) {
        self.scene(hcas).check_leaks(hca, context);
        for qp in self.holds.qps_of(id) {
            self.holds.end(hcas.now, qp);
            hcas.hold_sends(qp, false);
        }
        self.holds.forget(id);
        self.drains.retain(|drain| drain.context != id);
        context.objects.keys().for_each(|&object| self.posts.forget(hca, object));
    }

    /// Ends the holds and the drains that are due.
    pub(crate) fn run_timers(&mut self, hcas: &mut Hcas<'_>) {
        for qp in self.holds.due(hcas.now) {
            self.release(hcas, qp);
        }
        let is_busy = |hcas: &Hcas<'_>, qp| {
            let wait = hcas.qp(qp).and_then(|qp| qp.send_wait());
            wait.is_some_and(|wait| {
                !matches!(wait, SendWait::Rnr | SendWait::Drained | SendWait::FirstFpdu)
            })
        };
        self.drains.retain(|&Drain { context: (hca, uar), ack, ref qps, until }| {
            let waits = hcas.now < until && qps.iter().any(|&qp| is_busy(hcas, qp));
            if !waits {
                hcas.hcas[hca].acknowledge(&hcas.envs[hca], uar, ack);
            }
            waits
        });
        self.next_drain_poll = hcas.now + DRAIN_POLL;
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let drain = (!self.drains.is_empty()).then_some(self.next_drain_poll);
        self.holds.next_end().into_iter().chain(drain).min()
    }

    fn post(
        &mut self,
        hcas: &mut Hcas<'_>,
        context: ContextId,
        caller: &Caller,
        header: &Annotation,
    ) {
        let id = QpId { hca: context.0, number: header.number };
        // A process must not be able to stall a kernel client's QP.
        let Some(qp) = hcas.qp(id).filter(|qp| !qp.wq.is_privileged()) else { return };
        let requests = self.posts.read_sends(hcas, (id, &qp), caller, header);
        let poster = Poster { context, thread: header.arguments[2], site: header.stack };
        let has_write = requests.iter().any(Request::is_write);
        let is_held = !requests.is_empty() && self.holds.begin(hcas.now, id, poster, has_write);
        if is_held {
            hcas.hold_sends(id, true);
        }
        let mut backlog = Backlog::of(hcas, id.hca, &qp);
        for request in requests {
            self.scene(hcas).admit(&qp, &mut backlog, request, is_held);
        }
    }

    /// Takes a last look at a held QP's buffers, and lets it send. Returns whether it was held.
    fn release(&mut self, hcas: &mut Hcas<'_>, qp: QpId) -> bool {
        let was_held = self.holds.end(hcas.now, qp);
        if was_held {
            self.check_buffers(hcas, qp, None);
            hcas.hold_sends(qp, false);
        }
        was_held
    }

    fn check_buffers(&mut self, hcas: &Hcas<'_>, qp: QpId, witness: Option<(&Caller, &str)>) {
        let witness = || witness.map(|(caller, role)| part(hcas, qp.hca, caller, role));
        self.scene(hcas).check_buffers(qp, witness);
    }

    fn scene<'a, 'h>(&'a mut self, hcas: &'a Hcas<'h>) -> Scene<'a, 'h> {
        Scene { hcas, holds: &self.holds, posts: &mut self.posts, findings: &mut self.findings }
    }
}
