// SPDX-License-Identifier: GPL-2.0

//! What an RDMA driver implements.
//!
//! ib_core destroys an object only after those made from it, and all of them before the device is
//! unregistered. Every method may sleep, except [`Device::interrupt`] and those that post, poll, arm,
//! set a kernel region's pages or check the kernel's paths.

use kernel::{prelude::*, sync::Arc};

use super::{
    Access, Caller, Completion, CounterName, Demand, DeviceAttr, Events, Mapping, NetdevAttr,
    PathAttr, PortAttr, QpAttr, QpInit, QpToken, RecvWr, SendWr, Sge, SrqAttr, UserRange, Workers,
};

/// A channel adapter, on InfiniBand or on Ethernet.
pub(crate) trait Device: Send + Sync + Sized {
    /// The name, in which ib_core replaces `%d` with a number.
    const NAME: &'static CStr;
    /// The version of the interface to the provider.
    const USER_ABI_VERSION: u32;
    /// What `rdma statistic` shows for each port.
    const COUNTERS: &'static [CounterName];

    type Context: Context<Self>;
    type Mapped: Mapped;
    type Pd: Domain<Self>;
    type Xrcd: Domain<Self>;
    type Mr: Mr<Self>;
    type Dm: DeviceMemory<Self>;
    type KernelMr: KernelMr<Self>;
    type Mw: Mw<Self>;
    type Cq: Cq<Self>;
    type Srq: Srq<Self>;
    type Qp: Qp<Self>;

    fn attributes(&self) -> DeviceAttr;

    /// Adds the driver's own part to the answer to an extended query.
    fn describe(&self, caller: &Caller<'_>) -> Result;

    fn query_port(&self, port: u32) -> Result<PortAttr>;

    /// Gives an entry of an Ethernet port's GID table an address and a VLAN, or empties it.
    fn set_gid(&self, port: u32, index: u16, entry: Option<([u8; 16], u16)>) -> Result;

    /// Makes an Ethernet port follow its netdev, in what it does and what it reports. The device
    /// raises the port's events. It is called under the RTNL lock.
    fn set_netdev(&self, port: u32, netdev: Option<NetdevAttr>);

    /// Changes the port's capability mask.
    fn modify_port(&self, port: u32, set: u32, clear: u32) -> Result;

    /// Turns a request for the port's agents into its response. False means that it is none.
    fn process_mad(&self, port: u32, mad: &mut [u8; 256]) -> Result<bool>;

    /// Fills in a value for each of [`Device::COUNTERS`].
    fn read_counters(&self, values: &mut [u64]) -> Result;

    /// Decides whether an address handle may have this path, and answers the process that asks.
    fn check_path(&self, path: PathAttr, caller: Option<&Caller<'_>>) -> Result;

    /// Handles an MSI-X vector, in any context. Returns what its events say of the device.
    fn interrupt(&self, vector: usize, events: &Events, workers: &Workers) -> Health;

    /// Does the work that [`Workers::wake`] was called for. Several calls may run at once.
    fn work(&self);

    /// Asks the device. Once it is found dead, it must do no more DMA, let its QPs enter the error
    /// state, and flush their requests. It is then dropped and probed again.
    fn check_health(&self) -> Health;

    /// Ends all DMA, because the machine is going down. The device then counts as dead.
    fn shut_down(&self);
}

/// Whether a device works.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Health {
    Alive,
    Dead,
}

/// What a process gets by opening the device.
pub(crate) trait Context<D: Device>: Send + Sync + Sized {
    fn create(device: &Arc<D>, caller: &Caller<'_>) -> Result<Self>;

    /// The page that the process gets by mapping this offset, in pages.
    fn map(&self, offset: usize) -> Result<D::Mapped>;
}

/// What keeps a page from being freed. It is dropped once no process has the page mapped.
pub(crate) trait Mapped: Send + Sync {
    fn page(&self) -> Mapping<'_>;
}

/// A protection domain, or an XRC domain.
pub(crate) trait Domain<D: Device>: Send + Sync + Sized {
    fn create(device: &Arc<D>) -> Result<Self>;
}

/// A part of the device's own memory.
pub(crate) trait DeviceMemory<D: Device>: Send + Sync + Sized {
    /// The context's processes know it by `handle`.
    fn allocate(context: &D::Context, handle: u32, length: u64, log_alignment: u32)
        -> Result<Self>;
}

/// What the `start` of a region's range is a place in.
pub(crate) enum Source<'a, D: Device> {
    /// The memory of the process.
    Process,
    /// The dma-buf behind this file descriptor.
    DmaBuf(c_int),
    Device(&'a D::Dm),
}

/// A memory region.
pub(crate) trait Mr<D: Device>: Send + Sync + Sized {
    fn register(
        pd: &D::Pd,
        caller: &Caller<'_>,
        source: Source<'_, D>,
        range: UserRange,
        access: Access,
    ) -> Result<Self>;

    /// Maps ranges of paged regions. With `workers` it need only check them, and leave the rest to those.
    fn prefetch(pd: &D::Pd, ranges: &[Sge], demand: Demand, workers: Option<&Workers>) -> Result;

    /// Moves the region to `pd`, and changes what else is given. It keeps its key, and on failure
    /// all the rest.
    fn reregister(
        &mut self,
        pd: &D::Pd,
        caller: &Caller<'_>,
        range: Option<UserRange>,
        access: Option<Access>,
    ) -> Result;

    /// Ends the region's use, unless a window is bound to it. On success it is dropped next.
    fn deregister(&mut self) -> Result;

    /// Its local and remote key.
    fn key(&self) -> u32;
}

/// A region of the kernel's, whose addresses are on the bus.
pub(crate) trait KernelMr<D: Device>: Send + Sync + Sized {
    /// A region of all memory.
    fn whole(pd: &D::Pd, access: Access) -> Result<Self>;

    /// A region that work requests register, with up to `pages` pages each time.
    fn fast(pd: &D::Pd, pages: u32) -> Result<Self>;

    /// Sets a page for the next registration. Fails if there is no room.
    fn set_page(&self, index: usize, address: u64) -> Result;

    /// Its key before the first registration.
    fn key(&self) -> u32;
}

/// A memory window.
pub(crate) trait Mw<D: Device>: Send + Sync + Sized {
    /// `window_type` is 1 or 2.
    fn create(pd: &D::Pd, window_type: u8) -> Result<Self>;

    /// Its key before the first bind.
    fn key(&self) -> u32;
}

/// A completion queue.
pub(crate) trait Cq<D: Device>: Send + Sync + Sized {
    fn create(context: &D::Context, caller: &Caller<'_>, entries: u32, vector: u32)
        -> Result<Self>;

    fn create_kernel(device: &Arc<D>, entries: u32, vector: u32) -> Result<Self>;

    /// Hands up to `most` completions of a kernel CQ to `report`.
    fn poll(&self, most: usize, report: impl FnMut(Completion)) -> Result;

    /// Asks for an event from a kernel CQ. Returns whether completions may be waiting for which
    /// none will come.
    fn arm(&self, solicited_only: bool) -> Result<bool>;

    /// Whether it needs a completion event that its dead device cannot raise. It must not sleep.
    fn take_flush_event(&self) -> bool;

    /// The number by which [`Events`] finds it. No other CQ has it at the same time.
    fn number(&self) -> u32;

    fn entries(&self) -> u32;

    fn resize(&self, caller: &Caller<'_>, entries: u32) -> Result;

    /// Holds each event back until it stands for `count` entries, or for at most `micros`.
    fn moderate(&self, count: u16, micros: u16) -> Result;
}

/// Where an SRQ's receives come from, and complete.
pub(crate) enum SrqKind<'a, D: Device> {
    Basic,
    Xrc(&'a D::Xrcd, &'a D::Cq),
    /// It has a list of up to this many tags.
    Matching(&'a D::Context, &'a D::Cq, u32),
}

/// A shared receive queue.
pub(crate) trait Srq<D: Device>: Send + Sync + Sized {
    /// Without a caller it is the kernel's.
    fn create(
        pd: &D::Pd,
        caller: Option<&Caller<'_>>,
        kind: SrqKind<'_, D>,
        wqes: u32,
        sges: u32,
    ) -> Result<Self>;

    /// The number by which [`Events`] and XRC peers find it. No other SRQ has it at the same time.
    fn number(&self) -> u32;

    /// Changes what is given, or on failure nothing.
    fn modify(&self, caller: Option<&Caller<'_>>, wqes: Option<u32>, limit: Option<u32>) -> Result;

    fn query(&self) -> Result<SrqAttr>;

    /// Posts to a kernel SRQ, and stops at the first failure.
    fn post<'a>(&self, requests: impl Iterator<Item = RecvWr<'a>>) -> Result;
}

/// The objects that a QP with queues is made from.
pub(crate) struct QpParents<'a, D: Device> {
    pub(crate) pd: &'a D::Pd,
    pub(crate) send_cq: &'a D::Cq,
    pub(crate) recv_cq: Option<&'a D::Cq>,
    pub(crate) srq: Option<&'a D::Srq>,
}

/// Who posts to a QP.
pub(crate) enum QpUser<'a, D: Device> {
    Process(&'a D::Context, &'a Caller<'a>),
    Kernel(QpToken),
}

/// A queue pair.
pub(crate) trait Qp<D: Device>: Send + Sync + Sized {
    fn create(parents: QpParents<'_, D>, user: QpUser<'_, D>, init: QpInit) -> Result<Self>;

    fn create_xrc_target(domain: &D::Xrcd, init: QpInit) -> Result<Self>;

    /// The number by which [`Events`] finds it, and peers too unless it is a QP0 or a QP1. No other
    /// QP has it at the same time.
    fn number(&self) -> u32;

    /// Sets the attributes that are present. ib_core's table of transitions has passed them.
    fn modify(&self, change: &QpAttr) -> Result;

    fn query(&self) -> Result<(QpAttr, QpInit)>;

    /// Joins or leaves a multicast group.
    fn set_attached(&self, gid: [u8; 16], lid: u16, attached: bool) -> Result;

    /// Posts to a kernel QP, and stops at the first failure.
    fn post_sends<'a>(&self, requests: impl Iterator<Item = Result<SendWr<'a, D>>>) -> Result
    where
        D: 'a;

    /// Posts to a kernel QP, and stops at the first failure.
    fn post_recvs<'a>(&self, requests: impl Iterator<Item = RecvWr<'a>>) -> Result;
}
