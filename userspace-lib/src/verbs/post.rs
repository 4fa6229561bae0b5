//! Posting: from libibverbs' lists of WRs to WQEs.

use std::{ffi::c_int, mem::offset_of, ptr};

use vhca_abi::{
    ids::Mkey,
    memory::WindowType,
    queue::SendRequest,
    tags::{TagFlags, TagOpcode, TagOperation},
    wqe::Sge,
};

use super::{
    qp,
    request::{bind_request, check_flags, entries, flags, request},
    srq::Srq,
};
use crate::sys::ffi::{c, list, require, status, Errno, Result};

// A list from the program is used as a list of the device's SGEs, without a copy.
const _: () = assert!(
    size_of::<Sge>() == size_of::<c::ibv_sge>()
        && align_of::<Sge>() == align_of::<c::ibv_sge>()
        && offset_of!(Sge, address) == offset_of!(c::ibv_sge, addr)
        && offset_of!(Sge, length) == offset_of!(c::ibv_sge, length)
        && offset_of!(Sge, key) == offset_of!(c::ibv_sge, lkey)
);

pub(crate) unsafe extern "C" fn post_send(
    qp: *mut c::ibv_qp,
    mut next: *mut c::ibv_send_wr,
    bad: *mut *mut c::ibv_send_wr,
) -> c_int {
    // SAFETY: libibverbs found this verb through the QP, so this provider made it.
    let outcome = unsafe { qp::queues(qp) }.and_then(|qp| {
        qp.post_sends(|queue| {
            // SAFETY: Each WR of the program's list is valid, and the list ends with null.
            while let Some(wr) = unsafe { next.as_ref() } {
                // SAFETY: `ibv_post_send(3)` has the program fill in what the opcode selects.
                let request = unsafe { request(qp, wr) }?;
                let has_data = !request.opcode.is_local();
                let gather =
                    // SAFETY: A WR whose opcode takes data has `num_sge` SGEs at `sg_list`.
                    if has_data { unsafe { entries(wr.sg_list, wr.num_sge) }? } else { &[] };
                if has_data && wr.send_flags & c::IBV_SEND_INLINE != 0 {
                    // SAFETY: With this flag, each SGE is a readable range of the program's memory.
                    let bytes = |sge: &Sge| unsafe {
                        list(
                            ptr::with_exposed_provenance(sge.address as usize),
                            sge.length as usize,
                        )
                    };
                    queue.post_inline(&request, gather.iter().map(bytes))?;
                } else {
                    queue.post(&request, gather)?;
                }
                next = wr.next;
            }
            Ok(())
        })
    });
    // SAFETY: `bad` is null or the program's place for the WR that failed.
    status(outcome.inspect_err(|_| unsafe { report(bad, next) }))
}

pub(crate) unsafe extern "C" fn bind_mw(
    qp: *mut c::ibv_qp,
    mw: *mut c::ibv_mw,
    bind: *mut c::ibv_mw_bind,
) -> c_int {
    let post = || {
        // SAFETY: The program must bind through a QP in the PD of this provider's MW.
        let qp = unsafe { qp::queues(qp) }?;
        // SAFETY: `bind` is the verb's.
        let bind = unsafe { &*bind };
        check_flags(bind.send_flags)?;
        // SAFETY: `mw` is the verb's, and the MR in `bind_info` is null or valid.
        let request = unsafe {
            bind_request(mw, WindowType::ONE, Mkey((*mw).rkey).next().0, &bind.bind_info)
        }?;
        let request = SendRequest { id: bind.wr_id, flags: flags(qp, bind.send_flags), ..request };
        qp.post_sends(|queue| Ok(queue.post(&request, &[])?))?;
        // SAFETY: `mw` is valid, and `ibv_bind_mw(3)` gives the provider its rkey to update.
        unsafe { (*mw).rkey = request.remote_key.0 };
        Ok(())
    };
    status(post())
}

pub(crate) unsafe extern "C" fn post_recv(
    qp: *mut c::ibv_qp,
    mut next: *mut c::ibv_recv_wr,
    bad: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: libibverbs found this verb through the QP, so this provider made it.
    let outcome = unsafe { qp::queues(qp) }.and_then(|qp| {
        // SAFETY: `next` is the verb's list of WRs.
        qp.post_recvs(|queue| unsafe { post_each(&mut next, |id, list| Ok(queue.post(id, list)?)) })
    });
    // SAFETY: `bad` is null or the program's place for the WR that failed.
    status(outcome.inspect_err(|_| unsafe { report(bad, next) }))
}

pub(crate) unsafe extern "C" fn post_srq_recv(
    srq: *mut c::ibv_srq,
    mut next: *mut c::ibv_recv_wr,
    bad: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: libibverbs found this verb through the SRQ, so `create_srq_ex` made it.
    let srq = unsafe { Srq::own(srq.cast()) };
    // SAFETY: `next` is the verb's list of WRs.
    let outcome = srq.and_then(|srq| srq.post(|post| unsafe { post_each(&mut next, post) }));
    // SAFETY: `bad` is null or the program's place for the WR that failed.
    status(outcome.inspect_err(|_| unsafe { report(bad, next) }))
}

pub(crate) unsafe extern "C" fn post_srq_ops(
    srq: *mut c::ibv_srq,
    mut next: *mut c::ibv_ops_wr,
    bad: *mut *mut c::ibv_ops_wr,
) -> c_int {
    // SAFETY: libibverbs found this verb through the SRQ, so `create_srq_ex` made it.
    let outcome = unsafe { Srq::own(srq.cast()) }.and_then(|srq| {
        srq.post_operations(|post| {
            // SAFETY: Each WR of the program's list is valid and writable, and the list ends with null.
            while let Some(wr) = unsafe { next.as_mut() } {
                // SAFETY: `ibv_post_srq_ops(3)` has the program give a list with each tag that it adds.
                wr.tm.handle = post(unsafe { tag_operation(wr) }?)?;
                next = wr.next;
            }
            Ok(())
        })
    });
    // SAFETY: `bad` is null or the program's place for the WR that failed.
    status(outcome.inspect_err(|_| unsafe { report(bad, next) }))
}

/// # Safety
///
/// If `wr` adds a tag, its list must be valid.
unsafe fn tag_operation(wr: &c::ibv_ops_wr) -> Result<TagOperation> {
    let has = |flag| wr.flags as u32 & flag != 0;
    require(!has(!(c::IBV_OPS_SIGNALED | c::IBV_OPS_TM_SYNC)), Errno::INVALID)?;
    let common = TagOperation {
        id: wr.wr_id,
        flags: TagFlags::SIGNALLED.when(has(c::IBV_OPS_SIGNALED))
            | TagFlags::SYNC.when(has(c::IBV_OPS_TM_SYNC)),
        unexpected: wr.tm.unexpected_cnt,
        handle: wr.tm.handle,
        ..TagOperation::default()
    };
    let add = &wr.tm.add;
    Ok(match wr.opcode {
        c::IBV_WR_TAG_SYNC => TagOperation { opcode: TagOpcode::SYNC, ..common },
        c::IBV_WR_TAG_DEL => TagOperation { opcode: TagOpcode::DELETE, ..common },
        c::IBV_WR_TAG_ADD if add.num_sge <= 1 => TagOperation {
            opcode: TagOpcode::ADD,
            recv_id: add.recv_wr_id,
            tag: add.tag,
            mask: add.mask,
            // SAFETY: `wr` adds a tag, so the caller promises its list.
            buffer: unsafe { entries(add.sg_list, add.num_sge) }?
                .first()
                .copied()
                .unwrap_or_default(),
            ..common
        },
        _ => return Err(Errno::INVALID),
    })
}

/// Hands `post` each receive of a list, and leaves `next` at the one that fails.
///
/// # Safety
///
/// Each WR must be valid, with a valid scatter list, and the list must end with null.
#[inline]
unsafe fn post_each(
    next: &mut *mut c::ibv_recv_wr,
    mut post: impl FnMut(u64, &[Sge]) -> Result,
) -> Result {
    // SAFETY: The caller promises that each link of the list is a valid WR, or null.
    while let Some(wr) = unsafe { next.as_ref() } {
        // SAFETY: The caller promises the WR's scatter list.
        post(wr.wr_id, unsafe { entries(wr.sg_list, wr.num_sge) }?)?;
        *next = wr.next;
    }
    Ok(())
}

/// # Safety
///
/// `bad` must be null, or valid for writing.
unsafe fn report<T>(bad: *mut *mut T, request: *mut T) {
    if !bad.is_null() {
        // SAFETY: `bad` is not null, so the caller promises that it is writable.
        unsafe { bad.write(request) };
    }
}
