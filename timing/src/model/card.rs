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
    /// Whether its link is Ethernet. The HCA under it runs InfiniBand all the same.
    pub(crate) is_roce: bool,
}

impl Card {
    pub(crate) fn real(profile: &Profile) -> Self {
        Self { profile: *profile, is_ideal: false, compare_ns: 0, is_roce: false }
    }

    pub(crate) fn ideal(profile: &Profile) -> Self {
        Self { is_ideal: true, ..Self::real(profile) }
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

    /// What a packet of `infiniband` bytes takes of this card's link.
    pub(super) fn link_bytes(&self, infiniband: usize) -> f64 {
        const LRH_AND_VCRC: usize = 10;
        // The preamble, Ethernet's header, IPv4's, UDP's, the FCS and the gap between frames.
        const FRAME: usize = 8 + 14 + 20 + 8 + 4 + 12;
        (if self.is_roce { infiniband - LRH_AND_VCRC + FRAME } else { infiniband }) as f64
    }

    pub(super) fn link_latency(&self) -> f64 {
        let link = self.profile.link;
        f64::from(link.latency_ns + if self.is_roce { link.roce_ns } else { 0 })
    }

    pub(super) fn round_trip(&self) -> f64 {
        self.profile.pcie.round_trip_ns.into()
    }
}
