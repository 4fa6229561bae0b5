//! What would limit a program on a real card, and what to change in it.
//!
//! The program's recorded requests are played in the timing model, as fast as the card allows. A
//! piece of advice is a change to those requests, which is played in the same way.

mod changes;
mod recording;
mod replay;

use std::collections::{BTreeSet, HashMap, HashSet};

use vhca_abi::{ids::Lid, qp::LinkLayer};
use vhca_fabric::Fabric;
use vhca_hca::{Activity, Traffic};
use vhca_profile::Profile;

use self::recording::{Recording, Sample};
use self::{changes::Change, replay::Replay};
use crate::{Error, model::Resource};

/// What the HCAs of a fabric have recorded.
pub struct Recordings {
    /// The recording of each HCA.
    hcas: Vec<Recording>,
    /// The HCA that has each LID that a request goes to.
    owners: HashMap<Lid, usize>,
    is_roce: bool,
}

/// How a program would fare.
pub struct Report {
    /// The requests that the program has posted.
    pub requests: u64,
    /// The threads that have posted, each of which counts as a core.
    pub cores: usize,
    /// The prediction for the program as it is.
    pub now: Prediction,
    /// What to change. A change that makes the program faster by itself comes first.
    pub advice: Vec<Advice>,
    /// The prediction with all of those changes, if there are several.
    pub together: Option<Prediction>,
}

/// A program's speed and costs on the card.
#[derive(Clone)]
pub struct Prediction {
    /// The requests, in millions a second.
    pub mops: f64,
    /// The requests' payload, in MB/s.
    pub megabytes: f64,
    /// The busiest resource.
    pub limit: Resource,
    /// The share of the time for which that is busy.
    pub busy: f64,
    /// The profile's assumed keys on which the rate rests: those of the limit, and of each cache that overflows.
    pub assumed: Vec<&'static str>,
    /// What a request costs on PCIe, on all cards together.
    pub costs: Vec<Cost>,
    activity: Activity,
    played: f64,
    stretch: f64,
}

/// The PCIe traffic for one purpose, for each request.
#[derive(Clone, Copy)]
pub struct Cost {
    /// `mmio`, or a purpose of DMA.
    pub purpose: &'static str,
    /// Reads by the card.
    pub reads: f64,
    /// Writes, by the CPU for `mmio` and otherwise by the card.
    pub writes: f64,
    /// The bytes to the card, with headers.
    pub to_device: f64,
    /// The bytes to the host, with headers.
    pub to_host: f64,
}

/// One thing to change.
pub struct Advice {
    /// The kind of change, such as `batch`.
    pub kind: &'static str,
    /// What to do.
    pub action: String,
    /// What shows the need.
    pub evidence: String,
    /// The profile's assumed keys on which the predictions rest.
    pub assumed: Vec<&'static str>,
    /// Whether the change pays only once the other changes have been made, so `before` and `after` have those.
    pub needs_the_others: bool,
    /// The prediction without the change.
    pub before: Prediction,
    /// The prediction with the change.
    pub after: Prediction,
    /// The counter that the change moves, and that counter's count for each request before and after.
    pub counter: Option<(&'static str, f64, f64)>,
    least_gain: f64,
}

impl Recordings {
    /// Has every HCA record its requests from now on.
    pub fn start(fabric: &mut Fabric) {
        for env in fabric.envs() {
            env.attach(Recording::default());
            env.ask_for_threads();
        }
    }

    /// Ends the recordings, and takes them.
    pub fn take(fabric: &mut Fabric) -> Self {
        let is_roce = !fabric.envs().is_empty()
            && fabric.slot(0).0.config().link_layer == LinkLayer::ETHERNET;
        let taken = fabric.envs().iter_mut().map(|env| env.detach::<Recording>());
        let hcas: Vec<_> = taken.map(Option::unwrap_or_default).collect();
        let requests = hcas.iter().flat_map(|hca| hca.samples.values()).flat_map(Sample::requests);
        let lids: HashSet<_> = requests.map(|request| request.peer.0).collect();
        let owners =
            lids.into_iter().filter_map(|lid| Some((lid, fabric.owner_of(lid)?))).collect();
        Self { hcas, owners, is_roce }
    }

    /// The report, unless no request has been recorded that could be played.
    pub fn advise(&self, profile: &Profile) -> Result<Option<Report>, Error> {
        let Some(replay) = Replay::of(self, profile) else { return Ok(None) };
        let now = replay.predict(&[])?;
        let candidates: Vec<_> =
            changes::ALL.iter().filter_map(|find| find(&replay.workload, &now)).collect();
        let mut trials = Trials { replay: &replay, candidates: &candidates, known: HashMap::new() };
        let mut chosen: Vec<_> = (0..candidates.len()).collect();
        // Leaving one change out alters what the others are worth, so they are judged again.
        let mut advice = loop {
            let judged = chosen.iter().map(|&change| trials.judge(change, &chosen, &now));
            let judged = judged.collect::<Result<Vec<_>, _>>()?;
            let useless = chosen.iter().zip(&judged).filter(|(_, judged)| judged.0.is_none());
            match useless.min_by(|a, b| a.1.1.total_cmp(&b.1.1)) {
                Some((&worst, _)) => chosen.retain(|&change| change != worst),
                None => break Vec::from_iter(judged.into_iter().filter_map(|judged| judged.0)),
            }
        };
        let rank = |advice: &Advice| (!advice.is_faster(), advice.needs_the_others);
        advice.sort_by(|a, b| rank(a).cmp(&rank(b)).then(b.gain().total_cmp(&a.gain())));
        let together = (chosen.len() > 1).then(|| trials.predict(&chosen)).transpose()?;
        Ok(Some(Report {
            requests: replay.requests,
            cores: replay.workload.threads.len(),
            now,
            advice,
            together,
        }))
    }
}

/// Predictions for sets of candidate changes, which are named by their indices.
struct Trials<'a> {
    replay: &'a Replay,
    candidates: &'a [Change],
    known: HashMap<Vec<usize>, Prediction>,
}

impl Trials<'_> {
    fn predict(&mut self, changes: &[usize]) -> Result<Prediction, Error> {
        if let Some(known) = self.known.get(changes) {
            return Ok(known.clone());
        }
        let applied: Vec<_> = changes.iter().map(|&change| &self.candidates[change]).collect();
        let prediction = self.replay.predict(&applied)?;
        self.known.insert(changes.into(), prediction.clone());
        Ok(prediction)
    }

    /// The advice to make one of the `chosen` changes, if that pays, and the factor by which it
    /// changes the rate after the others.
    fn judge(
        &mut self,
        index: usize,
        chosen: &[usize],
        now: &Prediction,
    ) -> Result<(Option<Advice>, f64), Error> {
        let change = &self.candidates[index];
        let others: Vec<_> = chosen.iter().copied().filter(|&other| other != index).collect();
        let without = if others.is_empty() { now.clone() } else { self.predict(&others)? };
        let (alone, with_all) = (self.predict(&[index])?, self.predict(chosen)?);
        let gain = with_all.mops / without.mops;
        let is_harmless = alone.mops >= now.mops;
        let profile = &self.replay.workload.cards[0].profile;
        let first = Advice::of(change, profile, now.clone(), alone, false);
        // Another limit may hide what the change is worth.
        let last = Advice::of(change, profile, without, with_all, true)
            .filter(|it| it.is_faster() || is_harmless);
        let best = match (first, last) {
            (Some(first), Some(last)) if !first.is_faster() && last.is_faster() => Some(last),
            (first, last) => first.or(last),
        };
        Ok((
            best.filter(|best| gain >= 1.0 || (best.is_faster() && gain >= 1.0 - changes::NOISE)),
            gain,
        ))
    }
}

/// Those of `keys` whose values are assumed, each once.
fn assumed<'a>(
    profile: &Profile,
    keys: impl IntoIterator<Item = &'a &'static str>,
) -> Vec<&'static str> {
    let keys = keys.into_iter().copied().filter(|key| profile.is_assumed(key));
    Vec::from_iter(keys.collect::<BTreeSet<_>>())
}

impl Advice {
    fn of(
        change: &Change,
        profile: &Profile,
        before: Prediction,
        after: Prediction,
        needs_the_others: bool,
    ) -> Option<Self> {
        let counter = change.counter.map(|(name, count)| (name, count(&before), count(&after)));
        change.pays(&before, &after).then(|| Self {
            kind: change.kind,
            action: change.action.clone(),
            evidence: change.evidence.clone(),
            assumed: assumed(
                profile,
                change.keys.iter().chain(&before.assumed).chain(&after.assumed),
            ),
            needs_the_others,
            before,
            after,
            counter,
            least_gain: change.least_gain,
        })
    }

    /// Whether the change raises the rate. If not, it only saves PCIe transactions.
    pub fn is_faster(&self) -> bool {
        self.gain() >= 1.0 + self.least_gain
    }

    /// The rate after, over the rate before.
    pub fn gain(&self) -> f64 {
        self.after.mops / self.before.mops
    }
}

impl Replay {
    fn predict(&self, changes: &[&Change]) -> Result<Prediction, Error> {
        let mut workload = self.workload.clone();
        changes.iter().for_each(|change| (change.apply)(&mut workload));
        let measurement = workload.finish()?;
        let played = measurement.requests.iter().sum::<u64>() as f64;
        let headers = workload.cards[0].profile.config().pcie;
        let activity = measurement.activity;
        let cost = |purpose, traffic: Traffic| {
            let stretch =
                if matches!(purpose, "payload" | "translation") { self.stretch } else { 1.0 };
            let each = |count: u64| count as f64 * stretch / played;
            Cost {
                purpose,
                reads: each(traffic.dma_reads),
                writes: each(traffic.dma_writes + traffic.mmio_writes),
                to_device: each(traffic.bytes_to_device),
                to_host: each(traffic.bytes_to_host),
            }
        };
        let mmio = headers.of_activity(&Activity {
            doorbells: activity.doorbells.clone(),
            ..Activity::default()
        });
        let dma = activity.dma.by_purpose().map(|(purpose, dma)| cost(purpose, headers.dma(dma)));
        let costs = [cost("mmio", mmio)].into_iter().chain(dma).collect();
        let mops = played * 1e3 / measurement.nanoseconds / self.stretch;
        let (limit, busy) = measurement.limit;
        let caches = &activity.caches;
        let overflows = [
            (&caches.qp, ["caches.qps", "caches.miss_ns"]),
            (&caches.cq, ["caches.cqs", "caches.miss_ns"]),
            (&caches.key, ["caches.keys", "caches.miss_ns"]),
            (&caches.translation, ["caches.translations", "units.overlap"]),
            (&caches.wqe, ["caches.wqe_lines", "units.overlap"]),
        ];
        let overflows = overflows
            .iter()
            .filter(|it| it.0.evictions.get() as f64 >= changes::MANY_MISSES * played);
        let keys = limit.keys().iter().chain(overflows.flat_map(|it| &it.1));
        Ok(Prediction {
            assumed: assumed(&workload.cards[0].profile, keys),
            mops,
            megabytes: mops * self.mean_length,
            limit,
            busy,
            costs,
            activity,
            played,
            stretch: self.stretch,
        })
    }
}

impl Prediction {
    /// The sum of the costs.
    pub fn total(&self) -> Cost {
        let sum = |part: fn(&Cost) -> f64| self.costs.iter().map(part).sum();
        Cost {
            purpose: "all",
            reads: sum(|cost| cost.reads),
            writes: sum(|cost| cost.writes),
            to_device: sum(|cost| cost.to_device),
            to_host: sum(|cost| cost.to_host),
        }
    }

    fn each(&self, counter: &vhca_hca::Counter) -> f64 {
        counter.get() as f64 / self.played
    }

    /// The count for each request, of a counter that grows with a message's length.
    fn each_whole(&self, counter: &vhca_hca::Counter) -> f64 {
        self.each(counter) * self.stretch
    }
}
