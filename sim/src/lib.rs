//! A driver and verbs over plain memory, with no VM.
//!
//! The ring code of `vhca_abi` drives real HCAs and a real fabric. Nothing runs by itself: the
//! caller moves the fabric on, in virtual time, so every run is repeatable.

#![forbid(unsafe_code)]

mod driver;
mod machine;
mod verbs;

use std::{error::Error, time::Duration};

use vhca_abi::{ids::Lid, pci::Register};
use vhca_fabric::Fabric;
use vhca_hca::{CacheSize, Counters, Time};

use self::driver::Driver;
pub use self::{
    machine::{Machine, Memory},
    verbs::{Completion, Context, Cq, Qp, Region, Settings},
};

/// The virtual time that a pass of the fabric takes.
const PASS: Duration = Duration::from_micros(1);

/// A fabric whose every node has a started driver.
pub struct Sim {
    /// The devices.
    pub fabric: Fabric<Machine>,
    drivers: Vec<Driver>,
    now: Time,
}

impl Sim {
    /// A fabric of `nodes` nodes.
    pub fn new(nodes: usize, cache: CacheSize) -> Result<Self, Box<dyn Error>> {
        let machines = (0..nodes).map(|_| Machine::new()).collect::<Result<_, _>>()?;
        let mut sim = Self {
            fabric: Fabric::new(machines, cache)?,
            drivers: Vec::new(),
            now: Time::default(),
        };
        for node in 0..nodes {
            sim.probe(node)
                .map_err(|status| format!("the device refused its driver: {status:?}"))?;
        }
        Ok(sim)
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.now
    }

    /// A node's LID.
    pub fn lid(&mut self, node: usize) -> Lid {
        self.fabric.slot(node).0.config().lid
    }

    /// A node's counters.
    pub fn counters(&mut self, node: usize) -> &Counters {
        &self.fabric.slot(node).1.counters
    }

    /// Runs one pass of the fabric. Returns whether it had work.
    pub fn step(&mut self) -> bool {
        for node in 0..self.drivers.len() {
            for page in self.drivers[node].take_wakes() {
                self.write_register(node, Register::WAKE, page.0);
            }
        }
        self.now = self.now + PASS;
        let drivers = &mut self.drivers;
        self.fabric.poll(self.now, |node, _, vectors| drivers[node].interrupt(vectors))
            || self.fabric.has_work()
    }

    /// Runs until the fabric has nothing to do but wait.
    pub fn settle(&mut self) {
        while self.step() {}
    }

    /// Runs for `duration`, with every timer that falls within it.
    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            if !self.step() {
                self.now = self
                    .fabric
                    .next_deadline()
                    .map_or(end, |deadline| deadline.min(end))
                    .max(self.now);
            }
        }
        self.settle();
    }
}
