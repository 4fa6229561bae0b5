//! Address handles. The driver resolves an AH's address vector, which the provider copies into each WQE.

use std::ffi::c_int;

use vhca_abi::{annotation::ObjectKind, qp::Path, user::AhResponse};

use super::{domains::in_pd, verb::Verb};
use crate::{
    connectx,
    explain::address,
    sys::{
        ffi::{c, Extended},
        refusal::{check, Explain},
    },
};

pub(crate) type Ah = Extended<c::ibv_ah, Path>;

pub(crate) unsafe extern "C" fn create_ah(
    pd: *mut c::ibv_pd,
    attr: *mut c::ibv_ah_attr,
) -> *mut c::ibv_ah {
    // SAFETY: `pd` is the verb's.
    let (verb, parents) = unsafe { in_pd(pd, "ibv_create_ah") };
    // SAFETY: `attr` is the verb's.
    let mut attr = unsafe { *attr };
    if verb.mappings.is_connectx {
        verb.tolerate(&connectx::cut_ah_attr(&mut attr));
    }
    let mut response = Extended::<c::ib_uverbs_create_ah_resp, AhResponse>::default();
    let ah = Ah::create(|ah| {
        // SAFETY: `pd` is the verb's, `ah` is new, and the size is that of the response.
        check(unsafe {
            c::ibv_cmd_create_ah(pd, ah, &mut attr, response.raw(), size_of_val(&response))
        })?;
        // SAFETY: The command has filled in the new `ah`.
        verb.created(ObjectKind::AH, unsafe { (*ah).handle }, parents);
        Ok(response.data.path)
    });
    verb.pointer(ah.explain(|errno| address::vector(verb.device, "", &attr, errno)))
}

pub(crate) unsafe extern "C" fn destroy_ah(ah: *mut c::ibv_ah) -> c_int {
    // SAFETY: `ah` is the verb's, and its context outlives it.
    let verb =
        unsafe { Verb::new((*ah).context, "ibv_destroy_ah").on(ObjectKind::AH, (*ah).handle) };
    // SAFETY: `create_ah` made the AH, which is alive during the command and unused after a success.
    verb.status(unsafe { Ah::destroy(ah, |_| verb.destroyed(check(c::ibv_cmd_destroy_ah(ah)))) })
}
