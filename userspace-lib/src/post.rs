//! Posting: from libibverbs' lists of work requests to WQEs.

use std::{mem::offset_of, ptr};

use std::ffi::c_int;

use vhca_abi::{
    ids::Mkey,
    memory::WindowType,
    queue::SendRequest,
    tags::{TagFlags, TagOpcode, TagOperation},
    wqe::Sge,
};

use crate::{
    ffi::{c, list, require, status, Errno, Result},
    qp,
    request::{bind_request, check_flags, entries, flags, request},
    srq::Srq,
};

// A list from the program is used as a list of the device's entries, without a copy.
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
    // SAFETY: The QP is ours.
    let outcome = unsafe { qp::queues(qp) }.and_then(|qp| {
        qp.post_sends(|ring| {
            // SAFETY: Each request of the caller's list is valid, and the list ends with null.
            while let Some(wr) = unsafe { next.as_ref() } {
                // SAFETY: The caller's request is valid.
                let request = unsafe { request(qp, wr) }?;
                let has_data = !request.opcode.is_local();
                let gather =
                    // SAFETY: The caller's request has a valid list, if its opcode takes one.
                    if has_data { unsafe { entries(wr.sg_list, wr.num_sge) }? } else { &[] };
                if has_data && wr.send_flags & c::IBV_SEND_INLINE != 0 {
                    // SAFETY: With this flag the caller's entries are ranges of its own memory.
                    let bytes = |sge: &Sge| unsafe {
                        list(
                            ptr::with_exposed_provenance(sge.address as usize),
                            sge.length as usize,
                        )
                    };
                    ring.post_inline(&request, gather.iter().map(bytes))?;
                } else {
                    ring.post(&request, gather)?;
                }
                next = wr.next;
            }
            Ok(())
        })
    });
    // SAFETY: The caller gives a place for the request that failed.
    status(outcome.inspect_err(|_| unsafe { report(bad, next) }))
}

pub(crate) unsafe extern "C" fn bind_mw(
    qp: *mut c::ibv_qp,
    mw: *mut c::ibv_mw,
    bind: *mut c::ibv_mw_bind,
) -> c_int {
    // SAFETY: The caller's pointers are valid, and the QP is ours.
    let post = || unsafe {
        let (qp, bind) = (qp::queues(qp)?, &*bind);
        let request = SendRequest {
            id: bind.wr_id,
            flags: check_flags(bind.send_flags).map(|()| flags(qp, bind.send_flags))?,
            ..bind_request(mw, WindowType::ONE, Mkey((*mw).rkey).next().0, &bind.bind_info)?
        };
        qp.post_sends(|ring| Ok(ring.post(&request, &[])?))?;
        (*mw).rkey = request.remote_key.0;
        Ok(())
    };
    status(post())
}

pub(crate) unsafe extern "C" fn post_recv(
    qp: *mut c::ibv_qp,
    mut next: *mut c::ibv_recv_wr,
    bad: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: The QP is ours, and the caller's list and its place for a failed request are valid.
    status(unsafe {
        let outcome = qp::queues(qp).and_then(|qp| {
            qp.post_recvs(|queue| post_each(&mut next, |id, list| Ok(queue.post(id, list)?)))
        });
        outcome.inspect_err(|_| report(bad, next))
    })
}

pub(crate) unsafe extern "C" fn post_srq_recv(
    srq: *mut c::ibv_srq,
    mut next: *mut c::ibv_recv_wr,
    bad: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: The SRQ is ours, and the caller's list and its place for a failed request are valid.
    status(unsafe {
        Srq::own(srq.cast())
            .and_then(|srq| srq.post(|post| post_each(&mut next, post)))
            .inspect_err(|_| report(bad, next))
    })
}

pub(crate) unsafe extern "C" fn post_srq_ops(
    srq: *mut c::ibv_srq,
    mut next: *mut c::ibv_ops_wr,
    bad: *mut *mut c::ibv_ops_wr,
) -> c_int {
    // SAFETY: The SRQ is ours, and the caller's list and its place for a failed request are valid.
    status(unsafe {
        let outcome = Srq::own(srq.cast()).and_then(|srq| {
            srq.post_operations(|post| {
                while let Some(wr) = next.as_mut() {
                    wr.tm.handle = post(tag_operation(wr)?)?;
                    next = wr.next;
                }
                Ok(())
            })
        });
        outcome.inspect_err(|_| report(bad, next))
    })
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
            // SAFETY: The caller's promise.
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
/// Each request must be valid, with a valid scatter list, and the list must end with null.
#[inline]
unsafe fn post_each(
    next: &mut *mut c::ibv_recv_wr,
    mut post: impl FnMut(u64, &[Sge]) -> Result,
) -> Result {
    // SAFETY: The caller's promise.
    unsafe {
        while let Some(wr) = next.as_ref() {
            post(wr.wr_id, entries(wr.sg_list, wr.num_sge)?)?;
            *next = wr.next;
        }
    }
    Ok(())
}

/// # Safety
///
/// `bad` must be null, or valid for writing.
unsafe fn report<T>(bad: *mut *mut T, request: *mut T) {
    if !bad.is_null() {
        // SAFETY: The caller's promise.
        unsafe { bad.write(request) };
    }
}
