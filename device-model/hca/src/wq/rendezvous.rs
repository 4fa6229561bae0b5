//! Fetching the data of a message that has matched, while software does something else.
//!
//! The device posts two WQEs to the QP's own send queue: a READ, and behind a fence the SEND that
//! tells the peer. The requester treats them as any others.

use vhca_abi::{
    cqe::{Cqe, CqeFlags, CqeOpcode, CqeStatus},
    event::EventKind,
    ids::QpNumber,
    limits::LINE_BYTES,
    wqe::{INLINE_GAP, SendFlags, SendHeader, SendOpcode, Sge},
};
use vhca_faults::Purpose;
use vhca_wire::{RendezvousHeader, TagHeader, TagKind};
use zerocopy::IntoBytes;

use super::{QpError, WorkQueues, context::WqContext, send_queue::SendCompletion};
use crate::{fatal::Fatal, observe::Event};

/// The READ takes one line and the SEND the rest, so that a READ's line is twice its WQE index.
pub(super) const RENDEZVOUS_LINES: u32 = 4;
/// The READ's line has room for the tag's id after its list.
const ID_OFFSET: usize = size_of::<SendHeader>() + size_of::<Sge>();

pub(crate) struct Rendezvous {
    pub(super) header: TagHeader,
    pub(super) source: RendezvousHeader,
    pub(super) buffer: Sge,
    pub(super) id: u64,
}

impl Rendezvous {
    fn wqes(&self) -> Vec<u8> {
        let Self { header, source, buffer, id } = self;
        let read = SendHeader {
            opcode: SendOpcode::READ,
            flags: SendFlags::SIGNALLED,
            lines: 1,
            sge_count: 1,
            remote_key: source.0.rkey,
            remote_address: source.0.address,
            length: source.0.length,
            ..SendHeader::default()
        };
        let finish = SendHeader {
            opcode: SendOpcode::SEND,
            flags: SendFlags::INLINE | SendFlags::FENCE,
            lines: RENDEZVOUS_LINES as u8 - 1,
            length: (TagHeader::BYTES + RendezvousHeader::BYTES) as u32,
            ..SendHeader::default()
        };
        let mut bytes =
            [read.as_bytes(), Sge { length: read.length, ..*buffer }.as_bytes(), id.as_bytes()]
                .concat();
        bytes.resize(LINE_BYTES, 0);
        bytes.extend(finish.as_bytes());
        bytes.extend([0; INLINE_GAP]);
        bytes.extend(TagHeader { kind: TagKind::Finished, ..*header }.encode());
        bytes.extend(source.encode());
        bytes
    }
}

impl WorkQueues<'_> {
    pub(super) fn has_room_for_rendezvous(&self) -> bool {
        self.context.lines_from(self.context.sq.head) + RENDEZVOUS_LINES
            <= self.context.shape.send_lines()
    }

    /// Posts the two WQEs of a rendezvous.
    #[inline(never)]
    pub(crate) fn post_rendezvous(&mut self, rendezvous: &Rendezvous) -> Result<(), Fatal> {
        let WqContext { buffer, shape, sq, .. } = self.context;
        for (ahead, line) in (0..).zip(rendezvous.wqes().chunks(LINE_BYTES)) {
            let offset = shape.send_line_offset(sq.producer.wrapping_add(ahead));
            self.env.write(Purpose::Wqe, self.mtt.address(self.env, buffer, offset)?, line)?;
        }
        sq.producer = sq.producer.wrapping_add(RENDEZVOUS_LINES);
        self.env.emit(Event::Rendezvous);
        Ok(())
    }

    /// Reports the end of one of those WQEs. The READ gets a CQE of its tag. The SEND has no owner
    /// in software, so only its failure is reported, by an asynchronous event.
    #[cold]
    pub(crate) fn complete_rendezvous(
        &mut self,
        SendCompletion { status, length, wqe_index, .. }: SendCompletion,
        source_qp: QpNumber,
    ) -> Result<(), QpError> {
        if !wqe_index.is_multiple_of(2) {
            if !matches!(status, CqeStatus::SUCCESS | CqeStatus::FLUSHED) {
                self.raise(EventKind::QP_FATAL);
            }
            return Ok(());
        }
        let offset = self.context.shape.send_line_offset(wqe_index.wrapping_mul(2)) + ID_OFFSET;
        let mut id = 0u64;
        self.mtt.read_wqe(self.env, &self.context.buffer, offset, id.as_mut_bytes())?;
        let cqe = Cqe {
            tag: self.tag_list()?.cookie,
            length,
            source_qp,
            id,
            opcode: CqeOpcode::TAG_RECV,
            status,
            flags: CqeFlags::DATA_VALID.when(status == CqeStatus::SUCCESS),
            ..Cqe::default()
        };
        self.write_cqe_to_srq(cqe)
    }
}
