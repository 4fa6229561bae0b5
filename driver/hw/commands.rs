// SPDX-License-Identifier: GPL-2.0

//! The registers and the command queue: starting the device, commanding it and stopping it.

use kernel::{
    device::Bound,
    io::Io,
    pci,
    prelude::*,
    sync::{new_mutex, Arc, Mutex},
    time::{delay::fsleep, Delta, Instant, Monotonic},
};

use super::{uar_table::UarTable, DmaMemory};
use crate::abi::{
    command::{Command, Status},
    limits::PAGE_BYTES,
    pci::{DeviceState, FaultCode, Register, DEVICE_ABI_VERSION, REGISTER_BAR, REGISTER_BAR_BYTES},
    ring::CommandRing,
};

/// A command normally ends before its doorbell's write does. One that a running device leaves
/// pending for this long has hung.
const TIMEOUT: Delta = Delta::from_secs(5);
const POLL_INTERVAL: Delta = Delta::from_micros(50);
/// A poll counts towards the timeout with at most this. It takes longer only if the guest or the
/// device's process has been stopped, and then the command has had no chance to run.
const LONGEST_POLL: Delta = Delta::from_millis(100);
/// Higher error numbers are the kernel's own, and must not reach a process.
const MAX_ERRNO: u16 = 255;

pub(super) type Registers<'bound> = pci::Bar<'bound, REGISTER_BAR_BYTES>;

pub(crate) struct Commands<'bound> {
    pub(super) function: &'bound pci::Device<Bound>,
    pub(super) registers: Arc<Registers<'bound>>,
    queue: Pin<KBox<Mutex<Queue>>>,
    /// The table is here because processes learn from its status pages that the device has stopped.
    pub(super) uars: UarTable<'bound>,
}

struct Queue {
    ring: CommandRing<DmaMemory>,
    stopped: bool,
}

impl<'bound> Commands<'bound> {
    /// Resets the device, and starts it with a new command queue.
    pub(crate) fn start(function: &'bound pci::Device<Bound>) -> Result<Self> {
        let registers = function.iomap_region_sized::<REGISTER_BAR_BYTES>(REGISTER_BAR, c"vhca")?;
        let version = registers.try_read32(Register::ABI_VERSION.0)?;
        if version == u32::MAX {
            dev_err!(function, "the device does not answer\n");
            return Err(ENODEV);
        }
        if version != DEVICE_ABI_VERSION {
            dev_err!(
                function,
                "the device has ABI {version}, and this driver needs {DEVICE_ABI_VERSION}\n"
            );
            return Err(ENODEV);
        }
        let memory = DmaMemory::new(function, PAGE_BYTES)?;
        let address = memory.address().0;
        let queue = Queue {
            ring: CommandRing::new(memory),
            stopped: false,
        };
        let this = Self {
            function,
            registers: Arc::new(registers, GFP_KERNEL)?,
            queue: KBox::pin_init(new_mutex!(queue), GFP_KERNEL)?,
            uars: UarTable::new(function)?,
        };
        // An earlier kernel may have left the device running, with queues in what is now our
        // memory.
        this.reset(Register::RESET)?;
        rdma::pci::set_bus_master(function, true);
        this.write(Register::COMMAND_ADDRESS_LOW, address as u32)?;
        this.write(Register::COMMAND_ADDRESS_HIGH, (address >> 32) as u32)?;
        this.write(Register::START, 1)?;
        Ok(this)
    }

    /// Runs a command. After any failure the device has kept nothing that the command named.
    pub(crate) fn run<C: Command>(&self, command: &C) -> Result<C::Reply> {
        let mut queue = self.queue.lock();
        if queue.stopped {
            return Err(dead_device_error());
        }
        match self.exchange(&mut queue.ring, command) {
            Ok(outcome) => outcome.map_err(errno),
            Err(error) => {
                self.stop_after::<C>(&mut queue, error);
                Err(dead_device_error())
            }
        }
    }

    /// Runs a command that must not fail just because the device is dead, and then gives `None`.
    pub(crate) fn run_if_alive<C: Command>(&self, command: &C) -> Result<Option<C::Reply>> {
        match self.run(command) {
            Err(_) if self.queue.lock().stopped => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Whether the device is running. If not, it does no more DMA and every process knows.
    pub(crate) fn check_alive(&self) -> bool {
        let mut queue = self.queue.lock();
        if !queue.stopped && self.state() != Ok(DeviceState::RUNNING) {
            self.stop(&mut queue, fmt!("the device is not running"));
        }
        !queue.stopped
    }

    /// Runs a command that takes memory back from the device. The caller frees that memory whatever
    /// happens, so a device that refuses is stopped.
    pub(crate) fn release<C: Command>(&self, command: &C) {
        self.insist(command);
    }

    /// Runs a command without which the device cannot go on. A device that refuses is stopped.
    pub(crate) fn insist<C: Command>(&self, command: &C) -> Option<C::Reply> {
        self.run(command)
            .inspect_err(|&error| self.stop_after::<C>(&mut self.queue.lock(), error))
            .ok()
    }

    /// Runs a command as [`Commands::release`] does, unless the object is in use.
    pub(crate) fn release_unless_busy<C: Command>(&self, command: &C) -> Result {
        match self.run(command) {
            Err(error) if error == EBUSY => return Err(error),
            Err(error) => self.stop_after::<C>(&mut self.queue.lock(), error),
            Ok(_) => {}
        }
        Ok(())
    }

    fn exchange<C: Command>(
        &self,
        ring: &mut CommandRing<DmaMemory>,
        command: &C,
    ) -> Result<Result<C::Reply, Status>> {
        self.write(Register::COMMAND_DOORBELL, ring.submit(command))?;
        let mut waited = Delta::ZERO;
        loop {
            if let Some(outcome) = ring.outcome::<C>() {
                return Ok(outcome);
            }
            if waited > TIMEOUT {
                return Err(ETIMEDOUT);
            }
            let start = Instant::<Monotonic>::now();
            if self.state()? != DeviceState::RUNNING {
                return Err(EIO);
            }
            fsleep(POLL_INTERVAL);
            waited += start.elapsed().min(LONGEST_POLL);
        }
    }

    fn stop_after<C: Command>(&self, queue: &mut Queue, error: Error) {
        let name = C::OPCODE.name().unwrap_or_default();
        self.stop(queue, fmt!("{name} failed with {error:?}"));
    }

    /// Ends all DMA, and tells every process that the device is dead.
    fn stop(&self, queue: &mut Queue, cause: core::fmt::Arguments<'_>) {
        if core::mem::replace(&mut queue.stopped, true) {
            return;
        }
        let code = self.read(Register::FAULT).map(FaultCode).ok();
        let name = code.and_then(|code| code.name()).unwrap_or("no answer");
        dev_err!(
            self.function,
            "{cause} (fatal error: {name}); stopping the device\n"
        );
        self.end_dma(Register::RESET);
    }

    /// Stops the device with its objects in place, because the machine is going down.
    pub(crate) fn shut_down(&self) {
        let mut queue = self.queue.lock();
        queue.stopped = true;
        self.end_dma(Register::SHUTDOWN);
    }

    fn end_dma(&self, reset: Register) {
        // The reset fails if the device is gone, or if its registers are not decoded.
        self.reset(reset).ok();
        rdma::pci::set_bus_master(self.function, false);
        self.uars.mark_dead();
    }

    /// Resets the device through `register`, which is `RESET` or `SHUTDOWN`.
    fn reset(&self, register: Register) -> Result {
        self.write(register, 1)?;
        // The read does not pass the write, so the reset is over when it returns.
        (self.state()? == DeviceState::READY)
            .then_some(())
            .ok_or(EIO)
    }

    fn state(&self) -> Result<DeviceState> {
        self.read(Register::STATE).map(DeviceState)
    }

    fn read(&self, register: Register) -> Result<u32> {
        self.registers.try_read32(register.0)
    }

    fn write(&self, register: Register, value: u32) -> Result {
        self.registers.try_write32(value, register.0)
    }
}

impl Drop for Commands<'_> {
    fn drop(&mut self) {
        self.end_dma(Register::RESET);
    }
}

/// Returns the error of a verb on a dead device. Processes get `EIO`. The kernel's own threads get
/// an error that counts as temporary: if `EIO` ends an attempt to reconnect, SunRPC fails every
/// request that is waiting, even on a hard NFS mount.
pub(crate) fn dead_device_error() -> Error {
    if current!().mm().is_some() {
        EIO
    } else {
        ECONNABORTED
    }
}

fn errno(status: Status) -> Error {
    match status {
        Status::BAD_OPCODE => EOPNOTSUPP,
        Status::BAD_PARAMETER | Status::BAD_TRANSITION | Status::NO_SUCH_OBJECT => EINVAL,
        Status::IN_USE => EBUSY,
        Status::FULL => ENOMEM,
        // The driver chooses the numbers of all other objects, so only TCP endpoints can clash.
        Status::EXISTS => Error::from_errno(-(kernel::bindings::EADDRINUSE as i32)),
        _ => status
            .errno()
            .filter(|errno| (1..=MAX_ERRNO).contains(errno))
            .map_or(EIO, |errno| Error::from_errno(-i32::from(errno))),
    }
}
