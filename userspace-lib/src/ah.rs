//! Address handles. The driver works out one's path, which the provider copies into each WQE.

use std::ffi::c_int;

use vhca_abi::{qp::Path, user::AhResponse};

use crate::ffi::{c, check, pointer, status, Extended};

pub(crate) type Ah = Extended<c::ibv_ah, Path>;

pub(crate) unsafe extern "C" fn create_ah(
    pd: *mut c::ibv_pd,
    attr: *mut c::ibv_ah_attr,
) -> *mut c::ibv_ah {
    let mut response = Extended::<c::ib_uverbs_create_ah_resp, AhResponse>::default();
    // SAFETY: The caller's pointers are valid, and the size is that of the response.
    pointer(Ah::create(|ah| unsafe {
        check(c::ibv_cmd_create_ah(pd, ah, attr, response.raw(), size_of_val(&response)))?;
        Ok(response.data.path)
    }))
}

pub(crate) unsafe extern "C" fn destroy_ah(ah: *mut c::ibv_ah) -> c_int {
    // SAFETY: `create_ah` made the handle, and on success this is its last use.
    status(unsafe { Ah::destroy(ah, |_| check(c::ibv_cmd_destroy_ah(ah))) })
}
