//! Opening and closing the device, and asking about it.

use std::{
    ffi::{c_int, c_void},
    mem::offset_of,
    ptr,
    sync::Arc,
};

use vhca_abi::user::{ContextResponse, UserPage};

use crate::{
    cq,
    ffi::{c, check, pointer, Extended, Result},
    memory::Memory,
    pd, post, qp,
    queues::Doorbells,
};

type Context = Extended<c::verbs_context, Arc<Doorbells>>;

fn ops() -> c::verbs_context_ops {
    c::verbs_context_ops {
        free_context: Some(free_context),
        query_device_ex: Some(query_device),
        query_port: Some(query_port),
        alloc_pd: Some(pd::alloc_pd),
        dealloc_pd: Some(pd::dealloc_pd),
        reg_mr: Some(pd::reg_mr),
        dereg_mr: Some(pd::dereg_mr),
        create_cq: Some(cq::create_cq),
        destroy_cq: Some(cq::destroy_cq),
        poll_cq: Some(cq::poll_cq),
        req_notify_cq: Some(cq::req_notify_cq),
        create_qp: Some(qp::create_qp),
        modify_qp: Some(qp::modify_qp),
        query_qp: Some(qp::query_qp),
        destroy_qp: Some(qp::destroy_qp),
        post_send: Some(post::post_send),
        post_recv: Some(post::post_recv),
        ..Default::default()
    }
}

/// # Safety
///
/// `context` must be one of this provider's, and stay open for `'a`.
pub(crate) unsafe fn doorbells<'a>(context: *mut c::ibv_context) -> &'a Arc<Doorbells> {
    // SAFETY: The caller's promise.
    unsafe { Context::data(container(context)) }
}

fn container(context: *mut c::ibv_context) -> *mut c::verbs_context {
    context.wrapping_byte_sub(offset_of!(c::verbs_context, context)).cast()
}

pub(crate) unsafe extern "C" fn alloc_context(
    device: *mut c::ibv_device,
    command_fd: c_int,
    _: *mut c_void,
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
    let context = context.cast::<Context>();
    if context.is_null() {
        return ptr::null_mut();
    }
    // SAFETY: The context is new and nobody else has it. Its data is written before any verb can
    // read it, and on failure there is none to drop.
    pointer(unsafe {
        open(context.cast(), command_fd)
            .map(|doorbells| {
                (&raw mut (*context).data).write(Arc::new(doorbells));
                c::verbs_set_ops(context.cast(), &ops());
                context.cast()
            })
            .inspect_err(|_| release(context.cast()))
    })
}

/// # Safety
///
/// `context` must have been initialized with `command_fd`.
unsafe fn open(context: *mut c::verbs_context, command_fd: c_int) -> Result<Doorbells> {
    let mut command = c::ibv_get_context::default();
    let mut response = Extended::<c::ib_uverbs_get_context_resp, ContextResponse>::default();
    let (response_at, response_size) = response.raw();
    // SAFETY: The caller promises the context, and each size is that of its buffer.
    check(unsafe {
        c::ibv_cmd_get_context(
            context,
            &mut command,
            size_of_val(&command),
            response_at,
            response_size,
        )
    })?;
    let map = |page| Memory::page(command_fd, page);
    Ok(Doorbells::new(
        response.data.page,
        map(UserPage::DOORBELL)?,
        map(UserPage::WAKE)?,
        map(UserPage::STATUS)?,
    ))
}

/// # Safety
///
/// `context` must come from `_verbs_init_and_alloc_context`, hold no data, and not be used again.
unsafe fn release(context: *mut c::verbs_context) {
    // SAFETY: The caller's promise. libibverbs allocated the context with `calloc`.
    unsafe {
        c::verbs_uninit_context(context);
        c::free(context.cast());
    }
}

unsafe extern "C" fn free_context(context: *mut c::ibv_context) {
    let context = container(context);
    // SAFETY: The context is ours, and this is its last use.
    unsafe {
        let doorbells = (&raw const (*context.cast::<Context>()).data).read();
        doorbells.close();
        release(context);
    }
}

unsafe extern "C" fn query_device(
    context: *mut c::ibv_context,
    input: *const c::ibv_query_device_ex_input,
    attr: *mut c::ibv_device_attr_ex,
    attr_size: usize,
) -> c_int {
    let mut response = c::ib_uverbs_ex_query_device_resp::default();
    // SAFETY: The caller's pointers are valid, and the size is that of the response.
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
    status
}

unsafe extern "C" fn query_port(
    context: *mut c::ibv_context,
    port: u8,
    attr: *mut c::ibv_port_attr,
) -> c_int {
    let mut command = c::ibv_query_port::default();
    // SAFETY: The caller's pointers are valid, and the size is that of the command.
    unsafe { c::ibv_cmd_query_port(context, port, attr, &mut command, size_of_val(&command)) }
}
