//! Finding the profile whose perftest figures are nearest to a real card's.
//!
//! The error of a figure is the logarithm of the model's value over the measured one. A rate is set by
//! whichever resource is busiest, so that error has kinks, and is flat along most keys. Damped
//! Gauss-Newton steps follow it where it is smooth, and jumps of single keys cross the rest.

use std::{num::NonZero, thread};

use nalgebra::{DMatrix, DVector};
use vhca_profile::{KEYS, Key, Profile};

use super::Reading;
use crate::Error;

/// The keys that perftest's figures depend on, and that may have any value.
const SMOOTH: [&str; 10] = [
    "link.latency_ns",
    "link.roce_ns",
    "pcie.round_trip_ns",
    "units.send_ns",
    "units.receive_ns",
    "units.dma_ns",
    "units.read_bytes",
    "cpu.wqe_ns",
    "cpu.post_ns",
    "cpu.mmio_ns",
];
/// Those that have a few values on real hardware, or that have no slope while they are too large to matter.
const STEPPED: [(&str, &[u32]); 6] = [
    ("units.read_bytes", &[1200, 1800, 2700, 4000, 6000, 9000, 14_000, 21_000, 32_000]),
    ("caches.translations", &[128, 4096]),
    ("link.ports", &[1]),
    ("link.gbps", &[10, 25, 40, 50, 56, 100, 200, 400, 800]),
    ("pcie.generation", &[2, 3, 4, 5]),
    ("pcie.lanes", &[4, 8, 16]),
];
/// The search looks at no more readings than this, and at none with longer messages if it has others.
const MAX_SAMPLES: usize = 48;
const LONG_BYTES: u32 = 1 << 23;
const MAX_STARTS: usize = 2;
const MAX_ROUNDS: usize = 12;
/// The factors by which a key jumps, in one round after another.
const JUMPS: [f64; 3] = [2.0, 1.45, 1.15];
/// A mean error below this is within the noise of perftest.
const GOOD_ENOUGH: f64 = 0.004;
/// The share by which a key changes, to see how the figures follow it.
const NUDGE: f64 = 0.08;

/// A fitted profile.
pub struct Fit {
    /// The place among the bases of the one from which the search began.
    pub base: usize,
    /// The profile. A key on which no reading depends has the base's value, and is assumed.
    pub profile: Profile,
    /// What the profile gives for each reading.
    pub predictions: Vec<f64>,
}

#[derive(Clone)]
struct Candidate {
    profile: Profile,
    errors: DVector<f64>,
}

struct Search {
    samples: Vec<Reading>,
}

/// Fits a profile to `readings`, beginning with the nearest of `bases`, and then the next nearest.
pub fn fit(readings: &[Reading], bases: &[Profile]) -> Result<Fit, Error> {
    let search = Search::new(readings);
    let mut starts = Vec::from_iter(search.judge(bases.to_vec())?.into_iter().enumerate());
    starts.sort_by(|a, b| a.1.error().total_cmp(&b.1.error()));
    let mut found = None::<(usize, Candidate)>;
    for (base, start) in starts.into_iter().take(MAX_STARTS) {
        let to_beat = found.as_ref().map_or(f64::INFINITY, |found| found.1.error());
        if to_beat >= GOOD_ENOUGH {
            let end = search.improve(start)?;
            found = if end.error() < 0.9 * to_beat { Some((base, end)) } else { found };
        }
    }
    let (base, best) = found.ok_or(Error::Invalid("a fit needs a base"))?;
    let profile = search.mark(&best, &bases[base])?;
    let predictions = in_parallel(readings, |it| Ok(it.test.predict(&profile, it.bytes)?.value))?;
    Ok(Fit { base, profile, predictions })
}

impl Candidate {
    /// The root of the mean square error.
    fn error(&self) -> f64 {
        self.errors.norm() / (self.errors.len() as f64).sqrt()
    }

    /// Returns the best of `others` if that is clearly better, so that noise moves no key.
    fn or_better(self, others: Vec<Self>) -> Self {
        let best = others.into_iter().min_by(|a, b| a.error().total_cmp(&b.error()));
        best.filter(|best| best.error() < 0.98 * self.error()).unwrap_or(self)
    }
}

impl Search {
    /// Takes readings evenly from each test, with the smallest and the largest size of each.
    fn new(readings: &[Reading]) -> Self {
        let tests: Vec<_> = readings.chunk_by(|a, b| a.test == b.test).collect();
        let each = (MAX_SAMPLES / tests.len().max(1)).max(2);
        let samples = tests.into_iter().flat_map(|rows| {
            let short = rows.iter().take_while(|row| row.bytes <= LONG_BYTES).count().max(1);
            let count = each.min(short);
            (0..count).map(move |nth| rows[nth * (short - 1) / (count - 1).max(1)])
        });
        let samples: Vec<_> = samples.collect();
        Self {
            samples: samples
                .iter()
                .copied()
                .step_by(samples.len().div_ceil(2 * MAX_SAMPLES).max(1))
                .collect(),
        }
    }

    fn judge(&self, profiles: Vec<Profile>) -> Result<Vec<Candidate>, Error> {
        in_parallel(&profiles, |&profile| {
            let error =
                |it: &Reading| Ok((it.test.predict(&profile, it.bytes)?.value / it.value).ln());
            let errors = self.samples.iter().map(error).collect::<Result<Vec<_>, Error>>()?;
            Ok(Candidate { profile, errors: errors.into() })
        })
    }

    /// Jumps and descends in turn, until no size of jump helps.
    fn improve(&self, mut best: Candidate) -> Result<Candidate, Error> {
        let mut vain_rounds = 0;
        for factor in JUMPS.into_iter().cycle().take(MAX_ROUNDS) {
            if best.error() < GOOD_ENOUGH || vain_rounds == JUMPS.len() {
                break;
            }
            let before = best.error();
            best = self.descend(self.jump(best, factor)?)?;
            vain_rounds = if best.error() > 0.95 * before { vain_rounds + 1 } else { 0 };
        }
        Ok(best)
    }

    /// Tries other links and buses, and each smooth key at `factor` times less and more.
    fn jump(&self, mut best: Candidate, factor: f64) -> Result<Candidate, Error> {
        let stepped = STEPPED.into_iter().map(|(name, values)| (name, Some(values)));
        for (name, values) in stepped.chain(SMOOTH.map(|name| (name, None))) {
            if best.error() < GOOD_ENOUGH {
                break;
            }
            let now = value(&best.profile, name);
            let values = values.map_or(vec![now / factor, now * factor], |all| {
                all.iter().map(|&it| it.into()).collect()
            });
            let others = values.into_iter().filter(|&other| other != now);
            let others =
                self.judge(others.map(|other| with(best.profile, name, other)).collect())?;
            best = best.or_better(others);
        }
        Ok(best)
    }

    /// Takes Levenberg-Marquardt steps in the logarithms of the smooth keys, while they help.
    fn descend(&self, mut best: Candidate) -> Result<Candidate, Error> {
        while best.error() >= GOOD_ENOUGH {
            let slopes = self.slopes(&best)?;
            let step = |damping: f64| {
                let normal = slopes.tr_mul(&slopes)
                    + DMatrix::identity(SMOOTH.len(), SMOOTH.len()) * damping;
                let steps = normal.cholesky()?.solve(&-slopes.tr_mul(&best.errors));
                Some(SMOOTH.into_iter().zip(&steps).fold(best.profile, |profile, (name, step)| {
                    with(
                        profile,
                        name,
                        value(&profile, name).max(1.0) * step.clamp(-1.0, 1.0).exp(),
                    )
                }))
            };
            let before = best.error();
            let steps =
                self.judge([0.001, 0.01, 0.1, 1.0].into_iter().filter_map(step).collect())?;
            best = best.or_better(steps);
            if best.error() == before {
                break;
            }
        }
        Ok(best)
    }

    /// How each error follows the logarithm of each smooth key.
    fn slopes(&self, at: &Candidate) -> Result<DMatrix<f64>, Error> {
        let nudge = |name| with(at.profile, name, value(&at.profile, name) * (1.0 + NUDGE) + 1.0);
        let nudged = self.judge(SMOOTH.map(nudge).into())?;
        let columns = SMOOTH.into_iter().zip(nudged).map(|(name, other)| {
            let change = (value(&other.profile, name) / value(&at.profile, name).max(0.5)).ln();
            (other.errors - &at.errors) / change.max(f64::MIN_POSITIVE)
        });
        Ok(DMatrix::from_columns(&columns.collect::<Vec<_>>()))
    }

    /// Marks as assumed each cost that has not moved, and on which no sample depends. Limits stay as in `base`.
    fn mark(&self, best: &Candidate, base: &Profile) -> Result<Profile, Error> {
        let slopes = self.slopes(best)?;
        let mut profile = *base;
        for key in KEYS.iter().filter(|key| !key.name.starts_with("limits.")) {
            let column = SMOOTH.iter().position(|name| *name == key.name);
            let is_shown = column.is_some_and(|column| slopes.column(column).amax() > 0.02);
            profile = with(profile, key.name, key.get(&best.profile).into());
            if !is_shown && key.get(&best.profile) == key.get(base) {
                profile.assume(key.name);
            }
        }
        Ok(profile)
    }
}

fn value(profile: &Profile, name: &str) -> f64 {
    Key::named(name).map_or(0.0, |key| key.get(profile).into())
}

/// `profile` with a key at the nearest value that it may have.
fn with(mut profile: Profile, name: &str, value: f64) -> Profile {
    if let Some(key) = Key::named(name) {
        // Only a key that takes powers of two refuses a value in its range, and none of those changes.
        _ = profile.set(name, &key.clamp(value.round() as u32).to_string());
    }
    profile
}

fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, Error> + Sync,
) -> Result<Vec<R>, Error> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        let parts = items.chunks(items.len().div_ceil(cores).max(1));
        let workers: Vec<_> =
            parts.map(|part| scope.spawn(|| part.iter().map(&work).collect::<Vec<_>>())).collect();
        let results = workers
            .into_iter()
            .map(|worker| worker.join().unwrap_or_else(|_| vec![Err(Error::Lost)]));
        results.flatten().collect()
    })
}
