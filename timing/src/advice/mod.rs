//! What would limit a program on a real card, and what to change in it.
//!
//! The program's recorded requests are played in the timing model, as fast as the card allows. A
//! piece of advice is a change to those requests, which is played in the same way.

mod changes;
mod recording;
mod replay;

use std::collections::{HashMap, HashSet};

use vhca_abi::ids::Lid;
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
}

/// How a program would fare.
pub struct Report {
    /// The requests that the program has posted.
    pub requests: u64,
    /// The UARs that the program has posted through, each of which counts as a core.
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
    /// Whether the change pays only once the other changes have been made, so `before` and `after` have those.
    pub needs_the_others: bool,
    /// The prediction without the change.
    pub before: Prediction,
    /// The prediction with the change.
    pub after: Prediction,
    /// The counter that the change moves, and that counter's count for each request before and after.
    pub counter: Option<(&'static str, f64, f64)>,
}

impl Recordings {
    /// Has every HCA record its requests from now on.
    pub fn start(fabric: &mut Fabric) {
        fabric.envs().iter_mut().for_each(|env| env.attach(Recording::default()));
    }

    /// Ends the recordings, and takes them.
    pub fn take(fabric: &mut Fabric) -> Self {
        let taken = fabric.envs().iter_mut().map(|env| env.detach::<Recording>());
        let hcas: Vec<_> = taken.map(Option::unwrap_or_default).collect();
        let requests = hcas.iter().flat_map(|hca| hca.samples.values()).flat_map(Sample::requests);
        let lids: HashSet<_> = requests.map(|request| request.peer.0).collect();
        let owners =
            lids.into_iter().filter_map(|lid| Some((lid, fabric.owner_of(lid)?))).collect();
        Self { hcas, owners }
    }

    /// The report, unless no request has been recorded that could be played.
    pub fn advise(&self, profile: &Profile) -> Result<Option<Report>, Error> {
        let Some(replay) = Replay::of(self, profile) else { return Ok(None) };
        let now = replay.predict(&[])?;
        let candidates: Vec<_> =
            changes::ALL.iter().filter_map(|find| find(&replay.workload, &now)).collect();
        let all: Vec<_> = candidates.iter().collect();
        let with_all = (all.len() > 1).then(|| replay.predict(&all)).transpose()?;

        let mut advice = Vec::new();
        let mut taken = Vec::new();
        for change in &candidates {
            let mut best = Advice::of(change, now.clone(), replay.predict(&[change])?, false);
            // Another limit may hide what the change is worth.
            if let Some(with_all) = &with_all
                && !best.as_ref().is_some_and(Advice::is_faster)
            {
                let others: Vec<_> =
                    candidates.iter().filter(|other| other.kind != change.kind).collect();
                let last = Advice::of(change, replay.predict(&others)?, with_all.clone(), true);
                if best.is_none() || last.as_ref().is_some_and(Advice::is_faster) {
                    best = last;
                }
            }
            taken.extend(best.as_ref().map(|_| change));
            advice.extend(best);
        }
        let rank = |advice: &Advice| (!advice.is_faster(), advice.needs_the_others);
        advice.sort_by(|a, b| rank(a).cmp(&rank(b)).then(b.gain().total_cmp(&a.gain())));
        let together = (taken.len() > 1).then(|| replay.predict(&taken)).transpose()?;
        Ok(Some(Report {
            requests: replay.requests,
            cores: replay.workload.threads.len(),
            now,
            advice,
            together,
        }))
    }
}

impl Advice {
    fn of(
        change: &Change,
        before: Prediction,
        after: Prediction,
        needs_the_others: bool,
    ) -> Option<Self> {
        let counter = change.counter.map(|(name, count)| (name, count(&before), count(&after)));
        change.pays(&before, &after).then(|| Self {
            kind: change.kind,
            action: change.action.clone(),
            evidence: change.evidence.clone(),
            needs_the_others,
            before,
            after,
            counter,
        })
    }

    /// Whether the change raises the rate. If not, it only saves PCIe transactions.
    pub fn is_faster(&self) -> bool {
        self.gain() >= 1.0 + changes::LEAST_GAIN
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
        Ok(Prediction {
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
