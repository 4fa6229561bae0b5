// SPDX-License-Identifier: GPL-2.0

//! Shared receive queues.

use kernel::{error::VTABLE_DEFAULT_ERROR, prelude::*};

use super::wr::WrList;
use crate::{
    attr::attributes,
    bindings as c,
    callback::{Callback, Out},
    events::Target,
    object::{destroy, kind, New, Slot},
    CqOps, Ops, PdOps, RecvWr, Ref, UcontextRef, Udata, XrcdRef,
};

attributes! {
    /// The size and the limit of an SRQ (`struct ib_srq_attr`).
    #[allow(missing_docs)]
    SrqAttr => ib_srq_attr {}
    copied { max_wr max_sge srq_limit: u32, }
}

/// The type of an SRQ, with the objects that the type needs.
pub enum SrqType<'a, D: SrqOps> {
    /// Each receive completes to the CQ of the QP that has used it.
    Basic,
    /// The SRQ is in an XRC domain, and has a CQ of its own.
    Xrc(XrcdRef<'a, D>, &'a D::Cq),
    /// The SRQ has a CQ of its own, and a list of up to this many tags.
    TagMatching(UcontextRef<'a, D>, &'a D::Cq, u32),
}

/// An SRQ that has just been created.
pub struct NewSrq<T> {
    /// The driver's value.
    pub srq: T,
    /// The number by which [`Events`](crate::Events) and XRC peers find the SRQ.
    pub srqn: u32,
    /// The actual size.
    pub attr: SrqAttr,
}

/// The verbs for SRQs. Without `udata`, the caller is a kernel client.
#[vtable]
pub trait SrqOps: PdOps + CqOps {
    /// A shared receive queue.
    type Srq: Send + Sync;

    /// Creates an SRQ of at least the size in `attr`.
    fn create_srq(
        &self,
        pd: &Self::Pd,
        kind: SrqType<'_, Self>,
        attr: SrqAttr,
        udata: Option<&Udata<'_, Self>>,
    ) -> Result<NewSrq<Self::Srq>>;

    /// Changes what is given, or on failure nothing.
    fn modify_srq(
        &self,
        _srq: &Self::Srq,
        _max_wr: Option<u32>,
        _limit: Option<u32>,
        _udata: Option<&Udata<'_, Self>>,
    ) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Returns the current attributes.
    fn query_srq(&self, _srq: &Self::Srq) -> Result<SrqAttr> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Posts for a kernel client, and stops at the first failure. Must not sleep.
    fn post_srq_recv<'a>(&self, _: &Self::Srq, _: impl Iterator<Item = RecvWr<'a>>) -> Result {
        Err(EOPNOTSUPP)
    }
}

kind!(ib_srq, SrqOps::Srq, ());

/// A reference to an [`SrqOps::Srq`].
pub type SrqRef<'a, D> = Ref<'a, D, c::ib_srq>;

impl<D: SrqOps> Ops<D> {
    /// Adds [`SrqOps`].
    pub fn srq(&mut self) -> &mut Self {
        self.table.size_ib_srq = size_of::<Slot<D, c::ib_srq>>();
        // SAFETY: `ib_core` passes a new SRQ to the create verb and a live one to the others, with
        // its caller's attributes, WRs and `udata`. It does not use an SRQ that it has destroyed.
        unsafe {
            self.table.create_srq = Self::create_srq.to_c();
            self.table.modify_srq = Self::modify_srq.to_c_if(D::HAS_MODIFY_SRQ);
            self.table.query_srq = Self::query_srq.to_c_if(D::HAS_QUERY_SRQ);
            self.table.destroy_srq = destroy::<D, c::ib_srq>.to_c();
            // `ib_post_srq_recv` calls this without a check.
            self.table.post_srq_recv = Self::post_srq_recv.to_c();
        }
        self
    }

    fn create_srq(
        mut srq: New<'_, D, c::ib_srq>,
        init: &mut c::ib_srq_init_attr,
        udata: Option<Udata<'_, D>>,
    ) -> Result {
        // SAFETY: `ib_core` has set the PD of the new SRQ to a live one of the same device.
        let pd = unsafe { Ref::<D, _>::new(srq.core().pd) }?;
        let extension = &init.ext.__bindgen_anon_1;
        // SAFETY: The type selects the union's member, whose objects `ib_core` keeps live during
        // the verb. A process creates an SRQ only through a live ucontext of the same device.
        let kind = unsafe {
            let cq = || Ref::<D, _>::new(init.ext.cq).map(|cq| cq.get());
            match (init.srq_type, &udata) {
                (c::IB_SRQT_BASIC, _) => SrqType::Basic,
                (c::IB_SRQT_XRC, _) => SrqType::Xrc(Ref::new(extension.xrc.xrcd)?, cq()?),
                (c::IB_SRQT_TM, Some(udata)) => {
                    let tags = extension.tag_matching.max_num_tags;
                    SrqType::TagMatching(Ref::new(udata.ucontext())?, cq()?, tags)
                }
                _ => return Err(EOPNOTSUPP),
            }
        };
        let attr = SrqAttr {
            max_wr: init.attr.max_wr,
            max_sge: init.attr.max_sge,
            srq_limit: init.attr.srq_limit,
        };
        let new = pd.device().create_srq(&pd, kind, attr, udata.as_ref())?;
        init.attr = new.attr.copied_to_c();
        srq.core().ext.__bindgen_anon_1.xrc.srq_num = new.srqn;
        // SAFETY: This verb returns the result, and the target is an SRQ.
        unsafe { srq.init_with_events((), new.srq, Target::Srq(new.srqn), None) }
    }

    /// `ib_core` leaves a field of `attr` uninitialized, so that cannot be a reference.
    fn modify_srq(
        srq: SrqRef<'_, D>,
        attr: Out<'_, c::ib_srq_attr>,
        mask: c::ib_srq_attr_mask,
        udata: Option<Udata<'_, D>>,
    ) -> Result {
        if mask & !(c::IB_SRQ_MAX_WR | c::IB_SRQ_LIMIT) != 0 {
            return Err(EINVAL);
        }
        let attr = attr.0.as_ptr();
        // SAFETY: The caller has initialized each field that the mask names.
        let max_wr = (mask & c::IB_SRQ_MAX_WR != 0).then(|| unsafe { (*attr).max_wr });
        // SAFETY: The caller has initialized each field that the mask names.
        let limit = (mask & c::IB_SRQ_LIMIT != 0).then(|| unsafe { (*attr).srq_limit });
        srq.device().modify_srq(&srq, max_wr, limit, udata.as_ref())
    }

    fn query_srq(srq: SrqRef<'_, D>, out: Out<'_, c::ib_srq_attr>) -> Result {
        out.write(srq.device().query_srq(&srq)?.copied_to_c());
        Ok(())
    }

    fn post_srq_recv(
        srq: SrqRef<'_, D>,
        mut list: WrList<'_, c::ib_recv_wr>,
        bad: Out<'_, *const c::ib_recv_wr>,
    ) -> Result {
        let outcome = srq.device().post_srq_recv(&srq, list.recvs());
        outcome.inspect_err(|_| bad.write(list.last))
    }
}
