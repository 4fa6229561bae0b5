//! Completion queues: writing entries, overrun, arming, moderation and resizing.

use std::time::Duration;

use vhca_abi::{
    command::{CreateCq, Status},
    cqe::{CqShape, Cqe, CqeFlags, CqeStatus, phase_of},
    doorbell::INDEX_MASK,
    event::EventKind,
    ids::{CqNumber, UarIndex},
};
use vhca_faults::Purpose;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{
    env::Env,
    fatal::{CommandError, Fatal},
    icm::IcmContext,
    memory::{Buffer, Mtt},
    observe::{Cache, Event, Object},
    pci::EventQueues,
    time::Time,
};

const ARMED_FOR_SOLICITED: u8 = 1;
const ARMED_FOR_ANY: u8 = 2;

/// A CQ, as it lies in ICM.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct CqContext {
    /// The CQEs, and software's consumer index.
    pub buffer: Buffer,
    number: CqNumber,
    /// The UAR that arms the CQ.
    pub uar: UarIndex,
    /// The number of work queues that complete here.
    pub users: u32,
    /// The count of CQEs written.
    pub producer: u32,
    /// Software's consumer count when it was last read.
    consumer: u32,
    /// The entries written after the last solicited one, saturating.
    since_solicited: u32,
    /// The entries written after the last event, saturating.
    since_event: u32,
    /// The size of the CQ.
    pub shape: CqShape,
    /// The EQ for its completion events.
    pub event_queue: u8,
    /// 0 if the CQ is not armed, 1 if it is armed for solicited CQEs, and 2 if for any.
    pub armed: u8,
    /// Not zero once the CQ has overrun.
    pub overrun: u8,
    /// The CQEs that a completion event stands for while moderation holds it back.
    held: u16,
    /// The CQEs that end moderation's wait early.
    pub moderation_count: u16,
    /// The longest wait, or zero for no moderation.
    pub moderation_micros: u16,
    reserved: u16,
}

impl IcmContext for CqContext {
    const ENTRIES: u32 = 1 << 16;
    const CACHE: Cache = Cache::Cq;

    fn exists(&self) -> bool {
        self.buffer.id != 0
    }

    fn is_sane(&self) -> bool {
        self.number.0 < Self::ENTRIES
            && self.shape.is_valid()
            && self.buffer.holds_queue(self.shape.bytes())
    }
}

impl CqContext {
    pub(crate) fn new(command: &CreateCq, buffer: Buffer) -> Self {
        Self {
            buffer,
            number: command.cq,
            uar: command.page,
            since_solicited: u32::MAX,
            shape: command.shape,
            event_queue: command.event_queue,
            ..Self::new_zeroed()
        }
    }

    /// Returns whether the CQ has room for one more of at most `entries`. If not, it has overrun.
    #[inline(always)]
    pub(crate) fn check_room(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        eqs: &mut EventQueues,
        entries: u32,
    ) -> Result<bool, Fatal> {
        if self.overrun != 0 {
            return Ok(false);
        }
        if self.is_full(entries) {
            self.consumer = self.read_consumer(env, mtt)?;
            if self.is_full(entries) {
                self.report_overrun(env, entries);
                env.emit(Event::CqOverrun);
                self.overrun = 1;
                eqs.raise(EventKind::CQ_ERROR, self.number.0);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Adds an entry. Returns false if the CQ has overrun, in which case nothing is overwritten.
    #[inline]
    pub(crate) fn push(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        eqs: &mut EventQueues,
        now: Time,
        mut cqe: Cqe,
    ) -> Result<bool, Fatal> {
        if !self.check_room(env, mtt, eqs, self.shape.entries())? {
            return Ok(false);
        }
        cqe.phase = phase_of(self.producer, self.shape.log_entries);
        cqe.timestamp = now.nanoseconds();
        let address = mtt.address(env, &self.buffer, self.shape.entry_offset(self.producer))?;
        env.publish(Purpose::Cqe, address, cqe.as_bytes())?;
        env.emit(Event::CqeWritten(cqe.opcode, cqe.status));
        self.producer = self.producer.wrapping_add(1);
        self.since_event = self.since_event.saturating_add(1);

        let solicited = cqe.flags.contains(CqeFlags::SOLICITED) || cqe.status != CqeStatus::SUCCESS;
        self.since_solicited = if solicited { 0 } else { self.since_solicited.saturating_add(1) };
        if self.held > 0
            || self.armed == ARMED_FOR_ANY
            || (self.armed == ARMED_FOR_SOLICITED && solicited)
        {
            self.notify(eqs, now, self.held.saturating_add(1));
        }
        Ok(true)
    }

    /// Arms the CQ for one completion event. Arming for any CQE outranks arming for solicited ones
    /// (IBTA C11-31). The event comes at once for a fitting CQE that software has not polled, since
    /// that CQE may have been written while the doorbell was on its way. A CQE never brings a
    /// second event: programs arm again before they poll, and expect a CQE for every event.
    pub(crate) fn arm(
        &mut self,
        eqs: &mut EventQueues,
        now: Time,
        consumer: u32,
        solicited_only: bool,
    ) {
        let unread = self.producer.wrapping_sub(consumer) & INDEX_MASK;
        self.armed =
            self.armed.max(if solicited_only { ARMED_FOR_SOLICITED } else { ARMED_FOR_ANY });
        let new = unread.min(self.since_event);
        if new > if solicited_only { self.since_solicited } else { 0 } {
            self.notify(eqs, now, self.held.max(new.try_into().unwrap_or(u16::MAX)));
        }
    }

    pub(crate) fn moderate(&mut self, eqs: &mut EventQueues, count: u16, micros: u16) {
        self.release_event(eqs);
        self.moderation_count = count;
        self.moderation_micros = micros;
    }

    /// Raises the event that is being held back, if there is one.
    pub(crate) fn release_event(&mut self, eqs: &mut EventQueues) {
        if self.held > 0 {
            self.fire(eqs);
        }
    }

    /// Moves the entries that software has not taken to the start of `buffer`, and counts from 0
    /// again, since a zeroed buffer is empty only on the first pass.
    pub(crate) fn resize(
        &mut self,
        env: &Env,
        mtt: &mut Mtt,
        buffer: Buffer,
        shape: CqShape,
    ) -> Result<(), CommandError> {
        let consumer = self.read_consumer(env, mtt)?;
        let unread = self.producer.wrapping_sub(consumer);
        let moved = Self { buffer, shape, producer: unread, consumer: 0, ..*self };
        if !moved.is_sane()
            || self.overrun != 0
            || unread > shape.entries().min(self.shape.entries())
        {
            return Err(Status::BAD_PARAMETER.into());
        }
        for index in 0..unread {
            let offset = self.shape.entry_offset(consumer.wrapping_add(index));
            let mut cqe: Cqe =
                env.read_value(Purpose::Cqe, mtt.address(env, &self.buffer, offset)?)?;
            cqe.phase = phase_of(index, shape.log_entries);
            let address = mtt.address(env, &buffer, shape.entry_offset(index))?;
            env.publish(Purpose::Cqe, address, cqe.as_bytes())?;
        }
        *self = moved;
        Ok(())
    }

    #[cold]
    fn report_overrun(&self, env: &Env, entries: u32) {
        let Self { producer: written, consumer: taken, .. } = self;
        let text = format!(
            "the CQ overran its {entries} entries: the device has written {written}, and software has taken {taken}"
        );
        env.error(Object::Cq(self.number.0), &text);
    }

    fn read_consumer(&self, env: &Env, mtt: &mut Mtt) -> Result<u32, Fatal> {
        env.read_index(mtt.address(env, &self.buffer, self.shape.consumer_offset())?)
    }

    /// Raises an event that stands for `entries` entries, unless moderation holds it back.
    fn notify(&mut self, eqs: &mut EventQueues, now: Time, entries: u16) {
        if self.moderation_micros == 0 || (1..=entries).contains(&self.moderation_count) {
            self.fire(eqs);
        } else if std::mem::replace(&mut self.held, entries) == 0 {
            let period = Duration::from_micros(self.moderation_micros.into());
            eqs.moderation.set(self.number.0, Some(now + period));
        }
    }

    fn fire(&mut self, eqs: &mut EventQueues) {
        if self.held > 0 {
            eqs.moderation.set(self.number.0, None);
        }
        (self.armed, self.since_event, self.held) = (0, 0, 0);
        eqs.raise_on(self.event_queue, EventKind::COMPLETION, self.number.0);
    }

    fn is_full(&self, entries: u32) -> bool {
        self.producer.wrapping_sub(self.consumer) >= entries
    }
}
