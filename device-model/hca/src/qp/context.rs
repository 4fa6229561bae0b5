//! Everything that the device remembers about a QP, as it lies in context memory.

use vhca_abi::{
    command::CreateQp,
    cqe::CqeStatus,
    ids::{CqNumber, Mkey, PdNumber, Psn, SrqNumber, UarIndex, XrcDomain},
    limits::{FIRST_QP, MAX_READS},
    memory::{PAGE_SHIFTS, Translation},
    qp::{QpAttributes, QpState, Transport},
    wqe::QpShape,
};
use vhca_wire::Mtu;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{
    icm::table::IcmContext,
    memory::mtt::{Buffer, Mtt},
    observe::counters::Cache,
    queues::srq::SrqWqe,
};

/// The page of a QP that software cannot post to.
const NO_PAGE: UarIndex = UarIndex(u32::MAX);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct QpContext {
    pub(super) buffer: Buffer,
    /// An XRC target takes this, and `srq`, from its latest request.
    pub(super) pd: PdNumber,
    pub(super) srq: SrqNumber,
    pub(super) xrc_domain: XrcDomain,
    pub(crate) page: UarIndex,
    pub(super) send_cq: CqNumber,
    pub(super) recv_cq: CqNumber,
    pub(super) send_tag: u32,
    pub(super) recv_tag: u32,
    pub(super) shape: QpShape,
    pub(super) flags: Flags,
    pub(crate) transport: Transport,
    pub(super) privileged: u8,
    /// The PSNs in here are where the connection began.
    pub(super) attributes: QpAttributes,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
}

/// The objects that must outlive a QP.
#[derive(Clone, Copy, Default)]
pub(crate) struct Dependencies {
    pub(crate) page: Option<UarIndex>,
    pub(crate) cqs: [Option<CqNumber>; 2],
    pub(crate) srq: Option<SrqNumber>,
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
    /// The lines before this have been in the cache.
    pub(super) seen_line: u32,
    reserved: u32,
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
    pub(super) write_key: Mkey,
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
    /// With `Overtaken`, the highest PSN that came before its turn.
    pub(super) highest_early_psn: Psn,
    reserved: u16,
    /// What would be in `unanswered`, while the oldest of them waits for a page.
    pub(super) stalled: u16,
    /// The entries of `fetches` that have packets to send, a bit for each.
    pub(super) unanswered: u16,
    pub(super) owed: PendingAck,
    /// With a fatal NAK owed: how the oldest receive fails, or `SUCCESS` if it is not to blame.
    pub(super) recv_failure: CqeStatus,
    /// The latest READs and atomics, kept so that a duplicate can be answered again.
    pub(super) fetches: [ResponderResource; MAX_READS as usize],
    /// With `HoldsShared`, the receive that the QP has taken from an SRQ.
    pub(super) shared: SrqWqe,
}

/// A READ or an atomic that the responder has taken.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct ResponderResource {
    /// A READ's address, or an atomic's result.
    pub(super) address_or_result: u64,
    pub(super) key: Mkey,
    pub(super) length: u32,
    pub(super) first_psn: Psn,
    /// The packets of the response; zero for an entry never used.
    pub(super) packets: u32,
    /// The packet at which the response, or its latest repeat, began.
    pub(super) start: u32,
    /// The packet to send next.
    pub(super) next: u32,
    pub(super) pd: PdNumber,
    pub(super) is_atomic: u32,
}

/// The acknowledgement that the responder has yet to send.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct PendingAck(u8);

impl PendingAck {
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
    /// The responder has dropped an early packet, and no NAK has yet told the requester.
    Overtaken,
    /// The responder is in the middle of a SEND.
    InSend,
    /// The responder is in the middle of a WRITE.
    InWrite,
    /// The responder has taken a WQE from an SRQ, and has not completed it.
    HoldsShared,
    /// The oldest send WQE is a bind or an invalidation, which waits for the start of a turn.
    LocalDue,
    /// The requester waits for a page.
    PageWait,
    /// UC or UD packets wait on chip for a page.
    Holding,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct Flags(u16);

impl Flags {
    #[inline]
    pub(super) fn has(self, flag: Flag) -> bool {
        self.0 & (1 << flag as u32) != 0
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
    /// The context that `command` asks for, unless a value in it is wrong.
    pub(crate) fn new(command: &CreateQp, mtt: &mut Mtt) -> Option<Self> {
        let &CreateQp { pd, page, srq, xrc_domain, shape, transport, .. } = command;
        let blank =
            Self { privileged: command.privileged, transport, xrc_domain, ..Self::new_zeroed() };
        let (context, valid) = if transport == Transport::XRC_TARGET {
            // It has no queues, so nothing ever uses this buffer, and no page is its own.
            let pages = Translation { page_shift: *PAGE_SHIFTS.start(), ..Default::default() };
            let bare = CreateQp { qp: command.qp, transport, xrc_domain, ..Default::default() };
            let context = Self { buffer: mtt.new_buffer(pages), page: NO_PAGE, ..blank };
            (context, *command == bare && xrc_domain != XrcDomain::NONE)
        } else {
            let buffer = mtt.new_buffer(command.pages);
            let context = Self {
                buffer,
                pd,
                page,
                send_cq: command.send_cq,
                recv_cq: command.recv_cq,
                send_tag: command.send_tag,
                recv_tag: command.recv_tag,
                srq,
                shape,
                ..blank
            };
            let may_share = transport != Transport::XRC_INITIATOR;
            (context, xrc_domain == XrcDomain::NONE && (may_share || srq == SrqNumber::NONE))
        };
        let may_have_number =
            command.qp.0 >= FIRST_QP || (transport == Transport::UD && command.privileged == 1);
        (valid
            && transport.name().is_some()
            && may_have_number
            && command.privileged <= 1
            && context.is_sane())
        .then_some(context)
    }

    /// Forgets all but what `CREATE_QP` gave. `buffer` has a new id, which disowns cached WQEs.
    pub(super) fn reset(&mut self, buffer: Buffer) {
        self.buffer = buffer;
        self.flags.zero();
        self.attributes.zero();
        self.requester.zero();
        self.responder.zero();
    }

    pub(crate) fn dependencies(&self) -> Dependencies {
        if self.transport == Transport::XRC_TARGET {
            return Dependencies::default();
        }
        let receives = self.transport != Transport::XRC_INITIATOR;
        Dependencies {
            page: (!self.matches_tags()).then_some(self.page),
            cqs: [Some(self.send_cq), receives.then_some(self.recv_cq)],
            srq: self.uses_srq().then_some(self.srq),
        }
    }

    #[inline]
    pub(super) fn uses_srq(&self) -> bool {
        self.srq != SrqNumber::NONE || self.transport == Transport::XRC_TARGET
    }

    /// Whether its SRQ matches tags. The send queue is then the device's, for rendezvous.
    #[inline]
    pub(super) fn matches_tags(&self) -> bool {
        self.page == NO_PAGE && self.transport == Transport::RC
    }

    /// Makes it a QP of an SRQ that matches tags, with the domain `pd`, if it can be one.
    pub(crate) fn for_tags(self, pd: PdNumber) -> Option<Self> {
        let fits = self.transport == Transport::RC
            && self.pd == pd
            && self.shape.send_lines() >= super::rendezvous::LINES;
        fits.then_some(Self { page: NO_PAGE, ..self })
    }

    pub(crate) fn is_privileged(&self) -> bool {
        self.privileged != 0
    }

    pub(super) fn has_recv_queue(&self) -> bool {
        !self.uses_srq() && self.transport != Transport::XRC_INITIATOR
    }

    /// The answer to `QUERY_QP`.
    pub(crate) fn report(&self) -> QpAttributes {
        QpAttributes {
            send_psn: self.requester.frontier_psn,
            recv_psn: self.responder.expected_psn,
            mtu: if self.transport == Transport::UD {
                Mtu::MAX.code()
            } else {
                self.attributes.mtu
            },
            draining: self.flags.has(Flag::Draining).into(),
            ..self.attributes
        }
    }

    /// Whether the QP is in a state in which packets flow.
    #[inline]
    pub(super) fn is_connected(&self) -> bool {
        matches!(self.attributes.state, QpState::RTR | QpState::RTS | QpState::SQD | QpState::SQE)
    }

    #[inline]
    pub(super) fn mtu(&self) -> Mtu {
        Mtu::from_code_or_max(self.attributes.mtu)
    }
}

impl Requester {
    /// Makes `psn` the next PSN. Nothing may be in flight.
    pub(super) fn restart_at(&mut self, psn: Psn) {
        let start = Cursor::at(self.unacknowledged.line, psn);
        (self.unacknowledged, self.next, self.frontier_psn) = (start, start, psn);
    }

    /// The packets that have been sent, or asked for, and have had no response.
    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        self.frontier_psn.since(self.unacknowledged.psn)
    }
}

impl Responder {
    /// Keeps every response back, behind one that waits for a page.
    pub(super) fn stall(&mut self) {
        self.stalled |= std::mem::take(&mut self.unanswered);
    }

    pub(super) fn unstall(&mut self) {
        self.unanswered |= std::mem::take(&mut self.stalled);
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
