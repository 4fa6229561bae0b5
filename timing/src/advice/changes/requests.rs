//! Changes to the requests themselves, and to the memory that they use.

use std::collections::{BTreeMap, HashMap};

use vhca_abi::limits::PAGE_BYTES;
use vhca_sim::HUGE_PAGE_SHIFT;

use super::{
    Change, LEAST_GAIN, LEAST_GAIN_OF_REDESIGN, MANY_MISSES, Prediction, deepen, requests,
    requests_mut, share,
};
use crate::model::workload::{MrSpec, Request, Workload};

const BATCH: usize = 32;
const SIGNAL_INTERVAL: usize = 16;
/// The memory for which one entry of the MTT cache serves, in small pages.
const MTT_LINE_KIB: u32 = 32;
/// Beyond this a WQE's further lines cost about what the DMA read does.
const INLINE_BYTES: u32 = 128;

pub(super) fn batch(workload: &Workload, _: &Prediction) -> Option<Change> {
    let mean = 1.0 / share(workload, |request| request.ends_batch);
    (mean < 4.0).then(|| Change {
        kind: "batch",
        least_gain: LEAST_GAIN,
        keys: &["cpu.post_ns", "cpu.mmio_ns"],
        action: format!("where {BATCH} requests are ready for a QP, post them with one call"),
        evidence: format!("a call posts {mean:.1} on average"),
        counter: Some(("pcie.mmio_writes", |prediction| prediction.costs[0].writes)),
        apply: Box::new(|workload| {
            deepen(workload, 2 * BATCH);
            for thread in &mut workload.threads {
                thread.requests = regroup(&thread.requests);
            }
        }),
    })
}

/// Holds each QP's requests back until they make a batch.
fn regroup(requests: &[Request]) -> Vec<Request> {
    let mut held = BTreeMap::<_, Vec<_>>::new();
    let mut regrouped = Vec::new();
    for &request in requests.iter().cycle().take(requests.len().max(BATCH)) {
        let batch = held.entry(request.qp).or_default();
        batch.push(Request { ends_batch: batch.len() + 1 == BATCH, ..request });
        if batch.len() == BATCH {
            regrouped.append(batch);
        }
    }
    for mut batch in held.into_values() {
        let last = batch.pop().map(|last| Request { ends_batch: true, ..last });
        regrouped.extend(batch.into_iter().chain(last));
    }
    regrouped
}

pub(super) fn inline(workload: &Workload, _: &Prediction) -> Option<Change> {
    let most = INLINE_BYTES.min(workload.cards[0].profile.limits.inline_bytes);
    let could = move |request: &Request| {
        !request.is_inline && !request.opcode.is_rd_atomic() && (1..=most).contains(&request.length)
    };
    let share = share(workload, could);
    (share >= LEAST_GAIN).then(|| Change {
        kind: "inline",
        least_gain: LEAST_GAIN,
        keys: &["units.dma_ns"],
        action: format!("put payloads of up to {most} bytes into the WQE, with IBV_SEND_INLINE"),
        evidence: format!("{:.0}% of the requests have the card read one by DMA", 100.0 * share),
        counter: Some(("dma.payload.reads", |prediction| {
            prediction.each_whole(&prediction.activity.dma.payload.reads)
        })),
        apply: Box::new(move |workload| {
            requests_mut(workload).for_each(|request| request.is_inline |= could(request))
        }),
    })
}

pub(super) fn signal_less(workload: &Workload, _: &Prediction) -> Option<Change> {
    let share = share(workload, |request| request.is_signalled);
    (share > 0.25).then(|| Change {
        kind: "signal less",
        least_gain: LEAST_GAIN,
        keys: &["units.dma_ns"],
        action: format!("set IBV_SEND_SIGNALED on one request in {SIGNAL_INTERVAL}"),
        evidence: format!("{:.0}% of the requests ask for a completion", 100.0 * share),
        counter: Some(("dma.cqe.writes", |prediction| {
            prediction.each(&prediction.activity.dma.cqe.writes)
        })),
        apply: Box::new(|workload| {
            deepen(workload, 2 * SIGNAL_INTERVAL);
            let mut counts = vec![0usize; workload.qps.len()];
            for request in requests_mut(workload) {
                counts[request.qp] += 1;
                request.is_signalled = counts[request.qp].is_multiple_of(SIGNAL_INTERVAL);
            }
        }),
    })
}

pub(super) fn spread_atomics(workload: &Workload, _: &Prediction) -> Option<Change> {
    let locks = u64::from(workload.cards[0].profile.atomics.locks);
    let mut counts = HashMap::<_, u32>::new();
    for request in requests(workload).filter(|request| request.opcode.is_atomic()) {
        *counts
            .entry((workload.qps[request.peer].node, request.remote.offset % locks))
            .or_default() += 1;
    }
    let share = f64::from(*counts.values().max()?) / f64::from(counts.values().sum::<u32>());
    let words = locks.min(PAGE_BYTES as u64) / 8;
    (words > 1 && share * words as f64 > 4.0).then(|| Change {
        kind: "spread atomics",
        least_gain: LEAST_GAIN_OF_REDESIGN,
        keys: &["atomics.locks"],
        action: format!(
            "use many words whose addresses differ modulo {locks}, such as {words} adjacent ones"
        ),
        evidence: format!(
            "{:.0}% of them take the same lock, which is held for a PCIe round trip",
            100.0 * share
        ),
        counter: None,
        apply: Box::new(move |workload| {
            let mut random = fastrand::Rng::with_seed(1);
            let atomics = requests_mut(workload).filter(|request| request.opcode.is_atomic());
            atomics.for_each(|request| request.remote.offset = 8 * random.u64(..words));
        }),
    })
}

pub(super) fn huge_pages(workload: &Workload, now: &Prediction) -> Option<Change> {
    let could = |mr: &MrSpec| {
        mr.page_shift.is_some_and(|shift| shift < HUGE_PAGE_SHIFT)
            && mr.bytes >> HUGE_PAGE_SHIFT > 0
    };
    let misses = |prediction: &Prediction| {
        prediction.each_whole(&prediction.activity.caches.translation.misses)
    };
    let mib = workload.mrs.iter().filter(|mr| could(mr)).map(|mr| mr.bytes >> 20).sum::<u64>();
    let reach = f64::from(workload.cards[0].profile.caches.translations * MTT_LINE_KIB) / 1024.0;
    let evidence = format!("{mib} MiB are in smaller ones; the cache covers {reach} MiB of those");
    (mib > 0 && misses(now) >= MANY_MISSES).then(|| Change {
        kind: "use huge pages",
        least_gain: LEAST_GAIN,
        keys: &["caches.translations"],
        action: "put large MRs into pages of 2 MiB".into(),
        evidence,
        counter: Some(("caches.translation.misses", misses)),
        apply: Box::new(move |workload| {
            let large = workload.mrs.iter_mut().filter(|mr| could(mr));
            large.for_each(|mr| mr.page_shift = Some(HUGE_PAGE_SHIFT));
        }),
    })
}
