// SPDX-License-Identifier: GPL-2.0

//! Protection and XRC domains. To the device a domain is only a number, so it takes no command.

use kernel::{
    id_pool::IdPool,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

use crate::{
    abi::ids::{PdNumber, XrcDomain},
    hca::Hca,
    rdma,
};

/// Of each kind.
pub(crate) const MAX_DOMAINS: u32 = 1 << 16;

const PROTECTION: usize = 0;
const XRC: usize = 1;

pub(crate) type Pd<'bound> = Domain<'bound, PROTECTION>;
pub(crate) type Xrcd<'bound> = Domain<'bound, XRC>;

/// The numbers that are in use, by kind.
pub(crate) struct Domains(Pin<KBox<Mutex<[IdPool; 2]>>>);

impl Domains {
    pub(crate) fn new() -> Result<Self> {
        let pool = || IdPool::with_capacity(MAX_DOMAINS as usize, GFP_KERNEL);
        let pools = [pool()?, pool()?];
        Ok(Self(KBox::pin_init(new_mutex!(pools), GFP_KERNEL)?))
    }
}

pub(crate) struct Domain<'bound, const KIND: usize> {
    pub(crate) hca: Arc<Hca<'bound>>,
    id: usize,
}

impl Pd<'_> {
    pub(crate) fn number(&self) -> PdNumber {
        PdNumber(self.id as u32)
    }
}

impl Xrcd<'_> {
    /// It is never zero, which means "none".
    pub(crate) fn number(&self) -> XrcDomain {
        XrcDomain(self.id as u32 + 1)
    }
}

impl<'bound, const KIND: usize> rdma::Domain<Hca<'bound>> for Domain<'bound, KIND> {
    fn create(hca: &Arc<Hca<'bound>>) -> Result<Self> {
        if KIND == XRC && !hca.has_srqs() {
            return Err(EOPNOTSUPP);
        }
        let id = hca.domains.0.lock()[KIND]
            .find_unused_id(0)
            .ok_or(ENOMEM)?
            .acquire();
        Ok(Self {
            hca: hca.clone(),
            id,
        })
    }
}

impl<const KIND: usize> Drop for Domain<'_, KIND> {
    fn drop(&mut self) {
        self.hca.domains.0.lock()[KIND].release_id(self.id);
    }
}
