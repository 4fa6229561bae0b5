//! Virtual time, and tasks that wait in it. Times are in nanoseconds.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    task::Poll,
};

use vhca_hca::Agenda;

/// Items by the bits of their times. No time is negative, so those are in the order of the times.
type ByTime<T> = RefCell<Agenda<u64, T>>;

/// The scheduler, which knows which task runs when. A task has one alarm, which whatever it awaits sets at each poll.
#[derive(Default)]
pub(super) struct Clock {
    now: Cell<f64>,
    running: Cell<usize>,
    /// The alarm of each task.
    alarms: RefCell<Vec<f64>>,
    /// The task of each alarm that has been set. One that has been moved since is skipped.
    agenda: ByTime<usize>,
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
            let (time, task) = agenda.pop()?;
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
            self.agenda.borrow_mut().push(time.to_bits(), task);
        }
    }
}

/// A queue of items for one task, which gets each at its time. Items of one time keep their order.
pub(super) struct Mailbox<T> {
    items: ByTime<T>,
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
        self.items.borrow().count()
    }

    pub(super) fn send(&self, clock: &Clock, time: f64, item: T) {
        self.items.borrow_mut().push(time.to_bits(), item);
        if let Some(task) = self.waiting.get() {
            clock.wake(task, time);
        }
    }

    pub(super) fn try_take(&self, clock: &Clock) -> Option<T> {
        self.items.borrow_mut().pop_due(clock.now().to_bits())
    }

    pub(super) async fn take(&self, clock: &Clock) -> T {
        poll_fn(|_| {
            let item = self.try_take(clock);
            let task = clock.running.get();
            self.waiting.set(item.is_none().then_some(task));
            if let (None, Some(next)) = (&item, self.items.borrow().next_due()) {
                clock.wake(task, f64::from_bits(next));
            }
            item.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
