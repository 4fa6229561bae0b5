//! Which QP gets the link next, and which QPs' timers run. Idle QPs cost nothing here.

use std::collections::{BTreeSet, VecDeque};

use vhca_abi::ids::QpNumber;

use crate::time::Time;

#[derive(Clone, Copy, Default)]
struct Entry {
    deadline: Option<Time>,
    /// The QP's place in `alarms`. It may be earlier than the deadline: every ACK moves a
    /// deadline on, and an alarm that rings early is cheaper than moving it each time.
    alarm: Option<Time>,
    in_round: bool,
    acknowledging: bool,
}

/// What a QP may send in its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// Only its ACK or NAK, which goes ahead of all other QPs' data.
    Acknowledge,
    /// Its responses and its requests.
    Full,
}

#[derive(Default)]
pub(crate) struct Scheduler {
    /// By QP number, up to the highest that has been used.
    entries: Vec<Entry>,
    acknowledgements: VecDeque<QpNumber>,
    round: VecDeque<QpNumber>,
    alarms: BTreeSet<(Time, u32)>,
}

impl Scheduler {
    #[inline]
    pub(crate) fn request(&mut self, qp: QpNumber, turn: Turn) {
        if !std::mem::replace(self.queued(qp, turn), true) {
            match turn {
                Turn::Acknowledge => self.acknowledgements.push_back(qp),
                Turn::Full => self.round.push_back(qp),
            }
        }
    }

    #[inline]
    pub(crate) fn next_turn(&mut self) -> Option<(QpNumber, Turn)> {
        let (qp, turn) = match self.acknowledgements.pop_front() {
            Some(qp) => (qp, Turn::Acknowledge),
            None => (self.round.pop_front()?, Turn::Full),
        };
        *self.queued(qp, turn) = false;
        Some((qp, turn))
    }

    pub(crate) fn has_turns(&self) -> bool {
        !self.acknowledgements.is_empty() || !self.round.is_empty()
    }

    /// Starts, moves or stops a QP's one timer.
    #[inline]
    pub(crate) fn set_timer(&mut self, qp: QpNumber, deadline: Option<Time>) {
        let entry = self.entry(qp);
        entry.deadline = deadline;
        if let Some(deadline) = deadline
            && entry.alarm.is_none_or(|alarm| deadline < alarm)
        {
            if let Some(alarm) = entry.alarm.replace(deadline) {
                self.alarms.remove(&(alarm, qp.0));
            }
            self.alarms.insert((deadline, qp.0));
        }
    }

    /// A QP whose timer has run out. The timer is then stopped.
    #[inline]
    pub(crate) fn next_expired(&mut self, now: Time) -> Option<QpNumber> {
        while self.next_alarm()? <= now {
            let qp = QpNumber(self.alarms.pop_first()?.1);
            let entry = self.entry(qp);
            entry.alarm = None;
            match entry.deadline.take() {
                Some(deadline) if deadline <= now => return Some(qp),
                later => self.set_timer(qp, later),
            }
        }
        None
    }

    #[inline]
    pub(crate) fn next_alarm(&self) -> Option<Time> {
        self.alarms.first().map(|alarm| alarm.0)
    }

    #[inline]
    fn queued(&mut self, qp: QpNumber, turn: Turn) -> &mut bool {
        let entry = self.entry(qp);
        match turn {
            Turn::Acknowledge => &mut entry.acknowledging,
            Turn::Full => &mut entry.in_round,
        }
    }

    /// Callers pass only numbers that the QP table has, which bounds the growth.
    #[inline]
    fn entry(&mut self, qp: QpNumber) -> &mut Entry {
        let index = qp.0 as usize;
        if index >= self.entries.len() {
            self.entries.resize(index + 1, Entry::default());
        }
        &mut self.entries[index]
    }
}
