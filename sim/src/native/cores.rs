//! Two of the host's cores, and the limits that they set to any device in software.

use std::{
    hint::black_box,
    sync::{
        Barrier,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use vhca_abi::limits::PAGE_BYTES;

use crate::error::Error;

/// The first two cores that this process may use.
#[derive(Clone, Copy)]
pub struct Cores {
    allowed: CpuSet,
    pair: [usize; 2],
}

impl Cores {
    /// Finds the two cores.
    pub fn find() -> Result<Self, Error> {
        let allowed = sched_getaffinity(None).map_err(Error::host)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let (first, second) = cores.next().zip(cores.next()).ok_or(Error::OneCore)?;
        Ok(Self { allowed, pair: [first, second] })
    }

    /// The mean time from a store until the other core's answer to it is seen, in one cache line.
    pub fn round_trip(&self, duration: Duration) -> Result<Duration, Error> {
        const STOP: u64 = u64::MAX;
        const TRIPS_PER_CLOCK: usize = 256;
        /// Processors fetch lines in pairs.
        #[repr(align(128))]
        struct Line(AtomicU64);
        let line = Line(AtomicU64::new(0));
        let ask = || {
            let start = Instant::now();
            let mut trips = 0;
            while trips == 0 || start.elapsed() < duration {
                for _ in 0..TRIPS_PER_CLOCK {
                    line.0.store(2 * trips + 1, Ordering::Release);
                    trips += 1;
                    while line.0.load(Ordering::Acquire) != 2 * trips {}
                }
            }
            line.0.store(STOP, Ordering::Release);
            start.elapsed().div_f64(trips as f64)
        };
        let answer = || {
            loop {
                match line.0.load(Ordering::Acquire) {
                    STOP => break,
                    odd if odd % 2 == 1 => line.0.store(odd + 1, Ordering::Release),
                    _ => {}
                }
            }
        };
        self.side_by_side(ask, answer)
    }

    /// Runs `here` on this thread and `beside` on a new one, each on its own core.
    pub(super) fn side_by_side<T>(
        &self,
        here: impl FnOnce() -> T,
        beside: impl FnOnce() + Send,
    ) -> Result<T, Error> {
        let started = Barrier::new(2);
        let outcome = thread::scope(|scope| {
            // A new thread stays on the cores of the one that starts it.
            pin(self.pair[1])?;
            let other = thread::Builder::new().spawn_scoped(scope, || {
                started.wait();
                beside();
            });
            other.map_err(Error::host)?;
            let pinned = pin(self.pair[0]);
            started.wait();
            // `beside` ends only when `here` tells it to, so that must run in any case.
            let value = here();
            pinned.map(|()| value)
        });
        sched_setaffinity(None, &self.allowed).map_err(Error::host)?;
        outcome
    }
}

fn pin(core: usize) -> Result<(), Error> {
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(None, &set).map_err(Error::host)
}

/// The bytes a second at which one thread copies the same cached MiB, a page at a time.
pub fn copy_rate(duration: Duration) -> f64 {
    const MIB: usize = 1 << 20;
    let source = vec![1u8; MIB + PAGE_BYTES];
    let mut target = vec![2u8; MIB + PAGE_BYTES];
    let aligned = |buffer: &[u8]| {
        let start = buffer.as_ptr().align_offset(PAGE_BYTES);
        start..start + MIB
    };
    let source = &source[aligned(&source)];
    let target_range = aligned(&target);
    let start = Instant::now();
    let mut copied = 0;
    while start.elapsed() < duration {
        let pages = target[target_range.clone()].chunks_mut(PAGE_BYTES);
        for (to, from) in pages.zip(source.chunks(PAGE_BYTES)) {
            black_box(to).copy_from_slice(black_box(from));
        }
        copied += MIB;
    }
    copied as f64 / start.elapsed().as_secs_f64()
}
