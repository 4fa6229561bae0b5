//! Posting: from libibverbs' lists of WRs to WQEs.

use std::{ffi::c_int, mem::offset_of, ptr};

use vhca_abi::{
    ids::Mkey,
    memory::WindowType,
    queue::{PostError, SendQueue, SendRequest},
    tags::{TagFlags, TagOpcode, TagOperation},
    wqe::{SendOpcode, Sge},
};

use super::{
    lax_post, qp,
    request::{bind_request, check_flags, entries, flags, opcode, request, simple_request},
    srq::{self, Srq},
};
use crate::{
    explain,
    queues::{BadWr, Flaw, Posted, UserQp, UserSrq},
    sys::{
        ffi::{c, list, require},
        memory::Memory,
    },
};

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
                if let Some((request, sge)) = unsafe { simple_request(qp, wr) } {
                    queue.post(&request, &[sge])?;
                    next = wr.next;
                    continue;
                }
                // SAFETY: The same holds here.
                unsafe { write_wr(qp, queue, wr) }?;
                next = wr.next;
            }
            Ok(())
        })
    });
    // SAFETY: `qp` and `bad` are the verb's, and `next` is null or a WR of its list.
    outcome.map_or_else(|flaw| unsafe { refuse_send(qp, flaw, next, bad) }, |()| 0)
}

/// Writes the WQE of any WR.
///
/// # Safety
///
/// `wr` must have what its opcode selects filled in, as `ibv_post_send(3)` describes.
#[inline(always)]
pub(super) unsafe fn write_wr(
    qp: &UserQp,
    queue: &mut SendQueue<Memory>,
    wr: &c::ibv_send_wr,
) -> Posted {
    // SAFETY: The caller promises the members of the WR's unions.
    let request = unsafe { request(qp, wr) }?;
    if request.opcode.is_local() {
        return Ok(queue.post(&request, &[])?);
    }
    // SAFETY: A WR whose opcode takes data has `num_sge` SGEs at `sg_list`.
    let gather = unsafe { entries(wr.sg_list, wr.num_sge) }?;
    if qp.is_connectx {
        // mlx5 counts the SGEs of inline data too.
        require(
            gather.len() <= qp.capacity.send_sges as usize,
            Flaw::from(PostError::TooManySges),
        )?;
        let is_odd =
            request.opcode.is_atomic() && matches!(*gather, [sge] if lax_post::is_odd_operand(sge));
        require(!is_odd, Flaw::AtomicLength)?;
    }
    if wr.send_flags & c::IBV_SEND_INLINE == 0 {
        return Ok(queue.post(&request, gather)?);
    }
    // SAFETY: With this flag, each SGE is a readable range of the program's memory.
    let bytes = |sge: &Sge| unsafe {
        list(ptr::with_exposed_provenance(sge.address as usize), sge.length as usize)
    };
    Ok(queue.post_inline(&request, gather.iter().map(bytes))?)
}

/// Ends a post that has stopped at `wr`.
///
/// # Safety
///
/// `qp` must be this provider's, `wr` null or a WR of the verb's list, and `bad` null or valid for writing.
#[cold]
unsafe fn refuse_send(
    qp: *mut c::ibv_qp,
    mut flaw: Flaw,
    mut wr: *mut c::ibv_send_wr,
    bad: *mut *mut c::ibv_send_wr,
) -> c_int {
    // SAFETY: The caller promises that the QP is this provider's.
    let (verb, queues) = unsafe { (qp::verb(qp, "ibv_post_send"), qp::queues(qp).ok()) };
    if let Some(queues) = queues.filter(|queues| lax_post::is_tolerated(queues, flaw)) {
        // SAFETY: The caller promises the rest of the list.
        match unsafe { lax_post::post(queues, &mut wr) } {
            Ok(()) => return 0,
            Err(later) => flaw = later,
        }
    }
    // SAFETY: The caller promises that `wr` is null or valid, and that `bad` is null or writable.
    let wr = unsafe { report(bad, wr) }.map_or_else(BadWr::default, |wr| {
        let is_too_long = flaw == PostError::InlineTooLong.into();
        // SAFETY: A post that has failed like this has just read the WR's list.
        let sges = is_too_long.then(|| unsafe { entries(wr.sg_list, wr.num_sge) }.ok()).flatten();
        BadWr {
            id: Some(wr.wr_id),
            opcode: opcode(wr.opcode).ok(),
            raw_opcode: wr.opcode,
            raw_flags: wr.send_flags,
            sges: wr.num_sge.into(),
            inline_bytes: sges.into_iter().flatten().map(|sge| u64::from(sge.length)).sum(),
        }
    });
    verb.fail_send(flaw, &wr, || explain::post::send(queues, flaw, &wr))
}

pub(crate) unsafe extern "C" fn bind_mw(
    qp: *mut c::ibv_qp,
    mw: *mut c::ibv_mw,
    bind: *mut c::ibv_mw_bind,
) -> c_int {
    // SAFETY: The program must bind through a QP in the PD of this provider's MW.
    let (verb, queues) = unsafe { (qp::verb(qp, "ibv_bind_mw"), qp::queues(qp)) };
    // SAFETY: `bind` is the verb's.
    let bind = unsafe { &*bind };
    let post = || {
        let qp = queues?;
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
    let Err(flaw) = post() else { return 0 };
    let wr = BadWr {
        id: Some(bind.wr_id),
        opcode: Some(SendOpcode::BIND),
        raw_flags: bind.send_flags,
        ..BadWr::default()
    };
    verb.fail_post(flaw, &wr, || explain::post::send(queues.ok(), flaw, &wr))
}

pub(crate) unsafe extern "C" fn post_recv(
    qp: *mut c::ibv_qp,
    mut next: *mut c::ibv_recv_wr,
    bad: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: libibverbs found this verb through the QP, so this provider made it.
    let queues = unsafe { qp::queues(qp) };
    let outcome = queues.and_then(|qp| {
        // SAFETY: `next` is the verb's list of WRs.
        qp.post_recvs(|queue| unsafe { post_each(&mut next, |id, list| Ok(queue.post(id, list)?)) })
    });
    let Err(flaw) = outcome else { return 0 };
    // SAFETY: `qp` and `bad` are the verb's, and `next` is null or a WR of its list.
    let (verb, wr) = unsafe { (qp::verb(qp, "ibv_post_recv"), bad_receive(report(bad, next))) };
    verb.fail_post(flaw, &wr, || explain::post::receive(queues.ok(), flaw, &wr))
}

pub(crate) unsafe extern "C" fn post_srq_recv(
    srq: *mut c::ibv_srq,
    mut next: *mut c::ibv_recv_wr,
    bad: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: libibverbs found this verb through the SRQ, so `srq::create` made it.
    let queue = unsafe { own_srq(srq) };
    // SAFETY: `next` is the verb's list of WRs.
    let outcome = queue.and_then(|srq| srq.post(|post| unsafe { post_each(&mut next, post) }));
    let Err(flaw) = outcome else { return 0 };
    // SAFETY: `srq` and `bad` are the verb's, and `next` is null or a WR of its list.
    let (verb, wr) =
        unsafe { (srq::verb(srq, "ibv_post_srq_recv"), bad_receive(report(bad, next))) };
    verb.fail_post(flaw, &wr, || explain::post::shared_receive(queue.ok(), flaw, &wr))
}

pub(crate) unsafe extern "C" fn post_srq_ops(
    srq: *mut c::ibv_srq,
    mut next: *mut c::ibv_ops_wr,
    bad: *mut *mut c::ibv_ops_wr,
) -> c_int {
    // SAFETY: libibverbs found this verb through the SRQ, so `srq::create` made it.
    let queue = unsafe { own_srq(srq) };
    let outcome = queue.and_then(|srq| {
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
    let Err(flaw) = outcome else { return 0 };
    // SAFETY: `srq` and `bad` are the verb's, and `next` is null or a WR of its list.
    let (verb, wr) = unsafe { (srq::verb(srq, "ibv_post_srq_ops"), report(bad, next)) };
    let wr = wr.map_or_else(BadWr::default, |wr| BadWr {
        id: Some(wr.wr_id),
        raw_opcode: wr.opcode,
        raw_flags: wr.flags as u32,
        sges: wr.tm.add.num_sge.into(),
        ..BadWr::default()
    });
    verb.fail_post(flaw, &wr, || explain::post::tag_operation(queue.ok(), flaw, &wr))
}

/// # Safety
///
/// `srq` must be this provider's, and not be destroyed during `'a`.
#[inline]
unsafe fn own_srq<'a>(srq: *mut c::ibv_srq) -> Posted<&'a UserSrq> {
    // SAFETY: `srq::create` makes every SRQ of this provider, and the caller keeps it alive.
    unsafe { Srq::own(srq.cast()) }.map_err(|_| Flaw::Inherited)
}

#[cold]
fn bad_receive(wr: Option<&c::ibv_recv_wr>) -> BadWr {
    wr.map_or_else(BadWr::default, |wr| BadWr {
        id: Some(wr.wr_id),
        sges: wr.num_sge.into(),
        ..BadWr::default()
    })
}

/// # Safety
///
/// If `wr` adds a tag, its list must be valid.
unsafe fn tag_operation(wr: &c::ibv_ops_wr) -> Posted<TagOperation> {
    let has = |flag| wr.flags as u32 & flag != 0;
    require(!has(!(c::IBV_OPS_SIGNALED | c::IBV_OPS_TM_SYNC)), Flaw::Flags)?;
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
        c::IBV_WR_TAG_ADD => return Err(PostError::TooManySges.into()),
        _ => return Err(Flaw::Opcode),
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
    mut post: impl FnMut(u64, &[Sge]) -> Posted,
) -> Posted {
    // SAFETY: The caller promises that each link of the list is a valid WR, or null.
    while let Some(wr) = unsafe { next.as_ref() } {
        // SAFETY: The caller promises the WR's scatter list.
        post(wr.wr_id, unsafe { entries(wr.sg_list, wr.num_sge) }?)?;
        *next = wr.next;
    }
    Ok(())
}

/// Tells the program which WR has failed, and returns that WR.
///
/// # Safety
///
/// `bad` must be null or valid for writing, and `request` null or valid for `'a`.
unsafe fn report<'a, T>(bad: *mut *mut T, request: *mut T) -> Option<&'a T> {
    if !bad.is_null() {
        // SAFETY: `bad` is not null, so the caller promises that it is writable.
        unsafe { bad.write(request) };
    }
    // SAFETY: The caller promises that the WR is null or valid.
    unsafe { request.as_ref() }
}
