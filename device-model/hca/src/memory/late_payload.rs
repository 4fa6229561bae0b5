//! Placing a message's end first and the rest late, for `--adversarial`.
//!
//! The specification promises nothing about a message's bytes before its completion. While the rest
//! is held back the HCA *stalls*: it sends no packet and writes no CQE, so nothing can tell software
//! that the message has landed. The next access to memory lands it first, so messages keep their order.

use std::time::Duration;

use vhca_abi::{
    ids::{DmaAddress, QpNumber},
    limits::GRH_BYTES,
    memory::PageRights,
};
use vhca_wire::Span;

use super::{
    Memory,
    access::{AccessError, SgList},
};
use crate::{
    bus::{Direction, Payload},
    env::{Awkwardness, Env},
    fatal::Fatal,
    time::Time,
};

/// A message of this size is a flag, and lands in one piece. So does this much of a message's end.
const WORD_BYTES: usize = size_of::<u64>();
/// The start of a longer message lands in time.
const MAX_HELD_BYTES: usize = 4 << 20;
/// After a stall no other begins for this long, so that the ACKs get out.
const RESPITE: Duration = Duration::from_millis(1);

/// The bytes of one message that have not landed.
#[derive(Default)]
pub(crate) struct LatePayload {
    pieces: Vec<(DmaAddress, Vec<u8>)>,
    bytes: usize,
    /// The message's QP and next offset, until its end has come. On UC that may never come.
    open: Option<(QpNumber, u32)>,
    delay: Duration,
    due: Option<Time>,
    respite_until: Time,
    /// Whether the HCA must keep its packets and CQEs back.
    pub(crate) is_stalling: bool,
}

impl LatePayload {
    /// Returns when [`Memory::end_delay`] must be called.
    pub(crate) fn due(&self) -> Option<Time> {
        self.due
    }
}

impl Memory {
    /// Does what [`Memory::scatter`] does, with the delay that the adversary chooses.
    #[cold]
    #[inline(never)]
    pub(crate) fn scatter_late(
        &mut self,
        env: &Env,
        now: Time,
        &(list, payload): &(SgList<'_>, Payload<'_>),
        offset: u32,
        ends_message: bool,
    ) -> Result<(), AccessError> {
        if self.late.open != Some((list.qp, offset)) {
            self.land_payload(env)?;
            let is_flag = ends_message && payload.len() <= WORD_BYTES;
            let may_begin = offset <= GRH_BYTES && !is_flag && now >= self.late.respite_until;
            let delay = may_begin.then(|| env.adversary.delay(Awkwardness::Placement, list.qp));
            let Some(delay) = delay.filter(|delay| !delay.is_zero()) else {
                return self.scatter(
                    env,
                    list,
                    offset,
                    payload,
                    ends_message,
                    &mut Default::default(),
                );
            };
            self.late.delay = delay;
            self.late.due.get_or_insert(now + delay);
        } else if self.late.bytes > MAX_HELD_BYTES {
            self.land_payload(env)?;
        }
        let bytes = payload.to_vec();
        self.late.open = Some((list.qp, offset.wrapping_add(bytes.len() as u32)));
        let mut span = Span { offset, length: bytes.len() as u32 };
        while span.length > 0 {
            let extent = self.locate(env, list, span, PageRights::WRITE)?;
            let piece = &bytes[(span.offset - offset) as usize..][..extent.bytes];
            self.late.pieces.push((extent.address, piece.into()));
            self.late.bytes += piece.len();
            span = span.after(piece.len() as u32);
        }
        if ends_message { Ok(self.land_end(env, now)?) } else { Ok(()) }
    }

    fn land_end(&mut self, env: &Env, now: Time) -> Result<(), Fatal> {
        let late = &mut self.late;
        late.open = None;
        if !std::mem::replace(&mut late.is_stalling, true) {
            late.due = Some(now + late.delay);
        }
        let Some((address, piece)) = late.pieces.last_mut() else { return Ok(()) };
        let end = piece.split_off(piece.len().saturating_sub(WORD_BYTES));
        write(env, address.plus(piece.len() as u64), &end)
    }

    /// Writes the payload that is being held back. A stall goes on.
    pub(crate) fn land_payload(&mut self, env: &Env) -> Result<(), Fatal> {
        self.late.open = None;
        self.late.bytes = 0;
        self.late.pieces.drain(..).try_for_each(|(address, piece)| write(env, address, &piece))
    }

    /// Writes the payload that is being held back, and ends a stall.
    pub(crate) fn end_delay(&mut self, env: &Env, now: Time) -> Result<(), Fatal> {
        self.late.due = None;
        if std::mem::take(&mut self.late.is_stalling) {
            self.late.respite_until = now + RESPITE;
        }
        self.land_payload(env)
    }
}

fn write(env: &Env, address: DmaAddress, bytes: &[u8]) -> Result<(), Fatal> {
    let mut done = 0;
    while done < bytes.len() {
        let target =
            env.map_payload(Direction::Write, address.plus(done as u64), bytes.len() - done)?;
        Payload::from(bytes).deliver(done, target, true);
        done += target.len();
    }
    Ok(())
}
