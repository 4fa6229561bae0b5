//! The CRCs at the end of a packet, and IPv4's checksum.

use crc::{Algorithm, Crc, Table};
use vhca_abi::limits::GRH_BYTES;

use crate::{
    Grh,
    frame::{IPV4_BYTES, UDP_BYTES},
};

pub(crate) const LRH_BYTES: usize = 8;
pub(crate) const ICRC_BYTES: usize = 4;
pub(crate) const VCRC_BYTES: usize = 2;
const GRH: usize = GRH_BYTES as usize;
/// The BTH up to its reserved byte, in which switches mark congestion.
const BTH_MASK: [u8; 5] = [0, 0, 0, 0, 0xff];
/// The traffic class, the flow label and the hop limit.
const GRH_MASK: [u8; 8] = [0x0f, 0xff, 0xff, 0xff, 0, 0, 0, 0xff];
/// The type of service, the time to live and the checksum.
const IPV4_MASK: [u8; 12] = [0, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0, 0xff, 0xff];
const UDP_MASK: [u8; UDP_BYTES] = [0, 0, 0, 0, 0, 0, 0xff, 0xff];
const LRH_MASK: [u8; LRH_BYTES] = [0xff; LRH_BYTES];
const VIRTUAL_LANE: [u8; 1] = [0xf0];

static VARIANT: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    // The crate uses neither.
    check: 0,
    residue: 0,
});

/// The ICRC that follows `packet`. What switches and routers may change counts as all ones.
pub(crate) fn invariant(packet: &[u8], has_grh: bool) -> [u8; ICRC_BYTES] {
    if has_grh {
        masked(&[], packet, &[(0, &LRH_MASK), (LRH_BYTES, &GRH_MASK), (LRH_BYTES + GRH, &BTH_MASK)])
    } else {
        masked(&[], packet, &[(0, &VIRTUAL_LANE), (LRH_BYTES, &BTH_MASK)])
    }
}

/// Returns the ICRC of a RoCE packet, from its IP header or GRH on. A masked LRH counts before that.
pub(crate) fn invariant_on_ethernet(packet: &[u8], grh: &Grh) -> [u8; ICRC_BYTES] {
    if !grh.has_udp() {
        return masked(&LRH_MASK, packet, &[(0, &GRH_MASK), (GRH, &BTH_MASK)]);
    }
    let (ip, udp): (&[u8], _) =
        if grh.is_ipv4() { (&IPV4_MASK, IPV4_BYTES) } else { (&GRH_MASK, GRH) };
    masked(&LRH_MASK, packet, &[(0, ip), (udp, &UDP_MASK), (udp + UDP_BYTES, &BTH_MASK)])
}

/// The CRC-32 of `prefix` and `packet`, with each mask's bits set at its place in that.
fn masked(prefix: &[u8], packet: &[u8], masks: &[(usize, &[u8])]) -> [u8; ICRC_BYTES] {
    let mut start = [0; 64];
    let (own, rest) = packet.split_at(start.len().min(packet.len()));
    start[..own.len()].copy_from_slice(own);
    for &(place, mask) in masks {
        start[place..].iter_mut().zip(mask).for_each(|(byte, mask)| *byte |= mask);
    }
    let mut crc = crc32fast::Hasher::new();
    [prefix, &start[..own.len()], rest].into_iter().for_each(|part| crc.update(part));
    crc.finalize().to_le_bytes()
}

/// Returns the checksum of an IPv4 header, which is zero if the header has the right one already.
pub(crate) fn internet(header: &[u8; IPV4_BYTES]) -> u16 {
    let halves = header.as_chunks().0.iter().map(|&half| u16::from_be_bytes(half));
    !halves.fold(0u16, |sum, half| {
        let (sum, carry) = sum.overflowing_add(half);
        sum + u16::from(carry)
    })
}

/// The VCRC that follows `packet`, which ends with its ICRC.
pub(crate) fn variant(packet: &[u8]) -> [u8; VCRC_BYTES] {
    VARIANT.checksum(packet).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The local packet of the InfiniBand specification, volume 1, section 7.8.4.
    #[test]
    fn the_specifications_example_has_its_crcs() {
        let packet = [
            0x70, 0x12, 0x37, 0x5c, 0x00, 0x0e, 0x17, 0xd2, 0x0a, 0x20, 0x24, 0x87, 0x00, 0x87,
            0xb1, 0xb3, 0x00, 0x0d, 0xec, 0x2a, 0x01, 0x71, 0x0a, 0x1c, 0x01, 0x5d, 0x40, 0x02,
            0x38, 0xf2, 0x7a, 0x05, 0x00, 0x00, 0x00, 0x0e, 0xbb, 0x88, 0x4d, 0x85, 0xfd, 0x5c,
            0xfb, 0xa4, 0x72, 0x8b, 0xc0, 0x69, 0x0e, 0xd4, 0x00, 0x00, 0x96, 0x25, 0xb7, 0x5a,
        ];
        assert_eq!(invariant(&packet[..52], false), packet[52..]);
        assert_eq!(variant(&packet), [0x45, 0xfa]);
    }
}
