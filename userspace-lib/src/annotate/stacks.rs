//! Numbering a process's stacks, and putting each into words once.

use std::{
    collections::BTreeMap,
    sync::{
        atomic::{AtomicU32, Ordering},
        Mutex, MutexGuard, PoisonError,
    },
    time::{Duration, Instant},
};

use super::symbolizer::describe;
use crate::sys::symbols::{return_addresses, ReturnAddresses};

/// Further stacks get the number zero, which stands for none.
const MAX_STACKS: usize = 4096;

#[derive(Default)]
pub(super) struct Stacks {
    numbers: Mutex<BTreeMap<ReturnAddresses, u32>>,
    last_number: AtomicU32,
}

/// A stack that the device does not have yet.
pub(super) struct NewStack {
    pub(super) addresses: ReturnAddresses,
    /// The text of its `STACK` annotation.
    pub(super) text: String,
    pub(super) took: Duration,
}

impl Stacks {
    /// The number of this thread's stack.
    pub(super) fn current(&self) -> (u32, Option<NewStack>) {
        let addresses = return_addresses();
        let numbers = self.numbers();
        match numbers.get(&addresses) {
            Some(&number) => return (number, None),
            None if numbers.len() >= MAX_STACKS => return (0, None),
            None => drop(numbers),
        }
        let start = Instant::now();
        let text = describe(&addresses);
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        (number, Some(NewStack { addresses, text, took: start.elapsed() }))
    }

    /// Lets all threads use a number, once the device has its stack.
    pub(super) fn remember(&self, addresses: ReturnAddresses, number: u32) {
        self.numbers().insert(addresses, number);
    }

    fn numbers(&self) -> MutexGuard<'_, BTreeMap<ReturnAddresses, u32>> {
        self.numbers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
