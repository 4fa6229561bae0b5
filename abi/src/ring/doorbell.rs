// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Both sides of a UAR, together so that a model checker can run one against the other.
//!
//! Software stores a doorbell, fences, and loads the UAR's state. The device stores `PARKED`,
//! fences, and loads the next doorbell. At least one of them sees the other's store, so no doorbell
//! is left on a parked UAR without a wake. The same holds for `NAPPING` and a kick.

use core::convert::Infallible;

use zerocopy::IntoBytes;

use super::super::{
    doorbell::{
        blueflame_word, ring_word, Doorbell, PageState, COUNT_MASK, RING_ENTRIES, STATE_WORD,
        TAKEN_INTERVAL, TAKEN_WORD,
    },
    ids::UarIndex,
    pci::WAKE_KICKS,
    words::{Words, WORD_BYTES},
    wqe::SendHeader,
};

/// Where `SendHeader::sequence` lies in a WQE's first word.
const SEQUENCE_SHIFT: usize = 8 * core::mem::offset_of!(SendHeader, sequence);

/// The device has been removed, or has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceGone;

/// The register that ends a device's nap. Unlike `WAKE`, a store to it waits for no answer.
pub trait Kick {
    /// Stores to the register.
    fn kick(&self);
}

impl Kick for Infallible {
    fn kick(&self) {}
}

/// Software's side of a UAR. Software only ever stores to a UAR, and never loads from it.
pub struct DoorbellWriter<M, K = Infallible> {
    uar: M,
    wake: M,
    kick: Option<K>,
    status: M,
    number: UarIndex,
    count: u32,
    /// The last value seen in the status page's count of doorbells taken.
    taken: u32,
}

impl<M: Words> DoorbellWriter<M> {
    /// A writer for a UAR that has just been opened. `wake` begins with the `WAKE` register.
    pub fn new(number: UarIndex, uar: M, wake: M, status: M) -> Self {
        Self::with_kick(number, uar, wake, None, status)
    }
}

impl<M: Words, K: Kick> DoorbellWriter<M, K> {
    /// A writer that lets the device nap, if it has a `kick`.
    pub fn with_kick(number: UarIndex, uar: M, wake: M, kick: Option<K>, status: M) -> Self {
        Self {
            uar,
            wake,
            kick,
            status,
            number,
            count: 0,
            taken: 0,
        }
    }

    /// Whether a doorbell can ring without waiting for the device.
    #[inline]
    pub fn has_room(&mut self) -> bool {
        if self.count.wrapping_sub(self.taken) >= RING_ENTRIES {
            self.taken = self.status.load(TAKEN_WORD) as u32;
        }
        self.count.wrapping_sub(self.taken) < RING_ENTRIES
    }

    /// Rings `doorbell`. If the ring is full this spins, as a CPU stalls on a busy PCIe link.
    #[inline]
    pub fn ring(&mut self, doorbell: Doorbell) -> Result<(), DeviceGone> {
        self.push(doorbell, &[])
    }

    /// Writes `wqe`, which may be empty, to the doorbell's BlueFlame slot, and rings.
    #[inline]
    pub fn push(&mut self, doorbell: Doorbell, wqe: &[u64]) -> Result<(), DeviceGone> {
        while !self.has_room() {
            if self.state() == PageState::DEAD {
                return Err(DeviceGone);
            }
            core::hint::spin_loop();
        }
        if let Some((first, rest)) = wqe.split_first() {
            // The new sequence number goes first, so that the device stops trusting the old WQE.
            let slot = blueflame_word(self.count);
            self.uar.store(
                slot,
                first | (u64::from(self.count & COUNT_MASK) << SEQUENCE_SHIFT),
            );
            self.uar.store_fence();
            self.uar.store_all(slot + 1, rest);
        }
        // The UAR is write-combining, so the doorbell could otherwise pass the WQE that it announces.
        self.uar.store_fence();
        self.uar
            .store(ring_word(self.count), doorbell.encode(self.count));
        self.count = self.count.wrapping_add(1);
        self.uar.fence();
        match self.state() {
            PageState::DEAD => return Err(DeviceGone),
            PageState::PARKED => {
                let kicks = self.kick.as_ref().map_or(0, |_| WAKE_KICKS);
                self.wake.store(0, (self.number.0 | kicks).into());
            }
            PageState::NAPPING => self.kick.iter().for_each(Kick::kick),
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn state(&self) -> PageState {
        PageState(self.status.load(STATE_WORD))
    }
}

/// The device's side of a UAR.
#[derive(Default)]
pub struct DoorbellReader {
    count: u32,
}

impl DoorbellReader {
    /// Takes the next doorbell, if it has rung.
    #[inline]
    pub fn pop(&mut self, uar: &impl Words, status: &impl Words) -> Option<Doorbell> {
        let doorbell = self.peek(uar)?;
        self.count = self.count.wrapping_add(1);
        if self.count % TAKEN_INTERVAL == 0 {
            status.store(TAKEN_WORD, self.count.into());
        }
        Some(doorbell)
    }

    /// Copies the BlueFlame slot of the last doorbell. Returns false if it has been overwritten.
    #[inline]
    pub fn read_blueflame(&self, uar: &impl Words, wqe: &mut [u8]) -> bool {
        let count = self.count.wrapping_sub(1);
        let slot = blueflame_word(count);
        for (index, bytes) in wqe.chunks_exact_mut(WORD_BYTES).enumerate() {
            bytes.copy_from_slice(uar.load(slot + index).as_bytes());
        }
        (uar.load(slot) >> SEQUENCE_SHIFT) as u16 == (count & COUNT_MASK) as u16
    }

    /// Parks the UAR, unless a doorbell has rung. Returns whether polling may stop.
    pub fn park(&self, uar: &impl Words, status: &impl Words) -> bool {
        status.store(STATE_WORD, PageState::PARKED.0);
        status.fence();
        let idle = self.peek(uar).is_none();
        if !idle {
            status.store(STATE_WORD, PageState::POLLED.0);
        }
        idle
    }

    /// The count of doorbells taken.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The place and the count of a doorbell that is not left from the ring's last round. While the
    /// next doorbell has not rung, there should be none.
    pub fn find_miscounted(&self, uar: &impl Words) -> Option<(usize, u32)> {
        (0..RING_ENTRIES).find_map(|ahead| {
            let count = self.count.wrapping_add(ahead);
            let word = uar.load(ring_word(count));
            let is_old = Doorbell::decode(word, count.wrapping_sub(RING_ENTRIES)).is_some();
            (word != 0 && !is_old).then(|| (ring_word(count), Doorbell::count_in(word)))
        })
    }

    /// Returns the next doorbell, if it has rung, without taking it.
    #[inline]
    pub fn peek(&self, uar: &impl Words) -> Option<Doorbell> {
        Doorbell::decode(uar.load(ring_word(self.count)), self.count)
    }
}
