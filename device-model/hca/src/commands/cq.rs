//! Commands for completion queues.

use vhca_abi::{
    command::{CreateCq, DestroyCq, ModerateCq, ResizeCq, Status},
    ids::CqNumber,
};

use super::{Executor, require, require_zero};
use crate::{
    fatal::{CommandError, Fatal},
    icm::IcmContext,
    queues::{CqContext, Queues},
    transport::Chip,
};

impl Executor<'_> {
    pub(super) fn create_cq(&mut self, command: &CreateCq) -> Result<(), CommandError> {
        require_zero(&command.pages.reserved)?;
        require_zero(&command.reserved)?;
        let Chip { queues, memory, .. } = &mut self.device.chip;
        let context = CqContext::new(command, memory.mtt.new_buffer(command.pages));
        require(context.is_sane(), Status::BAD_PARAMETER)?;
        require(queues.eqs.exists(command.event_queue), Status::NO_SUCH_OBJECT)?;
        require(self.device.uars.is_open(command.page), Status::NO_SUCH_OBJECT)?;
        queues.cqs.insert(self.env, command.cq.0, context)?;
        self.device.uars.count_queues(command.page, 1);
        Ok(())
    }

    pub(super) fn destroy_cq(&mut self, command: &DestroyCq) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        let cqs = &mut self.device.chip.queues.cqs;
        let context = cqs.get(self.env, command.cq.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
        require(context.users == 0, Status::IN_USE)?;
        self.device.uars.count_queues(context.uar, -1);
        cqs.remove(self.env, command.cq.0)?;
        self.device.chip.queues.late_cqes.limit(command.cq, None);
        Ok(())
    }

    pub(super) fn resize_cq(&mut self, command: &ResizeCq) -> Result<(), CommandError> {
        require_zero(&command.pages.reserved)?;
        require_zero(&command.reserved)?;
        let Chip { queues: Queues { cqs, late_cqes, .. }, memory, .. } = &mut self.device.chip;
        let context = cqs.get_mut(self.env, command.cq.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
        let buffer = memory.mtt.new_buffer(command.pages);
        context.resize(self.env, &mut memory.mtt, buffer, command.shape)?;
        late_cqes.limit(command.cq, None);
        Ok(())
    }

    pub(super) fn moderate_cq(&mut self, command: &ModerateCq) -> Result<(), CommandError> {
        let Queues { cqs, eqs, .. } = &mut self.device.chip.queues;
        let context = cqs.get_mut(self.env, command.cq.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
        context.moderate(eqs, command.count, command.period);
        Ok(())
    }

    pub(super) fn require_cq(&mut self, cq: CqNumber) -> Result<(), CommandError> {
        require(self.device.chip.queues.cqs.get(self.env, cq.0)?.is_some(), Status::NO_SUCH_OBJECT)
    }

    pub(super) fn count_cq_users(&mut self, cq: CqNumber, change: i32) -> Result<(), Fatal> {
        let context = self.device.chip.queues.cqs.get_mut(self.env, cq.0)?.ok_or(Fatal::Icm)?;
        context.users = context.users.saturating_add_signed(change);
        Ok(())
    }
}
