//! Each QP's share of the counters.
//!
//! The device works for one QP at a time, so a QP is charged with what the counters gain between
//! two moments. No access has to know whom it is for.

use std::collections::BTreeMap;

use vhca_abi::ids::QpNumber;

use super::counters::{Activity, Counters};

/// An account for each QP number that has had a doorbell, a packet or a timer.
#[derive(Default)]
pub struct QpCounters {
    accounts: BTreeMap<u32, Activity>,
    owner: Option<QpNumber>,
    opening: Activity,
}

impl QpCounters {
    /// The accounts, by QP number. One outlives its QP, and goes on if the number is used again.
    pub fn accounts(&self) -> &BTreeMap<u32, Activity> {
        &self.accounts
    }

    /// Starts a piece of work, whose owner is not known until its context has been found.
    pub(crate) fn open(&mut self, counters: &Counters) {
        self.close(counters);
        self.opening = counters.activity();
    }

    pub(crate) fn assign(&mut self, qp: QpNumber) {
        self.owner = Some(qp);
    }

    pub(crate) fn close(&mut self, counters: &Counters) {
        if let Some(qp) = self.owner.take() {
            self.accounts.entry(qp.0).or_default().add_gain(counters, &self.opening);
        }
    }
}
