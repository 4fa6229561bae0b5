//! Which QP gets the link next. Idle QPs cost nothing here.

use std::collections::VecDeque;

use vhca_abi::ids::QpNumber;

/// What a QP waits for. Each kind has a queue of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TxClass {
    /// To send only its ACK or NAK. A UC or UD QP sends nothing: it completes the WQEs whose
    /// packets its last turn has delivered.
    Ack,
    /// To send its responses and its requests, when it had nothing left after its last turn.
    Latency,
    /// The same, when its last turn was too short.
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
    /// The marks of the turns that each QP waits for, up to the highest number that has been used.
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
