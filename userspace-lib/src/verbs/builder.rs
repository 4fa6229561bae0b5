//! Posting with `ibv_wr_*`.
//!
//! `wr_start` takes the send queue's lock, and `wr_complete` or `wr_abort` releases it. Every other
//! function here is called between them, on a QP that [`install`] has been run on.

use std::ffi::{c_int, c_void};

use vhca_abi::{
    ids::Mkey,
    memory::WindowType,
    qp::Transport,
    queue::{Segment, SendRequest},
    wqe::{AtomicOperands, SendOpcode, Sge},
};

use super::{qp, request};
use crate::{
    explain,
    queues::{BadWr, Batch, Flaw, Posted, SendSide},
    sys::ffi::{c, list},
};

type QpEx = *mut c::ibv_qp_ex;

/// The `send_ops_flags` that a QP of this transport can have. A ConnectX has no FLUSH and no atomic WRITE.
pub(crate) fn operations(transport: Transport, is_connectx: bool) -> u64 {
    [
        (c::IBV_QP_EX_WITH_SEND, SendOpcode::SEND),
        (c::IBV_QP_EX_WITH_SEND_WITH_IMM, SendOpcode::SEND_IMMEDIATE),
        (c::IBV_QP_EX_WITH_SEND_WITH_INV, SendOpcode::SEND_INVALIDATE),
        (c::IBV_QP_EX_WITH_RDMA_WRITE, SendOpcode::WRITE),
        (c::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, SendOpcode::WRITE_IMMEDIATE),
        (c::IBV_QP_EX_WITH_RDMA_READ, SendOpcode::READ),
        (c::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, SendOpcode::COMPARE_SWAP),
        (c::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, SendOpcode::FETCH_ADD),
        (c::IBV_QP_EX_WITH_BIND_MW, SendOpcode::BIND),
        #[cfg(flush)]
        (c::IBV_QP_EX_WITH_FLUSH, SendOpcode::FLUSH),
        #[cfg(atomic_write)]
        (c::IBV_QP_EX_WITH_ATOMIC_WRITE, SendOpcode::ATOMIC_WRITE),
        (c::IBV_QP_EX_WITH_LOCAL_INV, SendOpcode::INVALIDATE),
    ]
    .into_iter()
    .filter(|&(_, opcode)| transport.allows(opcode))
    .filter(|&(_, opcode)| {
        !is_connectx || !matches!(opcode, SendOpcode::FLUSH | SendOpcode::ATOMIC_WRITE)
    })
    .fold(0, |flags, (flag, _)| flags | u64::from(flag))
}

pub(crate) fn install(qp: &mut c::ibv_qp_ex) {
    /// Each of these functions begins a WR, or adds to the one in progress.
    macro_rules! steps {
        ($($(#[$when:meta])? $name:ident($($argument:ident: $type:ty),*) => $step:ident($value:expr);)+) => {$(
            $(#[$when])?
            {
                unsafe extern "C" fn $name(qp: QpEx, $($argument: $type),*) {
                    // SAFETY: The program calls this after `wr_start`, as `begin` and `amend` need.
                    // `ibv_wr_post(3)` makes each pointer valid for the count or type that goes with it.
                    unsafe { $step(qp, $value) }
                }
                qp.$name = Some($name);
            }
        )+};
    }
    steps! {
        wr_send() => begin(Ok(operation(SendOpcode::SEND, 0, 0)));
        wr_send_imm(data: u32) => begin(Ok(with_immediate(SendOpcode::SEND_IMMEDIATE, 0, 0, data)));
        wr_send_inv(key: u32) => begin(Ok(operation(SendOpcode::SEND_INVALIDATE, key, 0)));
        wr_local_inv(key: u32) => begin(Ok(operation(SendOpcode::INVALIDATE, key, 0)));
        wr_rdma_read(key: u32, at: u64) => begin(Ok(operation(SendOpcode::READ, key, at)));
        wr_rdma_write(key: u32, at: u64) => begin(Ok(operation(SendOpcode::WRITE, key, at)));
        wr_rdma_write_imm(key: u32, at: u64, data: u32) =>
            begin(Ok(with_immediate(SendOpcode::WRITE_IMMEDIATE, key, at, data)));
        wr_atomic_fetch_add(key: u32, at: u64, add: u64) =>
            begin(Ok(atomic(SendOpcode::FETCH_ADD, key, at, add, 0)));
        wr_atomic_cmp_swp(key: u32, at: u64, compare: u64, swap: u64) =>
            begin(Ok(atomic(SendOpcode::COMPARE_SWAP, key, at, swap, compare)));
        #[cfg(atomic_write)]
        wr_atomic_write(key: u32, at: u64, value: *const c_void) =>
            begin(Ok(atomic(SendOpcode::ATOMIC_WRITE, key, at, value.cast::<u64>().read_unaligned(), 0)));
        #[cfg(flush)]
        wr_flush(key: u32, at: u64, length: usize, placement: u8, level: u8) =>
            begin(flush(key, at, length, placement, level));
        wr_bind_mw(mw: *mut c::ibv_mw, key: u32, info: *const c::ibv_mw_bind_info) =>
            begin(request::bind_request(mw, WindowType::TWO, key, &*info));

        wr_set_ud_addr(ah: *mut c::ibv_ah, number: u32, qkey: u32) =>
            amend(|batch| batch.amend(|request| request::address(request, ah, number, qkey)));
        wr_set_xrc_srqn(number: u32) => amend(|batch| batch.amend(|request| {
            request.target = number & request::NUMBER_MASK;
            Ok(())
        }));
        wr_set_sge(key: u32, address: u64, length: u32) =>
            amend(|batch| batch.set_list(&[Sge { address, length, key: Mkey(key) }]));
        wr_set_sge_list(count: usize, first: *const c::ibv_sge) =>
            amend(|batch| batch.set_list(list(first.cast(), count)));
        wr_set_inline_data(start: *mut c_void, length: usize) =>
            amend(|batch| batch.set_inline(std::iter::once(list(start.cast(), length))));
        wr_set_inline_data_list(count: usize, first: *const c::ibv_data_buf) => amend(|batch| {
            batch.set_inline(list(first, count).iter().map(|one| list(one.addr.cast(), one.length)))
        });
    }
    qp.wr_start = Some(wr_start);
    qp.wr_complete = Some(wr_complete);
    qp.wr_abort = Some(wr_abort);
}

unsafe extern "C" fn wr_start(qp: QpEx) {
    // SAFETY: `install` put this function only into QPs that `qp::fill` made.
    if let Ok(queues) = unsafe { qp::queues(qp.cast()) } {
        queues.send.acquire();
    }
}

unsafe extern "C" fn wr_complete(qp: QpEx) -> c_int {
    // SAFETY: `ibv_wr_post(3)` allows this call only after `wr_start`, once.
    match unsafe { finish(qp, true) } {
        Ok(()) => 0,
        // SAFETY: `install` put this function only into this provider's QPs.
        Err((flaw, wr)) => unsafe { refuse(qp.cast(), flaw, &wr) },
    }
}

/// # Safety
///
/// `qp` must be this provider's.
#[cold]
unsafe fn refuse(qp: *mut c::ibv_qp, flaw: Flaw, wr: &BadWr) -> c_int {
    // SAFETY: The caller promises that the QP is this provider's.
    let (verb, queues) = unsafe { (qp::verb(qp, "ibv_wr_complete"), qp::queues(qp).ok()) };
    verb.fail_send(flaw, wr, || explain::post::send(queues, flaw, wr))
}

unsafe extern "C" fn wr_abort(qp: QpEx) {
    // SAFETY: `ibv_wr_post(3)` allows this call only after `wr_start`, once.
    _ = unsafe { finish(qp, false) };
}

/// Announces the whole batch or, after any error or if it is not wanted, none of it. Releases the lock.
///
/// # Safety
///
/// `qp` must be this provider's, and this thread must have begun a batch on it with `wr_start`.
#[inline]
unsafe fn finish(qp: QpEx, is_wanted: bool) -> Result<(), (Flaw, BadWr)> {
    // SAFETY: The caller promises that the QP is this provider's.
    let queues = unsafe { qp::queues(qp.cast()) }.map_err(|flaw| (flaw, BadWr::default()))?;
    let end = |send: &mut SendSide| {
        queues.end_batch(send, is_wanted).map_err(|flaw| {
            (
                flaw,
                send.batch.as_mut().map(|batch| std::mem::take(&mut batch.bad)).unwrap_or_default(),
            )
        })
    };
    // SAFETY: `wr_start` has acquired the lock, and `end_batch` takes only those after it.
    let outcome = unsafe { queues.send.held(end) };
    // SAFETY: This thread still holds the lock.
    unsafe { queues.send.release() };
    outcome
}

/// # Safety
///
/// `qp` must be this provider's, and this thread must have begun a batch on it with `wr_start`.
#[inline]
unsafe fn begin(qp: QpEx, request: Posted<SendRequest>) {
    // SAFETY: The caller promises that the QP is this provider's.
    let Ok(queues) = (unsafe { qp::queues(qp.cast()) }) else { return };
    // SAFETY: The QP is alive, and the program changes `wr_id` only while it holds the lock.
    let id = unsafe { (*qp).wr_id };
    // SAFETY: The lock covers `wr_flags` in the same way.
    let wr_flags = unsafe { (*qp).wr_flags };
    let flags = request::flags(queues, wr_flags);
    let request = request::check_flags(wr_flags).and(request);
    let begin = |SendSide { queue, batch }: &mut SendSide| {
        if let Some(batch) = batch {
            batch.begin(
                queue,
                request.map(|request| SendRequest { id, flags, ..request }),
                (id, wr_flags),
            );
        }
    };
    // SAFETY: `wr_start` has acquired the lock, and the closure takes none.
    unsafe { queues.send.held(begin) };
}

/// # Safety
///
/// `qp` must be this provider's, and this thread must have begun a batch on it with `wr_start`.
#[inline]
unsafe fn amend(qp: QpEx, change: impl FnOnce(&mut Batch)) {
    // SAFETY: The caller promises that the QP is this provider's.
    if let Ok(queues) = unsafe { qp::queues(qp.cast()) } {
        // SAFETY: `wr_start` has acquired the lock, and `change` gets only the batch.
        unsafe { queues.send.held(|send| send.batch.as_deref_mut().map(change)) };
    }
}

#[inline]
fn operation(opcode: SendOpcode, key: u32, remote_address: u64) -> SendRequest {
    SendRequest::new(opcode, Mkey(key), remote_address)
}

#[inline]
fn with_immediate(opcode: SendOpcode, key: u32, address: u64, data: u32) -> SendRequest {
    SendRequest { immediate: data.to_ne_bytes(), ..operation(opcode, key, address) }
}

#[inline]
fn atomic(
    opcode: SendOpcode,
    key: u32,
    address: u64,
    swap_or_add: u64,
    compare: u64,
) -> SendRequest {
    SendRequest {
        segment: Segment::Atomic(AtomicOperands { swap_or_add, compare }),
        ..operation(opcode, key, address)
    }
}

#[cfg(flush)]
fn flush(key: u32, address: u64, length: usize, placement: u8, whole: u8) -> Posted<SendRequest> {
    let length = if whole == 0 { length.try_into().map_err(|_| Flaw::FlushLength)? } else { 0 };
    let scope = vhca_abi::wqe::FlushScope { length, placement, whole, reserved: [0; 10] };
    Ok(SendRequest { segment: Segment::Flush(scope), ..operation(SendOpcode::FLUSH, key, address) })
}
