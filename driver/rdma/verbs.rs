// SPDX-License-Identifier: GPL-2.0

//! What an RDMA driver implements.
//!
//! ib_core destroys an object only after those made from it, and all of them before the device is
//! unregistered. Every method may sleep, except [`Device::interrupt`].

use kernel::{prelude::*, sync::Arc};

use super::{Access, Caller, DeviceAttr, Events, Mapping, PortAttr, QpAttr, QpInit};

/// An InfiniBand channel adapter with one port.
pub(crate) trait Device: Send + Sync + Sized {
    /// The name, in which ib_core replaces `%d` with a number.
    const NAME: &'static CStr;
    /// The version of the interface to the provider.
    const USER_ABI_VERSION: u32;

    type Context: Context<Self>;
    type Pd: Pd<Self>;
    type Mr: Mr<Self>;
    type Cq: Cq<Self>;
    type Qp: Qp<Self>;

    fn attributes(&self) -> DeviceAttr;

    fn query_port(&self, port: u32) -> Result<PortAttr>;

    /// Handles an MSI-X vector, in hard interrupt context.
    fn interrupt(&self, vector: usize, events: &Events);
}

/// What a process gets by opening the device.
pub(crate) trait Context<D: Device>: Send + Sync + Sized {
    fn create(device: &Arc<D>, caller: &Caller<'_>) -> Result<Self>;

    /// The page that the process gets by mapping this offset, in pages.
    fn mapping(&self, offset: usize) -> Result<Mapping<'_>>;
}

/// A protection domain.
pub(crate) trait Pd<D: Device>: Send + Sync + Sized {
    fn create(device: &Arc<D>) -> Result<Self>;
}

/// A memory region.
pub(crate) trait Mr<D: Device>: Send + Sync + Sized {
    /// Registers the caller's `length` bytes at `start`, to be known by the address `iova`.
    fn register(
        pd: &D::Pd,
        caller: &Caller<'_>,
        start: u64,
        length: u64,
        iova: u64,
        access: Access,
    ) -> Result<Self>;

    /// Its local and remote key.
    fn key(&self) -> u32;
}

/// A completion queue.
pub(crate) trait Cq<D: Device>: Send + Sync + Sized {
    fn create(context: &D::Context, caller: &Caller<'_>, entries: u32, vector: u32)
        -> Result<Self>;

    /// The number by which [`Events`] finds it. No other CQ has it at the same time.
    fn number(&self) -> u32;

    fn entries(&self) -> u32;
}

/// A reliably connected queue pair.
pub(crate) trait Qp<D: Device>: Send + Sync + Sized {
    fn create(
        context: &D::Context,
        caller: &Caller<'_>,
        pd: &D::Pd,
        send_cq: &D::Cq,
        recv_cq: &D::Cq,
        init: QpInit,
    ) -> Result<Self>;

    /// Its QP number. No other QP has it at the same time.
    fn number(&self) -> u32;

    /// Sets the attributes that are present. ib_core's table of transitions has passed them.
    fn modify(&self, change: &QpAttr) -> Result;

    fn query(&self) -> Result<(QpAttr, QpInit)>;
}
