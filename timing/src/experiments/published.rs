//! Measurements of real cards, to show beside the model's figures. The model never reads them.
//!
//! The rates are from Kalia, Kaminsky and Andersen, "Design Guidelines for High Performance RDMA
//! Systems" (USENIX ATC 2016), and from the rc-swarm data of their rdma_bench repository. The
//! latencies are from a public perftest log.

use vhca_profile::Profile;

use self::Use::{Checked, Fitted};
use super::{Experiment, Settings};

/// What a figure has been used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// A value of a shipped profile was chosen to match it.
    Fitted,
    /// The figure only checks the model.
    Checked,
}

/// A measurement, and the experiment that repeats it.
pub struct Published {
    /// The shipped profile.
    pub profile: &'static str,
    /// The experiment.
    pub experiment: &'static str,
    /// The experiment's variant.
    pub variant: &'static str,
    /// The settings that pick one place of the experiment's sweeps.
    pub settings: &'static [(&'static str, u32)],
    /// The figure.
    pub value: f64,
    /// Whether a profile is fitted to it.
    pub used: Use,
}

macro_rules! published {
    ($($profile:ident $experiment:literal $variant:literal [$($key:ident = $setting:literal),+] $value:literal $used:ident;)+) => {
        &[$(Published {
            profile: stringify!($profile),
            experiment: $experiment,
            variant: $variant,
            settings: &[$((stringify!($key), $setting)),+],
            value: $value,
            used: $used,
        }),+]
    };
}

/// Every published measurement.
pub const ALL: &[Published] = published! {
    cib "recv" "header-only" [size = 0] 122.0 Fitted;
    cib "recv" "payload" [size = 8] 82.0 Fitted;
    cib "inline" "inline" [size = 0] 157.0 Checked;
    cib "inline" "inline" [size = 60] 101.6 Checked;
    cib "doorbell" "mmio" [batch = 1, cores = 1] 10.0 Checked;
    cib "multi-queue" "doorbell" [qps = 1] 9.6 Fitted;
    cib "multi-queue" "doorbell" [qps = 2] 18.6 Checked;
    cib "multi-queue" "doorbell" [qps = 4] 32.2 Fitted;
    cib "atomics" "atomic" [counters = 1] 2.24 Fitted;
    cib "atomics" "atomic" [counters = 4096] 52.0 Fitted;
    cib "sequencer" "plain" [cores = 1] 7.0 Fitted;
    cib "sequencer" "batched" [cores = 1] 16.6 Fitted;
    cib "sequencer" "multi-queue" [cores = 1] 27.4 Checked;
    cib "sequencer" "multi-queue" [cores = 6] 97.2 Checked;
    cib "sequencer" "header-only" [cores = 10] 122.0 Checked;
    cib "herd" "plain" [cores = 1] 6.7 Checked;
    cib "herd" "batched" [cores = 1] 12.3 Checked;
    cib "herd" "plain" [cores = 14] 72.8 Fitted;
    cib "herd" "batched" [cores = 14] 98.3 Checked;
    cib "qp-scaling" "read" [qps = 84] 50.3 Checked;
    cib "qp-scaling" "read" [qps = 420] 40.9 Fitted;
    cib "qp-scaling" "read" [qps = 1386] 29.7 Fitted;
    cx3 "recv" "header-only" [size = 0] 34.0 Fitted;
    cx3 "recv" "payload" [size = 8] 21.8 Fitted;
    cx3 "inline" "inline" [size = 0] 32.1 Checked;
    cx3 "inline" "inline" [size = 60] 26.0 Checked;
    cx3 "doorbell" "mmio" [batch = 1, cores = 1] 12.4 Fitted;
    cx3 "multi-queue" "doorbell" [qps = 1] 9.9 Fitted;
    cx3 "multi-queue" "doorbell" [qps = 2] 19.6 Checked;
    cx3 "multi-queue" "doorbell" [qps = 4] 19.7 Checked;
    cx3 "atomics" "atomic" [counters = 1] 2.7 Fitted;
    cx3 "atomics" "atomic" [counters = 4096] 2.7 Checked;
    cx3 "wqe-cache" "read" [outstanding = 16] 21.0 Checked;
    cx3 "wqe-cache" "read" [outstanding = 32] 13.0 Checked;
    cx3 "qp-scaling" "read" [qps = 48] 11.0 Checked;
    cx3 "qp-scaling" "read" [qps = 88] 7.7 Fitted;
    cx3 "qp-scaling" "read" [qps = 176] 2.7 Fitted;
    cx3 "qp-scaling" "read" [qps = 792] 1.2 Fitted;
    cx3 "latency" "write" [size = 2] 0.98 Fitted;
    cx3 "latency" "read" [size = 2] 1.99 Checked;
};

/// The measurement of exactly this card, with exactly these settings.
pub fn find(
    profile: &Profile,
    experiment: &Experiment,
    settings: &Settings,
    variant: &str,
) -> Option<&'static Published> {
    ALL.iter().find(|published| {
        (published.experiment, published.variant) == (experiment.name, variant)
            && experiment
                .trials(profile, published.settings)
                .iter()
                .any(|trial| trial.settings == *settings)
            && Profile::named(published.profile) == Some(*profile)
    })
}
