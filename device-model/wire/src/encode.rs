//! A packet's bytes.

use alloc::vec::Vec;

use vhca_abi::ids::QpNumber;

use crate::{
    Aeth, AtomicEth, AtomicOperation, Headers, Operation, Reth, Service, Syndrome,
    checksums::{self, VCRC_BYTES},
};

/// What the LRH says comes next.
pub(crate) const NEXT_IS_BTH: u8 = 2;
pub(crate) const NEXT_IS_GRH: u8 = 3;
const MANAGEMENT_LANE: u8 = 15;

pub(crate) const SOLICITED: u8 = 0x80;
pub(crate) const MIGRATED: u8 = 0x40;
pub(crate) const ACK_REQUEST: u32 = 1 << 31;
pub(crate) const LOW_24: u32 = 0xff_ffff;

/// An ACK with no count of credits.
const ACK: u8 = 0x1f;
pub(crate) const RNR_NAK: u8 = 0x20;
pub(crate) const NAK: u8 = 0x60;

impl Headers {
    /// The whole packet, with `payload`.
    pub fn encode(&self, payload: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.wire_bytes(payload.len()));
        self.append(&mut bytes, payload.len(), |room| room.copy_from_slice(payload));
        if self.ethernet().is_none() {
            bytes.extend(checksums::variant(&bytes));
        }
        bytes
    }

    /// Moves an InfiniBand data packet that [`Headers::encode`] has made to the VL that `lane_for` gives its SL.
    pub fn assign_lane(packet: &mut [u8], lane_for: impl FnOnce(u8) -> u8) {
        if let Some((covered @ [0, _, ..], vcrc)) = packet.split_last_chunk_mut() {
            covered[0] = lane_for(covered[1] >> 4) << 4;
            *vcrc = checksums::variant(covered);
        }
    }

    /// Appends the packet up to its ICRC. `fill` writes its payload, of `length` bytes.
    pub fn append(&self, bytes: &mut Vec<u8>, length: usize, fill: impl FnOnce(&mut [u8])) {
        let roce = self.grh.as_ref().zip(self.ethernet());
        let covered = match roce {
            Some((grh, ethernet)) => self.put_frame_start(bytes, grh, ethernet, length),
            None => self.put_route(bytes, length),
        };
        let padding = length.wrapping_neg() % 4;
        self.put_transport(bytes, padding);
        let start = bytes.len();
        bytes.resize(start + length + padding, 0);
        fill(&mut bytes[start..start + length]);
        bytes.extend(match roce {
            Some((grh, _)) => checksums::invariant_on_ethernet(&bytes[covered..], grh),
            None => checksums::invariant(&bytes[covered..], self.grh.is_some()),
        });
    }

    /// Appends the LRH and the GRH. Returns where they begin.
    fn put_route(&self, bytes: &mut Vec<u8>, payload: usize) -> usize {
        let Self { lrh, grh, bth, .. } = self;
        let start = bytes.len();
        let lane = if bth.destination == QpNumber(0) { MANAGEMENT_LANE } else { 0 };
        bytes.extend([
            lane << 4,
            (lrh.service_level << 4) | grh.map_or(NEXT_IS_BTH, |_| NEXT_IS_GRH),
        ]);
        let words = ((self.wire_bytes(payload) - VCRC_BYTES) / 4) as u16;
        bytes.extend([lrh.destination.0, words, lrh.source.0].map(u16::to_be_bytes).as_flattened());
        if let Some(grh) = grh {
            bytes.extend(grh.encode(self.transport_bytes(payload) as u16));
        }
        start
    }

    fn put_transport(&self, bytes: &mut Vec<u8>, padding: usize) {
        let bth = self.bth;
        let flags = (u8::from(bth.solicited) * SOLICITED) | (u8::from(bth.migrated) * MIGRATED);
        bytes.extend([self.opcode(), flags | ((padding as u8) << 4)]);
        bytes.extend(bth.pkey.to_be_bytes());
        put_words(
            bytes,
            [
                bth.destination.0 & LOW_24,
                (u32::from(bth.ack_request) * ACK_REQUEST) | (bth.psn.0 & LOW_24),
            ],
        );
        match self.service {
            Service::Ud(deth) => put_words(bytes, [deth.qkey.0, deth.source.0 & LOW_24]),
            Service::XrcRequest(srq) => put_words(bytes, [srq.0 & LOW_24]),
            Service::Rc | Service::Uc | Service::XrcResponse => {}
        }
        put_operation(bytes, self.operation);
    }
}

fn put_operation(bytes: &mut Vec<u8>, operation: Operation) {
    match operation {
        Operation::Send { immediate, invalidate, .. } => {
            bytes.extend(
                invalidate.map(|rkey| rkey.0.to_be_bytes()).or(immediate).into_iter().flatten(),
            );
        }
        Operation::Write { reth, immediate, .. } => {
            reth.into_iter().for_each(|reth| put_reth(bytes, reth));
            bytes.extend(immediate.into_iter().flatten());
        }
        Operation::ReadRequest(reth) | Operation::AtomicWrite(reth) => put_reth(bytes, reth),
        Operation::Flush(feth, reth) => {
            bytes.extend([0, 0, 0, (feth.placement & 0xf) | ((feth.selectivity & 3) << 4)]);
            put_reth(bytes, reth);
        }
        Operation::Atomic(AtomicEth { address, rkey, operation }) => {
            bytes.extend(address.to_be_bytes());
            put_words(bytes, [rkey.0]);
            let operands = match operation {
                AtomicOperation::CompareSwap { compare, swap } => [swap, compare],
                AtomicOperation::FetchAdd(add) => [add, 0],
            };
            bytes.extend(operands.map(u64::to_be_bytes).as_flattened());
        }
        Operation::ReadResponse(position, msn) if position.first || position.last => {
            put_aeth(bytes, Aeth { syndrome: Syndrome::Ack, msn })
        }
        Operation::ReadResponse(..) => {}
        Operation::AtomicAcknowledge(original, msn) => {
            put_aeth(bytes, Aeth { syndrome: Syndrome::Ack, msn });
            bytes.extend(original.to_be_bytes());
        }
        Operation::Acknowledge(aeth) => put_aeth(bytes, aeth),
    }
}

fn put_reth(bytes: &mut Vec<u8>, reth: Reth) {
    bytes.extend(reth.address.to_be_bytes());
    put_words(bytes, [reth.rkey.0, reth.length]);
}

fn put_aeth(bytes: &mut Vec<u8>, aeth: Aeth) {
    let syndrome = match aeth.syndrome {
        Syndrome::Ack => ACK,
        Syndrome::ReceiverNotReady(timer) => RNR_NAK | (timer.0 % 32),
        Syndrome::Nak(nak) => NAK | nak as u8,
    };
    put_words(bytes, [(u32::from(syndrome) << 24) | (aeth.msn & LOW_24)]);
}

fn put_words<const N: usize>(bytes: &mut Vec<u8>, words: [u32; N]) {
    bytes.extend(words.map(u32::to_be_bytes).as_flattened());
}
