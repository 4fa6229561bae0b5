//! `--adversarial`: how long the arming of a CQ waits for a CQE to slip in before it.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use vhca_abi::ids::CqNumber;

/// This is above the sum of the device's own delays of a request.
const LONGEST_WAIT: Duration = Duration::from_millis(80);
/// A CQ's first armings all wait, so that a short program meets one.
const FIRST_WAITS: u32 = 16;
/// After those, one in this many waits, so that a long program still ends.
const ONE_WAIT_IN: u64 = 16;

pub(super) struct LateArm {
    seed: (u64, CqNumber),
    armings: AtomicU32,
}

impl LateArm {
    pub(super) fn new(seed: u64, cq: CqNumber) -> Self {
        Self { seed: (seed, cq), armings: AtomicU32::new(0) }
    }

    pub(super) fn next_wait(&self) -> Duration {
        let count = self.armings.fetch_add(1, Ordering::Relaxed);
        let mut hasher = DefaultHasher::new();
        (self.seed, count).hash(&mut hasher);
        let waits = count < FIRST_WAITS || hasher.finish() % ONE_WAIT_IN == 0;
        LONGEST_WAIT * waits.into()
    }
}
