// SPDX-License-Identifier: GPL-2.0

//! Holds on an iWARP QP. `iw_cm` uses a QP without `ib_core`'s knowledge, so its destruction must wait.

use core::mem::ManuallyDrop;

use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc, Completion,
    },
};

use super::qp::{QpOps, QpRef};
use crate::{bindings as c, events::Target, registration::Shared, Ref};

/// Counts the holds on a QP, and one more until its destruction begins.
#[pin_data]
pub(crate) struct Holds {
    count: Atomic<u32>,
    #[pin]
    gone: Completion,
}

impl Holds {
    pub(super) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self { count: Atomic::new(1), gone <- Completion::new() });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Runs `disconnect` if there are holds, and waits for their end. No new hold may be possible.
    pub(super) fn wait(&self, disconnect: impl FnOnce()) {
        if self.count.fetch_sub(1, Full) > 1 {
            disconnect();
            self.gone.wait_for_completion();
        }
    }
}

/// Keeps an iWARP QP live.
///
/// # Invariants
///
/// The value is counted in the QP's [`Holds`].
pub(crate) struct QpHold<'a, D: QpOps>(QpRef<'a, D>);

impl<'a, D: QpOps> QpHold<'a, D> {
    /// Returns the iWARP QP with this number, unless it is being destroyed. This does not sleep.
    pub(crate) fn find(ib: &'a Shared<D>, qpn: u32) -> Option<Self> {
        let mut found = None;
        ib.events.with(Target::Qp(qpn), |qp: *mut c::ib_qp| {
            // SAFETY: The entry of a QP points to a live one of this device. Its destroy verb removes
            // the entry under the lock that is held here, and then waits for the holds.
            let qp = unsafe { Ref::<D, _>::new(qp) };
            found = qp.ok().and_then(|qp| {
                qp.state().holds.as_ref()?.count.add(1, Relaxed);
                // INVARIANT: The hold has just been counted.
                Some(Self(qp))
            });
        });
        found
    }

    pub(crate) fn get(&self) -> &D::Qp {
        self.0.get()
    }

    pub(crate) fn into_raw(self) -> *mut c::ib_qp {
        ManuallyDrop::new(self).0.as_ptr()
    }

    /// # Safety
    ///
    /// `qp` must be a result of [`QpHold::into_raw`], which is used only once.
    pub(crate) unsafe fn from_raw(qp: *mut c::ib_qp) -> Result<Self> {
        // SAFETY: The hold that `into_raw` has left keeps the QP live.
        // INVARIANT: That hold becomes this value's.
        unsafe { Ref::new(qp) }.map(Self)
    }
}

impl<D: QpOps> Drop for QpHold<'_, D> {
    fn drop(&mut self) {
        // The QP may be freed as soon as the count has fallen, so this needs a reference of its own.
        if let Some(holds) = self.0.state().holds.clone() {
            if holds.count.fetch_sub(1, Full) == 1 {
                holds.gone.complete_all();
            }
        }
    }
}
