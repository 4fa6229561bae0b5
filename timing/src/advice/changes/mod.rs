//! The flaws that are looked for, and the change that mends each.

mod qps;
mod requests;

use self::{qps::*, requests::*};
use super::Prediction;
use crate::model::workload::{Request, Workload};

/// A change is worth making if it adds this share to the rate, or saves it of the transactions.
const LEAST_GAIN: f64 = 0.1;
/// A change to a program's design must add this much.
const LEAST_GAIN_OF_REDESIGN: f64 = 0.2;
/// A change of a QP's attributes, or a second QP, must add this much.
const LEAST_GAIN_OF_SETTING: f64 = 0.04;
/// The misses for each request from which a cache counts as too small.
pub(super) const MANY_MISSES: f64 = 0.05;
/// Two plays of requests that differ only in their order differ by up to this share.
pub(super) const NOISE: f64 = 0.005;

/// The changes, in the order in which they are applied.
pub(super) const ALL: [fn(&Workload, &Prediction) -> Option<Change>; 11] = [
    fewer_qps,
    own_qps,
    batch,
    inline,
    signal_less,
    more_qps,
    own_uars,
    shorter_queues,
    larger_mtu,
    spread_atomics,
    huge_pages,
];

/// A counter of `--stats`, and its count for each request.
type Counter = (&'static str, fn(&Prediction) -> f64);

pub(super) struct Change {
    pub(super) kind: &'static str,
    /// The keys of the profile that decide what the change is worth.
    pub(super) keys: &'static [&'static str],
    pub(super) action: String,
    pub(super) evidence: String,
    /// The share that it must add to the rate, unless it moves a counter and saves PCIe transactions.
    pub(super) least_gain: f64,
    pub(super) counter: Option<Counter>,
    pub(super) apply: Box<dyn Fn(&mut Workload)>,
}

impl Change {
    pub(super) fn pays(&self, before: &Prediction, after: &Prediction) -> bool {
        let gain = after.mops / before.mops - 1.0;
        let [before, after] =
            [before, after].map(Prediction::total).map(|cost| cost.reads + cost.writes);
        let saves = self.counter.is_some() && after <= before * (1.0 - LEAST_GAIN);
        gain >= self.least_gain || (gain >= 0.0 && saves)
    }
}

fn requests(workload: &Workload) -> impl Iterator<Item = &Request> {
    workload.threads.iter().flat_map(|thread| &thread.requests)
}

fn requests_mut(workload: &mut Workload) -> impl Iterator<Item = &mut Request> {
    workload.threads.iter_mut().flat_map(|thread| &mut thread.requests)
}

/// Makes every send queue hold at least `depth` requests.
fn deepen(workload: &mut Workload, depth: usize) {
    workload.qps.iter_mut().for_each(|qp| qp.depth = qp.depth.max(depth as u32));
}

/// The share of all requests for which `holds`, with each thread's by its quota.
fn share(workload: &Workload, holds: impl Fn(&Request) -> bool) -> f64 {
    let weighted = workload.threads.iter().map(|thread| {
        let count = thread.requests.iter().filter(|request| holds(request)).count();
        thread.quota as f64 * count as f64 / thread.requests.len() as f64
    });
    weighted.sum::<f64>() / workload.threads.iter().map(|thread| thread.quota as f64).sum::<f64>()
}
