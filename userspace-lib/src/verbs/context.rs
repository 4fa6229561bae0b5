//! Opening and closing the device.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use super::{
    ah, cq, device_memory, domains, events,
    mappings::{container, Context, Mappings},
    mr, poll, post, qp, query, srq, unsupported,
};
use crate::sys::{
    ffi::{c, pointer},
    refusal::check,
};

fn ops() -> c::verbs_context_ops {
    macro_rules! ops {
        ($($module:ident: $($(#[$when:meta])? $verb:ident)+;)+) => {
            c::verbs_context_ops { $($($(#[$when])? $verb: Some($module::$verb),)+)+ ..Default::default() }
        };
    }
    ops! {
        self: free_context;
        query: query_device_ex query_port query_rt_values;
        domains: alloc_pd dealloc_pd import_pd unimport_pd alloc_td dealloc_td alloc_parent_domain
            open_xrcd close_xrcd;
        mr: reg_mr reg_dmabuf_mr rereg_mr dereg_mr import_mr unimport_mr advise_mr alloc_mw dealloc_mw;
        device_memory: alloc_dm free_dm reg_dm_mr #[cfg(import_dm)] import_dm #[cfg(import_dm)] unimport_dm;
        ah: create_ah destroy_ah;
        cq: create_cq create_cq_ex resize_cq modify_cq destroy_cq req_notify_cq;
        srq: create_srq create_srq_ex modify_srq query_srq get_srq_num destroy_srq;
        qp: create_qp create_qp_ex open_qp modify_qp query_qp destroy_qp attach_mcast detach_mcast;
        post: post_send post_recv post_srq_recv post_srq_ops bind_mw;
        poll: poll_cq;
        events: cq_event async_event;
        unsupported: alloc_null_mr create_counters create_flow create_wq modify_qp_rate_limit;
    }
}

pub(crate) unsafe extern "C" fn alloc_context(
    device: *mut c::ibv_device,
    command_fd: c_int,
    _: *mut c_void,
) -> *mut c::verbs_context {
    let attach = |context| {
        let mut command = c::ibv_get_context::default();
        let mut response = c::ib_uverbs_get_context_resp::default();
        // SAFETY: `open` gives an initialized context, and each size is that of its buffer.
        unsafe {
            c::ibv_cmd_get_context(
                context,
                &raw mut command,
                size_of_val(&command),
                #[cfg(context_files)]
                ptr::null_mut(),
                &raw mut response,
                size_of_val(&response),
            )
        }
    };
    // SAFETY: libibverbs has opened `command_fd` for `device`.
    unsafe { open(device, command_fd, false, attach) }
}

/// The importer gets a UAR of its own, so it shares no lock with other processes.
pub(crate) unsafe extern "C" fn import_context(
    device: *mut c::ibv_device,
    command_fd: c_int,
) -> *mut c::verbs_context {
    let attach = |context: *mut c::verbs_context| {
        // SAFETY: `open` gives an initialized context, and the command needs no driver data.
        unsafe { c::ibv_cmd_query_context(&raw mut (*context).context, ptr::null_mut()) }
    };
    // SAFETY: libibverbs has found `device` through the open file `command_fd`.
    unsafe { open(device, command_fd, true, attach) }
}

/// Makes a context, which `attach` ties to one of the kernel's.
///
/// # Safety
///
/// `command_fd` must be an open command file of `device`.
unsafe fn open(
    device: *mut c::ibv_device,
    command_fd: c_int,
    is_imported: bool,
    attach: impl FnOnce(*mut c::verbs_context) -> c_int,
) -> *mut c::verbs_context {
    // SAFETY: The size leaves room for the `verbs_context` at the offset given, which is zero.
    let context = unsafe {
        c::_verbs_init_and_alloc_context(
            device,
            command_fd,
            size_of::<Context>(),
            ptr::null_mut(),
            c::RDMA_DRIVER_UNKNOWN,
        )
    };

    let context = context.cast::<c::verbs_context>();
    if context.is_null() {
        return ptr::null_mut();
    }
    let mappings = check(attach(context))
        .map_err(|refusal| refusal.errno)
        .and_then(|()| Mappings::open(command_fd, is_imported));
    // SAFETY: The context was allocated above, has no data yet, and is not returned after a failure.
    pointer(mappings.inspect_err(|_| unsafe { release(context) }).map(|mappings| {
        // SAFETY: The allocation has the size of a `Context`, and nobody else has it yet.
        unsafe { (&raw mut (*context.cast::<Context>()).data).write(mappings) };
        // SAFETY: The context is initialized, and the call copies the table.
        unsafe { c::verbs_set_ops(context, &ops()) };
        context
    }))
}

/// # Safety
///
/// `context` must come from `_verbs_init_and_alloc_context`, hold no data, and not be used again.
unsafe fn release(context: *mut c::verbs_context) {
    // SAFETY: The caller promises an initialized context that nobody uses any more.
    unsafe { c::verbs_uninit_context(context) };
    // SAFETY: libibverbs allocated the context with `calloc`, at offset zero.
    unsafe { c::free(context.cast()) };
}

unsafe extern "C" fn free_context(context: *mut c::ibv_context) {
    let context = container(context);
    // SAFETY: `open` wrote the data, and nothing reads it after this call.
    let mappings = unsafe { (&raw const (*context.cast::<Context>()).data).read() };
    // SAFETY: The program uses no object of a context that it has closed.
    unsafe { mappings.close() };
    // SAFETY: `open` made the context, and its data has been moved out.
    unsafe { release(context) };
}
