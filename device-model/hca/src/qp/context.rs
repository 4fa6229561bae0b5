//! Everything that the device remembers about a QP, as it lies in context memory.

use vhca_abi::{
    command::CreateQp,
    cqe::CqeStatus,
    ids::{CqNumber, Key, PageNumber, PdNumber, Psn},
    limits::{FIRST_QP, MAX_READS},
    qp::{QpAttributes, QpState},
    wqe::QpShape,
};
use vhca_wire::Mtu;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{
    contexts::Context,
    counters::{CacheCounters, Caches},
    translation::Buffer,
};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct QpContext {
    pub(super) buffer: Buffer,
    pub(super) pd: PdNumber,
    pub(crate) page: PageNumber,
    pub(super) send_cq: CqNumber,
    pub(super) recv_cq: CqNumber,
    pub(super) send_tag: u32,
    pub(super) recv_tag: u32,
    pub(super) shape: QpShape,
    pub(super) flags: Flags,
    /// The PSNs in here are where the connection began.
    pub(super) attributes: QpAttributes,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
}

/// A place in the send queue.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Cursor {
    /// The running index of a WQE's first line.
    pub(super) line: u32,
    /// That WQE's first PSN.
    pub(super) first_psn: Psn,
    /// The PSN of the packet that the cursor is at.
    pub(super) psn: Psn,
}

/// The send side. In queue order: `unacknowledged`, `next`, the frontier, `producer`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Requester {
    /// The oldest packet without a response.
    pub(super) unacknowledged: Cursor,
    /// The packet to send next. A retry moves it back.
    pub(super) next: Cursor,
    /// The first line of the first WQE that has never been begun.
    pub(super) frontier_line: u32,
    /// The first PSN that has never been used.
    pub(super) frontier_psn: Psn,
    /// The line after the last that a doorbell has announced.
    pub(super) producer: u32,
    pub(super) completed_wqes: u32,
    /// The READs and atomics from `unacknowledged` up to `next`.
    pub(super) fetches: u32,
    /// The retries of each kind since the last progress.
    pub(super) retries: u16,
    pub(super) rnr_retries: u16,
}

/// The receive side.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Responder {
    /// The target of the WRITE in progress.
    pub(super) write_address: u64,
    pub(super) write_key: Key,
    pub(super) write_length: u32,
    /// The bytes so far of the SEND or WRITE in progress.
    pub(super) received: u32,
    pub(super) expected_psn: Psn,
    pub(super) msn: u32,
    pub(super) recv_consumer: u32,
    /// Software's count of receives when it was last read.
    pub(super) recv_producer: u32,
    /// The READs and atomics taken so far, which is the running index of the next of `fetches`.
    pub(super) fetches_taken: u32,
    /// How many of them have been answered in full at least once.
    pub(super) fetches_answered: u32,
    /// The entries of `fetches` that have packets to send, a bit for each.
    pub(super) unanswered: u16,
    pub(super) owed: Owed,
    /// With a fatal NAK owed: how the oldest receive fails, or `SUCCESS` if it is not to blame.
    pub(super) recv_failure: CqeStatus,
    /// The latest READs and atomics, kept so that a duplicate can be answered again.
    pub(super) fetches: [Fetch; MAX_READS as usize],
}

/// A READ or an atomic that the responder has taken.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Fetch {
    /// A READ's address, or an atomic's result.
    pub(super) address_or_result: u64,
    pub(super) key: Key,
    pub(super) length: u32,
    pub(super) first_psn: Psn,
    /// The packets of the response; zero for an entry never used.
    pub(super) packets: u32,
    /// The packet at which the response, or its latest repeat, began.
    pub(super) start: u32,
    /// The packet to send next.
    pub(super) next: u32,
    pub(super) is_atomic: u64,
}

/// The acknowledgement that the responder has yet to send.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct Owed(u8);

impl Owed {
    pub(super) const NOTHING: Self = Self(0);
    pub(super) const ACK: Self = Self(1);
    pub(super) const SEQUENCE_NAK: Self = Self(2);
    pub(super) const RNR_NAK: Self = Self(3);
    pub(super) const INVALID_REQUEST: Self = Self(4);
    pub(super) const ACCESS_ERROR: Self = Self(5);
    pub(super) const OPERATIONAL_ERROR: Self = Self(6);

    /// Whether the QP fails once this is sent.
    pub(super) fn is_fatal(self) -> bool {
        self.0 >= Self::INVALID_REQUEST.0
    }
}

#[derive(Clone, Copy)]
pub(super) enum Flag {
    /// The requester is waiting out an RNR NAK.
    RnrWait,
    /// The requester has gone back, and has seen no progress since.
    Resending,
    /// The requester stopped at a WQE that must wait for a response.
    Blocked,
    /// The QP is in SQD with messages in progress.
    Draining,
    /// Software wants an event when they are done.
    DrainEvent,
    /// The QP has taken a packet while in RTR.
    Established,
    /// The responder has NAKed the expected PSN, and drops later ones in silence.
    InGap,
    /// The responder is in the middle of a SEND.
    InSend,
    /// The responder is in the middle of a WRITE.
    InWrite,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct Flags(u32);

impl Flags {
    #[inline]
    pub(super) fn has(self, flag: Flag) -> bool {
        self.0 & (1 << flag as u32) != 0
    }

    /// Sets or clears `flag`, and returns whether it was set.
    #[inline]
    pub(super) fn replace(&mut self, flag: Flag, value: bool) -> bool {
        let before = self.has(flag);
        self.0 = (self.0 & !(1 << flag as u32)) | (u32::from(value) << flag as u32);
        before
    }
}

impl Context for QpContext {
    const ENTRIES: u32 = FIRST_QP + (1 << 16);

    fn counters(caches: &Caches) -> &CacheCounters {
        &caches.qp
    }

    fn exists(&self) -> bool {
        self.buffer.id != 0
    }

    fn is_sane(&self) -> bool {
        let Requester { unacknowledged, next, frontier_line, producer, .. } = self.requester;
        let [next, frontier, producer] =
            [next.line, frontier_line, producer].map(|line| line.wrapping_sub(unacknowledged.line));
        self.shape.is_valid()
            && self.buffer.holds_queue(self.shape.bytes())
            && [next, frontier, producer, self.shape.send_lines()].is_sorted()
            && self.responder.recv_producer.wrapping_sub(self.responder.recv_consumer)
                <= self.shape.recv_wqes()
    }
}

impl QpContext {
    pub(crate) fn new(command: &CreateQp, buffer: Buffer) -> Self {
        let &CreateQp { pd, page, send_cq, recv_cq, send_tag, recv_tag, shape, .. } = command;
        Self { buffer, pd, page, send_cq, recv_cq, send_tag, recv_tag, shape, ..Self::new_zeroed() }
    }

    /// Forgets all but what `CREATE_QP` gave. `buffer` has a new id, which disowns cached WQEs.
    pub(super) fn reset(&mut self, buffer: Buffer) {
        self.buffer = buffer;
        self.flags.zero();
        self.attributes.zero();
        self.requester.zero();
        self.responder.zero();
    }

    pub(crate) fn cqs(&self) -> [CqNumber; 2] {
        [self.send_cq, self.recv_cq]
    }

    /// The answer to `QUERY_QP`.
    pub(crate) fn report(&self) -> QpAttributes {
        QpAttributes {
            send_psn: self.requester.frontier_psn,
            recv_psn: self.responder.expected_psn,
            draining: self.flags.has(Flag::Draining).into(),
            ..self.attributes
        }
    }

    /// Whether the QP is in a state in which packets flow.
    #[inline]
    pub(super) fn is_connected(&self) -> bool {
        matches!(self.attributes.state, QpState::RTR | QpState::RTS | QpState::SQD)
    }

    #[inline]
    pub(super) fn mtu(&self) -> Mtu {
        Mtu::from_code(self.attributes.mtu).unwrap_or(Mtu::MAX)
    }
}

impl Requester {
    /// The packets that have been sent, or asked for, and have had no response.
    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        self.frontier_psn.since(self.unacknowledged.psn)
    }
}

impl Cursor {
    #[inline]
    pub(super) fn at(line: u32, psn: Psn) -> Self {
        Self { line, first_psn: psn, psn }
    }

    /// The packet's place in its message.
    #[inline]
    pub(super) fn packet(&self) -> u32 {
        self.psn.since(self.first_psn)
    }
}
