//! Shared receive queues: giving out WQEs, the limit, and resizing.

use vhca_abi::{
    command::{CreateSrq, ModifySrq, SrqInfo, Status},
    event::EventKind,
    ids::{CqNumber, PdNumber, SrqNumber, XrcDomain},
    limits::{FIRST_SRQ, MAX_SGE},
    srq::{PRODUCER_OFFSET, SrqHeader, SrqMask, SrqShape},
    tags::TagOperation,
    wqe::Sge,
};
use vhca_wire::TagHeader;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{
    env::Env,
    fatal::Fatal,
    icm::table::IcmContext,
    memory::mtt::{Buffer, Mtt},
    observe::{
        counters::Cache,
        error_log::{Object, StrictRule},
        event::Event,
    },
    pci::eq::EventQueues,
};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SrqContext {
    pub(crate) buffer: Buffer,
    /// Tells this SRQ from an earlier one with its number.
    pub(crate) serial: u64,
    number: SrqNumber,
    pub(crate) pd: PdNumber,
    pub(crate) xrc_domain: XrcDomain,
    pub(crate) cq: CqNumber,
    pub(crate) tag: u32,
    /// The QPs that were created with it.
    pub(crate) users: u32,
    pub(crate) consumer: u32,
    /// Software's count of receives when it was last read.
    producer: u32,
    pub(crate) limit: u32,
    pub(crate) shape: SrqShape,
    failed: u8,
    /// It has a list of tags, on chip.
    matches: u8,
}

/// A QP's copy of a WQE. With it the WQE's place is free, however long the message takes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SrqWqe {
    pub(crate) serial: u64,
    pub(crate) index: u32,
    entries: u32,
    /// What tag matching has made of the message.
    pub(crate) purpose: RecvKind,
    /// A CQE has said that it has matched.
    pub(crate) is_announced: u16,
    pub(crate) message_context: [u8; 4],
    pub(crate) message_tag: u64,
    body: Body,
}

/// What a receive is used for.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct RecvKind(u16);

impl RecvKind {
    /// A message that is not matched, as any is on an ordinary SRQ.
    pub(crate) const PLAIN: Self = Self(0);
    pub(crate) const UNTAGGED: Self = Self(1);
    pub(crate) const UNEXPECTED: Self = Self(2);
    pub(crate) const EAGER: Self = Self(3);
    pub(crate) const RENDEZVOUS: Self = Self(4);
    /// A request for a rendezvous that is left to software.
    pub(crate) const INCOMPLETE: Self = Self(5);

    /// Whether the receive is a tag's buffer.
    pub(crate) fn has_matched(self) -> bool {
        self.0 >= Self::EAGER.0
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    header: SrqHeader,
    list: [Sge; MAX_SGE as usize],
}

impl SrqWqe {
    /// The buffer of a tag in the list of the SRQ with this `serial`.
    pub(crate) fn of_tag(
        serial: u64,
        purpose: RecvKind,
        tag: &TagOperation,
        message: &TagHeader,
    ) -> Self {
        let mut wqe = Self {
            serial,
            entries: 1,
            purpose,
            message_context: message.context,
            message_tag: message.tag,
            ..Self::new_zeroed()
        };
        (wqe.body.header.id, wqe.body.list[0]) = (tag.recv_id, tag.buffer);
        wqe
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.body.header.id
    }

    #[inline]
    pub(crate) fn list(&self) -> &[Sge] {
        self.body.list.get(..self.entries as usize).unwrap_or_default()
    }
}

impl IcmContext for SrqContext {
    const ENTRIES: u32 = FIRST_SRQ + (1 << 16);
    const CACHE: Cache = Cache::Srq;

    fn exists(&self) -> bool {
        self.buffer.id != 0
    }

    fn is_sane(&self) -> bool {
        self.shape.is_valid()
            && self.buffer.holds_queue(self.shape.bytes())
            && self.waiting().max(self.limit) <= self.shape.wqes()
    }
}

impl SrqContext {
    pub(crate) fn new(command: &CreateSrq, buffer: Buffer) -> Self {
        let &CreateSrq { srq: number, pd, xrc_domain, cq, tag, shape, .. } = command;
        Self {
            buffer,
            serial: buffer.id,
            number,
            pd,
            xrc_domain,
            cq,
            tag,
            shape,
            matches: command.tags.matches().into(),
            ..Self::new_zeroed()
        }
    }

    /// The CQ that it completes to, if it has one of its own.
    pub(crate) fn own_cq(&self) -> Option<CqNumber> {
        (self.xrc_domain != XrcDomain::NONE || self.matches_tags()).then_some(self.cq)
    }

    pub(crate) fn matches_tags(&self) -> bool {
        self.matches != 0
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failed != 0
    }

    /// Copies the oldest WQE, and leaves it in the queue. Returns false if there is none.
    #[inline]
    pub(crate) fn peek(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        events: &mut EventQueues,
        wqe: &mut SrqWqe,
    ) -> Result<bool, Fatal> {
        // The count is read only when the known WQEs are used up, or would seem to pass the limit.
        if self.waiting() <= self.limit && !self.has_failed() {
            let producer = self.read_producer(env, mtt)?;
            if producer.wrapping_sub(self.consumer) > self.shape.wqes() {
                let (taken, room) = (self.consumer, self.shape.wqes());
                self.fail(env, events, format!("its count of receives is {producer} when {taken} have been taken, and it holds {room}"));
            } else {
                self.producer = producer;
            }
        }
        if self.waiting() == 0 || self.has_failed() {
            return Ok(false);
        }
        (wqe.serial, wqe.index, wqe.entries) = (self.serial, self.consumer, self.shape.sges.into());
        wqe.purpose = RecvKind::PLAIN;
        let bytes = &mut wqe.body.as_mut_bytes()[..self.shape.wqe_bytes()];
        mtt.read_wqe(env, &self.buffer, self.shape.wqe_offset(self.consumer), bytes)?;
        Ok(true)
    }

    /// Stops the SRQ, since software has counted past a queue's room.
    #[cold]
    pub(crate) fn fail(&mut self, env: &Env, events: &mut EventQueues, cause: String) {
        let object = Object::Srq(self.number.0);
        env.emit(Event::BadIndex);
        env.breach(StrictRule::DoorbellOverrun, object, &cause);
        env.error(object, &cause);
        self.failed = 1;
        events.raise(EventKind::SRQ_ERROR, self.number.0);
    }

    /// Removes the WQE that [`SrqContext::peek`] has just copied.
    #[inline]
    pub(crate) fn pop(&mut self, events: &mut EventQueues) {
        self.consumer = self.consumer.wrapping_add((self.waiting() > 0).into());
        if self.waiting() < self.limit {
            self.limit = 0;
            events.raise(EventKind::SRQ_LIMIT, self.number.0);
        }
    }

    /// The inner error is the command's status.
    pub(crate) fn modify(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        command: &ModifySrq,
    ) -> Result<Result<(), Status>, Fatal> {
        let mut changed = Self { producer: self.read_producer(env, mtt)?, ..*self };
        if command.mask.contains(SrqMask::BUFFER) {
            (changed.buffer, changed.shape) = (mtt.new_buffer(command.pages), command.shape);
        }
        if command.mask.contains(SrqMask::LIMIT) {
            changed.limit = command.limit;
        }
        let allowed = if self.matches_tags() { SrqMask::LIMIT } else { SrqMask::ALL };
        if !allowed.contains(command.mask) || !changed.is_sane() || self.has_failed() {
            return Ok(Err(Status::BAD_PARAMETER));
        }
        *self = changed;
        Ok(Ok(()))
    }

    /// The answer to `QUERY_SRQ`.
    pub(crate) fn report(&self) -> SrqInfo {
        SrqInfo { limit: self.limit, shape: self.shape, reserved: 0 }
    }

    #[inline]
    fn waiting(&self) -> u32 {
        self.producer.wrapping_sub(self.consumer)
    }

    #[inline]
    fn read_producer(&self, env: &Env, mtt: &mut Mtt) -> Result<u32, Fatal> {
        env.read_index(mtt.address(env, &self.buffer, PRODUCER_OFFSET)?)
    }
}
