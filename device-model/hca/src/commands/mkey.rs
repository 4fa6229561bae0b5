//! Commands for regions, windows and device memory.

use vhca_abi::{
    command::{ClearMemory, CreateKey, CreateWindow, DestroyKey, ReplaceKey, Status},
    pci::DEVICE_MEMORY,
};

use super::{Executor, Failure, require, require_zero};
use crate::memory::mkey::MkeyContext;

impl Executor<'_> {
    pub(super) fn create_key(&mut self, command: &CreateKey) -> Result<(), Failure> {
        let region = self.region(command)?;
        Ok(self.device.qps.units.memory.keys.insert(self.env, command.key.index(), region)??)
    }

    pub(super) fn replace_key(
        &mut self,
        ReplaceKey { region }: &ReplaceKey,
    ) -> Result<(), Failure> {
        let new = self.region(region)?;
        let old = self.device.qps.units.memory.keys.get_mut(self.env, new.key.index())?;
        let old = old
            .filter(|old| old.is_region() && old.key == new.key)
            .ok_or(Status::NO_SUCH_OBJECT)?;
        require(old.windows == 0, Status::IN_USE)?;
        *old = new;
        Ok(())
    }

    pub(super) fn create_window(&mut self, command: &CreateWindow) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        let window = MkeyContext::window(command).ok_or(Status::BAD_PARAMETER)?;
        Ok(self.device.qps.units.memory.keys.insert(self.env, command.key.index(), window)??)
    }

    pub(super) fn destroy_key(&mut self, command: &DestroyKey) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        let memory = &mut self.device.qps.units.memory;
        let context =
            *memory.keys.get(self.env, command.key.index())?.ok_or(Status::NO_SUCH_OBJECT)?;
        require(!context.is_region() || context.key == command.key, Status::NO_SUCH_OBJECT)?;
        require(context.windows == 0, Status::IN_USE)?;
        memory.count_window(self.env, &context, -1)?;
        Ok(memory.keys.remove(self.env, command.key.index())?)
    }

    pub(super) fn clear_memory(
        &mut self,
        &ClearMemory { offset, length }: &ClearMemory,
    ) -> Result<(), Failure> {
        let part = self.env.bus.device_memory(DEVICE_MEMORY.plus(offset.into()), length as usize);
        part.ok_or(Status::BAD_PARAMETER)?.copy_from(&vec![0u8; length as usize]);
        Ok(())
    }

    fn region(&mut self, command: &CreateKey) -> Result<MkeyContext, Failure> {
        require_zero(&command.pages.reserved)?;
        require_zero(&command.reserved)?;
        let buffer = self.device.qps.units.memory.mtt.new_buffer(command.pages);
        Ok(MkeyContext::region(command, buffer).ok_or(Status::BAD_PARAMETER)?)
    }
}
