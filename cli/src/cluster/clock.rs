//! The time that a guest has had to run, by which vhca counts its timeouts.

use std::{
    fs,
    time::{Duration, Instant},
};

/// Reading the clock costs a few files of `/proc` for each of QEMU's threads.
const RESOLUTION: Duration = Duration::from_millis(250);
/// After a longer gap between two readings, vhca itself was stopped or blocked.
const LONGEST_GAP: Duration = Duration::from_secs(2);

/// Counts real time, less that in which QEMU has waited for a CPU of a busy host.
pub(super) struct GuestClock {
    /// The sandbox that QEMU runs in.
    process: u32,
    last_reading: Instant,
    awake: Duration,
    time: Duration,
}

impl GuestClock {
    pub(super) fn new(process: u32) -> Self {
        Self { process, last_reading: Instant::now(), awake: Duration::ZERO, time: Duration::ZERO }
    }

    /// The guest's time so far. The clock advances only while it is read often.
    pub(super) fn now(&mut self) -> Duration {
        let gap = self.last_reading.elapsed();
        if gap >= RESOLUTION {
            self.last_reading = Instant::now();
            let waited = longest_run_delay(self.process);
            self.awake = self.awake.max(self.time + waited) + gap.min(LONGEST_GAP);
            self.time = self.awake - waited;
        }
        self.time
    }
}

/// The most that any thread of `process` or of its descendants has waited on a run queue.
fn longest_run_delay(process: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let delays = threads.flat_map(|thread| {
        let read = |file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
        let own = read("schedstat").split(' ').nth(1).and_then(|delay| delay.parse().ok());
        let children = read("children");
        let children = children.split(' ').filter_map(|child| child.parse().ok());
        children.map(longest_run_delay).chain(own.map(Duration::from_nanos)).max()
    });
    delays.max().unwrap_or_default()
}
