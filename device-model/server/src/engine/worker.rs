//! Running one section, and passing the sections to their threads and back.

use std::{sync::atomic::Ordering, time::Duration};

use crossbeam_utils::{
    CachePadded,
    sync::{Parker, Unparker},
};
use parking_lot::{Mutex, MutexGuard};
use vhca_fabric::Section;
use vhca_hca::Time;

use super::{AbortOnPanic, Engine, LOOKS_PER_PASS, Thread, Whole, pacing::Pace};

pub(super) struct Worker {
    /// The worker holds this while it is awake. Only a split or a join takes it too.
    job: Mutex<Job>,
    /// Only the worker's own thread takes this.
    parker: Mutex<Parker>,
    /// Other workers read this, so it is apart from what its own worker writes in every pass.
    unparker: CachePadded<Unparker>,
}

#[derive(Default)]
struct Job {
    section: Option<Section>,
    /// The time in passes that found work.
    busy: Duration,
}

impl Default for Worker {
    fn default() -> Self {
        let parker = Parker::new();
        let unparker = parker.unparker().clone().into();
        Self { job: Mutex::default(), parker: Mutex::new(parker), unparker }
    }
}

impl Worker {
    /// Ends the worker's sleep, or else its next one.
    pub(super) fn wake(&self) {
        self.unparker.unpark();
    }
}

impl Engine {
    /// Is the thread of worker `index`, which is not the first.
    pub(super) fn work(&self, index: usize) {
        let _guard = AbortOnPanic;
        let mut thread = Thread::prepare();
        while !self.stopping.load(Ordering::Relaxed) {
            self.workers[index].parker.lock().park();
            self.run_section(index, Time::NEVER, &mut thread);
        }
    }

    /// Runs the section of worker `index` up to `until`, or until the whole fabric is needed.
    pub(super) fn run_section(&self, index: usize, until: Time, thread: &mut Thread) {
        let worker = &self.workers[index];
        let mut job = worker.job.lock();
        let mut now = self.now();
        while self.is_split.load(Ordering::Relaxed)
            && now < until
            && let Job { section: Some(section), busy } = &mut *job
        {
            let wake = |peer: usize| self.workers[peer].wake();
            let worked = section.poll(now, &self.interrupt, wake);
            let began = std::mem::replace(&mut now, self.now());
            if worked {
                thread.pacer.worked(now);
                *busy += now.since(began);
            }
            if section.needs_fabric() {
                self.is_split.store(false, Ordering::Relaxed);
                self.workers[0].wake();
            } else if worked || section.has_work() {
                continue;
            } else if let Pace::Nap(nap) = thread.pace(now) {
                let poll = section.is_polling().then_some(now + nap);
                let end = poll.or(section.next_deadline()).unwrap_or(until).min(until);
                MutexGuard::unlocked(&mut job, || {
                    worker.parker.lock().park_timeout(end.since(now))
                });
                now = self.now();
            } else {
                section.watch_doorbells(LOOKS_PER_PASS);
            }
        }
    }

    pub(super) fn hand_out(&self, sections: Vec<Section>) {
        let workers = &self.workers[..sections.len()];
        // A worker may need the fabric as soon as it has its section.
        self.is_split.store(true, Ordering::Relaxed);
        for (worker, section) in workers.iter().zip(sections) {
            worker.job.lock().section = Some(section);
        }
        workers[1..].iter().for_each(Worker::wake);
    }

    /// Takes each section when its pass has ended.
    #[cold]
    pub(super) fn join(&self, whole: &mut Whole) {
        self.is_split.store(false, Ordering::Relaxed);
        let mut sections = Vec::new();
        for (index, worker) in
            self.workers[..std::mem::take(&mut whole.sections)].iter().enumerate()
        {
            let Job { section, busy } = std::mem::take(&mut *worker.job.lock());
            sections.extend(section);
            whole.balancer.add_work(index, busy);
        }
        let now = self.now();
        whole.fabric.join(now, sections);
        whole.balancer.note_join(now);
        self.workers[0].wake();
    }
}
