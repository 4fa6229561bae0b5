// SPDX-License-Identifier: GPL-2.0

//! Abstractions over `ib_core`, for RDMA drivers in safe Rust.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)
//!
//! # Examples
//!
//! This device has one port, and can allocate PDs:
//!
//! ```
//! use kernel::{device, prelude::*, sync::Arc};
//! use rdma::{Device, DeviceAttr, Events, Ops, PdOps, PortAttr, Registration, Udata};
//!
//! struct Example;
//!
//! #[vtable]
//! impl Device for Example {
//!     const NAME: &'static CStr = c"example%d";
//!
//!     fn add_ops(ops: &mut Ops<Self>) {
//!         ops.pd();
//!     }
//!
//!     fn attributes(&self) -> DeviceAttr {
//!         DeviceAttr { phys_port_cnt: 1, num_comp_vectors: 1, ..Default::default() }
//!     }
//!
//!     fn query_port(&self, _port: u32) -> Result<PortAttr> {
//!         Ok(PortAttr::default())
//!     }
//! }
//!
//! impl PdOps for Example {
//!     type Pd = ();
//!
//!     fn alloc_pd(&self, udata: Option<&Udata<'_, Self>>) -> Result {
//!         rdma::no_udata_io(udata)
//!     }
//! }
//!
//! fn register(parent: &device::Device) -> Result<Registration<Example>> {
//!     Registration::new_virtual(parent, Arc::new(Example, GFP_KERNEL)?, Events::new()?)
//! }
//! ```
//!
//! # Objects
//!
//! A driver implements [`Device`], and one trait for each group of verbs that it supports. The
//! methods have the names of `struct ib_device_ops`. An object is an ordinary value: the create
//! verb returns it, and the destroy verb drops it. `ib_core` destroys an object only after those
//! that were made from it, and all of them before the device is unregistered. A method may sleep
//! unless its documentation says otherwise.
//!
//! # What is trusted
//!
//! As with [`kernel::dma`], the types cannot check what hardware does. The addresses that a driver
//! gives to its device and the contents of a [`Completion`] are trusted. In particular a kernel
//! client takes [`Completion::wr_id`] for a pointer, so a driver must pass on only what was posted.
//!
//! An event is trusted not to come before it is due. `ib_core` finishes the handlers of a kernel
//! client's CQ and of an XRC target QP after the create verb, so [`Events`] must get no completion
//! for a CQ that has never had a CQE, and no event for a QP that has never been modified.

mod access;
mod attr;
mod bindings;
mod board;
mod callback;
mod device;
mod events;
mod iwarp;
mod netdev;
mod object;
#[cfg(CONFIG_PCI)]
pub mod pci;
mod registration;
mod roce;
mod udata;
mod umem;
#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
mod unmap;
mod verbs;

#[cfg(CONFIG_INFINIBAND_ON_DEMAND_PAGING)]
pub use self::unmap::{UnmapNotifier, UnmapOps, Unmapped};
pub use self::{
    access::Access,
    attr::*,
    board::Board,
    device::{Device, Ops, MAD_BYTES},
    events::{Events, PortEvent, QpEvent, SrqEvent},
    iwarp::{ConnectRequest, Connections, Depths, IwarpOps, Route},
    netdev::{NetdevAttr, NetdevOps},
    object::Ref,
    registration::Registration,
    roce::{GidEntry, RoceOps},
    udata::{no_udata_io, Udata},
    umem::{Umem, UserRange},
    verbs::*,
};
