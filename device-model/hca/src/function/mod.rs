//! The PCI function: its states from reset to failure, and all that its owner can ask of it.

mod contexts;
mod diagnostics;
mod frames;
mod registers;
mod stepping;
mod timed_faults;
mod vfio_regions;

use vhca_abi::pci::{DeviceState, FaultCode};
use vhca_management::Node;

pub use self::{
    contexts::Contexts,
    vfio_regions::{OutOfRange, VfioRegion},
};
use crate::{
    config::Config,
    device::Device,
    env::Env,
    fatal::Fatal,
    identity,
    link::{PacketBatch, Quantum, TxClass},
    observe::{DropCause, Event, Object, StrictRule},
    pci::ConfigSpace,
    rnic::Rnic,
    time::Time,
};

/// An HCA, which is one PCI function.
pub struct Hca {
    config: Config,
    config_space: ConfigSpace,
    command_address: u64,
    state: State,
    /// The MSI-X vectors to raise, a bit for each.
    interrupts: u32,
    /// Whether a fault rule has pulled the HCA out of its slot.
    is_removed: bool,
}

/// The ports, the SMA and the PMA outlive every reset, so each state has the [`Node`].
// A plain discriminant is quicker to read than one that is packed into a field.
#[repr(u8)]
enum State {
    Ready(Node),
    Running(Box<Device>),
    Failed(Node, FaultCode),
}

impl Hca {
    /// An HCA just after power-on. Its caches take no memory until a driver starts it.
    pub fn new(mut node: Node, config: Config) -> Self {
        node.identity = (config.identity != identity::OWN).then_some(config.identity);
        Self {
            config,
            config_space: ConfigSpace::new(config.pcie_link),
            command_address: 0,
            state: State::Ready(node),
            interrupts: 0,
            is_removed: false,
        }
    }

    /// Returns the HCA's parameters.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Changes the HCA's parameters, from the next time that a driver starts it.
    pub fn configure(&mut self, config: Config) {
        self.config = config;
    }

    /// Returns the HCA's ports, with its SMA and PMA.
    #[inline]
    pub fn node(&self) -> &Node {
        match &self.state {
            State::Running(device) => &device.chip.transport.node,
            State::Ready(node) | State::Failed(node, _) => node,
        }
    }

    /// Returns the HCA's ports, for the links to change.
    #[inline]
    pub fn node_mut(&mut self) -> &mut Node {
        match &mut self.state {
            State::Running(device) => &mut device.chip.transport.node,
            State::Ready(node) | State::Failed(node, _) => node,
        }
    }

    /// Does a PCI reset, with no DMA: the guest may already be using the memory for other things.
    pub fn reset(&mut self) {
        *self = Self { is_removed: self.is_removed, ..Self::new(self.take_node(), self.config) };
    }

    /// Takes the node for the next state, without what the driver has set on its ports.
    fn take_node(&mut self) -> Node {
        let mut node = std::mem::take(self.node_mut());
        for port in 1..=node.port_count() {
            node.port_mut(port).clear_capabilities();
            node.port_mut(port).reset_ethernet();
        }
        node
    }

    /// Takes the doorbells that have rung, and parks idle UARs. Returns whether any had rung.
    #[inline]
    pub fn poll_doorbells(&mut self, env: &Env, now: Time) -> bool {
        self.run(env, |device| device.poll_doorbells(env, now)).unwrap_or(false)
    }

    /// Returns whether a doorbell is waiting on a UAR that is polled.
    #[inline]
    pub fn has_doorbell(&self, env: &Env) -> bool {
        self.device().is_some_and(|device| device.uars.has_doorbell(env))
    }

    /// Returns whether software would answer [`Hca::set_napping`] with a kick after each doorbell.
    pub fn can_nap(&self, env: &Env) -> bool {
        self.device().is_none_or(|device| device.uars.can_nap(env))
    }

    /// Tells software that the owner has stopped polling, or polls again. After it has stopped, the
    /// owner must look once more with [`Hca::has_doorbell`].
    pub fn set_napping(&self, env: &Env, is_napping: bool) {
        self.device().iter().for_each(|device| device.uars.set_napping(env, is_napping));
    }

    /// Returns whether a QP is waiting for a quantum of this class.
    #[inline]
    pub fn wants(&self, class: TxClass) -> bool {
        self.device().is_some_and(|Device { chip, .. }| {
            chip.transport.scheduler.has(class) && !chip.memory.late.is_stalling
        })
    }

    /// Makes the QPs wait for a link's flow control, or lets them go on. They still send ACKs.
    pub fn hold(&mut self, is_held: bool) {
        if let State::Running(device) = &mut self.state {
            device.chip.transport.scheduler.is_held = is_held;
        }
    }

    /// Gives a quantum of this class to the QP that has waited longest for one.
    ///
    /// The packets refer to guest memory. Deliver or copy all of them before any other call, since
    /// that could complete a WQE or deregister an MR.
    pub fn transmit<'m>(
        &mut self,
        env: &'m Env,
        now: Time,
        class: TxClass,
        quantum: &mut Quantum<'m>,
    ) {
        quantum.clear();
        let work = |device: &mut Device| match device.chip.transport.scheduler.next(class) {
            Some(number) => device.transmit(
                env,
                now,
                number,
                quantum,
                #[inline(always)]
                |qp, quantum| qp.transmit(class, quantum),
            ),
            None => Ok(()),
        };
        if self.run(env, work).is_none() {
            quantum.clear();
        }
    }

    /// Takes packets that have arrived on `port`, and are not for the SMA or the PMA.
    pub fn receive(&mut self, env: &Env, now: Time, port: u8, batch: &PacketBatch<'_>) {
        env.emit(Event::Received(batch));
        if self.run(env, |device| device.receive(env, now, port, batch)).is_none() {
            env.emit(Event::Dropped(DropCause::DeviceStopped, batch.count()));
        }
    }

    /// Returns whether [`Hca::expire_timers`] has anything to do.
    #[inline]
    pub fn has_expired_timer(&mut self, env: &Env, now: Time) -> bool {
        self.run(env, |device| Ok(device.chip.transport.timers.has_expired(now))).unwrap_or(false)
    }

    /// Acts on the QPs' timers that have run out. No packet may be waiting to reach or leave the HCA,
    /// or a QP would time out only because its answer has not been delivered.
    #[inline]
    pub fn expire_timers(&mut self, env: &Env, now: Time) {
        self.run(env, |device| device.expire_timers(env, now));
    }

    /// Writes the events that are waiting.
    #[inline]
    pub fn finish_pass(&mut self, env: &Env, now: Time) {
        self.interrupts |= self.run(env, |device| device.finish_pass(env, now)).unwrap_or(0);
    }

    /// The MSI-X vectors to raise, a bit for each.
    #[inline]
    pub fn take_interrupts(&mut self, env: &Env) -> u32 {
        match std::mem::take(&mut self.interrupts) {
            0 => 0,
            vectors => env.raise_interrupts(vectors),
        }
    }

    /// Looks for breaches of the hardware manual that no access has met yet.
    pub fn audit(&self, env: &Env) {
        if self.device().is_some() {
            env.emit(Event::Audit);
        }
    }

    /// Returns whether any QP is waiting for a quantum, or an RNIC for [`Hca::transmit_frames`].
    #[inline]
    pub fn has_work(&self) -> bool {
        self.device().is_some_and(|Device { chip, rnic, .. }| {
            (chip.transport.scheduler.has_any() || rnic.as_deref().is_some_and(Rnic::has_work))
                && !chip.memory.late.is_stalling
        })
    }

    /// Returns whether any UAR is not parked, so that the HCA must be polled.
    #[inline]
    pub fn is_polling(&self) -> bool {
        self.device().is_some_and(|device| device.uars.is_polling())
    }

    /// Returns when a timer or a waiting event next needs a pass.
    pub fn next_deadline(&self) -> Option<Time> {
        self.device()?.next_deadline()
    }

    #[inline]
    fn device(&self) -> Option<&Device> {
        match &self.state {
            State::Running(device) if self.config_space.is_bus_master() => Some(device),
            _ => None,
        }
    }

    /// Returns what the `STATE` and `FAULT` registers read.
    pub fn device_state(&self) -> (DeviceState, FaultCode) {
        match self.state {
            State::Ready(_) => (DeviceState::READY, FaultCode::NONE),
            State::Running(_) => (DeviceState::RUNNING, FaultCode::NONE),
            State::Failed(_, code) => (DeviceState::FAILED, code),
        }
    }

    /// Does `work` if the device is running and is bus master. A fatal error stops the device.
    #[inline(always)]
    fn run<T>(
        &mut self,
        env: &Env,
        work: impl FnOnce(&mut Device) -> Result<T, Fatal>,
    ) -> Option<T> {
        match &mut self.state {
            State::Running(device) if self.config_space.is_bus_master() => {
                work(device).map_err(|fatal| self.fail(env, fatal)).ok()
            }
            _ => None,
        }
    }

    #[cold]
    fn fail(&mut self, env: &Env, fatal: Fatal) {
        env.recall_leases();
        let failed_dma =
            env.error_log().take_failed_dma().filter(|_| matches!(fatal, Fatal::Dma(_)));
        if let Some((cause, false)) = &failed_dma {
            env.breach(StrictRule::StaleDma, Object::Device, cause);
        }
        let cause = failed_dma.map_or_else(|| fatal.to_string(), |(cause, _)| cause);
        env.error(Object::Device, &format!("a fatal error has stopped it: {cause}"));
        env.emit(Event::DeviceFailed);
        if let State::Running(device) = &mut self.state {
            self.interrupts |= device.announce_failure(env);
            env.error_log().take_failed_dma();
        }
        self.state = State::Failed(self.take_node(), fatal.code());
    }
}
