//! The simulated cluster: its fabric, its virtual clock, and a driver on each node.

mod node;
mod sections;

use std::{net::Ipv4Addr, time::Duration};

use vhca_abi::{
    command::{LinkLayer, SetGid, Status},
    ids::Lid,
    limits::NO_VLAN,
    pci::Register,
    qp::Path,
};
use vhca_fabric::{Addressing, Fabric, Topology};
use vhca_hca::{Config, Counters, Time};

pub(crate) use self::node::{COMPLETION_QUEUE, WakeRegister};
use self::{node::Driver, sections::Sections};
use crate::{error::Error, machine::Machine};

/// The virtual time that a pass of the fabric takes.
const PASS: Duration = Duration::from_micros(1);

/// A fabric whose every node has a started driver.
pub struct Sim {
    /// The devices. After [`Sim::split`], reach them through [`Sim::whole`].
    pub fabric: Fabric,
    machines: Vec<Machine>,
    drivers: Vec<Driver>,
    now: Time,
    sections: Sections,
}

impl Sim {
    /// A fabric of `nodes` nodes on one switch. Node N has the LID N + 1.
    pub fn new(nodes: usize, config: impl Into<Config>) -> Result<Self, Error> {
        let star = Topology::star(nodes).map_err(Error::host)?;
        Self::with_topology(&star, Addressing::Preset, config)
    }

    /// Builds any fabric. Only the HCAs that can have a guest count as nodes here.
    pub fn with_topology(
        topology: &Topology,
        addressing: Addressing,
        config: impl Into<Config>,
    ) -> Result<Self, Error> {
        let mut machines = Vec::new();
        let plug = || {
            Machine::new().map(|machine| {
                let env = machine.env();
                machines.push(machine);
                env
            })
        };
        let fabric = Fabric::new(topology, addressing, config.into(), plug).map_err(Error::host)?;
        let mut sim = Self {
            fabric,
            machines,
            drivers: Vec::new(),
            now: Time::default(),
            sections: Sections::default(),
        };
        for node in 0..topology.local_hcas().count() {
            sim.probe(node).map_err(|status| {
                Error::Host(format!("the device refused its driver: {status:?}"))
            })?;
        }
        Ok(sim)
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.now
    }

    /// The LID of a node's first port.
    pub fn lid(&mut self, node: usize) -> Lid {
        self.whole().slot(node).0.node().port(1).lid
    }

    /// Returns `path`, changed to lead to the port with this LID or nickname.
    pub fn path_to(&mut self, lid: Lid, path: Path) -> Path {
        if self.is_roce() {
            Path { gid: gid_of(lid), ..path }.through(vhca_wire::mac_of(lid))
        } else {
            Path { lid, ..path }
        }
    }

    fn is_roce(&mut self) -> bool {
        self.whole().slot(0).0.config().link_layer == LinkLayer::ETHERNET
    }

    /// On RoCE, fills the first entry of the GID table of a node's first port.
    fn give_address(&mut self, node: usize) -> Result<(), Status> {
        let entry =
            SetGid { gid: gid_of(self.lid(node)), port: 1, vlan: NO_VLAN, ..SetGid::default() };
        if self.is_roce() { self.command(node, &entry) } else { Ok(()) }
    }

    /// A node's counters.
    pub fn counters(&mut self, node: usize) -> &Counters {
        self.whole().slot(node).1.counters()
    }

    /// Runs one pass of the fabric. Returns whether it had work.
    pub fn step(&mut self) -> bool {
        for node in 0..self.drivers.len() {
            for uar in self.drivers[node].take_wakes() {
                self.write_register(node, Register::WAKE, uar.0);
            }
        }
        self.pass()
    }

    pub(crate) fn pass(&mut self) -> bool {
        self.now = self.now + PASS;
        if self.sections.may_exist()
            && let Some(has_work) = self.pass_in_sections()
        {
            return has_work;
        }
        let drivers = &mut self.drivers;
        self.fabric.poll(self.now, |node, vectors| drivers[node].interrupt(vectors))
            || self.fabric.has_work()
    }

    /// Runs until the fabric has nothing to do but wait.
    pub fn settle(&mut self) {
        while self.step() {}
    }

    /// Moves the clock to the fabric's next deadline, but by `longest` at most. Nothing runs.
    pub fn sleep(&mut self, longest: Duration) {
        let end = self.now + longest;
        self.now = self.whole().next_deadline().map_or(end, |due| due.min(end)).max(self.now);
    }

    /// Runs for `duration`, with every timer that falls within it.
    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            if !self.step() {
                self.sleep(end.since(self.now));
            }
        }
        self.settle();
    }
}

/// The IPv4 address of the port with this nickname.
pub(crate) fn gid_of(nickname: Lid) -> [u8; 16] {
    let [high, low] = nickname.0.to_be_bytes();
    Ipv4Addr::new(10, 0, high, low).to_ipv6_mapped().octets()
}
