// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting to a receive queue.

use core::ops::Range;

use super::{
    super::{
        doorbell::{Doorbell, DoorbellKind},
        ids::QpNumber,
        qp::QpState,
        ring::DeviceGone,
        words::{load_value, store_value, Words},
        wqe::{QpShape, Sge},
    },
    PostError, QpPlan, Uar, WorkLog, WorkQueue,
};

/// Software's side of a receive queue.
///
/// The device owns a WQE from when the producer count passes it until its CQE.
pub struct RecvQueue<M> {
    log: WorkLog<M>,
    shape: QpShape,
    max_sges: usize,
    number: QpNumber,
    state: QpState,
    producer: u32,
}

impl<M: Words> RecvQueue<M> {
    /// The receive queue in zeroed `memory` of `plan.bytes()`.
    pub fn new(memory: M, plan: &QpPlan, number: QpNumber) -> Self {
        Self {
            log: plan.recv_log(memory),
            shape: plan.shape,
            max_sges: plan.capacity.recv_sges as usize,
            number,
            state: plan.transport.first_state(),
            producer: 0,
        }
    }

    /// Writes a WQE. The device does not see it before [`WorkQueue::announce`].
    #[inline]
    pub fn post(&mut self, id: u64, scatter: &[Sge]) -> Result<(), PostError> {
        if scatter.len() > self.max_sges {
            return Err(PostError::TooManySges);
        }
        if !self.log.has_room_for(self.producer) {
            return Err(PostError::Full);
        }
        let wqe = self.shape.recv_wqe_offset(self.producer);
        store_sges(self.log.memory(), wqe, scatter, self.shape.recv_sges());
        self.log.record(self.producer, id);
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }

    /// The running indices of the WRs that have been written, and not announced.
    pub fn unannounced(&self) -> Range<u32> {
        self.log.announced()..self.producer
    }

    /// Follows the QP into the state that a `MODIFY_QP` has just given it.
    pub fn enter(&mut self, state: QpState) {
        self.state = state;
        if state == QpState::RESET {
            self.producer = 0;
            self.log.reset();
            store_value(self.log.memory(), self.shape.recv_producer_offset(), &0u64);
            store_value(self.log.memory(), self.shape.error_flag_offset(), &0u64);
        }
    }
}

impl<M: Words> WorkQueue for RecvQueue<M> {
    #[inline]
    fn is_open(&self, _is_dead: bool) -> bool {
        self.state != QpState::RESET
    }

    /// Rings a doorbell only if the QP is in the error state.
    ///
    /// The device sets the error flag, fences, and reads the count. So either the device flushes
    /// these WQEs by itself, or this function sees the flag.
    #[inline]
    fn announce(&mut self, uar: &impl Uar) -> Result<(), DeviceGone> {
        self.log.announce(self.number, self.producer);
        let memory = self.log.memory();
        let producer = u64::from(self.producer);
        store_value(memory, self.shape.recv_producer_offset(), &producer);
        memory.fence();
        if load_value::<u64>(memory, self.shape.error_flag_offset()) == 0 {
            return Ok(());
        }
        let flush = Doorbell {
            kind: DoorbellKind::FLUSH,
            queue: self.number.0,
            index: 0,
        };
        uar.ring(flush, &[])
    }
}

/// Stores a scatter list, and empty SGEs after it until there are `sges`.
#[inline]
pub(super) fn store_sges(memory: &impl Words, offset: usize, list: &[Sge], sges: usize) {
    store_value(memory, offset, list);
    for unused in list.len()..sges {
        store_value(memory, offset + unused * size_of::<Sge>(), &Sge::default());
    }
}
