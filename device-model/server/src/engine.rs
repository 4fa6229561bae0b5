//! The thread that runs the fabric, and the lock under which other threads reach it.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use vhca_fabric::Fabric;
use vhca_hca::Time;

use crate::pacing::{self, Pace, Pacer};

/// A spinning engine looks at the doorbells this often between two readings of the clock, each of
/// which takes as long as many looks.
const LOOKS_PER_PASS: usize = 128;

/// Runs a fabric in real time.
pub struct Engine {
    fabric: Mutex<Fabric>,
    changed: Condvar,
    start: Instant,
    interrupt: Box<dyn Fn(usize, u32) + Send + Sync>,
    stopping: AtomicBool,
}

/// After a panic the fabric is half changed. With the process gone, guests get errors and do not hang.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            std::process::abort();
        }
    }
}

impl Engine {
    /// `interrupt` is called with an HCA's index, and a bit for each vector to raise.
    pub fn new(fabric: Fabric, interrupt: impl Fn(usize, u32) + Send + Sync + 'static) -> Self {
        Self {
            fabric: Mutex::new(fabric),
            changed: Condvar::new(),
            start: Instant::now(),
            interrupt: Box::new(interrupt),
            stopping: AtomicBool::new(false),
        }
    }

    /// Runs the fabric on this thread, until [`Engine::stop`].
    pub fn run(&self) {
        let _guard = AbortOnPanic;
        pacing::prepare_thread();
        let mut pacer = Pacer::default();
        let mut fabric = self.fabric.lock();
        let mut now = self.now();
        while !self.stopping.load(Ordering::Relaxed) {
            let worked = self.poll(&mut fabric, now) || fabric.has_work();
            MutexGuard::bump(&mut fabric);
            now = self.now();
            if worked {
                pacer.worked(now);
            }
            if fabric.has_work() {
                continue;
            }
            if !fabric.is_polling() {
                self.sleep(&mut fabric, now);
            } else if let Pace::Nap(length) = pacer.idle(now) {
                MutexGuard::unlocked(&mut fabric, || thread::sleep(length));
            } else {
                fabric.watch_doorbells(LOOKS_PER_PASS);
                continue;
            }
            now = self.now();
        }
        self.stopping.store(false, Ordering::Relaxed);
    }

    /// Makes [`Engine::run`] return.
    pub fn stop(&self) {
        let _between_passes = self.fabric.lock();
        self.stopping.store(true, Ordering::Relaxed);
        self.changed.notify_one();
    }

    /// With every UAR parked, only a trapped access or a timer can bring work.
    fn sleep(&self, fabric: &mut MutexGuard<'_, Fabric>, now: Time) {
        match fabric.next_deadline() {
            _ if self.stopping.load(Ordering::Relaxed) => {}
            Some(deadline) => drop(self.changed.wait_for(fabric, deadline.since(now))),
            None => self.changed.wait(fabric),
        }
    }

    /// Does `access` between two passes, and then lets the engine see what it has changed.
    pub fn update<T>(&self, access: impl FnOnce(&mut Fabric, Time) -> T) -> T {
        let _guard = AbortOnPanic;
        let mut fabric = self.fabric.lock();
        let now = self.now();
        // A real card has long sent a WQE by the time that a command could destroy its QP.
        self.poll(&mut fabric, now);
        let result = access(&mut fabric, now);
        // After a wake, this sends the message without waiting for the engine's thread.
        self.poll(&mut fabric, now);
        self.changed.notify_one();
        result
    }

    /// Changes the fabric for arriving traffic, or a periodic look. Those must not wake the engine each
    /// time, as [`Engine::update`] does.
    pub(crate) fn feed<T>(&self, access: impl FnOnce(&mut Fabric, Time) -> T) -> T {
        let _guard = AbortOnPanic;
        let mut fabric = self.fabric.lock();
        let now = self.now();
        let deadline = fabric.next_deadline();
        let result = access(&mut fabric, now);
        self.poll(&mut fabric, now);
        if fabric.has_work() || fabric.next_deadline() != deadline {
            self.changed.notify_one();
        }
        result
    }

    /// Does `access`, which brings the engine no work, between two passes.
    pub fn inspect<T>(&self, access: impl FnOnce(&mut Fabric) -> T) -> T {
        let _guard = AbortOnPanic;
        access(&mut self.fabric.lock())
    }

    fn now(&self) -> Time {
        Time::default() + self.start.elapsed()
    }

    fn poll(&self, fabric: &mut Fabric, now: Time) -> bool {
        fabric.poll(now, &self.interrupt)
    }
}
