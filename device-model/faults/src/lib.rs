//! Rules that make a fabric fail on demand, such as `drop=2%,link=node1`.
//!
//! This crate parses a rule, and decides when it fires. The HCA and the fabric apply its effect.

#![forbid(unsafe_code)]

mod links;
mod names;
mod parse;
mod purpose;
mod trigger;
mod words;

use std::time::Duration;

use vhca_abi::{
    command::{Opcode, Status},
    cqe::CqeStatus,
    event::EventKind,
    ids::QpNumber,
};
use vhca_management::Link;
use vhca_wire::{Operation, Syndrome};

pub use self::{
    links::{ErrorRate, Pattern, Traffic},
    names::{EventObject, event_name, event_object, status_name},
    purpose::Purpose,
    trigger::{Schedule, Trigger},
    words::RuleError,
};

/// A rule that has been read. The names in it have not yet been looked for in a fabric.
#[derive(Clone, Debug)]
pub struct Rule {
    /// The rule as the user wrote it.
    pub text: String,
    /// The HCA that it is for, if not all.
    pub hca: Option<String>,
    /// What the rule does.
    pub action: Action,
    /// When the rule begins and ends.
    pub schedule: Schedule,
}

/// What a rule does.
#[derive(Clone, Debug)]
pub enum Action {
    /// The rule applies to packets.
    Packet(PacketFault, PacketFilter, Trigger),
    /// The rule applies to something that an HCA does.
    Device(DeviceFault, Trigger),
    /// The rule fires at a set time.
    Timed(TimedFault),
}

/// What happens to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketFault {
    /// The packet is lost.
    Drop,
    /// The packet arrives again this much later.
    Duplicate(Duration),
    /// The packet arrives this much later.
    Delay(Duration),
    /// The packet arrives after its port's next packet.
    Reorder,
    /// A bit of it is flipped.
    Corrupt {
        /// Whether the bit flips before the CRCs are computed, so that the packet is delivered.
        is_silent: bool,
    },
}

/// The packets that a rule looks at. What is `None` does not matter.
#[derive(Clone, Debug, Default)]
pub struct PacketFilter {
    /// A link on their way, as `name` or `name:port`.
    pub link: Option<String>,
    /// The HCA that sends them.
    pub from: Option<String>,
    /// The HCA that they are for.
    pub to: Option<String>,
    /// The QP at either end. If none is named, packets for the SMI and the GSI are spared.
    pub qp: Option<QpNumber>,
    /// The kind of packet.
    pub kind: Option<PacketKind>,
    /// Whether `from` and `to` may change places, and only subnet management is spared.
    pub is_partition: bool,
}

/// A packet's opcode, whatever its service and its place in a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are the specification's")]
pub enum PacketKind {
    Send,
    Write,
    Read,
    ReadResponse,
    Atomic,
    AtomicResponse,
    Ack,
    Nak,
}

impl PacketKind {
    /// The kind of a packet.
    pub fn of(operation: Operation) -> Self {
        match operation {
            Operation::Send { .. } => Self::Send,
            Operation::Write { .. } => Self::Write,
            Operation::ReadRequest(_) | Operation::Flush(..) => Self::Read,
            Operation::ReadResponse(..) => Self::ReadResponse,
            Operation::Atomic(_) | Operation::AtomicWrite(_) => Self::Atomic,
            Operation::AtomicAcknowledge(..) => Self::AtomicResponse,
            Operation::Acknowledge(aeth) if aeth.syndrome == Syndrome::Ack => Self::Ack,
            Operation::Acknowledge(_) => Self::Nak,
        }
    }
}

/// What goes wrong in an HCA.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceFault {
    /// A command ends with this status, and does nothing. With `PENDING` it never ends.
    Command(Commands, Status),
    /// An interrupt is not raised, on this vector or on any.
    LoseInterrupt(Option<u32>),
    /// A DMA fails, for this purpose or for any.
    FailDma(Option<Purpose>),
    /// A send request fails, on this QP or on any of a process.
    FailRequest(Option<QpNumber>, CqeStatus),
}

/// The commands that a rule looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Commands {
    /// All.
    All,
    /// The commands with this opcode.
    Only(Opcode),
    /// The commands that register a process's MR.
    Registrations,
    /// The commands that create a process's QP.
    QpCreations,
}

/// What happens at a certain time.
#[derive(Clone, Debug, PartialEq)]
pub enum TimedFault {
    /// The link at `name:port`, or all of `name`'s, go down or come up.
    Link {
        /// The node or the port whose links change.
        place: String,
        /// Which way.
        up: bool,
    },
    /// The cables at `place` spoil symbols.
    SymbolErrors {
        /// The node or the port whose cables are bad.
        place: String,
        /// How often.
        rate: ErrorRate,
        /// The seed of the choice of packets.
        seed: u64,
    },
    /// The links at `place` train again, to no more than `best`.
    TrainDown {
        /// The node or the port whose cables are bad.
        place: String,
        /// The best link that the cables carry.
        best: Link,
    },
    /// HCAs with no guest send packets.
    Traffic(Traffic),
    /// The device fails.
    Fatal,
    /// The device is pulled out.
    Remove,
    /// The device raises an event, for this object or for all those of processes.
    Event(EventKind, Option<u32>),
    /// The node with this number fails.
    Node(u8, NodeFault),
}

impl TimedFault {
    /// The node or the port whose links the fault is for, if it is for links.
    pub fn place(&self) -> Option<&str> {
        match self {
            Self::Link { place, .. }
            | Self::SymbolErrors { place, .. }
            | Self::TrainDown { place, .. } => Some(place),
            _ => None,
        }
    }

    /// Whether the fault lasts until it is undone, and is not over at once.
    pub fn lasts(&self) -> bool {
        !matches!(self, Self::Fatal | Self::Event(..))
    }

    /// Whether no packet gets through once the fault has begun.
    pub fn cuts_links(&self) -> bool {
        matches!(
            self,
            Self::Link { up: false, .. } | Self::Remove | Self::Node(_, NodeFault::Crash)
        )
    }
}

/// How a node fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeFault {
    /// The node loses its power.
    Crash,
    /// The node's CPUs stop, and its HCAs go on.
    Pause,
}
