//! Sound uses of the kernel crate `rdma`. `driver.rs` compiles this file with the sample driver, and
//! then edits each use into an unsound one, which must not compile.

#![forbid(unsafe_code)]
#![allow(dead_code)]

use core::ops::Range;

use kernel::prelude::*;
use rdma::{Access, AddressSpace, OdpOps, QpToken, Udata, Umem, UserRange};

struct Device<M>(M);

impl<M: kernel::ModuleMetadata + Send + Sync> rdma::Device for Device<M> {
    type OwnerModule = M;
    const USE_VTABLE_ATTR: () = ();
    const NAME: &'static CStr = c"test%d";

    fn attributes(&self) -> rdma::DeviceAttr {
        Default::default()
    }

    fn query_port(&self, _port: u32) -> Result<rdma::PortAttr> {
        Err(EINVAL)
    }
}

/// A CQ's number is a result of its creation. No method can give another one later.
impl<M: kernel::ModuleMetadata + Send + Sync> rdma::CqOps for Device<M> {
    type OwnerModule = M;
    const USE_VTABLE_ATTR: () = ();
    type Cq = ();
}

/// Pinned memory cannot outlive what its device borrows.
fn pin<'bound, D: 'bound>(udata: &Udata<'_, D>, range: UserRange) -> Result<Umem<'bound>> {
    Umem::pin(udata, None, range, Access::default(), 4096)
}

/// An address space cannot outlive that either.
fn address_space<'bound, D: OdpOps + 'bound>(
    udata: &Udata<'_, D>,
) -> Result<AddressSpace<'bound, D::Interval>> {
    AddressSpace::new(udata, Access::default())
}

struct Owner<'a>(&'a u32);

impl rdma::Invalidate for Owner<'_> {
    fn invalidate(&self, _addresses: Range<u64>) {}
}

/// A notifier may be leaked, so its owner can borrow only what the device borrows.
fn leak_notifier<'bound, D>(udata: &Udata<'_, D>, bound: &'bound u32) -> Result
where
    D: OdpOps<Interval = Owner<'bound>> + 'bound,
{
    let _local = *bound;
    let notifier = address_space(udata)?.insert(0..4096, Owner(bound))?;
    core::mem::forget(notifier);
    Ok(())
}

/// A QP's token cannot be copied.
fn keep(token: QpToken) -> (QpToken, Option<QpToken>) {
    (token, None)
}
