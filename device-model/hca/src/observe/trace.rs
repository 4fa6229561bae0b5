//! Telling an observer each step that the HCA takes.

use std::{cell::RefCell, collections::HashMap};

use vhca_abi::{
    command::Status,
    cqe::Cqe,
    doorbell::Doorbell,
    ids::{CqNumber, DmaAddress, Psn, QpNumber, UarIndex},
    wqe::SendHeader,
};
use vhca_faults::Purpose;
use vhca_wire::Headers;

use super::counters::Caches;
use crate::{
    bus::{Bus, aside},
    link::batch::PacketBatch,
};

/// One thing that an HCA does. A request is named by its QP and its count there, from 0.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are those of the hardware manual")]
pub enum Step {
    /// It starts on a command, which this describes.
    Command(String),
    /// It has finished that command.
    CommandEnded(Status),
    /// It takes a doorbell.
    Doorbell(UarIndex, Doorbell),
    /// That doorbell announces a request.
    Posted { qp: QpNumber, index: u32, line: u32, header: SendHeader },
    /// A QP gets a turn on the link.
    Turn(QpNumber),
    /// A QP's timer has run out.
    Timer(QpNumber),
    /// The requester takes up the WQE at `line`, for the first time or again.
    Begun { qp: QpNumber, line: u32, first_psn: Psn, packets: u32 },
    /// It has looked in a cache since the last step.
    Lookups { cache: &'static str, hits: u64, misses: u64 },
    /// It reads or writes memory.
    Dma { purpose: Purpose, is_write: bool, address: DmaAddress, bytes: usize },
    /// It sends a packet with this much payload.
    Sent(Headers, usize),
    /// It takes one.
    Received(Headers, usize),
    /// It completes a request. The CQE's DMA follows.
    Completion(CqNumber, Cqe),
    /// It raises an MSI-X vector.
    Interrupt(u32),
    /// An error, or the strike of a fault rule.
    Note(String),
}

pub(crate) struct Tracer {
    observer: Box<dyn FnMut(Step) + Send>,
    /// The caches' counters at the last step.
    lookups: Caches,
    /// Each QP's buffer, and the requests that have been announced in it.
    posted: HashMap<QpNumber, (u64, u32)>,
}

impl Tracer {
    fn tell(&mut self, step: Step, caches: &Caches) {
        for ((cache, now), (_, before)) in caches.by_name().into_iter().zip(self.lookups.by_name())
        {
            let (hits, misses) =
                (now.hits.get() - before.hits.get(), now.misses.get() - before.misses.get());
            if hits + misses > 0 {
                (self.observer)(Step::Lookups { cache, hits, misses });
            }
        }
        self.lookups = caches.clone();
        (self.observer)(step);
    }

    pub(crate) fn forget_qps(&mut self) {
        self.posted.clear();
    }

    /// The count of a QP's next request. A reset gives the QP a new `buffer`, and starts from 0.
    pub(crate) fn next_index(&mut self, qp: QpNumber, buffer: u64) -> u32 {
        let count =
            self.posted.get(&qp).filter(|posted| posted.0 == buffer).map_or(0, |posted| posted.1);
        self.posted.insert(qp, (buffer, count.wrapping_add(1)));
        count
    }
}

impl Bus {
    /// Tells `observer` every step from now on.
    pub fn set_tracer(&mut self, observer: Box<dyn FnMut(Step) + Send>) {
        let tracer =
            Tracer { observer, lookups: self.counters.caches.clone(), posted: HashMap::new() };
        self.tracer = Some(Box::new(RefCell::new(tracer)));
        self.choose_ways();
    }

    /// Tells the observer a step, if there is an observer.
    #[inline(always)]
    pub fn trace(&self, step: impl FnOnce() -> Step) {
        if let Some(tracer) = &self.tracer {
            aside(|| tracer.borrow_mut().tell(step(), &self.counters.caches));
        }
    }

    /// Tells the observer a step for each packet of `batch`.
    #[cold]
    #[inline(never)]
    pub(crate) fn trace_packets(&self, batch: &PacketBatch<'_>, step: fn(Headers, usize) -> Step) {
        for packet in batch.packets() {
            self.trace(|| step(batch.headers(packet), batch.payload(packet).len()));
        }
    }
}
