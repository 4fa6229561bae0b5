//! Regions and windows.

use vhca_abi::{
    command::{ContextKind, CreateKey, CreateWindow, Status},
    ids::Mkey,
    memory::{Access, Translation, WindowType},
    wqe::Sge,
};

use crate::{Context, Memory, Sim};

/// Where a region's first page seems to be.
pub(crate) const REGION_BASE: u64 = 0x7f00_0000_0000;

/// Registered memory.
#[derive(Clone)]
pub struct Mr {
    /// Its bytes.
    pub memory: Memory,
    /// Its address under the key.
    pub address: u64,
    /// Its key.
    pub key: Mkey,
}

impl Mr {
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
    ) -> Result<Mr, Status> {
        let machine = self.machine(context.node);
        let memory = machine.scattered(length, offset);
        let (pages, address) = (machine.translate(&memory), REGION_BASE + offset as u64);
        let key = self.create_key(context, pages, (address, length as u64), access)?;
        Ok(Mr { memory, address, key })
    }

    /// Registers `length` bytes of device memory from `offset`, which begins a page. Its first address is 0.
    pub fn register_on_device(
        &mut self,
        context: &Context,
        offset: u32,
        length: usize,
        access: Access,
    ) -> Result<Mr, Status> {
        let key =
            self.create_key(context, Translation::on_device(offset), (0, length as u64), access)?;
        let memory = self.machine(context.node).device_memory(offset as usize, length);
        Ok(Mr { memory, address: 0, key })
    }

    /// Registers a region whose contents do not matter, so that it may be of any size. Returns a
    /// list entry for its start.
    pub fn register_scratch(
        &mut self,
        context: &Context,
        length: u64,
        page_shift: u8,
    ) -> Result<Sge, Status> {
        let pages = self.machine(context.node).scratch(length, page_shift);
        let key = self.create_key(context, pages, (REGION_BASE, length), Access::ALL)?;
        Ok(Sge { address: REGION_BASE, length: 0, key })
    }

    pub(crate) fn create_key(
        &mut self,
        context: &Context,
        pages: Translation,
        (address, length): (u64, u64),
        access: Access,
    ) -> Result<Mkey, Status> {
        let (key, pd) =
            (Mkey::new(self.new_number(context.node, ContextKind::KEY)?, 0x5a), context.pd());
        let command = CreateKey { pages, address, length, key, pd, access, ..Default::default() };
        self.command(context.node, &command).map(|()| key)
    }

    /// Creates a window, and returns its first key.
    pub fn create_mw(
        &mut self,
        context: &Context,
        window_type: WindowType,
    ) -> Result<Mkey, Status> {
        let key = Mkey::new(self.new_number(context.node, ContextKind::KEY)?, 0);
        self.command(
            context.node,
            &CreateWindow { key, pd: context.pd(), window_type, reserved: [0; 7] },
        )?;
        Ok(key)
    }
}
