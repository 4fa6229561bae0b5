//! One timer for each object of a table. A stopped timer costs nothing here.

use std::collections::BTreeSet;

use crate::time::Time;

#[derive(Clone, Copy, Default)]
struct Timer {
    deadline: Option<Time>,
    /// The timer's place in `alarms`. It may be earlier than the deadline: every ACK moves a
    /// deadline on, and an alarm that rings early is cheaper than moving it each time.
    alarm: Option<Time>,
}

#[derive(Default)]
pub(crate) struct Timers {
    /// By object, up to the highest that has been used.
    timers: Vec<Timer>,
    alarms: BTreeSet<(Time, u32)>,
}

impl Timers {
    /// Starts, moves or stops a timer. `object` must be within its table, which bounds the growth.
    #[inline]
    pub(crate) fn set(&mut self, object: u32, deadline: Option<Time>) {
        let index = object as usize;
        if index >= self.timers.len() {
            self.timers.resize(index + 1, Timer::default());
        }
        let timer = &mut self.timers[index];
        timer.deadline = deadline;
        if let Some(deadline) = deadline
            && timer.alarm.is_none_or(|alarm| deadline < alarm)
        {
            if let Some(alarm) = timer.alarm.replace(deadline) {
                self.alarms.remove(&(alarm, object));
            }
            self.alarms.insert((deadline, object));
        }
    }

    /// An object whose timer has run out. The timer is then stopped.
    #[inline]
    pub(crate) fn next_expired(&mut self, now: Time) -> Option<u32> {
        while self.next_alarm()? <= now {
            let object = self.alarms.pop_first()?.1;
            match std::mem::take(&mut self.timers[object as usize]).deadline {
                Some(deadline) if deadline <= now => return Some(object),
                later => self.set(object, later),
            }
        }
        None
    }

    #[inline]
    pub(crate) fn next_alarm(&self) -> Option<Time> {
        self.alarms.first().map(|alarm| alarm.0)
    }
}
