// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*};

use crate::{
    bindings as c,
    callback::{Arg, Callback},
    events::Target,
    object::{destroy, kind, New, Slot},
    Device, Ops, Ref, UcontextRef, Udata,
};

/// What a CQ is created with.
#[derive(Clone, Copy)]
pub struct CqInit {
    /// The CQ must hold at least this many CQEs.
    pub entries: u32,
    /// The completion vector.
    pub vector: u32,
    /// Each CQE must have a timestamp.
    pub timestamps: bool,
    /// A full CQ must overwrite its CQEs, and not fail.
    pub ignore_overrun: bool,
}

impl CqInit {
    pub(super) fn from_c(attr: &c::ib_cq_init_attr) -> Result<Self> {
        const TIMESTAMPS: u32 = c::IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION;
        const IGNORE_OVERRUN: u32 = c::IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;
        if attr.flags & !(TIMESTAMPS | IGNORE_OVERRUN) != 0 {
            return Err(EOPNOTSUPP);
        }
        Ok(Self {
            entries: attr.cqe,
            vector: attr.comp_vector,
            timestamps: attr.flags & TIMESTAMPS != 0,
            ignore_overrun: attr.flags & IGNORE_OVERRUN != 0,
        })
    }
}

/// A CQ that has just been created.
pub struct NewCq<T> {
    /// The driver's value.
    pub cq: T,
    /// The number by which [`Events`](crate::Events) finds the CQ until it is destroyed.
    pub cqn: u32,
    /// The CQEs that the CQ holds.
    pub entries: u32,
}

/// The verbs for CQs. Those of kernel clients are in [`KverbsOps`](crate::KverbsOps).
#[vtable]
pub trait CqOps: Device {
    /// A completion queue.
    type Cq: Send + Sync;

    /// Creates a CQ for a process.
    fn create_user_cq(
        &self,
        _context: UcontextRef<'_, Self>,
        _init: CqInit,
        _udata: &Udata<'_, Self>,
    ) -> Result<NewCq<Self::Cq>> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Resizes a process's CQ to at least `entries` CQEs, and returns how many it then holds.
    fn resize_user_cq(&self, _: &Self::Cq, _entries: u32, _: &Udata<'_, Self>) -> Result<u32> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Holds each event back until it stands for `count` CQEs, or for at most `micros` µs.
    fn modify_cq(&self, _cq: &Self::Cq, _count: u16, _micros: u16) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Whether the CQ needs a completion event that its dead device cannot raise. Must not sleep.
    fn take_flush_event(&self, _cq: &Self::Cq) -> bool {
        false
    }
}

kind!(ib_cq, CqOps::Cq, ());

pub(super) type CqRef<'a, D> = Ref<'a, D, c::ib_cq>;

impl<D: CqOps> Ops<D> {
    /// Adds [`CqOps`].
    pub fn cq(&mut self) -> &mut Self {
        self.table.size_ib_cq = size_of::<Slot<D, c::ib_cq>>();
        // SAFETY: `ib_core` passes a new CQ to the create verb and a live one to the others, with
        // its own attributes and the verb's `udata`. It does not use a destroyed CQ.
        unsafe {
            self.table.create_user_cq = Self::create_user_cq.to_c_if(D::HAS_CREATE_USER_CQ);
            self.table.resize_user_cq = Self::resize_user_cq.to_c_if(D::HAS_RESIZE_USER_CQ);
            self.table.modify_cq = Self::modify_cq.to_c_if(D::HAS_MODIFY_CQ);
            self.table.pre_destroy_cq = Self::pre_destroy_cq.to_c();
            self.table.destroy_cq = destroy::<D, c::ib_cq>.to_c();
        }
        self
    }

    fn create_user_cq(
        cq: New<'_, D, c::ib_cq>,
        attr: &c::ib_cq_init_attr,
        udata: Udata<'_, D>,
    ) -> Result {
        // SAFETY: A process creates a CQ only through a live ucontext of the same device.
        let context = unsafe { Ref::new(udata.ucontext()) }?;
        let init = CqInit::from_c(attr)?;
        let new = cq.shared().device.create_user_cq(context, init, &udata)?;
        // SAFETY: This verb returns the result.
        unsafe { Self::finish_cq(cq, new) }
    }

    /// # Safety
    ///
    /// The create verb must return the result.
    pub(super) unsafe fn finish_cq(mut cq: New<'_, D, c::ib_cq>, new: NewCq<D::Cq>) -> Result {
        cq.core().cqe = new.entries.try_into()?;
        let target = Target::Cq(new.cqn);
        // SAFETY: The verb returns the result, and both the target and the function are for a CQ.
        unsafe { cq.init_with_events((), new.cq, target, Some(Self::take_flush_event)) }
    }

    /// # Safety
    ///
    /// `cq` must be a live CQ of `D`.
    unsafe fn take_flush_event(cq: *mut c::ib_cq) -> bool {
        // SAFETY: `cq` is a live object of `D`.
        let cq = unsafe { CqRef::<D>::from_raw(cq) };
        cq.device().take_flush_event(&cq)
    }

    fn resize_user_cq(cq: CqRef<'_, D>, entries: c_uint, udata: Option<Udata<'_, D>>) -> Result {
        let entries = D::resize_user_cq(cq.device(), &cq, entries, &udata.ok_or(EINVAL)?)?;
        // SAFETY: The CQ is live. Another resize may write the field too, so this is `WRITE_ONCE`.
        unsafe { (&raw mut (*cq.as_ptr()).cqe).write_volatile(entries.try_into()?) };
        Ok(())
    }

    fn modify_cq(cq: CqRef<'_, D>, count: u16, micros: u16) -> Result {
        cq.device().modify_cq(&cq, count, micros)
    }

    /// `ib_core` cancels the CQ's work next, so no event may queue that work again.
    fn pre_destroy_cq(cq: CqRef<'_, D>) -> Result {
        cq.remove_from_events();
        Ok(())
    }
}
