//! Commands for MRs, MWs and device memory.

use vhca_abi::{
    command::{ClearMemory, CreateKey, CreateWindow, DestroyKey, ReplaceKey, Status},
    pci::DEVICE_MEMORY,
};

use super::{Executor, require, require_zero};
use crate::{fatal::CommandError, memory::MkeyContext};

impl Executor<'_> {
    pub(super) fn create_key(&mut self, command: &CreateKey) -> Result<(), CommandError> {
        let mr = self.new_mr(command)?;
        self.device.chip.memory.mkeys.insert(self.env, command.key.index(), mr)
    }

    pub(super) fn replace_key(
        &mut self,
        ReplaceKey { region: command }: &ReplaceKey,
    ) -> Result<(), CommandError> {
        let new = self.new_mr(command)?;
        let old = self.device.chip.memory.mkeys.get_mut(self.env, new.mkey.index())?;
        let old = old
            .filter(|old| old.is_plain_mr() && old.mkey == new.mkey)
            .ok_or(Status::NO_SUCH_OBJECT)?;
        require(old.bound_mws == 0, Status::IN_USE)?;
        old.replace_with(new);
        Ok(())
    }

    pub(super) fn create_window(&mut self, command: &CreateWindow) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        let mw = MkeyContext::new_mw(command).ok_or(Status::BAD_PARAMETER)?;
        self.device.chip.memory.mkeys.insert(self.env, command.key.index(), mw)
    }

    pub(super) fn destroy_key(&mut self, command: &DestroyKey) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        let memory = &mut self.device.chip.memory;
        let context =
            *memory.mkeys.get(self.env, command.key.index())?.ok_or(Status::NO_SUCH_OBJECT)?;
        require(!context.is_plain_mr() || context.mkey == command.key, Status::NO_SUCH_OBJECT)?;
        require(context.bound_mws == 0, Status::IN_USE)?;
        memory.count_bound_mw(self.env, &context, -1)?;
        Ok(memory.mkeys.remove(self.env, command.key.index())?)
    }

    pub(super) fn clear_memory(
        &mut self,
        &ClearMemory { offset, length }: &ClearMemory,
    ) -> Result<(), CommandError> {
        let part = self.env.bus.device_memory(DEVICE_MEMORY.plus(offset.into()), length as usize);
        part.ok_or(Status::BAD_PARAMETER)?.copy_from(&vec![0u8; length as usize]);
        Ok(())
    }

    fn new_mr(&mut self, command: &CreateKey) -> Result<MkeyContext, CommandError> {
        require_zero(&command.pages.reserved)?;
        require_zero(&command.reserved)?;
        let buffer = self.device.chip.memory.mtt.new_buffer(command.pages);
        Ok(MkeyContext::new_mr(command, buffer).ok_or(Status::BAD_PARAMETER)?)
    }
}
