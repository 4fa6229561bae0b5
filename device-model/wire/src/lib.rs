//! The headers of InfiniBand packets, as values.
//!
//! Packets that stay in one process never become bytes, so there is no encoder and no CRC here.
//! Only the RC transport is described.

#![no_std]
#![forbid(unsafe_code)]

mod address;
mod transport;

pub use address::{DEFAULT_PKEY, Gid, Grh, Lrh, Mtu};
pub use transport::{
    Aeth, AtomicEth, AtomicOperation, Bth, Nak, Operation, Position, Reth, RnrTimer, Syndrome,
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
    /// The opcode, with the extended headers that go with it.
    pub operation: Operation,
}

impl Headers {
    /// The packet's size on a link, with `payload` bytes, their padding and both CRCs.
    #[inline]
    pub fn wire_bytes(&self, payload: usize) -> usize {
        const LRH_BTH_AND_CRCS: usize = 8 + 12 + 4 + 2;
        const GRH: usize = 40;
        LRH_BTH_AND_CRCS
            + self.grh.map_or(0, |_| GRH)
            + self.operation.extended_header_bytes()
            + payload.next_multiple_of(4)
    }
}
