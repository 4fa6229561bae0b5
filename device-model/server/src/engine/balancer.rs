//! When the fabric is split, and over how many threads.

use std::{num::NonZeroUsize, str::FromStr, time::Duration};

use vhca_fabric::{Fabric, Section, assign};
use vhca_hca::Time;

use super::cores;

/// Each review needs a join, and the workers then take some tens of microseconds to wake.
const REVIEW_EVERY: Duration = Duration::from_millis(20);
/// A thread that works for this share of its time needs help.
const SATURATED: f64 = 0.7;
/// When all threads together work for less than this share of one's time, one is enough.
const QUIET: f64 = 0.5;
/// Threads are given up after so many reviews in a row have found too many. One review may only have
/// met a moment in which a guest had no core, or a thread of the host's had one.
const PATIENCE: u8 = 5;
/// A split that ends sooner than this has cost more than it gained, so the wait before the next doubles.
const USEFUL_SPLIT: Duration = Duration::from_millis(1);
const SHORTEST_WAIT: Duration = Duration::from_micros(50);

/// How many threads run the HCAs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Threads {
    /// As many as help, and as there are free cores.
    #[default]
    Auto,
    /// As many as help, up to this number, whether cores are free or not.
    AtMost(NonZeroUsize),
    /// One for each HCA, even where that is slower.
    Each,
}

impl Threads {
    /// One thread for all HCAs.
    pub const ONE: Self = Self::AtMost(NonZeroUsize::MIN);
}

impl FromStr for Threads {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "each" => Ok(Self::Each),
            _ => {
                text.parse().map(Self::AtMost).or(Err("expected a number from 1, `auto` or `each`"))
            }
        }
    }
}

pub(super) struct Balancer {
    threads: Threads,
    pub(super) most_threads: usize,
    pub(super) most_used: usize,
    /// The section of each HCA, unless the fabric runs whole.
    assignment: Option<Vec<usize>>,
    /// Each thread's time in passes that found work, since the last review.
    work: Vec<Duration>,
    reviewed_at: Time,
    /// The latest reviews in a row that have wanted fewer threads.
    doubts: u8,
    split_at: Time,
    wait: Duration,
    whole_until: Time,
}

impl Balancer {
    pub(super) fn new(threads: Threads, hcas: usize) -> Self {
        let most_threads = match threads {
            Threads::Auto => cores::allowed(),
            Threads::AtMost(most) => most.get(),
            Threads::Each => hcas,
        };
        let most_threads = most_threads.min(hcas).clamp(1, Section::MOST);
        Self {
            threads,
            most_threads,
            most_used: 1,
            assignment: None,
            work: vec![Duration::ZERO; most_threads],
            reviewed_at: Time::default(),
            doubts: 0,
            split_at: Time::default(),
            wait: SHORTEST_WAIT,
            whole_until: Time::default(),
        }
    }

    #[inline]
    pub(super) fn add_work(&mut self, thread: usize, time: Duration) {
        self.work[thread] += time;
    }

    pub(super) fn next_review(&self) -> Time {
        self.reviewed_at + REVIEW_EVERY
    }

    /// Returns each HCA's section, if the fabric is to be split now.
    #[inline]
    pub(super) fn decide(
        &mut self,
        fabric: &mut Fabric,
        now: Time,
        free_cores: impl FnOnce() -> usize,
    ) -> Option<&[usize]> {
        if now >= self.next_review() {
            self.review(fabric, now, free_cores);
        }
        let assignment = self.assignment.as_deref()?;
        (now >= self.whole_until && fabric.can_split()).then(|| {
            self.split_at = now;
            self.most_used = self.most_used.max(section_count(assignment));
            assignment
        })
    }

    pub(super) fn note_join(&mut self, now: Time) {
        if now < self.next_review() {
            let has_paid =
                now.since(self.split_at) >= USEFUL_SPLIT || self.threads == Threads::Each;
            self.wait = if has_paid { SHORTEST_WAIT } else { (self.wait * 2).min(REVIEW_EVERY) };
            self.whole_until = now + self.wait;
        }
    }

    #[cold]
    fn review(&mut self, fabric: &mut Fabric, now: Time, free_cores: impl FnOnce() -> usize) {
        let interval = now.since(std::mem::replace(&mut self.reviewed_at, now));
        let share = |time: Duration| time.div_duration_f64(interval);
        let total = share(self.work.iter().sum());
        let busiest = share(self.work.iter().copied().max().unwrap_or_default());
        self.work.fill(Duration::ZERO);
        let may_split = self.most_threads > 1 && fabric.can_split();
        let threads = match self.threads {
            _ if !may_split => 1,
            Threads::Each if total > 0.0 => self.most_threads,
            _ if total < QUIET => 1,
            Threads::Auto => self.most_threads.min(free_cores()),
            _ => self.most_threads,
        };
        let (flows, hcas) = (fabric.take_flows(), fabric.hca_count());
        let in_use = self.assignment.as_deref().map_or(1, section_count);
        let wanted = if self.threads == Threads::Each {
            Some((0..hcas).map(|hca| hca % threads).collect())
        } else {
            (busiest >= SATURATED || in_use > threads).then(|| assign(hcas, &flows, threads))
        };
        let count = wanted.as_deref().map_or(in_use, section_count);
        self.doubts = if count < in_use { self.doubts.saturating_add(1) } else { 0 };
        if let Some(assignment) = wanted
            && (count >= in_use || self.doubts >= PATIENCE || !may_split)
        {
            if count != in_use {
                tracing::debug!("the HCAs now run on the threads {assignment:?}");
            }
            self.assignment = (count > 1).then_some(assignment);
        }
        fabric.meter(threads > 1 || self.assignment.is_some());
    }
}

fn section_count(assignment: &[usize]) -> usize {
    assignment.iter().max().map_or(1, |last| last + 1)
}

#[cfg(test)]
mod tests {
    use vhca_fabric::{Addressing, Topology};

    use super::*;

    fn fabric() -> Fabric {
        let star = Topology::star(2).unwrap();
        Fabric::new(&star, Addressing::Preset, Default::default(), crate::new_env).unwrap()
    }

    /// Returns a balancer that has just split the fabric, and the time.
    fn split(threads: Threads, fabric: &mut Fabric) -> (Balancer, Time) {
        let mut balancer = Balancer { most_threads: 2, ..Balancer::new(threads, 2) };
        balancer.work = vec![Duration::ZERO; 2];
        balancer.assignment = Some(vec![0, 1]);
        assert!(balancer.decide(fabric, Time::default(), || 2).is_some());
        (balancer, Time::default())
    }

    /// Plays a review after each of `reviews`: each thread's milliseconds of work, and the free cores.
    /// Returns whether the fabric is split after the last.
    fn stays_split(threads: Threads, reviews: &[(u64, usize)]) -> bool {
        let mut fabric = fabric();
        let (mut balancer, mut now) = split(threads, &mut fabric);
        reviews.iter().fold(true, |_, &(work, free_cores)| {
            (0..2).for_each(|thread| balancer.add_work(thread, Duration::from_millis(work)));
            now = now + REVIEW_EVERY;
            balancer.decide(&mut fabric, now, || free_cores).is_some()
        })
    }

    #[test]
    fn threads_are_given_up_when_the_work_or_the_free_cores_stay_away() {
        const BUSY: (u64, usize) = (12, 2);
        assert!(stays_split(Threads::Auto, &[BUSY; 10]));
        for lack in [(4, 2), (12, 1)] {
            assert!(stays_split(Threads::Auto, &[lack, lack, lack, lack, BUSY, lack]));
            assert!(!stays_split(Threads::Auto, &[lack; 5]));
        }
    }

    #[test]
    fn a_fabric_that_is_often_needed_whole_is_seldom_split() {
        let mut fabric = fabric();
        let (mut balancer, mut now) = split(Threads::Auto, &mut fabric);
        let mut splits = 0;
        balancer.note_join(now);
        while now + SHORTEST_WAIT < balancer.next_review() {
            now = now + SHORTEST_WAIT;
            if balancer.decide(&mut fabric, now, || 2).is_some() {
                balancer.note_join(now);
                splits += 1;
            }
        }
        assert_eq!(splits, 7);
    }

    #[test]
    fn a_thread_for_each_hca_needs_no_free_core_but_some_work() {
        assert!(stays_split(Threads::Each, &[(1, 1); 10]));
        assert!(!stays_split(Threads::Each, &[(0, 2); 5]));
    }
}
