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
        if now < self.quiet_until { None } else { self.ring_alarms(now) }
    }

    #[cold]
    fn ring_alarms(&mut self, now: Time) -> Option<u32> {
        loop {
            self.quiet_until = self.next_alarm().unwrap_or(Time::NEVER);
            if now < self.quiet_until {
                return None;
            }
            let object = self.alarms.pop_first()?.1;
            match std::mem::take(&mut self.timers[object as usize]).deadline {
                Some(deadline) if deadline <= now => return Some(object),
                later => self.set(object, later),
            }
        }
    }

    #[inline]
    pub(crate) fn next_alarm(&self) -> Option<Time> {
        self.alarms.first().map(|alarm| alarm.0)
    }
}
