//! The queue between two threads' ports, and the leases of what waits in it.
//!
//! One thread pushes and one pops. A slot's state says whose turn it is, so the slot's mutex is only
//! ever tried, and neither side waits for the other except in [`Queue::recall`].

use super::sync::{AtomicU8, Mutex, Ordering, yield_now};

/// The slot is empty, and is a credit of the sender.
const FREE: u8 = 0;
/// The item does not refer to the sender's memory.
const OWNED: u8 = 1;
/// The item refers to the sender's memory.
const LEASED: u8 = 2;
/// The receiver is reading the sender's memory.
const READING: u8 = 3;

/// Processors fetch cache lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Slot<T> {
    state: AtomicU8,
    item: Mutex<T>,
}

/// A ring of `N` slots. Each side keeps its own running position.
pub(crate) struct Queue<T, const N: usize>([Slot<T>; N]);

impl<T: Default, const N: usize> Queue<T, N> {
    pub(crate) fn new() -> Self {
        Self(std::array::from_fn(|_| Slot::default()))
    }

    #[inline]
    pub(crate) fn is_free(&self, position: usize) -> bool {
        self.0[position % N].state.load(Ordering::Acquire) == FREE
    }

    /// Has `fill` write the next item and say whether that is leased. Returns false if the queue is
    /// full.
    #[inline]
    pub(crate) fn push(&self, tail: &mut usize, fill: impl FnOnce(&mut T) -> bool) -> bool {
        let slot = &self.0[*tail % N];
        let Some(Ok(mut item)) = self.is_free(*tail).then(|| slot.item.try_lock()) else {
            return false;
        };
        let state = if fill(&mut item) { LEASED } else { OWNED };
        drop(item);
        slot.state.store(state, Ordering::Release);
        *tail += 1;
        true
    }

    /// Hands `deliver` the oldest item. Returns false if there is none, or while the sender copies it.
    #[inline]
    pub(crate) fn pop(&self, head: &mut usize, deliver: impl FnOnce(&T)) -> bool {
        let slot = &self.0[*head % N];
        let Some(Ok(item)) = (!self.is_free(*head)).then(|| slot.item.try_lock()) else {
            return false;
        };
        if slot.state.load(Ordering::Relaxed) == LEASED {
            slot.state.store(READING, Ordering::Relaxed);
        }
        deliver(&item);
        drop(item);
        slot.state.store(FREE, Ordering::Release);
        *head += 1;
        true
    }

    /// The sender ends every lease. It has `copy` make the waiting items independent of its memory,
    /// so it waits only for an item that the receiver is reading.
    pub(crate) fn recall(&self, mut copy: impl FnMut(&mut T)) {
        for slot in &self.0 {
            while slot.state.load(Ordering::Acquire) >= LEASED {
                if let Ok(mut item) = slot.item.try_lock()
                    && slot.state.load(Ordering::Relaxed) == LEASED
                {
                    copy(&mut item);
                    slot.state.store(OWNED, Ordering::Relaxed);
                    break;
                }
                yield_now();
            }
        }
    }

    /// The receiver, from within [`Queue::pop`], promises to read no more of the sender's memory.
    pub(crate) fn stop_reading(&self) {
        for slot in &self.0 {
            if slot.state.load(Ordering::Relaxed) == READING {
                slot.state.store(OWNED, Ordering::Release);
            }
        }
    }
}
