//! The time, as the HCA's owner tells it.

use std::{ops::Add, time::Duration};

/// A moment of real or virtual time, in nanoseconds from any fixed start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(u64);

impl Time {
    /// A time that never comes.
    pub const NEVER: Self = Self(u64::MAX);

    /// The nanoseconds since the start, which is what software sees of the clock.
    #[inline]
    pub fn nanoseconds(self) -> u64 {
        self.0
    }

    /// The time from `earlier` until this, or zero.
    #[inline]
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)))
    }
}
