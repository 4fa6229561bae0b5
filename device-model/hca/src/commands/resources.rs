//! Commands for the resources that other objects need: ICM, EQs and UARs.

use vhca_abi::command::{
    ClosePage, ContextKind, CreateEq, LendChunk, OpenPage, ReclaimChunk, Status,
};

use super::{Executor, require_zero};
use crate::{device::Device, fatal::CommandError};

impl Executor<'_> {
    pub(super) fn lend_chunk(
        &mut self,
        &LendChunk { table, chunk, address }: &LendChunk,
    ) -> Result<(), CommandError> {
        let Device { qps, chip, .. } = self.device;
        Ok(match table {
            ContextKind::QP => qps.map_chunk(chunk, address),
            ContextKind::CQ => chip.queues.cqs.map_chunk(chunk, address),
            ContextKind::KEY => chip.memory.mkeys.map_chunk(chunk, address),
            ContextKind::SRQ => chip.queues.srqs.map_chunk(chunk, address),
            _ => Err(Status::BAD_PARAMETER),
        }?)
    }

    pub(super) fn reclaim_chunk(
        &mut self,
        &ReclaimChunk { table, chunk }: &ReclaimChunk,
    ) -> Result<(), CommandError> {
        let Device { qps, chip, .. } = self.device;
        Ok(match table {
            ContextKind::QP => qps.unmap_chunk(chunk),
            ContextKind::CQ => chip.queues.cqs.unmap_chunk(chunk),
            ContextKind::KEY => chip.memory.mkeys.unmap_chunk(chunk),
            ContextKind::SRQ => chip.queues.srqs.unmap_chunk(chunk),
            _ => Err(Status::BAD_PARAMETER),
        }?)
    }

    pub(super) fn create_eq(&mut self, command: &CreateEq) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        Ok(self.device.chip.queues.eqs.create(command.queue, command.address)?)
    }

    pub(super) fn open_page(&mut self, command: &OpenPage) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        let limits = &self.device.chip.transport.limits;
        self.device.uars.open(self.env, command.page, command.status, limits)
    }

    pub(super) fn close_page(&mut self, command: &ClosePage) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        self.device.uars.close(self.env, command.page)?;
        self.device.annotations.close(self.env, command.page);
        Ok(())
    }
}
