//! The size of an HCA's caches.

use std::str::FromStr;

/// The entries in each context and translation cache, and the WQE cache's lines: a power of two.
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
