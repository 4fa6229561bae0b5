// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Posting to a send queue.
//!
//! The steps of a post are always inlined: a WR then stays in registers, and TCG is spared
//! the returns, which it emulates slowly.

use core::ops::Range;

use zerocopy::IntoBytes;

use super::{
    super::{
        doorbell::{Doorbell, DoorbellKind, BLUEFLAME_LINES},
        ids::{Mkey, QpNumber},
        limits::{LINE_BYTES, MAX_WQE_LINES},
        qp::{Path, QpState, Transport},
        ring::DeviceGone,
        words::{load_value, store_value, Words, WORD_BYTES},
        wqe::{
            AtomicOperands, Binding, FlushScope, Registration, SendFlags, SendHeader, SendOpcode,
            Sge, INLINE_GAP,
        },
    },
    PostError, QpPlan, Uar, WorkLog, WorkQueue,
};

const LINE_WORDS: usize = LINE_BYTES / WORD_BYTES;

/// What a WQE has between its header and its data.
#[derive(Clone, Copy, Debug, Default)]
pub enum Segment {
    /// Nothing.
    #[default]
    None,
    /// The operands of an atomic, or the value of an atomic WRITE.
    Atomic(AtomicOperands),
    /// What a FLUSH covers.
    Flush(FlushScope),
    /// The address vector of a datagram.
    Datagram(Path),
    /// What an MW is bound to.
    Bind(Binding),
    /// The pages of a fast-registration MR.
    Register(Registration),
}

/// A send WR, apart from its data. Its fields are those of [`SendHeader`].
#[derive(Clone, Copy, Debug, Default)]
pub struct SendRequest {
    /// The id that the completion reports.
    pub id: u64,
    /// The operation.
    pub opcode: SendOpcode,
    /// The options. The queue itself sets `INLINE` and `DATAGRAM`.
    pub flags: SendFlags,
    /// Immediate data.
    pub immediate: [u8; 4],
    /// The rkey, or a datagram's Q_Key.
    pub remote_key: Mkey,
    /// The address under the rkey.
    pub remote_address: u64,
    /// The peer's QP or SRQ.
    pub target: u32,
    /// What else the operation needs.
    pub segment: Segment,
}

impl SendRequest {
    /// An unsignalled WR with no segment.
    #[inline]
    pub fn new(opcode: SendOpcode, remote_key: Mkey, remote_address: u64) -> Self {
        Self {
            opcode,
            remote_key,
            remote_address,
            ..Self::default()
        }
    }
}

/// Software's side of a send queue.
///
/// The device owns a WQE from its doorbell until a CQE for it, or for a later one.
pub struct SendQueue<M> {
    log: WorkLog<M>,
    plan: QpPlan,
    number: QpNumber,
    state: QpState,
    next_line: u32,
    next_wqe: u32,
    /// `next_line` and `next_wqe` at the last doorbell.
    announced_line: u32,
    announced_wqe: u32,
    /// The newest WQE, which is built here and then copied to the queue and the BlueFlame slot.
    newest: [u64; MAX_WQE_LINES * LINE_WORDS],
    newest_words: usize,
}

impl<M: Words> SendQueue<M> {
    /// The send queue in zeroed `memory` of `plan.bytes()`.
    pub fn new(memory: M, plan: &QpPlan, number: QpNumber) -> Self {
        Self {
            log: plan.send_log(memory),
            plan: *plan,
            number,
            state: plan.transport.first_state(),
            next_line: 0,
            next_wqe: 0,
            announced_line: 0,
            announced_wqe: 0,
            newest: [0; MAX_WQE_LINES * LINE_WORDS],
            newest_words: 0,
        }
    }

    /// Writes a WQE with a gather list. The device does not see it before [`WorkQueue::announce`].
    #[inline(always)]
    pub fn post(&mut self, request: &SendRequest, gather: &[Sge]) -> Result<(), PostError> {
        if gather.len() > self.plan.capacity.send_sges as usize {
            return Err(PostError::TooManySges);
        }
        let (mut header, mut end) = self.begin(request)?;
        for sge in gather {
            end = self.write(end, sge.as_bytes());
            header.length = header.length.saturating_add(sge.length);
        }
        header.sge_count = gather.len() as u8;
        self.commit(request.id, header, end);
        Ok(())
    }

    /// Writes a WQE that holds a copy of `pieces`.
    #[inline]
    pub fn post_inline<'a>(
        &mut self,
        request: &SendRequest,
        pieces: impl Iterator<Item = &'a [u8]>,
    ) -> Result<(), PostError> {
        if request.opcode.is_rd_atomic() || request.opcode.is_local() {
            return Err(PostError::InlineNotAllowed);
        }
        let (mut header, data_offset) = self.begin(request)?;
        let start = self.write(data_offset, &[0; INLINE_GAP]);
        let mut end = start;
        for piece in pieces {
            if piece.len() > self.plan.capacity.inline as usize - (end - start) {
                return Err(PostError::InlineTooLong);
            }
            end = self.write(end, piece);
        }
        header.flags = header.flags | SendFlags::INLINE;
        header.length = (end - start) as u32;
        self.commit(request.id, header, end);
        Ok(())
    }

    /// Writes a WQE of only a header, with the WR's opcode and flags, and checks neither. This is for
    /// a WR that the device is to refuse, with a CQE.
    pub fn post_unchecked(&mut self, request: &SendRequest) -> Result<(), PostError> {
        if !self.log.has_room_for(self.next_wqe) {
            return Err(PostError::Full);
        }
        let header = SendHeader {
            opcode: request.opcode,
            flags: request.flags,
            ..SendHeader::default()
        };
        self.commit(request.id, header, size_of::<SendHeader>());
        Ok(())
    }

    /// Takes back the WQEs that have not been announced.
    pub fn abandon(&mut self) {
        self.next_line = self.announced_line;
        self.next_wqe = self.announced_wqe;
    }

    /// The running indices of the WRs that have been written, and not announced.
    pub fn unannounced(&self) -> Range<u32> {
        self.announced_wqe..self.next_wqe
    }

    /// The running index of the first line of those WRs.
    pub fn announced_line(&self) -> u32 {
        self.announced_line
    }

    /// The state that the QP was last given.
    pub fn state(&self) -> QpState {
        self.state
    }

    /// Whether any WR of a full queue is signalled. If none is, no completion will ever make room.
    pub fn has_signalled(&self) -> bool {
        let mut end = self.next_line;
        (0..self.plan.capacity.send_wqes).any(|_| {
            // A WQE's header has its length, so the walk back tries each length in turn.
            let header = (1..=MAX_WQE_LINES as u8).find_map(|lines| {
                let line = end.wrapping_sub(lines.into());
                let offset = self.plan.shape.send_line_offset(line);
                let header: SendHeader = load_value(self.log.memory(), offset);
                (header.lines == lines && header.opcode.name().is_some()).then_some(header)
            });
            header.is_none_or(|header| {
                end = end.wrapping_sub(header.lines.into());
                header.flags.contains(SendFlags::SIGNALLED)
            })
        })
    }

    /// Whether a WR that is posted now is sure to be flushed.
    pub fn will_flush(&self, uar: &impl Uar) -> bool {
        self.state == QpState::ERROR || uar.is_dead()
    }

    /// Counts the new WQEs as announced, and returns the doorbell that the caller must ring. A
    /// lone, short WQE comes with its words, for BlueFlame.
    #[inline(always)]
    pub fn take_doorbell(&mut self) -> Option<(Doorbell, &[u64])> {
        let batch = self.next_wqe.wrapping_sub(self.announced_wqe);
        self.announced_line = self.next_line;
        self.announced_wqe = self.next_wqe;
        self.log.announce(self.number, self.next_wqe);
        let doorbell = |kind| Doorbell {
            kind,
            queue: self.number.0,
            index: self.next_line,
        };
        match batch {
            0 => None,
            1 if (1..=BLUEFLAME_LINES * LINE_WORDS).contains(&self.newest_words) => Some((
                doorbell(DoorbellKind::PUSH),
                &self.newest[..self.newest_words],
            )),
            _ => Some((doorbell(DoorbellKind::SEND), &[])),
        }
    }

    /// Follows the QP into the state that a `MODIFY_QP` has just given it.
    pub fn enter(&mut self, state: QpState) {
        self.state = state;
        if state == QpState::RESET {
            self.announced_line = 0;
            self.announced_wqe = 0;
            self.abandon();
            self.log.reset();
            let flag = self.plan.shape.connected_flag_offset();
            store_value(self.log.memory(), flag, &0u64);
        }
    }

    /// Whether the device has moved an iWARP QP to RTS. No `MODIFY_QP` tells software of that.
    #[inline(never)]
    fn is_connected(&self) -> bool {
        load_value::<u64>(self.log.memory(), self.plan.shape.connected_flag_offset()) != 0
    }

    /// Starts the newest WQE with the WR's segment. Returns its header, as yet without data, and
    /// where the data goes.
    #[inline(always)]
    fn begin(&mut self, request: &SendRequest) -> Result<(SendHeader, usize), PostError> {
        let opcode = request.opcode;
        let transport = self.plan.transport;
        let is_datagram = transport == Transport::UD;
        let (fits, segment) = match &request.segment {
            Segment::None => (
                !is_datagram
                    && (opcode.0 <= SendOpcode::READ.0
                        || matches!(opcode, SendOpcode::SEND_INVALIDATE | SendOpcode::INVALIDATE)),
                &[][..],
            ),
            Segment::Atomic(operands) => (
                opcode.is_atomic() || opcode == SendOpcode::ATOMIC_WRITE,
                operands.as_bytes(),
            ),
            Segment::Flush(scope) => (opcode == SendOpcode::FLUSH, scope.as_bytes()),
            Segment::Datagram(path) => (is_datagram, path.as_bytes()),
            Segment::Bind(binding) => (opcode == SendOpcode::BIND, binding.as_bytes()),
            Segment::Register(registration) => {
                (opcode == SendOpcode::REGISTER, registration.as_bytes())
            }
        };
        if !fits || !transport.allows(opcode) {
            return Err(PostError::BadOperation);
        }
        // The ring has lines for its most WQEs at their largest, so counting WQEs is enough.
        if !self.log.has_room_for(self.next_wqe) {
            return Err(PostError::Full);
        }
        // The last WQE is overwritten here, even if this one fails.
        self.newest_words = 0;
        if !segment.is_empty() {
            self.write(size_of::<SendHeader>(), segment);
        }
        let options = SendFlags::SIGNALLED
            | SendFlags::SOLICITED
            | SendFlags::FENCE
            | SendFlags::INVALIDATE_SINK;
        let header = SendHeader {
            opcode,
            flags: (request.flags & options) | SendFlags::DATAGRAM.when(is_datagram),
            immediate: request.immediate,
            remote_key: request.remote_key,
            remote_address: request.remote_address,
            target: request.target,
            ..SendHeader::default()
        };
        Ok((header, size_of::<SendHeader>() + segment.len()))
    }

    /// Puts `bytes` into the newest WQE, and returns where they end.
    #[inline(always)]
    fn write(&mut self, offset: usize, bytes: &[u8]) -> usize {
        let end = offset + bytes.len();
        self.newest.as_mut_bytes()[offset..end].copy_from_slice(bytes);
        end
    }

    /// Adds the header to the newest WQE, of `end` bytes, and copies it to the queue.
    #[inline(always)]
    fn commit(&mut self, id: u64, mut header: SendHeader, end: usize) {
        header.lines = end.div_ceil(LINE_BYTES) as u8;
        self.write(0, header.as_bytes());
        self.newest_words = end.div_ceil(WORD_BYTES);
        for line in self.newest[..self.newest_words].chunks(LINE_WORDS) {
            let first = self.plan.shape.send_line_offset(self.next_line) / WORD_BYTES;
            self.log.memory().store_all(first, line);
            self.next_line = self.next_line.wrapping_add(1);
        }
        self.log.record(self.next_wqe, id);
        self.next_wqe = self.next_wqe.wrapping_add(1);
    }
}

impl<M: Words> WorkQueue for SendQueue<M> {
    /// Every QP of a dead device counts as in the error state, which a `MODIFY_QP` can no longer set.
    #[inline]
    fn is_open(&self, is_dead: bool) -> bool {
        is_dead
            || matches!(self.state, QpState::RTS | QpState::SQD | QpState::ERROR)
            || self.is_connected()
    }

    #[inline]
    fn announce(&mut self, uar: &impl Uar) -> Result<(), DeviceGone> {
        match self.take_doorbell() {
            Some((doorbell, blueflame)) => uar.ring(doorbell, blueflame),
            None => Ok(()),
        }
    }
}
