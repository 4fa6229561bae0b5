//! The datagrams between hosts: a header and a body, which a [`Cipher`] seals. Numbers are
//! big-endian.

use serde::Serialize;
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout,
    network_endian::{U16, U32, U64},
};

use super::cipher::{Cipher, ENVELOPE_BYTES, Run};

/// The kind of a datagram's body.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub(crate) struct Kind(u8);

impl Kind {
    /// A [`Hello`], and then a byte for the sender's end of each link.
    pub(crate) const HELLO: Self = Self(1);
    /// Nothing: the header's counts are the news.
    pub(crate) const CREDIT: Self = Self(2);
    /// A packet on a link, up to its ICRC.
    pub(crate) const PACKET: Self = Self(3);
    pub(crate) const DATA_FRAME: Self = Self(4);
    pub(crate) const MANAGEMENT_FRAME: Self = Self(5);
    /// The number of a datagram that has come from the receiver, to prove that the sender is alive.
    pub(crate) const ANSWER: Self = Self(6);
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    /// For a packet, its link's place among those that the two hosts share.
    pub(crate) link: U16,
    /// For a packet, the hosts that it has left.
    pub(crate) crossings: U32,
    /// The process that it is for.
    pub(crate) receiver: Run,
    /// The cost of all that the sender has sent, with this.
    pub(crate) sent: U64,
    /// How much of the receiver's traffic the sender is done with. A lost datagram counts once any
    /// later one has come.
    pub(crate) taken: U64,
}

/// A host's description of itself, which it sends ten times a second.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Hello {
    /// The host's version of vhca, padded with zeroes.
    pub(crate) release: [u8; 16],
    pub(crate) topology: U32,
    /// The cost that it can buffer for the receiver.
    pub(crate) window: U32,
    pub(crate) link_layer: u8,
    pub(crate) is_managed: u8,
    pub(crate) phase: u8,
}

/// How far a host's command has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The host's guests are booting.
    #[default]
    Booting,
    /// The host's guests take logins.
    Ready,
    /// The host is shutting down.
    Finished,
}

impl Header {
    pub(crate) fn new(kind: Kind, link: u16, crossings: u8) -> Self {
        Self { kind, link: link.into(), crossings: u32::from(crossings).into(), ..Self::default() }
    }

    /// Appends a datagram that is still to be sealed.
    pub(crate) fn append(&self, bytes: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
        Cipher::frame(bytes, |bytes| {
            bytes.extend(self.as_bytes());
            body(bytes);
        });
    }

    /// The header of a datagram that is still to be sealed.
    pub(crate) fn of(datagram: &mut [u8]) -> Option<&mut Self> {
        Some(Self::mut_from_prefix(datagram.get_mut(ENVELOPE_BYTES..)?).ok()?.0)
    }
}

impl Hello {
    pub(crate) fn phase(&self) -> Phase {
        [Phase::Booting, Phase::Ready]
            .get(usize::from(self.phase))
            .copied()
            .unwrap_or(Phase::Finished)
    }

    /// Says why a host that sends `other` cannot join this host's fabric.
    pub(crate) fn refusal(&self, other: &Self) -> Option<String> {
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
