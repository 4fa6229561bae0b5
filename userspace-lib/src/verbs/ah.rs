//! Address handles. The driver resolves an AH's address vector, which the provider copies into each WQE.

use std::ffi::c_int;

use vhca_abi::{qp::Path, user::AhResponse};

use crate::sys::ffi::{c, check, pointer, status, Extended};

pub(crate) type Ah = Extended<c::ibv_ah, Path>;

pub(crate) unsafe extern "C" fn create_ah(
    pd: *mut c::ibv_pd,
    attr: *mut c::ibv_ah_attr,
) -> *mut c::ibv_ah {
    let mut response = Extended::<c::ib_uverbs_create_ah_resp, AhResponse>::default();
    pointer(Ah::create(|ah| {
        // SAFETY: `pd` and `attr` are the verb's, `ah` is new, and the size is that of the response.
        check(unsafe {
            c::ibv_cmd_create_ah(pd, ah, attr, response.raw(), size_of_val(&response))
        })?;
        Ok(response.data.path)
    }))
}

pub(crate) unsafe extern "C" fn destroy_ah(ah: *mut c::ibv_ah) -> c_int {
    // SAFETY: `create_ah` made the AH, which is alive during the command and unused after a success.
    status(unsafe { Ah::destroy(ah, |_| check(c::ibv_cmd_destroy_ah(ah))) })
}
