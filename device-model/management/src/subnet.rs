//! The SMA, which answers the subnet manager.

use vhca_abi::{limits::PKEYS, pci::DEVICE_ID};

use crate::{
    Model, Node,
    mad::{Field, Refusal, Request, valid_if},
};

const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
const SWITCH_INFO: u16 = 0x12;
const GUID_INFO: u16 = 0x14;
const PORT_INFO: u16 = 0x15;
const PKEY_TABLE: u16 = 0x16;
const LANE_MAP: u16 = 0x17;
const ARBITRATION_TABLE: u16 = 0x18;
const LINEAR_TABLE: u16 = 0x19;
const MULTICAST_TABLE: u16 = 0x1b;
/// opensm and ibnetdiscover ask a Mellanox card for this, to learn whether its link is FDR10.
const MELLANOX_PORT_INFO: u16 = 0xff90;

impl Node {
    pub(crate) fn run_sma(
        &mut self,
        request: Request,
        hide_m_key: bool,
        data: &mut [u8],
    ) -> Result<(), Refusal> {
        let own = self.addressed_port(request.port);
        match (request.attribute, request.is_set, &mut self.tables) {
            (NODE_DESCRIPTION, false, _) => data.copy_from_slice(&self.description_bytes()),
            (NODE_INFO, false, _) => self.node_info(request.port, data),
            (GUID_INFO, false, _) => {
                valid_if(request.modifier == 0)?;
                data.fill(0);
                Field(0, 64).set(data, self.port(own).guid);
            }
            (MELLANOX_PORT_INFO, ..) => {
                self.port_mut(self.named_port(request)?).mellanox_info(request.is_set, data);
            }
            (LANE_MAP, ..) => return self.lane_map(request, data),
            (ARBITRATION_TABLE, ..) => return self.arbitration_table(request, data),
            (PORT_INFO, ..) => return self.port_info(request, hide_m_key, data),
            (PKEY_TABLE, ..) => return self.pkey_table(request, data),
            (SWITCH_INFO, _, Some(tables)) => return tables.switch_info(request, data),
            (LINEAR_TABLE, _, Some(tables)) => return tables.linear_block(request, data),
            (MULTICAST_TABLE, _, Some(tables)) => return tables.multicast_block(request, data),
            _ => return Err(Refusal::Unsupported),
        }
        Ok(())
    }

    fn node_info(&self, port: u8, data: &mut [u8]) {
        data.fill(0);
        data[..4].copy_from_slice(&[1, 1, self.node_type as u8, self.port_count()]);
        let own = Model { vendor: (self.guid >> 40) as u32, device: DEVICE_ID };
        let card = self.identity.map(|card| Model { vendor: card.vendor, device: card.part });
        let model = card.or(self.model).unwrap_or(own);
        Field(32, 64).set(data, self.system_guid);
        Field(96, 64).set(data, self.guid);
        Field(160, 64).set(data, self.port(self.addressed_port(port)).guid);
        Field(224, 16).set(data, PKEYS as u64);
        Field(240, 16).set(data, model.device);
        Field(256, 32).set(data, self.identity.map_or(1, |card| card.revision));
        Field(288, 8).set(data, port);
        Field(296, 24).set(data, model.vendor);
    }

    /// The port that the modifier of a PortInfo names.
    fn named_port(&self, request: Request) -> Result<u8, Refusal> {
        // The top bit only says that the manager knows of extended speeds.
        let number = match request.modifier & !(1 << 31) {
            0 => self.addressed_port(request.port).into(),
            number => number,
        };
        valid_if(self.has_port(number)).map(|()| number as u8)
    }

    fn port_info(
        &mut self,
        request: Request,
        hide_m_key: bool,
        data: &mut [u8],
    ) -> Result<(), Refusal> {
        let number = self.named_port(request)?;
        let has_addresses = self.addressed_port(number) == number;
        let port = self.port_mut(number);
        let outcome = if request.is_set { port.write_info(has_addresses, data) } else { Ok(()) };
        port.read_info(request.port, hide_m_key, data);
        outcome
    }
}
