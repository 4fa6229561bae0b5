//! A subnet: HCAs on the ports of one switch. Like the HCA, it has no I/O and no clock.
//!
//! Each QP's turn is delivered whole before anything else happens. That makes the links lossless,
//! and no packet that refers to a sender's memory is ever left waiting.
//!
//! Not implemented: subnet management. The fabric hands out the LIDs, and ports are always active.

#![forbid(unsafe_code)]

mod stats;
mod switch;
mod tap;

use vhca_abi::ids::Lid;
use vhca_hca::{Burst, Bus, CacheSize, Config, Counters, Hca, Host, Payload, Time, Turn};
use vhca_wire::Headers;

pub use self::{
    stats::{HcaStats, Stats},
    switch::SwitchCounters,
    tap::{Tap, Verdict},
};
use self::{switch::Switch, tap::DelayLine};

/// The most HCAs in a fabric: the ports of the largest switch.
pub const MAX_HCAS: usize = 254;
/// A locally administered EUI-64 that spells "vhca". An HCA's LID is added to it.
const GUID_BASE: u64 = 0x0276_6863_6100_0000;
/// The turns that each HCA gets in one pass, before doorbells are looked at again.
const ROUNDS_PER_PASS: usize = 4;

/// A fabric was asked for with no HCA, or with more than its switch has ports.
#[derive(Debug, thiserror::Error)]
#[error("a fabric has 1 to {MAX_HCAS} HCAs, not {0}")]
pub struct SizeError(usize);

/// HCAs, the hosts that they are plugged into, and the switch between them.
pub struct Fabric<H> {
    hcas: Vec<Hca>,
    buses: Vec<Bus<H>>,
    network: Network,
}

struct Network {
    switch: Switch,
    tap: Option<Box<dyn Tap>>,
    delayed: DelayLine,
}

impl<H: Host + 'static> Fabric<H> {
    /// A fabric with an HCA in each of `hosts`. HCA N has the LID N + 1.
    pub fn new(hosts: Vec<H>, cache: CacheSize) -> Result<Self, SizeError> {
        if !(1..=MAX_HCAS).contains(&hosts.len()) {
            return Err(SizeError(hosts.len()));
        }
        let lids = (1..).take(hosts.len());
        Ok(Self {
            hcas: lids
                .map(|lid| {
                    Hca::new(Config { guid: GUID_BASE + u64::from(lid), lid: Lid(lid), cache })
                })
                .collect(),
            network: Network {
                switch: Switch::new(hosts.len()),
                tap: None,
                delayed: DelayLine::default(),
            },
            buses: hosts
                .into_iter()
                .map(|host| Bus { counters: Counters::default(), host })
                .collect(),
        })
    }

    /// HCA `index` and its bus, for register accesses. The index must be one that exists.
    pub fn slot(&mut self, index: usize) -> (&mut Hca, &mut Bus<H>) {
        (&mut self.hcas[index], &mut self.buses[index])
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
        for (hca, bus) in self.hcas.iter_mut().zip(&self.buses) {
            worked |= hca.poll_doorbells(bus, now);
        }
        while let Some((headers, bytes)) = self.network.delayed.pop_due(now) {
            self.network.forward(
                &mut self.hcas,
                &self.buses,
                now,
                &headers,
                bytes.as_slice().into(),
            );
            worked = true;
        }
        for _ in 0..ROUNDS_PER_PASS {
            if !self.has_work() {
                break;
            }
            self.run_round(now);
            worked = true;
        }
        // Timers come after the traffic, so that a late pass does not time out a packet whose
        // answer it was about to deliver.
        for (index, (hca, bus)) in self.hcas.iter_mut().zip(&self.buses).enumerate() {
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
            while let Some(turn) = self.hcas[index].transmit(bus, now, &mut burst) {
                for (headers, payload) in burst.packets() {
                    if self.network.passes_tap(now, headers, payload) {
                        self.network.forward(&mut self.hcas, &self.buses, now, headers, payload);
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
        self.hcas.iter().any(Hca::has_work)
    }

    /// Whether a doorbell could ring without a register write to announce it.
    pub fn is_polling(&self) -> bool {
        self.hcas.iter().any(Hca::is_polling)
    }

    /// When a timer or a delayed packet next needs a pass.
    pub fn next_deadline(&self) -> Option<Time> {
        self.hcas.iter().filter_map(Hca::next_deadline).chain(self.network.delayed.next_due()).min()
    }

    /// A copy of every counter.
    pub fn stats(&self) -> Stats {
        let hcas = self
            .hcas
            .iter()
            .zip(&self.buses)
            .map(|(hca, bus)| HcaStats::new(hca.config(), &bus.counters));
        Stats::new(hcas.collect(), self.network.switch.counters.clone())
    }
}

impl Network {
    /// Returns whether the packet goes on at once.
    #[inline]
    fn passes_tap(&mut self, now: Time, headers: &Headers, payload: Payload<'_>) -> bool {
        let Some(tap) = &mut self.tap else {
            return true;
        };
        let verdict = tap.inspect(now, headers, payload);
        if let Verdict::Delay(delay) | Verdict::Duplicate(delay) = verdict {
            self.delayed.push(now + delay, *headers, payload.to_vec());
        }
        matches!(verdict, Verdict::Pass | Verdict::Duplicate(_))
    }

    #[inline]
    fn forward<H: Host + 'static>(
        &mut self,
        hcas: &mut [Hca],
        buses: &[Bus<H>],
        now: Time,
        headers: &Headers,
        payload: Payload<'_>,
    ) {
        if let Some(port) = self.switch.route(headers) {
            hcas[port].receive(&buses[port], now, headers, payload);
        }
    }
}
