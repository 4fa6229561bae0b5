// SPDX-License-Identifier: GPL-2.0

//! Questions about the device and its ports, and management.

use kernel::{error::to_result, prelude::*};

use super::{
    super::{attr::MAD_BYTES, bindings as c, Caller, Device},
    shared, status,
};

pub(super) fn install<D: Device>(table: &mut c::ib_device_ops) {
    table.modify_port = Some(modify_port::<D>);
    table.process_mad = Some(process_mad::<D>);
    table.alloc_hw_port_stats = Some(alloc_hw_port_stats::<D>);
    table.get_hw_stats = Some(get_hw_stats::<D>);
    table.query_device = Some(query_device::<D>);
    table.get_dev_fw_str = Some(get_dev_fw_str::<D>);
    table.query_port = Some(query_port::<D>);
    table.query_gid = Some(query_gid::<D>);
    table.query_pkey = Some(query_pkey::<D>);
    table.get_port_immutable = Some(get_port_immutable::<D>);
    table.get_link_layer = Some(get_link_layer::<D>);
    table.add_gid = Some(add_gid::<D>);
    table.del_gid = Some(del_gid::<D>);
    table.report_port_event = Some(report_port_event);
}

/// Without this, ib_core reports a port as active when its netdev comes up, even if it has no link.
/// The device knows both, and raises the events itself.
extern "C" fn report_port_event(
    _: *mut c::ib_device,
    _: *mut kernel::bindings::net_device,
    _event: c_ulong,
) {
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn query_device<D: Device>(
    device: *mut c::ib_device,
    attr: *mut c::ib_device_attr,
    udata: *mut c::ib_udata,
) -> c_int {
    // SAFETY: By the contract the pointers are valid, but for `udata`, which may be null. Only a
    // process has room for a response.
    status(|| unsafe {
        let ours = &shared::<D>(device).device;
        attr.write(ours.attributes().to_c());
        if udata.is_null() || (*udata).outlen == 0 {
            return Ok(());
        }
        ours.describe(&Caller::new(device, udata)?)
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn get_dev_fw_str<D: Device>(device: *mut c::ib_device, text: *mut c_char) {
    // SAFETY: The pointer is valid, by the contract.
    let version = unsafe { shared::<D>(device) }
        .device
        .attributes()
        .firmware_version;
    let [major, minor, patch] = [32, 16, 0].map(|shift| (version >> shift) as u16);
    if let Ok(own) = kernel::str::CString::try_from_fmt(fmt!("{major}.{minor}.{patch}")) {
        let bytes = own.to_bytes_with_nul();
        // SAFETY: `text` has room for `IB_FW_VERSION_NAME_MAX` bytes, which is 32. This is at most 18.
        unsafe { text.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn query_port<D: Device>(
    device: *mut c::ib_device,
    port: u32,
    attr: *mut c::ib_port_attr,
) -> c_int {
    // SAFETY: Both pointers are valid, by the contract.
    status(|| unsafe {
        let ours = &shared::<D>(device).device;
        attr.write(ours.query_port(port)?.to_c(&ours.attributes()));
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn query_gid<D: Device>(
    device: *mut c::ib_device,
    port: u32,
    index: c_int,
    gid: *mut c::ib_gid,
) -> c_int {
    // SAFETY: The pointer is valid, by the contract.
    let ours = &unsafe { shared::<D>(device) }.device;
    status(|| {
        let raw = match index {
            0 => ours.query_port(port)?.gid,
            1.. if index < ours.attributes().gids.into() => [0; 16],
            _ => return Err(EINVAL),
        };
        // SAFETY: The pointer is valid, by the contract.
        unsafe { (*gid).raw = raw };
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn query_pkey<D: Device>(
    device: *mut c::ib_device,
    port: u32,
    index: u16,
    pkey: *mut u16,
) -> c_int {
    // SAFETY: The pointer is valid, by the contract.
    let ours = &unsafe { shared::<D>(device) }.device;
    if index >= ours.attributes().pkeys {
        return EINVAL.to_errno();
    }
    status(|| {
        let table = ours.query_port(port)?.pkeys;
        let entry = *table.get(usize::from(index)).ok_or(EINVAL)?;
        // SAFETY: The pointer is valid, by the contract.
        unsafe { pkey.write(entry) };
        Ok(())
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn get_port_immutable<D: Device>(
    device: *mut c::ib_device,
    _port: u32,
    immutable: *mut c::ib_port_immutable,
) -> c_int {
    // SAFETY: Both pointers are valid, by the contract.
    unsafe { immutable.write(shared::<D>(device).device.attributes().port_to_c()) };
    0
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn get_link_layer<D: Device>(
    device: *mut c::ib_device,
    _port: u32,
) -> c::rdma_link_layer {
    // SAFETY: The pointer is valid, by the contract.
    if unsafe { shared::<D>(device) }
        .device
        .attributes()
        .is_ethernet
    {
        c::IB_LINK_LAYER_ETHERNET
    } else {
        c::IB_LINK_LAYER_INFINIBAND
    }
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn add_gid<D: Device>(attr: *const c::ib_gid_attr, _: *mut *mut c_void) -> c_int {
    let mut vlan = 0;
    // SAFETY: The pointer is valid by the contract, and every member of a GID is 16 plain bytes.
    status(|| unsafe {
        to_result(c::rdma_read_gid_l2_fields(
            attr,
            &mut vlan,
            core::ptr::null_mut(),
        ))?;
        let entry = Some(((*attr).gid.raw, vlan));
        shared::<D>((*attr).device)
            .device
            .set_gid((*attr).port_num, (*attr).index, entry)
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn del_gid<D: Device>(attr: *const c::ib_gid_attr, _: *mut *mut c_void) -> c_int {
    // SAFETY: The pointer is valid, by the contract.
    status(|| unsafe {
        shared::<D>((*attr).device)
            .device
            .set_gid((*attr).port_num, (*attr).index, None)
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn modify_port<D: Device>(
    device: *mut c::ib_device,
    port: u32,
    mask: c_int,
    change: *mut c::ib_port_modify,
) -> c_int {
    if mask != 0 {
        return EOPNOTSUPP.to_errno();
    }
    // SAFETY: Both pointers are valid, by the contract.
    let (shared, change) = unsafe { (shared::<D>(device), &*change) };
    status(|| {
        shared
            .device
            .modify_port(port, change.set_port_cap_mask, change.clr_port_cap_mask)
    })
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn process_mad<D: Device>(
    device: *mut c::ib_device,
    _flags: c_int,
    port: u32,
    _: *const c::ib_wc,
    _: *const c::ib_grh,
    request: *const c::ib_mad,
    response: *mut c::ib_mad,
    _size: *mut usize,
    _pkey_index: *mut u16,
) -> c_int {
    // SAFETY: The pointers are valid, by the contract, and a MAD has this size.
    let (shared, mut mad) = unsafe {
        (
            shared::<D>(device),
            request.cast::<[u8; MAD_BYTES]>().read(),
        )
    };
    let result = match shared.device.process_mad(port, &mut mad) {
        Ok(true) => {
            // SAFETY: As for the request.
            unsafe { response.cast::<[u8; MAD_BYTES]>().write(mad) };
            c::IB_MAD_RESULT_SUCCESS | c::IB_MAD_RESULT_REPLY
        }
        Ok(false) => c::IB_MAD_RESULT_SUCCESS,
        Err(_) => c::IB_MAD_RESULT_FAILURE,
    };
    result as c_int
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn alloc_hw_port_stats<D: Device>(
    _: *mut c::ib_device,
    _port: u32,
) -> *mut c::rdma_hw_stats {
    const LIFESPAN_MS: c_ulong = 10;
    // SAFETY: The names are descriptors, and last as long as the module.
    unsafe {
        c::rdma_alloc_hw_stats_struct(
            D::COUNTERS.as_ptr().cast(),
            D::COUNTERS.len() as c_int,
            LIFESPAN_MS,
        )
    }
}

/// # Safety
///
/// See the contract in [`super`].
unsafe extern "C" fn get_hw_stats<D: Device>(
    device: *mut c::ib_device,
    stats: *mut c::rdma_hw_stats,
    _port: u32,
    _index: c_int,
) -> c_int {
    // SAFETY: `alloc_hw_port_stats` made `stats` with this many values, and ib_core has locked it.
    let (shared, values) = unsafe {
        (
            shared::<D>(device),
            (*stats).value.as_mut_slice(D::COUNTERS.len()),
        )
    };
    shared
        .device
        .read_counters(values)
        .map_or_else(Error::to_errno, |()| D::COUNTERS.len() as c_int)
}
