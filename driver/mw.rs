// SPDX-License-Identifier: GPL-2.0

//! A memory window: it owns a key. Processes bind it with WQEs, which the driver never sees.

use kernel::prelude::*;

use crate::{abi::memory::WindowType, domains::Pd, hca::Hca, key::KeyEntry, rdma};

pub(crate) struct Window<'bound>(KeyEntry<'bound>);

impl<'bound> rdma::Mw<Hca<'bound>> for Window<'bound> {
    fn create(pd: &Pd<'bound>, window_type: u8) -> Result<Self> {
        KeyEntry::window(pd, WindowType(window_type)).map(Self)
    }

    fn key(&self) -> u32 {
        self.0.key().0
    }
}
