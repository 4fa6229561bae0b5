// SPDX-License-Identifier: GPL-2.0

//! The queues of the kernel's own clients. They run the provider's ring code, on memory of the
//! driver's, and can be used in any context.

mod cq;
mod doorbell;
mod memory;
mod mr;
mod qp;
mod srq;

use kernel::prelude::*;

pub(crate) use self::{
    cq::KernelCq,
    doorbell::KernelDoorbell,
    mr::{KernelRegion, MAX_FAST_PAGES},
    qp::KernelQp,
    srq::KernelSrq,
};
use crate::{
    abi::{ring::PostError, wqe::Sge},
    rdma,
};

fn errno(error: PostError) -> Error {
    if error == PostError::Full {
        ENOMEM
    } else {
        EINVAL
    }
}

/// The device's entries are laid out as ib_core's.
fn entries(list: &[rdma::Sge]) -> Result<&[Sge]> {
    <[Sge]>::ref_from_bytes(list.as_bytes()).map_err(|_| EINVAL)
}
