//! Fetching the data of a message that has matched, while software does something else.
//!
//! The device posts two WQEs to the QP's own send queue: a READ, and behind a fence the SEND that
//! tells the peer. The requester treats them as any others.

use vhca_abi::{
    cqe::{Cqe, CqeFlags, CqeOpcode, CqeStatus},
    event::EventKind,
    limits::LINE_BYTES,
    qp::QpState,
    wqe::{INLINE_GAP, SendFlags, SendHeader, SendOpcode, Sge},
};
use vhca_faults::Purpose;
use vhca_wire::{RendezvousHeader, TagHeader, TagKind};
use zerocopy::IntoBytes;

use super::{Qp, failure::QpError};
use crate::{
    fatal::Fatal,
    link::scheduler::TxClass,
    observe::event::{Detail, Event},
};

/// One for the READ and the rest for the SEND, so that a READ's line is twice its index.
pub(super) const LINES: u32 = 4;
/// The READ's line has room for the tag's id after its list.
const ID_OFFSET: usize = size_of::<SendHeader>() + size_of::<Sge>();

pub(super) struct Rendezvous {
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
            remote_key: source.0.key,
            remote_address: source.0.address,
            length: source.0.length,
            ..SendHeader::default()
        };
        let finish = SendHeader {
            opcode: SendOpcode::SEND,
            flags: SendFlags::INLINE | SendFlags::FENCE,
            lines: LINES as u8 - 1,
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

impl Qp<'_, '_> {
    pub(super) fn has_room_for_rendezvous(&self) -> bool {
        let requester = &self.context.requester;
        let used = requester.producer.wrapping_sub(requester.unacknowledged.line);
        matches!(self.state(), QpState::RTS | QpState::SQD)
            && used + LINES <= self.context.shape.send_lines()
    }

    #[inline(never)]
    pub(super) fn start_rendezvous(&mut self, rendezvous: &Rendezvous) -> Result<(), Fatal> {
        let first = self.context.requester.producer;
        for (ahead, line) in (0..).zip(rendezvous.wqes().chunks(LINE_BYTES)) {
            let offset = self.context.shape.send_line_offset(first.wrapping_add(ahead));
            let address = self.units.memory.mtt.address(self.env, &self.context.buffer, offset)?;
            self.env.write(Purpose::Wqe, address, line)?;
        }
        self.context.requester.producer = first.wrapping_add(LINES);
        self.env.emit(Event::Rendezvous);
        if self.env.wants(Detail::Full) {
            self.watch_doorbell(first);
        }
        self.schedule(TxClass::Latency);
        Ok(())
    }

    /// Reports the end of one of these WQEs: a READ's to the tag's owner, and a SEND's as an event.
    #[cold]
    pub(super) fn report_rendezvous(
        &mut self,
        length: u32,
        wqe_index: u32,
        status: CqeStatus,
    ) -> Result<(), QpError> {
        if !wqe_index.is_multiple_of(2) {
            if !matches!(status, CqeStatus::SUCCESS | CqeStatus::FLUSHED) {
                self.raise(EventKind::QP_FATAL);
            }
            return Ok(());
        }
        let (mut id, line) = (0u64, self.context.shape.send_line_offset(wqe_index.wrapping_mul(2)));
        self.units.memory.mtt.read_wqe(
            self.env,
            &self.context.buffer,
            line + ID_OFFSET,
            id.as_mut_bytes(),
        )?;
        let cqe = Cqe {
            tag: self.units.tags.of(self.context.srq)?.cqe_tag,
            length,
            source_qp: self.context.attributes.remote_qp,
            id,
            opcode: CqeOpcode::TAG_RECV,
            status,
            flags: CqeFlags::DATA_VALID.when(status == CqeStatus::SUCCESS),
            ..Cqe::default()
        };
        self.report_to_srq(cqe)
    }
}
