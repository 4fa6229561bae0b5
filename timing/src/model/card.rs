//! A profile's costs, in the form that the model uses.

use vhca_hca::{Config, Limits};
use vhca_profile::Profile;

/// A node of the model: a card and its host.
#[derive(Clone, Copy)]
pub(crate) struct Card {
    pub(crate) profile: Profile,
    /// An ideal node stands for as many real machines as it takes to keep the others busy. Nothing on it takes
    /// any time but the way over PCIe and the network.
    pub(crate) is_ideal: bool,
    /// What comparing a message with one tag takes. No profile has it, since no card publishes it.
    pub(crate) compare_ns: u32,
}

impl Card {
    pub(crate) fn real(profile: &Profile) -> Self {
        Self { profile: *profile, is_ideal: false, compare_ns: 0 }
    }

    pub(crate) fn ideal(profile: &Profile) -> Self {
        Self { profile: *profile, is_ideal: true, compare_ns: 0 }
    }

    /// The model's own queues are not held to the limits that a program's are.
    pub(super) fn config(&self) -> Config {
        let config = self.profile.config();
        let caches = if self.is_ideal { Default::default() } else { config.caches };
        Config { caches, limits: Limits::default(), ..config }
    }

    /// What work of `nanoseconds` on a real node takes on this one.
    pub(super) fn cost(&self, nanoseconds: impl Into<f64>) -> f64 {
        if self.is_ideal { 0.0 } else { nanoseconds.into() }
    }

    pub(super) fn round_trip(&self) -> f64 {
        self.profile.pcie.round_trip_ns.into()
    }
}
