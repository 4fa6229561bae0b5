//! The steps of a trace: owned copies of an HCA's events, for the thread that writes the trace.

use std::collections::HashMap;

use vhca_abi::{
    command::Status,
    cqe::Cqe,
    doorbell::Doorbell,
    ids::{CqNumber, DmaAddress, Psn, QpNumber, UarIndex},
    wqe::SendHeader,
};
use vhca_faults::Purpose;
use vhca_hca::{Caches, Detail, Direction, Event, Observer, PacketBatch, View, describe_command};
use vhca_wire::Headers;

/// Each variant is the [`Event`] of that name. A WR is named by its QP and its `index` there, from 0.
pub(super) enum Step {
    Command(String),
    CommandEnded(Status),
    Doorbell(UarIndex, Doorbell),
    Posted { qp: QpNumber, index: u32, line: u32, header: SendHeader },
    Scheduled(QpNumber),
    Timer(QpNumber),
    Begun { qp: QpNumber, line: u32, first_psn: Psn, packets: u32 },
    Lookups { cache: &'static str, hits: u64, misses: u64 },
    Dma { purpose: Purpose, direction: Direction, address: DmaAddress, bytes: usize },
    Sent(Headers, usize),
    Received(Headers, usize),
    Completion(CqNumber, Cqe),
    Interrupt(u32),
    Note(String),
}

/// Turns one HCA's events into steps.
pub(super) struct Tracer<F> {
    send: F,
    /// The caches' counters at the last step.
    caches: Option<Caches>,
    /// For each QP, the id of its send queue and the count of WQEs that have been posted there.
    posted: HashMap<QpNumber, (u64, u32)>,
}

impl<F: FnMut(Step)> Tracer<F> {
    pub(super) fn new(send: F) -> Self {
        Self { send, caches: None, posted: HashMap::new() }
    }

    /// Sends `step`, after the cache lookups since the last one.
    fn send(&mut self, step: Step, view: &View<'_>) {
        let now = &view.counters.caches;
        if let Some(before) = self.caches.replace(now.clone()) {
            for ((cache, now), (_, before)) in now.by_name().zip(before.by_name()) {
                let hits = now.hits.get() - before.hits.get();
                let misses = now.misses.get() - before.misses.get();
                if hits + misses > 0 {
                    (self.send)(Step::Lookups { cache, hits, misses });
                }
            }
        }
        (self.send)(step);
    }

    fn send_packets(
        &mut self,
        batch: &PacketBatch<'_>,
        step: fn(Headers, usize) -> Step,
        view: &View<'_>,
    ) {
        for packet in batch.packets() {
            self.send(step(batch.headers(packet), batch.payload(packet).len()), view);
        }
    }
}

impl<F: FnMut(Step) + Send + 'static> Observer for Tracer<F> {
    fn detail(&self) -> Detail {
        Detail::Full
    }

    fn observe(&mut self, event: Event<'_>, view: &View<'_>) {
        let step = match event {
            Event::Started => return self.posted.clear(),
            Event::Command { opcode, body } => Step::Command(describe_command(opcode, body)),
            Event::CommandDone { status, .. } => Step::CommandEnded(status),
            Event::Doorbell { uar, doorbell } => Step::Doorbell(uar, doorbell),
            Event::Posted(wqe) => {
                let known = self.posted.get(&wqe.qp).filter(|posted| posted.0 == wqe.queue_id);
                let index = known.map_or(0, |posted| posted.1);
                self.posted.insert(wqe.qp, (wqe.queue_id, index.wrapping_add(1)));
                let header = SendHeader { length: wqe.extent, ..wqe.header };
                Step::Posted { qp: wqe.qp, index, line: wqe.line, header }
            }
            Event::Scheduled(qp) => Step::Scheduled(qp),
            Event::TimerExpired(qp) => Step::Timer(qp),
            Event::WqeBegun { qp, line, first_psn, packets } => {
                Step::Begun { qp, line, first_psn, packets }
            }
            Event::Dma { purpose, direction, address, bytes } => {
                Step::Dma { purpose, direction, address, bytes }
            }
            Event::Sent(quantum) => {
                return quantum.batches().for_each(|it| self.send_packets(&it, Step::Sent, view));
            }
            Event::Received(batch) => return self.send_packets(batch, Step::Received, view),
            Event::Completion { cq, cqe } => Step::Completion(cq, *cqe),
            Event::Interrupt(vector) => Step::Interrupt(vector),
            Event::PathMigrated { qp, port, lid } => {
                Step::Note(format!("QP {} migrates to port {port} and LID {}", qp.0, lid.0))
            }
            Event::Note(text) => Step::Note(text.into()),
            _ => return,
        };
        self.send(step, view);
    }
}
