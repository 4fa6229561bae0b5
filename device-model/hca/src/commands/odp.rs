//! Commands for ODP, and for pages that leave a pinned MR.

use vhca_abi::{
    annotation::Diagnostics,
    command::{InvalidatePages, PageFault, ResolveFault, Status, TakeFault},
};

use super::{Executor, require, require_zero};
use crate::{
    fatal::CommandError,
    observe::{Event, ProcessEvent},
};

impl Executor<'_> {
    pub(super) fn take_fault(&mut self, command: &TakeFault) -> Result<PageFault, CommandError> {
        require_zero(&command.reserved)?;
        Ok(self.device.chip.memory.odp.take().unwrap_or_default())
    }

    pub(super) fn resolve_fault(&mut self, command: &ResolveFault) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        require(command.refused <= 1, Status::BAD_PARAMETER)?;
        if let Some(stage) = self.device.chip.memory.odp.resolve(command)
            && let Some(mut qp) = self.device.qp(self.env, self.now, command.qp)?
        {
            if command.refused != 0 {
                self.env.emit(Event::PageFaultRefused);
            }
            qp.resume(stage)?;
        }
        Ok(())
    }

    /// No packet refers to memory while a command runs, so only the cache can know of the pages.
    pub(super) fn invalidate_pages(
        &mut self,
        command: &InvalidatePages,
    ) -> Result<(), CommandError> {
        let &InvalidatePages { page, pages, key, reserved } = command;
        require_zero(&reserved)?;
        let end = page.checked_add(pages).ok_or(Status::BAD_PARAMETER)?;
        let memory = &mut self.device.chip.memory;
        let Some(mr) = memory.mkeys.get(self.env, key.index())?.filter(|mr| mr.mkey == key) else {
            return Ok(());
        };
        if mr.is_odp() {
            memory.mtt.invalidate(&mr.buffer, page..end);
            self.env.emit(Event::PagesInvalidated(pages as usize));
        } else if self.env.diagnostics.contains(Diagnostics::CHECK)
            && let Some(mr) = memory.mkeys.get_mut(self.env, key.index())?
        {
            let addresses = mr.watch(page..end);
            self.env.emit(Event::Process(&ProcessEvent::PagesUnmapped(key, addresses)));
        }
        Ok(())
    }
}
