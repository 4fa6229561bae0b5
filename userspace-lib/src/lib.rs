//! The libibverbs provider for vhca.
//!
//! Posting and polling work on rings in the process's memory, through `vhca_abi::queue`. They make
//! no system call and allocate nothing, unless they fail or the device checks the program. `verbs`
//! is the edge to C, and `sys` the edge to the system. `queues`, `connectx`, `explain` and `annotate` are safe Rust.
//!
//! Locks are taken in this order: a CQ, a work queue, an annotator, a UAR. The locks of an object
//! that was inherited through `fork` are never taken, since a thread of the parent may have held them.

#![deny(unsafe_op_in_unsafe_fn)]
#![warn(
    missing_docs,
    clippy::undocumented_unsafe_blocks,
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic
)]

mod annotate;
mod connectx;
mod explain;
mod queues;
mod sys;
mod uar;
mod verbs;

use std::{
    ptr,
    sync::{Mutex, PoisonError},
};

use vhca_abi::{
    pci::{DEVICE_ID, VENDOR_ID},
    user::USER_ABI_VERSION,
};

use crate::{
    sys::{ffi::c, release},
    verbs::context,
};

#[used]
#[link_section = ".init_array"]
static ON_LOAD: extern "C" fn() = register;

/// The devices' addresses. libibverbs points only into their middle, which valgrind takes for a leak.
static DEVICES: Mutex<Vec<usize>> = Mutex::new(Vec::new());

extern "C" fn register() {
    if !release::check() {
        return;
    }
    let ours = c::verbs_match_ent {
        kind: c::VERBS_MATCH_PCI as u8,
        vendor: VENDOR_ID,
        device: DEVICE_ID,
        ..Default::default()
    };
    let ops = c::verbs_device_ops {
        name: c"vhca".as_ptr(),
        match_min_abi_version: USER_ABI_VERSION,
        match_max_abi_version: USER_ABI_VERSION,
        match_table: Box::leak(Box::new([ours, c::verbs_match_ent::default()])).as_ptr(),
        alloc_device: Some(alloc_device),
        uninit_device: Some(uninit_device),
        alloc_context: Some(context::alloc_context),
        import_context: Some(context::import_context),
        ..Default::default()
    };
    // SAFETY: libibverbs keeps the pointers, and the name and both tables are never freed.
    unsafe { c::verbs_register_provider(ptr::from_ref(Box::leak(Box::new(ops)))) };
}

extern "C" fn alloc_device(_: *mut c::verbs_sysfs_dev) -> *mut c::verbs_device {
    let device = Box::<c::verbs_device>::into_raw(Box::default());
    DEVICES.lock().unwrap_or_else(PoisonError::into_inner).push(device.addr());
    device
}

unsafe extern "C" fn uninit_device(device: *mut c::verbs_device) {
    DEVICES.lock().unwrap_or_else(PoisonError::into_inner).retain(|&known| known != device.addr());
    // SAFETY: `alloc_device` made the pointer from a box, and libibverbs releases a device once.
    drop(unsafe { Box::from_raw(device) });
}
