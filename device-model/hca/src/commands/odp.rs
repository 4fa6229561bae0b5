//! Commands for paged regions.

use vhca_abi::command::{InvalidatePages, PageFault, ResolveFault, Status, TakeFault};

use super::{Executor, Failure, require, require_zero};
use crate::observe::event::Event;

impl Executor<'_> {
    pub(super) fn take_fault(&mut self, command: &TakeFault) -> Result<PageFault, Failure> {
        require_zero(&command.reserved)?;
        Ok(self.device.qps.units.paging.take().unwrap_or_default())
    }

    pub(super) fn resolve_fault(&mut self, command: &ResolveFault) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        require(command.refused <= 1, Status::BAD_PARAMETER)?;
        if let Some(side) = self.device.qps.units.paging.resolve(command)
            && let Some(mut qp) = self.device.qps.get(self.env, self.now, command.qp)?
        {
            if command.refused != 0 {
                self.env.emit(Event::PageFaultRefused);
            }
            qp.resume(side)?;
        }
        Ok(())
    }

    /// No packet refers to memory while a command runs, so only the cache can know of the pages.
    pub(super) fn invalidate_pages(&mut self, command: &InvalidatePages) -> Result<(), Failure> {
        let &InvalidatePages { page, pages, key, reserved } = command;
        require_zero(&reserved)?;
        let end = page.checked_add(pages).ok_or(Status::BAD_PARAMETER)?;
        let memory = &mut self.device.qps.units.memory;
        if let Some(region) = memory
            .keys
            .get(self.env, key.index())?
            .filter(|region| region.key == key && region.buffer.pages.paged != 0)
        {
            memory.mtt.invalidate(&region.buffer, page..end);
            self.env.emit(Event::PagesInvalidated(pages as usize));
        }
        Ok(())
    }
}
