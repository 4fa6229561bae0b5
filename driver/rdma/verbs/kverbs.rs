// SPDX-License-Identifier: GPL-2.0

//! The verbs that only kernel clients use: posting, polling and their own MRs.

use kernel::{
    bindings::scatterlist,
    error::VTABLE_DEFAULT_ERROR,
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

use super::{
    cq::CqRef,
    mr::{allocate, dereg_mr, free, MrHeader},
    pd::PdRef,
    qp::QpRef,
    wr::WrList,
};
use crate::{
    bindings as c,
    callback::{Arg, Callback, Out, Return},
    object::{New, Object},
    Access, AhOps, Completion, CqInit, Keyed, NewCq, Ops, QpOps, QpType, RecvWr, SendWr,
};

/// The verbs for kernel clients. `ib_core` offers a device to those only if it has these and
/// [`MrOps`](crate::MrOps).
#[vtable]
pub trait KverbsOps: QpOps + AhOps {
    /// An MR of a kernel client, whose addresses are DMA addresses.
    type KernelMr: Send + Sync;

    /// Creates a CQ.
    fn create_cq(&self, init: CqInit) -> Result<NewCq<Self::Cq>>;

    /// Hands up to `most` completions to `report`. Must not sleep.
    fn poll_cq(&self, cq: &Self::Cq, most: usize, report: impl FnMut(Completion<'_>)) -> Result;

    /// Arms a CQ, and returns whether it may hold CQEs that will bring no event. Must not sleep.
    fn req_notify_cq(&self, cq: &Self::Cq, solicited_only: bool) -> Result<bool>;

    /// Posts send WRs, and stops at the first failure. Must not sleep.
    fn post_send<'a>(
        &'a self,
        qp: &Self::Qp,
        wrs: impl Iterator<Item = Result<SendWr<'a, Self::Ah, Self::KernelMr>>>,
    ) -> Result;

    /// Posts receive WRs, and stops at the first failure. Must not sleep.
    fn post_recv<'a>(&self, qp: &Self::Qp, wrs: impl Iterator<Item = RecvWr<'a>>) -> Result;

    /// Registers an MR of all memory.
    fn get_dma_mr(&self, pd: &Self::Pd, access: Access) -> Result<Keyed<Self::KernelMr>>;

    /// Allocates a fast-registration MR, for up to `pages` pages at a time.
    fn alloc_mr(&self, _pd: &Self::Pd, _pages: u32) -> Result<Keyed<Self::KernelMr>> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Sets a page for an MR's next fast registration, or fails if there is no room. Must not
    /// sleep. A driver with `alloc_mr` must implement this.
    fn set_page(_mr: &Self::KernelMr, _index: usize, _address: u64) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

/// What lies behind the header of a kernel client's MR.
pub(super) struct KernelMr<T> {
    pub(super) data: T,
    /// The pages that the running `map_mr_sg` has set so far.
    pages: Atomic<usize>,
}

impl<T> KernelMr<T> {
    /// Fails unless the MR is a fast-registration MR.
    ///
    /// # Safety
    ///
    /// `mr` must be null, or live for `'a` on a device whose [`KverbsOps::KernelMr`] is `T`.
    pub(super) unsafe fn fast<'a>(mr: *mut c::ib_mr) -> Result<&'a Self> {
        // SAFETY: An MR that is not null is live, and its type does not change.
        if mr.is_null() || unsafe { (*mr).type_ } != c::IB_MR_TYPE_MEM_REG {
            return Err(EINVAL);
        }
        // SAFETY: Only `alloc_mr` makes an MR of this type, and puts a `Self` behind its header.
        Ok(unsafe { Object::<MrHeader, _>::get(mr.cast()) })
    }

    fn allocate(new: Keyed<T>, kind: c::ib_mr_type) -> Result<*mut c::ib_mr> {
        let Keyed { object, lkey, rkey } = new;
        let object = Self {
            data: object,
            pages: Atomic::new(0),
        };
        // SAFETY: `free` accepts an MR whose data is a `Self`.
        unsafe { allocate(Keyed { object, lkey, rkey }, kind, free::<Self>) }
    }
}

impl<D: KverbsOps> Ops<D> {
    /// Adds [`KverbsOps`], and the verbs for PDs, AHs, CQs and QPs that they rest on.
    pub fn kverbs(&mut self) -> &mut Self {
        // SAFETY: `ib_core` passes a new CQ to the create verb and live objects to the others, with
        // the attributes and the WRs of its caller.
        unsafe {
            self.table.create_cq = Self::create_cq.to_c();
            self.table.req_notify_cq = Self::req_notify_cq.to_c();
            self.table.post_send = Self::post_send.to_c();
            self.table.post_recv = Self::post_recv.to_c();
            self.table.get_dma_mr = Self::get_dma_mr.to_c();
            self.table.alloc_mr = Self::alloc_mr.to_c_if(D::HAS_ALLOC_MR);
        }
        self.table.poll_cq = Some(Self::poll_cq);
        self.table.map_mr_sg = D::HAS_ALLOC_MR.then_some(Self::map_mr_sg);
        self.table.dereg_mr = Some(dereg_mr);
        self.pd().ah().cq().qp()
    }

    fn create_cq(
        cq: New<'_, D, c::ib_cq>,
        attr: &c::ib_cq_init_attr,
        bundle: *mut c::uverbs_attr_bundle,
    ) -> Result {
        // `ib_core` also calls this for a process, if the driver lacks `create_user_cq`.
        if !bundle.is_null() {
            return Err(EOPNOTSUPP);
        }
        let new = cq.shared().device.create_cq(CqInit::from_c(attr)?)?;
        // SAFETY: This verb returns the result.
        unsafe { Self::finish_cq(cq, new) }
    }

    fn req_notify_cq(cq: CqRef<'_, D>, flags: c::ib_cq_notify_flags) -> Result<c_int> {
        let solicited_only = flags & c::IB_CQ_SOLICITED_MASK == c::IB_CQ_SOLICITED;
        let is_waiting = cq.device().req_notify_cq(&cq, solicited_only)?;
        Ok((is_waiting && flags & c::IB_CQ_REPORT_MISSED_EVENTS != 0).into())
    }

    fn post_send<'a>(
        qp: QpRef<'a, D>,
        mut list: WrList<'a, c::ib_send_wr>,
        bad: Out<'_, *const c::ib_send_wr>,
    ) -> Result {
        let is_datagram = matches!(qp.state().init.kind, QpType::Ud | QpType::Smi | QpType::Gsi);
        // SAFETY: The list is one for this QP of `D`, whose type has given `is_datagram`.
        let wrs = core::iter::from_fn(|| unsafe { list.next_send::<D>(is_datagram) });
        let outcome = qp.device().post_send(&qp, wrs);
        outcome.inspect_err(|_| bad.write(list.last))
    }

    fn post_recv(
        qp: QpRef<'_, D>,
        mut list: WrList<'_, c::ib_recv_wr>,
        bad: Out<'_, *const c::ib_recv_wr>,
    ) -> Result {
        let outcome = qp.device().post_recv(&qp, list.recvs());
        outcome.inspect_err(|_| bad.write(list.last))
    }

    fn get_dma_mr(pd: PdRef<'_, D>, access: c_int) -> Result<*mut c::ib_mr> {
        let new = pd.device().get_dma_mr(&pd, Access::from_c(access)?)?;
        KernelMr::allocate(new, c::IB_MR_TYPE_DMA)
    }

    fn alloc_mr(pd: PdRef<'_, D>, kind: c::ib_mr_type, pages: u32) -> Result<*mut c::ib_mr> {
        if kind != c::IB_MR_TYPE_MEM_REG {
            return Err(EINVAL);
        }
        KernelMr::allocate(pd.device().alloc_mr(&pd, pages)?, kind)
    }

    /// # Safety
    ///
    /// `raw` must be a live CQ of `D`, and `wcs` writable for `most` entries.
    unsafe extern "C" fn poll_cq(raw: *mut c::ib_cq, most: c_int, wcs: *mut c::ib_wc) -> c_int {
        // SAFETY: `raw` is a live object of `D`.
        let cq = unsafe { CqRef::<D>::from_raw(raw) };
        let most = most.try_into().unwrap_or(0);
        let mut taken = 0;
        let outcome = cq.device().poll_cq(&cq, most, |completion| {
            if let Some(qp) = completion.qp.resolve(raw).filter(|_| taken < most) {
                // SAFETY: `taken` is below `most`, so the entry is writable.
                unsafe { wcs.add(taken).write(completion.to_c(qp)) };
                taken += 1;
            }
        });
        // The client must get the completions that have been taken, even if the driver then fails.
        match outcome {
            Err(error) if taken == 0 => error.to_errno(),
            _ => taken as c_int,
        }
    }

    /// # Safety
    ///
    /// `mr` must be a live MR of `D`, and the rest valid arguments of `ib_sg_to_pages`.
    unsafe extern "C" fn map_mr_sg(
        mr: *mut c::ib_mr,
        list: *mut scatterlist,
        entries: c_int,
        offset: *mut c_uint,
    ) -> c_int {
        // SAFETY: `mr` is a live MR of `D`.
        match unsafe { KernelMr::<D::KernelMr>::fast(mr) } {
            Ok(fast) => fast.pages.store(0, Relaxed),
            Err(error) => return error.to_errno(),
        }
        // SAFETY: The arguments are valid, and the function passes this MR to `set_page`.
        unsafe { c::ib_sg_to_pages(mr, list, entries, offset, Some(Self::set_page)) }
    }

    /// # Safety
    ///
    /// `mr` must be a live MR of `D`.
    unsafe extern "C" fn set_page(mr: *mut c::ib_mr, address: u64) -> c_int {
        // SAFETY: `mr` is a live MR of `D`.
        let mr = unsafe { KernelMr::fast(mr) };
        mr.and_then(|mr| D::set_page(&mr.data, mr.pages.fetch_add(1, Relaxed), address))
            .into_raw()
    }
}
