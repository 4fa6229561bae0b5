//! Commands for the ports, the SMA and the PMA.

use vhca_abi::{
    command::{ModifyPort, PortInfo, ProcessMad, QueryPort, SetGid, SetNetdev, Status},
    ids::Mac,
    qp::LinkLayer,
};
use vhca_faults::Purpose;
use vhca_management::{GidEntry, Mad, Netdev, Port};
use vhca_wire::{Gid, Mtu};

use super::{Executor, require, require_zero};
use crate::fatal::CommandError;

impl Executor<'_> {
    pub(super) fn query_port(&mut self, command: &QueryPort) -> Result<PortInfo, CommandError> {
        require_zero(&command.reserved)?;
        let describe =
            if self.is_on_ethernet() { Port::describe_on_ethernet } else { Port::describe };
        Ok(describe(self.port(command.port)?))
    }

    pub(super) fn set_gid(
        &mut self,
        &SetGid { gid, port, index, vlan, mac, is_v1, reserved }: &SetGid,
    ) -> Result<(), CommandError> {
        require(self.device.chip.transport.link_layer == LinkLayer::ETHERNET, Status::BAD_OPCODE)?;
        require_zero(&reserved)?;
        let is_valid = index < self.gid_entries() && is_v1 <= 1 && !mac.is_multicast();
        let port = self.port(port)?;
        require(is_valid, Status::BAD_PARAMETER)?;
        let mac = Some(mac).filter(|&mac| mac != Mac::default());
        port.set_gid(index.into(), GidEntry { gid: Gid(gid), vlan, mac, is_v1: is_v1 == 1 });
        Ok(())
    }

    pub(super) fn set_netdev(&mut self, command: &SetNetdev) -> Result<(), CommandError> {
        require(self.is_on_ethernet(), Status::BAD_OPCODE)?;
        require_zero(&command.reserved)?;
        self.port(command.port)?;
        require(command.up <= 1 && !command.mac.is_multicast(), Status::BAD_PARAMETER)?;
        let netdev = Netdev {
            is_up: command.up == 1,
            mac: Some(command.mac).filter(|&mac| mac != Mac::default()),
            mtu: Mtu::from_code(command.mtu).ok_or(Status::BAD_PARAMETER)?,
            ip_mtu: if command.ip_mtu == 0 { Netdev::default().ip_mtu } else { command.ip_mtu },
        };
        self.device.chip.transport.node.set_netdev(command.port as u8, netdev);
        Ok(())
    }

    pub(super) fn modify_port(&mut self, command: &ModifyPort) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        self.port(command.port)?;
        let node = &mut self.device.chip.transport.node;
        let is_allowed = node.change_capabilities(command.port as u8, command.set, command.clear);
        require(is_allowed, Status::BAD_PARAMETER)
    }

    pub(super) fn process_mad(&mut self, command: &ProcessMad) -> Result<(), CommandError> {
        require_zero(&command.reserved)?;
        self.port(command.port)?;
        let mut mad = Mad(self.env.read_value(Purpose::Command, command.address)?);
        let is_answered = self.device.chip.transport.node.answer(command.port as u8, &mut mad);
        require(is_answered, Status::BAD_PARAMETER)?;
        Ok(self.env.write(Purpose::Command, command.address, &mad.0)?)
    }

    pub(super) fn is_on_ethernet(&self) -> bool {
        self.device.chip.transport.link_layer.is_ethernet()
    }

    pub(super) fn port(&mut self, number: u32) -> Result<&mut Port, CommandError> {
        let node = &mut self.device.chip.transport.node;
        require(node.has_port(number), Status::NO_SUCH_OBJECT)?;
        Ok(node.port_mut(number as u8))
    }
}
