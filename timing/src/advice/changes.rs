//! The flaws that are looked for, and the change that mends each.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use vhca_abi::{limits::PAGE_BYTES, qp::Transport};
use vhca_sim::HUGE_PAGE_SHIFT;

use super::Prediction;
use crate::model::workload::{MrSpec, QpSpec, Request, Workload};

const BATCH: usize = 32;
const SIGNAL_INTERVAL: usize = 16;
const MOST_COPIES: usize = 64;
/// The memory for which one entry of the MTT cache serves, in small pages.
const MTT_LINE_KIB: u32 = 32;
/// Beyond this a WQE's further lines cost about what the DMA read does.
const INLINE_BYTES: u32 = 128;
/// A change is worth making if it adds this share to the rate, or saves it of the transactions.
pub(super) const LEAST_GAIN: f64 = 0.1;
/// A change to a program's design must add this much.
const LEAST_GAIN_OF_REDESIGN: f64 = 0.2;
/// The misses for each request from which a cache counts as too small.
const MANY_MISSES: f64 = 0.05;

/// The changes, in the order in which they are applied.
pub(super) const ALL: [fn(&Workload, &Prediction) -> Option<Change>; 7] =
    [fewer_qps, batch, inline, signal_less, more_qps, spread_atomics, huge_pages];

/// A counter of `--stats`, and its count for each request.
type Counter = (&'static str, fn(&Prediction) -> f64);

pub(super) struct Change {
    pub(super) kind: &'static str,
    pub(super) action: String,
    pub(super) evidence: String,
    /// A change that moves no counter is one of design.
    pub(super) counter: Option<Counter>,
    pub(super) apply: Box<dyn Fn(&mut Workload)>,
}

impl Change {
    pub(super) fn pays(&self, before: &Prediction, after: &Prediction) -> bool {
        let gain = after.mops / before.mops - 1.0;
        let [before, after] =
            [before, after].map(Prediction::total).map(|cost| cost.reads + cost.writes);
        match self.counter {
            Some(_) => {
                gain >= LEAST_GAIN || (gain > -LEAST_GAIN && after <= before * (1.0 - LEAST_GAIN))
            }
            None => gain >= LEAST_GAIN_OF_REDESIGN,
        }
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

fn batch(workload: &Workload, _: &Prediction) -> Option<Change> {
    let mean = 1.0 / share(workload, |request| request.ends_batch);
    (mean < 4.0).then(|| Change {
        kind: "batch",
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

fn inline(workload: &Workload, _: &Prediction) -> Option<Change> {
    let most = INLINE_BYTES.min(workload.cards[0].profile.limits.inline_bytes);
    let could = move |request: &Request| {
        !request.is_inline && !request.opcode.is_rd_atomic() && (1..=most).contains(&request.length)
    };
    let share = share(workload, could);
    (share >= LEAST_GAIN).then(|| Change {
        kind: "inline",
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

fn signal_less(workload: &Workload, _: &Prediction) -> Option<Change> {
    let share = share(workload, |request| request.is_signalled);
    (share > 0.25).then(|| Change {
        kind: "signal less",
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

/// The most of `qps` that one card has.
fn most_on_a_card(workload: &Workload, qps: impl IntoIterator<Item = usize>) -> usize {
    let mut counts = vec![0; workload.cards.len()];
    qps.into_iter().for_each(|qp| counts[workload.qps[qp].node] += 1);
    counts.into_iter().max().unwrap_or(0)
}

fn more_qps(workload: &Workload, _: &Prediction) -> Option<Change> {
    let senders: BTreeSet<_> = requests(workload).map(|request| request.qp).collect();
    let count = most_on_a_card(workload, senders);
    let units = workload.cards[0].profile.units.count as usize;
    let copies = units.div_ceil(count).min(MOST_COPIES);
    (copies > 1).then(|| Change {
        kind: "use more QPs",
        action: format!("post to {} in turn, on each card", copies * count),
        evidence: format!("a QP has one processing unit; the card has {units}, and uses {count}"),
        counter: None,
        apply: Box::new(move |workload| multiply(workload, copies)),
    })
}

/// Gives each pair of a QP and its peer `copies` in all, which take its batches in turn.
fn multiply(workload: &mut Workload, copies: usize) {
    let Workload { qps, threads, .. } = workload;
    let mut clones = HashMap::new();
    let mut uses = vec![0; qps.len()];
    for thread in threads {
        let original = std::mem::take(&mut thread.requests);
        let mut requests = Vec::new();
        let batches = original.split_inclusive(|request| request.ends_batch);
        for batch in batches.clone().cycle().take(batches.count().next_multiple_of(copies)) {
            let copy = uses[batch[0].qp] % copies;
            uses[batch[0].qp] += 1;
            for request in batch {
                let [qp, peer] = [request.qp, request.peer].map(|qp| match copy {
                    0 => qp,
                    _ => *clones.entry((qp, copy)).or_insert_with(|| {
                        qps.push(QpSpec { peer: qps.len(), ..qps[qp] });
                        qps.len() - 1
                    }),
                });
                if qps[qp].transport != Transport::UD {
                    qps[qp].peer = peer;
                    qps[peer].peer = qp;
                }
                requests.push(Request { qp, peer, ..*request });
            }
        }
        thread.requests = requests;
    }
}

fn fewer_qps(workload: &Workload, now: &Prediction) -> Option<Change> {
    let cached = workload.cards[0].profile.caches.qps as usize;
    let count = most_on_a_card(workload, 0..workload.qps.len());
    let misses = now.each(&now.activity.caches.qp.misses);
    let most = (cached / 4).max(1);
    (misses >= MANY_MISSES).then(|| Change {
        kind: "use fewer QPs",
        action: format!("share connections or use datagrams, so that a card sends on about {most}"),
        evidence: format!("at least {count} are in use on a card, which caches {cached}"),
        counter: Some(("caches.qp.misses", |prediction| {
            prediction.each(&prediction.activity.caches.qp.misses)
        })),
        apply: Box::new(move |workload| fold(workload, most)),
    })
}

/// Makes each thread use only its first few connections to each node, `most` on a card in all.
fn fold(workload: &mut Workload, most: usize) {
    let Workload { qps, threads, .. } = workload;
    let group =
        |thread, request: &Request| (thread, qps[request.peer].node, qps[request.qp].transport.0);
    let mut kept = BTreeMap::<_, Vec<_>>::new();
    for (index, thread) in threads.iter().enumerate() {
        kept.extend(thread.requests.iter().map(|request| (group(index, request), Vec::new())));
    }
    let nodes = threads.iter().map(|thread| thread.node).collect::<BTreeSet<_>>().len();
    let each = (most * nodes / kept.len()).max(1);
    for (index, thread) in threads.iter_mut().enumerate() {
        let mut chosen = HashMap::new();
        for request in &mut thread.requests {
            let kept = kept.entry(group(index, request)).or_default();
            let nth = chosen.len();
            let (qp, peer) = *chosen.entry(request.qp).or_insert_with(|| {
                if kept.len() < each {
                    kept.push((request.qp, request.peer));
                    return (request.qp, request.peer);
                }
                kept[nth % each]
            });
            request.peer = if qps[qp].transport == Transport::UD { request.peer } else { peer };
            request.qp = qp;
        }
    }
}

fn spread_atomics(workload: &Workload, _: &Prediction) -> Option<Change> {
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

fn huge_pages(workload: &Workload, now: &Prediction) -> Option<Change> {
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
        action: "put large MRs into pages of 2 MiB".into(),
        evidence,
        counter: Some(("caches.translation.misses", misses)),
        apply: Box::new(move |workload| {
            let large = workload.mrs.iter_mut().filter(|mr| could(mr));
            large.for_each(|mr| mr.page_shift = Some(HUGE_PAGE_SHIFT));
        }),
    })
}
