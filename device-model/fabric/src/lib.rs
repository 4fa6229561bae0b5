//! A subnet: HCAs, switches and the links between them. Like the HCA, it has no I/O and no clock.
//!
//! Each QP's turn is delivered whole before anything else happens. That makes the links lossless,
//! and no packet that refers to a sender's memory is ever left waiting.
//!
//! Not implemented: routers.

#![forbid(unsafe_code)]

mod addressing;
mod dispersion;
mod network;
mod stats;
mod tap;
mod topology;

use vhca_hca::{Burst, Bus, CacheSize, Counters, Hca, Host, Time, Turn};

use self::network::{End, Network};
pub use self::{
    dispersion::Dispersion,
    stats::{HcaStats, LinkStats, Stats, SwitchStats},
    tap::{Tap, Verdict},
    topology::{MAX_FILE_BYTES, Topology, TopologyError},
};

/// The turns that each HCA gets in one pass, before doorbells are looked at again.
const ROUNDS_PER_PASS: usize = 4;

/// Who gives the ports their LIDs, and the switches their routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressing {
    /// The fabric, at once. The HCAs' linked ports get the LIDs from 1, and are active.
    Preset,
    /// A subnet manager. Until then the ports have no LID, and are in INIT.
    Managed,
}

/// HCAs, the hosts that they are plugged into, and the network between them.
pub struct Fabric<H> {
    buses: Vec<Bus<H>>,
    network: Network,
    dispersion: Option<Dispersion>,
}

impl<H: Host + 'static> Fabric<H> {
    /// A fabric whose HCAs with a VM are each plugged into what `host` makes.
    pub fn new<E>(
        topology: &Topology,
        addressing: Addressing,
        cache: CacheSize,
        mut host: impl FnMut() -> Result<H, E>,
    ) -> Result<Self, E> {
        let buses =
            topology.hosted().map(|_| Ok(Bus { counters: Counters::default(), host: host()? }));
        let mut network = Network::new(topology, cache);
        if addressing == Addressing::Preset {
            network.preset_addresses();
        }
        Ok(Self {
            buses: buses.collect::<Result<_, E>>()?,
            network,
            dispersion: topology.dispersion,
        })
    }

    /// HCA `index` and its bus, for register accesses. The index must be one that exists.
    pub fn slot(&mut self, index: usize) -> (&mut Hca, &mut Bus<H>) {
        (&mut self.network.hcas[index], &mut self.buses[index])
    }

    /// Shows every packet to `tap` before the switch gets it.
    pub fn set_tap(&mut self, tap: Option<Box<dyn Tap>>) {
        self.network.tap = tap;
    }

    /// Does a bounded amount of work. Returns whether a doorbell had rung or a QP had its turn.
    ///
    /// `interrupt` is called with each HCA's index, its host and a bit for each vector to raise.
    pub fn poll(&mut self, now: Time, mut interrupt: impl FnMut(usize, &H, u32)) -> bool {
        let mut worked = false;
        for (hca, bus) in self.network.hcas.iter_mut().zip(&self.buses) {
            worked |= hca.poll_doorbells(bus, now);
        }
        while let Some((from, headers, bytes)) = self.network.delayed.pop_due(now) {
            self.network.carry(&self.buses, now, from, &headers, bytes.as_slice().into());
            worked = true;
        }
        for _ in 0..ROUNDS_PER_PASS {
            if !self.has_work() {
                break;
            }
            self.run_round(now);
            worked = true;
        }
        self.network.run_agents(&self.buses, now);
        // Timers come after the traffic, so that a late pass does not time out a packet whose
        // answer it was about to deliver.
        for (index, (hca, bus)) in self.network.hcas.iter_mut().zip(&self.buses).enumerate() {
            hca.finish_pass(bus, now);
            match hca.take_interrupts(bus) {
                0 => {}
                vectors => interrupt(index, &bus.host, vectors),
            }
        }
        worked
    }

    /// Lets each HCA send the ACKs that it owes, and then gives it one full turn. If an ACK used up
    /// the turn, an HCA that is being sent a stream could never send anything else.
    fn run_round(&mut self, now: Time) {
        let mut burst = Burst::default();
        for (index, bus) in self.buses.iter().enumerate() {
            while let Some(turn) = self.network.hcas[index].transmit(bus, now, &mut burst) {
                let from = End { station: self.network.hosted[index], port: burst.port };
                if let Some(policy) = self.dispersion {
                    self.network.disperse(&self.buses, now, from, &burst, policy);
                } else {
                    for (headers, payload) in burst.packets() {
                        if self.network.passes_tap(now, from, headers, payload) {
                            self.network.carry(&self.buses, now, from, headers, payload);
                        }
                    }
                }
                if turn == Turn::Full {
                    break;
                }
            }
        }
    }

    /// Whether the next pass has work even if no doorbell rings.
    pub fn has_work(&self) -> bool {
        self.network.hcas.iter().any(Hca::has_work)
    }

    /// Whether a doorbell could ring without a register write to announce it.
    pub fn is_polling(&self) -> bool {
        self.network.hcas.iter().any(Hca::is_polling)
    }

    /// When a timer or a delayed packet next needs a pass.
    pub fn next_deadline(&self) -> Option<Time> {
        self.network
            .hcas
            .iter()
            .filter_map(Hca::next_deadline)
            .chain(self.network.delayed.next_due())
            .min()
    }

    /// A copy of every counter.
    pub fn stats(&self) -> Stats {
        Stats::new(&self.network, self.buses.iter().map(|bus| &bus.counters))
    }
}
