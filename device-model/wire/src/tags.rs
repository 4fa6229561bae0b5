//! The headers with which a SEND's payload begins, if it is for an SRQ that matches tags.

use vhca_abi::ids::Mkey;

use crate::{Reth, decode::Reader};

/// What a message is for. The values are those of `enum ibv_tmh_op`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TagKind {
    /// The message asks the receiver to fetch the data.
    Rendezvous = 1,
    /// The receiver has done so.
    Finished = 2,
    /// The data follows.
    Eager = 3,
}

/// The tag matching header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TagHeader {
    /// What the message is for.
    pub kind: TagKind,
    /// A word of the sender's own.
    pub context: [u8; 4],
    /// What the receiver's list is searched for.
    pub tag: u64,
}

/// The header that follows the [`TagHeader`] in a request for a rendezvous, and in the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RendezvousHeader(pub Reth);

impl TagHeader {
    /// The header's size.
    pub const BYTES: usize = 16;

    /// The header of a message, unless that has no tag.
    pub fn decode(message: &[u8]) -> Option<Self> {
        let mut rest = Reader(message);
        let [code, ..] = rest.bytes::<4>().ok()?;
        let context = rest.bytes().ok()?;
        let tag = rest.bytes().ok()?;
        let kinds = [TagKind::Rendezvous, TagKind::Finished, TagKind::Eager];
        let kind = kinds.into_iter().find(|&kind| kind as u8 == code)?;
        Some(Self { kind, context, tag: u64::from_be_bytes(tag) })
    }

    /// Encodes the header.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let kind = u128::from(self.kind as u8);
        let context = u32::from_be_bytes(self.context);
        ((kind << 120) | (u128::from(context) << 64) | u128::from(self.tag)).to_be_bytes()
    }
}

impl RendezvousHeader {
    /// The header's size.
    pub const BYTES: usize = 16;

    /// The one in a message, if that is long enough.
    pub fn decode(message: &[u8]) -> Option<Self> {
        Reader(message.get(TagHeader::BYTES..)?).reth().ok().map(Self)
    }

    /// Encodes the header.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let Reth { address, rkey: Mkey(rkey), length } = self.0;
        ((u128::from(address) << 64) | (u128::from(rkey) << 32) | u128::from(length)).to_be_bytes()
    }
}
