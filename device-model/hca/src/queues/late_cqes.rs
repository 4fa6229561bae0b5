//! The CQEs that `--adversarial` holds back, and the CQs that it holds to their exact size.

use std::collections::{HashMap, VecDeque};

use vhca_abi::{
    cqe::{Cqe, CqeStatus},
    ids::CqNumber,
};

use crate::{
    env::{Awkwardness, Env},
    time::Time,
};

#[derive(Default)]
pub(crate) struct LateCqes {
    /// One queue for all CQs keeps every order between CQEs that software could see.
    waiting: VecDeque<(Time, CqNumber, Cqe)>,
    /// Whether an error or an asynchronous event has come, which must not pass these CQEs.
    pub(crate) is_urgent: bool,
    /// The entries that a program has asked for, where the ring has more.
    limits: HashMap<CqNumber, u32>,
}

impl LateCqes {
    #[cold]
    pub(crate) fn push(&mut self, env: &Env, now: Time, cq: CqNumber, cqe: Cqe) {
        self.is_urgent |= cqe.status != CqeStatus::SUCCESS;
        let due = now + env.adversary.delay(Awkwardness::Completion, cqe.qp);
        self.waiting.push_back((due, cq, cqe));
    }

    /// Takes the oldest CQE, if it is due by `until`.
    pub(crate) fn pop(&mut self, until: Time) -> Option<(CqNumber, Cqe)> {
        self.due().filter(|&due| due <= until)?;
        self.waiting.pop_front().map(|(_, cq, cqe)| (cq, cqe))
    }

    pub(crate) fn due(&self) -> Option<Time> {
        self.waiting.front().map(|waiting| waiting.0)
    }

    /// Lets a CQ hold only so many CQEs, or as many as its ring has.
    pub(crate) fn limit(&mut self, cq: CqNumber, entries: Option<u32>) {
        match entries {
            Some(entries) => self.limits.insert(cq, entries),
            None => self.limits.remove(&cq),
        };
    }

    pub(crate) fn limit_of(&self, cq: CqNumber) -> Option<u32> {
        self.limits.get(&cq).copied()
    }
}
