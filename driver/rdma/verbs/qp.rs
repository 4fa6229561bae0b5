// SPDX-License-Identifier: GPL-2.0

//! Queue pairs.

use kernel::{
    error::VTABLE_DEFAULT_ERROR,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

use super::qp_hold::Holds;
use crate::{
    bindings as c,
    callback::{Callback, In, Out},
    events::Target,
    object::{kind, Dying, New, Slot},
    CqOps, Ops, PdOps, Protocol, QpAttr, QpCapacity, QpInit, QpType, Ref, SrqRef, UcontextRef,
    Udata, XrcdRef,
};

/// The objects that a QP with work queues is made from.
#[allow(missing_docs)]
pub struct QpParents<'a, D: QpOps> {
    pub pd: &'a D::Pd,
    pub send_cq: &'a D::Cq,
    pub recv_cq: Option<&'a D::Cq>,
    pub srq: Option<SrqRef<'a, D>>,
}

/// Who posts to a QP.
pub enum QpOwner<'a, D> {
    /// A process posts, through the provider.
    User(UcontextRef<'a, D>, &'a Udata<'a, D>),
    /// A kernel client posts, and each of its completions needs the token.
    Kernel(QpToken),
}

/// Names a kernel client's QP in a [`Completion`](crate::Completion).
///
/// The token is revoked when the QP is destroyed. A completion is discarded if its token has been
/// revoked, or if it is reported to a CQ that the QP does not use.
pub struct QpToken {
    /// The QP, or null once the token has been revoked.
    qp: Arc<Atomic<*mut c::ib_qp>>,
    /// The addresses of the QP's two CQs.
    cqs: [usize; 2],
}

impl QpToken {
    /// Returns the QP, if it still exists and completes to `cq`.
    pub(super) fn resolve(&self, cq: *mut c::ib_cq) -> Option<*mut c::ib_qp> {
        let qp = self.qp.load(Relaxed);
        (!qp.is_null() && self.cqs.contains(&cq.addr())).then_some(qp)
    }
}

/// Revokes a [`QpToken`] when it is dropped.
struct Revoker(Arc<Atomic<*mut c::ib_qp>>);

impl Drop for Revoker {
    fn drop(&mut self) {
        self.0.store(core::ptr::null_mut(), Relaxed);
    }
}

/// A QP that has just been created.
pub struct NewQp<T> {
    /// The driver's value.
    pub qp: T,
    /// The number by which [`Events`](crate::Events) finds the QP until it is destroyed. Peers use
    /// it too, except for an SMI or a GSI QP.
    pub qpn: u32,
    /// What the work queues hold, which is at least what was asked for.
    pub capacity: QpCapacity,
}

/// The verbs for QPs. Kernel clients post through [`KverbsOps`](crate::KverbsOps).
#[vtable]
pub trait QpOps: PdOps + CqOps {
    /// A queue pair.
    type Qp: Send + Sync;

    /// Creates a QP of any type but [`QpType::XrcTarget`].
    fn create_qp(
        &self,
        parents: QpParents<'_, Self>,
        owner: QpOwner<'_, Self>,
        init: QpInit,
    ) -> Result<NewQp<Self::Qp>>;

    /// Creates an XRC target QP, which has no work queues and which processes share.
    fn create_xrc_target(&self, _: XrcdRef<'_, Self>, _: QpInit) -> Result<NewQp<Self::Qp>> {
        Err(EOPNOTSUPP)
    }

    /// Sets the attributes that are present. Except on iWARP, `ib_modify_qp_is_ok` has accepted them.
    fn modify_qp(&self, qp: &Self::Qp, change: &QpAttr, udata: Option<&Udata<'_, Self>>) -> Result;

    /// Returns the current attributes.
    fn query_qp(&self, qp: &Self::Qp) -> Result<QpAttr>;

    /// Attaches the QP to a multicast group.
    fn attach_mcast(&self, _qp: &Self::Qp, _gid: [u8; 16], _lid: u16) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Detaches the QP from a multicast group. It must be implemented if `attach_mcast` is.
    fn detach_mcast(&self, _qp: &Self::Qp, _gid: [u8; 16], _lid: u16) -> Result {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

mod private {
    /// What this crate keeps for a QP.
    pub struct State {
        pub(crate) init: crate::QpInit,
        pub(super) _revoker: Option<super::Revoker>,
        /// Only an iWARP QP can be held.
        pub(crate) holds: Option<super::Arc<super::Holds>>,
    }
}

kind!(ib_qp, QpOps::Qp, private::State);

pub(super) type QpRef<'a, D> = Ref<'a, D, c::ib_qp>;

impl<D: QpOps> Ops<D> {
    /// Adds [`QpOps`].
    pub fn qp(&mut self) -> &mut Self {
        self.table.size_ib_qp = size_of::<Slot<D, c::ib_qp>>();
        // SAFETY: `ib_core` passes a new QP to the create verb and a live one to the others, with
        // its caller's attributes and `udata`. It does not use a QP that it has destroyed.
        unsafe {
            self.table.create_qp = Self::create_qp.to_c();
            self.table.modify_qp = Self::modify_qp.to_c();
            self.table.query_qp = Self::query_qp.to_c();
            self.table.destroy_qp = Self::destroy_qp.to_c();
            self.table.attach_mcast = Self::attach_mcast.to_c_if(D::HAS_ATTACH_MCAST);
            self.table.detach_mcast = Self::detach_mcast.to_c_if(D::HAS_ATTACH_MCAST);
        }
        self
    }

    fn create_qp(
        mut qp: New<'_, D, c::ib_qp>,
        attr: &mut c::ib_qp_init_attr,
        udata: Option<Udata<'_, D>>,
    ) -> Result {
        let device = &qp.shared().device;
        let mut init = QpInit::from_c(attr)?;
        let mut _revoker = None;
        let is_iwarp = qp.shared().attr.protocol == Protocol::Iwarp;
        let holds = is_iwarp.then(Holds::new).transpose()?;
        let new = if init.kind == QpType::XrcTarget {
            crate::no_udata_io(udata.as_ref())?;
            // SAFETY: `ib_core` keeps the objects that the attributes name live during the verb.
            let xrcd = unsafe { Ref::new(attr.xrcd) }?;
            device.create_xrc_target(xrcd, init)?
        } else {
            let owner = match &udata {
                // SAFETY: A process creates a QP only through a live ucontext of the same device.
                Some(udata) => QpOwner::User(unsafe { Ref::new(udata.ucontext()) }?, udata),
                None => {
                    let qp = Arc::new(Atomic::new(qp.as_ptr()), GFP_KERNEL)?;
                    let cqs = [attr.send_cq.addr(), attr.recv_cq.addr()];
                    _revoker = Some(Revoker(qp.clone()));
                    QpOwner::Kernel(QpToken { qp, cqs })
                }
            };
            // SAFETY: Each of these is null or an object of the QP's device, which `ib_core` keeps
            // live during the verb.
            let parents = unsafe {
                QpParents {
                    pd: Ref::<D, _>::new(qp.core().pd)?.get(),
                    send_cq: Ref::<D, _>::new(attr.send_cq)?.get(),
                    recv_cq: Ref::<D, _>::new(attr.recv_cq).ok().map(|cq| cq.get()),
                    srq: Ref::new(attr.srq).ok(),
                }
            };
            device.create_qp(parents, owner, init)?
        };
        init.capacity = new.capacity;
        attr.cap = c::ib_qp_cap {
            max_rdma_ctxs: attr.cap.max_rdma_ctxs,
            ..new.capacity.copied_to_c()
        };
        qp.core().qp_num = match init.kind {
            QpType::Smi => 0,
            QpType::Gsi => 1,
            _ => new.qpn,
        };
        let state = private::State {
            init,
            _revoker,
            holds,
        };
        // SAFETY: This verb returns the result, and the target is a QP.
        unsafe { qp.init_with_events(state, new.qp, Target::Qp(new.qpn), None) }
    }

    fn destroy_qp(qp: Dying<'_, D, c::ib_qp>, _: *mut c::ib_udata) -> Result {
        let qp = &qp.0;
        if let Some(holds) = &qp.state().holds {
            qp.remove_from_events();
            holds.wait(|| _ = qp.device().modify_qp(qp, &QpAttr::to_error(), None));
        }
        Ok(())
    }

    fn modify_qp(
        qp: QpRef<'_, D>,
        attr: In<'_, c::ib_qp_attr>,
        mask: c_int,
        udata: Option<Udata<'_, D>>,
    ) -> Result {
        // The driver is asked for the state, since a device can move a QP to the error state.
        let current = qp.device().query_qp(&qp)?.state;
        // `ib_core`'s table of transitions is InfiniBand's.
        let kind =
            Some(qp.state().init.kind).filter(|_| qp.shared().attr.protocol != Protocol::Iwarp);
        let change = QpAttr::from_c(&attr, mask as u32, kind, current)?;
        qp.device().modify_qp(&qp, &change, udata.as_ref())
    }

    fn query_qp(
        qp: QpRef<'_, D>,
        attr: Out<'_, c::ib_qp_attr>,
        _mask: c_int,
        init_attr: Out<'_, c::ib_qp_init_attr>,
    ) -> Result {
        attr.write(qp.device().query_qp(&qp)?.to_c(&qp.state().init));
        init_attr.write(qp.state().init.to_c());
        Ok(())
    }

    fn attach_mcast(qp: QpRef<'_, D>, gid: In<'_, c::ib_gid>, lid: u16) -> Result {
        // SAFETY: Every member of a GID is 16 plain bytes.
        qp.device().attach_mcast(&qp, unsafe { gid.raw }, lid)
    }

    fn detach_mcast(qp: QpRef<'_, D>, gid: In<'_, c::ib_gid>, lid: u16) -> Result {
        // SAFETY: Every member of a GID is 16 plain bytes.
        qp.device().detach_mcast(&qp, unsafe { gid.raw }, lid)
    }
}
