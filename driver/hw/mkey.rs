// SPDX-License-Identifier: GPL-2.0

//! The mkey of an MR or an MW.

use kernel::{prelude::*, sync::Arc};

use super::{Hca, IcmEntry};
use crate::abi::{
    command::{Command, CreateWindow, DestroyKey},
    ids::{Mkey, PdNumber},
    memory::WindowType,
};

/// An entry of the mkey table. Dropping it destroys the mkey, if the device has it.
pub(crate) struct MkeyEntry<'bound> {
    entry: IcmEntry<'bound>,
    is_created: bool,
}

impl<'bound> MkeyEntry<'bound> {
    /// Reserves an mkey that the device does not know yet.
    pub(crate) fn reserve(hca: &Arc<Hca<'bound>>) -> Result<Self> {
        Ok(Self {
            entry: IcmEntry::new(hca, |hca| &hca.mkeys)?,
            is_created: false,
        })
    }

    /// Creates the mkey of an MW or a fast-registration MR, which WQEs will bind to memory.
    pub(crate) fn unbound(
        hca: &Arc<Hca<'bound>>,
        pd: PdNumber,
        window_type: WindowType,
    ) -> Result<Self> {
        let mut entry = Self::reserve(hca)?;
        entry.create(&CreateWindow {
            key: entry.mkey(),
            pd,
            window_type,
            reserved: [0; 7],
        })?;
        Ok(entry)
    }

    /// Returns the entry's mkey, before any bind changes its low byte.
    pub(crate) fn mkey(&self) -> Mkey {
        Mkey::new(self.entry.number, self.entry.generation)
    }

    /// Returns `object` to `ib_core`. Its mkey serves as both the lkey and the rkey.
    pub(crate) fn keyed<T>(mkey: Mkey, object: T) -> rdma::Keyed<T> {
        rdma::Keyed {
            object,
            lkey: mkey.0,
            rkey: mkey.0,
        }
    }

    /// Runs the command that gives the device this mkey.
    pub(crate) fn create(&mut self, command: &impl Command) -> Result {
        self.entry.hca.commands.run(command)?;
        self.is_created = true;
        Ok(())
    }

    /// Fails while an MW is bound to the mkey.
    pub(crate) fn try_destroy(&mut self) -> Result {
        let command = self.destroy_command();
        self.entry.hca.commands.release_unless_busy(&command)?;
        self.is_created = false;
        Ok(())
    }

    /// Takes the mkey from the device. No other object gets its number until this is dropped.
    pub(crate) fn destroy(&mut self) {
        if core::mem::take(&mut self.is_created) {
            self.entry.hca.commands.release(&self.destroy_command());
        }
    }

    fn destroy_command(&self) -> DestroyKey {
        DestroyKey {
            key: self.mkey(),
            reserved: 0,
        }
    }
}

impl Drop for MkeyEntry<'_> {
    fn drop(&mut self) {
        self.destroy();
    }
}
