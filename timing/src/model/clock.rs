//! Virtual time, and tasks that wait in it. Times are in nanoseconds.

use std::{
    cell::{Cell, RefCell},
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    future::poll_fn,
    task::Poll,
};

/// The scheduler, which knows which task runs when. A task has one alarm, which whatever it awaits sets at each poll.
#[derive(Default)]
pub(super) struct Clock {
    now: Cell<f64>,
    running: Cell<usize>,
    /// The alarm of each task.
    alarms: RefCell<Vec<f64>>,
    /// An alarm's bits, which are in the order of the times, then a serial number and the task.
    agenda: RefCell<BinaryHeap<Reverse<(u64, u64, usize)>>>,
    serial: Cell<u64>,
}

impl Clock {
    pub(super) fn now(&self) -> f64 {
        self.now.get()
    }

    /// Adds a task, which is due now. Tasks are numbered from 0.
    pub(super) fn add_task(&self) {
        let task = self.alarms.borrow().len();
        self.alarms.borrow_mut().push(f64::INFINITY);
        self.wake(task, self.now());
    }

    /// Moves on to the next alarm, and returns its task.
    pub(super) fn advance(&self) -> Option<usize> {
        let mut agenda = self.agenda.borrow_mut();
        let mut alarms = self.alarms.borrow_mut();
        loop {
            let Reverse((time, _, task)) = agenda.pop()?;
            if alarms[task].to_bits() == time {
                self.now.set(std::mem::replace(&mut alarms[task], f64::INFINITY));
                self.running.set(task);
                return Some(task);
            }
        }
    }

    /// Waits until `time`, if that is still to come.
    pub(super) async fn sleep_until(&self, time: f64) {
        poll_fn(|_| {
            if time <= self.now() {
                return Poll::Ready(());
            }
            self.wake(self.running.get(), time);
            Poll::Pending
        })
        .await;
    }

    fn wake(&self, task: usize, time: f64) {
        let time = time.max(self.now());
        let alarm = &mut self.alarms.borrow_mut()[task];
        if time < *alarm {
            *alarm = time;
            let serial = self.serial.replace(self.serial.get() + 1);
            self.agenda.borrow_mut().push(Reverse((time.to_bits(), serial, task)));
        }
    }
}

/// A queue of items for one task, which gets each at its time. Items of one time keep their order.
pub(super) struct Mailbox<T> {
    items: RefCell<VecDeque<(f64, T)>>,
    waiting: Cell<Option<usize>>,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { items: RefCell::default(), waiting: Cell::new(None) }
    }
}

impl<T> Mailbox<T> {
    /// The number of items that are there, or on their way.
    pub(super) fn len(&self) -> usize {
        self.items.borrow().len()
    }

    pub(super) fn send(&self, clock: &Clock, time: f64, item: T) {
        let mut items = self.items.borrow_mut();
        let place = items.partition_point(|item| item.0 <= time);
        items.insert(place, (time, item));
        if let Some(task) = self.waiting.get() {
            clock.wake(task, time);
        }
    }

    pub(super) fn try_take(&self, clock: &Clock) -> Option<T> {
        let mut items = self.items.borrow_mut();
        items.front().filter(|item| item.0 <= clock.now())?;
        items.pop_front().map(|item| item.1)
    }

    pub(super) async fn take(&self, clock: &Clock) -> T {
        poll_fn(|_| {
            let item = self.try_take(clock);
            let task = clock.running.get();
            self.waiting.set(item.is_none().then_some(task));
            if let (None, Some(next)) = (&item, self.items.borrow().front()) {
                clock.wake(task, next.0);
            }
            item.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
