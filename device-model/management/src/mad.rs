//! A MAD's bytes, and the fields in them.

use vhca_abi::mad::{CLASS_DIRECTED, MAD_BYTES, METHOD_SET};

/// A big-endian field, by its offset and its length in bits, as the specification lists them.
#[derive(Clone, Copy)]
pub(crate) struct Field(pub(crate) usize, pub(crate) usize);

impl Field {
    pub(crate) fn get(self, bytes: &[u8]) -> u64 {
        (self.0..self.0 + self.1)
            .fold(0, |value, bit| (value << 1) | u64::from((bytes[bit / 8] >> (7 - bit % 8)) & 1))
    }

    /// Stores the low bits of `value`.
    pub(crate) fn set(self, bytes: &mut [u8], value: impl Into<u64>) {
        let value = value.into();
        for (place, bit) in (self.0..self.0 + self.1).rev().enumerate() {
            let mask = 0x80 >> (bit % 8);
            bytes[bit / 8] =
                (bytes[bit / 8] & !mask) | if (value >> place) & 1 == 1 { mask } else { 0 };
        }
    }

    /// Stores `count`, or the most that fits.
    pub(crate) fn saturate(self, bytes: &mut [u8], count: u64) {
        self.set(bytes, count.min(u64::MAX >> (64 - self.1)));
    }
}

/// Why the SMA or the PMA refuses a request, as the status of its response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    BadVersion = 0x04,
    /// The node has no such attribute, or it cannot be set.
    Unsupported = 0x0c,
    /// A field or the modifier is out of range.
    BadValue = 0x1c,
}

pub(crate) fn valid_if(condition: bool) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(Refusal::BadValue) }
}

/// A management datagram.
#[derive(Clone, Copy)]
pub struct Mad(pub [u8; MAD_BYTES]);

/// The fields of a request's header that the SMA and the PMA need.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) attribute: u16,
    pub(crate) modifier: u32,
    pub(crate) is_set: bool,
    /// The port on which it came in.
    pub(crate) port: u8,
}

impl Mad {
    pub(crate) const IS_RETURNING: Field = Field(32, 1);
    pub(crate) const STATUS: Field = Field(32, 16);
    pub(crate) const TRANSACTION: Field = Field(64, 64);
    pub(crate) const ATTRIBUTE: Field = Field(128, 16);
    pub(crate) const M_KEY: Field = Field(192, 64);
    pub(crate) const DATA: usize = 64;

    pub(crate) fn class(&self) -> u8 {
        self.0[1]
    }

    /// Turns this request into its response, with what `handler` does to its `length` bytes of
    /// data.
    pub(crate) fn respond(
        &mut self,
        port: u8,
        length: usize,
        handler: impl FnOnce(Request, &mut [u8]) -> Result<(), Refusal>,
    ) {
        const GET_RESPONSE: u8 = 0x81;
        let request = Request {
            attribute: Self::ATTRIBUTE.get(&self.0) as u16,
            modifier: Field(160, 32).get(&self.0) as u32,
            is_set: self.0[3] == METHOD_SET,
            port,
        };
        let outcome = match self.0[..3] {
            [1, _, 1] => handler(request, &mut self.0[Self::DATA..][..length]),
            _ => Err(Refusal::BadVersion),
        };
        self.0[3] = GET_RESPONSE;
        Self::STATUS.set(&mut self.0, outcome.map_or_else(|refusal| refusal as u16, |()| 0));
        let is_directed = self.class() == CLASS_DIRECTED;
        Self::IS_RETURNING.set(&mut self.0, is_directed);
    }
}

#[cfg(test)]
mod tests {
    use super::Field;

    #[test]
    fn a_field_is_big_endian_and_spares_its_neighbours() {
        let mut bytes = [0xff; 3];
        Field(4, 12).set(&mut bytes, 0x123u16);
        assert_eq!((bytes, Field(4, 12).get(&bytes)), ([0xf1, 0x23, 0xff], 0x123));
        Field(8, 8).saturate(&mut bytes, 256);
        assert_eq!(bytes, [0xf1, 0xff, 0xff]);
    }
}
