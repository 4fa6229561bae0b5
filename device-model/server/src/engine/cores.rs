//! The host's cores that nobody but the engine wants.

use std::{fs::File, os::unix::fs::FileExt, thread, time::Duration};

use vhca_hca::Time;

const LOOK_EVERY: Duration = Duration::from_micros(50);
/// The core is given up after so many looks in a row have found too many threads. One is not enough,
/// since QEMU's main thread runs for a moment whenever a vCPU wakes, just before that has work.
const CROWDED_LOOKS: u8 = 4;
/// A host that has been crowded for so many looks is then asked less often, since there the question
/// takes time from a vCPU.
const BUSY_LOOKS: u8 = 16;
const BUSY_LOOK_EVERY: Duration = Duration::from_micros(500);
/// A count of free cores from just before a join serves the review just after it.
const FREE_COUNT_HOLDS: Duration = Duration::from_millis(5);

pub(crate) struct Cores {
    allowed: usize,
    loadavg: Option<File>,
    /// The latest looks in a row that have found too many threads.
    crowded: u8,
    known_until: Time,
    /// The latest count of free cores, and until when it holds.
    free: (usize, Time),
}

/// Returns the cores that this thread may use, by its affinity and its cgroup's quota.
pub(super) fn allowed() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

impl Cores {
    pub(crate) fn of_this_thread() -> Self {
        Self {
            allowed: allowed(),
            loadavg: File::open("/proc/loadavg").ok(),
            crowded: BUSY_LOOKS,
            known_until: Time::default(),
            free: (1, Time::default()),
        }
    }

    /// Whether every thread that can run has a core, the engine included. The count of threads is the
    /// whole host's, so in a small container on a busy host the answer errs towards no.
    pub(crate) fn has_spare(&mut self, now: Time) -> bool {
        if now >= self.known_until {
            let all_fit = self.runnable_threads().is_some_and(|threads| threads <= self.allowed);
            self.crowded = if all_fit { 0 } else { self.crowded.saturating_add(1) };
            self.known_until =
                now + if self.crowded < BUSY_LOOKS { LOOK_EVERY } else { BUSY_LOOK_EVERY };
        }
        self.crowded < CROWDED_LOOKS
    }

    /// Returns the cores that the engine can have, at least one. `own` of the running threads are
    /// the engine's.
    pub(crate) fn count_free(&mut self, now: Time, own: usize) -> usize {
        if now >= self.free.1 {
            let others = self.runnable_threads().map_or(usize::MAX, |it| it.saturating_sub(own));
            self.free = (self.allowed.saturating_sub(others).max(1), now + FREE_COUNT_HOLDS);
        }
        self.free.0
    }

    /// The fourth field of `/proc/loadavg` is no average, but the threads that can run at this moment.
    fn runnable_threads(&self) -> Option<usize> {
        let mut line = [0; 64];
        let length = self.loadavg.as_ref()?.read_at(&mut line, 0).ok()?;
        let field = str::from_utf8(&line[..length]).ok()?.split(' ').nth(3)?;
        field.split_once('/')?.0.parse().ok().filter(|&threads| threads > 0)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn cores(allowed: usize, loadavg: &str) -> Cores {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(loadavg.as_bytes()).unwrap();
        Cores { allowed, loadavg: Some(file), ..Cores::of_this_thread() }
    }

    fn has_spare(allowed: usize, loadavg: &str) -> bool {
        cores(allowed, loadavg).has_spare(Time::default())
    }

    #[test]
    fn the_engine_gets_the_cores_that_others_leave() {
        let free = |loadavg, own| cores(8, loadavg).count_free(Time::default(), own);
        assert_eq!([1, 3].map(|own| free("0.5 0.5 0.5 5/467 12345\n", own)), [4, 6]);
        assert_eq!([free("0.5 0.5 0.5 40/467 12345\n", 1), free("", 1)], [1, 1]);
    }

    #[test]
    fn a_moment_of_crowding_does_not_cost_the_core() {
        let mut cores = Cores { loadavg: None, crowded: 0, ..Cores::of_this_thread() };
        let looks = [0, 1, 2, 3].map(|look| cores.has_spare(Time::default() + LOOK_EVERY * look));
        assert_eq!(looks, [true, true, true, false]);
    }

    #[test]
    fn a_core_is_spare_only_if_no_thread_waits_for_one() {
        assert!(has_spare(2, "9.52 8.58 7.59 2/467 12345\n"));
        assert!(!has_spare(2, "0.52 0.58 0.59 3/467 12345\n"));
        // A sandboxed kernel may count nothing, not even the thread that asks.
        assert!(!has_spare(2, "0.00 0.00 0.00 0/0 0\n") && !has_spare(2, ""));
    }
}
