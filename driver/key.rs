// SPDX-License-Identifier: GPL-2.0

//! The key of a region or a window.

use kernel::{prelude::*, sync::Arc};

use crate::{
    abi::{
        command::{Command, CreateWindow, DestroyKey},
        ids::Mkey,
        memory::WindowType,
    },
    domains::Pd,
    hca::Hca,
    tables::Entry,
};

/// An entry of the key table. Dropping it destroys the key, if the device has it.
pub(crate) struct KeyEntry<'bound> {
    entry: Entry<'bound>,
    is_created: bool,
}

impl<'bound> KeyEntry<'bound> {
    /// A key that the device does not know yet.
    pub(crate) fn reserve(hca: &Arc<Hca<'bound>>) -> Result<Self> {
        Ok(Self {
            entry: Entry::new(hca, |hca| &hca.keys)?,
            is_created: false,
        })
    }

    /// A key that WQEs will bind to memory.
    pub(crate) fn window(pd: &Pd<'bound>, window_type: WindowType) -> Result<Self> {
        let mut window = Self::reserve(&pd.hca)?;
        window.create(&CreateWindow {
            key: window.key(),
            pd: pd.number(),
            window_type,
            reserved: [0; 7],
        })?;
        Ok(window)
    }

    pub(crate) fn hca(&self) -> &Hca<'bound> {
        &self.entry.hca
    }

    /// The entry's first key.
    pub(crate) fn key(&self) -> Mkey {
        Mkey::new(self.entry.number, self.entry.lap)
    }

    /// Runs the command that gives the device this key.
    pub(crate) fn create(&mut self, command: &impl Command) -> Result {
        self.hca().commands.run(command)?;
        self.is_created = true;
        Ok(())
    }

    /// Fails while a window is bound to the key.
    pub(crate) fn try_destroy(&mut self) -> Result {
        self.hca().commands.release_unless_busy(&self.ending())?;
        self.is_created = false;
        Ok(())
    }

    /// Takes the key from the device. No other object gets its number until this is dropped.
    pub(crate) fn destroy(&mut self) {
        if core::mem::take(&mut self.is_created) {
            self.hca().commands.release(&self.ending());
        }
    }

    fn ending(&self) -> DestroyKey {
        DestroyKey {
            key: self.key(),
            reserved: 0,
        }
    }
}

impl Drop for KeyEntry<'_> {
    fn drop(&mut self) {
        self.destroy();
    }
}
