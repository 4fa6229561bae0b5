//! What a step of the real HCA has done, sorted by what a card has to wait for.

use vhca_hca::{Activity, Direction, Traffic, TransferCounters};

use super::Card;

/// The gain of the counters in one step.
pub(super) struct Cost {
    pub(super) context_misses: f64,
    pub(super) mtt_reads: f64,
    pub(super) has_fetched_wqes: bool,
    /// The DMA without which the unit cannot go on.
    pub(super) blocking: Traffic,
    /// The DMA that only the packets wait for.
    pub(super) payload_reads: Traffic,
    /// The DMA that only software waits for. Receive WQEs are here, as a card reads them ahead.
    pub(super) posted: Traffic,
    pub(super) payload_writes: u64,
    pub(super) completions: u64,
}

impl Cost {
    pub(super) fn of(Activity { dma, caches, .. }: &Activity, card: &Card) -> Self {
        let headers = card.config().pcie;
        let has_fetched_wqes = caches.wqe.misses.get() > 0;
        let wqes = headers.dma(&dma.wqe);
        let none = Traffic::default();
        let (send_wqes, recv_wqes) = if has_fetched_wqes { (wqes, none) } else { (none, wqes) };
        let [payload_reads, payload_writes] = split(&dma.payload).map(|half| headers.dma(&half));
        let contexts = headers.dma(&shrunk(&dma.context, card.profile.caches.context_bytes.into()));
        Self {
            context_misses: contexts.dma_reads as f64,
            mtt_reads: dma.translation.reads.get() as f64,
            has_fetched_wqes,
            blocking: contexts + headers.dma(&dma.translation) + send_wqes,
            payload_reads,
            posted: payload_writes + recv_wqes + headers.dma(&dma.cqe) + headers.dma(&dma.record),
            payload_writes: payload_writes.dma_writes,
            completions: dma.cqe.writes.get(),
        }
    }
}

/// The reads, and the writes.
fn split(dma: &TransferCounters) -> [TransferCounters; 2] {
    let TransferCounters {
        reads,
        read_bytes,
        further_completions,
        writes,
        write_bytes,
        further_writes,
    } = dma.clone();
    [
        TransferCounters { reads, read_bytes, further_completions, ..Default::default() },
        TransferCounters { writes, write_bytes, further_writes, ..Default::default() },
    ]
}

/// The transfers of `dma`, with at most `most` bytes each. vhca's contexts are larger than a card's.
fn shrunk(dma: &TransferCounters, most: u64) -> TransferCounters {
    let small = TransferCounters::default();
    for _ in 0..dma.reads.get() {
        small.count(Direction::Read, most.min(dma.read_bytes.get() / dma.reads.get()) as usize);
    }
    for _ in 0..dma.writes.get() {
        small.count(Direction::Write, most.min(dma.write_bytes.get() / dma.writes.get()) as usize);
    }
    small
}
