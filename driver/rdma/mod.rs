// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers over ib_core. All of the module's FFI and `unsafe` is here. Nothing here
//! knows the device's layouts, but it offers a fixed set of features, which every [`Device`] must have.
//!
//! A driver implements [`Driver`] and [`Device`], and a trait for each kind of object. An object is
//! an ordinary value: ib_core's create calls its constructor, and ib_core's destroy drops it.
//!
//! Processes post and poll without the driver. The kernel's own clients do it through [`work`].

mod access;
mod attr;
mod bindings;
mod events;
mod mapping;
mod object;
mod ops;
mod paging;
mod partners;
mod pci;
mod qp_attr;
mod recovery;
mod registration;
mod umem;
mod user;
mod verbs;
mod watchdog;
mod work;
mod workers;
mod write_combining;

pub(crate) use self::{
    access::Access,
    attr::{CounterName, DeviceAttr, NetdevAttr, PortAttr, SrqAttr},
    events::{Events, PortEvent, QpEvent, SrqEvent},
    mapping::{Caching, Mapping},
    paging::{AddressSpace, Demand, Mirror, Revoke},
    pci::{set_bus_master, Adapter, Driver},
    qp_attr::{GlobalRoute, PathAttr, QpAttr, QpCapacity, QpInit, QpState, QpType},
    umem::{Umem, UserRange},
    user::Caller,
    verbs::{
        Context, Cq, Device, DeviceMemory, Domain, Health, KernelMr, Mapped, Mr, Mw, Qp, QpParents,
        QpUser, Source, Srq, SrqKind,
    },
    work::{Completion, Operation, QpToken, RecvWr, Remote, SendWr, Sge},
    workers::Workers,
    write_combining::WriteCombiningBar,
};
