//! Numbering a process's stacks, so that each is put into words only once.

use std::{
    collections::BTreeMap,
    sync::{
        atomic::{AtomicU32, Ordering},
        Mutex, MutexGuard, PoisonError,
    },
};

use crate::sys::symbols::ReturnAddresses;

/// Further stacks get the number zero, which stands for none.
const MAX_STACKS: usize = 4096;

#[derive(Default)]
pub(super) struct Stacks {
    numbers: Mutex<BTreeMap<ReturnAddresses, u32>>,
    last_number: AtomicU32,
}

impl Stacks {
    /// The number of a stack, unless the device has yet to be sent that.
    pub(super) fn find(&self, addresses: &ReturnAddresses) -> Option<u32> {
        let numbers = self.numbers();
        numbers.get(addresses).copied().or((numbers.len() >= MAX_STACKS).then_some(0))
    }

    pub(super) fn new_number(&self) -> u32 {
        self.last_number.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Lets all threads use a number, once the device has its stack.
    pub(super) fn remember(&self, addresses: ReturnAddresses, number: u32) {
        self.numbers().insert(addresses, number);
    }

    fn numbers(&self) -> MutexGuard<'_, BTreeMap<ReturnAddresses, u32>> {
        self.numbers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
