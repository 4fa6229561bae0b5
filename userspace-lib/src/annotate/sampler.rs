//! Choosing the posts that the checker sees, so that a fast program is slowed by a bounded share.

use std::{
    sync::atomic::{AtomicBool, AtomicI64, AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// Every post is annotated until that has taken this long. More is earned at one part in [`SHARE`].
const CREDIT_NANOS: i64 = 500_000_000;
const SHARE: i64 = 8;
/// Sampling resumes only with this much credit, because some rules need posts that follow each other.
const BURST_NANOS: i64 = 20_000_000;
/// Without credit the clock is read once in this many posts.
const SKIPPED_POSTS: u32 = 64;

/// Threads may race on these fields, which only makes the share less exact.
pub(super) struct Sampler {
    start: Instant,
    /// The time since `start` at which all credit is earned again.
    recovered: AtomicI64,
    is_resting: AtomicBool,
    skips: AtomicU32,
}

impl Sampler {
    pub(super) fn new() -> Self {
        Self {
            start: Instant::now(),
            recovered: 0.into(),
            is_resting: false.into(),
            skips: 0.into(),
        }
    }

    /// Runs `annotate` if there is credit for it.
    pub(super) fn sample(&self, annotate: impl FnOnce()) {
        if let Some(skips) = self.skips.load(Relaxed).checked_sub(1) {
            return self.skips.store(skips, Relaxed);
        }
        let credit = CREDIT_NANOS - (self.recovered.load(Relaxed) - self.now()) / SHARE;
        let is_resting = credit < if self.is_resting.load(Relaxed) { BURST_NANOS } else { 0 };
        self.is_resting.store(is_resting, Relaxed);
        if is_resting {
            self.skips.store(SKIPPED_POSTS, Relaxed);
        } else {
            self.charge(annotate);
        }
    }

    /// Runs `annotate`, and takes its time from the credit.
    pub(super) fn charge(&self, annotate: impl FnOnce()) {
        let before = self.now();
        self.recovered.fetch_max(before, Relaxed);
        annotate();
        self.recovered.fetch_add((self.now() - before) * SHARE, Relaxed);
    }

    /// Gives back time that is spent once for each stack, and so does not grow with the run.
    pub(super) fn excuse(&self, time: Duration) {
        self.recovered.fetch_sub(time.as_nanos() as i64 * SHARE, Relaxed);
    }

    fn now(&self) -> i64 {
        self.start.elapsed().as_nanos() as i64
    }
}
