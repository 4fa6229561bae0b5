// SPDX-License-Identifier: GPL-2.0

//! The data path of kernel clients: the queue layer of `abi`, on the driver's memory and spinlocks.
//!
//! Posting, polling and arming work in any context.

mod cq;
mod memory;
mod mr;
mod qp;
mod srq;
mod wr;

pub(crate) use self::{
    cq::KernelCq,
    mr::{KernelMr, MAX_FAST_PAGES},
    qp::{KernelQp, KernelQpParents},
    srq::KernelSrq,
    wr::Ah,
};
