//! The two ends of a route from one section to another, and the credits between them.

use std::{collections::VecDeque, sync::Arc};

use vhca_hca::{Env, Lender, PacketBatch, QueuedBatch};
use vhca_wire::Operation;

use super::queue::Queue;

/// A port sends no more data while this many of its data batches wait on one route. More would only
/// make a small message wait behind them.
const DATA_CREDITS: usize = 4;
/// The other slots are for ACKs, which flow control does not hold.
pub(super) const SLOTS: usize = 16;

pub(super) type BatchQueue = Queue<QueuedBatch, SLOTS>;

/// The sending end.
pub(super) struct Egress {
    queue: Arc<BatchQueue>,
    tail: usize,
    /// The positions of the latest data batches, the oldest first.
    data: [Option<usize>; DATA_CREDITS],
    /// Copies of the batches that have found the queue full.
    pub(super) overflow: VecDeque<QueuedBatch>,
    /// The section that receives.
    pub(super) peer: usize,
}

/// The receiving end.
#[repr(align(128))]
pub(super) struct Ingress {
    queue: Arc<BatchQueue>,
    head: usize,
    /// The receiving HCA, by its place in the section, and its port.
    pub(super) member: usize,
    pub(super) port: u8,
    /// The section that sends.
    pub(super) peer: usize,
}

impl Egress {
    pub(super) fn new(queue: &Arc<BatchQueue>, peer: usize) -> Self {
        Self {
            queue: Arc::clone(queue),
            tail: 0,
            data: [None; DATA_CREDITS],
            overflow: VecDeque::new(),
            peer,
        }
    }

    /// Queues a batch of the HCA that has `env`.
    pub(super) fn send(&mut self, env: &Env, batch: &PacketBatch<'_>) {
        if !matches!(batch.first().operation, Operation::Acknowledge(_)) || batch.count() > 1 {
            self.data.copy_within(1.., 0);
            self.data[DATA_CREDITS - 1] = Some(self.tail + self.overflow.len());
        }
        let fill = |slot: &mut QueuedBatch| slot.fill(batch, &env.bus.memory);
        if !(self.overflow.is_empty() && self.queue.push(&mut self.tail, fill)) {
            self.overflow.push_back(QueuedBatch::copy_of(batch));
        }
    }

    /// Moves what has overflowed into the queue, as far as it fits. Returns whether any did.
    pub(super) fn refill(&mut self) -> bool {
        let before = self.tail;
        while let Some(oldest) = self.overflow.front_mut()
            && self.queue.push(&mut self.tail, |slot| {
                std::mem::swap(slot, oldest);
                false
            })
        {
            self.overflow.pop_front();
        }
        self.tail != before
    }

    #[inline]
    pub(super) fn has_credit(&self) -> bool {
        // A slot that has been used again was delivered before that.
        let is_delivered = |oldest| self.tail - oldest > SLOTS || self.queue.is_free(oldest);
        self.overflow.is_empty() && self.data[0].is_none_or(is_delivered)
    }
}

impl Ingress {
    pub(super) fn new(queue: &Arc<BatchQueue>, member: usize, port: u8, peer: usize) -> Self {
        Self { queue: Arc::clone(queue), head: 0, member, port, peer }
    }

    #[inline]
    pub(super) fn has_batch(&self) -> bool {
        !self.queue.is_free(self.head)
    }

    /// Hands `deliver` the oldest batch. Returns false if there is none.
    #[inline]
    pub(super) fn receive(&mut self, deliver: impl FnOnce(&PacketBatch<'_>)) -> bool {
        self.queue.pop(&mut self.head, |queued| queued.with_batch(deliver))
    }
}

/// The queues from and to one HCA.
#[derive(Default)]
pub(super) struct Leases {
    pub(super) sent: Vec<Arc<BatchQueue>>,
    pub(super) received: Vec<Arc<BatchQueue>>,
}

impl Lender for Leases {
    fn recall(&self) {
        self.received.iter().for_each(|queue| queue.stop_reading());
        self.sent.iter().for_each(|queue| queue.recall(QueuedBatch::end_lease));
    }
}
