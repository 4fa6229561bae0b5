// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers over ib_core. All of the module's FFI and `unsafe` is here, and nothing here
//! knows the device.
//!
//! A driver implements [`Driver`] and [`Device`], and a trait for each kind of object. An object is
//! an ordinary value: ib_core's create calls its constructor, and ib_core's destroy drops it.
//!
//! Only user verbs are wrapped. With `post_send`, `post_recv` and `poll_cq` unset, ib_core attaches
//! no kernel client to the device.

mod attr;
mod bindings;
mod events;
mod object;
mod ops;
mod pci;
mod qp_attr;
mod registration;
mod umem;
mod user;
mod verbs;

pub(crate) use self::{
    attr::{Access, DeviceAttr, PortAttr},
    events::{Events, QpEvent},
    pci::{Adapter, Driver},
    qp_attr::{GlobalRoute, PathAttr, QpAttr, QpCapacity, QpInit, QpState},
    umem::Umem,
    user::{Caller, Mapping},
    verbs::{Context, Cq, Device, Mr, Pd, Qp},
};
