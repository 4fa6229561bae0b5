//! The events that an HCA reports to its observers. They are not the entries of its EQs.

use vhca_abi::{
    command::{Opcode, Status},
    cqe::{Cqe, CqeOpcode, CqeStatus},
    doorbell::{Doorbell, DoorbellKind},
    ids::{CqNumber, DmaAddress, Lid, Mkey, Psn, QpNumber, UarIndex},
    qp::Transport,
    wqe::{SendHeader, Sge},
};
use vhca_faults::Purpose;
use vhca_iwarp::Cause;
use vhca_wire::Syndrome;

use super::{
    counters::{Cache, DropCause, Request},
    error_log::{Object, PeerQuery, StrictRule, WrIndex},
    process_event::ProcessEvent,
};
use crate::{
    bus::Direction,
    link::{PacketBatch, Quantum},
};

/// One thing that an HCA has done, or that has happened to it.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the fields have the names of the hardware manual")]
pub enum Event<'a> {
    /// The driver has started the device, which has no objects yet.
    Started,
    /// The driver is letting go of a running device. The text says how.
    Teardown(&'a str),
    /// The driver is gone, and had no chance to destroy its objects.
    DriverGone,
    /// The HCA's owner asks the observers to check all that they can check now.
    Audit,

    /// The CPU has accessed a register or configuration space, which traps.
    Trapped(Direction),
    /// A trapped write was to the `WAKE` register.
    UarWoken,
    /// The device has stopped polling an idle UAR.
    UarParked,
    /// The device has read a doorbell from a UAR.
    Doorbell { uar: UarIndex, doorbell: Doorbell },
    /// The queue has accepted that doorbell, which came with no WQE.
    DoorbellAccepted(DoorbellKind),
    /// The send queue has accepted that doorbell, which came with a BlueFlame WQE.
    BlueFlame { lines: usize },
    /// Software had overwritten the BlueFlame WQE, so the device fetches it by DMA.
    BlueFlameOverwritten,
    /// No queue has accepted that doorbell.
    DoorbellIgnored,
    /// The device raises an MSI-X vector.
    Interrupt(u32),

    /// The device is about to access guest memory.
    Dma { purpose: Purpose, direction: Direction, address: DmaAddress, bytes: usize },
    /// The device accesses payload in device memory, which takes no DMA.
    DeviceMemory { direction: Direction, bytes: usize },
    /// The device is about to read a context from ICM.
    IcmRead { address: DmaAddress, bytes: usize },
    /// The device is about to write a context back to ICM.
    IcmWrite { address: DmaAddress, context: &'a [u8] },
    /// A cache has answered this many lookups.
    CacheHits(Cache, usize),
    /// A lookup in a cache has missed.
    CacheMiss(Cache),
    /// A cache has evicted an entry.
    CacheEviction(Cache),

    /// The device begins a command.
    Command { opcode: Opcode, body: &'a [u8] },
    /// The device has run a command, or a fault rule has ended it. The driver does not know yet.
    CommandDone { opcode: Opcode, body: &'a [u8], status: Status, is_injected: bool },

    /// The device is about to look up a QP context, for a doorbell, a quantum, a packet or a timer.
    QpLookup,
    /// The context exists, and all that follows until [`Event::QpDone`] is work for this QP.
    QpFound(QpNumber),
    /// The work for that QP is over.
    QpDone,
    /// The scheduler gives a QP a quantum.
    Scheduled(QpNumber),
    /// A QP's ACK timeout or RNR wait has expired.
    TimerExpired(QpNumber),
    /// A doorbell has announced a send WQE.
    Posted(&'a PostedWqe),
    /// The requester begins the WQE at `line`, for the first time or in a retry.
    WqeBegun { qp: QpNumber, line: u32, first_psn: Psn, packets: u32 },
    /// The device is about to write a CQE.
    Completion { cq: CqNumber, cqe: &'a Cqe },
    /// That CQE is in its CQ.
    CqeWritten(CqeOpcode, CqeStatus),

    /// A QP has sent the packets of a quantum.
    Sent(&'a Quantum<'a>),
    /// A port has received packets.
    Received(&'a PacketBatch<'a>),
    /// An RNIC has sent a frame of this many bytes.
    FrameSent(usize),
    /// An RNIC has received a frame of this many bytes.
    FrameReceived(usize),
    /// An RNIC has moved a QP to RTS.
    Connected,
    /// An RNIC has sent a Terminate message.
    TerminateSent(Cause),
    /// An RNIC has received a Terminate message.
    TerminateReceived,
    /// The device has dropped this many packets.
    Dropped(DropCause, usize),
    /// A packet leaves a port of an HCA or a switch, after any fault rule. The fabric reports this.
    OnWire(&'a WirePacket),
    /// A responder has sent an ACK or a NAK.
    AckSent(Syndrome),
    /// A requester has received a NAK or an RNR NAK.
    NakReceived(Syndrome),
    /// A responder has executed a request that names an rkey.
    Executed(Request),
    /// An RC or XRC request has found no receive.
    OutOfBuffer,
    /// A response has shown an earlier one to be lost.
    ImpliedNak,
    /// A requester has waited for its ACK timeout in vain.
    AckTimeout,
    /// A requester has sent a packet again.
    PacketResent,
    /// A responder has received a request for the second time.
    DuplicateRequest,
    /// A QP has migrated to its alternate path.
    PathMigrated { qp: QpNumber, port: u8, lid: Lid },

    /// The device has reported an ODP page fault to the driver.
    PageFault,
    /// The driver has refused to resolve a page fault.
    PageFaultRefused,
    /// The driver has invalidated this many pages of an ODP MR.
    PagesInvalidated(usize),
    /// The device has run an operation on a tag list.
    TagOperation,
    /// The device has compared a message's tag with this many tags of a list.
    TagsCompared(usize),
    /// A message has matched a tag.
    TagMatched,
    /// A message with a tag has matched none.
    TagUnexpected,
    /// The device has begun a rendezvous.
    Rendezvous,

    /// An access to a register was wrong.
    BadRegisterAccess,
    /// A producer index was past the size of its queue.
    BadIndex,
    /// The device has moved a QP to ERROR or SQE.
    QpFailed,
    /// A CQ has overrun.
    CqOverrun,
    /// An EQE must wait, since its EQ is full.
    EqFull,
    /// A fatal error has stopped the device.
    DeviceFailed,

    /// An explanation of an error. With `peer`, the responder knows the rest of the cause.
    Error { object: Object, text: &'a str, peer: Option<&'a PeerQuery>, request: Option<WrIndex> },
    /// An explanation of a UC or UD message that is lost, of which no CQE tells.
    SilentDrop { qp: QpNumber, text: &'a str, sender: Option<&'a (Lid, QpNumber)> },
    /// A QP has used an lkey or rkey that the device does not have, or no longer has.
    MkeyMissing { qp: QpNumber, mkey: Mkey },
    /// The device has learned something about a process.
    Process(&'a ProcessEvent),
    /// The reason why a QP is about to fail. `status` is that of the send WQE to blame, if any is.
    QpCause { qp: QpNumber, status: Option<CqeStatus>, text: &'a str },
    /// A QP was created, reset or recovered, so earlier errors of its number are not its own.
    QpRenewed(QpNumber),
    /// A DMA has failed, by itself or because a fault rule fired.
    DmaFailed { text: &'a str, is_injected: bool },
    /// The driver has broken a rule of the hardware manual.
    Breach { rule: StrictRule, object: Object, text: &'a str },
    /// A remark for the trace, such as that a fault rule has fired.
    Note(&'a str),
}

/// How much of the stream an observer needs. Each level includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Detail {
    /// Commands, errors, and where the work for each QP begins and ends.
    Coarse,
    /// Each send WQE that a doorbell announces.
    Wqes,
    /// Each DMA, packet and CQE. This turns off the fast paths for DMA and for send WQEs.
    Full,
}

impl Event<'_> {
    /// Returns the level at which observers get this event. Some are so frequent that the
    /// test for an observer would show, so observers read them from the counters.
    #[inline(always)]
    pub(crate) fn detail(&self) -> Option<Detail> {
        use Event::*;
        match self {
            CacheHits(..) | CacheMiss(_) | CacheEviction(_) | Executed(_) => None,
            FrameSent(_) | FrameReceived(_) => None,
            Posted(_) => Some(Detail::Wqes),
            Doorbell { .. } | DoorbellAccepted(_) | BlueFlame { .. } => Some(Detail::Full),
            Dma { .. } | DeviceMemory { .. } | Completion { .. } | CqeWritten(..) => {
                Some(Detail::Full)
            }
            Scheduled(_) | WqeBegun { .. } | Sent(_) | Received(_) | AckSent(_) => {
                Some(Detail::Full)
            }
            _ => Some(Detail::Coarse),
        }
    }
}

/// A send WQE as it was posted, with the attributes that its QP had then.
#[derive(Clone, Copy, Default)]
pub struct PostedWqe {
    /// The QP.
    pub qp: QpNumber,
    /// The UAR that rang for the QP.
    pub uar: UarIndex,
    /// Whether the QP is a kernel client's.
    pub is_privileged: bool,
    /// The QP's transport service.
    pub transport: Transport,
    /// Identifies the send queue. A QP gets a new id when it is reset.
    pub queue_id: u64,
    /// The size of the send queue, in lines.
    pub queue_lines: u32,
    /// The path MTU, in InfiniBand's encoding.
    pub mtu: u8,
    /// The QP's `max_rd_atomic`.
    pub reads: u8,
    /// The destination port and QP.
    pub peer: (Lid, QpNumber),
    /// The running index of the WQE's first line.
    pub line: u32,
    /// The WQE's header.
    pub header: SendHeader,
    /// The bytes that the WQE moves or acts on, even if it has no SGE.
    pub extent: u32,
    /// The first SGE, or zeroes.
    pub local: Sge,
    /// Whether the WQE and those before it in its doorbell are well formed, so that it can run.
    pub is_valid: bool,
    /// Whether the WQE is the last that its doorbell announced.
    pub ends_batch: bool,
}

/// The bytes of a packet as it leaves a port.
#[derive(Clone)]
pub struct WirePacket {
    /// The port, as `name:port`.
    pub port: String,
    /// The packet from its LRH to its VCRC, or an Ethernet frame without its FCS.
    pub bytes: Vec<u8>,
    /// What a fault rule has done to the packet.
    pub note: Option<String>,
}
