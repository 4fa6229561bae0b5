// SPDX-License-Identifier: GPL-2.0

//! Passing a device's events to the owners of its objects.

use core::ptr::{self, NonNull};

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{
        atomic::{Atomic, Full, Relaxed},
        new_spinlock_irq, SpinLockIrq,
    },
};

use super::{bindings as c, object::Object, Cq, Device};

/// What can happen to a QP.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum QpEvent {
    Fatal = c::IB_EVENT_QP_FATAL,
    InvalidRequest = c::IB_EVENT_QP_REQ_ERR,
    AccessError = c::IB_EVENT_QP_ACCESS_ERR,
    Established = c::IB_EVENT_COMM_EST,
    SendQueueDrained = c::IB_EVENT_SQ_DRAINED,
    LastWqeReached = c::IB_EVENT_QP_LAST_WQE_REACHED,
    PathMigrated = c::IB_EVENT_PATH_MIG,
    PathMigrationError = c::IB_EVENT_PATH_MIG_ERR,
}

/// What can happen to an SRQ.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum SrqEvent {
    LimitReached = c::IB_EVENT_SRQ_LIMIT_REACHED,
    Error = c::IB_EVENT_SRQ_ERR,
}

/// What can happen to a port.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum PortEvent {
    Down = c::IB_EVENT_PORT_ERR,
    LidChange = c::IB_EVENT_LID_CHANGE,
    GidChange = c::IB_EVENT_GID_CHANGE,
    PkeyChange = c::IB_EVENT_PKEY_CHANGE,
    SmChange = c::IB_EVENT_SM_CHANGE,
    Reregister = c::IB_EVENT_CLIENT_REREGISTER,
    Active = c::IB_EVENT_PORT_ACTIVE,
}

impl PortEvent {
    const ALL: [Self; 7] = [
        Self::Down,
        Self::LidChange,
        Self::GidChange,
        Self::PkeyChange,
        Self::SmChange,
        Self::Reregister,
        Self::Active,
    ];

    /// Its bit in a set of the events of ports 1 and 2.
    fn bit(self, port: u32) -> u64 {
        1 << (32 * (port % 2) + self as u32)
    }
}

/// Names an object that can get events.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    Device,
    Cq(u32),
    Qp(u32),
    Srq(u32),
}

struct Pointer(NonNull<c_void>);

// SAFETY: ib_core's event handlers may be called from any CPU and in any context.
unsafe impl Send for Pointer {}

/// The objects of one device that can get events. An event for any other is dropped.
///
/// # Invariants
///
/// Each entry points to a live structure of ib_core, of the kind that its key names, and a
/// CQ's data is initialized. Handlers run
/// under the lock, so none is running once an entry has been removed.
#[pin_data]
pub(crate) struct Events {
    #[pin]
    targets: SpinLockIrq<RBTree<Target, Pointer>>,
    /// The ports' events that came while the device was being registered. ib_core may have read the
    /// ports before them, and reads them again only after an event.
    missed: Atomic<u64>,
}

/// Calls the event handler of a live CQ, QP or SRQ, whose fields differ only in their names.
macro_rules! report {
    ($object:ident, $element:ident, $context:ident, $kind:expr) => {{
        let mut event = c::ib_event {
            device: (*$object).device,
            event: $kind,
            ..Default::default()
        };
        event.element.$element = $object;
        if let Some(handler) = (*$object).event_handler {
            handler(&mut event, (*$object).$context);
        }
    }};
}

/// # Safety
///
/// `cq` must be live.
unsafe fn report_completion(cq: *mut c::ib_cq) {
    // SAFETY: The caller's promise. The handler takes that CQ and its context.
    unsafe {
        if let Some(handler) = (*cq).comp_handler {
            handler(cq, (*cq).cq_context);
        }
    }
}

impl Events {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self { targets <- new_spinlock_irq!(RBTree::new()), missed: Atomic::new(0) })
    }

    /// # Safety
    ///
    /// `object` must be of the kind that `target` names, and be as the invariant says until
    /// [`Events::remove`].
    pub(super) unsafe fn add<T>(&self, target: Target, object: *mut T) -> Result {
        let node = RBTreeNode::new(
            target,
            Pointer(NonNull::new(object.cast()).ok_or(EINVAL)?),
            GFP_KERNEL,
        )?;
        // INVARIANT: The caller's promise.
        let _replaced = self.targets.lock().insert(node);
        Ok(())
    }

    /// Removes `object`, if it is there.
    pub(super) fn remove<T>(&self, target: Target, object: *mut T) {
        let mut targets = self.targets.lock();
        if targets
            .get(&target)
            .is_some_and(|found| found.0.as_ptr() == object.cast())
        {
            targets.remove(&target);
        }
    }

    /// Reports that an armed CQ has a new entry.
    pub(crate) fn completion(&self, cq: u32) {
        // SAFETY: The pointer is to a live `ib_cq`, by the invariant.
        self.with(Target::Cq(cq), |cq| unsafe { report_completion(cq) });
    }

    /// Reports that a CQ has overrun.
    pub(crate) fn cq_error(&self, number: u32) {
        // SAFETY: The pointer is to a live `ib_cq`, by the invariant.
        self.with(Target::Cq(number), |cq: *mut c::ib_cq| unsafe {
            report!(cq, cq, cq_context, c::IB_EVENT_CQ_ERR)
        });
    }

    pub(crate) fn qp_event(&self, number: u32, kind: QpEvent) {
        // SAFETY: The pointer is to a live `ib_qp`, by the invariant.
        self.with(Target::Qp(number), |qp: *mut c::ib_qp| unsafe {
            report!(qp, qp, qp_context, kind as u32)
        });
    }

    pub(crate) fn srq_event(&self, number: u32, kind: SrqEvent) {
        // SAFETY: The pointer is to a live `ib_srq`, by the invariant.
        self.with(Target::Srq(number), |srq: *mut c::ib_srq| unsafe {
            report!(srq, srq, srq_context, kind as u32)
        });
    }

    /// Reports that the whole device has stopped, and so that no QP takes more from its SRQ.
    pub(super) fn device_fatal(&self) {
        self.dispatch(c::IB_EVENT_DEVICE_FATAL, 0);
        for (target, object) in self.targets.lock().iter() {
            let qp = object.0.as_ptr().cast::<c::ib_qp>();
            // SAFETY: A QP's pointer is to a live `ib_qp`, by the invariant.
            unsafe {
                if matches!(target, Target::Qp(_)) && !(*qp).srq.is_null() {
                    report!(qp, qp, qp_context, QpEvent::LastWqeReached as u32);
                }
            }
        }
    }

    /// Raises the completion events that a dead device owes.
    ///
    /// # Safety
    ///
    /// The CQs must be `D`'s.
    pub(super) unsafe fn report_flushes<D: Device>(&self) {
        for (target, object) in self.targets.lock().iter() {
            let cq = object.0.as_ptr().cast::<c::ib_cq>();
            // SAFETY: A CQ's pointer is to a live `ib_cq` with its data, by the invariant.
            unsafe {
                if matches!(target, Target::Cq(_)) && Object::<_, D::Cq>::get(cq).take_flush_event()
                {
                    report_completion(cq);
                }
            }
        }
    }

    pub(crate) fn port_event(&self, port: u32, kind: PortEvent) {
        self.dispatch(kind as u32, port);
    }

    /// Reports the ports' events that came before the device could get them.
    pub(super) fn replay_port_events(&self) {
        let missed = self.missed.xchg(0, Full);
        for port in 1..=2 {
            let kinds = PortEvent::ALL
                .into_iter()
                .filter(|kind| missed & kind.bit(port) != 0);
            kinds.for_each(|kind| self.port_event(port, kind));
        }
    }

    fn dispatch(&self, kind: u32, port: u32) {
        let targets = self.targets.lock();
        let Some(device) = targets.get(&Target::Device) else {
            let bit = PortEvent::ALL
                .into_iter()
                .find(|&known| known as u32 == kind)
                .map_or(0, |known| known.bit(port));
            self.missed.store(self.missed.load(Relaxed) | bit, Relaxed);
            return;
        };
        let mut event = c::ib_event {
            device: device.0.as_ptr().cast(),
            event: kind,
            ..Default::default()
        };
        event.element.port_num = port;
        // SAFETY: The device is registered, by the invariant, and an event for a port names one that
        // it has. The call copies the event, and does not sleep.
        unsafe {
            let has_port = (1..=(*event.device).phys_port_cnt).contains(&port);
            if has_port || kind == c::IB_EVENT_DEVICE_FATAL {
                c::ib_dispatch_event(ptr::from_ref(&event));
            }
        }
    }

    fn with<T>(&self, target: Target, report: impl FnOnce(*mut T)) {
        if let Some(object) = self.targets.lock().get(&target) {
            report(object.0.as_ptr().cast());
        }
    }
}
