//! Finding the request that each of the devices' steps is for.
//!
//! An HCA does one piece of work at a time. A step belongs to the request that its piece last named
//! or, before it has named any, to the next that it names. Packets lead from one HCA to another.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use vhca_abi::{
    cqe::CqeOpcode,
    ids::{Lid, Psn, QpNumber},
    limits::MAX_QUEUE_WQES,
};
use vhca_faults::Purpose;
use vhca_wire::Headers;

use super::{describe::describe, steps::Step};

/// A QP, after the index of its HCA.
type Qp = (usize, QpNumber);

#[derive(Clone, Copy)]
pub(super) struct Request {
    /// A number that no other request has.
    pub(super) id: u64,
    pub(super) qp: Qp,
    /// The request's count on its QP.
    pub(super) index: u32,
}

/// A step, ready to be written.
pub(super) struct Line {
    pub(super) time: Duration,
    pub(super) hca: usize,
    pub(super) qp: Option<QpNumber>,
    pub(super) request: Option<Request>,
    pub(super) kind: &'static str,
    pub(super) text: String,
}

struct Posted {
    request: Request,
    line: u32,
    /// The request's first PSN and its number of packets, once it has begun.
    psns: (Psn, u32),
}

/// What an HCA is working on.
#[derive(Clone, Copy, Default)]
struct Work {
    qp: Option<QpNumber>,
    request: Option<Request>,
    is_quantum: bool,
}

#[derive(Default)]
pub(super) struct Follower {
    requests: u64,
    queues: HashMap<Qp, VecDeque<Posted>>,
    /// The QP that last sent a request from one LID to a QP at another.
    senders: HashMap<(Lid, Lid, QpNumber), Qp>,
    /// Whose request each QP took last.
    requesters: HashMap<Qp, Qp>,
    work: HashMap<usize, Work>,
    /// The request that each HCA's next interrupt is for.
    completed: HashMap<usize, Request>,
    waiting: Vec<Line>,
    /// The lines whose requests are settled, in order.
    pub(super) ready: Vec<Line>,
}

impl Follower {
    pub(super) fn take(&mut self, time: Duration, hca: usize, step: &Step) {
        let mut work = self.work.get(&hca).copied().unwrap_or_default();
        let begun = begins(step);
        if begun.is_some() || self.waiting.last().is_some_and(|line| line.hca != hca) {
            self.flush();
        }
        work = begun.unwrap_or(work);
        work.request = self.request_of(hca, &work, step);
        self.work.insert(hca, work);
        if let Some((kind, text)) = describe(step) {
            self.waiting.push(Line { time, hca, qp: work.qp, request: None, kind, text });
        }
        if work.request.is_some() {
            self.waiting.iter_mut().for_each(|line| line.request = work.request);
            self.flush();
        }
    }

    /// Gives up waiting for a request to be named.
    pub(super) fn flush(&mut self) {
        self.ready.append(&mut self.waiting);
    }

    fn request_of(&mut self, hca: usize, work: &Work, step: &Step) -> Option<Request> {
        match *step {
            Step::Posted { qp, index, line, .. } => {
                self.requests += 1;
                let request = Request { id: self.requests, qp: (hca, qp), index };
                let queue = self.queues.entry(request.qp).or_default();
                // A WR with the index 0 begins a new send queue.
                let kept = if index == 0 { 0 } else { MAX_QUEUE_WQES as usize };
                queue.drain(..queue.len().saturating_sub(kept));
                queue.push_back(Posted { request, line, psns: (Psn(0), 0) });
                Some(request)
            }
            Step::Begun { qp, line, first_psn, packets } => {
                let queue = self.queues.get_mut(&(hca, qp))?;
                let posted = queue.iter_mut().find(|posted| posted.line == line)?;
                posted.psns = (first_psn, packets);
                Some(posted.request)
            }
            Step::Sent(headers, _) => {
                let own = (hca, work.qp?);
                if !headers.operation.is_request() {
                    return self.by_psn(*self.requesters.get(&own)?, headers.bth.psn);
                }
                self.senders.insert(route(&headers), own);
                self.by_psn(own, headers.bth.psn)
            }
            Step::Received(headers, _) => {
                let own = (hca, headers.bth.destination);
                if !headers.operation.is_request() {
                    return self.by_psn(own, headers.bth.psn);
                }
                let sender = *self.senders.get(&route(&headers))?;
                self.requesters.insert(own, sender);
                self.by_psn(sender, headers.bth.psn)
            }
            Step::Completion(_, cqe) => {
                let request = match cqe.opcode {
                    CqeOpcode::RECV | CqeOpcode::RECV_WRITE => work.request?,
                    _ => {
                        let queue = self.queues.get_mut(&(hca, cqe.qp))?;
                        let place = queue
                            .iter()
                            .position(|posted| posted.request.index == cqe.wqe_index)?;
                        queue.drain(..=place).next_back()?.request
                    }
                };
                self.completed.insert(hca, request);
                Some(request)
            }
            // In a quantum, a WQE is fetched for the request that begins next.
            Step::Dma { purpose: Purpose::Wqe, .. } if work.is_quantum => None,
            Step::Dma { purpose: Purpose::Event, .. } => self.completed.get(&hca).copied(),
            Step::Interrupt(vector) => self.completed.remove(&hca).filter(|_| vector > 0),
            Step::Command(_) => self.completed.remove(&hca).and(None),
            _ => work.request,
        }
    }

    fn by_psn(&self, qp: Qp, psn: Psn) -> Option<Request> {
        let has_psn = |Posted { psns: (first, count), .. }: &&Posted| psn.since(*first) < *count;
        Some(self.queues.get(&qp)?.iter().find(has_psn)?.request)
    }
}

fn route(headers: &Headers) -> (Lid, Lid, QpNumber) {
    (headers.lrh.source, headers.lrh.destination, headers.bth.destination)
}

/// The piece of work that `step` begins, if it does.
fn begins(step: &Step) -> Option<Work> {
    let qp = match *step {
        Step::Command(_) => None,
        Step::Doorbell(_, doorbell) => Some(QpNumber(doorbell.queue))
            .filter(|_| !doorbell.kind.name().is_some_and(|kind| kind.starts_with("ARM"))),
        Step::Scheduled(qp) | Step::Timer(qp) => Some(qp),
        Step::Received(headers, _) => Some(headers.bth.destination),
        _ => return None,
    };
    Some(Work { qp, request: None, is_quantum: matches!(step, Step::Scheduled(_)) })
}
