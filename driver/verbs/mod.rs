// SPDX-License-Identifier: GPL-2.0

//! The verbs: the traits of [`rdma`], implemented with the commands of [`hw`](crate::hw).

mod counters;
mod cq;
mod device;
mod dm;
mod kernel_clients;
mod mr;
mod pd;
mod qp;
mod srq;
mod stale_pages;
mod ucontext;
mod umem;

use kernel::{
    prelude::*,
    str::CString,
    sync::{atomic::Atomic, new_mutex, Arc, Mutex},
};
use rdma::{pci::Workers, Connections};

pub(crate) use self::device::MAX_MTU;

use crate::{
    abi::{command::PortInfo, limits::MAX_PORTS},
    hw::{DmaMemory, Hca},
    odp::PageFaults,
};

/// A mailbox has room for any private data.
pub(crate) const MAILBOX_BYTES: usize = 256;

/// The device, as `ib_core` knows it.
pub(crate) struct Vhca<'bound> {
    pub(crate) hca: Arc<Hca<'bound>>,
    pub(crate) page_faults: Arc<PageFaults<'bound>>,
    pub(crate) workers: Arc<Workers>,
    pub(crate) connections: Connections,
    /// The room for a CM event's private data. Its lock keeps the events in order.
    pub(crate) cm_mailbox: Pin<KBox<Mutex<DmaMemory>>>,
    /// An RNIC cannot stay registered without its netdev.
    pub(crate) has_lost_netdev: Atomic<bool>,
    /// The format of the device's name, if it shows another card's identity.
    name: CString,
    pds: pd::Numbers,
    xrcds: pd::Numbers,
    device_memory: dm::Pool,
    /// What the device last said of each port.
    ports: Pin<KBox<Mutex<[PortInfo; MAX_PORTS as usize]>>>,
}

impl<'bound> Vhca<'bound> {
    pub(crate) fn new(hca: Hca<'bound>, workers: Arc<Workers>) -> Result<Self> {
        let ports = [PortInfo::default(); MAX_PORTS as usize];
        let name = CStr::from_bytes_until_nul(&hca.info.identity.name).map_err(|_| EIO)?;
        let mailbox = DmaMemory::new(hca.function, MAILBOX_BYTES)?;
        Ok(Self {
            name: CString::try_from_fmt(fmt!("{}%d", name.to_str().map_err(|_| EIO)?))?,
            hca: Arc::new(hca, GFP_KERNEL)?,
            page_faults: Arc::new(PageFaults::new()?, GFP_KERNEL)?,
            workers,
            connections: Connections::new()?,
            cm_mailbox: KBox::pin_init(new_mutex!(mailbox), GFP_KERNEL)?,
            has_lost_netdev: Atomic::new(false),
            pds: pd::Numbers::new()?,
            xrcds: pd::Numbers::new()?,
            device_memory: dm::Pool::new()?,
            ports: KBox::pin_init(new_mutex!(ports), GFP_KERNEL)?,
        })
    }
}

/// A field that is reserved, or means nothing for this kind of request, must be zero.
fn require_unused<T: Default + PartialEq>(field: T) -> Result {
    (field == T::default()).then_some(()).ok_or(EOPNOTSUPP)
}
