//! From a send WQE's opcode to the transport headers of its request packets.

use vhca_abi::{
    ids::Psn,
    wqe::{AtomicOperands, FlushScope, SendFlags, SendHeader, SendOpcode},
};
use vhca_wire::{AtomicEth, AtomicOperation, Bth, Feth, Headers, Operation, Position, Reth};

use crate::{link::Quantum, wq::SendWqe};

/// What the headers of one request packet are made from.
pub(super) struct RequestPacket<'a> {
    /// The headers that all packets of the WQE share.
    pub(super) template: &'a Headers,
    pub(super) header: &'a SendHeader,
    pub(super) psn: Psn,
    /// Whether this is the last packet of its WQE.
    pub(super) last: bool,
    /// Whether the packet asks for an ACK.
    pub(super) ack: bool,
}

impl RequestPacket<'_> {
    #[inline(always)]
    pub(super) fn headers(&self, operation: Operation) -> Headers {
        let bth = Bth {
            psn: self.psn,
            solicited: self.last && self.header.flags.contains(SendFlags::SOLICITED),
            ack_request: self.ack,
            ..self.template.bth
        };
        Headers { bth, operation, ..*self.template }
    }

    /// Hands `push` the headers of a packet of a SEND or a WRITE. If this returned them, the
    /// branches would join first, and the compiler would build the headers a byte at a time.
    #[inline(always)]
    pub(super) fn with_message_headers(&self, first: bool, mut push: impl FnMut(Headers)) {
        let SendHeader { opcode, remote_address: address, remote_key: rkey, length, .. } =
            *self.header;
        let last = self.last;
        let has_immediate =
            matches!(opcode, SendOpcode::SEND_IMMEDIATE | SendOpcode::WRITE_IMMEDIATE);
        let immediate = (last && has_immediate).then_some(self.header.immediate);
        let reth = first.then_some(Reth { address, rkey, length });
        if opcode == SendOpcode::WRITE {
            push(self.headers(Operation::Write { reth, last, immediate: None }));
        } else if opcode == SendOpcode::WRITE_IMMEDIATE {
            push(self.headers(Operation::Write { reth, last, immediate }));
        } else {
            let invalidate = (last && opcode == SendOpcode::SEND_INVALIDATE).then_some(rkey);
            let position = Position { first, last };
            push(self.headers(Operation::Send { position, immediate, invalidate }));
        }
    }

    /// Adds the one packet of a READ, an atomic, a FLUSH or an atomic WRITE to `quantum`.
    #[inline(always)]
    pub(super) fn push_rd_atomic(&self, wqe: &SendWqe, offset: u32, quantum: &mut Quantum<'_>) {
        let SendHeader { opcode, remote_address: address, remote_key: rkey, .. } = wqe.header;
        let AtomicOperands { swap_or_add, compare } = wqe.segment();
        let atomic = |operation| Operation::Atomic(AtomicEth { address, rkey, operation });
        quantum.push(self.headers(match opcode {
            SendOpcode::READ => read_request(&wqe.header, offset),
            SendOpcode::ATOMIC_WRITE => {
                let word = swap_or_add.to_le_bytes();
                let reth = Reth { address, rkey, length: word.len() as u32 };
                return quantum.push_inline(self.headers(Operation::AtomicWrite(reth)), &word);
            }
            SendOpcode::FLUSH => {
                let FlushScope { length, placement, whole: selectivity, .. } = wqe.segment();
                Operation::Flush(Feth { placement, selectivity }, Reth { address, rkey, length })
            }
            SendOpcode::FETCH_ADD => atomic(AtomicOperation::FetchAdd(swap_or_add)),
            _ => atomic(AtomicOperation::CompareSwap { compare, swap: swap_or_add }),
        }));
    }
}

/// Returns the request of a READ. A retry asks only for what is still missing, from `offset`.
#[inline(always)]
pub(super) fn read_request(header: &SendHeader, offset: u32) -> Operation {
    let address = header.remote_address.wrapping_add(offset.into());
    Operation::ReadRequest(Reth {
        address,
        rkey: header.remote_key,
        length: header.length - offset,
    })
}
