//! Bad cables: those that spoil symbols, and those that carry only a narrow or a slow link.

use std::collections::BTreeMap;

use fastrand::Rng;
use vhca_abi::command::PortState;
use vhca_faults::ErrorRate;
use vhca_hca::Time;
use vhca_management::Link;

use super::{Network, forwarding::Load};
use crate::topology::End;

#[derive(Default)]
pub(crate) struct CableFaults {
    /// By the port that receives the errors. No list is empty.
    noise: BTreeMap<End, Vec<Noise>>,
    /// The best link that the cable at each of these ports carries.
    limits: Vec<(End, Link)>,
}

struct Noise {
    rate: ErrorRate,
    random: Rng,
    counted_until: Option<Time>,
    /// The errors that are due and have not been counted. Spoiled packets can put the count ahead.
    owed: f64,
}

impl CableFaults {
    #[inline]
    pub(crate) fn has_noise(&self) -> bool {
        !self.noise.is_empty()
    }

    /// Returns the best link that the cable between `ends` carries.
    pub(super) fn quality(&self, ends: [End; 2]) -> Link {
        let limits = self.limits.iter().filter(|(end, _)| ends.contains(end));
        limits.fold(Link::BEST, |best, &(_, limit)| best.within(limit))
    }
}

impl Network {
    /// Makes the cable at `end` spoil symbols in both directions, or mends it.
    pub(crate) fn set_noise(&mut self, end: End, rate: ErrorRate, seed: u64, is_on: bool) {
        for end in self.own_ends(end) {
            let sources = self.cable_faults.noise.entry(end).or_default();
            sources.retain(|noise| noise.rate != rate);
            let random =
                Rng::with_seed(seed ^ ((end.node as u64) << 40) ^ (u64::from(end.port) << 32));
            sources.extend(is_on.then_some(Noise { rate, random, counted_until: None, owed: 0.0 }));
        }
        self.cable_faults.noise.retain(|_, sources| !sources.is_empty());
        self.update_fast_path();
    }

    /// Makes the cable at `end` carry no link better than `best`, or mends it. A link that changes
    /// goes down first.
    pub(crate) fn set_link_limit(&mut self, end: End, best: Link, is_on: bool) {
        let limits = &mut self.cable_faults.limits;
        limits.retain(|&limit| limit != (end, best));
        limits.extend(is_on.then_some((end, best)));
        if self
            .own_ends(end)
            .into_iter()
            .any(|own| self.agreed_link(own) != Some(self.port(own).link))
        {
            self.replug(end);
        }
    }

    /// The bits that reach `end` in a second, whether or not they belong to a packet.
    fn bits_per_second(&self, end: End) -> f64 {
        self.port(end).link.data_gbps() * 1e9 * self.pace.factor.unwrap_or(1.0)
    }

    /// Returns whether the cable spoils a packet that arrives at `to`, and counts that. MADs are
    /// spared, so that the counters can still be read.
    pub(super) fn spoils(&mut self, to: End, load: Load) -> bool {
        let bits = 8.0 * load.bytes as f64;
        let seconds = bits / self.bits_per_second(to);
        let sources = self.cable_faults.noise.get_mut(&to).filter(|_| !load.is_mad());
        let is_spoiled = sources.into_iter().flatten().any(|noise| {
            let chance = match noise.rate {
                ErrorRate::PerPacket(share) => return noise.random.f64() < share,
                ErrorRate::PerBit(rate) => -(-rate * bits).exp_m1(),
                ErrorRate::PerSecond(rate) => -(-rate * seconds).exp_m1(),
            };
            // This error is one of those that the clock would count.
            let is_hit = noise.random.f64() < chance;
            noise.owed -= f64::from(is_hit);
            is_hit
        });
        if is_spoiled {
            self.port_mut(to).counters.symbol_errors += 1;
            self.count_bad_packet(to);
        }
        is_spoiled
    }

    /// Counts a packet with a wrong CRC at the port that has received it.
    pub(crate) fn count_bad_packet(&mut self, at: End) {
        self.node_mut(at.node).count_bad_packet(at.port);
        self.may_have_traps.insert(at.node);
    }

    /// Counts the symbol errors up to `now`. A link carries symbols even while it is idle.
    pub(crate) fn count_symbol_errors(&mut self, now: Time) {
        let mut all = std::mem::take(&mut self.cable_faults.noise);
        for (&end, sources) in &mut all {
            let is_up = self.port(end).state != PortState::DOWN;
            for noise in sources {
                let since = noise.counted_until.replace(now).filter(|_| is_up).unwrap_or(now);
                let per_second = match noise.rate {
                    ErrorRate::PerPacket(_) => 0.0,
                    ErrorRate::PerBit(rate) => rate * self.bits_per_second(end),
                    ErrorRate::PerSecond(rate) => rate,
                };
                noise.owed += per_second * now.since(since).as_secs_f64();
                let count = &mut self.port_mut(end).counters.symbol_errors;
                // This leaves room for the errors that are added one by one.
                *count = count.saturating_add(noise.owed as u64).min(u64::MAX / 2);
                noise.owed -= noise.owed.floor().max(0.0);
            }
        }
        self.cable_faults.noise = all;
    }
}
