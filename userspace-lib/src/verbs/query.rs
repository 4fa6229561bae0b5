//! Asking about the device, its ports and its clock.

use std::{ffi::c_int, ptr};

use vhca_abi::user::DeviceResponse;

use super::verb::Verb;
use crate::{
    explain::address,
    sys::{
        ffi::{c, Errno, Extended},
        refusal::{check, Explain, Outcome},
    },
};

pub(crate) unsafe extern "C" fn query_device_ex(
    context: *mut c::ibv_context,
    input: *const c::ibv_query_device_ex_input,
    attr: *mut c::ibv_device_attr_ex,
    attr_size: usize,
) -> c_int {
    let mut response = c::ib_uverbs_ex_query_device_resp::default();
    // SAFETY: `attr` is the verb's and has `attr_size` bytes, and the last size is the response's.
    let status = unsafe {
        c::ibv_cmd_query_device_any(
            context,
            input,
            attr,
            attr_size,
            &mut response,
            &mut size_of_val(&response),
        )
    };
    if status == 0 {
        let version = response.base.fw_ver;
        let text = format!("{}.{}.{}", version >> 32, (version >> 16) & 0xffff, version & 0xffff);
        // SAFETY: The call has checked that `attr` holds at least `orig_attr`, and has zeroed it.
        let field = unsafe { &mut (*attr).orig_attr.fw_ver };
        field.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as _);
    }
    // SAFETY: `context` is the verb's.
    unsafe { Verb::new(context, "ibv_query_device") }.status(check(status))
}

pub(crate) unsafe extern "C" fn query_port(
    context: *mut c::ibv_context,
    port: u8,
    attr: *mut c::ibv_port_attr,
) -> c_int {
    let mut command = c::ibv_query_port::default();
    // SAFETY: `context` and `attr` are the verb's, and the size is that of the command.
    let status =
        unsafe { c::ibv_cmd_query_port(context, port, attr, &mut command, size_of_val(&command)) };
    // SAFETY: `context` is the verb's.
    let verb = unsafe { Verb::new(context, "ibv_query_port") };
    verb.status(check(status).explain(|_| address::port(verb.device, "port_num", port)))
}

pub(crate) unsafe extern "C" fn query_rt_values(
    context: *mut c::ibv_context,
    values: *mut c::ibv_values_ex,
) -> c_int {
    // SAFETY: `values` is the verb's, and the program leaves it alone during the call.
    let values = unsafe { &mut *values };
    // SAFETY: `context` is the verb's.
    let verb = unsafe { Verb::new(context, "ibv_query_rt_values_ex") };
    if values.comp_mask & !c::IBV_VALUES_MASK_RAW_CLOCK != 0 {
        return verb.status(Err(
            Errno::INVALID.because("comp_mask may have only IBV_VALUES_MASK_RAW_CLOCK")
        ));
    }
    if values.comp_mask == 0 {
        return 0;
    }
    // SAFETY: libibverbs found this verb through `context`, which stays open during the call.
    let clock = unsafe { read_clock(context) };
    // As with mlx5, all the ticks are in `tv_nsec`.
    verb.status(
        clock.map(|ticks| values.raw_clock = c::timespec { tv_sec: 0, tv_nsec: ticks as i64 }),
    )
}

/// # Safety
///
/// `context` must be open.
unsafe fn read_clock(context: *mut c::ibv_context) -> Outcome<u64> {
    let mut attr = c::ibv_device_attr_ex::default();
    let mut response = Extended::<c::ib_uverbs_ex_query_device_resp, DeviceResponse>::default();
    let attr_size = size_of_val(&attr);
    let mut response_size = size_of_val(&response);
    // SAFETY: The caller promises the context, and each size is that of its buffer.
    check(unsafe {
        c::ibv_cmd_query_device_any(
            context,
            ptr::null(),
            &mut attr,
            attr_size,
            response.raw(),
            &mut response_size,
        )
    })?;
    Ok(response.data.clock)
}
