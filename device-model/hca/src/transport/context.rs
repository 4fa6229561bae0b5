//! Everything that the device remembers about a QP, as it lies in ICM.

use vhca_abi::{
    command::CreateQp,
    cqe::CqeStatus,
    ids::{PdNumber, Psn},
    limits::{FIRST_QP, MAX_READS},
    qp::{QpAttributes, QpState, Transport},
    wqe::Sge,
};
use vhca_wire::Mtu;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{icm::IcmContext, memory::Mtt, observe::Cache, wq::WqContext};

/// A QP context.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QpContext {
    /// The work queues. All the other fields are the transport's.
    pub wq: WqContext,
    /// What `MODIFY_QP` has set. The PSNs in here are those with which the connection began.
    pub attributes: QpAttributes,
    /// The send side.
    pub requester: Requester,
    pub(super) flags: Flags,
    reserved: u16,
    /// The receive side.
    pub responder: Responder,
}

/// A packet of a send WQE.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Cursor {
    /// The running index of the WQE's first line.
    pub line: u32,
    pub(super) first_psn: Psn,
    /// The PSN of the packet.
    pub psn: Psn,
}

/// The requester's place in the send queue, and its retry counts.
///
/// ```text
///   head (oldest)        next              frontier          producer
///     | sent, no response  | to be resent     | never sent      |
/// ```
///
/// `next` is at the frontier, except after a retry has moved it back to the head.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Requester {
    /// The first PSN of the WQE at the send queue's head.
    pub(super) head_psn: Psn,
    /// The oldest PSN with no response.
    pub unacked_psn: Psn,
    /// The packet to send next.
    pub next: Cursor,
    /// The first line of the first WQE that has never been begun.
    pub(super) frontier_line: u32,
    /// The first PSN that has never been used.
    pub(super) frontier_psn: Psn,
    /// The READs and atomics between the head and `next`, which `max_rd_atomic` limits.
    pub rd_atomic: u32,
    /// The retries after a timeout or a sequence error since the last progress.
    pub retries: u16,
    /// The retries after an RNR NAK since the last progress.
    pub rnr_retries: u16,
}

/// The responder's place in the stream of requests, and what it has yet to answer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Responder {
    /// The RETH of the WRITE in progress.
    pub(super) write_target: Sge,
    /// The bytes so far of the SEND or WRITE in progress.
    pub(super) received: u32,
    /// The expected PSN (ePSN).
    pub expected_psn: Psn,
    /// The message sequence number.
    pub msn: u32,
    /// The count of READs and atomics accepted, which is the running index of the next resource.
    pub(super) resources_taken: u32,
    /// How many of those have been answered in full at least once.
    pub(super) resources_answered: u32,
    /// With [`Flag::SawEarlyPsn`], the highest out-of-order PSN that has arrived.
    pub(super) highest_early_psn: Psn,
    /// The resources that have packets to send, a bit for each.
    pub(super) unanswered: u16,
    /// The bits of `unanswered`, while the oldest of those resources waits for a page.
    pub(super) stalled: u16,
    pub(super) pending_ack: PendingAck,
    /// With a fatal NAK pending, the status of the oldest receive WQE, or `SUCCESS` if that WQE is
    /// not to blame.
    pub(super) recv_failure: CqeStatus,
    reserved: u16,
    /// The latest READs and atomics, kept so that a duplicate can be answered again.
    pub(super) resources: [ResponderResource; MAX_READS as usize],
}

/// A READ, an atomic, a FLUSH or an atomic WRITE that the responder has accepted.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ResponderResource {
    /// The RETH of a READ. For an atomic, `address` holds the value that the atomic found.
    pub(super) source: Sge,
    pub(super) first_psn: Psn,
    /// The packets of the response. It is zero for a resource that has never been used.
    pub(super) packets: u32,
    /// The packet at which the response, or its latest repeat, began.
    pub(super) start: u32,
    /// The packet to send next.
    pub(super) next: u32,
    pub(super) pd: PdNumber,
    pub(super) is_atomic: u8,
    /// The request's MSN, in little-endian order.
    pub(super) msn: [u8; 3],
}

/// The ACK or NAK that the responder has yet to send.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct PendingAck(u8);

impl PendingAck {
    pub(super) const NONE: Self = Self(0);
    pub(super) const ACK: Self = Self(1);
    pub(super) const SEQUENCE_NAK: Self = Self(2);
    pub(super) const RNR_NAK: Self = Self(3);
    pub(super) const INVALID_REQUEST: Self = Self(4);
    pub(super) const ACCESS_ERROR: Self = Self(5);
    pub(super) const OPERATIONAL_ERROR: Self = Self(6);
    /// An ACK for a SEND that has arrived, and whose invalidation has then failed.
    pub(super) const LAST_ACK: Self = Self(7);

    /// Returns whether the QP fails once this is sent.
    pub(super) fn is_fatal(self) -> bool {
        self.0 >= Self::INVALID_REQUEST.0
    }
}

#[derive(Clone, Copy)]
pub(super) enum Flag {
    /// The requester is waiting out an RNR NAK.
    RnrWait,
    /// The requester has gone back to retry, and has seen no progress since.
    Resending,
    /// The requester has stopped at a WQE that must wait for a response.
    Blocked,
    /// The QP is in SQD with messages in progress.
    Draining,
    /// Software wants `SQ_DRAINED` when those messages are done.
    DrainEvent,
    /// The QP has received a packet while in RTR. On iWARP, the QP may send FPDUs.
    Established,
    /// The responder has NAKed the expected PSN, and drops later PSNs in silence.
    InGap,
    /// The responder has dropped an out-of-order packet, and no NAK has told the requester yet.
    SawEarlyPsn,
    /// The responder is in the middle of a SEND.
    InSend,
    /// The responder is in the middle of a WRITE.
    InWrite,
    /// The oldest send WQE is a local one, which runs at the start of the next quantum.
    LocalWqeDue,
    /// The requester waits for a page fault to be resolved.
    PageWait,
    /// UC or UD packets wait on chip for a page fault to be resolved.
    HoldsPackets,
    /// The checker keeps the requester from sending.
    HeldByChecker,
    /// The adversary keeps the requester from sending.
    HeldByAdversary,
    /// The adversary may place this QP's data late, so a WRITE takes the slow path.
    PlacesLate,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct Flags(u16);

impl Flags {
    #[inline]
    pub(super) fn has(self, flag: Flag) -> bool {
        self.0 & (1 << flag as u32) != 0
    }

    #[inline]
    pub(super) fn has_any<const N: usize>(self, flags: [Flag; N]) -> bool {
        self.0 & flags.into_iter().fold(0, |mask, flag| mask | (1 << flag as u32)) != 0
    }

    /// Sets or clears `flag`, and returns whether it was set.
    #[inline]
    pub(super) fn replace(&mut self, flag: Flag, value: bool) -> bool {
        let before = self.has(flag);
        self.0 = (self.0 & !(1 << flag as u32)) | (u16::from(value) << flag as u32);
        before
    }
}

impl IcmContext for QpContext {
    const ENTRIES: u32 = FIRST_QP + (1 << 16);
    const CACHE: Cache = Cache::Qp;

    fn exists(&self) -> bool {
        self.wq.buffer.id != 0
    }

    fn is_sane(&self) -> bool {
        let lines = [self.requester.next.line, self.requester.frontier_line, self.wq.sq.producer];
        self.wq.is_sane() && lines.map(|line| line.wrapping_sub(self.wq.sq.head)).is_sorted()
    }
}

impl QpContext {
    /// Returns the context that `command` asks for, unless a value in the command is wrong.
    pub(crate) fn new(command: &CreateQp, mtt: &mut Mtt) -> Option<Self> {
        let mut context = Self { wq: WqContext::new(command, mtt)?, ..Self::new_zeroed() };
        context.attributes.state = command.transport.first_state();
        let may_be_smi_or_gsi = command.transport == Transport::UD && context.wq.is_privileged();
        ((command.qp.0 >= FIRST_QP || may_be_smi_or_gsi) && context.is_sane()).then_some(context)
    }

    /// Forgets all that the transport knows of the QP.
    pub(super) fn reset_transport(&mut self) {
        *self = Self { wq: self.wq, ..Self::new_zeroed() };
    }

    /// Returns the answer to `QUERY_QP`.
    pub(crate) fn query(&self) -> QpAttributes {
        let is_ud = self.wq.transport == Transport::UD;
        QpAttributes {
            send_psn: self.requester.frontier_psn,
            recv_psn: self.responder.expected_psn,
            mtu: if is_ud { Mtu::MAX.code() } else { self.attributes.mtu },
            draining: self.flags.has(Flag::Draining).into(),
            ..self.attributes
        }
    }

    /// Returns the path MTU.
    #[inline]
    pub fn mtu(&self) -> Mtu {
        Mtu::from_code_or_max(self.attributes.mtu)
    }

    /// Returns whether the QP is in a state in which packets flow.
    #[inline]
    pub(super) fn is_connected(&self) -> bool {
        matches!(self.attributes.state, QpState::RTR | QpState::RTS | QpState::SQD | QpState::SQE)
    }

    /// Returns the oldest packet with no response.
    #[inline]
    pub(super) fn oldest(&self) -> Cursor {
        let Requester { head_psn: first_psn, unacked_psn: psn, .. } = self.requester;
        Cursor { line: self.wq.sq.head, first_psn, psn }
    }

    /// Returns whether the requester has begun the WQE at the send queue's head.
    #[inline]
    pub(super) fn has_begun_oldest(&self) -> bool {
        self.wq.sq.head != self.requester.frontier_line
    }

    /// Makes `psn` the requester's next PSN. Nothing may be in flight.
    pub(super) fn restart_at(&mut self, psn: Psn) {
        let requester = &mut self.requester;
        requester.next = Cursor::at(self.wq.sq.head, psn);
        (requester.head_psn, requester.unacked_psn, requester.frontier_psn) = (psn, psn, psn);
    }

    #[inline]
    pub(super) fn is_between_messages(&self) -> bool {
        !self.flags.has(Flag::InSend) && !self.flags.has(Flag::InWrite)
    }
}

impl Requester {
    /// Returns how many PSNs have been used and have had no response.
    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        self.frontier_psn.since(self.unacked_psn)
    }
}

impl Responder {
    /// Holds every response back, behind one that waits for a page.
    pub(super) fn stall(&mut self) {
        self.stalled |= std::mem::take(&mut self.unanswered);
    }

    pub(super) fn unstall(&mut self) {
        self.unanswered |= std::mem::take(&mut self.stalled);
    }
}

impl Cursor {
    /// Returns the first packet of the WQE at `line`.
    #[inline]
    pub(super) fn at(line: u32, psn: Psn) -> Self {
        Self { line, first_psn: psn, psn }
    }

    /// Returns the packet's index in its message.
    #[inline]
    pub(super) fn packet(&self) -> u32 {
        self.psn.since(self.first_psn)
    }
}
