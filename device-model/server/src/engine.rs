//! The thread that runs the fabric, and the lock under which other threads reach it.

use std::{thread, time::Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use vhca_fabric::Fabric;
use vhca_hca::Time;

use crate::{
    guest::Guest,
    pacing::{self, Pace, Pacer},
};

pub(crate) struct Engine {
    fabric: Mutex<Fabric<Guest>>,
    changed: Condvar,
    start: Instant,
}

impl Engine {
    pub(crate) fn new(fabric: Fabric<Guest>) -> Self {
        Self { fabric: Mutex::new(fabric), changed: Condvar::new(), start: Instant::now() }
    }

    /// Runs the fabric for ever.
    pub(crate) fn run(&self) {
        pacing::prepare_thread();
        let mut pacer = Pacer::default();
        let mut fabric = self.fabric.lock();
        loop {
            let now = self.now();
            if poll(&mut fabric, now) || fabric.has_work() {
                pacer.worked(self.now());
            } else if !fabric.is_polling() {
                self.sleep(&mut fabric, now);
            } else if let Pace::Nap(length) = pacer.idle(now) {
                MutexGuard::unlocked(&mut fabric, || thread::sleep(length));
            }
            MutexGuard::bump(&mut fabric);
        }
    }

    /// With every page parked, only a trapped access or a timer can bring work.
    fn sleep(&self, fabric: &mut MutexGuard<'_, Fabric<Guest>>, now: Time) {
        match fabric.next_deadline() {
            Some(deadline) => drop(self.changed.wait_for(fabric, deadline.since(now))),
            None => self.changed.wait(fabric),
        }
    }

    /// Does `access` between two passes, and then lets the engine see what it has changed.
    pub(crate) fn update<T>(&self, access: impl FnOnce(&mut Fabric<Guest>, Time) -> T) -> T {
        let mut fabric = self.fabric.lock();
        let now = self.now();
        // A real card has long sent a WQE by the time that a command could destroy its QP.
        poll(&mut fabric, now);
        let result = access(&mut fabric, now);
        // After a wake, this sends the message without waiting for the engine's thread.
        poll(&mut fabric, now);
        self.changed.notify_one();
        result
    }

    /// Does `access`, which brings the engine no work, between two passes.
    pub(crate) fn inspect<T>(&self, access: impl FnOnce(&mut Fabric<Guest>) -> T) -> T {
        access(&mut self.fabric.lock())
    }

    fn now(&self) -> Time {
        Time::default() + self.start.elapsed()
    }
}

fn poll(fabric: &mut Fabric<Guest>, now: Time) -> bool {
    fabric.poll(now, |_, guest, vectors| guest.interrupt(vectors))
}
