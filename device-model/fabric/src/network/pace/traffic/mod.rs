//! Traffic from HCAs that have no guest. Its packets are only load: a receiver counts them, and no more.

mod paths;
mod pattern;

use std::{collections::BTreeMap, time::Duration};

use vhca_abi::command::PortState;
use vhca_faults::Traffic;
use vhca_hca::{Agenda, Time};
use vhca_management::{Label, PathRecord};

use self::paths::Path;
use super::{
    Event,
    queues::{Contents, Transit},
};
use crate::{
    network::{Network, flows::Volume, forwarding::Load, hops::Labelled},
    topology::End,
};

/// The size of a packet in the middle of a long WRITE, at the largest MTU.
const PACKET_BYTES: u64 = 4096 + 26;
/// A source keeps this many packets in its port's queues, so that the link does not idle.
const QUEUED_PACKETS: u8 = 2;
/// A source that has no active port, or no path, looks again after this long.
const IDLE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Sources {
    by_id: BTreeMap<u64, Source>,
    next_id: u64,
    /// The ids of the sources of each rule that is in effect.
    rules: Vec<(Traffic, std::ops::Range<u64>)>,
    /// The flows whose path the SA is to be asked for: each by its source's id and its index.
    queries: Agenda<Time, (u64, usize)>,
    /// Whether an `Event::Ask` is scheduled.
    is_asking: bool,
    /// Whether a manager has set something since the paths were last marked as stale.
    are_paths_stale: bool,
    reviewed_at: Time,
    /// Whether the user has been told of a flow with no path.
    has_warned: bool,
}

struct Source {
    port: End,
    flows: Vec<Flow>,
    /// The flow whose turn is next.
    turn: usize,
    share: f64,
    /// The time from which the next packet may go.
    due: Time,
    queued: u8,
    /// Whether an `Event::Generate` is scheduled.
    is_scheduled: bool,
}

struct Flow {
    to: End,
    path: Path,
}

impl Network {
    /// Starts a rule's sources, or stops them. The packets that they have sent go on.
    pub(crate) fn set_traffic(&mut self, now: Time, traffic: &Traffic, is_on: bool) {
        let sources = &mut self.pace.traffic;
        for (_, ids) in sources.rules.extract_if(.., |rule| rule.0 == *traffic) {
            sources.by_id.retain(|id, _| !ids.contains(id));
        }
        let Some(plan) = is_on.then(|| self.plan_traffic(traffic).ok()).flatten() else { return };
        let due = self.pace.target(now);
        let first_id = self.pace.traffic.next_id;
        for (id, (port, receivers)) in (first_id..).zip(plan) {
            let path = Path::new(traffic.service_level, self.addressing);
            let flows = receivers.into_iter().map(|to| Flow { to, path }).collect();
            let source = Source {
                port,
                flows,
                turn: 0,
                share: traffic.share,
                due,
                queued: 0,
                is_scheduled: true,
            };
            self.pace.traffic.by_id.insert(id, source);
            self.pace.traffic.next_id = id + 1;
            self.pace.events.push(due, Event::Generate(id));
        }
        self.pace.traffic.rules.push((traffic.clone(), first_id..self.pace.traffic.next_id));
        self.pace.begin_asking(due);
    }

    /// Lets a source queue its next packet.
    pub(super) fn generate(&mut self, id: u64) {
        let clock = self.pace.clock;
        let Some(source) = self.pace.traffic.by_id.get(&id) else { return };
        let port = source.port;
        let count = source.flows.len();
        let mut turns = (source.turn..source.turn + count).map(|turn| turn % count);
        let next = turns.find_map(|turn| Some((turn, self.label_for(port, &source.flows[turn])?)));
        let gap = self.time_at(port, (PACKET_BYTES as f64 / source.share) as u64);
        let Some(source) = self.pace.traffic.by_id.get_mut(&id) else { return };
        let Some((turn, label)) = next else {
            return self.pace.schedule(IDLE, Event::Generate(id));
        };
        source.turn = turn + 1;
        source.due = clock + gap;
        source.queued += 1;
        source.is_scheduled = false;
        let load =
            Load::sum(label.destination, Volume { batches: 1, packets: 1, bytes: PACKET_BYTES });
        let contents = Contents::Synthetic(Some(id));
        self.enqueue(
            port,
            0,
            Transit {
                packet: Labelled { load, label },
                credit_owner: None,
                copies: None,
                hops: 0,
                contents,
            },
        );
        self.schedule_source(id);
    }

    /// Returns what a flow's packets carry, if it can send now.
    fn label_for(&self, from: End, flow: &Flow) -> Option<Label> {
        let [sender, receiver] = [from, flow.to].map(|end| self.port(end));
        let are_active = [sender, receiver].iter().all(|port| port.state == PortState::ACTIVE);
        let PathRecord { pkey, service_level } =
            flow.path.record(sender, self.pace.clock).filter(|_| are_active)?;
        Some(Label { source: sender.lid, destination: receiver.lid, pkey, service_level })
    }

    /// Tells a packet's source, if it has one, that the packet no longer waits at its port.
    pub(super) fn leave_source(&mut self, transit: &mut Transit) {
        if let Contents::Synthetic(source) = &mut transit.contents
            && let Some(id) = source.take()
        {
            self.pace.traffic.by_id.entry(id).and_modify(|source| source.queued -= 1);
            self.schedule_source(id);
        }
    }

    fn schedule_source(&mut self, id: u64) {
        if let Some(source) = self.pace.traffic.by_id.get_mut(&id)
            && source.queued < QUEUED_PACKETS
            && !std::mem::replace(&mut source.is_scheduled, true)
        {
            self.pace.events.push(source.due, Event::Generate(id));
        }
    }
}
