// SPDX-License-Identifier: GPL-2.0

//! Protection domains and XRC domains.

use kernel::prelude::*;

use crate::{
    bindings as c,
    callback::Callback,
    object::{destroy, kind, New, Slot},
    Device, Ops, Ref, Udata,
};

/// The verbs for protection domains.
pub trait PdOps: Device {
    /// A protection domain.
    type Pd: Send + Sync;

    /// Allocates a PD for a process, or without `udata` for a kernel client.
    fn alloc_pd(&self, udata: Option<&Udata<'_, Self>>) -> Result<Self::Pd>;
}

/// The verbs for XRC domains.
pub trait XrcdOps: Device {
    /// An XRC domain.
    type Xrcd: Send + Sync;

    /// Allocates an XRC domain.
    fn alloc_xrcd(&self, udata: Option<&Udata<'_, Self>>) -> Result<Self::Xrcd>;
}

kind!(ib_pd, PdOps::Pd, ());
kind!(ib_xrcd, XrcdOps::Xrcd, ());

pub(super) type PdRef<'a, D> = Ref<'a, D, c::ib_pd>;

/// A reference to an [`XrcdOps::Xrcd`].
pub type XrcdRef<'a, D> = Ref<'a, D, c::ib_xrcd>;

impl<D: PdOps> Ops<D> {
    /// Adds [`PdOps`].
    pub fn pd(&mut self) -> &mut Self {
        self.table.size_ib_pd = size_of::<Slot<D, c::ib_pd>>();
        // SAFETY: `ib_core` passes these a new PD with its `udata`, and a live one to destroy.
        unsafe {
            self.table.alloc_pd = Self::alloc_pd.to_c();
            self.table.dealloc_pd = destroy::<D, c::ib_pd>.to_c();
        }
        self
    }

    fn alloc_pd(pd: New<'_, D, c::ib_pd>, udata: Option<Udata<'_, D>>) -> Result {
        let data = pd.shared().device.alloc_pd(udata.as_ref())?;
        pd.init((), data);
        Ok(())
    }
}

impl<D: XrcdOps> Ops<D> {
    /// Adds [`XrcdOps`].
    pub fn xrcd(&mut self) -> &mut Self {
        self.table.size_ib_xrcd = size_of::<Slot<D, c::ib_xrcd>>();
        // SAFETY: `ib_core` passes these a new domain with its `udata`, and a live one to destroy.
        unsafe {
            self.table.alloc_xrcd = Self::alloc_xrcd.to_c();
            self.table.dealloc_xrcd = destroy::<D, c::ib_xrcd>.to_c();
        }
        self
    }

    fn alloc_xrcd(xrcd: New<'_, D, c::ib_xrcd>, udata: Option<Udata<'_, D>>) -> Result {
        let data = xrcd.shared().device.alloc_xrcd(udata.as_ref())?;
        xrcd.init((), data);
        Ok(())
    }
}
