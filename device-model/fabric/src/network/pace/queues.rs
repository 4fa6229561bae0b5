//! What a port that sends keeps: a queue and credits for each VL.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use vhca_abi::ids::{Lid, QpNumber};
use vhca_hca::Time;
use vhca_wire::Headers;

use super::{Pace, arbitration::Arbiter};
use crate::{network::hops::Labelled, topology::End};

/// The unit of credits and of arbitration weights.
pub(super) const BLOCK_BYTES: u64 = 64;
/// The buffer for each VL of a port holds eight packets of the largest MTU.
const BUFFER_BLOCKS: u32 = 8 * 66;

/// A VL of a port that sends.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct LaneId {
    pub(super) end: End,
    pub(super) lane: u8,
}

/// A packet on its way.
#[derive(Clone)]
pub(super) struct Transit {
    pub(super) packet: Labelled,
    /// The lane over which it has come, and whose credits it holds.
    pub(super) credit_owner: Option<LaneId>,
    /// The copies of a multicast packet in one switch share this. The last to leave returns the credits.
    pub(super) copies: Option<Arc<()>>,
    pub(super) hops: usize,
    pub(super) contents: Contents,
}

#[derive(Clone)]
pub(super) enum Contents {
    Guest(Box<GuestPacket>),
    /// The packet is only load. Until it leaves its first port, it has the id of its source.
    Synthetic(Option<u64>),
}

#[derive(Clone)]
pub(super) struct GuestPacket {
    pub(super) from: End,
    pub(super) qp: QpNumber,
    /// The DLID with which it was sent, which a router changes.
    pub(super) first_lid: Lid,
    pub(super) headers: Headers,
    pub(super) payload: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Egress {
    pub(super) on_wire: Option<(u8, Transit)>,
    /// By VL, up to the highest that has been used.
    pub(super) lanes: Vec<Lane>,
    pub(super) arbiter: Arbiter,
    /// The time since which the port has had a packet, and could send none.
    pub(super) blocked_since: Option<Time>,
    /// The time for which it was blocked before that.
    pub(super) blocked_for: Duration,
    /// Whether an `Event::Watch` is scheduled.
    pub(super) is_watched: bool,
}

#[derive(Default)]
pub(super) struct Lane {
    /// First come, first served. Every input has as many credits, so those that are congested get
    /// equal shares.
    packets: VecDeque<Transit>,
    pub(super) bytes: u64,
    /// The blocks of the peer's buffer that are in use.
    pub(super) used_blocks: u32,
    /// The time at which the first packet reached the head of the queue.
    pub(super) head_since: Time,
    /// The time at which the lane was last checked for a deadlock.
    pub(super) checked_at: Time,
    pub(super) expired_in_a_row: u8,
    pub(super) stalled_until: Time,
}

impl Transit {
    pub(super) fn blocks(&self) -> u32 {
        self.packet.load.bytes.div_ceil(BLOCK_BYTES) as u32
    }
}

impl Egress {
    pub(super) fn has_packets(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.is_empty())
    }

    pub(super) fn waited(&self, clock: Time) -> Duration {
        self.blocked_for + self.blocked_since.map_or(Duration::ZERO, |since| clock.since(since))
    }
}

impl Lane {
    pub(super) fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub(super) fn push(&mut self, clock: Time, transit: Transit) {
        if self.is_empty() {
            self.head_since = clock;
        }
        self.bytes += transit.packet.load.bytes;
        self.packets.push_back(transit);
    }

    pub(super) fn pop(&mut self, clock: Time) -> Option<Transit> {
        let transit = self.packets.pop_front()?;
        self.head_since = clock;
        self.bytes -= transit.packet.load.bytes;
        Some(transit)
    }

    /// Returns the blocks of the next packet, if there is one and the peer has room for it.
    pub(super) fn ready_blocks(&self) -> Option<u32> {
        Some(self.packets.front()?.blocks())
            .filter(|blocks| self.used_blocks + blocks <= BUFFER_BLOCKS)
    }

    /// Returns whether a packet here holds credits of `credit_owner`.
    pub(super) fn holds(&self, credit_owner: LaneId) -> bool {
        self.packets.iter().any(|transit| transit.credit_owner == Some(credit_owner))
    }
}

impl Pace {
    pub(super) fn egress(&self, end: End) -> &Egress {
        &self.ports[end.node][usize::from(end.port)]
    }

    pub(super) fn egress_mut(&mut self, end: End) -> &mut Egress {
        &mut self.ports[end.node][usize::from(end.port)]
    }

    pub(super) fn lane_mut(&mut self, LaneId { end, lane }: LaneId) -> &mut Lane {
        let lanes = &mut self.egress_mut(end).lanes;
        lanes.resize_with(lanes.len().max(usize::from(lane) + 1), Lane::default);
        &mut lanes[usize::from(lane)]
    }
}
