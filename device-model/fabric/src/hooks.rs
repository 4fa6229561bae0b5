//! What the egress hooks keep: the tap, the fault rules for packets, and the packets that they delay.

use std::time::Duration;

use vhca_abi::ids::QpNumber;
use vhca_faults::{PacketFault, PacketKind, Trigger};
use vhca_hca::{Agenda, Payload, Ticket, Time};
use vhca_wire::Headers;

use crate::topology::End;

/// The most packets that are delayed at once, which take up to 280 MiB, or 570 on iWARP. Further ones are lost.
const MOST_DELAYED: usize = 1 << 16;
/// A reordered packet goes on after this long, if no other comes to pass it.
const LONGEST_HOLD: Duration = Duration::from_millis(1);

/// What happens to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The packet goes on.
    Pass,
    /// The packet is lost.
    Drop,
    /// The packet arrives this much later, so others can overtake it.
    Delay(Duration),
    /// The packet goes on, and arrives again this much later.
    Duplicate(Duration),
}

/// Sees every packet that an HCA sends.
pub trait Tap: Send {
    /// Decides the fate of a packet.
    fn inspect(&mut self, now: Time, headers: &Headers, payload: Payload<'_>) -> Verdict;
}

impl<F: FnMut(&Headers) -> Verdict + Send> Tap for F {
    fn inspect(&mut self, _: Time, headers: &Headers, _: Payload<'_>) -> Verdict {
        self(headers)
    }
}

/// A rule for packets, with its names looked up.
pub(crate) struct PacketRule {
    pub(crate) id: u64,
    pub(crate) text: String,
    /// A timed rule that only counts packets, for its `after=`, has none.
    pub(crate) fault: Option<PacketFault>,
    /// Whether the rule's firing begins a timed rule.
    pub(crate) begins_timed_rule: bool,
    pub(crate) trigger: Trigger,
    pub(crate) packets: Packets,
}

/// The packets that a rule looks at. What is `None` does not matter.
#[derive(Default)]
pub(crate) struct Packets {
    pub(crate) links: Option<Vec<End>>,
    pub(crate) from: Option<Vec<usize>>,
    pub(crate) to: Option<Vec<usize>>,
    /// Whether `from` and `to` may change places.
    pub(crate) either_way: bool,
    /// Whether only the subnet manager's and its administrator's packets are spared, and not all MADs.
    pub(crate) with_services: bool,
    pub(crate) qp: Option<QpNumber>,
    pub(crate) kind: Option<PacketKind>,
}

/// A packet that arrives later. It owns its bytes, since its WQE may have completed by then.
pub(crate) struct Delayed {
    pub(crate) from: End,
    /// The QP that has sent it.
    pub(crate) qp: QpNumber,
    pub(crate) headers: Headers,
    /// Whether the packet has come from the Ethernet switch.
    pub(crate) is_foreign: bool,
    pub(crate) payload: Vec<u8>,
    /// The reason for the delay.
    pub(crate) note: String,
}

/// A TCP segment to or from an RNIC, which arrives later.
pub(crate) struct DelayedSegment {
    pub(crate) from: End,
    /// Whether the segment has come from the Ethernet switch.
    pub(crate) is_foreign: bool,
    pub(crate) frame: Vec<u8>,
    /// The reason for the delay.
    pub(crate) note: String,
}

pub(crate) struct DelayLine<P> {
    packets: Agenda<Time, P>,
    /// The packets that wait for their port's next packet.
    held: Vec<(End, Ticket<Time>)>,
}

impl<P> Default for DelayLine<P> {
    fn default() -> Self {
        Self { packets: Agenda::default(), held: Vec::new() }
    }
}

impl<P> DelayLine<P> {
    pub(crate) fn push(&mut self, due: Time, packet: P) {
        self.admit(due, packet);
    }

    /// Keeps a packet until [`DelayLine::release`], or until no other has come to pass it.
    pub(crate) fn hold(&mut self, now: Time, from: End, packet: P) {
        let ticket = self.admit(now + LONGEST_HOLD, packet);
        self.held.extend(ticket.map(|ticket| (from, ticket)));
    }

    fn admit(&mut self, due: Time, packet: P) -> Option<Ticket<Time>> {
        (self.packets.count() < MOST_DELAYED).then(|| self.packets.push(due, packet))
    }

    /// Makes the packets due that are held at `from`.
    pub(crate) fn release(&mut self, now: Time, from: End) {
        for (_, ticket) in self.held.extract_if(.., |held| held.0 == from) {
            self.packets.reschedule(ticket, now);
        }
    }

    #[inline]
    pub(crate) fn pop_due(&mut self, now: Time) -> Option<P> {
        let packet = self.packets.pop_due(now)?;
        self.held.retain(|held| self.packets.has(held.1));
        Some(packet)
    }

    pub(crate) fn next_due(&self) -> Option<Time> {
        self.packets.next_due()
    }
}
