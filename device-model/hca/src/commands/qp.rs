//! Commands for queue pairs.

use vhca_abi::{
    command::{Attach, CreateQp, DestroyQp, Detach, ModifyQp, QueryQp, Status},
    ids::{Lid, XrcDomain},
    qp::{LinkLayer, QpAttributes, QpState, Transport},
};
use vhca_wire::Gid;

use super::{Executor, require, require_zero};
use crate::{
    fatal::{CommandError, Fatal},
    observe::Event,
    transport::QpContext,
    wq::Dependencies,
};

impl Executor<'_> {
    pub(super) fn create_qp(&mut self, command: &CreateQp) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        require_zero(&command.pages.reserved)?;
        let ports = self.device.chip.transport.node.port_count();
        require(command.qp.special_port().is_none_or(|port| port <= ports), Status::BAD_PARAMETER)?;
        let is_iwarp = command.transport == Transport::IWARP;
        require(is_iwarp == self.device.rnic.is_some(), Status::BAD_PARAMETER)?;
        let mtt = &mut self.device.chip.memory.mtt;
        let mut context = QpContext::new(command, mtt).ok_or(Status::BAD_PARAMETER)?;
        let Dependencies { cqs, srq, .. } = context.wq.dependencies();
        let has_uar =
            command.transport == Transport::XRC_TARGET || self.device.uars.is_open(command.page);
        require(has_uar, Status::NO_SUCH_OBJECT)?;
        for cq in cqs.into_iter().flatten() {
            self.require_cq(cq)?;
        }
        if let Some(srq) = srq {
            let srq =
                self.device.chip.queues.srqs.get(self.env, srq.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
            require(srq.xrc_domain == XrcDomain::NONE, Status::BAD_PARAMETER)?;
            if srq.matches_tags() {
                require(context.wq.enable_tag_matching(srq.pd), Status::BAD_PARAMETER)?;
            }
        }
        self.device.qps.insert(self.env, command.qp.0, context)?;
        self.env.emit(Event::QpRenewed(command.qp));
        Ok(self.count_users(context.wq.dependencies(), 1)?)
    }

    pub(super) fn modify_qp(&mut self, command: &ModifyQp) -> Result<(), CommandError> {
        require_zero(&command.attributes.reserved)?;
        if self.device.chip.transport.link_layer == LinkLayer::INFINIBAND {
            require_zero(&command.attributes.path.mac_end)?;
            require_zero(&command.attributes.alternate_path.mac_end)?;
        }
        let mut qp =
            self.device.qp(self.env, self.now, command.qp)?.ok_or(Status::NO_SUCH_OBJECT)?;
        qp.check_modify(command.mask, &command.attributes)?;
        qp.modify(command.mask, &command.attributes)?;
        if matches!(qp.state(), QpState::ERROR | QpState::RESET) {
            self.disconnect(command.qp);
        }
        Ok(())
    }

    pub(super) fn query_qp(&mut self, command: &QueryQp) -> Result<QpAttributes, CommandError> {
        require_zero(&command.reserved)?;
        let context = self.device.qps.get(self.env, command.qp.0)?;
        Ok(context.ok_or(Status::NO_SUCH_OBJECT)?.query())
    }

    pub(super) fn destroy_qp(&mut self, command: &DestroyQp) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        let mut qp =
            self.device.qp(self.env, self.now, command.qp)?.ok_or(Status::NO_SUCH_OBJECT)?;
        let dependencies = qp.context.wq.dependencies();
        qp.release();
        self.disconnect(command.qp);
        self.device.chip.queues.multicast.forget(command.qp);
        self.device.qps.remove(self.env, command.qp.0)?;
        Ok(self.count_users(dependencies, -1)?)
    }

    pub(super) fn attach(&mut self, command: &Attach) -> Result<(), CommandError> {
        let command = &self.check_group(command)?;
        let context = self.device.qps.get(self.env, command.qp.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
        require(
            context.wq.transport == Transport::UD && command.qp.special_port().is_none(),
            Status::BAD_PARAMETER,
        )?;
        Ok(self.device.chip.queues.multicast.attach(command, context.wq.is_privileged())?)
    }

    pub(super) fn detach(&mut self, Detach { attachment }: &Detach) -> Result<(), CommandError> {
        let attachment = self.check_group(attachment)?;
        Ok(self.device.chip.queues.multicast.detach(&attachment)?)
    }

    /// Returns the attachment with the LID that its group's packets have.
    fn check_group(&self, attachment: &Attach) -> Result<Attach, CommandError> {
        require_zero(&attachment.reserved)?;
        let (is_group, lid) = match self.device.chip.transport.link_layer {
            LinkLayer::ETHERNET => (Gid(attachment.gid).ip().is_multicast(), Lid::FIRST_MULTICAST),
            _ => (attachment.gid[0] == 0xff, attachment.lid),
        };
        require(is_group && lid.is_multicast(), Status::BAD_PARAMETER)?;
        Ok(Attach { lid, ..*attachment })
    }

    fn count_users(&mut self, dependencies: Dependencies, change: i32) -> Result<(), Fatal> {
        if let Some(uar) = dependencies.uar {
            self.device.uars.count_queues(uar, change);
        }
        if let Some(srq) = dependencies.srq {
            let srq = self.device.chip.queues.srqs.get_mut(self.env, srq.0)?.ok_or(Fatal::Icm)?;
            srq.users = srq.users.saturating_add_signed(change);
        }
        dependencies.cqs.into_iter().flatten().try_for_each(|cq| self.count_cq_users(cq, change))
    }
}
