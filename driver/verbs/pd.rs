// SPDX-License-Identifier: GPL-2.0

//! The verbs for PDs and XRC domains. To the device each is only a number, so it takes no command.

use kernel::{
    id_pool::IdPool,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};
use rdma::Udata;

use super::Vhca;
use crate::abi::ids::{PdNumber, XrcDomain};

/// The limit for each kind of domain.
pub(super) const MAX_DOMAINS: u32 = 1 << 16;

/// The numbers of one kind that are in use.
pub(super) struct Numbers(Arc<Mutex<IdPool>>);

impl Numbers {
    pub(super) fn new() -> Result<Self> {
        let pool = IdPool::with_capacity(MAX_DOMAINS as usize, GFP_KERNEL)?;
        Arc::pin_init(new_mutex!(pool), GFP_KERNEL).map(Self)
    }

    fn allocate(&self) -> Result<Number> {
        let id = self.0.lock().find_unused_id(0).ok_or(ENOMEM)?.acquire();
        let pool = self.0.clone();
        Ok(Number { pool, id })
    }
}

struct Number {
    pool: Arc<Mutex<IdPool>>,
    id: usize,
}

impl Drop for Number {
    fn drop(&mut self) {
        self.pool.lock().release_id(self.id);
    }
}

pub(crate) struct Pd(Number);

impl Pd {
    pub(super) fn number(&self) -> PdNumber {
        PdNumber(self.0.id as u32)
    }
}

pub(crate) struct Xrcd(Number);

impl Xrcd {
    /// The number is never zero, which stands for no domain.
    pub(super) fn number(&self) -> XrcDomain {
        XrcDomain(self.0.id as u32 + 1)
    }
}

impl rdma::PdOps for Vhca<'_> {
    type Pd = Pd;

    fn alloc_pd(&self, udata: Option<&Udata<'_, Self>>) -> Result<Pd> {
        rdma::no_udata_io(udata)?;
        self.pds.allocate().map(Pd)
    }
}

impl rdma::XrcdOps for Vhca<'_> {
    type Xrcd = Xrcd;

    fn alloc_xrcd(&self, udata: Option<&Udata<'_, Self>>) -> Result<Xrcd> {
        rdma::no_udata_io(udata)?;
        if !self.hca.has_xrc() {
            return Err(EOPNOTSUPP);
        }
        self.xrcds.allocate().map(Xrcd)
    }
}
