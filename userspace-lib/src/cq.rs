//! The verbs of completion queues.

use std::{ffi::c_int, sync::Arc};

use vhca_abi::{
    cqe::{CqShape, Cqe, CqeFlags},
    ring::CompletionRing,
    user::{CqRequest, CqResponse},
};

use crate::{
    context,
    ffi::{c, check, pointer, status, Errno, Extended},
    memory::Memory,
    queues::CompletionQueue,
};

pub(crate) type Cq = Extended<c::ibv_cq, Arc<CompletionQueue>>;

pub(crate) unsafe extern "C" fn create_cq(
    context: *mut c::ibv_context,
    entries: c_int,
    channel: *mut c::ibv_comp_channel,
    vector: c_int,
) -> *mut c::ibv_cq {
    let create = || {
        let shape = u32::try_from(entries).ok().and_then(CqShape::holding).ok_or(Errno::INVALID)?;
        let memory = Memory::ring(shape.bytes())?;
        let request = CqRequest { buffer: memory.address(), shape, ..Default::default() };
        let mut command = Extended { core: c::ibv_create_cq::default(), data: request };
        let mut response = Extended::<c::ib_uverbs_create_cq_resp, CqResponse>::default();
        let ((command_at, command_size), (response_at, response_size)) =
            (command.raw(), response.raw());
        // SAFETY: The caller's pointers are valid, and each size is that of its buffer.
        Cq::create(|cq| unsafe {
            check(c::ibv_cmd_create_cq(
                context,
                entries,
                channel,
                vector,
                cq,
                command_at,
                command_size,
                response_at,
                response_size,
            ))?;
            let ring = CompletionRing::new(memory, shape, response.data.cq);
            Ok(Arc::new(CompletionQueue::new(Arc::clone(context::doorbells(context)), ring)))
        })
    };
    pointer(create())
}

pub(crate) unsafe extern "C" fn destroy_cq(cq: *mut c::ibv_cq) -> c_int {
    // SAFETY: `create_cq` made the CQ, and on success this is its last use.
    status(unsafe { check(c::ibv_cmd_destroy_cq(cq)).map(|()| Cq::destroy(cq)) })
}

pub(crate) unsafe extern "C" fn poll_cq(
    cq: *mut c::ibv_cq,
    most: c_int,
    completions: *mut c::ibv_wc,
) -> c_int {
    // SAFETY: `create_cq` made the CQ.
    let cq = unsafe { Cq::data(cq) };
    let taken = cq.poll(usize::try_from(most).unwrap_or(0), |place, id, cqe| {
        // SAFETY: The caller's array has room for `most` entries, and `place` is below that.
        unsafe { completions.add(place).write(completion(id, cqe)) };
    });
    taken.map_or_else(|errno| -errno.0, |taken| taken as c_int)
}

pub(crate) unsafe extern "C" fn req_notify_cq(cq: *mut c::ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: `create_cq` made the CQ.
    status(unsafe { Cq::data(cq) }.arm(solicited_only != 0))
}

/// The device's statuses and opcodes have the values of libibverbs'.
#[inline]
fn completion(id: u64, cqe: &Cqe) -> c::ibv_wc {
    c::ibv_wc {
        wr_id: id,
        status: cqe.status.0.into(),
        opcode: cqe.opcode.0.into(),
        vendor_err: 0,
        byte_len: cqe.length,
        __bindgen_anon_1: c::ibv_wc__bindgen_ty_1 { imm_data: u32::from_ne_bytes(cqe.immediate) },
        qp_num: cqe.qp.0,
        src_qp: cqe.source_qp.0,
        wc_flags: if cqe.flags.contains(CqeFlags::IMMEDIATE) { c::IBV_WC_WITH_IMM } else { 0 },
        pkey_index: 0,
        slid: cqe.source_lid.0,
        sl: cqe.service_level,
        dlid_path_bits: 0,
    }
}
