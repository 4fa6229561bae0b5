//! Ports that cannot send: PortXmitWait, and the head-of-queue lifetime that ends a deadlock.

use std::{collections::HashSet, time::Duration};

use vhca_abi::command::PortState;
use vhca_management::NodeType;

use super::{Event, arbitration::serves, queues::LaneId};
use crate::{
    network::{Network, losses::Discard},
    topology::End,
};

/// A port with packets is looked at this often, so lifetimes and PortXmitWait are this exact.
const WATCH_PERIOD: Duration = Duration::from_millis(50);
/// A stalled VL discards all packets for this many lifetimes.
const STALLED_LIFETIMES: u32 = 8;

impl Network {
    /// Counts the time for which a port has been blocked, and notes whether it is now.
    pub(super) fn note_waiting(&mut self, end: End) {
        let clock = self.pace.clock;
        let egress = self.pace.egress_mut(end);
        let has_packets = egress.has_packets();
        let waited = egress.blocked_since.take().map_or(Duration::ZERO, |since| clock.since(since));
        egress.blocked_since = (has_packets && egress.on_wire.is_none()).then_some(clock);
        egress.blocked_for += waited;
        if has_packets && !std::mem::replace(&mut egress.is_watched, true) {
            self.pace.schedule(WATCH_PERIOD, Event::Watch(end));
        }
        if !waited.is_zero() {
            let link_picoseconds = waited.as_secs_f64() * 1e12 * self.pace.factor.unwrap_or(1.0);
            let port = self.port_mut(end);
            let tick = port.link.picoseconds_per_byte() * f64::from(port.link.width.lanes());
            port.counters.wait_ticks += (link_picoseconds / tick).round() as u64;
        }
    }

    pub(super) fn watch_queues(&mut self, end: End) {
        self.pace.egress_mut(end).is_watched = false;
        for lane in 0..self.pace.egress(end).lanes.len() as u8 {
            let id = LaneId { end, lane };
            if self.port(end).state == PortState::ACTIVE {
                self.expire_head(id);
                continue;
            }
            while let Some(transit) = self.dequeue(id) {
                self.port_mut(end).counters.count_inactive(1);
                self.discard(transit, Discard::Inactive(end));
            }
        }
        // A manager may have changed the arbitration tables, too.
        self.start_sending(end);
    }

    /// Discards a lane's next packet if its lifetime is over.
    ///
    /// The lifetime ought to be slowed as the links are, but a deadlock would then last for hours. So it
    /// runs in real time for a deadlocked lane, and is slowed for one that only waits its turn.
    fn expire_head(&mut self, id: LaneId) {
        let has_lifetime = self.node(id.end.node).node_type != NodeType::Hca;
        let Some(lifetime) = self.port(id.end).head_of_queue_lifetime().filter(|_| has_lifetime)
        else {
            return;
        };
        let stall_count = self.port(id.end).stall_count();
        let slowed = lifetime.div_f64(self.pace.factor.unwrap_or(1.0));
        let clock = self.pace.clock;
        let lane = self.pace.lane_mut(id);
        if lane.is_empty() || clock.since(lane.head_since.max(lane.checked_at)) < lifetime {
            return;
        }
        lane.checked_at = clock;
        if clock.since(lane.head_since) < slowed && !self.is_deadlocked(id) {
            return;
        }
        let lane = self.pace.lane_mut(id);
        lane.expired_in_a_row = lane.expired_in_a_row.saturating_add(1);
        let is_stalled = stall_count.is_some_and(|count| lane.expired_in_a_row >= count);
        if is_stalled {
            lane.expired_in_a_row = 0;
            lane.stalled_until = clock + lifetime * STALLED_LIFETIMES;
        }
        while let Some(transit) = self.dequeue(id) {
            self.port_mut(id.end).counters.count_expired();
            self.discard(transit, Discard::Expired(id.end));
            if !is_stalled {
                break;
            }
        }
    }

    /// Returns whether no lane can send of those that `first` waits for, directly or through others.
    fn is_deadlocked(&self, first: LaneId) -> bool {
        let mut seen = HashSet::from([first]);
        let mut waiting = vec![first];
        while let Some(id) = waiting.pop() {
            let egress = self.pace.egress(id.end);
            if !serves(self.port(id.end), id.lane) {
                continue;
            }
            let is_sending = egress.on_wire.as_ref().is_some_and(|(lane, _)| *lane == id.lane);
            if is_sending || egress.lanes[usize::from(id.lane)].ready_blocks().is_some() {
                return false;
            }
            for end in self.peer(id.end).into_iter().flat_map(|peer| self.ends_of(peer.node)) {
                let egress = self.pace.egress(end);
                if egress
                    .on_wire
                    .as_ref()
                    .is_some_and(|(_, transit)| transit.credit_owner == Some(id))
                {
                    return false;
                }
                let awaited = (0..).zip(&egress.lanes).filter(|(_, lane)| lane.holds(id));
                waiting.extend(
                    awaited.map(|(lane, _)| LaneId { end, lane }).filter(|&next| seen.insert(next)),
                );
            }
        }
        true
    }
}
