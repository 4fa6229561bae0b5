//! Whether an engine with nothing to do spins or naps.
//!
//! Spinning answers a doorbell soonest, but only while the engine has a core to itself. If it keeps
//! a vCPU off a core, the doorbell that it waits for cannot ring until the host's scheduler steps
//! in, milliseconds later. The engine tells the two cases apart by results: spins that find work
//! earn credit, spins that find none cost much more, and without credit it naps for a while.
//!
//! If the host has a core to spare, no nap is needed, and the engine spins through a program's pauses.
//! It expects them to be at most twice as long as those so far, so that a burst of MADs costs little.
//!
//! Without one it still lingers after the work that a nap has brought. That message often goes to a vCPU on
//! another core, which answers at once, so a round trip costs one nap and not two.

use std::{num::NonZeroU64, time::Duration};

use vhca_hca::Time;

/// A spin this long without work has failed.
const SPIN_LIMIT: Duration = Duration::from_micros(100);
/// After a longer time without work, a program is idle and has not just paused.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
const FULL_CREDIT: u32 = 64;
const FAILED_SPIN_COST: u32 = 16;
/// How long the engine goes without spinning once its credit is gone. A program that is only slow
/// to start must not pay for long, so the spell doubles each time that spinning fails again.
const SHORTEST_SPELL: Duration = Duration::from_micros(250);
const LONGEST_SPELL: Duration = Duration::from_millis(32);
const LINGER: Duration = Duration::from_micros(4);
/// Falling asleep and waking take several microseconds themselves, so a shorter nap would leave
/// the vCPU on this core no time at all.
const SHORTEST_NAP: Duration = Duration::from_micros(8);
/// Each nap that finds no work is this much longer, which also suits hosts that switch slowly.
const NAP_GROWTH: Duration = Duration::from_micros(3);
const LONGEST_NAP: Duration = Duration::from_micros(200);
/// A nap that a kick will end needs a timer only to park idle UARs. One that is further off than the
/// host's next tick is not programmed into the hardware, which on a virtual host costs a VM exit.
const KICKED_NAP: Duration = Duration::from_millis(12);
/// Trimming the heap takes system calls, so it waits until the engine has been idle for this long.
const IDLE_BEFORE_TRIM: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Pace {
    Spin,
    Nap(Duration),
}

#[derive(Default)]
pub(crate) struct Pacer {
    last_work: Time,
    /// The longest time without work since the engine was last idle.
    longest_pause: Duration,
    /// When work last came after more than [`SHORTEST_SPELL`] without any.
    resumed_at: Time,
    spinning: bool,
    credit: u32,
    spell: Duration,
    nap_until: Time,
    /// The naps since the last work.
    naps: u32,
    /// The last work came after a nap.
    was_woken: bool,
    /// The last work before the heap was last trimmed.
    trimmed_after: Time,
}

impl Pacer {
    /// Notes a pass that found work, and ended at `now`.
    pub(crate) fn worked(&mut self, now: Time) {
        if std::mem::take(&mut self.spinning) {
            self.credit = (self.credit + 1).min(FULL_CREDIT);
        }
        let pause = now.since(self.last_work);
        self.longest_pause =
            if pause > LONGEST_PAUSE { Duration::ZERO } else { self.longest_pause.max(pause) };
        if pause > SHORTEST_SPELL {
            self.resumed_at = now;
        }
        let is_new_program = pause > LONGEST_SPELL;
        if self.credit == FULL_CREDIT || is_new_program {
            self.spell = Duration::ZERO;
        }
        self.last_work = now;
        self.was_woken = self.naps > 0;
        self.naps = 0;
    }

    /// Decides what to do after a pass that found none. `has_spare_core` takes a system call, so it
    /// is asked only in place of a nap.
    pub(crate) fn idle(&mut self, now: Time, has_spare_core: impl FnOnce() -> bool) -> Pace {
        if now.since(self.last_work) < SPIN_LIMIT && now >= self.nap_until {
            self.spinning = true;
            return Pace::Spin;
        }
        if self.was_woken && now.since(self.last_work) < LINGER {
            return Pace::Spin;
        }
        if now.since(self.last_work) < self.longest_pause * 2 && has_spare_core() {
            return Pace::Spin;
        }
        if std::mem::take(&mut self.spinning) {
            self.credit = self.credit.saturating_sub(FAILED_SPIN_COST);
            if self.credit == 0 {
                self.spell = (self.spell * 2).clamp(SHORTEST_SPELL, LONGEST_SPELL);
                self.nap_until = now + self.spell;
            }
        }
        let nap = LONGEST_NAP.min(SHORTEST_NAP + NAP_GROWTH * self.naps);
        self.naps = self.naps.saturating_add(1);
        Pace::Nap(nap)
    }

    /// Returns how long it is until the heap should be trimmed, if there has been work since it was.
    pub(crate) fn until_trim(&self, now: Time) -> Option<Duration> {
        (self.trimmed_after != self.last_work)
            .then(|| IDLE_BEFORE_TRIM.saturating_sub(now.since(self.last_work)))
    }

    pub(crate) fn trimmed(&mut self) {
        self.trimmed_after = self.last_work;
    }

    /// Returns how long to wait in place of `nap`, when a doorbell would come with a kick. While a
    /// program pauses between its requests, the engine must look whether a core has become spare.
    pub(crate) fn wait_for_kick(&self, now: Time, nap: Duration) -> Duration {
        let is_pausing = self.last_work.since(self.resumed_at) < LINGER
            && now.since(self.last_work) < self.longest_pause * 2;
        if is_pausing { nap.max(SPIN_LIMIT) } else { KICKED_NAP }
    }
}

/// Asks the host to end this thread's naps on time. By default they run 50 µs over.
pub(crate) fn prepare_thread() {
    if let Err(error) = rustix::thread::set_current_timer_slack(NonZeroU64::new(1)) {
        tracing::warn!("the engine's naps will be long: cannot set the timer slack: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Pacer {
        fn busy(&mut self, now: Time) -> Pace {
            self.idle(now, || false)
        }
    }

    #[test]
    fn with_a_spare_core_it_spins_through_a_pause_until_the_core_is_wanted() {
        let mut pacer = Pacer::default();
        let at = |milliseconds| Time::default() + Duration::from_millis(milliseconds);
        pacer.worked(at(10));
        assert_eq!(pacer.idle(at(29), || true), Pace::Spin);
        assert_eq!(pacer.busy(at(29)), Pace::Nap(SHORTEST_NAP));
        assert_ne!(pacer.idle(at(30), || true), Pace::Spin);
        pacer.worked(at(100));
        assert_ne!(pacer.idle(at(101), || true), Pace::Spin);
    }

    /// Plays work that comes after each of `gaps`. Returns the share of gaps that began with a spin.
    fn share_of_spins(gaps: &[u64]) -> f64 {
        let (mut pacer, mut now, mut spins) = (Pacer::default(), Time::default(), 0);
        for &gap in gaps.iter().cycle().take(10_000) {
            pacer.worked(now);
            spins += u32::from(pacer.busy(now + LINGER) == Pace::Spin);
            now = now + Duration::from_micros(gap);
            pacer.busy(now);
        }
        f64::from(spins) / 10_000.0
    }

    #[test]
    fn it_spins_through_rare_long_gaps() {
        let mut gaps = [2; 100];
        gaps[99] = 500;
        assert_eq!(share_of_spins(&gaps), 1.0);
    }

    #[test]
    fn a_slow_start_is_soon_forgotten() {
        let mut gaps = [2; 10_000];
        gaps[..5].fill(300);
        assert!(share_of_spins(&gaps) > 0.9);
    }

    #[test]
    fn it_naps_when_every_other_spin_fails() {
        assert!(share_of_spins(&[2, 150]) < 0.02);
    }

    #[test]
    fn without_credit_it_lingers_for_an_answer_but_not_after_one() {
        let now = Time::default() + SPIN_LIMIT;
        let mut pacer = Pacer { nap_until: now + LONGEST_SPELL, ..Pacer::default() };
        assert_eq!(pacer.busy(now), Pace::Nap(SHORTEST_NAP));
        pacer.worked(now);
        assert_eq!(pacer.busy(now + LINGER / 2), Pace::Spin);
        pacer.worked(now + LINGER / 2);
        assert_eq!(pacer.busy(now + LINGER / 2), Pace::Nap(SHORTEST_NAP));
        pacer.worked(now + LINGER);
        assert_eq!(pacer.busy(now + LINGER * 2), Pace::Nap(SHORTEST_NAP));
    }

    #[test]
    fn naps_grow_until_there_is_work() {
        let (mut pacer, now) = (Pacer::default(), Time::default() + SPIN_LIMIT);
        let naps: Vec<_> = (0..100).map(|_| pacer.busy(now)).collect();
        assert_eq!(naps[..2], [SHORTEST_NAP, SHORTEST_NAP + NAP_GROWTH].map(Pace::Nap));
        assert_eq!(naps[99], Pace::Nap(LONGEST_NAP));
        pacer.worked(now);
        assert_eq!(pacer.busy(now + SPIN_LIMIT), Pace::Nap(SHORTEST_NAP));
    }
}
