// SPDX-License-Identifier: GPL-2.0

//! Connection management for an RNIC, whose TCP is in the device.
//!
//! C header: [`include/rdma/iw_cm.h`](srctree/include/rdma/iw_cm.h)
//!
//! The RNIC shares its IP addresses with the kernel's own TCP. So each listener and each active
//! connection here holds a bound socket, which keeps the two from taking the same port.

mod connections;
mod id;
mod ops;

pub use self::{
    connections::{ConnectRequest, Connections},
    id::{Depths, Route},
    ops::IwarpOps,
};
