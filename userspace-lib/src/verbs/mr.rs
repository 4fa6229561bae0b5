//! MRs and MWs. The provider adds nothing to either.

use std::ffi::{c_int, c_uint, c_void};

use crate::sys::ffi::{c, check, plain_command, pointer, status, Extended};

type Mr = Extended<c::verbs_mr, ()>;
pub(crate) type Mw = Extended<c::ibv_mw, ()>;

pub(crate) unsafe extern "C" fn reg_mr(
    pd: *mut c::ibv_pd,
    address: *mut c_void,
    length: usize,
    iova: u64,
    access: c_int,
) -> *mut c::ibv_mr {
    // SAFETY: `pd` is the verb's, `mr` is new, and only the kernel follows `address`.
    new_mr(|mr| unsafe { plain_command!(ibv_cmd_reg_mr(pd, address, length, iova, access, mr)) })
}

pub(crate) unsafe extern "C" fn reg_dmabuf_mr(
    pd: *mut c::ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    file: c_int,
    access: c_int,
) -> *mut c::ibv_mr {
    // SAFETY: `pd` is the verb's, `mr` is new, and the other arguments are numbers.
    new_mr(|mr| unsafe {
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

/// Allocates an MR that `command` fills in, and [`dereg_mr`] frees.
pub(crate) fn new_mr(command: impl FnOnce(*mut c::verbs_mr) -> c_int) -> *mut c::ibv_mr {
    pointer(Mr::create(|mr| check(command(mr)))).cast()
}

pub(crate) unsafe extern "C" fn advise_mr(
    pd: *mut c::ibv_pd,
    advice: c_uint,
    flags: u32,
    list: *mut c::ibv_sge,
    entries: u32,
) -> c_int {
    // SAFETY: `pd` is the verb's, and the program gives `entries` SGEs at `list`.
    unsafe { c::ibv_cmd_advise_mr(pd, advice, flags, list, entries) }
}

pub(crate) unsafe extern "C" fn dereg_mr(mr: *mut c::verbs_mr) -> c_int {
    // SAFETY: `new_mr` made the MR, which is alive during the command and unused after a success.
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
    // SAFETY: `new_mr` made the MR.
    if let Err(errno) = unsafe { Mr::own(mr) } {
        errno.set();
        return errno.0;
    }
    // SAFETY: `mr` and `pd` are the verb's, and only the kernel follows `address`.
    unsafe {
        plain_command!(ibv_cmd_rereg_mr(
            mr,
            flags as u32,
            address,
            length,
            address.addr() as u64,
            access,
            pd
        ))
    }
}

pub(crate) unsafe extern "C" fn import_mr(pd: *mut c::ibv_pd, handle: u32) -> *mut c::ibv_mr {
    // SAFETY: `pd` is the verb's, `mr` is new, and the kernel checks the handle.
    new_mr(|mr| unsafe { c::ibv_cmd_query_mr(pd, mr, handle) })
}

pub(crate) unsafe extern "C" fn unimport_mr(mr: *mut c::ibv_mr) {
    // SAFETY: `new_mr` made the MR, which the program does not use again.
    _ = unsafe { Mr::destroy(mr.cast(), |()| Ok(())) };
}

pub(crate) unsafe extern "C" fn alloc_mw(
    pd: *mut c::ibv_pd,
    window_type: c_uint,
) -> *mut c::ibv_mw {
    // SAFETY: `pd` is the verb's, and `create` has just allocated `mw`.
    pointer(Mw::create(|mw| unsafe {
        check(plain_command!(ibv_cmd_alloc_mw(pd, window_type, mw)))
    }))
}

pub(crate) unsafe extern "C" fn dealloc_mw(mw: *mut c::ibv_mw) -> c_int {
    // SAFETY: `alloc_mw` made the MW, which is alive during the command and unused after a success.
    status(unsafe { Mw::destroy(mw, |()| check(c::ibv_cmd_dealloc_mw(mw))) })
}
