//! Posting: from libibverbs' lists of work requests to WQEs.

use std::{
    ffi::{c_int, c_uint},
    mem::offset_of,
    ptr,
};

use vhca_abi::{
    ids::Key,
    memory::{Access, WindowType},
    qp::Transport,
    ring::{Segment, SendRequest},
    tags::{TagFlags, TagOpcode, TagOperation},
    wqe::{AtomicOperands, Binding, SendFlags, SendOpcode, Sge},
};

use crate::{
    ah::Ah,
    ffi::{c, list, require, status, Errno, Result},
    qp,
    queues::QueuePair,
    srq::Srq,
};

/// QP and SRQ numbers have 24 bits, and adapters ignore the rest.
pub(crate) const NUMBER_MASK: u32 = 0xff_ffff;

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
            flags: flags(qp, bind.send_flags),
            ..bind_request(mw, WindowType::ONE, Key((*mw).rkey).next().0, &bind.bind_info)?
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
        let outcome =
            qp::queues(qp).and_then(|qp| qp.post_recvs(|post| post_each(&mut next, post)));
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
        Srq::data(srq.cast())
            .post(|post| post_each(&mut next, post))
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
        let outcome = Srq::data(srq.cast()).post_operations(|post| {
            while let Some(wr) = next.as_mut() {
                wr.tm.handle = post(tag_operation(wr)?)?;
                next = wr.next;
            }
            Ok(())
        });
        outcome.inspect_err(|_| report(bad, next))
    })
}

/// # Safety
///
/// If `wr` adds a tag, its list must be valid.
unsafe fn tag_operation(wr: &c::ibv_ops_wr) -> Result<TagOperation> {
    let has = |flag| wr.flags as u32 & flag != 0;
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
    post: &mut dyn FnMut(u64, &[Sge]) -> Result,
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

/// # Safety
///
/// If `count` is positive, `first` must be null or point to that many entries for `'a`.
#[inline]
unsafe fn entries<'a>(first: *const c::ibv_sge, count: c_int) -> Result<&'a [Sge]> {
    let count = usize::try_from(count).map_err(|_| Errno::INVALID)?;
    // SAFETY: The caller's promise. The two types have one layout, and take any bytes.
    let entries = unsafe { list(first.cast(), count) };
    if entries.len() == count {
        Ok(entries)
    } else {
        Err(Errno::INVALID)
    }
}

#[inline]
pub(crate) fn flags(qp: &QueuePair, send_flags: c_uint) -> SendFlags {
    let has = |flag| send_flags & flag != 0;
    SendFlags::SIGNALLED.when(qp.signal_all || has(c::IBV_SEND_SIGNALED))
        | SendFlags::SOLICITED.when(has(c::IBV_SEND_SOLICITED))
        | SendFlags::FENCE.when(has(c::IBV_SEND_FENCE))
}

/// # Safety
///
/// `wr` must have the members of its unions filled in that its opcode and the QP's type select.
#[inline]
unsafe fn request(qp: &QueuePair, wr: &c::ibv_send_wr) -> Result<SendRequest> {
    let opcode = match wr.opcode {
        c::IBV_WR_SEND => SendOpcode::SEND,
        c::IBV_WR_SEND_WITH_IMM => SendOpcode::SEND_IMMEDIATE,
        c::IBV_WR_SEND_WITH_INV => SendOpcode::SEND_INVALIDATE,
        c::IBV_WR_RDMA_WRITE => SendOpcode::WRITE,
        c::IBV_WR_RDMA_WRITE_WITH_IMM => SendOpcode::WRITE_IMMEDIATE,
        c::IBV_WR_RDMA_READ => SendOpcode::READ,
        c::IBV_WR_ATOMIC_CMP_AND_SWP => SendOpcode::COMPARE_SWAP,
        c::IBV_WR_ATOMIC_FETCH_AND_ADD => SendOpcode::FETCH_ADD,
        c::IBV_WR_BIND_MW => SendOpcode::BIND,
        c::IBV_WR_LOCAL_INV => SendOpcode::INVALIDATE,
        _ => return Err(Errno::INVALID),
    };
    let (id, flags) = (wr.wr_id, flags(qp, wr.send_flags));
    let mut request = SendRequest { id, opcode, flags, ..SendRequest::default() };

    // SAFETY: The caller's promise.
    unsafe {
        if matches!(opcode, SendOpcode::SEND_IMMEDIATE | SendOpcode::WRITE_IMMEDIATE) {
            request.immediate = wr.__bindgen_anon_1.imm_data.to_ne_bytes();
        }
        match opcode {
            SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE if qp.transport == Transport::UD => {
                address(&mut request, wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey)?;
            }
            SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE => {}
            SendOpcode::SEND_INVALIDATE | SendOpcode::INVALIDATE => {
                request.remote_key = Key(wr.__bindgen_anon_1.invalidate_rkey)
            }
            SendOpcode::BIND => {
                let bind = &wr.__bindgen_anon_2.bind_mw;
                request = SendRequest {
                    id,
                    flags,
                    ..bind_request(bind.mw, WindowType::TWO, bind.rkey, &bind.bind_info)?
                };
            }
            SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD => {
                let atomic = &wr.wr.atomic;
                (request.remote_address, request.remote_key) =
                    (atomic.remote_addr, Key(atomic.rkey));
                request.segment = Segment::Atomic(match opcode {
                    SendOpcode::FETCH_ADD => {
                        AtomicOperands { swap_or_add: atomic.compare_add, compare: 0 }
                    }
                    _ => AtomicOperands { swap_or_add: atomic.swap, compare: atomic.compare_add },
                });
            }
            _ => {
                (request.remote_address, request.remote_key) =
                    (wr.wr.rdma.remote_addr, Key(wr.wr.rdma.rkey))
            }
        }
        if qp.transport == Transport::XRC_INITIATOR && !opcode.is_local() {
            request.target = wr.qp_type.xrc.remote_srqn & NUMBER_MASK;
        }
    }
    Ok(request)
}

/// Makes `request` a datagram.
///
/// # Safety
///
/// `ah` must be null, or one of this provider's.
#[inline]
pub(crate) unsafe fn address(
    request: &mut SendRequest,
    ah: *mut c::ibv_ah,
    qp: u32,
    qkey: u32,
) -> Result {
    require(!ah.is_null(), Errno::INVALID)?;
    // SAFETY: The caller's promise.
    request.segment = Segment::Datagram(*unsafe { Ah::data(ah) });
    (request.target, request.remote_key) = (qp & NUMBER_MASK, Key(qkey));
    Ok(())
}

/// A bind of `mw`, which must have `window_type`. Only the low 8 bits of `key` are the caller's.
///
/// # Safety
///
/// `mw` and the region in `info` must each be null or valid.
pub(crate) unsafe fn bind_request(
    mw: *const c::ibv_mw,
    window_type: WindowType,
    key: u32,
    info: &c::ibv_mw_bind_info,
) -> Result<SendRequest> {
    // SAFETY: The caller's promise.
    let (mw, mr) = unsafe { (mw.as_ref(), info.mr.as_ref()) };
    let mw = mw.filter(|mw| mw.type_ == window_type.0.into()).ok_or(Errno::INVALID)?;
    let has = |flag| info.mw_access_flags & flag != 0;
    let binding = Binding {
        length: info.length,
        region: Key(mr.map_or(0, |mr| mr.lkey)),
        access: Access::REMOTE_WRITE.when(has(c::IBV_ACCESS_REMOTE_WRITE))
            | Access::REMOTE_READ.when(has(c::IBV_ACCESS_REMOTE_READ))
            | Access::REMOTE_ATOMIC.when(has(c::IBV_ACCESS_REMOTE_ATOMIC)),
        window_type,
        zero_based: has(c::IBV_ACCESS_ZERO_BASED).into(),
        reserved: 0,
    };
    Ok(SendRequest {
        opcode: SendOpcode::BIND,
        remote_key: Key::new(Key(mw.rkey).index(), key as u8),
        remote_address: info.addr,
        segment: Segment::Bind(binding),
        ..SendRequest::default()
    })
}
