//! Changes to a program's QPs: how many there are, which threads have them, and their attributes.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use vhca_abi::qp::Transport;
use vhca_wire::Mtu;

use super::{
    Change, LEAST_GAIN, LEAST_GAIN_OF_REDESIGN, LEAST_GAIN_OF_SETTING, MANY_MISSES, Prediction,
    requests, share,
};
use crate::model::{
    Resource,
    workload::{QpSpec, Request, Workload},
};

const MOST_COPIES: usize = 64;

/// The most of `qps` that one card has.
fn most_on_a_card(workload: &Workload, qps: impl IntoIterator<Item = usize>) -> usize {
    let mut counts = vec![0; workload.cards.len()];
    qps.into_iter().for_each(|qp| counts[workload.qps[qp].node] += 1);
    counts.into_iter().max().unwrap_or(0)
}

pub(super) fn more_qps(workload: &Workload, now: &Prediction) -> Option<Change> {
    let senders: BTreeSet<_> = requests(workload).map(|request| request.qp).collect();
    let count = most_on_a_card(workload, senders);
    let units = workload.cards[0].profile.units.count as usize;
    if now.limit == Resource::ReadWindow {
        return Some(spread_reads(workload, count));
    }
    // Threads that share a QP are told to take one each instead.
    let posting = workload.posters().iter().map(BTreeSet::len).max().unwrap_or(1).max(1);
    let copies = units.div_ceil(count * posting).min(MOST_COPIES);
    (copies > 1).then(|| Change {
        kind: "use more QPs",
        least_gain: LEAST_GAIN_OF_REDESIGN,
        keys: &["units.count"],
        action: format!("post to {} in turn, on each card", copies * count * posting),
        evidence: format!("a QP has one processing unit; the card has {units}, and uses {count}"),
        counter: None,
        apply: Box::new(move |workload| multiply(workload, copies)),
    })
}

fn spread_reads(workload: &Workload, count: usize) -> Change {
    let bytes = workload.cards[0].profile.units.read_bytes;
    Change {
        kind: "spread READs",
        least_gain: LEAST_GAIN_OF_SETTING,
        keys: Resource::ReadWindow.keys(),
        action: format!("post them to {} QPs in turn", 2 * count),
        evidence: format!(
            "a responder fetches at most {bytes} bytes for one QP in a PCIe round trip"
        ),
        counter: None,
        apply: Box::new(|workload| multiply(workload, 2)),
    }
}

/// The copies that have been made of QPs, by the original and the copy's number.
#[derive(Default)]
struct Clones(HashMap<(usize, usize), usize>);

impl Clones {
    /// Returns `request` on a copy of its QP and its peer. The copy 0 is the original.
    fn redirect(&mut self, qps: &mut Vec<QpSpec>, request: &Request, copy: usize) -> Request {
        let [qp, peer] = [request.qp, request.peer].map(|qp| match copy {
            0 => qp,
            _ => *self.0.entry((qp, copy)).or_insert_with(|| {
                qps.push(QpSpec { peer: qps.len(), ..qps[qp] });
                qps.len() - 1
            }),
        });
        if qps[qp].transport != Transport::UD {
            qps[qp].peer = peer;
            qps[peer].peer = qp;
        }
        Request { qp, peer, ..*request }
    }
}

/// Gives each pair of a QP and its peer `copies` in all, which take its batches in turn.
fn multiply(workload: &mut Workload, copies: usize) {
    let Workload { qps, threads, .. } = workload;
    let mut clones = Clones::default();
    let mut uses = vec![0; qps.len()];
    for thread in threads {
        let original = std::mem::take(&mut thread.requests);
        let mut requests = Vec::new();
        let batches = original.split_inclusive(|request| request.ends_batch);
        for batch in batches.clone().cycle().take(batches.count().next_multiple_of(copies)) {
            let copy = uses[batch[0].qp] % copies;
            uses[batch[0].qp] += 1;
            requests.extend(batch.iter().map(|request| clones.redirect(qps, request, copy)));
        }
        thread.requests = requests;
    }
}

pub(super) fn fewer_qps(workload: &Workload, now: &Prediction) -> Option<Change> {
    let cached = workload.cards[0].profile.caches.qps as usize;
    let count = most_on_a_card(workload, 0..workload.qps.len());
    let misses = now.each(&now.activity.caches.qp.misses);
    let most = (cached / 4).max(1);
    (misses >= MANY_MISSES).then(|| Change {
        kind: "use fewer QPs",
        least_gain: LEAST_GAIN,
        keys: &["caches.qps"],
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

pub(super) fn own_qps(workload: &Workload, _: &Prediction) -> Option<Change> {
    let most = workload.posters().iter().map(BTreeSet::len).max().filter(|&most| most > 1)?;
    Some(Change {
        kind: "give each thread a QP",
        least_gain: LEAST_GAIN_OF_REDESIGN,
        keys: &["cpu.handoff_ns"],
        action: "let each thread post to QPs of its own, in a thread domain of its own".into(),
        evidence: format!("{most} threads post to one QP, and spin for its lock"),
        counter: None,
        apply: Box::new(|workload| {
            let posters = workload.posters();
            let Workload { qps, threads, .. } = workload;
            let mut clones = Clones::default();
            for (index, thread) in threads.iter_mut().enumerate() {
                for request in thread.requests.iter_mut().filter(|it| posters[it.qp].len() > 1) {
                    *request = clones.redirect(qps, request, index + 1);
                    qps[request.qp].uar = None;
                }
            }
        }),
    })
}

pub(super) fn own_uars(workload: &Workload, _: &Prediction) -> Option<Change> {
    let most = workload.contended_uars().iter().map(Vec::len).max()?;
    let uars = workload.cards[0].profile.uars;
    Some(Change {
        kind: "give each thread a UAR",
        least_gain: LEAST_GAIN_OF_REDESIGN,
        keys: Resource::UarLock.keys(),
        action: "create each thread's QPs in a thread domain of its own, with ibv_alloc_td".into(),
        evidence: format!(
            "a context has {} doorbell registers, and {most} QPs of different threads share one under a lock",
            uars.own + uars.shared
        ),
        counter: None,
        apply: Box::new(|workload| workload.qps.iter_mut().for_each(|qp| qp.uar = None)),
    })
}

pub(super) fn shorter_queues(workload: &Workload, _: &Prediction) -> Option<Change> {
    let lines = workload.cards[0].profile.caches.wqe_lines;
    let in_progress = |workload: &Workload| {
        let mut counts = vec![0; workload.cards.len()];
        for (qp, posters) in workload.qps.iter().zip(workload.posters()) {
            counts[qp.node] += if posters.is_empty() { 0 } else { qp.depth };
        }
        counts.into_iter().max().unwrap_or(0)
    };
    let count = in_progress(workload);
    let most = lines / 2;
    (count > lines).then(|| Change {
        kind: "keep fewer in progress",
        least_gain: LEAST_GAIN,
        keys: &["caches.wqe_lines", "units.overlap"],
        action: format!("have at most {most} requests in progress on a card, over all its QPs"),
        evidence: format!("the send queues hold {count}, and the WQE cache has {lines} lines"),
        counter: Some(("dma.wqe.reads", |prediction| {
            prediction.each(&prediction.activity.dma.wqe.reads)
        })),
        apply: Box::new(move |workload| {
            let share = f64::from(most) / f64::from(in_progress(workload));
            workload
                .qps
                .iter_mut()
                .for_each(|qp| qp.depth = ((f64::from(qp.depth) * share) as u32).max(1));
        }),
    })
}

pub(super) fn larger_mtu(workload: &Workload, _: &Prediction) -> Option<Change> {
    let mtu =
        |request: &Request| workload.qps[request.qp].mtu.map_or(Mtu::MAX, Mtu::from_code_or_max);
    let is_cut =
        |request: &Request| mtu(request) != Mtu::MAX && request.length > mtu(request).bytes();
    let least = requests(workload)
        .filter(|request| is_cut(request))
        .map(|request| mtu(request).bytes())
        .min()?;
    let netdev = if workload.cards[0].is_roce {
        ", and the MTU of the netdevs and switches to 4200"
    } else {
        ""
    };
    Some(Change {
        kind: "raise the MTU",
        least_gain: LEAST_GAIN_OF_SETTING,
        keys: &[],
        action: format!("set path_mtu to IBV_MTU_4096{netdev}"),
        evidence: format!(
            "{:.0}% of the requests are cut into packets of as little as {least} bytes, each with its headers",
            100.0 * share(workload, is_cut)
        ),
        counter: None,
        apply: Box::new(|workload| workload.qps.iter_mut().for_each(|qp| qp.mtu = None)),
    })
}
