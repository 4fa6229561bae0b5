//! Links with a speed: finite buffers, credits, and virtual lanes.
//!
//! Each port that receives has a buffer for each VL, and its peer sends a packet only if it holds
//! credits for the whole of it. A switch stores a packet, queues it at its exit, and returns the credits
//! once it has left. So a congested exit fills the buffers of its inputs, and holds up all that shares
//! a VL with them. An HCA takes its packets at once.
//!
//! This is a simulation of discrete events, on a clock of its own that follows the real one. A pass
//! that comes late catches up, and HCAs are given their quanta at the simulated time, so the rates do
//! not depend on when the host runs the fabric.
//!
//! A packet here is a copy, and so needs no lease. MADs are not paced.

mod arbitration;
mod lifetimes;
mod links;
mod queues;
mod senders;
mod traffic;

use std::time::Duration;

use vhca_hca::{Agenda, Env, Time};

use self::{queues::Egress, senders::Senders, traffic::Sources};
use crate::{
    network::Network,
    topology::{End, Topology},
};

/// A pass does no more than this, so that doorbells and registers are served in between.
const EVENTS_PER_PASS: usize = 512;
/// The clock falls no further behind. What the host cannot catch up is lost for all links alike.
const LONGEST_LAG: Duration = Duration::from_millis(250);
/// The user is told once this much has been lost.
const NOTABLE_SLIP: Duration = Duration::from_secs(1);
const FALLS_BEHIND: &str =
    "this host cannot keep up with --pace, so all links run slower; give a smaller factor";
const NO_PATH: &str = "of the traffic's flows send nothing, since the SA has no path for them, as between limited members of a partition";
/// While no guest waits for a packet, events may gather for this long.
const SLACK: Duration = Duration::from_millis(1);
/// An ACK timeout lasts at least as long as the HCA's link needs for this many bytes.
const ACK_TIMEOUT_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub(crate) struct Pace {
    /// The share of its rate that each link carries. Without it, nothing here is used.
    pub(crate) factor: Option<f64>,
    clock: Time,
    /// How far the clock has been set back from real time.
    slip: Duration,
    events: Agenda<Time, Event>,
    /// By node and port.
    ports: Vec<Vec<Egress>>,
    /// The guests' packets that are on their way.
    guest_packets: usize,
    senders: Senders,
    pub(crate) traffic: Sources,
}

enum Event {
    /// The last byte of a port's packet has arrived.
    Sent(End),
    /// A port's packets may have waited too long.
    Watch(End),
    /// The source with this id may send.
    Generate(u64),
    /// The sources may ask the SA for more paths.
    Ask,
}

/// Returns the shortest ACK timeout for an HCA. Links are slowed and timeouts are not, so without this a
/// queue that takes microseconds on hardware would make QPs send again.
pub(crate) fn min_ack_timeout(topology: &Topology, node: usize) -> Duration {
    let Some(factor) = topology.pace else { return Duration::ZERO };
    let own = topology.links.iter().filter(|(ends, _)| ends.iter().any(|end| end.node == node));
    own.map(|&(_, link)| links::time_on(link, ACK_TIMEOUT_BYTES, factor)).max().unwrap_or_default()
}

impl Pace {
    pub(crate) fn new(topology: &Topology) -> Self {
        let ports = |count: u8| (0..=count).map(|_| Egress::default()).collect();
        let members = topology.members.iter().filter(|_| topology.pace.is_some());
        Self {
            factor: topology.pace,
            ports: members.map(|member| ports(member.ports)).collect(),
            ..Self::default()
        }
    }

    /// Returns the real time at which the next pass is due.
    pub(crate) fn next_deadline(&self) -> Option<Time> {
        Some(
            self.events.next_due()?
                + self.slip
                + if self.guest_packets == 0 { SLACK } else { Duration::ZERO },
        )
    }

    /// Returns the time for which links at their full rate would have run.
    pub(crate) fn link_seconds(&self) -> Option<f64> {
        Some(self.clock.since(Time::default()).as_secs_f64() * self.factor?)
    }

    /// Returns the part of [`Pace::link_seconds`] in which a port has had a packet, and sent none.
    pub(crate) fn waited_link_seconds(&self, end: End) -> f64 {
        self.factor.map_or(0.0, |factor| self.egress(end).waited(self.clock).as_secs_f64() * factor)
    }

    /// Returns what the clock would read at `now` if no event were left to run.
    fn target(&self, now: Time) -> Time {
        self.clock.max(Time::default() + now.since(Time::default()).saturating_sub(self.slip))
    }

    fn schedule(&mut self, wait: Duration, event: Event) {
        self.events.push(self.clock + wait, event);
    }

    /// Returns what the user should know of the figures.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let slip = (self.slip >= NOTABLE_SLIP).then(|| FALLS_BEHIND.into());
        let refused = self.traffic.refused_flows();
        slip.into_iter().chain((refused > 0).then(|| format!("{refused} {NO_PATH}"))).collect()
    }

    fn limit_lag(&mut self, target: Time) {
        let before = self.slip;
        self.slip += target.since(self.clock).saturating_sub(LONGEST_LAG);
        if before < NOTABLE_SLIP && self.slip >= NOTABLE_SLIP {
            tracing::warn!("{FALLS_BEHIND}");
        }
    }
}

impl Network {
    /// Moves the packets on to `now`, and gives the HCAs their quanta. Returns whether a guest had work.
    #[cold]
    pub(crate) fn run_paced(&mut self, envs: &[Env], now: Time) -> bool {
        let target = self.pace.target(now);
        let mut worked = false;
        self.pace.senders.begin_pass();
        for _ in 0..EVENTS_PER_PASS {
            let due = self.pace.events.next_due().map_or(target, |due| due.min(target));
            self.pace.clock = self.pace.clock.max(due);
            match self.pace.events.pop_due(target) {
                Some(Event::Sent(end)) => self.finish_sending(envs, now, end),
                Some(Event::Watch(end)) => self.watch_queues(end),
                Some(Event::Generate(source)) => self.generate(source),
                Some(Event::Ask) => self.ask_for_paths(envs, now),
                None => break,
            }
            if self.pace.senders.take_news() {
                self.give_paced_quanta(envs, now);
                worked = true;
            }
        }
        self.pace.limit_lag(target);
        self.give_paced_quanta(envs, now) || worked
    }
}
