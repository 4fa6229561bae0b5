//! Posting: from libibverbs' lists of work requests to WQEs.

use std::{ffi::c_int, mem::offset_of, ptr};

use vhca_abi::{
    ids::Key,
    ring::SendRequest,
    wqe::{AtomicOperands, SendFlags, SendOpcode, Sge},
};

use crate::{
    ffi::{c, list, status, Errno, Result},
    qp::Qp,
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
    // SAFETY: `create_qp` made the QP.
    let qp = unsafe { Qp::data(qp) };
    let outcome = qp.post_sends(|ring| {
        // SAFETY: Each request of the caller's list is valid, and the list ends with null.
        while let Some(wr) = unsafe { next.as_ref() } {
            let request = request(wr, qp.signal_all)?;
            // SAFETY: The caller's request has a valid list.
            let gather = unsafe { entries(wr.sg_list, wr.num_sge) }?;
            if wr.send_flags & c::IBV_SEND_INLINE == 0 {
                ring.post(&request, gather)?;
            } else {
                // SAFETY: With this flag the caller's entries are ranges of its own memory.
                let bytes = |sge: &Sge| unsafe {
                    list(ptr::with_exposed_provenance(sge.address as usize), sge.length as usize)
                };
                ring.post_inline(&request, gather.iter().map(bytes))?;
            }
            next = wr.next;
        }
        Ok(())
    });
    // SAFETY: The caller gives a place for the request that failed.
    status(outcome.inspect_err(|_| unsafe { report(bad, next) }))
}

pub(crate) unsafe extern "C" fn post_recv(
    qp: *mut c::ibv_qp,
    mut next: *mut c::ibv_recv_wr,
    bad: *mut *mut c::ibv_recv_wr,
) -> c_int {
    // SAFETY: `create_qp` made the QP.
    let outcome = unsafe { Qp::data(qp) }.post_recvs(|ring| {
        // SAFETY: Each request of the caller's list is valid, and the list ends with null.
        while let Some(wr) = unsafe { next.as_ref() } {
            // SAFETY: The caller's request has a valid list.
            ring.post(wr.wr_id, unsafe { entries(wr.sg_list, wr.num_sge) }?)?;
            next = wr.next;
        }
        Ok(())
    });
    // SAFETY: The caller gives a place for the request that failed.
    status(outcome.inspect_err(|_| unsafe { report(bad, next) }))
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
fn request(wr: &c::ibv_send_wr, signal_all: bool) -> Result<SendRequest> {
    let opcode = match wr.opcode {
        c::IBV_WR_SEND => SendOpcode::SEND,
        c::IBV_WR_SEND_WITH_IMM => SendOpcode::SEND_IMMEDIATE,
        c::IBV_WR_RDMA_WRITE => SendOpcode::WRITE,
        c::IBV_WR_RDMA_WRITE_WITH_IMM => SendOpcode::WRITE_IMMEDIATE,
        c::IBV_WR_RDMA_READ => SendOpcode::READ,
        c::IBV_WR_ATOMIC_CMP_AND_SWP => SendOpcode::COMPARE_SWAP,
        c::IBV_WR_ATOMIC_FETCH_AND_ADD => SendOpcode::FETCH_ADD,
        _ => return Err(Errno::INVALID),
    };
    let has = |flag| wr.send_flags & flag != 0;
    let flags = SendFlags::SIGNALLED.when(signal_all || has(c::IBV_SEND_SIGNALED))
        | SendFlags::SOLICITED.when(has(c::IBV_SEND_SOLICITED))
        | SendFlags::FENCE.when(has(c::IBV_SEND_FENCE));
    let mut request = SendRequest { id: wr.wr_id, opcode, flags, ..SendRequest::default() };

    // SAFETY: The opcode says which members of the unions the caller has filled in.
    unsafe {
        if matches!(opcode, SendOpcode::SEND_IMMEDIATE | SendOpcode::WRITE_IMMEDIATE) {
            request.immediate = wr.__bindgen_anon_1.imm_data.to_ne_bytes();
        }
        match opcode {
            SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE => {}
            SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD => {
                let atomic = &wr.wr.atomic;
                (request.remote_address, request.remote_key) =
                    (atomic.remote_addr, Key(atomic.rkey));
                request.operands = match opcode {
                    SendOpcode::FETCH_ADD => {
                        AtomicOperands { swap_or_add: atomic.compare_add, compare: 0 }
                    }
                    _ => AtomicOperands { swap_or_add: atomic.swap, compare: atomic.compare_add },
                };
            }
            _ => {
                (request.remote_address, request.remote_key) =
                    (wr.wr.rdma.remote_addr, Key(wr.wr.rdma.rkey))
            }
        }
    }
    Ok(request)
}
