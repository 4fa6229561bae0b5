//! The two CRCs at the end of a packet.

use crc::{Algorithm, CRC_32_ISO_HDLC, Crc, Table};
use vhca_abi::limits::GRH_BYTES;

pub(crate) const LRH_BYTES: usize = 8;
pub(crate) const ICRC_BYTES: usize = 4;
pub(crate) const VCRC_BYTES: usize = 2;

static INVARIANT: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISO_HDLC);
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
    const RESERVED_IN_BTH: usize = 4;
    const LONGEST: usize = LRH_BYTES + GRH_BYTES as usize + RESERVED_IN_BTH + 1;
    let mut start = [0; LONGEST];
    let length = if has_grh { LONGEST } else { LONGEST - GRH_BYTES as usize };
    let (own, rest) = packet.split_at(length.min(packet.len()));
    start[..own.len()].copy_from_slice(own);
    if has_grh {
        let (lrh, grh) = start.split_at_mut(LRH_BYTES);
        lrh.fill(0xff);
        // The traffic class, the flow label and the hop limit.
        grh[0] |= 0x0f;
        grh[1..4].fill(0xff);
        grh[7] = 0xff;
    } else {
        // The virtual lane.
        start[0] |= 0xf0;
    }
    start[length - 1] = 0xff;
    let mut digest = INVARIANT.digest();
    digest.update(&start[..length]);
    digest.update(rest);
    digest.finalize().to_le_bytes()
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
