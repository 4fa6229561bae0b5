// SPDX-License-Identifier: GPL-2.0

//! Passing a device's events to the owners of its objects.

use core::ptr::{self, NonNull};

use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{new_spinlock_irq, SpinLockIrq},
};

use super::bindings as c;

/// What can happen to a QP.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum QpEvent {
    Fatal = c::IB_EVENT_QP_FATAL,
    InvalidRequest = c::IB_EVENT_QP_REQ_ERR,
    AccessError = c::IB_EVENT_QP_ACCESS_ERR,
    Established = c::IB_EVENT_COMM_EST,
    SendQueueDrained = c::IB_EVENT_SQ_DRAINED,
}

/// Names an object that can get events.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    Device,
    Cq(u32),
    Qp(u32),
}

struct Pointer(NonNull<c_void>);

// SAFETY: ib_core's event handlers may be called from any CPU and in any context.
unsafe impl Send for Pointer {}

/// The objects of one device that can get events. An event for any other is dropped.
///
/// # Invariants
///
/// Each entry points to a live structure of ib_core, of the kind that its key names. Handlers run
/// under the lock, so none is running once an entry has been removed.
#[pin_data]
pub(crate) struct Events {
    #[pin]
    targets: SpinLockIrq<RBTree<Target, Pointer>>,
}

impl Events {
    pub(super) fn new() -> impl PinInit<Self> {
        pin_init!(Self { targets <- new_spinlock_irq!(RBTree::new()) })
    }

    /// # Safety
    ///
    /// `object` must be of the kind that `target` names, and live until [`Events::remove`].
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
        // SAFETY: The pointer is to a live `ib_cq`, whose handler takes that CQ and its context.
        self.with(Target::Cq(cq), |cq: *mut c::ib_cq| unsafe {
            if let Some(handler) = (*cq).comp_handler {
                handler(cq, (*cq).cq_context);
            }
        });
    }

    /// Reports that a CQ has overrun.
    pub(crate) fn cq_error(&self, cq: u32) {
        // SAFETY: The pointer is to a live `ib_cq`, whose handler takes an event and its context.
        self.with(Target::Cq(cq), |cq: *mut c::ib_cq| unsafe {
            let mut event = c::ib_event {
                device: (*cq).device,
                event: c::IB_EVENT_CQ_ERR,
                ..Default::default()
            };
            event.element.cq = cq;
            if let Some(handler) = (*cq).event_handler {
                handler(&mut event, (*cq).cq_context);
            }
        });
    }

    pub(crate) fn qp_event(&self, qp: u32, kind: QpEvent) {
        // SAFETY: The pointer is to a live `ib_qp`, whose handler takes an event and its context.
        self.with(Target::Qp(qp), |qp: *mut c::ib_qp| unsafe {
            let mut event = c::ib_event {
                device: (*qp).device,
                event: kind as u32,
                ..Default::default()
            };
            event.element.qp = qp;
            if let Some(handler) = (*qp).event_handler {
                handler(&mut event, (*qp).qp_context);
            }
        });
    }

    /// Reports that the whole device has stopped.
    pub(crate) fn device_fatal(&self) {
        self.with(Target::Device, |device: *mut c::ib_device| {
            let event = c::ib_event {
                device,
                event: c::IB_EVENT_DEVICE_FATAL,
                ..Default::default()
            };
            // SAFETY: The device is registered. The call copies the event, and does not sleep.
            unsafe { c::ib_dispatch_event(ptr::from_ref(&event)) };
        });
    }

    fn with<T>(&self, target: Target, report: impl FnOnce(*mut T)) {
        if let Some(object) = self.targets.lock().get(&target) {
            report(object.0.as_ptr().cast());
        }
    }
}
