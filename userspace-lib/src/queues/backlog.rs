//! CQEs that have been taken from a long ring, and that the program has not polled yet.
//!
//! Purging a QP's CQEs from the ring moves all the others, so destroying N QPs that each have a CQE
//! would take N² steps. Instead each CQE moves here once, where those of one queue are linked.

use std::collections::{BTreeMap, VecDeque};

use vhca_abi::cqe::Cqe;

#[derive(Default)]
pub(super) struct Backlog {
    /// Oldest first. A CQE that has been purged leaves a hole.
    entries: VecDeque<Option<Entry>>,
    /// The running position of the first of `entries`.
    first: u64,
    /// The entries that are not holes.
    len: usize,
    /// By cookie, the position of its newest CQE. That may have been polled since.
    newest: BTreeMap<u32, u64>,
}

struct Entry {
    cqe: Cqe,
    /// The position of the CQE before it that has the same cookie.
    previous: Option<u64>,
}

impl Backlog {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn push(&mut self, cqe: Cqe) {
        let previous = self.newest.insert(cqe.tag, self.first + self.entries.len() as u64);
        self.entries.push_back(Some(Entry { cqe, previous }));
        self.len += 1;
    }

    /// Takes the oldest CQE. This runs in a poll, and so frees no memory.
    #[cold]
    pub(super) fn pop(&mut self) -> Option<Cqe> {
        loop {
            let entry = self.entries.pop_front()?;
            self.first += 1;
            if let Some(entry) = entry {
                self.len -= 1;
                return Some(entry.cqe);
            }
        }
    }

    /// Removes the CQEs with `cookie`, and shows each to `removed`.
    pub(super) fn purge(&mut self, cookie: u32, mut removed: impl FnMut(Cqe)) {
        let mut position = self.newest.remove(&cookie);
        while let Some(entry) = position.and_then(|position| self.take(position)) {
            removed(entry.cqe);
            position = entry.previous;
        }
        if self.entries.len() > 2 * self.len {
            let entries = std::mem::take(self).entries;
            entries.into_iter().flatten().for_each(|entry| self.push(entry.cqe));
        }
    }

    fn take(&mut self, position: u64) -> Option<Entry> {
        let entry = self.entries.get_mut(position.checked_sub(self.first)? as usize)?.take()?;
        self.len -= 1;
        Some(entry)
    }
}
