// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Reading an event queue.

use super::super::{
    cqe::phase_of,
    event::{Event, CONSUMER_OFFSET, ENTRIES, LOG_ENTRIES},
    words::{load_value, store_value, Words},
};

/// The driver's side of an event queue.
///
/// An entry is the driver's from when its phase is right until the consumer count passes it.
pub struct EventRing<M> {
    memory: M,
    consumer: u32,
}

impl<M: Words> EventRing<M> {
    /// A queue in zeroed `memory`.
    pub fn new(memory: M) -> Self {
        Self {
            memory,
            consumer: 0,
        }
    }

    /// Takes the oldest event.
    pub fn pop(&mut self) -> Option<Event> {
        let offset = (self.consumer % ENTRIES) as usize * size_of::<Event>();
        let event: Event = load_value(&self.memory, offset);
        if event.phase != phase_of(self.consumer, LOG_ENTRIES) {
            return None;
        }
        self.consumer = self.consumer.wrapping_add(1);
        store_value(&self.memory, CONSUMER_OFFSET, &u64::from(self.consumer));
        Some(event)
    }
}
