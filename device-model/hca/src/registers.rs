//! The accesses that trap: configuration space and the register BAR.

use vhca_abi::{
    ids::{DmaAddress, PageNumber},
    limits::PAGE_BYTES,
    pci::{DEVICE_ABI_VERSION, Register},
};

use crate::{Bus, Hca, State, Time, device::Device, fault::Fault};

impl Hca {
    /// Reads configuration space.
    pub fn read_config(&self, bus: &Bus, offset: usize, data: &mut [u8]) {
        bus.counters.trapped.reads.count();
        self.config_space.read(offset, data);
    }

    /// Writes configuration space.
    pub fn write_config(&mut self, bus: &Bus, offset: usize, data: &[u8]) {
        bus.counters.trapped.writes.count();
        self.config_space.write(offset, data);
    }

    /// Reads the register BAR. What is not a readable register reads as zero.
    pub fn read_register(&self, bus: &Bus, offset: usize, data: &mut [u8]) {
        bus.counters.trapped.reads.count();
        data.fill(0);
        let (state, fault) = self.device_state();
        let value = match (Register(offset), data.len()) {
            (Register::ABI_VERSION, 4) => DEVICE_ABI_VERSION,
            (Register::STATE, 4) => state.0,
            (Register::FAULT, 4) => fault.0,
            (Register::COMMAND_ADDRESS_LOW, 4) => self.command_address as u32,
            (Register::COMMAND_ADDRESS_HIGH, 4) => (self.command_address >> 32) as u32,
            _ => return refuse(bus, offset),
        };
        data.copy_from_slice(&value.to_le_bytes());
    }

    /// Writes the register BAR. Commands have run, and a reset is over, when this returns.
    pub fn write_register(&mut self, bus: &Bus, now: Time, offset: usize, data: &[u8]) {
        bus.counters.trapped.writes.count();
        let register = Register(offset);
        let value = match data.split_first_chunk() {
            Some((&low, [])) => u32::from_le_bytes(low),
            Some((&low, [0, 0, 0, 0])) if register == Register::WAKE => u32::from_le_bytes(low),
            _ => return refuse(bus, offset),
        };
        const LOW: u64 = u32::MAX as u64;
        match (register, value) {
            (Register::RESET, 1) => {
                (self.state, self.interrupts) = (State::Ready(self.take_node()), 0)
            }
            (Register::COMMAND_ADDRESS_LOW, _) => {
                self.command_address = (self.command_address & !LOW) | u64::from(value);
            }
            (Register::COMMAND_ADDRESS_HIGH, _) => {
                self.command_address = (self.command_address & LOW) | (u64::from(value) << 32);
            }
            (Register::START, 1) if matches!(self.state, State::Ready(_)) => self.start(bus),
            (Register::COMMAND_DOORBELL, _) => {
                if self.run(bus, |device| device.run_commands(bus, now, value)).is_none() {
                    refuse(bus, offset);
                }
            }
            (Register::WAKE, _) => {
                bus.counters.trapped.wakes.count();
                self.run(bus, |device| device.pages.wake(bus, now, PageNumber(value)));
            }
            _ => refuse(bus, offset),
        }
    }

    fn start(&mut self, bus: &Bus) {
        if self.command_address.is_multiple_of(PAGE_BYTES as u64) {
            self.state = State::Running(Box::new(Device::new(
                self.take_node(),
                &self.config,
                DmaAddress(self.command_address),
            )));
        } else {
            self.fail(bus, Fault::CommandQueue);
        }
    }
}

fn refuse(bus: &Bus, offset: usize) {
    // QEMU keeps the MSI-X table itself, but passes on reads of the pending bits.
    if offset < Register::MSIX_TABLE.0 {
        tracing::debug!(
            "an access to register {offset:#x} has the wrong offset, size or value, or comes at the wrong time"
        );
        bus.counters.errors.registers.count();
    }
}
