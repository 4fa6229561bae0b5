//! MRs and MWs.

use vhca_abi::{
    command::{ContextKind, CreateKey, CreateWindow, Status},
    ids::Mkey,
    memory::{Access, Translation, WindowType},
    wqe::Sge,
};

use super::Context;
use crate::{driver::Sim, machine::Memory};

/// The IOVA of an MR's first page.
pub(crate) const MR_BASE: u64 = 0x7f00_0000_0000;

/// A memory region.
#[derive(Clone)]
pub struct Mr {
    /// The registered bytes.
    pub memory: Memory,
    /// The IOVA of the first byte.
    pub address: u64,
    /// The mkey, which is both the lkey and the rkey.
    pub mkey: Mkey,
}

impl Mr {
    /// An SGE for a part of the MR.
    pub fn sge(&self, offset: usize, length: usize) -> Sge {
        Sge { address: self.address + offset as u64, length: length as u32, key: self.mkey }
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
        let pages = machine.translate(&memory);
        let address = MR_BASE + offset as u64;
        let mkey = self.create_mr(context, pages, address, length as u64, access)?;
        Ok(Mr { memory, address, mkey })
    }

    /// Registers `length` bytes of device memory from `offset`, which begins a page, at IOVA 0.
    pub fn register_on_device(
        &mut self,
        context: &Context,
        offset: u32,
        length: usize,
        access: Access,
    ) -> Result<Mr, Status> {
        let mkey =
            self.create_mr(context, Translation::on_device(offset), 0, length as u64, access)?;
        let memory = self.machine(context.node).device_memory(offset as usize, length);
        Ok(Mr { memory, address: 0, mkey })
    }

    /// Registers `length` new bytes at the start of a page, whose pages follow each other on the bus.
    pub fn register_contiguous(&mut self, context: &Context, length: usize) -> Result<Mr, Status> {
        let memory = self.machine(context.node).contiguous(length);
        let pages = self.machine(context.node).translate(&memory);
        let mkey = self.create_mr(context, pages, MR_BASE, length as u64, Access::ALL)?;
        Ok(Mr { memory, address: MR_BASE, mkey })
    }

    /// Registers an MR whose contents do not matter, so that it may be of any size. Returns an
    /// SGE for its start.
    pub fn register_scratch(
        &mut self,
        context: &Context,
        length: u64,
        page_shift: u8,
    ) -> Result<Sge, Status> {
        let pages = self.machine(context.node).scratch(length, page_shift);
        let key = self.create_mr(context, pages, MR_BASE, length, Access::ALL)?;
        Ok(Sge { address: MR_BASE, length: 0, key })
    }

    pub(super) fn create_mr(
        &mut self,
        context: &Context,
        pages: Translation,
        address: u64,
        length: u64,
        access: Access,
    ) -> Result<Mkey, Status> {
        let key = Mkey::new(self.new_number(context.node, ContextKind::KEY)?, 0x5a);
        let pd = context.pd();
        let command = CreateKey { pages, address, length, key, pd, access, ..Default::default() };
        self.command(context.node, &command).map(|()| key)
    }

    /// Allocates an MW or a fast-registration MR, and returns its first rkey.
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
