//! The SMA, which answers the subnet manager.

use vhca_abi::{event::EventKind, limits::PKEYS, pci::DEVICE_ID};

use crate::{
    Node,
    mad::{Field, Refusal, Request, valid_if},
};

const NODE_DESCRIPTION: u16 = 0x10;
const NODE_INFO: u16 = 0x11;
const SWITCH_INFO: u16 = 0x12;
const GUID_INFO: u16 = 0x14;
const PORT_INFO: u16 = 0x15;
const PKEY_TABLE: u16 = 0x16;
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
            (MELLANOX_PORT_INFO, false, _) if self.identity.is_some() => data.fill(0),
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
        data[..4].copy_from_slice(&[1, 1, self.node_type(), self.port_count()]);
        let system_image = (Field(32, 64), self.guid);
        let node = (Field(96, 64), self.guid);
        let port_guid = (Field(160, 64), self.port(self.addressed_port(port)).guid);
        let partitions = (Field(224, 16), PKEYS as u64);
        let device = (Field(240, 16), self.identity.map_or(DEVICE_ID, |card| card.part).into());
        let revision = (Field(256, 32), self.identity.map_or(1, |card| card.revision).into());
        let local_port = (Field(288, 8), port.into());
        let vendor =
            (Field(296, 24), self.identity.map_or(self.guid >> 40, |card| card.vendor.into()));
        for (field, value) in
            [system_image, node, port_guid, partitions, device, revision, local_port, vendor]
        {
            field.set(data, value);
        }
    }

    fn port_info(
        &mut self,
        request: Request,
        hide_m_key: bool,
        data: &mut [u8],
    ) -> Result<(), Refusal> {
        // The top bit only says that the manager knows of extended speeds.
        let number = match request.modifier & !(1 << 31) {
            0 => self.addressed_port(request.port).into(),
            number => number,
        };
        valid_if(self.has_port(number))?;
        let has_addresses = self.addressed_port(number as u8) == number as u8;
        let port = self.port_mut(number as u8);
        let outcome = if request.is_set { port.write_info(has_addresses, data) } else { Ok(()) };
        port.read_info(request.port, hide_m_key, data);
        outcome
    }

    /// The whole table is one block, and a switch has it only for port 0.
    fn pkey_table(&mut self, request: Request, data: &mut [u8]) -> Result<(), Refusal> {
        let port_bits = if self.tables.is_some() { 0 } else { 0xffff_0000 };
        valid_if(request.modifier & !port_bits == 0)?;
        let port = self.port_mut(self.addressed_port(request.port));
        let (entries, _) = data.as_chunks_mut::<2>();
        let before = port.pkeys;
        for (pkey, bytes) in port.pkeys.iter_mut().zip(entries) {
            if request.is_set {
                *pkey = u16::from_be_bytes(*bytes);
            }
            *bytes = pkey.to_be_bytes();
        }
        if port.pkeys != before {
            port.report(EventKind::PKEY_CHANGE);
        }
        Ok(())
    }
}
