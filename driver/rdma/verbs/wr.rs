// SPDX-License-Identifier: GPL-2.0

//! The work requests and completions of kernel clients.
//!
//! iSER keeps WRs and their SGEs in packed structures, so neither is taken to be aligned.

// The fields have the names and the meanings of `ib_verbs.h`.
#![allow(missing_docs)]

use core::marker::PhantomData;

use kernel::prelude::*;

use super::kverbs::KernelMr;
use crate::{bindings as c, callback::Arg, Access, KverbsOps, QpToken, Ref};

/// A scatter/gather entry, with the layout of `struct ib_sge`.
#[derive(IntoBytes, zerocopy_derive::Immutable)]
#[repr(C, packed)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

static_assert!(size_of::<Sge>() == size_of::<c::ib_sge>());

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub struct Remote {
    pub addr: u64,
    pub rkey: u32,
}

/// Where a datagram goes (`struct ib_ud_wr`).
pub struct Destination<'a, Ah> {
    pub ah: &'a Ah,
    pub qpn: u32,
    pub qkey: u32,
    /// Only a GSI QP uses this.
    pub pkey_index: u16,
}

/// The fast registration of the pages that an MR has been given (`struct ib_reg_wr`).
pub struct FastRegistration<'a, Mr> {
    pub mr: &'a Mr,
    pub key: u32,
    pub access: Access,
    pub iova: u64,
    pub length: u64,
    pub page_size: u32,
}

/// The opcode of a send WR, with its operands.
pub enum Operation<'a, Ah, Mr> {
    /// A SEND, which has a destination on a UD, an SMI or a GSI QP.
    Send(Option<Destination<'a, Ah>>),
    SendWithInvalidate(u32),
    RdmaWrite(Remote),
    RdmaRead(Remote),
    /// An RDMA READ, after which the MR of its first SGE is invalidated.
    RdmaReadWithInvalidate(Remote),
    CompareSwap {
        at: Remote,
        compare: u64,
        swap: u64,
    },
    FetchAdd {
        at: Remote,
        add: u64,
    },
    LocalInvalidate(u32),
    RegMr(FastRegistration<'a, Mr>),
}

/// A send WR, on a device whose AHs and kernel MRs have these types.
pub struct SendWr<'a, Ah, Mr> {
    pub wr_id: u64,
    pub operation: Operation<'a, Ah, Mr>,
    /// Only a SEND or an RDMA WRITE has immediate data.
    pub immediate: Option<[u8; 4]>,
    pub sg_list: &'a [Sge],
    pub signaled: bool,
    pub solicited: bool,
    pub fence: bool,
}

/// A receive WR.
pub struct RecvWr<'a> {
    pub wr_id: u64,
    pub sg_list: &'a [Sge],
}

/// A client's list of WRs. It remembers the last WR that it gave out, to blame for a failure.
///
/// # Invariants
///
/// `next` is null, or begins a list that is valid for `'a`.
pub(super) struct WrList<'a, W> {
    pub(super) last: *const W,
    next: *const W,
    _list: PhantomData<&'a W>,
}

/// The pointer must be null, or begin a valid list.
impl<W> Arg for WrList<'_, W> {
    type Raw = *const W;

    unsafe fn from_raw(first: *const W) -> Self {
        // INVARIANT: The caller guarantees it for `first`.
        Self {
            last: first,
            next: first,
            _list: PhantomData,
        }
    }
}

impl<W> WrList<'_, W> {
    fn step(&mut self, next_of: fn(&W) -> *const W) -> Option<W> {
        // SAFETY: `next` is valid unless it is null, by the invariant, and a WR is plain data.
        let wr = (!self.next.is_null()).then(|| unsafe { self.next.read_unaligned() })?;
        // INVARIANT: The rest of a valid list is valid.
        self.last = core::mem::replace(&mut self.next, next_of(&wr));
        Some(wr)
    }
}

impl<'a> WrList<'a, c::ib_recv_wr> {
    pub(super) fn recvs(&mut self) -> impl Iterator<Item = RecvWr<'a>> + use<'a, '_> {
        core::iter::from_fn(|| self.step(|wr| wr.next)).map(|wr| RecvWr {
            // SAFETY: Both members of the union are 8 plain bytes.
            wr_id: unsafe { wr.__bindgen_anon_1.wr_id },
            // SAFETY: The WR is valid for `'a` by the invariant, and so are its SGEs.
            sg_list: unsafe { sg_list(wr.sg_list, wr.num_sge) },
        })
    }
}

impl<'a> WrList<'a, c::ib_send_wr> {
    /// # Safety
    ///
    /// The list must be for a QP of `D`, and `is_datagram` must be true of that QP's type.
    pub(super) unsafe fn next_send<D: KverbsOps + 'a>(
        &mut self,
        is_datagram: bool,
    ) -> Option<Result<SendWr<'a, D::Ah, D::KernelMr>>> {
        let wr = self.step(|wr| wr.next)?;
        let has = |flag| wr.send_flags & flag != 0;
        if has(c::IB_SEND_INLINE) {
            return Some(Err(EINVAL));
        }
        // SAFETY: Both members of the union are 4 plain bytes.
        let immediate = unsafe { wr.ex.imm_data };
        let has_immediate =
            [c::IB_WR_SEND_WITH_IMM, c::IB_WR_RDMA_WRITE_WITH_IMM].contains(&wr.opcode);
        // SAFETY: A valid WR for this QP is part of the structure that its opcode calls for.
        let operation = unsafe { operation::<D>(self.last, &wr, is_datagram) };
        Some(operation.map(|operation| SendWr {
            // SAFETY: Both members of the union are 8 plain bytes.
            wr_id: unsafe { wr.__bindgen_anon_1.wr_id },
            immediate: has_immediate.then_some(immediate.to_ne_bytes()),
            sg_list: match operation {
                Operation::LocalInvalidate(_) | Operation::RegMr(_) => &[],
                // SAFETY: The WR is valid for `'a` and moves data, so its SGEs are valid too.
                _ => unsafe { sg_list(wr.sg_list, wr.num_sge) },
            },
            operation,
            signaled: has(c::IB_SEND_SIGNALED),
            solicited: has(c::IB_SEND_SOLICITED),
            fence: has(c::IB_SEND_FENCE),
        }))
    }
}

/// # Safety
///
/// If `count` is positive, `first` must point to that many SGEs for `'a`.
pub(super) unsafe fn sg_list<'a>(first: *const c::ib_sge, count: c_int) -> &'a [Sge] {
    match usize::try_from(count) {
        // SAFETY: There are `count` SGEs, and `Sge` has their layout with no alignment.
        Ok(count @ 1..) => unsafe { core::slice::from_raw_parts(first.cast(), count) },
        _ => &[],
    }
}

/// # Safety
///
/// `whole` must point to `wr`, within the structure that its opcode and `is_datagram` call for. The
/// objects that it names must be null, or objects of `D` that are live for `'a`.
unsafe fn operation<'a, D: KverbsOps + 'a>(
    whole: *const c::ib_send_wr,
    wr: &c::ib_send_wr,
    is_datagram: bool,
) -> Result<Operation<'a, D::Ah, D::KernelMr>> {
    // SAFETY: Both members of the union are 4 plain bytes.
    let invalidate_rkey = unsafe { wr.ex.invalidate_rkey };
    let remote = |addr, rkey| Remote { addr, rkey };
    Ok(match wr.opcode {
        c::IB_WR_SEND | c::IB_WR_SEND_WITH_IMM if is_datagram => {
            // SAFETY: A SEND on a datagram QP is part of an `ib_ud_wr`.
            let ud = unsafe { whole.cast::<c::ib_ud_wr>().read_unaligned() };
            Operation::Send(Some(Destination {
                // SAFETY: The AH is null, or an object of `D` that is live for `'a`.
                ah: unsafe { Ref::<D, _>::new(ud.ah) }?.get(),
                qpn: ud.remote_qpn,
                qkey: ud.remote_qkey,
                pkey_index: ud.pkey_index,
            }))
        }
        c::IB_WR_SEND | c::IB_WR_SEND_WITH_IMM => Operation::Send(None),
        c::IB_WR_SEND_WITH_INV => Operation::SendWithInvalidate(invalidate_rkey),
        c::IB_WR_RDMA_WRITE
        | c::IB_WR_RDMA_WRITE_WITH_IMM
        | c::IB_WR_RDMA_READ
        | c::IB_WR_RDMA_READ_WITH_INV => {
            // SAFETY: A WR with one of these opcodes is part of an `ib_rdma_wr`.
            let rdma = unsafe { whole.cast::<c::ib_rdma_wr>().read_unaligned() };
            match wr.opcode {
                c::IB_WR_RDMA_READ => Operation::RdmaRead(remote(rdma.remote_addr, rdma.rkey)),
                c::IB_WR_RDMA_READ_WITH_INV => {
                    Operation::RdmaReadWithInvalidate(remote(rdma.remote_addr, rdma.rkey))
                }
                _ => Operation::RdmaWrite(remote(rdma.remote_addr, rdma.rkey)),
            }
        }
        c::IB_WR_ATOMIC_CMP_AND_SWP | c::IB_WR_ATOMIC_FETCH_AND_ADD => {
            // SAFETY: A WR with one of these opcodes is part of an `ib_atomic_wr`.
            let atomic = unsafe { whole.cast::<c::ib_atomic_wr>().read_unaligned() };
            let at = remote(atomic.remote_addr, atomic.rkey);
            match wr.opcode {
                c::IB_WR_ATOMIC_CMP_AND_SWP => Operation::CompareSwap {
                    at,
                    compare: atomic.compare_add,
                    swap: atomic.swap,
                },
                _ => Operation::FetchAdd {
                    at,
                    add: atomic.compare_add,
                },
            }
        }
        c::IB_WR_LOCAL_INV => Operation::LocalInvalidate(invalidate_rkey),
        c::IB_WR_REG_MR => {
            // SAFETY: A WR with this opcode is part of an `ib_reg_wr`.
            let reg = unsafe { whole.cast::<c::ib_reg_wr>().read_unaligned() };
            // SAFETY: The MR is null, or an MR of `D` that is live for `'a`. `fast` refuses null
            // before the fields are read, and the client does not map the MR while it posts it.
            Operation::RegMr(unsafe {
                FastRegistration {
                    mr: &KernelMr::fast(reg.mr)?.data,
                    key: reg.key,
                    access: Access::from_c(reg.access)?,
                    iova: (*reg.mr).iova,
                    length: (*reg.mr).length,
                    page_size: (*reg.mr).page_size,
                }
            })
        }
        _ => return Err(EINVAL),
    })
}

/// A work completion (`struct ib_wc`).
pub struct Completion<'a> {
    /// The `wr_id` of a WR that has been posted to the QP or to its SRQ, and has not completed yet.
    pub wr_id: u64,
    pub qp: &'a QpToken,
    /// A value of `enum ib_wc_status`.
    pub status: u8,
    /// A value of `enum ib_wc_opcode`, such as [`Completion::REG_MR`].
    pub opcode: u8,
    pub byte_len: u32,
    pub immediate: Option<[u8; 4]>,
    pub invalidated_rkey: Option<u32>,
    pub has_grh: bool,
    pub vlan_id: Option<u16>,
    pub src_qp: u32,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
    pub pkey_index: u16,
}

impl Completion<'_> {
    /// The opcode of a fast registration. The other opcodes have the values of the user ABI.
    pub const REG_MR: u8 = c::IB_WC_REG_MR as u8;

    pub(super) fn to_c(&self, qp: *mut c::ib_qp) -> c::ib_wc {
        let flag = |present: bool, flag: u32| if present { flag as c_int } else { 0 };
        let mut wc = c::ib_wc {
            status: self.status.into(),
            opcode: self.opcode.into(),
            byte_len: self.byte_len,
            qp,
            src_qp: self.src_qp,
            slid: self.slid.into(),
            wc_flags: flag(self.immediate.is_some(), c::IB_WC_WITH_IMM)
                | flag(self.invalidated_rkey.is_some(), c::IB_WC_WITH_INVALIDATE)
                | flag(self.has_grh, c::IB_WC_GRH)
                | flag(self.vlan_id.is_some(), c::IB_WC_WITH_VLAN),
            vlan_id: self.vlan_id.unwrap_or(0),
            pkey_index: self.pkey_index,
            sl: self.sl,
            dlid_path_bits: self.dlid_path_bits,
            ..Default::default()
        };
        wc.__bindgen_anon_1.wr_id = self.wr_id;
        let immediate = self.immediate.map(u32::from_ne_bytes);
        wc.ex.invalidate_rkey = immediate.or(self.invalidated_rkey).unwrap_or(0);
        wc
    }
}
