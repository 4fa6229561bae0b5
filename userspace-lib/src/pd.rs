//! Protection domains and memory regions. The provider adds nothing to either.

use std::ffi::{c_int, c_void};

use crate::ffi::{c, check, pointer, status};

pub(crate) unsafe extern "C" fn alloc_pd(context: *mut c::ibv_context) -> *mut c::ibv_pd {
    let mut pd = Box::<c::ibv_pd>::default();
    let (mut command, mut response) =
        (c::ibv_alloc_pd::default(), c::ib_uverbs_alloc_pd_resp::default());
    // SAFETY: The context is valid, and each size is that of its buffer.
    let outcome = unsafe {
        c::ibv_cmd_alloc_pd(
            context,
            &mut *pd,
            &mut command,
            size_of_val(&command),
            &mut response,
            size_of_val(&response),
        )
    };
    pointer(check(outcome).map(|()| Box::into_raw(pd)))
}

pub(crate) unsafe extern "C" fn dealloc_pd(pd: *mut c::ibv_pd) -> c_int {
    // SAFETY: `alloc_pd` made the pointer from a box, and on success this is its last use.
    status(unsafe { check(c::ibv_cmd_dealloc_pd(pd)).map(|()| drop(Box::from_raw(pd))) })
}

pub(crate) unsafe extern "C" fn reg_mr(
    pd: *mut c::ibv_pd,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut c::ibv_mr {
    let mut mr = Box::<c::verbs_mr>::default();
    let (mut command, mut response) =
        (c::ibv_reg_mr::default(), c::ib_uverbs_reg_mr_resp::default());
    let (command_size, response_size) = (size_of_val(&command), size_of_val(&response));
    // SAFETY: The PD is valid, each size is that of its buffer, and the kernel checks the range.
    let outcome = unsafe {
        c::ibv_cmd_reg_mr(
            pd,
            address,
            length,
            iova,
            access,
            &mut *mr,
            &mut command,
            command_size,
            &mut response,
            response_size,
        )
    };
    pointer(check(outcome).map(|()| Box::into_raw(mr).cast()))
}

pub(crate) unsafe extern "C" fn dereg_mr(mr: *mut c::verbs_mr) -> c_int {
    // SAFETY: `reg_mr` made the pointer from a box, and on success this is its last use.
    status(unsafe { check(c::ibv_cmd_dereg_mr(mr)).map(|()| drop(Box::from_raw(mr))) })
}
