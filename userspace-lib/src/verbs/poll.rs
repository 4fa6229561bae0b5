//! Polling, with `ibv_poll_cq` or from `ibv_start_poll` to `ibv_end_poll`.
//!
//! The device's statuses and opcodes have the values of libibverbs'.

use std::{
    ffi::{c_int, c_uint},
    sync::atomic::Ordering,
};

use vhca_abi::{
    cqe::{Cqe, CqeFlags},
    queue::Completion,
};

use super::cq::{self, Cq};
use crate::{
    queues::PollState,
    sys::ffi::{c, status, Errno},
};

/// What an extended CQ can report.
pub(crate) const FIELDS: u32 =
    c::IBV_WC_STANDARD_FLAGS | c::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | c::IBV_WC_EX_WITH_TM_INFO;

pub(crate) unsafe extern "C" fn poll_cq(
    cq: *mut c::ibv_cq,
    most: c_int,
    completions: *mut c::ibv_wc,
) -> c_int {
    // SAFETY: `cq::create` made the CQ.
    let Ok(queue) = (unsafe { Cq::own(cq.cast()) }) else {
        // SAFETY: `cq` is the verb's.
        return -unsafe { refuse(cq, "ibv_poll_cq", Errno::INHERITED) };
    };
    let polled = queue.state.with(|state| {
        for taken in 0..most {
            match queue.poll(state) {
                // SAFETY: The program's array has room for `most` entries, and `taken` is less.
                Ok(Completion { id, cqe, .. }) => unsafe {
                    completions.add(taken as usize).write(completion(id, &cqe))
                },
                Err(failure) if taken == 0 && failure != Errno::EMPTY => return -failure.0,
                Err(_) => return taken,
            }
        }
        most.max(0)
    });
    match polled {
        0 => queue.note_wait(),
        // SAFETY: `cq` is the verb's.
        ..0 => _ = unsafe { refuse(cq, "ibv_poll_cq", Errno(-polled)) },
        _ => {}
    }
    polled
}

/// Explains the first poll of a CQ that fails. Many programs poll on regardless.
///
/// # Safety
///
/// `cq` must be this provider's.
#[cold]
unsafe fn refuse(cq: *mut c::ibv_cq, name: &'static str, errno: Errno) -> c_int {
    // SAFETY: `cq::create` has made the CQ, since the caller promises that it is this provider's.
    let (verb, queue) = unsafe { (cq::verb(cq, name), Cq::data(cq.cast())) };
    match queue.has_failed.swap(true, Ordering::Relaxed) {
        false => verb.status(Err(errno.into())),
        true => errno.0,
    }
}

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
        wc_flags: flags(cqe),
        pkey_index: cqe.pkey_index,
        slid: cqe.source_lid.0,
        sl: cqe.service_level,
        dlid_path_bits: cqe.path_bits,
    }
}

#[inline]
fn flags(cqe: &Cqe) -> c_uint {
    let flag = |ours, theirs| if cqe.flags.contains(ours) { theirs } else { 0 };
    flag(CqeFlags::IMMEDIATE, c::IBV_WC_WITH_IMM)
        | flag(CqeFlags::GRH, c::IBV_WC_GRH)
        | flag(CqeFlags::INVALIDATED, c::IBV_WC_WITH_INV)
        | flag(CqeFlags::MATCHED, c::IBV_WC_TM_MATCH)
        | flag(CqeFlags::DATA_VALID, c::IBV_WC_TM_DATA_VALID)
        | flag(CqeFlags::SYNC_NEEDED, c::IBV_WC_TM_SYNC_REQ)
}

/// Gives a new CQ the functions of the extended interface.
pub(crate) fn install(cq: &mut c::ibv_cq_ex) {
    macro_rules! readers {
        ($($name:ident: $type:ty = $read:expr;)+) => {$(
            unsafe extern "C" fn $name(cq: *mut c::ibv_cq_ex) -> $type {
                let read: fn(&Cqe) -> $type = $read;
                // SAFETY: `install` puts this function only into a `Cq`, and the program calls it
                // only after `start_poll`, which has acquired the lock.
                unsafe { Cq::data(cq).state.held(|state| read(&state.current)) }
            }
            cq.$name = Some($name);
        )+};
    }
    readers! {
        read_opcode: c_uint = |cqe| cqe.opcode.0.into();
        read_vendor_err: u32 = |_| 0;
        read_byte_len: u32 = |cqe| cqe.length;
        read_imm_data: u32 = |cqe| u32::from_ne_bytes(cqe.immediate);
        read_qp_num: u32 = |cqe| cqe.qp.0;
        read_src_qp: u32 = |cqe| cqe.source_qp.0;
        read_wc_flags: c_uint = flags;
        read_slid: u32 = |cqe| cqe.source_lid.0.into();
        read_sl: u8 = |cqe| cqe.service_level;
        read_dlid_path_bits: u8 = |cqe| cqe.path_bits;
        read_completion_ts: u64 = |cqe| cqe.timestamp;
    }
    cq.read_tm_info = Some(read_tm_info);
    cq.start_poll = Some(start_poll);
    cq.next_poll = Some(next_poll);
    cq.end_poll = Some(end_poll);
}

unsafe extern "C" fn read_tm_info(cq: *mut c::ibv_cq_ex, info: *mut c::ibv_wc_tm_info) {
    let read = |cqe: &Cqe| c::ibv_wc_tm_info {
        tag: cqe.message_tag,
        priv_: u32::from_be_bytes(cqe.message_context),
    };
    // SAFETY: `install` puts this function only into a `Cq`, whose lock `start_poll` has acquired.
    let value = unsafe { Cq::data(cq).state.held(|state| read(&state.current)) };
    // SAFETY: The program gives room for the result.
    unsafe { info.write(value) };
}

unsafe extern "C" fn start_poll(cq: *mut c::ibv_cq_ex, attr: *mut c::ibv_poll_cq_attr) -> c_int {
    // SAFETY: `attr` is null or the verb's.
    if unsafe { attr.as_ref() }.is_some_and(|attr| attr.comp_mask != 0) {
        // SAFETY: `install` puts this function only into this provider's CQs.
        let verb = unsafe { cq::verb(cq.cast(), "ibv_start_poll") };
        return verb.status(Err(Errno::INVALID.because("comp_mask is not 0")));
    }
    // SAFETY: `install` puts this function only into a CQ that `cq::create` made.
    let Ok(queue) = (unsafe { Cq::own(cq) }) else {
        // SAFETY: The CQ is this provider's, as above.
        return unsafe { refuse(cq.cast(), "ibv_start_poll", Errno::INHERITED) };
    };
    queue.state.acquire();
    // SAFETY: This thread has just acquired the lock.
    let outcome = unsafe { next_poll(cq) };
    if outcome != 0 {
        // SAFETY: This thread holds the lock, and the program does not end a poll that failed to start.
        unsafe { queue.state.release() };
        match Errno(outcome) {
            Errno::EMPTY => queue.note_wait(),
            // SAFETY: The CQ is this provider's, as above.
            errno => _ = unsafe { refuse(cq.cast(), "ibv_start_poll", errno) },
        }
    }
    outcome
}

#[inline]
unsafe extern "C" fn next_poll(cq: *mut c::ibv_cq_ex) -> c_int {
    // SAFETY: `install` puts this function only into a `Cq`.
    let queue = unsafe { Cq::data(cq) };
    let poll = |state: &mut PollState| {
        let Completion { id, cqe, .. } = queue.poll(state)?;
        state.current = cqe;
        // SAFETY: The CQ is alive, and the program reads these two fields only under the lock.
        unsafe {
            (*cq).wr_id = id;
            (*cq).status = cqe.status.0.into();
        }
        Ok(())
    };
    // SAFETY: `start_poll` has acquired the lock, and polling does not take it again.
    status(unsafe { queue.state.held(poll) })
}

#[inline]
unsafe extern "C" fn end_poll(cq: *mut c::ibv_cq_ex) {
    // SAFETY: `install` puts this function only into a `Cq`, whose lock `start_poll` has acquired.
    unsafe { Cq::data(cq).state.release() };
}
