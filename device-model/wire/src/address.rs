//! The headers that get a packet to a port.

use core::net::{IpAddr, Ipv6Addr};

use vhca_abi::{ids::Lid, limits::GRH_BYTES};

use crate::{Ethernet, frame};

/// Full membership of the default partition.
pub const DEFAULT_PKEY: u16 = 0xffff;

/// A global identifier: a subnet prefix and a port's GUID or an IP address, in network order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The subnet prefix.
    pub fn prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// The port GUID.
    pub fn guid(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }

    /// The address that it stands for on Ethernet.
    #[inline]
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

/// The local route header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lrh {
    /// The port that the packet is for.
    pub destination: Lid,
    /// The port that sent it.
    pub source: Lid,
    /// The service level.
    pub service_level: u8,
}

/// The global route header, or with RoCEv2 the IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grh {
    /// The port that the packet is for.
    pub destination: Gid,
    /// The port that sent it.
    pub source: Gid,
    /// The flow label.
    pub flow_label: u32,
    /// The traffic class.
    pub traffic_class: u8,
    /// The hop limit.
    pub hop_limit: u8,
    /// On Ethernet, what comes before it.
    pub ethernet: Option<Ethernet>,
}

impl Grh {
    /// Encodes the GRH of a packet that has `transport_length` bytes from its BTH to its ICRC. As
    /// in a datagram's receive buffer, an IPv4 header is at the end of the 40 bytes.
    pub fn encode(&self, transport_length: u16) -> [u8; GRH_BYTES as usize] {
        const VERSION: u32 = 6;
        const NEXT_HEADER_BTH: u8 = 0x1b;
        let (payload_length, next) = match self.has_udp() {
            false => (transport_length, NEXT_HEADER_BTH),
            true => (transport_length + frame::UDP_BYTES as u16, frame::PROTOCOL_UDP),
        };
        if self.is_ipv4() {
            let mut bytes = [0; GRH_BYTES as usize];
            bytes[frame::IPV4_BYTES..].copy_from_slice(&self.ipv4_header(payload_length));
            return bytes;
        }
        let class = (VERSION << 28) | (u32::from(self.traffic_class) << 20) | self.flow_label;
        let mut bytes = [0; GRH_BYTES as usize];
        bytes[..4].copy_from_slice(&class.to_be_bytes());
        bytes[4..6].copy_from_slice(&payload_length.to_be_bytes());
        bytes[6..8].copy_from_slice(&[next, self.hop_limit]);
        bytes[8..24].copy_from_slice(&self.source.0);
        bytes[24..].copy_from_slice(&self.destination.0);
        bytes
    }
}

/// The most payload in a packet: a power of two from 256 to 4096.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mtu {
    shift: u8,
}

impl Mtu {
    /// 4096 bytes.
    pub const MAX: Self = Self { shift: 12 };
    /// 256 bytes.
    pub const MIN: Self = Self { shift: 8 };

    /// The MTU for InfiniBand's codes 1 to 5.
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        (1..=5).contains(&code).then(|| Self { shift: code + 7 })
    }

    /// Returns the MTU of this many bytes.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (1..=5).filter_map(Self::from_code).find(|mtu| mtu.bytes() == bytes)
    }

    /// Returns the MTU with this code, or the largest MTU for an invalid code.
    #[inline]
    pub fn from_code_or_max(code: u8) -> Self {
        Self { shift: code.wrapping_sub(1).min(4) + 8 }
    }

    /// Returns the MTU in InfiniBand's encoding.
    pub fn code(self) -> u8 {
        self.shift - 7
    }

    /// Returns the MTU in bytes.
    #[inline]
    pub const fn bytes(self) -> u32 {
        1 << self.shift
    }

    /// The packets, and so the PSNs, that a message takes. An empty message takes one.
    #[inline]
    pub fn packets(self, length: u32) -> u32 {
        (length.saturating_sub(1) >> self.shift) + 1
    }

    /// Returns the part of a message of `length` bytes that its packet `index` carries.
    #[inline]
    pub fn span(self, length: u32, index: u32) -> Span {
        let offset = index.saturating_mul(self.bytes()).min(length);
        Span { offset, length: (length - offset).min(self.bytes()) }
    }
}

/// A part of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Where the part begins in the message.
    pub offset: u32,
    /// The bytes in the part.
    pub length: u32,
}

impl Span {
    /// Returns where the part ends.
    #[inline]
    pub fn end(self) -> u32 {
        self.offset + self.length
    }

    /// Returns what is left after the first `bytes`.
    #[inline]
    pub fn after(self, bytes: u32) -> Self {
        Self { offset: self.offset + bytes, length: self.length - bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_cut_at_the_mtu() {
        let mtu = Mtu::from_code(1).unwrap();
        assert_eq!([0, 1, 256, 257, 513].map(|length| mtu.packets(length)), [1, 1, 1, 2, 3]);
        assert_eq!(mtu.span(513, 1), Span { offset: 256, length: 256 });
        assert_eq!(mtu.span(513, 2), Span { offset: 512, length: 1 });
        assert_eq!(mtu.span(513, u32::MAX), Span { offset: 513, length: 0 });
    }

    #[test]
    fn only_five_codes_are_mtus() {
        assert_eq!(Mtu::from_code(0), None);
        assert_eq!(Mtu::from_code(5), Some(Mtu::MAX));
        assert_eq!(Mtu::from_code(255), None);
        for code in 0..=u8::MAX {
            assert_eq!(Mtu::from_code_or_max(code), Mtu::from_code(code).unwrap_or(Mtu::MAX));
        }
    }
}
