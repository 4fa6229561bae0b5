//! An FPDU: a length, one DDP segment, padding to a multiple of four bytes, and a CRC.

use crate::Cause;

const LENGTH_BYTES: usize = 2;
const CRC_BYTES: usize = 4;

/// The size of the FPDU that begins with this length field.
pub(crate) fn size(field: &[u8; LENGTH_BYTES]) -> usize {
    (LENGTH_BYTES + usize::from(u16::from_be_bytes(*field))).next_multiple_of(4) + CRC_BYTES
}

/// The MULPDU: the largest DDP segment whose FPDU fits in a TCP segment, within RFC 5044's bounds.
pub(crate) fn largest_segment(mss: u16) -> usize {
    usize::from(mss - mss % 4).saturating_sub(LENGTH_BYTES + CRC_BYTES).clamp(128, 64_768)
}

/// Appends an FPDU to `output`. `segment` appends its contents, which are at most a MULPDU.
pub(crate) fn append(output: &mut Vec<u8>, segment: impl FnOnce(&mut Vec<u8>)) {
    let start = output.len();
    output.extend([0; LENGTH_BYTES]);
    segment(output);
    let field = ((output.len() - start - LENGTH_BYTES) as u16).to_be_bytes();
    output[start..][..LENGTH_BYTES].copy_from_slice(&field);
    output.resize(start + size(&field) - CRC_BYTES, 0);
    // The CRC is iSCSI's, which goes on the wire with its lowest byte first.
    output.extend(crc32c::crc32c(&output[start..]).to_le_bytes());
}

/// Returns the DDP segment in a whole FPDU, if the CRC is right.
pub(crate) fn open(fpdu: &[u8]) -> Result<&[u8], Cause> {
    let segment = || {
        let (covered, crc) = fpdu.split_last_chunk()?;
        let (field, rest) = covered.split_first_chunk()?;
        let is_intact = crc32c::crc32c(covered) == u32::from_le_bytes(*crc);
        rest.get(..u16::from_be_bytes(*field).into()).filter(|_| is_intact)
    };
    segment().ok_or(Cause::BAD_CRC)
}
