// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting to a send queue.

use zerocopy::IntoBytes;

use super::{
    super::{
        doorbell::{Doorbell, DoorbellKind, PUSH_LINES},
        ids::{Key, QpNumber},
        limits::{LINE_BYTES, MAX_WQE_LINES},
        wqe::{AtomicOperands, SendFlags, SendHeader, SendOpcode, Sge, INLINE_OFFSET},
    },
    DeviceGone, DoorbellWriter, PostError, QpPlan, Words, WorkLog, WORD_BYTES,
};

const LINE_WORDS: usize = LINE_BYTES / WORD_BYTES;

/// A send request, apart from its data.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendRequest {
    /// What its completion reports.
    pub id: u64,
    /// What to do.
    pub opcode: SendOpcode,
    /// Its options. The way of posting decides `INLINE`.
    pub flags: SendFlags,
    /// Immediate data.
    pub immediate: [u8; 4],
    /// The peer's key.
    pub remote_key: Key,
    /// The address under that key.
    pub remote_address: u64,
    /// The operands of an atomic.
    pub operands: AtomicOperands,
}

/// Software's side of a send queue.
///
/// A WQE is the device's from its doorbell until a CQE for it, or for a later one.
pub struct SendRing<M> {
    log: WorkLog<M>,
    plan: QpPlan,
    number: QpNumber,
    next_line: u32,
    next_wqe: u32,
    /// `next_wqe` at the last doorbell.
    announced: u32,
    /// The newest WQE, which is built here and then copied to the queue and the push slot.
    newest: [u64; MAX_WQE_LINES * LINE_WORDS],
    newest_words: usize,
}

impl<M: Words> SendRing<M> {
    /// The send queue in zeroed `memory` of `plan.bytes()`.
    pub fn new(memory: M, plan: &QpPlan, number: QpNumber) -> Self {
        Self {
            log: plan.send_log(memory),
            plan: *plan,
            number,
            next_line: 0,
            next_wqe: 0,
            announced: 0,
            newest: [0; MAX_WQE_LINES * LINE_WORDS],
            newest_words: 0,
        }
    }

    /// Writes a WQE with a gather list. The device does not see it before [`SendRing::ring`].
    #[inline]
    pub fn post(&mut self, request: &SendRequest, gather: &[Sge]) -> Result<(), PostError> {
        if gather.len() > self.plan.capacity.send_sges as usize {
            return Err(PostError::TooManyEntries);
        }
        self.check_room()?;
        if request.opcode.is_atomic() {
            self.write(size_of::<SendHeader>(), request.operands.as_bytes());
        }
        let (mut end, mut length) = (request.opcode.sge_offset(), 0u32);
        for sge in gather {
            end = self.write(end, sge.as_bytes());
            length = length.saturating_add(sge.length);
        }
        self.commit(request, SendFlags::NONE, gather.len() as u8, length, end);
        Ok(())
    }

    /// Writes a WQE that holds a copy of `pieces`.
    #[inline]
    pub fn post_inline<'a>(
        &mut self,
        request: &SendRequest,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), PostError> {
        if request.opcode.fetches() {
            return Err(PostError::InlineFetch);
        }
        self.check_room()?;
        // The last WQE is about to be overwritten here, even if this one fails.
        self.newest_words = 0;
        let mut end = self.write(size_of::<SendHeader>(), &[0; 4]);
        for piece in pieces {
            if end - INLINE_OFFSET + piece.len() > self.plan.capacity.inline as usize {
                return Err(PostError::InlineTooLong);
            }
            end = self.write(end, piece);
        }
        self.commit(
            request,
            SendFlags::INLINE,
            0,
            (end - INLINE_OFFSET) as u32,
            end,
        );
        Ok(())
    }

    /// Announces the WQEs written since the last call. A lone, short one is pushed whole.
    #[inline]
    pub fn ring(&mut self, doorbells: &mut DoorbellWriter<impl Words>) -> Result<(), DeviceGone> {
        let batch = self.next_wqe.wrapping_sub(self.announced);
        self.announced = self.next_wqe;
        let doorbell = |kind| Doorbell {
            kind,
            queue: self.number.0,
            index: self.next_line,
        };
        match batch {
            0 => Ok(()),
            1 if (1..=PUSH_LINES * LINE_WORDS).contains(&self.newest_words) => doorbells.push(
                doorbell(DoorbellKind::PUSH),
                &self.newest[..self.newest_words],
            ),
            _ => doorbells.ring(doorbell(DoorbellKind::SEND)),
        }
    }

    /// Empties the queue, once the QP is in RESET.
    pub fn reset(&mut self) {
        (self.next_line, self.next_wqe, self.announced) = (0, 0, 0);
        self.log.reset();
    }

    /// The ring has lines for its most WQEs at their largest, so counting WQEs is enough.
    #[inline]
    fn check_room(&self) -> Result<(), PostError> {
        self.log
            .has_room_for(self.next_wqe)
            .then_some(())
            .ok_or(PostError::Full)
    }

    /// Puts `bytes` into the newest WQE, and returns where they end.
    #[inline]
    fn write(&mut self, offset: usize, bytes: &[u8]) -> usize {
        let end = offset + bytes.len();
        self.newest.as_mut_bytes()[offset..end].copy_from_slice(bytes);
        end
    }

    /// Adds the header to the newest WQE, of `end` bytes, and copies it to the queue.
    #[inline]
    fn commit(
        &mut self,
        request: &SendRequest,
        flags: SendFlags,
        sge_count: u8,
        length: u32,
        end: usize,
    ) {
        let header = SendHeader {
            opcode: request.opcode,
            flags: SendFlags(request.flags.0 & !SendFlags::INLINE.0) | flags,
            lines: end.div_ceil(LINE_BYTES) as u8,
            sge_count,
            immediate: request.immediate,
            remote_key: request.remote_key,
            remote_address: request.remote_address,
            length,
            ..SendHeader::default()
        };
        self.write(0, header.as_bytes());
        self.newest_words = end.div_ceil(WORD_BYTES);
        for line in self.newest[..self.newest_words].chunks(LINE_WORDS) {
            let first = self.plan.shape.send_line_offset(self.next_line) / WORD_BYTES;
            for (index, word) in line.iter().enumerate() {
                self.log.memory().store(first + index, *word);
            }
            self.next_line = self.next_line.wrapping_add(1);
        }
        self.log.record(self.next_wqe, request.id);
        self.next_wqe = self.next_wqe.wrapping_add(1);
    }
}
