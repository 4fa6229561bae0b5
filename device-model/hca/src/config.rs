//! What an HCA is made with.

use std::str::FromStr;

use vhca_abi::ids::Lid;
use vhca_wire::Gid;

/// An HCA's identity and the sizes of its caches.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The GUID of the node, and of its port.
    pub guid: u64,
    /// The port's LID.
    pub lid: Lid,
    /// The entries in each of the QP, CQ, key and translation caches, and the WQE cache's lines.
    pub cache: CacheSize,
}

impl Config {
    pub(crate) fn gid(&self) -> Gid {
        Gid::link_local(self.guid)
    }
}

/// The entries in a cache: a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSize(usize);

/// A number that cannot be a cache's size.
#[derive(Debug, thiserror::Error)]
#[error("a cache's size must be a power of two from 1 to {}", CacheSize::MAX)]
pub struct CacheSizeError;

impl CacheSize {
    const MAX: usize = 1 << 16;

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
