// SPDX-License-Identifier: GPL-2.0

//! Device memory.

use kernel::{prelude::*, types::Opaque};

use crate::{
    bindings as c,
    callback::{Callback, In},
    object::{kind, Contents, Slot},
    Ops, Ref, UcontextOps, UcontextRef, Udata,
};

/// The verbs for device memory.
pub trait DmOps: UcontextOps {
    /// A part of the device's own memory.
    type Dm: Send + Sync;

    /// Allocates `length` bytes, which the processes of `context` will know by `handle`.
    fn alloc_dm(
        &self,
        context: &Self::Ucontext,
        handle: u32,
        length: u64,
        log_alignment: u32,
    ) -> Result<Self::Dm>;
}

kind!(ib_dm, DmOps::Dm, ());

/// A reference to a [`DmOps::Dm`].
pub type DmRef<'a, D> = Ref<'a, D, c::ib_dm>;

impl<D: DmOps> Ops<D> {
    /// Adds [`DmOps`].
    pub fn dm(&mut self) -> &mut Self {
        // SAFETY: `ib_core` passes a live ucontext, its own attributes and the bundle of the verb.
        self.table.alloc_dm = unsafe { Self::alloc_dm.to_c() };
        self.table.dealloc_dm = Some(Self::dealloc_dm);
        self
    }

    fn alloc_dm(
        _: *mut c::ib_device,
        context: UcontextRef<'_, D>,
        attr: In<'_, c::ib_dm_alloc_attr>,
        udata: Udata<'_, D>,
    ) -> Result<*mut c::ib_dm> {
        // SAFETY: The bundle is that of `DM_ALLOC`, in which the handle is mandatory.
        let handle = unsafe { c::rdma_helper_dm_handle(udata.bundle()) };
        let device = context.device();
        let data = device.alloc_dm(&context, handle, attr.length, attr.alignment)?;
        let slot = Slot::<D, c::ib_dm> {
            core: Opaque::zeroed(),
            data: Contents {
                data,
                state: (),
                target: None,
            },
        };
        Ok(KBox::into_raw(KBox::new(slot, GFP_KERNEL)?).cast())
    }

    /// # Safety
    ///
    /// `dm` must be live device memory of `D`, which is not used again.
    unsafe extern "C" fn dealloc_dm(dm: *mut c::ib_dm, _: *mut c::uverbs_attr_bundle) -> c_int {
        // SAFETY: `alloc_dm` has made the pointer from such a box, and this is its last use.
        drop(unsafe { KBox::from_raw(dm.cast::<Slot<D, c::ib_dm>>()) });
        0
    }
}
