// SPDX-License-Identifier: GPL-2.0

//! ib_core's declarations, generated at build time.

#![allow(
    clippy::all,
    clippy::as_underscore,
    clippy::cast_lossless,
    clippy::ptr_as_ptr,
    clippy::ref_as_ptr,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    improper_ctypes,
    missing_docs,
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    unreachable_pub,
    unsafe_op_in_unsafe_fn
)]

use kernel::bindings::{
    device, file, mm_struct, module, net, net_device, scatterlist, sk_buff, spinlock, task_struct,
    vm_area_struct,
};

type __kernel_size_t = usize;
type __kernel_ssize_t = isize;

include!("bindings_generated.rs");
