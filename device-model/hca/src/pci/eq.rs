//! Event queues. An event that finds its queue full waits on chip, so none is lost.

use std::{collections::VecDeque, time::Duration};

use vhca_abi::{
    command::Status,
    cqe::phase_of,
    event::{ASYNC_QUEUE, CONSUMER_OFFSET, ENTRIES, Event as Eqe, EventKind, LOG_ENTRIES},
    ids::DmaAddress,
    limits::PAGE_BYTES,
    pci::VECTORS,
};
use vhca_faults::Purpose;
use zerocopy::IntoBytes;

use crate::{env::Env, fatal::Fatal, observe::Event, time::Time, timers::Timers};

/// How soon the device looks again at a queue that was full.
const FULL_QUEUE_RETRY: Duration = Duration::from_millis(1);

#[derive(Default)]
struct EventQueue {
    address: DmaAddress,
    producer: u32,
    consumer: u32,
    waiting: VecDeque<(EventKind, u32)>,
    /// The length at which `waiting` is next rid of repeats.
    merge_at: usize,
}

#[derive(Default)]
pub(crate) struct EventQueues {
    queues: [Option<EventQueue>; VECTORS as usize],
    /// The queues that have events waiting, a bit for each.
    busy: u32,
    last_attempt: Time,
    /// For each CQ whose event moderation holds back, when that event is due.
    pub(crate) moderation: Timers,
}

impl EventQueues {
    pub(crate) fn create(&mut self, queue: u32, address: DmaAddress) -> Result<(), Status> {
        match self.queues.get_mut(queue as usize) {
            Some(Some(_)) => Err(Status::EXISTS),
            Some(place) if address.0.is_multiple_of(PAGE_BYTES as u64) => {
                *place =
                    Some(EventQueue { address, merge_at: ENTRIES as usize, ..Default::default() });
                Ok(())
            }
            _ => Err(Status::BAD_PARAMETER),
        }
    }

    pub(crate) fn exists(&self, queue: u8) -> bool {
        matches!(self.queues.get(usize::from(queue)), Some(Some(_)))
    }

    pub(crate) fn raise_on(&mut self, queue: u8, kind: EventKind, object: u32) {
        if let Some(Some(target)) = self.queues.get_mut(usize::from(queue)) {
            target.waiting.push_back((kind, object));
            if target.waiting.len() > target.merge_at {
                target.merge_repeats();
            }
            self.busy |= 1 << queue;
        }
    }

    pub(crate) fn raise(&mut self, kind: EventKind, object: u32) {
        self.raise_on(ASYNC_QUEUE, kind, object);
    }

    /// Writes the waiting events. Returns the vectors to raise, a bit for each.
    #[inline]
    pub(crate) fn deliver(&mut self, env: &Env, now: Time) -> Result<u32, Fatal> {
        if self.busy == 0 {
            return Ok(0);
        }
        self.last_attempt = now;
        let mut vectors = 0;
        for (number, queue) in self.queues.iter_mut().enumerate() {
            if let Some(queue) = queue {
                vectors |= u32::from(queue.deliver(env)?) << number;
                self.busy &= !(u32::from(queue.waiting.is_empty()) << number);
            }
        }
        Ok(vectors)
    }

    pub(crate) fn next_deadline(&self) -> Option<Time> {
        let retry = (self.busy != 0).then(|| self.last_attempt + FULL_QUEUE_RETRY);
        retry.into_iter().chain(self.moderation.next_alarm()).min()
    }
}

impl EventQueue {
    /// Returns whether any event was written.
    fn deliver(&mut self, env: &Env) -> Result<bool, Fatal> {
        let before = self.producer;
        while let Some(&(kind, object)) = self.waiting.front() {
            if self.is_full() {
                self.consumer = env.read_index(self.address.plus(CONSUMER_OFFSET as u64))?;
                if self.is_full() {
                    env.emit(Event::EqFull);
                    break;
                }
            }
            let event =
                Eqe { object, kind, reserved: [0; 2], phase: phase_of(self.producer, LOG_ENTRIES) };
            let offset = u64::from(self.producer % ENTRIES) * size_of::<Eqe>() as u64;
            env.publish(Purpose::Event, self.address.plus(offset), event.as_bytes())?;
            self.producer = self.producer.wrapping_add(1);
            self.waiting.pop_front();
        }
        Ok(self.producer != before)
    }

    fn is_full(&self) -> bool {
        self.producer.wrapping_sub(self.consumer) >= ENTRIES
    }

    /// Bounds the backlog by the number of objects, however often a process arms its CQs.
    #[cold]
    fn merge_repeats(&mut self) {
        let mut seen = std::collections::HashSet::new();
        self.waiting.retain(|&event| seen.insert(event));
        self.merge_at = (2 * self.waiting.len()).max(ENTRIES as usize);
    }
}
