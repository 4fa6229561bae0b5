//! The threads that run the fabric, and the lock under which other threads reach it.
//!
//! The first thread runs the whole fabric. When that keeps it busy, it splits the fabric and gives a
//! section to each worker. Whoever needs the whole fabric joins the sections again.

mod alarm;
mod balancer;
mod cores;
mod pacing;
mod worker;

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use vhca_fabric::Fabric;
use vhca_hca::Time;

pub use self::balancer::Threads;
use self::{
    alarm::Alarm,
    balancer::Balancer,
    cores::Cores,
    pacing::{Pace, Pacer},
    worker::Worker,
};

/// A spinning engine looks at the doorbells this often between two readings of the clock, each of
/// which takes as long as many looks.
const LOOKS_PER_PASS: usize = 128;

/// Runs a fabric in real time.
pub struct Engine {
    whole: Mutex<Whole>,
    alarm: Alarm,
    /// The first is the thread that also runs the whole fabric.
    workers: Box<[Worker]>,
    /// Whether the workers may go on with their sections.
    is_split: AtomicBool,
    start: Instant,
    interrupt: Box<dyn Fn(usize, u32) + Send + Sync>,
    stopping: AtomicBool,
}

struct Whole {
    fabric: Fabric,
    balancer: Balancer,
    /// The sections that the workers have.
    sections: usize,
    /// Whether the first thread waits for the alarm.
    is_asleep: bool,
}

/// What one of the engine's threads knows for itself.
struct Thread {
    pacer: Pacer,
    cores: Cores,
}

impl Thread {
    fn prepare() -> Self {
        pacing::prepare_thread();
        Self { pacer: Pacer::default(), cores: Cores::of_this_thread() }
    }

    fn pace(&mut self, now: Time) -> Pace {
        self.pacer.idle(now, || self.cores.has_spare(now))
    }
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
    pub fn new(
        fabric: Fabric,
        threads: Threads,
        interrupt: impl Fn(usize, u32) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let balancer = Balancer::new(threads, fabric.hca_count());
        Ok(Self {
            workers: (0..balancer.most_threads).map(|_| Worker::default()).collect(),
            whole: Mutex::new(Whole { fabric, balancer, sections: 0, is_asleep: false }),
            alarm: Alarm::new()?,
            is_split: AtomicBool::new(false),
            start: Instant::now(),
            interrupt: Box::new(interrupt),
            stopping: AtomicBool::new(false),
        })
    }

    /// Runs the fabric on this thread and on those that it starts, until [`Engine::stop`].
    pub fn run(&self) {
        thread::scope(|scope| {
            let _guard = AbortOnPanic;
            for index in 1..self.workers.len() {
                let builder = thread::Builder::new().name(format!("vhca-engine{index}"));
                if let Err(error) = builder.spawn_scoped(scope, move || self.work(index)) {
                    tracing::warn!("the device has only {index} threads: {error}");
                    self.whole.lock().balancer.most_threads = index;
                    break;
                }
            }
            let mut thread = Thread::prepare();
            while let Some((sections, until)) = self.run_whole(&mut thread) {
                self.run_section(0, until, &mut thread);
                if self.is_split.load(Ordering::Relaxed) {
                    // After the join, the workers would count as others' threads until they sleep.
                    thread.cores.count_free(self.now(), sections);
                }
            }
            self.workers.iter().for_each(Worker::wake);
        });
        self.stopping.store(false, Ordering::Relaxed);
    }

    /// Returns when the engine stops, or when it has split the fabric: then with the number of
    /// sections, and the time at which they must be joined.
    fn run_whole(&self, thread: &mut Thread) -> Option<(usize, Time)> {
        let mut whole = self.lock();
        let mut now = self.now();
        while !self.stopping.load(Ordering::Relaxed) {
            let worked = self.poll(&mut whole.fabric, now) || whole.fabric.has_work();
            let began = std::mem::replace(&mut now, self.now());
            if worked {
                thread.pacer.worked(now);
                whole.balancer.add_work(0, now.since(began));
            }
            let Whole { fabric, balancer, .. } = &mut *whole;
            if let Some(assignment) =
                balancer.decide(fabric, now, || thread.cores.count_free(now, 1))
            {
                let sections = fabric.split(assignment);
                let until =
                    fabric.next_own_deadline().unwrap_or(Time::NEVER).min(balancer.next_review());
                whole.sections = sections.len();
                self.hand_out(sections);
                return Some((whole.sections, until));
            }
            MutexGuard::bump(&mut whole);
            if whole.fabric.has_work() {
                continue;
            }
            if !whole.fabric.is_polling() {
                match thread.pacer.until_trim(now) {
                    Some(Duration::ZERO) => {
                        MutexGuard::unlocked(&mut whole, crate::heap::trim);
                        thread.pacer.trimmed();
                    }
                    longest => self.sleep(&mut whole, now, longest),
                }
            } else if let Pace::Nap(length) = thread.pace(now) {
                if whole.fabric.can_nap() {
                    self.sleep(&mut whole, now, Some(thread.pacer.wait_for_kick(now, length)));
                } else {
                    MutexGuard::unlocked(&mut whole, || thread::sleep(length));
                }
            } else {
                whole.fabric.watch_doorbells(LOOKS_PER_PASS);
                continue;
            }
            now = self.now();
        }
        None
    }

    /// Makes [`Engine::run`] return.
    pub fn stop(&self) {
        let mut whole = self.lock();
        self.stopping.store(true, Ordering::Relaxed);
        self.wake(&mut whole);
    }

    /// Sleeps until the fabric's next deadline, for `longest` at most, or until a trapped access or a
    /// kick comes.
    fn sleep(&self, whole: &mut MutexGuard<'_, Whole>, now: Time, longest: Option<Duration>) {
        let deadline = whole.fabric.next_deadline().map(|deadline| deadline.since(now));
        // The reset comes before the fabric's last look, and off the path from a kick to its packet.
        self.alarm.reset();
        whole.fabric.set_napping(true);
        if !whole.fabric.watch_doorbells(1) && !self.stopping.load(Ordering::Relaxed) {
            whole.is_asleep = true;
            MutexGuard::unlocked(whole, || {
                self.alarm.wait(deadline.into_iter().chain(longest).min())
            });
            whole.is_asleep = false;
        }
        whole.fabric.set_napping(false);
    }

    fn wake(&self, whole: &mut Whole) {
        if std::mem::take(&mut whole.is_asleep) {
            self.alarm.ring();
        }
    }

    pub(crate) fn alarm(&self) -> &Alarm {
        &self.alarm
    }

    /// Takes the fabric's lock, and joins the sections. No packet is then on its way.
    fn lock(&self) -> MutexGuard<'_, Whole> {
        let mut whole = self.whole.lock();
        if whole.sections > 0 {
            self.join(&mut whole);
        }
        whole
    }

    /// Does `access` between two passes, and then lets the engine see what it has changed.
    pub fn update<T>(&self, access: impl FnOnce(&mut Fabric, Time) -> T) -> T {
        let _guard = AbortOnPanic;
        let mut whole = self.lock();
        let (fabric, now) = (&mut whole.fabric, self.now());
        // A real card has long sent a WQE by the time that a command could destroy its QP.
        self.poll(fabric, now);
        let result = access(fabric, now);
        // After a wake, this sends the message without waiting for the engine's thread.
        self.poll(fabric, now);
        self.wake(&mut whole);
        result
    }

    /// Changes the fabric for arriving traffic, or a periodic look. Those must not wake the engine each
    /// time, as [`Engine::update`] does.
    pub(crate) fn feed<T>(&self, access: impl FnOnce(&mut Fabric, Time) -> T) -> T {
        let _guard = AbortOnPanic;
        let mut whole = self.lock();
        let (fabric, now) = (&mut whole.fabric, self.now());
        let deadline = fabric.next_deadline();
        let result = access(fabric, now);
        self.poll(fabric, now);
        if fabric.has_work() || fabric.next_deadline() != deadline {
            self.wake(&mut whole);
        }
        result
    }

    /// Does `access`, which brings the engine no work, between two passes.
    pub fn inspect<T>(&self, access: impl FnOnce(&mut Fabric) -> T) -> T {
        let _guard = AbortOnPanic;
        access(&mut self.lock().fabric)
    }

    /// Returns the most sections that the fabric has had.
    pub fn most_sections(&self) -> usize {
        self.whole.lock().balancer.most_used
    }

    fn now(&self) -> Time {
        Time::default() + self.start.elapsed()
    }

    fn poll(&self, fabric: &mut Fabric, now: Time) -> bool {
        fabric.poll(now, &self.interrupt)
    }
}
