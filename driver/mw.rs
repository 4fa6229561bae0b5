// SPDX-License-Identifier: GPL-2.0

//! A memory window: it owns a key. Processes bind it with WQEs, which the driver never sees.

use kernel::prelude::*;

use crate::{
    abi::{
        command::{CreateWindow, DestroyKey},
        ids::Key,
        memory::WindowType,
    },
    domains::Pd,
    hca::Hca,
    rdma,
    tables::Entry,
};

pub(crate) struct Window<'bound> {
    key: Key,
    entry: Entry<'bound>,
}

impl<'bound> rdma::Mw<Hca<'bound>> for Window<'bound> {
    fn create(pd: &Pd<'bound>, window_type: u8) -> Result<Self> {
        let (entry, key) = Entry::key(&pd.hca)?;
        pd.hca.commands.run(&CreateWindow {
            key,
            pd: pd.number(),
            window_type: WindowType(window_type),
            reserved: [0; 7],
        })?;
        Ok(Self { key, entry })
    }

    fn key(&self) -> u32 {
        self.key.0
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        self.entry.hca.commands.release(&DestroyKey {
            key: self.key,
            reserved: 0,
        });
    }
}
