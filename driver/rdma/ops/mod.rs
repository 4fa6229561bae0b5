// SPDX-License-Identifier: GPL-2.0

//! The functions that ib_core calls, in a file for each kind of object.
//!
//! All of them have the same contract. ib_core calls them only through [`table`], for a device with
//! a `Shared<D>` behind it. It passes pointers that are valid for the call, each to the core of an
//! [`Object`]. An object's data is initialized if its create has succeeded and its destroy has not
//! been called, and ib_core runs no other verb on it beside a destroy.

mod context;
mod cq;
mod device;
mod device_memory;
mod domains;
mod kernel_mr;
mod memory;
mod qp;
mod srq;

use kernel::{error::from_result, prelude::*};

use super::{bindings as c, object::Object, registration::Shared, work::Ah, Device};

pub(super) fn table<D: Device>(module: &'static ThisModule) -> c::ib_device_ops {
    let mut table = c::ib_device_ops {
        owner: module.as_ptr(),
        driver_id: c::RDMA_DRIVER_UNKNOWN,
        uverbs_abi_ver: D::USER_ABI_VERSION,

        ..Default::default()
    };
    // The provider is matched by the PCI id, as no driver id has been assigned.
    table.set_uverbs_no_driver_id_binding(1);
    context::install::<D>(&mut table);
    cq::install::<D>(&mut table);
    device::install::<D>(&mut table);
    device_memory::install::<D>(&mut table);
    domains::install::<D>(&mut table);
    kernel_mr::install::<D>(&mut table);
    memory::install::<D>(&mut table);
    qp::install::<D>(&mut table);
    srq::install::<D>(&mut table);
    // The kernel's data path keeps a flag behind each address handle's data.
    table.size_ib_ah = size_of::<Ah>();
    table
}

fn status(verb: impl FnOnce() -> Result) -> c_int {
    from_result(|| verb().map(|()| 0))
}

/// # Safety
///
/// `device` must have a `Shared<D>` behind it for `'a`.
unsafe fn shared<'a, D: Device>(device: *mut c::ib_device) -> &'a Shared<D> {
    // SAFETY: The caller's promise.
    unsafe { Object::get(device) }
}

/// The status of a post, which tells its caller of the request that failed.
///
/// # Safety
///
/// `bad` must be valid for writing.
unsafe fn posted<W>(outcome: Result, blamed: *const W, bad: *mut *const W) -> c_int {
    // SAFETY: The caller's promise.
    status(|| outcome.inspect_err(|_| unsafe { bad.write(blamed) }))
}
