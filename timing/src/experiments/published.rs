//! Measurements of real cards, to show beside the model's figures. The model never reads them.
//!
//! Documentation/calibration.md names the source of each.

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
    /// The keys of the profile in which the measured set-up differed.
    pub changes: Changes,
}

/// Keys of a profile, with their values.
pub type Changes = &'static [(&'static str, &'static str)];

/// SMART's hosts have PCIe 3.0, and its WRITEs are not inline.
const SMART: Changes = &[("pcie.generation", "3"), ("limits.inline_bytes", "0")];
/// These two nodes were not back to back.
const SECOND_SITE: Changes = &[("link.latency_ns", "570")];

impl Published {
    /// The card and the host that were measured.
    pub fn card(&self) -> Option<Profile> {
        let mut profile = Profile::named(self.profile)?;
        self.changes.iter().try_for_each(|(key, value)| profile.set(key, value)).ok()?;
        Some(profile)
    }
}

macro_rules! published {
    ($($profile:ident $experiment:literal $variant:literal [$($key:ident = $setting:literal),+] $value:literal $used:ident $($changes:ident)?;)+) => {
        &[$(Published {
            profile: stringify!($profile),
            experiment: $experiment,
            variant: $variant,
            settings: &[$((stringify!($key), $setting)),+],
            value: $value,
            used: $used,
            changes: [$($changes,)? &[]][0],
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
    cx6 "wqe-cache" "read" [cores = 12, outstanding = 1, size = 8] 5.1 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 12, outstanding = 1, size = 8] 4.99 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 12, outstanding = 8, size = 8] 21.8 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 12, outstanding = 8, size = 8] 20.3 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 12, outstanding = 16, size = 8] 31.1 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 12, outstanding = 16, size = 8] 29.5 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 12, outstanding = 32, size = 8] 40.4 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 12, outstanding = 32, size = 8] 38.7 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 48, outstanding = 1, size = 8] 18.5 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 48, outstanding = 1, size = 8] 17.4 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 48, outstanding = 8, size = 8] 75.5 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 48, outstanding = 8, size = 8] 68.6 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 48, outstanding = 16, size = 8] 102.5 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 48, outstanding = 16, size = 8] 85.8 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 48, outstanding = 32, size = 8] 104.0 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 48, outstanding = 32, size = 8] 69.9 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 72, outstanding = 1, size = 8] 25.8 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 72, outstanding = 1, size = 8] 24.1 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 72, outstanding = 8, size = 8] 98.6 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 72, outstanding = 8, size = 8] 81.6 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 72, outstanding = 16, size = 8] 107.1 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 72, outstanding = 16, size = 8] 67.0 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 72, outstanding = 32, size = 8] 73.2 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 72, outstanding = 32, size = 8] 63.6 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 96, outstanding = 1, size = 8] 33.0 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 96, outstanding = 1, size = 8] 30.2 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 96, outstanding = 8, size = 8] 111.0 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 96, outstanding = 8, size = 8] 89.5 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 96, outstanding = 16, size = 8] 78.1 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 96, outstanding = 16, size = 8] 62.8 Fitted SMART;
    cx6 "wqe-cache" "read" [cores = 96, outstanding = 32, size = 8] 55.2 Fitted SMART;
    cx6 "wqe-cache" "write" [cores = 96, outstanding = 32, size = 8] 63.1 Fitted SMART;
    cx6 "sharing" "shared-uars" [cores = 1] 1.92 Fitted SMART;
    cx6 "sharing" "shared-uars" [cores = 8] 14.8 Fitted SMART;
    cx6 "sharing" "shared-uars" [cores = 32] 39.1 Fitted SMART;
    cx6 "sharing" "shared-uars" [cores = 64] 23.0 Fitted SMART;
    cx6 "sharing" "shared-uars" [cores = 96] 19.2 Fitted SMART;
    cx6 "sharing" "shared-qp" [cores = 1] 1.9 Fitted SMART;
    cx6 "sharing" "shared-qp" [cores = 8] 0.58 Fitted SMART;
    cx6 "sharing" "shared-qp" [cores = 32] 0.34 Fitted SMART;
    cx6 "sharing" "shared-qp" [cores = 64] 0.26 Fitted SMART;
    cx6 "sharing" "shared-qp" [cores = 96] 0.26 Fitted SMART;
    cx6 "bandwidth" "read" [size = 4194304, qps = 1] 184.0 Fitted;
    cx5 "latency" "write" [size = 2] 0.95 Fitted;
    cx5 "mtu" "ib" [mtu = 4096] 97.4 Checked;
    cx5 "latency" "write" [size = 2, roce = 1] 1.10 Fitted;
    cx5 "latency" "write" [size = 4096, roce = 1] 2.58 Checked;
    cx5 "mtu" "roce" [mtu = 4096] 96.0 Checked;
    cx5 "mtu" "roce" [mtu = 1024] 90.5 Checked;
    cx5 "latency" "write" [size = 2, roce = 1] 1.58 Fitted SECOND_SITE;
    cx5 "latency" "read" [size = 2, roce = 1] 2.69 Checked SECOND_SITE;
    cx5 "latency" "atomic" [size = 8, roce = 1] 2.65 Checked SECOND_SITE;
    cx5 "message-rate" "atomic" [qps = 1, roce = 1] 2.17 Fitted SECOND_SITE;
    cx7 "latency" "send" [size = 2] 1.27 Fitted;
    cx7 "bandwidth" "write" [size = 65536, qps = 1] 392.0 Checked;
    cx7 "bandwidth" "read" [size = 65536, qps = 1] 329.0 Fitted;
    cx7 "bandwidth" "write" [size = 4194304, qps = 1] 365.0 Checked;
    cx7 "bandwidth" "read" [size = 4194304, qps = 1] 320.0 Checked;
    cx7 "bandwidth" "write" [size = 4194304, qps = 2] 392.0 Checked;
    cx7 "bandwidth" "read" [size = 4194304, qps = 2] 390.0 Checked;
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
            && published.card() == Some(*profile)
    })
}
