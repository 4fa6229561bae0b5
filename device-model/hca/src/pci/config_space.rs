//! PCI configuration space: a type 0 header, and the capabilities MSI-X and PCI Express.

use vhca_abi::pci::{
    CLASS_CODE, DEVICE_ID, DOORBELL_BAR, DOORBELL_BAR_BYTES, REGISTER_BAR, REGISTER_BAR_BYTES,
    Register, VECTORS, VENDOR_ID,
};

use crate::config::PcieLink;

/// The size of configuration space.
pub(crate) const CONFIG_SPACE_BYTES: usize = 256;

const IDS: usize = 0x00;
const COMMAND_AND_STATUS: usize = 0x04;
const REVISION_AND_CLASS: usize = 0x08;
const FIRST_BAR: usize = 0x10;
const SUBSYSTEM_IDS: usize = 0x2c;
const CAPABILITIES_POINTER: usize = 0x34;
const MSIX_CAPABILITY: usize = 0x40;
const EXPRESS_CAPABILITY: usize = 0x60;
const DEVICE_CAPABILITIES: usize = EXPRESS_CAPABILITY + 0x04;
const DEVICE_CONTROL: usize = EXPRESS_CAPABILITY + 0x08;
const LINK_CAPABILITIES: usize = EXPRESS_CAPABILITY + 0x0c;
const LINK_CONTROL_AND_STATUS: usize = EXPRESS_CAPABILITY + 0x10;
const LINK_CAPABILITIES_2: usize = EXPRESS_CAPABILITY + 0x2c;
const LINK_CONTROL_2: usize = EXPRESS_CAPABILITY + 0x30;

const COMMAND_MEMORY: u32 = 1 << 1;
const COMMAND_BUS_MASTER: u32 = 1 << 2;
const STATUS_CAPABILITIES: u32 = 1 << 20;
const BAR_64_BIT: u32 = 1 << 2;
const MSIX_ID: u32 = 0x11;
const MSIX_MASK_AND_ENABLE: u32 = 3 << 30;
const REVISION: u32 = 1;
/// The capability's id, its version 2, and the type of an endpoint.
const EXPRESS_ENDPOINT: u32 = 0x10 | (2 << 16);
/// TLPs of up to 256 bytes, extended tags and role-based error reporting.
const EXPRESS_FEATURES: u32 = 1 | (1 << 5) | (1 << 15);
/// Relaxed ordering, no-snoop and read requests of 512 bytes, as after any reset.
const USUAL_DEVICE_CONTROL: u32 = 0x2810;

#[derive(Clone)]
pub(crate) struct ConfigSpace {
    bytes: [u8; CONFIG_SPACE_BYTES],
    writable: [u8; CONFIG_SPACE_BYTES],
}

impl ConfigSpace {
    pub(crate) fn new(link: PcieLink) -> Self {
        let mut space = Self { bytes: [0; CONFIG_SPACE_BYTES], writable: [0; CONFIG_SPACE_BYTES] };
        let ids = u32::from(VENDOR_ID) | (u32::from(DEVICE_ID) << 16);
        space.define(IDS, ids, 0);
        space.define(COMMAND_AND_STATUS, STATUS_CAPABILITIES, COMMAND_MEMORY | COMMAND_BUS_MASTER);
        space.define(REVISION_AND_CLASS, REVISION | (CLASS_CODE << 8), 0);
        for (bar, size) in [(REGISTER_BAR, REGISTER_BAR_BYTES), (DOORBELL_BAR, DOORBELL_BAR_BYTES)]
        {
            let offset = FIRST_BAR + 4 * bar as usize;
            space.define(offset, BAR_64_BIT, !(size as u32 - 1));
            space.define(offset + 4, 0, u32::MAX);
        }
        space.define(SUBSYSTEM_IDS, ids, 0);
        space.define(CAPABILITIES_POINTER, MSIX_CAPABILITY as u32, 0);
        let next = (EXPRESS_CAPABILITY as u32) << 8;
        space.define(MSIX_CAPABILITY, MSIX_ID | next | ((VECTORS - 1) << 16), MSIX_MASK_AND_ENABLE);
        space.define(MSIX_CAPABILITY + 4, Register::MSIX_TABLE.0 as u32 | REGISTER_BAR, 0);
        space.define(MSIX_CAPABILITY + 8, Register::MSIX_PENDING.0 as u32 | REGISTER_BAR, 0);
        space.define_express(link);
        space
    }

    /// The link is always trained to its full speed and width.
    fn define_express(&mut self, PcieLink { generation, lanes }: PcieLink) {
        let speed_and_width = u32::from(generation) | (u32::from(lanes) << 4);
        self.define(EXPRESS_CAPABILITY, EXPRESS_ENDPOINT, 0);
        self.define(DEVICE_CAPABILITIES, EXPRESS_FEATURES, 0);
        self.define(DEVICE_CONTROL, USUAL_DEVICE_CONTROL, 0x7fff);
        self.define(LINK_CAPABILITIES, speed_and_width, 0);
        self.define(LINK_CONTROL_AND_STATUS, speed_and_width << 16, 0xc8);
        self.define(LINK_CAPABILITIES_2, (2 << generation) - 2, 0);
        self.define(LINK_CONTROL_2, generation.into(), 0);
    }

    pub(crate) fn read(&self, offset: usize, data: &mut [u8]) {
        data.fill(0);
        data.iter_mut().zip(self.bytes.iter().skip(offset)).for_each(|(to, from)| *to = *from);
    }

    pub(crate) fn write(&mut self, offset: usize, data: &[u8]) {
        for ((byte, mask), new) in self.bytes.iter_mut().zip(self.writable).skip(offset).zip(data) {
            *byte = (*byte & !mask) | (new & mask);
        }
    }

    #[inline]
    pub(crate) fn is_bus_master(&self) -> bool {
        u32::from(self.bytes[COMMAND_AND_STATUS]) & COMMAND_BUS_MASTER != 0
    }

    pub(crate) fn decodes_memory(&self) -> bool {
        u32::from(self.bytes[COMMAND_AND_STATUS]) & COMMAND_MEMORY != 0
    }

    fn define(&mut self, offset: usize, value: u32, writable: u32) {
        self.bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        self.writable[offset..offset + 4].copy_from_slice(&writable.to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_writing_ones(offset: usize) -> u32 {
        let (mut space, mut data) =
            (ConfigSpace::new(PcieLink { generation: 4, lanes: 16 }), [0; 4]);
        space.write(offset, &[0xff; 4]);
        space.read(offset, &mut data);
        u32::from_le_bytes(data)
    }

    #[test]
    fn the_identity_is_read_only_and_the_bars_report_their_sizes() {
        assert_eq!(after_writing_ones(0x00), 0x10f7_1af4);
        assert_eq!(after_writing_ones(0x08), 0x0207_0001);
        assert_eq!(after_writing_ones(0x10), 0xffff_c004);
        assert_eq!(after_writing_ones(0x18), 0xff80_0004);
    }

    #[test]
    fn the_link_has_its_speed_and_width_and_software_cannot_change_them() {
        assert_eq!(after_writing_ones(LINK_CAPABILITIES), 0x104);
        assert_eq!(after_writing_ones(LINK_CONTROL_AND_STATUS) >> 16, 0x104);
        assert_eq!(after_writing_ones(LINK_CAPABILITIES_2), 0b1_1110);
    }

    #[test]
    fn accesses_past_the_end_read_zero() {
        assert_eq!(after_writing_ones(254), 0);
        assert_eq!(after_writing_ones(usize::MAX), 0);
    }
}
