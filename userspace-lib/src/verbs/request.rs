//! Reading libibverbs' send WRs.

use std::ffi::{c_int, c_uint};

use vhca_abi::{
    ids::Mkey,
    memory::{Access, WindowType},
    qp::Transport,
    queue::{Segment, SendRequest},
    wqe::{AtomicOperands, Binding, SendFlags, SendOpcode, Sge},
};

use super::{ah::Ah, mr::Mw};
use crate::{
    queues::{Flaw, Posted, UserQp},
    sys::ffi::{c, list, require},
};

/// QP and SRQ numbers have 24 bits, and adapters ignore the rest.
pub(crate) const NUMBER_MASK: u32 = 0xff_ffff;
pub(crate) const KNOWN_FLAGS: c_uint =
    c::IBV_SEND_SIGNALED | c::IBV_SEND_SOLICITED | c::IBV_SEND_FENCE | c::IBV_SEND_INLINE;

/// # Safety
///
/// If `count` is positive, `first` must be null or point to that many SGEs for `'a`.
#[inline]
pub(crate) unsafe fn entries<'a>(first: *const c::ibv_sge, count: c_int) -> Posted<&'a [Sge]> {
    let count = usize::try_from(count).map_err(|_| Flaw::List)?;
    // SAFETY: The caller promises `count` of `ibv_sge`, whose layout `post` asserts is `Sge`'s.
    let entries = unsafe { list(first.cast(), count) };
    if entries.len() == count {
        Ok(entries)
    } else {
        Err(Flaw::List)
    }
}

#[inline]
pub(crate) fn check_flags(send_flags: c_uint) -> Posted {
    require(send_flags & !KNOWN_FLAGS == 0, Flaw::Flags)
}

#[inline]
pub(crate) fn flags(qp: &UserQp, send_flags: c_uint) -> SendFlags {
    let has = |flag| send_flags & flag != 0;
    SendFlags::SIGNALLED.when(qp.signal_all || has(c::IBV_SEND_SIGNALED))
        | SendFlags::SOLICITED.when(has(c::IBV_SEND_SOLICITED))
        | SendFlags::FENCE.when(has(c::IBV_SEND_FENCE))
}

#[inline]
pub(crate) fn opcode(opcode: c_uint) -> Posted<SendOpcode> {
    Ok(match opcode {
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
        _ => return Err(Flaw::Opcode),
    })
}

/// Recognizes the commonest WR: a SEND, a WRITE or a READ of one SGE, on RC. The compiler reduces its
/// post to that case, which matters under TCG, where each branch is slow.
///
/// # Safety
///
/// `wr` must be as for [`request`], with `num_sge` SGEs at `sg_list` unless that is null.
#[inline(always)]
pub(crate) unsafe fn simple_request(
    qp: &UserQp,
    wr: &c::ibv_send_wr,
) -> Option<(SendRequest, Sge)> {
    let opcode = match wr.opcode {
        c::IBV_WR_RDMA_WRITE => SendOpcode::WRITE,
        c::IBV_WR_SEND => SendOpcode::SEND,
        c::IBV_WR_RDMA_READ => SendOpcode::READ,
        _ => return None,
    };
    const OPTIONS: c_uint = c::IBV_SEND_SIGNALED | c::IBV_SEND_SOLICITED | c::IBV_SEND_FENCE;
    if (wr.num_sge != 1) | (wr.send_flags & !OPTIONS != 0) | (qp.transport != Transport::RC) {
        return None;
    }
    // SAFETY: The caller promises the SGE.
    let sge = *unsafe { entries(wr.sg_list, 1) }.ok()?.first()?;
    let flags = flags(qp, wr.send_flags);
    let mut request = SendRequest { id: wr.wr_id, opcode, flags, ..SendRequest::default() };
    if opcode != SendOpcode::SEND {
        // SAFETY: A WRITE and a READ select `rdma`.
        let rdma = unsafe { &wr.wr.rdma };
        (request.remote_address, request.remote_key) = (rdma.remote_addr, Mkey(rdma.rkey));
    }
    Some((request, sge))
}

/// # Safety
///
/// `wr` must have the members of its unions filled in that its opcode and the QP's type select.
#[inline]
pub(crate) unsafe fn request(qp: &UserQp, wr: &c::ibv_send_wr) -> Posted<SendRequest> {
    check_flags(wr.send_flags)?;
    let opcode = opcode(wr.opcode)?;
    let id = wr.wr_id;
    let flags = flags(qp, wr.send_flags);
    let mut request = SendRequest { id, opcode, flags, ..SendRequest::default() };

    if matches!(opcode, SendOpcode::SEND_IMMEDIATE | SendOpcode::WRITE_IMMEDIATE) {
        // SAFETY: These opcodes select `imm_data`.
        request.immediate = unsafe { wr.__bindgen_anon_1.imm_data }.to_ne_bytes();
    }
    match opcode {
        SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE if qp.transport == Transport::UD => {
            // SAFETY: A SEND on a UD QP selects `ud`, whose AH is null or of the QP's context.
            unsafe {
                address(&mut request, wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey)
            }?;
        }
        SendOpcode::SEND | SendOpcode::SEND_IMMEDIATE => {}
        SendOpcode::SEND_INVALIDATE | SendOpcode::INVALIDATE => {
            // SAFETY: These opcodes select `invalidate_rkey`.
            request.remote_key = Mkey(unsafe { wr.__bindgen_anon_1.invalidate_rkey })
        }
        SendOpcode::BIND => {
            // SAFETY: A bind selects `bind_mw`.
            let bind = unsafe { &wr.__bindgen_anon_2.bind_mw };
            let info = &bind.bind_info;
            // SAFETY: The MW and the MR of a filled-in bind are each null or valid.
            let bind = unsafe { bind_request(bind.mw, WindowType::TWO, bind.rkey, info) }?;
            request = SendRequest { id, flags, ..bind };
        }
        SendOpcode::COMPARE_SWAP | SendOpcode::FETCH_ADD => {
            // SAFETY: These opcodes select `atomic`.
            let atomic = unsafe { &wr.wr.atomic };
            request.remote_address = atomic.remote_addr;
            request.remote_key = Mkey(atomic.rkey);
            request.segment = Segment::Atomic(match opcode {
                SendOpcode::FETCH_ADD => {
                    AtomicOperands { swap_or_add: atomic.compare_add, compare: 0 }
                }
                _ => AtomicOperands { swap_or_add: atomic.swap, compare: atomic.compare_add },
            });
        }
        _ => {
            // SAFETY: The opcodes that are left, READ and the WRITEs, select `rdma`.
            let rdma = unsafe { &wr.wr.rdma };
            request.remote_address = rdma.remote_addr;
            request.remote_key = Mkey(rdma.rkey);
        }
    }
    if qp.transport == Transport::XRC_INITIATOR && !opcode.is_local() {
        // SAFETY: An XRC QP selects `xrc` for every WR that sends a packet.
        request.target = unsafe { wr.qp_type.xrc.remote_srqn } & NUMBER_MASK;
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
) -> Posted {
    require(!ah.is_null(), Flaw::NoAh)?;
    // SAFETY: The AH is not null, so the caller promises that `create_ah` made it.
    request.segment = Segment::Datagram(*unsafe { Ah::data(ah) });
    request.target = qp & NUMBER_MASK;
    request.remote_key = Mkey(qkey);
    Ok(())
}

/// A bind of `mw`, which must have `window_type`. Only the low 8 bits of `key` are the caller's.
///
/// # Safety
///
/// `mw` and the MR in `info` must each be null or valid.
pub(crate) unsafe fn bind_request(
    mw: *const c::ibv_mw,
    window_type: WindowType,
    key: u32,
    info: &c::ibv_mw_bind_info,
) -> Posted<SendRequest> {
    // Programs pass the flags of their MR here, so those that mean nothing for an MW are allowed.
    const KNOWN: c_uint = c::IBV_ACCESS_LOCAL_WRITE
        | c::IBV_ACCESS_REMOTE_WRITE
        | c::IBV_ACCESS_REMOTE_READ
        | c::IBV_ACCESS_REMOTE_ATOMIC
        | c::IBV_ACCESS_MW_BIND
        | c::IBV_ACCESS_ZERO_BASED
        | c::IBV_ACCESS_ON_DEMAND
        | c::IBV_ACCESS_HUGETLB
        | c::IBV_ACCESS_RELAXED_ORDERING;
    require(!mw.is_null(), Flaw::NoMw)?;
    require(info.mw_access_flags & !KNOWN == 0, Flaw::MwAccess)?;
    // SAFETY: The MW is not null, so the caller promises that `alloc_mw` made it.
    unsafe { Mw::own(mw.cast_mut()) }.map_err(|_| Flaw::Inherited)?;
    // SAFETY: The MW is not null, so the caller promises that it is valid.
    let mw = unsafe { &*mw };
    require(mw.type_ == window_type.0.into(), Flaw::MwType)?;
    // SAFETY: The caller promises that the MR is null or valid.
    let mr = unsafe { info.mr.as_ref() };
    let has = |flag| info.mw_access_flags & flag != 0;
    let binding = Binding {
        length: info.length,
        region: Mkey(mr.map_or(0, |mr| mr.rkey)),
        access: Access::REMOTE_WRITE.when(has(c::IBV_ACCESS_REMOTE_WRITE))
            | Access::REMOTE_READ.when(has(c::IBV_ACCESS_REMOTE_READ))
            | Access::REMOTE_ATOMIC.when(has(c::IBV_ACCESS_REMOTE_ATOMIC)),
        window_type,
        zero_based: has(c::IBV_ACCESS_ZERO_BASED).into(),
        reserved: 0,
    };
    Ok(SendRequest {
        opcode: SendOpcode::BIND,
        remote_key: Mkey::new(Mkey(mw.rkey).index(), key as u8),
        remote_address: info.addr,
        segment: Segment::Bind(binding),
        ..SendRequest::default()
    })
}
