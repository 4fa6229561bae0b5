// SPDX-License-Identifier: GPL-2.0

//! Work requests and completions of the kernel's own clients.
//!
//! iSER keeps requests and their lists in packed structures, so none is taken to be aligned.

use core::{
    marker::PhantomData,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use kernel::{prelude::*, sync::atomic::Atomic};

use super::{bindings as c, object::Object, Access, Device, PathAttr};

/// What an address handle holds: a path, and the port that it begins at.
pub(super) type AhData = (PathAttr, u8);

/// The allocation of an address handle, which ib_core makes zeroed.
#[repr(C)]
pub(super) struct Ah {
    object: Object<c::ib_ah, AhData>,
    /// A request has named it.
    was_used: AtomicBool,
}

/// An entry of a gather or scatter list, laid out as `struct ib_sge`.
#[derive(zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C, packed)]
pub(crate) struct Sge {
    pub(crate) address: u64,
    pub(crate) length: u32,
    pub(crate) key: u32,
}

const _: () = assert!(size_of::<Sge>() == size_of::<c::ib_sge>());

/// A place in a peer's memory.
#[derive(Clone, Copy)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

/// Where a datagram goes.
pub(crate) struct Destination {
    pub(crate) path: PathAttr,
    pub(crate) qp: u32,
    pub(crate) qkey: u32,
    /// Only for QP1.
    pub(crate) pkey_index: u16,
    /// No earlier request has named its address handle.
    pub(crate) is_first_use: bool,
}

/// What a fast region has been mapped to.
pub(crate) struct Registration<'a, D: Device> {
    pub(crate) region: &'a D::KernelMr,
    pub(crate) key: u32,
    pub(crate) access: Access,
    pub(crate) iova: u64,
    pub(crate) length: u64,
    pub(crate) page_size: u32,
}

pub(crate) enum Operation<'a, D: Device> {
    Send {
        to: Option<Destination>,
        immediate: Option<[u8; 4]>,
    },
    SendInvalidate(u32),
    Write {
        to: Remote,
        immediate: Option<[u8; 4]>,
    },
    Read(Remote),
    CompareSwap {
        at: Remote,
        compare: u64,
        swap: u64,
    },
    FetchAdd {
        at: Remote,
        add: u64,
    },
    Invalidate(u32),
    Register(Registration<'a, D>),
}

pub(crate) struct SendWr<'a, D: Device> {
    pub(crate) id: u64,
    pub(crate) operation: Operation<'a, D>,
    pub(crate) list: &'a [Sge],
    pub(crate) signalled: bool,
    pub(crate) solicited: bool,
    pub(crate) fence: bool,
}

pub(crate) struct RecvWr<'a> {
    pub(crate) id: u64,
    pub(crate) list: &'a [Sge],
}

/// A client's list of requests. It remembers the last that it gave out, to blame for a failure.
///
/// # Invariants
///
/// `next` is null, or begins a list that is valid for `'a`.
pub(super) struct WrList<'a, W> {
    pub(super) blamed: *const W,
    next: *const W,
    _list: PhantomData<&'a W>,
}

impl<'a, W> WrList<'a, W> {
    /// # Safety
    ///
    /// `first` must be as ib_core passes it to a post verb that runs for `'a`.
    pub(super) unsafe fn new(first: *const W) -> Self {
        // INVARIANT: The caller's promise.
        Self {
            blamed: first,
            next: first,
            _list: PhantomData,
        }
    }

    fn step(&mut self, next_of: fn(&W) -> *const W) -> Option<(*const W, W)> {
        // SAFETY: The invariant. A request is plain data.
        let wr = (!self.next.is_null()).then(|| unsafe { self.next.read_unaligned() })?;
        (self.blamed, self.next) = (self.next, next_of(&wr));
        Some((self.blamed, wr))
    }
}

impl<'a> WrList<'a, c::ib_recv_wr> {
    pub(super) fn next_recv(&mut self) -> Option<RecvWr<'a>> {
        let (_, wr) = self.step(|wr| wr.next)?;
        // SAFETY: The request is valid, and both members of its union are 8 plain bytes.
        Some(unsafe {
            RecvWr {
                id: wr.__bindgen_anon_1.wr_id,
                list: list(wr.sg_list, wr.num_sge),
            }
        })
    }
}

impl<'a> WrList<'a, c::ib_send_wr> {
    /// # Safety
    ///
    /// The list must be for a QP of `D`, and `is_datagram` must say whether that sends datagrams.
    pub(super) unsafe fn next_send<D: Device>(
        &mut self,
        is_datagram: bool,
    ) -> Option<Result<SendWr<'a, D>>> {
        let (whole, wr) = self.step(|wr| wr.next)?;
        let has = |flag| wr.send_flags & flag != 0;
        if has(c::IB_SEND_INLINE) {
            return Some(Err(EINVAL));
        }
        // SAFETY: The caller's promise.
        let operation = unsafe { operation(whole, is_datagram) };
        Some(operation.map(|operation| SendWr {
            // SAFETY: Both members of the union are a word that only the caller reads.
            id: unsafe { wr.__bindgen_anon_1.wr_id },
            list: match operation {
                Operation::Invalidate(_) | Operation::Register(_) => &[],
                // SAFETY: By the caller's promise a request with data has a valid list.
                _ => unsafe { list(wr.sg_list, wr.num_sge) },
            },
            operation,
            signalled: has(c::IB_SEND_SIGNALED),
            solicited: has(c::IB_SEND_SOLICITED),
            fence: has(c::IB_SEND_FENCE),
        }))
    }
}

/// # Safety
///
/// If `count` is positive, `first` must point to that many entries for `'a`.
unsafe fn list<'a>(first: *const c::ib_sge, count: c_int) -> &'a [Sge] {
    match usize::try_from(count) {
        // SAFETY: The caller's promise. The two types have one layout.
        Ok(count @ 1..) => unsafe { core::slice::from_raw_parts(first.cast(), count) },
        _ => &[],
    }
}

/// # Safety
///
/// `wr` must begin the larger request that its opcode and `is_datagram` call for, and that and the
/// objects that it names must be `D`'s and valid for `'a`.
unsafe fn operation<'a, D: Device>(
    wr: *const c::ib_send_wr,
    is_datagram: bool,
) -> Result<Operation<'a, D>> {
    // SAFETY: The caller's promise. Both members of `ex` are 4 plain bytes.
    unsafe {
        let start = wr.read_unaligned();
        let (opcode, extra) = (start.opcode, start.ex.invalidate_rkey);
        let immediate = matches!(
            opcode,
            c::IB_WR_SEND_WITH_IMM | c::IB_WR_RDMA_WRITE_WITH_IMM
        )
        .then_some(extra.to_ne_bytes());
        let remote = || {
            let wr = wr.cast::<c::ib_rdma_wr>().read_unaligned();
            Remote {
                address: wr.remote_addr,
                key: wr.rkey,
            }
        };
        Ok(match opcode {
            c::IB_WR_SEND | c::IB_WR_SEND_WITH_IMM if is_datagram => {
                let wr = wr.cast::<c::ib_ud_wr>().read_unaligned();
                let &(path, _): &AhData = Object::try_get(wr.ah).ok_or(EINVAL)?;
                let was_used = &(*wr.ah.cast::<Ah>()).was_used;
                let to = Destination {
                    is_first_use: !was_used.load(Relaxed) && !was_used.swap(true, Relaxed),
                    path,
                    qp: wr.remote_qpn,
                    qkey: wr.remote_qkey,
                    pkey_index: wr.pkey_index,
                };
                Operation::Send {
                    to: Some(to),
                    immediate,
                }
            }
            c::IB_WR_SEND | c::IB_WR_SEND_WITH_IMM => Operation::Send {
                to: None,
                immediate,
            },
            c::IB_WR_SEND_WITH_INV => Operation::SendInvalidate(extra),
            c::IB_WR_RDMA_WRITE | c::IB_WR_RDMA_WRITE_WITH_IMM => Operation::Write {
                to: remote(),
                immediate,
            },
            c::IB_WR_RDMA_READ => Operation::Read(remote()),
            c::IB_WR_ATOMIC_CMP_AND_SWP | c::IB_WR_ATOMIC_FETCH_AND_ADD => {
                let wr = wr.cast::<c::ib_atomic_wr>().read_unaligned();
                let at = Remote {
                    address: wr.remote_addr,
                    key: wr.rkey,
                };
                match opcode {
                    c::IB_WR_ATOMIC_CMP_AND_SWP => Operation::CompareSwap {
                        at,
                        compare: wr.compare_add,
                        swap: wr.swap,
                    },
                    _ => Operation::FetchAdd {
                        at,
                        add: wr.compare_add,
                    },
                }
            }
            c::IB_WR_LOCAL_INV => Operation::Invalidate(extra),
            c::IB_WR_REG_MR => {
                let c::ib_reg_wr {
                    mr, key, access, ..
                } = wr.cast::<c::ib_reg_wr>().read_unaligned();
                if mr.is_null() || (*mr).type_ != c::IB_MR_TYPE_MEM_REG {
                    return Err(EINVAL);
                }
                let (iova, length, page_size) = ((*mr).iova, (*mr).length, (*mr).page_size);
                Operation::Register(Registration {
                    region: &Object::<_, KernelRegion<_>>::get(mr).region,
                    key,
                    access: Access::from_c(access)?,
                    iova,
                    length,
                    page_size,
                })
            }
            _ => return Err(EINVAL),
        })
    }
}

/// Names a QP in its completions. Those must be gone from its CQs once the QP has been dropped.
#[derive(Clone, Copy)]
pub(crate) struct QpToken(pub(super) usize);

/// A completion. The status and the opcode have the values of libibverbs', which lacks only 7 for
/// a registration.
pub(crate) struct Completion {
    pub(crate) id: u64,
    pub(crate) qp: QpToken,
    pub(crate) status: u8,
    pub(crate) opcode: u8,
    pub(crate) length: u32,
    /// Immediate data, or the key that has been invalidated.
    pub(crate) extra: [u8; 4],
    pub(crate) has_immediate: bool,
    pub(crate) has_invalidated: bool,
    pub(crate) has_grh: bool,
    pub(crate) vlan: Option<u16>,
    pub(crate) source_qp: u32,
    pub(crate) source_lid: u16,
    pub(crate) service_level: u8,
    pub(crate) path_bits: u8,
    pub(crate) pkey_index: u16,
}

impl Completion {
    pub(super) fn to_c(&self) -> c::ib_wc {
        const REGISTER: u8 = 7;
        let flag = |present: bool, flag: u32| if present { flag as c_int } else { 0 };
        let mut wc = c::ib_wc {
            status: self.status.into(),
            opcode: if self.opcode == REGISTER {
                c::IB_WC_REG_MR
            } else {
                self.opcode.into()
            },
            byte_len: self.length,
            qp: core::ptr::with_exposed_provenance_mut(self.qp.0),
            src_qp: self.source_qp,
            slid: self.source_lid.into(),
            wc_flags: flag(self.has_immediate, c::IB_WC_WITH_IMM)
                | flag(self.has_invalidated, c::IB_WC_WITH_INVALIDATE)
                | flag(self.has_grh, c::IB_WC_GRH)
                | flag(self.vlan.is_some(), c::IB_WC_WITH_VLAN),
            vlan_id: self.vlan.unwrap_or(0),
            pkey_index: self.pkey_index,
            sl: self.service_level,
            dlid_path_bits: self.path_bits,
            ..Default::default()
        };
        wc.__bindgen_anon_1.wr_id = self.id;
        wc.ex.invalidate_rkey = u32::from_ne_bytes(self.extra);
        wc
    }
}

/// What lies behind a region of the kernel's.
pub(super) struct KernelRegion<R> {
    pub(super) region: R,
    /// The pages set so far by the `map_mr_sg` that is running.
    pub(super) pages: Atomic<usize>,
}
