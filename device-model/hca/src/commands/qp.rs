//! Commands for queue pairs.

use vhca_abi::{
    command::{Attach, CreateQp, DestroyQp, Detach, LinkLayer, ModifyQp, QueryQp, Status},
    ids::{Lid, XrcDomain},
    qp::{QpAttributes, Transport},
};
use vhca_wire::Gid;

use super::{Executor, Failure, require, require_zero};
use crate::{
    fatal::Fatal,
    observe::event::Event,
    qp::context::{Dependencies, QpContext},
};

impl Executor<'_> {
    pub(super) fn create_qp(&mut self, command: &CreateQp) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        require_zero(&[command.pages.reserved, command.shape.reserved])?;
        let ports = self.device.qps.units.node.port_count();
        require(command.qp.special_port().is_none_or(|port| port <= ports), Status::BAD_PARAMETER)?;
        let mtt = &mut self.device.qps.units.memory.mtt;
        let mut context = QpContext::new(command, mtt).ok_or(Status::BAD_PARAMETER)?;
        let Dependencies { cqs, srq, .. } = context.dependencies();
        let has_page =
            command.transport == Transport::XRC_TARGET || self.device.pages.is_open(command.page);
        require(has_page, Status::NO_SUCH_OBJECT)?;
        for cq in cqs.into_iter().flatten() {
            self.require_cq(cq)?;
        }
        if let Some(srq) = srq {
            let srq =
                self.device.qps.units.srqs.get(self.env, srq.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
            require(srq.xrc_domain == XrcDomain::NONE, Status::BAD_PARAMETER)?;
            if srq.matches_tags() {
                context = context.for_tags(srq.pd).ok_or(Status::BAD_PARAMETER)?;
            }
        }
        self.device.qps.table.insert(self.env, command.qp.0, context)??;
        self.env.emit(Event::QpRenewed(command.qp));
        Ok(self.count_users(context.dependencies(), 1)?)
    }

    pub(super) fn modify_qp(&mut self, command: &ModifyQp) -> Result<(), Failure> {
        require_zero(&command.attributes.reserved)?;
        if self.device.qps.units.link_layer == LinkLayer::INFINIBAND {
            require_zero(&command.attributes.path.mac_end)?;
            require_zero(&command.attributes.alternate_path.mac_end)?;
        }
        let mut qp =
            self.device.qps.get(self.env, self.now, command.qp)?.ok_or(Status::NO_SUCH_OBJECT)?;
        let ports =
            command.qp.special_port().map_or(1..=qp.units.node.port_count(), |own| own..=own);
        qp.context.check_change(command.mask, &command.attributes, ports, qp.units)?;
        Ok(qp.modify(command.mask, &command.attributes)?)
    }

    pub(super) fn query_qp(&mut self, command: &QueryQp) -> Result<QpAttributes, Failure> {
        require_zero(&command.reserved)?;
        let context = self.device.qps.table.get(self.env, command.qp.0)?;
        Ok(context.ok_or(Status::NO_SUCH_OBJECT)?.report())
    }

    pub(super) fn destroy_qp(&mut self, command: &DestroyQp) -> Result<(), Failure> {
        require_zero(&command.reserved)?;
        let qps = &mut self.device.qps;
        let mut qp = qps.get(self.env, self.now, command.qp)?.ok_or(Status::NO_SUCH_OBJECT)?;
        let dependencies = qp.context.dependencies();
        if qp.context.transport == Transport::UD {
            qp.units.groups.forget(command.qp);
        }
        qp.let_go();
        qps.table.remove(self.env, command.qp.0)?;
        Ok(self.count_users(dependencies, -1)?)
    }

    pub(super) fn attach(&mut self, command: &Attach) -> Result<(), Failure> {
        let command = &self.check_group(command)?;
        let qps = &mut self.device.qps;
        let context = qps.table.get(self.env, command.qp.0)?.ok_or(Status::NO_SUCH_OBJECT)?;
        require(
            context.transport == Transport::UD && command.qp.special_port().is_none(),
            Status::BAD_PARAMETER,
        )?;
        Ok(qps.units.groups.attach(command, context.is_privileged())?)
    }

    pub(super) fn detach(&mut self, Detach { attachment }: &Detach) -> Result<(), Failure> {
        let attachment = self.check_group(attachment)?;
        Ok(self.device.qps.units.groups.detach(&attachment)?)
    }

    /// Returns the attachment with the LID that its group's packets have.
    fn check_group(&self, attachment: &Attach) -> Result<Attach, Failure> {
        require_zero(&attachment.reserved)?;
        let (is_group, lid) = match self.device.qps.units.link_layer {
            LinkLayer::ETHERNET => (Gid(attachment.gid).ip().is_multicast(), Lid::FIRST_MULTICAST),
            _ => (attachment.gid[0] == 0xff, attachment.lid),
        };
        require(is_group && lid.is_multicast(), Status::BAD_PARAMETER)?;
        Ok(Attach { lid, ..*attachment })
    }

    fn count_users(&mut self, dependencies: Dependencies, change: i32) -> Result<(), Fatal> {
        if let Some(page) = dependencies.page {
            self.device.pages.count_queues(page, change);
        }
        if let Some(srq) = dependencies.srq {
            let srq = self.device.qps.units.srqs.get_mut(self.env, srq.0)?.ok_or(Fatal::Icm)?;
            srq.users = srq.users.saturating_add_signed(change);
        }
        dependencies.cqs.into_iter().flatten().try_for_each(|cq| self.count_cq_users(cq, change))
    }
}
