//! The HCA's one stream of events, and what consumes it.
//!
//! Every block reports what it does as an [`Event`]. The counters and the error log always take
//! the stream. Any other consumer is an [`Observer`] that the HCA's owner attaches.
//!
//! [`Observers::emit`] is always inlined with a known kind of event. What remains of it at each
//! place is the update of that event's counters, and one test of whether any observer listens.

mod counters;
mod error_log;
mod event;
mod pcie;
mod process_event;
mod qp_counters;

use std::{any::Any, cell::RefCell};

pub use self::{
    counters::{
        Activity, Cache, CacheCounters, Caches, Counter, Counters, DropCause, Request,
        TransferCounters,
    },
    error_log::{ErrorLog, LogEntry, LogItem, Object, PeerQuery, StrictRule, WrIndex},
    event::{Detail, Event, PostedWqe, WirePacket},
    pcie::{PcieHeaders, Traffic},
    process_event::ProcessEvent,
    qp_counters::QpCounters,
};
use crate::bus::AddressSpace;

/// A consumer of events. It runs on the device's thread, and cannot change what the device does.
pub trait Observer: Any + Send {
    /// Returns how much of the stream the observer needs. The answer must not change.
    fn detail(&self) -> Detail;

    /// Takes an event, which the counters already include.
    fn observe(&mut self, event: Event<'_>, view: &View<'_>);
}

impl<F: FnMut(Event<'_>) + Send + 'static> Observer for F {
    fn detail(&self) -> Detail {
        Detail::Full
    }

    fn observe(&mut self, event: Event<'_>, _: &View<'_>) {
        self(event);
    }
}

/// What an observer can use while it takes an event.
pub struct View<'a> {
    /// The HCA's counters.
    pub counters: &'a Counters,
    /// The HCA's error log, to which the observer may add its findings.
    pub log: &'a ErrorLog,
    /// The guest memory that the HCA can reach.
    pub memory: &'a AddressSpace,
}

/// All the consumers of one stream.
#[derive(Default)]
pub struct Observers {
    pub(crate) counters: Counters,
    pub(crate) log: ErrorLog,
    attached: RefCell<Vec<Box<dyn Observer>>>,
    /// One more than the highest [`Detail`] of the attached observers, or zero if there are none.
    level: u8,
}

impl Observers {
    /// Adds an observer.
    pub fn attach(&mut self, observer: impl Observer) {
        self.attached.get_mut().push(Box::new(observer));
        self.update_level();
    }

    /// Removes the observer of type `T`, and returns it.
    pub(crate) fn detach<T: Observer>(&mut self) -> Option<T> {
        let attached = self.attached.get_mut();
        let place = attached.iter().position(|observer| (&**observer as &dyn Any).is::<T>())?;
        let observer: Box<dyn Any> = attached.remove(place);
        self.update_level();
        observer.downcast().ok().map(|observer| *observer)
    }

    /// Shows the observer of type `T` to `read`, if one is attached.
    pub(crate) fn with<T: Observer, R>(&self, read: impl FnOnce(&T) -> R) -> Option<R> {
        let attached = self.attached.borrow();
        attached.iter().find_map(|observer| (&**observer as &dyn Any).downcast_ref()).map(read)
    }

    /// Returns whether any observer needs the events of this level.
    #[inline(always)]
    pub fn wants(&self, detail: Detail) -> bool {
        self.level > detail as u8
    }

    /// Hands an event to every consumer.
    #[inline(always)]
    pub fn emit(&self, memory: &AddressSpace, event: Event<'_>) {
        self.counters.count(&event);
        self.log.record(&event);
        if event.detail().is_some_and(|detail| self.wants(detail)) {
            // The closure takes a copy, so that the event is built in memory only on this branch.
            out_of_line(move || self.notify(memory, event));
        }
    }

    fn notify(&self, memory: &AddressSpace, event: Event<'_>) {
        let view = View { counters: &self.counters, log: &self.log, memory };
        for observer in self.attached.borrow_mut().iter_mut() {
            if event.detail() <= Some(observer.detail()) {
                observer.observe(event, &view);
            }
        }
    }

    fn update_level(&mut self) {
        let levels = self.attached.get_mut().iter().map(|observer| observer.detail() as u8 + 1);
        self.level = levels.max().unwrap_or(0);
    }
}

#[cold]
#[inline(never)]
fn out_of_line(work: impl FnOnce()) {
    work();
}
