//! The PCIe packets that an HCA's accesses come to. Link-layer traffic is not counted.

use serde::Serialize;
use vhca_abi::{limits::LINE_BYTES, ring::WORD_BYTES};

use super::counters::{Activity, Counters, TransferCounters};
use crate::bus::Direction;

/// A read's data returns in completions of at most this size.
const COMPLETION_BYTES: usize = 128;
/// A write leaves in packets of at most this size.
const WRITE_BYTES: usize = 256;
/// The size of a register, and of an MSI-X message.
const REGISTER_BYTES: u64 = 4;

/// The bytes that a packet has beside its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PcieHeaders {
    /// The header of a write, or of a read request.
    pub request: u64,
    /// The header of a completion.
    pub completion: u64,
}

/// Traffic on PCIe. The field names are those of the `--stats` file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Traffic {
    /// The CPU's writes: a doorbell, a register, or one line of a BlueFlame WQE.
    pub mmio_writes: u64,
    /// The device's reads of memory.
    pub dma_reads: u64,
    /// The device's writes to memory.
    pub dma_writes: u64,
    /// The bytes from the CPU and the memory, with headers.
    pub bytes_to_device: u64,
    /// The bytes to the CPU and the memory, with headers.
    pub bytes_to_host: u64,
}

impl TransferCounters {
    /// Counts one DMA, and the TLPs that it takes.
    #[inline(always)]
    pub fn count(&self, direction: Direction, bytes: usize) {
        let (transfers, total, further, tlp_bytes) = match direction {
            Direction::Read => {
                (&self.reads, &self.read_bytes, &self.further_completions, COMPLETION_BYTES)
            }
            Direction::Write => {
                (&self.writes, &self.write_bytes, &self.further_writes, WRITE_BYTES)
            }
        };
        transfers.count();
        total.add(bytes);
        if bytes > tlp_bytes {
            further.add((bytes - 1) / tlp_bytes);
        }
    }
}

impl PcieHeaders {
    /// Returns the header sizes of a generation of PCIe.
    pub fn of_generation(generation: u32) -> Self {
        let framing = if generation < 3 { 0 } else { 2 };
        Self { request: 24 + framing, completion: 20 + framing }
    }

    /// Returns the traffic of doorbells and of BlueFlame lines. A BlueFlame WQE needs no doorbell
    /// of its own, as on a real card.
    pub fn mmio(self, doorbells: u64, lines: u64) -> Traffic {
        let mmio_writes = doorbells + lines;
        let data = doorbells * WORD_BYTES as u64 + lines * LINE_BYTES as u64;
        let bytes_to_device = data + mmio_writes * self.request;
        Traffic { mmio_writes, bytes_to_device, ..Traffic::default() }
    }

    /// The DMA for one purpose.
    pub fn dma(self, dma: &TransferCounters) -> Traffic {
        let dma_reads = dma.reads.get();
        let dma_writes = dma.writes.get();
        let completions = dma_reads + dma.further_completions.get();
        let requests = dma_reads + dma_writes + dma.further_writes.get();
        Traffic {
            mmio_writes: 0,
            dma_reads,
            dma_writes,
            bytes_to_device: dma.read_bytes.get() + completions * self.completion,
            bytes_to_host: dma.write_bytes.get() + requests * self.request,
        }
    }

    /// Doorbells and DMA.
    pub fn of_activity(self, Activity { doorbells, dma, .. }: &Activity) -> Traffic {
        let short = [
            &doorbells.send,
            &doorbells.flush,
            &doorbells.arm,
            &doorbells.tags,
            &doorbells.ignored,
        ];
        let mmio = self.mmio(short.iter().map(|kind| kind.get()).sum(), doorbells.push_lines.get());
        dma.by_purpose().iter().fold(mmio, |sum, (_, dma)| sum + self.dma(dma))
    }

    /// Returns all of an HCA's traffic: doorbells, DMA, registers and interrupts.
    pub fn of_hca(self, counters: &Counters) -> Traffic {
        let reads = counters.trapped.reads.get();
        let writes = counters.trapped.writes.get();
        let write = self.request + REGISTER_BYTES;
        let answer = self.completion + REGISTER_BYTES;
        self.of_activity(&counters.activity())
            + Traffic {
                mmio_writes: writes,
                bytes_to_device: writes * write + reads * self.request,
                bytes_to_host: counters.interrupts.get() * write + reads * answer,
                ..Traffic::default()
            }
    }
}

impl Default for PcieHeaders {
    fn default() -> Self {
        Self::of_generation(3)
    }
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            mmio_writes: self.mmio_writes + other.mmio_writes,
            dma_reads: self.dma_reads + other.dma_reads,
            dma_writes: self.dma_writes + other.dma_writes,
            bytes_to_device: self.bytes_to_device + other.bytes_to_device,
            bytes_to_host: self.bytes_to_host + other.bytes_to_host,
        }
    }
}
