//! What hosts send each other: a header, a body, and a CRC-32 of both. Numbers are big-endian.
//!
//! The first five bytes and the CRC are the same in every version, so that any two can tell that
//! they differ.

use serde::Serialize;
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout,
    network_endian::{U16, U32, U64},
};

const MAGIC: [u8; 4] = *b"vhca";
const VERSION: u8 = 1;
const CRC_BYTES: usize = 4;

/// What a datagram's body is.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub(super) struct Kind(u8);

impl Kind {
    /// A [`Hello`], and then a byte for the sender's end of each link.
    pub(super) const HELLO: Self = Self(1);
    /// Nothing: the header's counts are the news.
    pub(super) const CREDIT: Self = Self(2);
    /// A packet on a link, up to its ICRC.
    pub(super) const PACKET: Self = Self(3);
    pub(super) const DATA_FRAME: Self = Self(4);
    pub(super) const MANAGEMENT_FRAME: Self = Self(5);
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    magic: [u8; 4],
    version: u8,
    pub(super) kind: Kind,
    /// For a packet, its link's place among those that the two hosts share.
    pub(super) link: U16,
    /// For a packet, the hosts that it has left.
    pub(super) crossings: U32,
    /// The numbers that the sender's and the receiver's processes have drawn.
    pub(super) runs: [U32; 2],
    /// The cost of all that the sender has sent, with this.
    pub(super) sent: U64,
    /// How much of the receiver's it is done with. What was lost counts once anything later has come.
    pub(super) taken: U64,
}

/// What a host says of itself, ten times a second.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Hello {
    /// Its version of vhca, padded with zeroes.
    pub(super) release: [u8; 16],
    pub(super) topology: U32,
    /// The cost that it can buffer for the receiver.
    pub(super) window: U32,
    pub(super) link_layer: u8,
    pub(super) is_managed: u8,
    pub(super) phase: u8,
}

/// How far a host's command is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Its nodes are booting.
    #[default]
    Booting,
    /// They take logins.
    Ready,
    /// It is shutting down.
    Finished,
}

/// Why bytes are no datagram of ours.
pub(super) enum Unreadable {
    Damaged,
    Version(u8),
}

impl Header {
    pub(super) fn new(kind: Kind, link: u16, crossings: u8) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            kind,
            link: link.into(),
            crossings: u32::from(crossings).into(),
            ..Self::default()
        }
    }

    /// Appends a datagram that is still to be sealed.
    pub(super) fn append(&self, bytes: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
        bytes.extend(self.as_bytes());
        body(bytes);
        bytes.extend([0; CRC_BYTES]);
    }

    /// Lets `stamp` complete a datagram's header, and writes its CRC.
    pub(super) fn seal(datagram: &mut [u8], stamp: impl FnOnce(&mut Self)) {
        if let Some((covered, crc)) = datagram.split_last_chunk_mut() {
            Self::mut_from_prefix(covered).map(|(header, _)| stamp(header)).ok();
            *crc = crc32fast::hash(covered).to_be_bytes();
        }
    }

    /// A datagram's header and body.
    pub(super) fn open(datagram: &[u8]) -> Result<(Self, &[u8]), Unreadable> {
        let (covered, &crc) = datagram.split_last_chunk().ok_or(Unreadable::Damaged)?;
        match covered.strip_prefix(&MAGIC).filter(|_| crc == crc32fast::hash(covered).to_be_bytes())
        {
            Some([VERSION, ..]) => Self::read_from_prefix(covered).map_err(|_| Unreadable::Damaged),
            Some(&[other, ..]) => Err(Unreadable::Version(other)),
            _ => Err(Unreadable::Damaged),
        }
    }
}

impl Unreadable {
    pub(super) fn refusal(&self) -> Option<String> {
        let Self::Version(other) = self else { return None };
        Some(format!(
            "it runs another version of vhca, whose links speak protocol {other}, not {VERSION}"
        ))
    }
}

impl Hello {
    pub(super) fn phase(&self) -> Phase {
        [Phase::Booting, Phase::Ready]
            .get(usize::from(self.phase))
            .copied()
            .unwrap_or(Phase::Finished)
    }

    /// Why a host that says `other` cannot be in this one's fabric.
    pub(super) fn refusal(&self, other: &Self) -> Option<String> {
        let release =
            |hello: &Self| String::from_utf8_lossy(&hello.release).replace(char::is_control, "");
        Some(if self.release != other.release {
            format!("it runs version {} of vhca, and this is {}", release(other), release(self))
        } else if self.topology != other.topology {
            "it has another topology file".into()
        } else if self.link_layer != other.link_layer {
            "it has another --link".into()
        } else if self.is_managed != other.is_managed {
            "one of the two has --sm none".into()
        } else {
            return None;
        })
    }
}
