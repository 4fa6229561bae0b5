//! The address ranges that the PCI function decodes.

use vhca_abi::pci::{DOORBELL_BAR_BYTES, REGISTER_BAR_BYTES};
use vm_memory::{Bytes, VolatileMemory};

use super::Hca;
use crate::{bus::Direction, env::Env, observe::Event, pci::CONFIG_SPACE_BYTES, time::Time};

/// A BAR or configuration space, which VFIO calls a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VfioRegion {
    /// The BAR whose every access traps.
    Registers,
    /// The BAR of the UARs and device memory. A VMM that traps it works too, but slowly.
    Doorbells,
    /// Configuration space.
    Config,
}

/// An access that is not within its VFIO region.
#[derive(Debug, thiserror::Error)]
#[error("{length} bytes at {offset:#x} are not within the region's {:#x}", region.bytes())]
pub struct OutOfRange {
    region: VfioRegion,
    offset: u64,
    length: usize,
}

impl VfioRegion {
    /// Returns the VFIO region with this index, if it exists.
    pub fn from_index(index: u32) -> Option<Self> {
        const CONFIG_INDEX: u32 = 7;
        match index {
            vhca_abi::pci::REGISTER_BAR => Some(Self::Registers),
            vhca_abi::pci::DOORBELL_BAR => Some(Self::Doorbells),
            CONFIG_INDEX => Some(Self::Config),
            _ => None,
        }
    }

    /// Returns the size of the VFIO region.
    pub fn bytes(self) -> usize {
        match self {
            Self::Registers => REGISTER_BAR_BYTES,
            Self::Doorbells => DOORBELL_BAR_BYTES,
            Self::Config => CONFIG_SPACE_BYTES,
        }
    }

    /// The offset of an access, if that is within it.
    pub fn check(self, offset: u64, length: usize) -> Result<usize, OutOfRange> {
        let fits = |start: &usize| start.checked_add(length).is_some_and(|end| end <= self.bytes());
        usize::try_from(offset).ok().filter(fits).ok_or(OutOfRange { region: self, offset, length })
    }
}

impl Hca {
    /// Answers a trapped read.
    pub fn read(
        &self,
        env: &Env,
        region: VfioRegion,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), OutOfRange> {
        let start = region.check(offset, data.len())?;
        match region {
            VfioRegion::Registers => self.read_register(env, start, data),
            VfioRegion::Config => self.read_config(env, start, data),
            VfioRegion::Doorbells => {
                env.emit(Event::Trapped(Direction::Read));
                // Only an empty access at the very end can fail.
                env.bus.bar.as_volatile_slice().read_slice(data, start).ok();
            }
        }
        Ok(())
    }

    /// Takes a trapped write.
    pub fn write(
        &mut self,
        env: &Env,
        now: Time,
        region: VfioRegion,
        offset: u64,
        data: &[u8],
    ) -> Result<(), OutOfRange> {
        let start = region.check(offset, data.len())?;
        match region {
            VfioRegion::Registers => self.write_register(env, now, start, data),
            VfioRegion::Config => self.write_config(env, start, data),
            VfioRegion::Doorbells => {
                env.emit(Event::Trapped(Direction::Write));
                env.bus.bar.as_volatile_slice().write_slice(data, start).ok();
            }
        }
        Ok(())
    }
}
