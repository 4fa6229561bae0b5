//! Commands for shared receive queues.

use vhca_abi::{
    command::{CreateSrq, DestroySrq, Features, ModifySrq, QuerySrq, SrqInfo, Status},
    ids::XrcDomain,
    limits::FIRST_SRQ,
};

use super::{Executor, require, require_zero};
use crate::{
    fatal::CommandError,
    icm::IcmContext,
    queues::{Queues, SrqContext},
    transport::Chip,
};

impl Executor<'_> {
    pub(super) fn create_srq(&mut self, command: &CreateSrq) -> Result<(), CommandError> {
        require_zero(&command.pages.reserved)?;
        require_zero(&[
            command.reserved.into(),
            command.tags.reserved.into(),
            command.reserved_end,
        ])?;
        let features = self.device.chip.transport.limits.features;
        require(features.contains(Features::SHARED_QUEUES), Status::BAD_OPCODE)?;
        let buffer = self.device.chip.memory.mtt.new_buffer(command.pages);
        let context = SrqContext::new(command, buffer);
        require(context.is_sane() && command.srq.0 >= FIRST_SRQ, Status::BAD_PARAMETER)?;
        context.own_cq().map_or(Ok(()), |cq| self.require_cq(cq))?;
        require(command.tags.is_valid(), Status::BAD_PARAMETER)?;
        if context.matches_tags() {
            let fits = buffer.holds_queue(command.tags.bytes(command.shape));
            require(fits && command.xrc_domain == XrcDomain::NONE, Status::BAD_PARAMETER)?;
            require(self.device.uars.is_open(command.page), Status::NO_SUCH_OBJECT)?;
            self.device.chip.queues.tag_lists.require_room()?;
        }
        self.device.chip.queues.srqs.insert(self.env, command.srq.0, context)?;
        if context.matches_tags() {
            self.device.chip.queues.tag_lists.create(command);
            self.device.uars.count_queues(command.page, 1);
        }
        Ok(context.own_cq().map_or(Ok(()), |cq| self.count_cq_users(cq, 1))?)
    }

    pub(super) fn modify_srq(&mut self, command: &ModifySrq) -> Result<(), CommandError> {
        require_zero(&command.pages.reserved)?;
        require_zero(&command.reserved)?;
        let Chip { queues: Queues { srqs, .. }, memory, .. } = &mut self.device.chip;
        let context = srqs.get_mut(self.env, command.srq.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
        context.modify(self.env, &mut memory.mtt, command)
    }

    pub(super) fn query_srq(&mut self, command: &QuerySrq) -> Result<SrqInfo, CommandError> {
        require_zero(&command.reserved)?;
        let context = self.device.chip.queues.srqs.get(self.env, command.srq.0)?;
        Ok(context.ok_or(Status::NO_SUCH_OBJECT)?.query())
    }

    pub(super) fn destroy_srq(&mut self, command: &DestroySrq) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        let srqs = &mut self.device.chip.queues.srqs;
        let context = *srqs.get(self.env, command.srq.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
        require(context.users == 0, Status::IN_USE)?;
        srqs.remove(self.env, command.srq.0)?;
        if let Some(list) = self.device.chip.queues.tag_lists.destroy(command.srq) {
            self.device.uars.count_queues(list.uar, -1);
        }
        Ok(context.own_cq().map_or(Ok(()), |cq| self.count_cq_users(cq, -1))?)
    }
}
