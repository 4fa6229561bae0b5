//! Commands for what objects rest on: context memory, event queues and doorbell pages.

use vhca_abi::command::{
    ClosePage, ContextKind, CreateEq, LendChunk, OpenPage, ReclaimChunk, Status,
};

use super::{Executor, Failure, require_zero};

impl Executor<'_> {
    pub(super) fn lend_chunk(
        &mut self,
        &LendChunk { table, chunk, address }: &LendChunk,
    ) -> Result<(), Failure> {
        let qps = &mut self.device.qps;
        Ok(match table {
            ContextKind::QP => qps.table.lend(chunk, address),
            ContextKind::CQ => qps.units.cqs.lend(chunk, address),
            ContextKind::KEY => qps.units.memory.keys.lend(chunk, address),
            ContextKind::SRQ => qps.units.srqs.lend(chunk, address),
            _ => Err(Status::BAD_PARAMETER),
        }?)
    }

    pub(super) fn reclaim_chunk(
        &mut self,
        &ReclaimChunk { table, chunk }: &ReclaimChunk,
    ) -> Result<(), Failure> {
        let qps = &mut self.device.qps;
        Ok(match table {
            ContextKind::QP => qps.table.reclaim(chunk),
            ContextKind::CQ => qps.units.cqs.reclaim(chunk),
            ContextKind::KEY => qps.units.memory.keys.reclaim(chunk),
            ContextKind::SRQ => qps.units.srqs.reclaim(chunk),
            _ => Err(Status::BAD_PARAMETER),
        }?)
    }

    pub(super) fn create_eq(&mut self, command: &CreateEq) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        Ok(self.device.qps.units.events.create(command.queue, command.address)?)
    }

    pub(super) fn open_page(&mut self, command: &OpenPage) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        Ok(self.device.pages.open(
            self.env,
            command.page,
            command.status,
            self.device.qps.units.limits.inline,
        )??)
    }

    pub(super) fn close_page(&mut self, command: &ClosePage) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        Ok(self.device.pages.close(self.env, command.page)??)
    }
}
