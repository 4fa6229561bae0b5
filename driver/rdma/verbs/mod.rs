// SPDX-License-Identifier: GPL-2.0

//! The groups of verbs. Each file has a group's trait, and the callbacks that lead to it.

mod ah;
mod cq;
mod dm;
mod kverbs;
mod mr;
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
mod odp;
mod pd;
mod qp;
mod qp_attr;
mod qp_hold;
mod srq;
mod ucontext;
mod wr;

#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
pub use self::odp::*;
pub(crate) use self::qp_hold::QpHold;
pub use self::{
    ah::*, cq::*, dm::*, kverbs::*, mr::*, pd::*, qp::*, qp_attr::*, srq::*, ucontext::*, wr::*,
};
