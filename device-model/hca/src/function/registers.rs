//! The accesses that trap: configuration space and the register BAR.

use vhca_abi::{
    annotation::Diagnostics,
    ids::{DmaAddress, UarIndex},
    limits::PAGE_BYTES,
    pci::{DEVICE_ABI_VERSION, FaultCode, Register, WAKE_KICKS},
};

use super::{Hca, State};
use crate::{
    bus::Direction,
    device::Device,
    env::Env,
    fatal::Fatal,
    observe::{Event, Object, ProcessEvent, StrictRule},
    time::Time,
};

impl Hca {
    /// Reads configuration space.
    pub fn read_config(&self, env: &Env, offset: usize, data: &mut [u8]) {
        env.emit(Event::Trapped(Direction::Read));
        if self.is_removed { data.fill(u8::MAX) } else { self.config_space.read(offset, data) }
    }

    /// Writes configuration space.
    pub fn write_config(&mut self, env: &Env, offset: usize, data: &[u8]) {
        env.emit(Event::Trapped(Direction::Write));
        if self.is_removed {
            return;
        }
        let was_master = self.config_space.is_bus_master();
        let was_decoding = self.config_space.decodes_memory();
        self.config_space.write(offset, data);
        let has_lost_master = was_master && !self.config_space.is_bus_master();
        // Without memory space doorbells are lost, and a UAR's ring cannot go on past a gap.
        if has_lost_master || (was_decoding && !self.config_space.decodes_memory()) {
            self.disable(env);
        }
    }

    /// Stops for good, with no DMA. Whoever turns bus mastering on again may be another kernel, which
    /// uses the old one's queues and MRs for other things.
    fn disable(&mut self, env: &Env) {
        // An MSI-X message is a DMA write too.
        self.interrupts = 0;
        if !matches!(self.state, State::Running(_)) {
            return;
        }
        // QEMU turns the BARs off too when the machine restarts, which is no driver's doing.
        if self.config_space.decodes_memory() {
            env.emit(Event::Teardown("turned bus mastering off"));
        } else {
            env.emit(Event::DriverGone);
        }
        self.state = State::Failed(self.take_node(), FaultCode::DISABLED);
    }

    /// Reads the register BAR. What is not a readable register reads as zero.
    pub fn read_register(&self, env: &Env, offset: usize, data: &mut [u8]) {
        env.emit(Event::Trapped(Direction::Read));
        if self.is_removed {
            return data.fill(u8::MAX);
        }
        data.fill(0);
        let (state, fault) = self.device_state();
        let value = match (Register(offset), data.len()) {
            (Register::ABI_VERSION, 4) => DEVICE_ABI_VERSION,
            (Register::STATE, 4) => state.0,
            (Register::FAULT, 4) => fault.0,
            (Register::COMMAND_ADDRESS_LOW, 4) => self.command_address as u32,
            (Register::COMMAND_ADDRESS_HIGH, 4) => (self.command_address >> 32) as u32,
            _ => return refuse(env, offset, &format!("a read of {} bytes", data.len())),
        };
        data.copy_from_slice(&value.to_le_bytes());
    }

    /// Writes the register BAR. Commands have run, and a reset is over, when this returns.
    pub fn write_register(&mut self, env: &Env, now: Time, offset: usize, data: &[u8]) {
        env.emit(Event::Trapped(Direction::Write));
        if self.is_removed {
            return;
        }
        let register = Register(offset);
        let value = match data.split_first_chunk() {
            Some((&low, [])) => u32::from_le_bytes(low),
            Some((&low, [0, 0, 0, 0])) if register == Register::WAKE => u32::from_le_bytes(low),
            _ => return refuse(env, offset, &format!("a write of {} bytes", data.len())),
        };
        const LOW: u64 = u32::MAX as u64;
        match (register, value) {
            (Register::RESET | Register::SHUTDOWN, 1) => {
                if register == Register::SHUTDOWN {
                    env.emit(Event::DriverGone);
                } else if self.device().is_some() {
                    env.emit(Event::Teardown("reset the device"));
                }
                self.state = State::Ready(self.take_node());
                self.interrupts = 0;
            }
            (Register::COMMAND_ADDRESS_LOW, _) => {
                self.command_address = (self.command_address & !LOW) | u64::from(value);
            }
            (Register::COMMAND_ADDRESS_HIGH, _) => {
                self.command_address = (self.command_address & LOW) | (u64::from(value) << 32);
            }
            (Register::START, 1) if matches!(self.state, State::Ready(_)) => self.start(env),
            (Register::COMMAND_DOORBELL, _) => {
                match self.run(env, |device| device.run_commands(env, now, value)) {
                    Some(()) => {}
                    // The driver may not know of the fatal error yet, so this is no breach.
                    None if matches!(self.state, State::Failed(..)) => {
                        env.emit(Event::BadRegisterAccess)
                    }
                    None => {
                        refuse(env, offset, "a command before START, or without bus mastering,")
                    }
                }
            }
            (Register::WAKE, _) => {
                env.emit(Event::UarWoken);
                let (index, kicks) = (UarIndex(value & !WAKE_KICKS), value & WAKE_KICKS != 0);
                self.run(env, |device| device.uars.wake(env, now, index, kicks));
            }
            _ => refuse(env, offset, &format!("a write of {value:#x}")),
        }
    }

    fn start(&mut self, env: &Env) {
        env.emit(Event::Started);
        if env.diagnostics != Diagnostics::NONE {
            env.emit(Event::Process(&ProcessEvent::DeviceStarted));
        }
        env.fault_rules.borrow_mut().forget_qps();
        if self.command_address.is_multiple_of(PAGE_BYTES as u64) {
            let device =
                Device::new(self.take_node(), &self.config, DmaAddress(self.command_address));
            self.state = State::Running(Box::new(device));
        } else {
            self.fail(env, Fatal::CommandQueue);
        }
    }
}

fn refuse(env: &Env, offset: usize, access: &str) {
    // QEMU keeps the MSI-X table itself, but passes on reads of the pending bits.
    if offset < Register::MSIX_TABLE.0 {
        env.emit(Event::BadRegisterAccess);
        let name = Register(offset).name().unwrap_or("this offset");
        let text = format!("{access} is not what {name} takes now");
        env.breach(StrictRule::BadRegister, Object::Register(offset), &text);
    }
}
