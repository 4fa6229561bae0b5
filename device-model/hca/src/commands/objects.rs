//! Commands that make, change and destroy objects.

use vhca_abi::{
    command::{
        ClosePage, ContextKind, CreateCq, CreateEq, CreateKey, CreateQp, DestroyCq, DestroyKey,
        DestroyQp, LendChunk, ModifyQp, OpenPage, ReclaimChunk, Status,
    },
    ids::CqNumber,
    limits::FIRST_QP,
    qp::Transport,
};

use super::{Executor, Failure, require, require_zero};
use crate::{contexts::Context, cq::CqContext, fault::Fault, keys::KeyContext, qp::QpContext};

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
            _ => Err(Status::BAD_PARAMETER),
        }?)
    }

    pub(super) fn create_eq(&mut self, command: &CreateEq) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        Ok(self.device.qps.units.events.create(command.queue, command.address)?)
    }

    pub(super) fn open_page(&mut self, command: &OpenPage) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        Ok(self.device.pages.open(self.bus, command.page, command.status)??)
    }

    pub(super) fn close_page(&mut self, command: &ClosePage) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        Ok(self.device.pages.close(self.bus, command.page)??)
    }

    pub(super) fn create_key(&mut self, command: &CreateKey) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        let memory = &mut self.device.qps.units.memory;
        let context = KeyContext::new(command, memory.translator.new_buffer(command.pages));
        Ok(memory.keys.insert(
            self.bus,
            command.key.index(),
            context.ok_or(Status::BAD_PARAMETER)?,
        )??)
    }

    pub(super) fn destroy_key(&mut self, command: &DestroyKey) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        let keys = &mut self.device.qps.units.memory.keys;
        let context = keys.get(self.bus, command.key.index())?;
        require(context.is_some_and(|context| context.key == command.key), Status::NO_SUCH_OBJECT)?;
        Ok(keys.remove(self.bus, command.key.index())?)
    }

    pub(super) fn create_cq(&mut self, command: &CreateCq) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        let units = &mut self.device.qps.units;
        let context = CqContext::new(command, units.memory.translator.new_buffer(command.pages));
        require(context.is_sane(), Status::BAD_PARAMETER)?;
        require(units.events.exists(command.event_queue), Status::NO_SUCH_OBJECT)?;
        require(self.device.pages.is_open(command.page), Status::NO_SUCH_OBJECT)?;
        units.cqs.insert(self.bus, command.cq.0, context)??;
        self.device.pages.count_queues(command.page, 1);
        Ok(())
    }

    pub(super) fn destroy_cq(&mut self, command: &DestroyCq) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        let cqs = &mut self.device.qps.units.cqs;
        let context = cqs.get(self.bus, command.cq.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
        require(context.users == 0, Status::IN_USE)?;
        self.device.pages.count_queues(context.page, -1);
        Ok(cqs.remove(self.bus, command.cq.0)?)
    }

    pub(super) fn create_qp(&mut self, command: &CreateQp) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        let qps = &mut self.device.qps;
        let context =
            QpContext::new(command, qps.units.memory.translator.new_buffer(command.pages));
        let valid =
            context.is_sane() && command.qp.0 >= FIRST_QP && command.transport == Transport::RC;
        require(valid, Status::BAD_PARAMETER)?;
        require(self.device.pages.is_open(command.page), Status::NO_SUCH_OBJECT)?;
        for cq in context.cqs() {
            require(qps.units.cqs.get(self.bus, cq.0)?.is_some(), Status::NO_SUCH_OBJECT)?;
        }
        qps.table.insert(self.bus, command.qp.0, context)??;
        self.device.pages.count_queues(command.page, 1);
        Ok(self.count_users(context.cqs(), 1)?)
    }

    pub(super) fn modify_qp(&mut self, command: &ModifyQp) -> Result<(), Failure> {
        require_zero(&command.attributes.reserved)?;
        require_zero(&command.attributes.path.reserved)?;
        let mut qp =
            self.device.qps.get(self.bus, self.now, command.qp)?.ok_or(Status::NO_SUCH_OBJECT)?;
        qp.context.check_change(command.mask, &command.attributes)?;
        Ok(qp.modify(command.mask, &command.attributes)?)
    }

    pub(super) fn destroy_qp(&mut self, command: &DestroyQp) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        let qps = &mut self.device.qps;
        let context = qps.table.get(self.bus, command.qp.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
        let cqs = context.cqs();
        self.device.pages.count_queues(context.page, -1);
        qps.table.remove(self.bus, command.qp.0)?;
        qps.units.scheduler.set_timer(command.qp, None);
        Ok(self.count_users(cqs, -1)?)
    }

    fn count_users(&mut self, cqs: [CqNumber; 2], change: i32) -> Result<(), Fault> {
        for cq in cqs {
            let context =
                self.device.qps.units.cqs.get_mut(self.bus, cq.0)?.ok_or(Fault::Context)?;
            context.users = context.users.saturating_add_signed(change);
        }
        Ok(())
    }
}
