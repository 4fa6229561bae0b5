//! InfiniBand packets.
//!
//! Their headers are values. A packet becomes bytes only where it is captured or damaged.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod address;
mod checksums;
mod decode;
mod encode;
mod opcode;
mod transport;

use vhca_abi::limits::GRH_BYTES;

pub use address::{DEFAULT_PKEY, Gid, Grh, Lrh, Mtu};
pub use decode::DecodeError;
pub use transport::{
    Aeth, AtomicEth, AtomicOperation, Bth, Deth, Nak, Operation, Position, Reth, RnrTimer, Service,
    Syndrome,
};

/// Everything in a packet but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    /// The local route header.
    pub lrh: Lrh,
    /// The global route header, if there is one.
    pub grh: Option<Grh>,
    /// The base transport header.
    pub bth: Bth,
    /// The transport service, with the extended header that goes with it.
    pub service: Service,
    /// The opcode, with the extended headers that go with it.
    pub operation: Operation,
}

impl Headers {
    /// The packet's size on a link, with `payload` bytes, their padding and both CRCs.
    #[inline(always)]
    pub fn wire_bytes(&self, payload: usize) -> usize {
        const LRH_AND_VCRC: usize = 8 + 2;
        LRH_AND_VCRC + self.grh.map_or(0, |_| GRH_BYTES as usize) + self.transport_bytes(payload)
    }

    /// The packet's size from its BTH to its ICRC, which a GRH calls the payload length.
    #[inline(always)]
    pub fn transport_bytes(&self, payload: usize) -> usize {
        const BTH_AND_ICRC: usize = 12 + 4;
        BTH_AND_ICRC
            + self.service.extended_header_bytes()
            + self.operation.extended_header_bytes()
            + ((payload + 3) & !3)
    }
}
