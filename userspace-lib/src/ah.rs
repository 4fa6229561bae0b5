//! Address handles. The kernel checks one, and the provider copies its path into each WQE.

use std::ffi::c_int;

use vhca_abi::{ids::Lid, qp::Path};

use crate::ffi::{c, check, pointer, status, Extended};

pub(crate) type Ah = Extended<c::ibv_ah, Path>;

pub(crate) unsafe extern "C" fn create_ah(
    pd: *mut c::ibv_pd,
    attr: *mut c::ibv_ah_attr,
) -> *mut c::ibv_ah {
    let mut response = c::ib_uverbs_create_ah_resp::default();
    // SAFETY: The caller's pointers are valid, and the size is that of the response.
    pointer(Ah::create(|ah| unsafe {
        check(c::ibv_cmd_create_ah(pd, ah, attr, &mut response, size_of_val(&response)))?;
        Ok(path(&*attr))
    }))
}

pub(crate) unsafe extern "C" fn destroy_ah(ah: *mut c::ibv_ah) -> c_int {
    // SAFETY: `create_ah` made the handle, and on success this is its last use.
    status(unsafe { check(c::ibv_cmd_destroy_ah(ah)).map(|()| Ah::destroy(ah)) })
}

fn path(attr: &c::ibv_ah_attr) -> Path {
    let local = Path {
        lid: Lid(attr.dlid),
        service_level: attr.sl,
        static_rate: attr.static_rate,
        source_bits: attr.src_path_bits,
        ..Path::default()
    };
    if attr.is_global == 0 {
        return local;
    }
    let c::ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attr.grh;
    // SAFETY: Every member of the union is 16 plain bytes.
    let gid = unsafe { dgid.raw };
    Path { global: 1, gid, gid_index: sgid_index, flow_label, hop_limit, traffic_class, ..local }
}
