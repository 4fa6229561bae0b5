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
    abi::{limits::MAX_SGE, queue::PostError, wqe::Sge},
    rdma,
};

fn errno(error: PostError) -> Error {
    if error == PostError::Full {
        ENOMEM
    } else {
        EINVAL
    }
}

/// Room for an aligned copy of a client's list.
type List = [Sge; MAX_SGE as usize];

/// The device's entries are laid out as ib_core's.
fn entries<'a>(list: &[rdma::Sge], room: &'a mut List) -> Result<&'a [Sge]> {
    let copy = room.get_mut(..list.len()).ok_or(EINVAL)?;
    list.write_to(copy.as_mut_bytes()).map_err(|_| EINVAL)?;
    Ok(copy)
}
