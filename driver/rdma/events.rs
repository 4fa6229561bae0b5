// SPDX-License-Identifier: GPL-2.0

//! Passing a device's events to the owners of its objects.

use core::ptr::NonNull;

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, Arc, SpinLockIrq},
};

use crate::bindings as c;

/// An asynchronous event of a QP.
#[allow(missing_docs)]
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum QpEvent {
    Fatal = c::IB_EVENT_QP_FATAL,
    InvalidRequest = c::IB_EVENT_QP_REQ_ERR,
    AccessError = c::IB_EVENT_QP_ACCESS_ERR,
    Established = c::IB_EVENT_COMM_EST,
    SendQueueDrained = c::IB_EVENT_SQ_DRAINED,
    LastWqeReached = c::IB_EVENT_QP_LAST_WQE_REACHED,
    PathMigrated = c::IB_EVENT_PATH_MIG,
    PathMigrationError = c::IB_EVENT_PATH_MIG_ERR,
}

/// An asynchronous event of an SRQ.
#[allow(missing_docs)]
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum SrqEvent {
    LimitReached = c::IB_EVENT_SRQ_LIMIT_REACHED,
    Error = c::IB_EVENT_SRQ_ERR,
}

/// An asynchronous event of a port.
#[allow(missing_docs)]
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum PortEvent {
    Down = c::IB_EVENT_PORT_ERR,
    LidChange = c::IB_EVENT_LID_CHANGE,
    GidChange = c::IB_EVENT_GID_CHANGE,
    PkeyChange = c::IB_EVENT_PKEY_CHANGE,
    SmChange = c::IB_EVENT_SM_CHANGE,
    Reregister = c::IB_EVENT_CLIENT_REREGISTER,
    Active = c::IB_EVENT_PORT_ACTIVE,
}

/// Names an object that can get events, by the number that its create verb has returned.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    Device,
    Cq(u32),
    Qp(u32),
    Srq(u32),
}

/// Asks the driver whether a live CQ needs a completion event that its dead device cannot raise.
pub(crate) type TakeFlushEvent = unsafe fn(*mut c::ib_cq) -> bool;

struct Entry {
    object: NonNull<c_void>,
    take_flush_event: Option<TakeFlushEvent>,
}

// SAFETY: `ib_core`'s event handlers may be called from any CPU and in any context.
unsafe impl Send for Entry {}

struct State {
    targets: RBTree<Target, Entry>,
    /// For each port, a bit for each event that came while the device was being registered.
    /// `ib_core` may have read the port before the event, and reads it again only after another.
    missed: KVec<u32>,
}

/// Delivers the events of one device. An event for an object that does not exist is dropped.
///
/// No method sleeps.
///
/// # Invariants
///
/// The entry for [`Target::Device`] points to a registered device, and each other entry to a live
/// object of the kind that its key names. `take_flush_event` is only in a CQ's entry, and accepts
/// that CQ. Handlers run under the lock, so none is running once its entry has been removed.
#[pin_data]
pub struct Events {
    #[pin]
    state: SpinLockIrq<State>,
}

/// Calls the event handler of a live CQ, QP or SRQ, whose fields differ only in their names.
macro_rules! report {
    ($object:ident, $context:ident, $kind:expr) => {{
        let mut event = c::ib_event {
            device: (*$object).device,
            event: $kind,
            ..Default::default()
        };
        event.element.$object = $object;
        if let Some(handler) = (*$object).event_handler {
            handler(&mut event, (*$object).$context);
        }
    }};
}

/// # Safety
///
/// `cq` must be live.
unsafe fn report_completion(cq: *mut c::ib_cq) {
    // SAFETY: The CQ is live, and its owner has set a handler for it and its context.
    unsafe {
        if let Some(handler) = (*cq).comp_handler {
            handler(cq, (*cq).cq_context);
        }
    }
}

impl Events {
    /// Returns an empty table, for one [`Registration`](crate::Registration).
    pub fn new() -> Result<Arc<Self>> {
        let state = State {
            targets: RBTree::new(),
            missed: KVec::new(),
        };
        let this = pin_init!(Self { state <- new_spinlock_irq!(state) });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Fails if another object has the number.
    ///
    /// # Safety
    ///
    /// The arguments must satisfy the invariant until [`Events::remove`] is called with them.
    pub(crate) unsafe fn add<T>(
        &self,
        target: Target,
        object: *mut T,
        take_flush_event: Option<TakeFlushEvent>,
    ) -> Result {
        let entry = Entry {
            object: NonNull::new(object.cast()).ok_or(EINVAL)?,
            take_flush_event,
        };
        let node = RBTreeNode::new(target, entry, GFP_KERNEL)?;
        let targets = &mut self.state.lock().targets;
        if targets.get(&target).is_some() {
            return Err(EEXIST);
        }
        // INVARIANT: The caller guarantees it for this entry.
        targets.insert(node);
        Ok(())
    }

    /// Removes `object`, if it is there.
    pub(crate) fn remove<T>(&self, target: Target, object: *mut T) {
        let targets = &mut self.state.lock().targets;
        if targets.get(&target).map(|entry| entry.object.as_ptr()) == Some(object.cast()) {
            targets.remove(&target);
        }
    }

    /// Reports that an armed CQ has a new CQE.
    pub fn completion(&self, cqn: u32) {
        // SAFETY: The entry of a CQ points to a live `ib_cq`, by the invariant.
        self.with(Target::Cq(cqn), |cq| unsafe { report_completion(cq) });
    }

    /// Reports that a CQ has overrun.
    pub fn cq_error(&self, cqn: u32) {
        // SAFETY: The entry of a CQ points to a live `ib_cq`, by the invariant.
        self.with(Target::Cq(cqn), |cq: *mut c::ib_cq| unsafe {
            report!(cq, cq_context, c::IB_EVENT_CQ_ERR)
        });
    }

    /// Reports an event of a QP.
    pub fn qp_event(&self, qpn: u32, kind: QpEvent) {
        // SAFETY: The entry of a QP points to a live `ib_qp`, by the invariant.
        self.with(Target::Qp(qpn), |qp: *mut c::ib_qp| unsafe {
            report!(qp, qp_context, kind as u32)
        });
    }

    /// Reports an event of an SRQ.
    pub fn srq_event(&self, srqn: u32, kind: SrqEvent) {
        // SAFETY: The entry of an SRQ points to a live `ib_srq`, by the invariant.
        self.with(Target::Srq(srqn), |srq: *mut c::ib_srq| unsafe {
            report!(srq, srq_context, kind as u32)
        });
    }

    /// Reports an event of a port.
    pub fn port_event(&self, port: u32, kind: PortEvent) {
        let state = &mut *self.state.lock();
        if state.targets.get(&Target::Device).is_some() {
            state.dispatch(kind as u32, port);
        } else if let Some(missed) = state.missed.get_mut((port as usize).wrapping_sub(1)) {
            *missed |= 1 << kind as u32;
        }
    }

    /// Reports a fatal error of the device, and so that no QP takes more WQEs from its SRQ.
    pub fn device_fatal(&self) {
        let state = self.state.lock();
        state.dispatch(c::IB_EVENT_DEVICE_FATAL, 0);
        for (target, entry) in state.targets.iter() {
            let qp = entry.object.as_ptr().cast::<c::ib_qp>();
            // SAFETY: `qp` is used only for the entry of a QP, which is live by the invariant.
            unsafe {
                if matches!(target, Target::Qp(_)) && !(*qp).srq.is_null() {
                    report!(qp, qp_context, QpEvent::LastWqeReached as u32);
                }
            }
        }
    }

    /// Raises a completion event for each CQ for which [`CqOps`](crate::CqOps) asks for one.
    pub fn report_flushes(&self) {
        for entry in self.state.lock().targets.values() {
            let cq = entry.object.as_ptr().cast();
            // SAFETY: By the invariant, an entry with this function is a live CQ that it accepts.
            unsafe {
                if entry.take_flush_event.is_some_and(|take| take(cq)) {
                    report_completion(cq);
                }
            }
        }
    }

    /// Begins to remember the events of a device's ports, until it has been registered.
    pub(crate) fn expect_device(&self, ports: u8) -> Result {
        let missed = KVec::from_elem(0, ports.into(), GFP_KERNEL)?;
        self.state.lock().missed = missed;
        Ok(())
    }

    /// Reports the remembered events. `Active` comes last, so that no client misses a working port.
    pub(crate) fn replay_port_events(&self) {
        use PortEvent::*;
        let missed = core::mem::take(&mut self.state.lock().missed);
        for (port, missed) in (1..).zip(missed) {
            [
                Down, LidChange, GidChange, PkeyChange, SmChange, Reregister, Active,
            ]
            .into_iter()
            .filter(|&kind| missed & (1 << kind as u32) != 0)
            .for_each(|kind| self.port_event(port, kind));
        }
    }

    /// Runs `report` on an object while its entry is locked.
    pub(crate) fn with<T>(&self, target: Target, report: impl FnOnce(*mut T)) {
        if let Some(entry) = self.state.lock().targets.get(&target) {
            report(entry.object.as_ptr().cast());
        }
    }
}

impl State {
    /// Passes an event of the device or of a port to `ib_core`, if the device is registered.
    fn dispatch(&self, kind: u32, port: u32) {
        let Some(entry) = self.targets.get(&Target::Device) else {
            return;
        };
        let mut event = c::ib_event {
            device: entry.object.as_ptr().cast(),
            event: kind,
            ..Default::default()
        };
        event.element.port_num = port;
        // SAFETY: The device is registered, by the invariant of `Events`.
        let ports = unsafe { (*event.device).phys_port_cnt };
        if (1..=ports).contains(&port) || kind == c::IB_EVENT_DEVICE_FATAL {
            // SAFETY: The device is registered, and has any port that the event names. The call
            // copies the event, and does not sleep.
            unsafe { c::ib_dispatch_event(&event) };
        }
    }
}
