// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting to a receive queue.

use super::{
    super::{
        doorbell::{Doorbell, DoorbellKind},
        ids::QpNumber,
        wqe::{QpShape, Sge},
    },
    load_value, store_list, store_value, PostError, QpPlan, Words, WorkLog,
};

/// Software's side of a receive queue.
///
/// A WQE is the device's from when the producer count passes it until its CQE.
pub struct RecvRing<M> {
    log: WorkLog<M>,
    shape: QpShape,
    number: QpNumber,
    producer: u32,
}

impl<M: Words> RecvRing<M> {
    /// The receive queue in zeroed `memory` of `plan.bytes()`.
    pub fn new(memory: M, plan: &QpPlan, number: QpNumber) -> Self {
        Self {
            log: plan.recv_log(memory),
            shape: plan.shape,
            number,
            producer: 0,
        }
    }

    /// Writes a WQE. The device does not see it before [`RecvRing::publish`].
    #[inline]
    pub fn post(&mut self, id: u64, scatter: &[Sge]) -> Result<(), PostError> {
        if scatter.len() > self.shape.recv_sges() {
            return Err(PostError::TooManySges);
        }
        if !self.log.has_room_for(self.producer) {
            return Err(PostError::Full);
        }
        let wqe = self.shape.recv_wqe_offset(self.producer);
        store_list(self.log.memory(), wqe, scatter, self.shape.recv_sges());
        self.log.record(self.producer, id);
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }

    /// Hands the WQEs to the device. Returns a doorbell to ring only if the QP is in error.
    ///
    /// The device sets the error flag, fences, and reads the count. So either it flushes these
    /// WQEs by itself, or this sees the flag.
    #[inline]
    #[must_use]
    pub fn publish(&self) -> Option<Doorbell> {
        self.log.announce(self.number, self.producer);
        let memory = self.log.memory();
        store_value(
            memory,
            self.shape.recv_producer_offset(),
            &u64::from(self.producer),
        );
        memory.fence();
        let failed = load_value::<u64>(memory, self.shape.error_flag_offset()) != 0;
        failed.then_some(Doorbell {
            kind: DoorbellKind::FLUSH,
            queue: self.number.0,
            index: 0,
        })
    }

    /// Empties the queue, once the QP is in RESET.
    pub fn reset(&mut self) {
        self.producer = 0;
        self.log.reset();
        store_value(self.log.memory(), self.shape.recv_producer_offset(), &0u64);
        store_value(self.log.memory(), self.shape.error_flag_offset(), &0u64);
    }
}
