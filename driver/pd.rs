// SPDX-License-Identifier: GPL-2.0

//! Protection domains. To the device a domain is only a number, so it takes no command.

use kernel::{
    id_pool::IdPool,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
};

use crate::{abi::ids::PdNumber, hca::Hca, rdma};

pub(crate) const MAX_DOMAINS: u32 = 1 << 16;

/// The numbers that are in use.
pub(crate) struct Domains(Pin<KBox<Mutex<IdPool>>>);

impl Domains {
    pub(crate) fn new() -> Result<Self> {
        let pool = IdPool::with_capacity(MAX_DOMAINS as usize, GFP_KERNEL)?;
        Ok(Self(KBox::pin_init(new_mutex!(pool), GFP_KERNEL)?))
    }
}

pub(crate) struct Domain<'bound> {
    pub(crate) hca: Arc<Hca<'bound>>,
    pub(crate) number: PdNumber,
}

impl<'bound> rdma::Pd<Hca<'bound>> for Domain<'bound> {
    fn create(hca: &Arc<Hca<'bound>>) -> Result<Self> {
        let number = hca
            .domains
            .0
            .lock()
            .find_unused_id(0)
            .ok_or(ENOMEM)?
            .acquire();
        Ok(Self {
            hca: hca.clone(),
            number: PdNumber(number as u32),
        })
    }
}

impl Drop for Domain<'_> {
    fn drop(&mut self) {
        self.hca.domains.0.lock().release_id(self.number.0 as usize);
    }
}
