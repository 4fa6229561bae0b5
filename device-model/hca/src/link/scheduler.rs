//! Which QP gets the link next. Idle QPs cost nothing here.

use std::collections::VecDeque;

use vhca_abi::ids::QpNumber;

/// The kind of quantum that a QP waits for. Each class has a queue of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TxClass {
    /// The QP sends only its ACK or NAK. A UC or UD QP sends nothing, and completes the WQEs whose
    /// packets its last quantum has delivered.
    Ack,
    /// The QP sends responses and requests, and had nothing left after its last quantum.
    Latency,
    /// The QP sends responses and requests, for which its last quantum was too short.
    Bulk,
}

impl TxClass {
    /// A QP waits for only one of the two kinds that carry data.
    #[inline]
    fn mark(self) -> u8 {
        if self == Self::Ack { 1 } else { 2 }
    }
}

#[derive(Default)]
pub(crate) struct Scheduler {
    /// The classes that each QP waits for, up to the highest QP number that has been used.
    waiting: Vec<u8>,
    queues: [VecDeque<QpNumber>; 3],
    /// The link takes no more data for now.
    pub(crate) is_held: bool,
}

impl Scheduler {
    /// Callers pass only numbers that the QP table has, which bounds the growth.
    #[inline]
    pub(crate) fn request(&mut self, qp: QpNumber, class: TxClass) {
        let index = qp.0 as usize;
        if index >= self.waiting.len() {
            self.waiting.resize(index + 1, 0);
        }
        if self.waiting[index] & class.mark() == 0 {
            self.waiting[index] |= class.mark();
            self.queues[class as usize].push_back(qp);
        }
    }

    #[inline]
    pub(crate) fn next(&mut self, class: TxClass) -> Option<QpNumber> {
        let qp = self.queues[class as usize].pop_front()?;
        self.waiting[qp.0 as usize] &= !class.mark();
        Some(qp)
    }

    /// Does what [`Scheduler::request`] does, but ahead of the QPs that wait.
    pub(crate) fn request_first(&mut self, qp: QpNumber, class: TxClass) {
        let before = self.queues[class as usize].len();
        self.request(qp, class);
        let queue = &mut self.queues[class as usize];
        queue.rotate_right(queue.len() - before);
    }

    pub(crate) fn peek(&self, class: TxClass) -> Option<QpNumber> {
        self.queues[class as usize].front().copied()
    }

    #[inline]
    pub(crate) fn has(&self, class: TxClass) -> bool {
        !self.queues[class as usize].is_empty() && (class == TxClass::Ack || !self.is_held)
    }

    #[inline]
    pub(crate) fn has_any(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty())
            && (!self.is_held || self.has(TxClass::Ack))
    }
}
