//! The one way in which anything waits for a time: a delayed or dispersed packet, a fault rule's
//! next step, and all in the timing model.

use std::collections::BTreeMap;

/// Items in the order of their times. Those of one time keep the order in which they came, so a run
/// repeats exactly.
pub struct Agenda<Time, Item> {
    items: BTreeMap<Ticket<Time>, Item>,
    pushed: u64,
}

/// Names an item while it waits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket<Time> {
    due: Time,
    serial: u64,
}

impl<Time, Item> Default for Agenda<Time, Item> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), pushed: 0 }
    }
}

impl<Time: Copy + Ord, Item> Agenda<Time, Item> {
    /// Adds an item.
    pub fn push(&mut self, due: Time, item: Item) -> Ticket<Time> {
        self.pushed += 1;
        let ticket = Ticket { due, serial: self.pushed };
        self.items.insert(ticket, item);
        ticket
    }

    /// Gives an item another time, if it still waits.
    pub fn reschedule(&mut self, ticket: Ticket<Time>, due: Time) {
        if let Some(item) = self.items.remove(&ticket) {
            self.items.insert(Ticket { due, ..ticket }, item);
        }
    }

    /// Takes the first item, with its time.
    pub fn pop(&mut self) -> Option<(Time, Item)> {
        self.items.pop_first().map(|(ticket, item)| (ticket.due, item))
    }

    /// Takes the first item, if its time has come.
    #[inline]
    pub fn pop_due(&mut self, now: Time) -> Option<Item> {
        self.next_due().filter(|&due| due <= now)?;
        self.pop().map(|(_, item)| item)
    }

    /// Returns the time of the first item.
    #[inline]
    pub fn next_due(&self) -> Option<Time> {
        self.items.first_key_value().map(|(ticket, _)| ticket.due)
    }

    /// Returns whether an item still waits.
    pub fn has(&self, ticket: Ticket<Time>) -> bool {
        self.items.contains_key(&ticket)
    }

    /// Drops the items that are not to be kept.
    pub fn retain(&mut self, mut keep: impl FnMut(&Item) -> bool) {
        self.items.retain(|_, item| keep(item));
    }

    /// Returns the number of items.
    pub fn count(&self) -> usize {
        self.items.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_leave_by_their_times_and_then_as_they_came() {
        let mut agenda = Agenda::default();
        let [late, ..] =
            [(9, 'a'), (5, 'b'), (2, 'c'), (5, 'd')].map(|(due, it)| agenda.push(due, it));
        agenda.reschedule(late, 5);
        assert_eq!([1, 2, 2].map(|now| agenda.pop_due(now)), [None, Some('c'), None]);
        assert_eq!(String::from_iter(std::iter::from_fn(|| agenda.pop_due(5))), "abd");
    }
}
