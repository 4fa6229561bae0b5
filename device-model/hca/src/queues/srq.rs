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
    fatal::{CommandError, Fatal},
    icm::IcmContext,
    memory::{Buffer, Mtt},
    observe::{Cache, Event, Object, StrictRule},
    pci::EventQueues,
};

/// An SRQ, as it lies in ICM.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SrqContext {
    /// Software's producer index, and the WQEs.
    pub buffer: Buffer,
    /// Tells this SRQ from an earlier one with its number.
    pub(crate) serial: u64,
    number: SrqNumber,
    /// The protection domain.
    pub pd: PdNumber,
    /// The XRC domain, or zero.
    pub xrc_domain: XrcDomain,
    pub(crate) cq: CqNumber,
    pub(crate) cookie: u32,
    /// The number of QPs that were created with the SRQ.
    pub users: u32,
    /// The count of WQEs that QPs have taken.
    pub consumer: u32,
    /// Software's producer index when the device last read it.
    producer: u32,
    /// The SRQ limit, or zero if it is not armed.
    pub limit: u32,
    /// The size of the SRQ.
    pub shape: SrqShape,
    failed: u8,
    /// Not zero if the SRQ has a tag list, which is on chip.
    matches: u8,
}

/// A QP's copy of an SRQ's WQE. Software can reuse the WQE's slot while the message still arrives.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SrqWqe {
    pub(crate) serial: u64,
    pub(crate) index: u32,
    entries: u32,
    /// What tag matching has made of the message.
    pub(crate) kind: RecvKind,
    /// Not zero once a CQE has reported the match.
    pub(crate) is_reported: u16,
    pub(crate) message_context: [u8; 4],
    pub(crate) message_tag: u64,
    body: Body,
}

/// The use that tag matching makes of a receive WQE.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct RecvKind(u16);

impl RecvKind {
    /// The SRQ does not match tags.
    pub(crate) const PLAIN: Self = Self(0);
    pub(crate) const UNTAGGED: Self = Self(1);
    pub(crate) const UNEXPECTED: Self = Self(2);
    pub(crate) const EAGER: Self = Self(3);
    pub(crate) const RENDEZVOUS: Self = Self(4);
    /// A request for a rendezvous that is left to software.
    pub(crate) const INCOMPLETE: Self = Self(5);
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    header: SrqHeader,
    sges: [Sge; MAX_SGE as usize],
}

impl SrqWqe {
    /// The buffer of a tag in the list of the SRQ with this `serial`.
    pub(crate) fn of_tag(
        serial: u64,
        kind: RecvKind,
        tag: &TagOperation,
        message: &TagHeader,
    ) -> Self {
        let mut wqe = Self {
            serial,
            entries: 1,
            kind,
            message_context: message.context,
            message_tag: message.tag,
            ..Self::new_zeroed()
        };
        wqe.body.header.id = tag.recv_id;
        wqe.body.sges[0] = tag.buffer;
        wqe
    }

    /// Returns whether this is a tag's buffer, and no CQE has reported the match yet.
    pub(crate) fn has_unreported_match(&self) -> bool {
        self.kind.0 >= RecvKind::EAGER.0 && self.is_reported == 0
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.body.header.id
    }

    #[inline]
    pub(crate) fn sges(&self) -> &[Sge] {
        self.body.sges.get(..self.entries as usize).unwrap_or_default()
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
        let &CreateSrq { srq: number, pd, xrc_domain, cq, tag: cookie, shape, .. } = command;
        Self {
            buffer,
            serial: buffer.id,
            number,
            pd,
            xrc_domain,
            cq,
            cookie,
            shape,
            matches: command.tags.matches().into(),
            ..Self::new_zeroed()
        }
    }

    /// The CQ that the SRQ completes to, if it has one of its own.
    pub(crate) fn own_cq(&self) -> Option<CqNumber> {
        (self.xrc_domain != XrcDomain::NONE || self.matches_tags()).then_some(self.cq)
    }

    pub(crate) fn matches_tags(&self) -> bool {
        self.matches != 0
    }

    /// Returns whether a bad producer index has stopped the SRQ.
    pub fn has_failed(&self) -> bool {
        self.failed != 0
    }

    /// Copies the oldest WQE, and leaves it in the queue. Returns false if there is none.
    #[inline]
    pub(crate) fn copy_oldest(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        eqs: &mut EventQueues,
        wqe: &mut SrqWqe,
    ) -> Result<bool, Fatal> {
        // The count is read only when the known WQEs are used up, or would seem to pass the limit.
        if self.waiting() <= self.limit && !self.has_failed() {
            let producer = self.read_producer(env, mtt)?;
            if producer.wrapping_sub(self.consumer) > self.shape.wqes() {
                let text = format!(
                    "the producer index is {producer} when {} WQEs have been taken, and the SRQ holds {}",
                    self.consumer,
                    self.shape.wqes()
                );
                self.fail(env, eqs, &text);
            } else {
                self.producer = producer;
            }
        }
        if self.waiting() == 0 || self.has_failed() {
            return Ok(false);
        }
        wqe.serial = self.serial;
        wqe.index = self.consumer;
        wqe.entries = self.shape.sges.into();
        wqe.kind = RecvKind::PLAIN;
        let bytes = &mut wqe.body.as_mut_bytes()[..self.shape.wqe_bytes()];
        mtt.read_wqe(env, &self.buffer, self.shape.wqe_offset(self.consumer), bytes)?;
        Ok(true)
    }

    /// Stops the SRQ, since software has moved a producer index past the size of its queue.
    #[cold]
    pub(crate) fn fail(&mut self, env: &Env, eqs: &mut EventQueues, cause: &str) {
        let object = Object::Srq(self.number.0);
        env.emit(Event::BadIndex);
        env.breach(StrictRule::DoorbellOverrun, object, cause);
        env.error(object, cause);
        self.failed = 1;
        eqs.raise(EventKind::SRQ_ERROR, self.number.0);
    }

    /// Removes the WQE that [`SrqContext::copy_oldest`] has just copied.
    #[inline]
    pub(crate) fn pop(&mut self, eqs: &mut EventQueues) {
        self.consumer = self.consumer.wrapping_add((self.waiting() > 0).into());
        if self.waiting() < self.limit {
            self.limit = 0;
            eqs.raise(EventKind::SRQ_LIMIT, self.number.0);
        }
    }

    pub(crate) fn modify(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        command: &ModifySrq,
    ) -> Result<(), CommandError> {
        let mut changed = Self { producer: self.read_producer(env, mtt)?, ..*self };
        if command.mask.contains(SrqMask::BUFFER) {
            changed.buffer = mtt.new_buffer(command.pages);
            changed.shape = command.shape;
        }
        if command.mask.contains(SrqMask::LIMIT) {
            changed.limit = command.limit;
        }
        let allowed = if self.matches_tags() { SrqMask::LIMIT } else { SrqMask::ALL };
        if !allowed.contains(command.mask) || !changed.is_sane() || self.has_failed() {
            return Err(Status::BAD_PARAMETER.into());
        }
        *self = changed;
        Ok(())
    }

    /// The answer to `QUERY_SRQ`.
    pub(crate) fn query(&self) -> SrqInfo {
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
