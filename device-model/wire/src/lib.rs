//! InfiniBand and RoCE packets.
//!
//! A packet's headers are Rust values. It becomes bytes only where it is captured, is damaged or
//! leaves the process.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod address;
mod checksums;
mod decode;
mod encode;
mod ethernet;
mod frame;
mod opcode;
mod tags;
mod transport;

use vhca_abi::limits::GRH_BYTES;

pub use address::{DEFAULT_PKEY, Gid, Grh, Lrh, Mtu, Span};
pub use decode::DecodeError;
pub use ethernet::{Ethernet, FOREIGN, mac_of, nickname, peer_gid, peer_lid, peer_name};
pub use frame::is_roce;
pub use tags::{RendezvousHeader, TagHeader, TagKind};
pub use transport::{
    Aeth, AtomicEth, AtomicOperation, Bth, Deth, Feth, Nak, Operation, Position, Reth, RnrTimer,
    Service, Syndrome,
};

/// Everything in a packet but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headers {
    /// The local route header. On Ethernet it is not sent, and has the [`nickname`]s of the ends.
    pub lrh: Lrh,
    /// The global route header or the IP header, if there is one.
    pub grh: Option<Grh>,
    /// The base transport header.
    pub bth: Bth,
    /// The transport service, with the extended header that goes with it.
    pub service: Service,
    /// The opcode, with the extended headers that go with it.
    pub operation: Operation,
}

impl Headers {
    /// The packet's size on a link, with `payload` bytes, their padding and the CRCs, but
    /// for Ethernet's own.
    #[inline(always)]
    pub fn wire_bytes(&self, payload: usize) -> usize {
        Self::outer_bytes(self.grh.as_ref()) + self.transport_bytes(payload)
    }

    /// What a packet with this GRH has before its BTH and after its ICRC.
    #[inline(always)]
    pub fn outer_bytes(grh: Option<&Grh>) -> usize {
        const LRH_AND_VCRC: usize = 8 + 2;
        grh.map_or(LRH_AND_VCRC, |grh| {
            grh.frame_bytes().unwrap_or(LRH_AND_VCRC + GRH_BYTES as usize)
        })
    }

    /// Returns the Ethernet header, if the packet is RoCE.
    #[inline(always)]
    pub fn ethernet(&self) -> Option<Ethernet> {
        self.grh.as_ref()?.ethernet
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
