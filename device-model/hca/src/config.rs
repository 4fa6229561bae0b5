//! What differs from one HCA to another.

use std::{str::FromStr, time::Duration};

use vhca_abi::{
    command::{Behaviour, Features, Identity, LinkLayer},
    limits,
};

use crate::{identity, observe::PcieHeaders};

/// The parameters of an HCA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The card that it says it is.
    pub identity: Identity,
    /// The sizes of its caches.
    pub caches: CacheSizes,
    /// The limits and features that it reports.
    pub limits: Limits,
    /// The TLP header sizes with which its PCIe traffic is counted.
    pub pcie: PcieHeaders,
    /// The link that its configuration space reports.
    pub pcie_link: PcieLink,
    /// The link layer of its ports.
    pub link_layer: LinkLayer,
    /// The longest ACK timeout that it waits, whatever a QP asks for.
    pub max_ack_timeout: Option<Duration>,
    /// The shortest ACK timeout, unless the longest is less.
    pub min_ack_timeout: Duration,
}

/// A PCIe link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PcieLink {
    /// The generation, from 1.
    pub generation: u8,
    /// The lanes.
    pub lanes: u8,
}

/// The entries in each cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSizes {
    /// QP contexts.
    pub qps: usize,
    /// CQ contexts.
    pub cqs: usize,
    /// SRQ contexts.
    pub srqs: usize,
    /// Mkey contexts.
    pub keys: usize,
    /// MTT cache entries, each for eight pages.
    pub translations: usize,
    /// Lines of send queues, rounded up to a power of two.
    pub wqe_lines: usize,
}

/// The limits that an HCA reports to its driver. None may be above those of [`limits`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The WQEs in a queue.
    pub queue_wqes: u32,
    /// The entries in a CQ.
    pub cq_entries: u32,
    /// The entries in a gather or scatter list.
    pub sges: u32,
    /// The inline bytes.
    pub inline: u32,
    /// The READs and atomics that a QP's peer may have in progress.
    pub reads: u8,
    /// The optional features.
    pub features: Features,
    /// Whose rules it follows where adapters differ.
    pub behaviour: Behaviour,
}

/// One size for all caches: a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSize(usize);

/// A number that cannot be a cache's size.
#[derive(Debug, thiserror::Error)]
#[error("a cache's size must be a power of two from 1 to {}", CacheSize::MAX)]
pub struct CacheSizeError;

impl CacheSize {
    /// The most entries.
    pub const MAX: usize = 1 << 16;

    /// A cache of `entries` entries.
    pub fn new(entries: usize) -> Result<Self, CacheSizeError> {
        let fits = entries.is_power_of_two() && entries <= Self::MAX;
        fits.then_some(Self(entries)).ok_or(CacheSizeError)
    }

    /// The number of entries.
    pub fn entries(self) -> usize {
        self.0
    }
}

impl Default for CacheSize {
    fn default() -> Self {
        Self(4096)
    }
}

impl FromStr for CacheSize {
    type Err = CacheSizeError;

    fn from_str(text: &str) -> Result<Self, CacheSizeError> {
        Self::new(text.parse().map_err(|_| CacheSizeError)?)
    }
}

impl From<CacheSize> for CacheSizes {
    fn from(CacheSize(size): CacheSize) -> Self {
        Self { qps: size, cqs: size, srqs: size, keys: size, translations: size, wqe_lines: size }
    }
}

impl From<CacheSize> for Config {
    fn from(size: CacheSize) -> Self {
        Self { caches: size.into(), ..Self::default() }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            identity: identity::OWN,
            caches: CacheSizes::default(),
            limits: Limits::default(),
            pcie: PcieHeaders::default(),
            pcie_link: PcieLink { generation: 3, lanes: 16 },
            link_layer: LinkLayer::default(),
            max_ack_timeout: None,
            min_ack_timeout: Duration::ZERO,
        }
    }
}

impl Default for CacheSizes {
    fn default() -> Self {
        CacheSize::default().into()
    }
}

impl Limits {
    /// The same limits, without what the link's transport lacks. No ConnectX is an RNIC.
    pub(crate) fn on(self, link_layer: LinkLayer) -> Self {
        if link_layer != LinkLayer::IWARP {
            return self;
        }
        let features = self.features & Features::SHARED_QUEUES;
        Self { features, behaviour: Behaviour::STRICT, ..self }
    }

    /// The READs and atomics that a QP itself may have in progress. A lowered limit holds for both
    /// the requester and the responder, and so does a ConnectX's.
    pub(crate) fn requested_reads(&self) -> u8 {
        let is_symmetric = self.reads < limits::MAX_READS || self.behaviour == Behaviour::CONNECTX;
        if is_symmetric { self.reads } else { limits::MAX_REQUESTED_READS }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            queue_wqes: limits::MAX_QUEUE_WQES,
            cq_entries: limits::MAX_CQ_ENTRIES,
            // A WQE of eight lines holds these, on every transport.
            sges: 16,
            inline: 444,
            reads: limits::MAX_READS,
            features: Features::ALL,
            behaviour: Behaviour::STRICT,
        }
    }
}
