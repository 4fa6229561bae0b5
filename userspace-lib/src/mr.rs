//! Memory regions and windows. The provider adds nothing to either.

use std::ffi::{c_int, c_uint, c_void};

use crate::ffi::{c, check, pointer, status, Extended};

type Mr = Extended<c::verbs_mr, ()>;
pub(crate) type Mw = Extended<c::ibv_mw, ()>;

pub(crate) unsafe extern "C" fn reg_mr(
    pd: *mut c::ibv_pd,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut c::ibv_mr {
    let (mut command, mut response) =
        (c::ibv_reg_mr::default(), c::ib_uverbs_reg_mr_resp::default());
    let (command_size, response_size) = (size_of_val(&command), size_of_val(&response));
    // SAFETY: The PD is valid, each size is that of its buffer, and the kernel checks the range.
    new_region(|mr| unsafe {
        c::ibv_cmd_reg_mr(
            pd,
            address,
            length,
            iova,
            access,
            mr,
            &mut command,
            command_size,
            &mut response,
            response_size,
        )
    })
}

pub(crate) unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut c::ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    file: c_int,
    access: c_int,
) -> *mut c::ibv_mr {
    // SAFETY: The PD is valid, and the kernel checks the rest.
    new_region(|mr| unsafe {
        c::ibv_cmd_reg_dmabuf_mr(
            pd,
            offset,
            length,
            iova,
            file,
            access,
            mr,
            #[cfg(dmabuf_driver_attrs)]
            std::ptr::null_mut(),
        )
    })
}

/// A region that `command` fills in, and [`dereg_mr`] frees.
pub(crate) fn new_region(command: impl FnOnce(*mut c::verbs_mr) -> c_int) -> *mut c::ibv_mr {
    pointer(Mr::create(|mr| check(command(mr)))).cast()
}

pub(crate) unsafe extern "C" fn advise_mr(
    pd: *mut c::ibv_pd,
    advice: c_uint,
    flags: u32,
    list: *mut c::ibv_sge,
    entries: u32,
) -> c_int {
    // SAFETY: The caller's pointers are valid.
    unsafe { c::ibv_cmd_advise_mr(pd, advice, flags, list, entries) }
}

pub(crate) unsafe extern "C" fn dereg_mr(mr: *mut c::verbs_mr) -> c_int {
    // SAFETY: `new_region` made the MR, and on success this is its last use.
    status(unsafe { Mr::destroy(mr, |()| check(c::ibv_cmd_dereg_mr(mr))) })
}

pub(crate) unsafe extern "C" fn rereg_mr(
    mr: *mut c::verbs_mr,
    flags: c_int,
    pd: *mut c::ibv_pd,
    address: *mut c_void,
    length: usize,
    access: c_int,
) -> c_int {
    // SAFETY: `new_region` made the MR.
    if let Err(errno) = unsafe { Mr::own(mr) } {
        errno.set();
        return errno.0;
    }
    let (mut command, mut response) =
        (c::ibv_rereg_mr::default(), c::ib_uverbs_rereg_mr_resp::default());
    let (command_size, response_size) = (size_of_val(&command), size_of_val(&response));
    // SAFETY: The objects are valid, each size is that of its buffer, and the kernel checks the range.
    unsafe {
        c::ibv_cmd_rereg_mr(
            mr,
            flags as u32,
            address,
            length,
            address.addr() as u64,
            access,
            pd,
            &mut command,
            command_size,
            &mut response,
            response_size,
        )
    }
}

pub(crate) unsafe extern "C" fn import_mr(pd: *mut c::ibv_pd, handle: u32) -> *mut c::ibv_mr {
    // SAFETY: The PD is valid, and the kernel checks the handle.
    new_region(|mr| unsafe { c::ibv_cmd_query_mr(pd, mr, handle) })
}

pub(crate) unsafe extern "C" fn unimport_mr(mr: *mut c::ibv_mr) {
    // SAFETY: `new_region` made the MR, and this is its last use.
    _ = unsafe { Mr::destroy(mr.cast(), |()| Ok(())) };
}

pub(crate) unsafe extern "C" fn alloc_mw(
    pd: *mut c::ibv_pd,
    window_type: c_uint,
) -> *mut c::ibv_mw {
    let (mut command, mut response) =
        (c::ibv_alloc_mw::default(), c::ib_uverbs_alloc_mw_resp::default());
    let (command_size, response_size) = (size_of_val(&command), size_of_val(&response));
    // SAFETY: The PD is valid, and each size is that of its buffer.
    pointer(Mw::create(|mw| unsafe {
        check(c::ibv_cmd_alloc_mw(
            pd,
            window_type,
            mw,
            &mut command,
            command_size,
            &mut response,
            response_size,
        ))
    }))
}

pub(crate) unsafe extern "C" fn dealloc_mw(mw: *mut c::ibv_mw) -> c_int {
    // SAFETY: `alloc_mw` made the MW, and on success this is its last use.
    status(unsafe { Mw::destroy(mw, |()| check(c::ibv_cmd_dealloc_mw(mw))) })
}
