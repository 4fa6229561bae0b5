//! What the egress hooks keep: the tap, the fault rules for packets, and the packets that they delay.

use std::{collections::BTreeMap, time::Duration};

use vhca_abi::ids::QpNumber;
use vhca_faults::{PacketFault, PacketKind, Trigger};
use vhca_hca::{Payload, Time};
use vhca_wire::Headers;

use crate::topology::End;

/// The most packets that are delayed at once, which take up to 280 MiB. Further ones are lost.
const MOST_DELAYED: usize = 1 << 16;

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
    pub(crate) text: String,
    pub(crate) fault: PacketFault,
    pub(crate) trigger: Trigger,
    pub(crate) links: Option<Vec<End>>,
    pub(crate) from: Option<usize>,
    pub(crate) to: Option<usize>,
    pub(crate) qp: Option<QpNumber>,
    pub(crate) kind: Option<PacketKind>,
}

/// A packet that arrives later. It owns its bytes, since its WQE may have completed by then.
pub(crate) struct Delayed {
    pub(crate) from: End,
    pub(crate) headers: Headers,
    /// Whether the packet has come from the Ethernet switch.
    pub(crate) is_foreign: bool,
    pub(crate) payload: Vec<u8>,
    /// The reason for the delay.
    pub(crate) note: String,
}

#[derive(Default)]
pub(crate) struct DelayLine {
    packets: BTreeMap<(Time, u64), Delayed>,
    pushed: u64,
    /// The packets that wait for their port's next packet.
    held: Vec<(End, (Time, u64))>,
}

impl DelayLine {
    pub(crate) fn push(&mut self, due: Time, packet: Delayed) {
        self.pushed += 1;
        if self.packets.len() < MOST_DELAYED {
            self.packets.insert((due, self.pushed), packet);
        }
    }

    /// Keeps a packet until [`DelayLine::release`], or at the latest until `due`.
    pub(crate) fn hold(&mut self, due: Time, packet: Delayed) {
        if self.packets.len() < MOST_DELAYED {
            self.held.push((packet.from, (due, self.pushed + 1)));
            self.push(due, packet);
        }
    }

    /// Makes the packets due that are held at `from`.
    pub(crate) fn release(&mut self, now: Time, from: End) {
        for (_, key) in self.held.extract_if(.., |held| held.0 == from) {
            if let Some(packet) = self.packets.remove(&key) {
                self.packets.insert((now, key.1), packet);
            }
        }
    }

    #[inline]
    pub(crate) fn pop_due(&mut self, now: Time) -> Option<Delayed> {
        let (key, packet) =
            self.packets.first_entry().filter(|first| first.key().0 <= now)?.remove_entry();
        self.held.retain(|held| held.1 != key);
        Some(packet)
    }

    pub(crate) fn next_due(&self) -> Option<Time> {
        self.packets.first_key_value().map(|(&(due, _), _)| due)
    }
}
