//! Which nodes have power and running CPUs, as the rules `crash` and `pause` decide.
//!
//! A rule acts at once, by a signal to the node's QEMU. The cluster later sees to the rest. A pause
//! is SIGSTOP and not QEMU's own `stop`, which would stop the guest's clock too: on a real host,
//! leases run out meanwhile.

mod monitor;

use std::{
    collections::BTreeMap,
    io,
    os::unix::net::UnixListener,
    sync::{Arc, Mutex, PoisonError},
};

use rustix::process::{Signal, pidfd_send_signal};
use vhca_fabric::{NodeControl, Outage};
use vhca_faults::NodeFault;

use self::monitor::Monitor;

#[derive(Clone, Default)]
pub(crate) struct Power {
    nodes: Arc<Mutex<BTreeMap<u8, State>>>,
    /// The run's command is on node0, and would not survive its crash.
    needs_node0: bool,
}

#[derive(Default)]
struct State {
    monitor: Option<Monitor>,
    crash: Outage,
    pause: Outage,
    /// The power has been cut since the node's QEMU was started, however briefly.
    has_crashed: bool,
    is_ready: bool,
    is_stopped: bool,
    /// The cluster is ending, and the node must be able to write its files back.
    is_released: bool,
}

impl State {
    fn has_reset(&self) -> bool {
        self.monitor.as_ref().is_some_and(|monitor| monitor.has_seen_reset)
    }

    /// Hears what QEMU has to say, and gives it the signal that the rules call for.
    fn update(&mut self) {
        let Some(monitor) = &mut self.monitor else { return };
        monitor.update();
        let Some(qemu) = &monitor.qemu else { return };
        let must_stop = self.pause != Outage::None && !self.is_released;
        let signal = match (std::mem::replace(&mut self.is_stopped, must_stop), must_stop) {
            _ if self.has_crashed => Signal::KILL,
            (false, true) => Signal::STOP,
            (true, false) => Signal::CONT,
            _ => return,
        };
        // The cluster notices by itself if QEMU has ended.
        pidfd_send_signal(qemu, signal).ok();
    }
}

impl Power {
    pub(crate) fn new(needs_node0: bool) -> Self {
        Self { needs_node0, ..Self::default() }
    }

    fn with<T>(&self, node: u8, access: impl FnOnce(&mut State) -> T) -> T {
        let mut nodes = self.nodes.lock().unwrap_or_else(PoisonError::into_inner);
        let state = nodes.entry(node).or_default();
        state.update();
        let result = access(state);
        state.update();
        result
    }

    /// Forgets the node's earlier QEMU. Returns whether the node has the power to start another.
    pub(crate) fn switch_on(&self, node: u8) -> bool {
        self.with(node, |state| {
            *state = State { crash: state.crash, pause: state.pause, ..State::default() };
            state.crash == Outage::None
        })
    }

    /// Takes the socket to which the monitor of the node's new QEMU will connect.
    pub(crate) fn attach(&self, node: u8, listener: UnixListener) -> io::Result<()> {
        Monitor::new(listener).map(|monitor| self.with(node, |state| state.monitor = Some(monitor)))
    }

    /// Whether the guest has reset its machine, which ends its QEMU.
    pub(crate) fn has_reset(&self, node: u8) -> bool {
        self.with(node, |state| state.has_reset())
    }

    pub(crate) fn has_crashed(&self, node: u8) -> bool {
        self.with(node, |state| state.has_crashed)
    }

    pub(crate) fn is_paused(&self, node: u8) -> bool {
        self.with(node, |state| state.is_stopped)
    }

    pub(crate) fn note_ready(&self, node: u8) {
        self.with(node, |state| state.is_ready = true);
    }

    /// Lets a paused node run, whatever the rules say from now on.
    pub(crate) fn release(&self, node: u8) {
        self.with(node, |state| state.is_released = true);
    }

    /// Whether each node is up, unless only the removal of a rule would bring it back.
    pub(crate) fn are_all_back(&self) -> bool {
        let mut nodes = self.nodes.lock().unwrap_or_else(PoisonError::into_inner);
        nodes.values_mut().all(|state| {
            // The asker may have seen a reboot before the cluster has.
            state.update();
            let is_down = !state.is_ready || state.has_crashed || state.has_reset();
            [state.crash, state.pause].contains(&Outage::UntilRemoved)
                || (!is_down && state.pause == Outage::None)
        })
    }
}

impl NodeControl for Power {
    fn set(&self, node: u8, fault: NodeFault, outage: Outage) {
        self.with(node, |state| {
            match fault {
                NodeFault::Crash => state.crash = outage,
                NodeFault::Pause => state.pause = outage,
            }
            state.has_crashed |= state.crash != Outage::None && !state.is_released;
        });
    }

    fn objection(&self, node: u8, fault: NodeFault) -> Option<&'static str> {
        (self.needs_node0 && node == 0 && fault == NodeFault::Crash)
            .then_some("the command runs there; crash another node, or use `vhca up`")
    }
}
