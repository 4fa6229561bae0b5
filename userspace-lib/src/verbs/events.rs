//! Counting the events that a program gets. A destroy waits until as many have been acknowledged.

use std::{sync::atomic::Ordering, time::Duration};

use vhca_abi::annotation::Diagnostics;

use super::{cq::Cq, mappings, verb::Verb};
use crate::{annotate::wait_until, sys::ffi::c};

/// Another thread may be about to acknowledge an event, and gets this long to do so.
const GRACE: Duration = Duration::from_secs(1);

pub(crate) unsafe extern "C" fn cq_event(cq: *mut c::ibv_cq) {
    // SAFETY: libibverbs found this hook through the CQ, so `cq::create` made it. No destroy ends
    // before the program has acknowledged this event.
    unsafe { Cq::data(cq.cast()) }.events.fetch_add(1, Ordering::Relaxed);
}

pub(crate) unsafe extern "C" fn async_event(
    context: *mut c::ibv_context,
    event: *mut c::ibv_async_event,
) {
    // SAFETY: libibverbs has just filled in the event.
    let event = unsafe { &*event };
    let has_object = matches!(
        event.event_type,
        c::IBV_EVENT_CQ_ERR..=c::IBV_EVENT_PATH_MIG_ERR | c::IBV_EVENT_SRQ_ERR..=c::IBV_EVENT_QP_LAST_WQE_REACHED
    );
    if has_object {
        // SAFETY: These events have a CQ, a QP or an SRQ in the union, and each of those is a pointer.
        let object = unsafe { event.element.qp }.addr();
        // SAFETY: libibverbs found this hook through `context`, which stays open during the call.
        unsafe { mappings::of(context) }
            .with_async_events(|events| *events.entry(object).or_default() += 1);
    }
}

/// One kind of event of one object.
pub(crate) struct Events {
    pub(crate) got: u32,
    /// The object's count of acknowledgements, and the mutex that guards it.
    pub(crate) acknowledged: *const u32,
    pub(crate) mutex: *mut c::pthread_mutex_t,
    pub(crate) are_async: bool,
}

impl Verb<'_> {
    /// The count of asynchronous events that the program has got for the object at `address`.
    pub(crate) fn async_events(&self, address: usize) -> u32 {
        self.mappings
            .with_async_events(|events| events.get(&address).copied())
            .flatten()
            .unwrap_or(0)
    }

    pub(crate) fn forget_async_events(&self, address: usize) {
        self.mappings.with_async_events(|events| events.remove(&address));
    }

    /// Says so, if a destroy is about to wait for an acknowledgement that does not come.
    ///
    /// # Safety
    ///
    /// The pointers in `events` must be those of one live object.
    pub(crate) unsafe fn explain_hang(
        &self,
        Events { got, acknowledged, mutex, are_async }: Events,
    ) {
        // SAFETY: The caller promises a live object, whose mutex libibverbs holds when it changes the count.
        let read = || unsafe {
            c::pthread_mutex_lock(mutex);
            let count = acknowledged.read();
            c::pthread_mutex_unlock(mutex);
            count
        };
        if self.asks_for(Diagnostics::ANNOTATIONS) && !wait_until(GRACE, || read() == got) {
            let (kind, call) = match are_async {
                true => ("asynchronous", "ibv_ack_async_event"),
                false => ("completion", "ibv_ack_cq_events"),
            };
            let plural = if got == 1 { "" } else { "s" };
            let cause = format!(
                "the program has got {got} {kind} event{plural} for it, and has acknowledged {} with {call}; the call waits until those are equal",
                read()
            );
            self.say("the call hangs", &cause, false);
        }
    }
}
