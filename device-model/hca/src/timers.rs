//! One timer for each object of a table. A stopped timer costs nothing here.

use std::collections::BTreeSet;

use crate::time::Time;

#[derive(Clone, Copy, Default)]
struct Timer {
    deadline: Option<Time>,
    /// The timer's place in `alarms`, which may be earlier than the deadline. Every ACK moves a
    /// deadline on, and an alarm that rings early is cheaper than one that is moved each time.
    alarm: Option<Time>,
}

#[derive(Default)]
pub(crate) struct Timers {
    /// By object, up to the highest that has been used.
    timers: Vec<Timer>,
    alarms: BTreeSet<(Time, u32)>,
    /// No alarm is earlier, so most passes need not look at them.
    quiet_until: Time,
}

impl Timers {
    /// Starts, moves or stops a timer. `object` must be within its table, which bounds the growth.
    #[inline]
    pub(crate) fn set(&mut self, object: u32, deadline: Option<Time>) {
        match (self.timers.get_mut(object as usize), deadline) {
            (Some(timer), None) => timer.deadline = None,
            (Some(timer), Some(due)) if timer.alarm.is_some_and(|alarm| alarm <= due) => {
                timer.deadline = deadline
            }
            (_, Some(due)) => self.set_alarm(object, due),
            (None, None) => {}
        }
    }

    #[cold]
    fn set_alarm(&mut self, object: u32, due: Time) {
        let index = object as usize;
        if index >= self.timers.len() {
            self.timers.resize(index + 1, Timer::default());
        }
        let timer = Timer { deadline: Some(due), alarm: Some(due) };
        if let Some(alarm) = std::mem::replace(&mut self.timers[index], timer).alarm {
            self.alarms.remove(&(alarm, object));
        }
        self.alarms.insert((due, object));
        self.quiet_until = self.quiet_until.min(due);
    }

    /// An object whose timer has run out. The timer is then stopped.
    #[inline(always)]
    pub(crate) fn next_expired(&mut self, now: Time) -> Option<u32> {
        if self.has_expired(now) { self.stop_first() } else { None }
    }

    #[inline(always)]
    pub(crate) fn has_expired(&mut self, now: Time) -> bool {
        now >= self.quiet_until && self.ring_alarms(now)
    }

    #[cold]
    fn stop_first(&mut self) -> Option<u32> {
        let object = self.alarms.pop_first()?.1;
        self.timers[object as usize] = Timer::default();
        Some(object)
    }

    /// Moves on the alarms that ring early. Returns whether the first alarm's timer has run out.
    #[cold]
    fn ring_alarms(&mut self, now: Time) -> bool {
        loop {
            self.quiet_until = self.next_alarm().unwrap_or(Time::NEVER);
            let Some(&(_, object)) = self.alarms.first().filter(|first| first.0 <= now) else {
                return false;
            };
            let deadline = self.timers[object as usize].deadline;
            if deadline.is_some_and(|deadline| deadline <= now) {
                return true;
            }
            self.stop_first();
            self.set(object, deadline);
        }
    }

    #[inline]
    pub(crate) fn next_alarm(&self) -> Option<Time> {
        self.alarms.first().map(|alarm| alarm.0)
    }
}
