//! Experiments on the timing model, most of them after published measurements of real cards.

mod caches;
mod dispersion;
mod herd;
mod matching;
mod messages;
mod odp;
pub mod published;
mod receive_memory;
mod rpc;
mod sequencer;
mod sharing;
mod transfers;

use std::ops::RangeInclusive;

use vhca_profile::Profile;

use crate::{
    Error,
    model::{Measurement, Resource},
};

/// The requests over which a rate is measured.
const REQUESTS: u64 = 30_000;

/// Every experiment.
pub const ALL: [Experiment; 21] = [
    messages::DOORBELL,
    messages::INLINE,
    messages::RECV,
    messages::MULTI_QUEUE,
    caches::WQE_CACHE,
    sharing::EXPERIMENT,
    caches::MR_CACHE,
    caches::QP_SCALING,
    messages::ATOMICS,
    messages::DEVICE_ATOMICS,
    sequencer::EXPERIMENT,
    herd::EXPERIMENT,
    transfers::LATENCY,
    transfers::BANDWIDTH,
    transfers::MESSAGE_RATE,
    transfers::MTU,
    transfers::REGISTRATION,
    odp::EXPERIMENT,
    matching::EXPERIMENT,
    receive_memory::EXPERIMENT,
    dispersion::EXPERIMENT,
];

/// A program, and what can be varied in it.
#[derive(Clone, Copy)]
pub struct Experiment {
    /// The name on the command line.
    pub name: &'static str,
    /// What the program does.
    pub summary: &'static str,
    /// What can be set.
    pub settings: &'static [Setting],
    sweeps: fn(&Profile) -> Vec<Sweep>,
    run: fn(&Profile, &Settings) -> Result<Vec<Outcome>, Error>,
}

/// A number that an experiment takes.
pub struct Setting {
    /// The setting's name.
    pub name: &'static str,
    /// What the setting counts.
    pub meaning: &'static str,
    /// The values that the setting may have.
    pub range: RangeInclusive<u32>,
}

/// One setting that goes through its values, while the others stand still.
struct Sweep {
    axis: &'static str,
    values: Vec<u32>,
    fixed: Vec<(&'static str, u32)>,
}

/// A value for each of an experiment's settings, in their order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings(pub Vec<(&'static str, u32)>);

/// A place at which an experiment is to be run.
#[derive(Clone, Debug)]
pub struct Trial {
    /// The setting that its sweep varies.
    pub axis: &'static str,
    /// The value of every setting.
    pub settings: Settings,
}

/// What one variant of a program has achieved.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The variant.
    pub variant: &'static str,
    /// The figures, by name. The first is the main one.
    pub figures: Vec<(&'static str, f64)>,
    /// For a rate, what limits it.
    pub limit: Option<Resource>,
}

impl Experiment {
    /// The experiment of this name.
    pub fn named(name: &str) -> Option<Self> {
        ALL.into_iter().find(|experiment| experiment.name == name)
    }

    /// The places of its sweeps, with the `chosen` values in place of theirs. Those must be in range.
    /// A value on one sweep's axis leaves out the sweeps along other axes.
    pub fn trials(&self, profile: &Profile, chosen: &[(&str, u32)]) -> Vec<Trial> {
        let mut trials: Vec<Trial> = Vec::new();
        let mut sweeps = (self.sweeps)(profile);
        let is_chosen = |sweep: &Sweep| chosen.iter().any(|chosen| chosen.0 == sweep.axis);
        if sweeps.iter().any(is_chosen) {
            sweeps.retain(is_chosen);
        }
        for Sweep { axis, values, fixed } in sweeps {
            for value in values {
                let given = [&fixed[..], &[(axis, value)], chosen].concat();
                let latest = |&Setting { name, .. }: &Setting| {
                    given.iter().rfind(|given| given.0 == name).map(|given| (name, given.1))
                };
                let settings = Settings(self.settings.iter().filter_map(latest).collect());
                if trials.iter().all(|trial| trial.settings != settings) {
                    trials.push(Trial { axis, settings });
                }
            }
        }
        trials
    }

    /// Runs every variant that the settings allow.
    pub fn run(&self, profile: &Profile, settings: &Settings) -> Result<Vec<Outcome>, Error> {
        (self.run)(profile, settings)
    }
}

impl Setting {
    const fn new(name: &'static str, meaning: &'static str, range: RangeInclusive<u32>) -> Self {
        Self { name, meaning, range }
    }
}

const CORES: Setting = Setting::new("cores", "the cores that work", 1..=128);

impl Sweep {
    fn new(axis: &'static str, values: &[u32], fixed: &[(&'static str, u32)]) -> Self {
        Self { axis, values: values.into(), fixed: fixed.into() }
    }

    /// A sweep from one core to all of them.
    fn of_cores(profile: &Profile, fixed: &[(&'static str, u32)]) -> Self {
        let all = profile.cpu.cores;
        let values = [1, 2, 4, 6, 8, 10, 12, 16, 32, 64].into_iter().filter(|&cores| cores < all);
        Self { axis: "cores", values: values.chain([all]).collect(), fixed: fixed.into() }
    }
}

impl Settings {
    /// The value of a setting, or 0 if there is no such setting.
    pub fn get(&self, name: &str) -> u32 {
        self.0.iter().find(|setting| setting.0 == name).map_or(0, |setting| setting.1)
    }
}

impl Outcome {
    /// An outcome whose variant is still to be [`named`](Self::named).
    fn new(figures: &[(&'static str, f64)]) -> Self {
        Self { variant: "", figures: figures.into(), limit: None }
    }

    fn named(self, variant: &'static str) -> Self {
        Self { variant, ..self }
    }

    /// The mean rate of `nodes`, with what a request costs the cards that are measured.
    fn rate(profile: &Profile, measurement: &Measurement, nodes: &[usize]) -> Self {
        let counts = nodes.iter().map(|&node| measurement.requests[node] as f64);
        let requests: f64 = counts.clone().sum();
        let rates = counts.map(|count| count * 1e3 / measurement.nanoseconds);
        let pcie = profile.config().pcie.of_activity(&measurement.activity);
        let figures = [
            ("mops", rates.sum::<f64>() / nodes.len() as f64),
            ("mmio_writes", pcie.mmio_writes as f64 / requests),
            ("dma_reads", pcie.dma_reads as f64 / requests),
            ("dma_writes", pcie.dma_writes as f64 / requests),
        ];
        Self { limit: Some(measurement.limit.0), ..Self::new(&figures) }
    }
}

/// Runs each variant of a program, and gives the outcome that variant's name.
fn variants<V>(
    named: impl IntoIterator<Item = (&'static str, V)>,
    run: impl Fn(V) -> Result<Outcome, Error>,
) -> Result<Vec<Outcome>, Error> {
    named.into_iter().map(|(variant, how)| Ok(run(how)?.named(variant))).collect()
}

/// A generator that gives the same numbers in every run.
fn random() -> fastrand::Rng {
    fastrand::Rng::with_seed(1)
}
