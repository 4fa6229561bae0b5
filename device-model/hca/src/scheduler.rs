//! Which QP gets the link next. Idle QPs cost nothing here.

use std::collections::VecDeque;

use vhca_abi::ids::QpNumber;

#[derive(Clone, Copy, Default)]
struct Entry {
    in_round: bool,
    acknowledging: bool,
}

/// What a QP may send in its turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// Only its ACK or NAK, which goes ahead of all other QPs' data. A UC or UD QP sends nothing:
    /// it completes the WQEs whose packets its last turn has delivered.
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
