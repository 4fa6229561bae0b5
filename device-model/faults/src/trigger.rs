//! When a rule fires.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use fastrand::Rng;

/// Picks from the occasions that a rule looks at. The same seed picks the same ones.
#[derive(Clone, Debug)]
pub struct Trigger {
    pub(crate) chance: f64,
    /// The occasions that pass before the first is considered.
    pub(crate) after: u64,
    pub(crate) every: u64,
    pub(crate) count: u64,
    pub(crate) random: Rng,
    pub(crate) seen: u64,
    /// How often this trigger and its copies have fired.
    pub(crate) firings: Arc<AtomicU64>,
}

impl Trigger {
    /// A trigger that lets `occasions` pass, and then always fires.
    pub fn after(occasions: u64) -> Self {
        Self {
            chance: 1.0,
            after: occasions,
            every: 1,
            count: u64::MAX,
            random: Rng::with_seed(0),
            seen: 0,
            firings: Arc::default(),
        }
    }

    /// Counts an occasion, and returns whether the rule fires for it.
    pub fn fires(&mut self) -> bool {
        self.seen += 1;
        let fires = self.count > 0
            && self.seen > self.after
            && (self.seen - self.after).is_multiple_of(self.every)
            && self.random.f64() < self.chance;
        self.count -= u64::from(fires);
        self.firings.fetch_add(fires.into(), Ordering::Relaxed);
        fires
    }

    /// Returns a random number below `end`, which is not zero.
    pub fn choose(&mut self, end: usize) -> usize {
        self.random.usize(..end)
    }

    /// A copy that counts and chooses by itself.
    pub fn fork(&mut self) -> Self {
        Self { random: self.random.fork(), ..self.clone() }
    }

    /// Returns how often the trigger and its copies have fired.
    pub fn total(&self) -> u64 {
        self.firings.load(Ordering::Relaxed)
    }
}

/// The times of a rule, from when it is added. Only a timed rule waits for packets, or repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// The first.
    pub at: Duration,
    /// The packets of its target that must then pass.
    pub after: Option<u64>,
    /// From each to the next.
    pub every: Duration,
    /// How often the rule fires in all.
    pub count: u64,
    /// After this long it is undone.
    pub lasts: Option<Duration>,
}
