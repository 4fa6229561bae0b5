// SPDX-License-Identifier: GPL-2.0

//! The device's own memory.

use kernel::{prelude::*, types::Opaque};

use super::super::{bindings as c, object::Object, Device, DeviceMemory};

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
    table.alloc_dm = Some(alloc_dm::<D>);
    table.dealloc_dm = Some(dealloc_dm::<D>);
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn alloc_dm<D: Device>(
    _: *mut c::ib_device,
    context: *mut c::ib_ucontext,
    attr: *mut c::ib_dm_alloc_attr,
    bundle: *mut c::uverbs_attr_bundle,
) -> *mut c::ib_dm {
    // SAFETY: By the contract the pointers are valid, and the context's data is initialized.
    let (context, attr, handle) = unsafe {
        (
            Object::get(context),
            &*attr,
            c::rdma_helper_dm_handle(bundle),
        )
    };
    let allocate = || -> Result<_> {
        let data = D::Dm::allocate(context, handle, attr.length, attr.alignment)?;
        let object = Object {
            core: Opaque::<c::ib_dm>::zeroed(),
            data,
        };
        Ok(KBox::into_raw(KBox::new(object, GFP_KERNEL)?).cast())
    };
    allocate().unwrap_or_else(Error::to_ptr)
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn dealloc_dm<D: Device>(
    dm: *mut c::ib_dm,
    _: *mut c::uverbs_attr_bundle,
) -> c_int {
    // SAFETY: `alloc_dm` made the pointer from such a box, and this is its last use.
    drop(unsafe { KBox::from_raw(dm.cast::<Object<c::ib_dm, D::Dm>>()) });
    0
}
