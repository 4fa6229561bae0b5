//! Regions and windows.

use vhca_abi::{
    command::{ContextKind, CreateKey, CreateWindow, Status},
    ids::Key,
    memory::{Access, WindowType},
    wqe::Sge,
};

use crate::{Context, Memory, Sim};

/// Where a region's first page seems to be.
const REGION_BASE: u64 = 0x7f00_0000_0000;

/// Registered memory.
#[derive(Clone)]
pub struct Region {
    /// Its bytes.
    pub memory: Memory,
    /// Its address under the key.
    pub address: u64,
    /// Its key.
    pub key: Key,
}

impl Region {
    /// A list entry for a part of it.
    pub fn sge(&self, offset: usize, length: usize) -> Sge {
        Sge { address: self.address + offset as u64, length: length as u32, key: self.key }
    }
}

impl Sim {
    /// Registers `length` new bytes that begin at `offset` in a page.
    pub fn register(
        &mut self,
        context: &Context,
        length: usize,
        offset: usize,
        access: Access,
    ) -> Result<Region, Status> {
        let machine = self.machine(context.node);
        let memory = machine.scattered(length, offset);
        let (pages, address) = (machine.translate(&memory), REGION_BASE + offset as u64);
        let key = Key::new(self.new_number(context.node, ContextKind::KEY)?, 0x5a);
        let (length, pd) = (length as u64, context.pd());
        self.command(
            context.node,
            &CreateKey { pages, address, length, key, pd, access, ..Default::default() },
        )?;
        Ok(Region { memory, address, key })
    }

    /// Creates a window, and returns its first key.
    pub fn create_window(
        &mut self,
        context: &Context,
        window_type: WindowType,
    ) -> Result<Key, Status> {
        let key = Key::new(self.new_number(context.node, ContextKind::KEY)?, 0);
        self.command(
            context.node,
            &CreateWindow { key, pd: context.pd(), window_type, reserved: [0; 7] },
        )?;
        Ok(key)
    }
}
