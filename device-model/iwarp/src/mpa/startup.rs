//! MPA's request and reply frames.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, big_endian::U16};

use crate::Cause;

/// The limit on a frame's private data, of which the enhanced set-up takes four bytes.
const MAX_PRIVATE_DATA: usize = 512;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECTED: u8 = 0x20;
const ENHANCED: u8 = 0x10;

// These flags lie above the IRD.
const PEER_TO_PEER: u16 = 0x8000;
const RTR_SEND: u16 = 0x4000;
// These flags lie above the ORD.
const RTR_WRITE: u16 = 0x8000;
const RTR_READ: u16 = 0x4000;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    key: [u8; 16],
    flags: u8,
    revision: u8,
    private_length: U16,
}

pub(crate) const HEADER_BYTES: usize = size_of::<Header>();

/// An end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The active side, which sends the request.
    Initiator,
    /// The passive side, which sends the reply.
    Responder,
}

impl Role {
    fn key(self) -> [u8; 16] {
        match self {
            Self::Initiator => *b"MPA ID Req Frame",
            Self::Responder => *b"MPA ID Rep Frame",
        }
    }
}

/// How many READs may be outstanding, as one end sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Depths {
    /// The READs that this end serves at once.
    pub ird: u16,
    /// The READs that this end asks for at once.
    pub ord: u16,
}

impl Depths {
    /// The largest value that a frame holds. It leaves the depth for the programs to agree on.
    pub const UNSTATED: u16 = 0x3fff;
}

/// The zero-length messages by which an initiator can say that it is ready to receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rtr {
    /// A SEND will do.
    pub send: bool,
    /// A WRITE will do.
    pub write: bool,
    /// A READ will do.
    pub read: bool,
}

/// A request or a reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Startup {
    /// The end that sends the frame.
    pub sender: Role,
    /// MPA's revision, which is 1 or 2.
    pub revision: u8,
    /// The sender wants markers in the stream that it receives.
    pub wants_markers: bool,
    /// The responder rejects the connection.
    pub is_rejection: bool,
    /// The sender's depths, if it uses the enhanced set-up.
    pub depths: Option<Depths>,
    /// The sender's choices, if the enhanced set-up is in peer-to-peer mode.
    pub rtr: Option<Rtr>,
    /// The program's own bytes.
    pub private_data: Vec<u8>,
}

/// Why a connection does not start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StartupError {
    /// The frame's key is wrong.
    #[error("the peer does not speak MPA")]
    NotMpa,
    /// The frame is a request where a reply is due, or the reverse.
    #[error("both ends took the same role in MPA's set-up")]
    SameRole,
    /// The frame has this unknown revision.
    #[error("the peer speaks revision {0} of MPA, and not 1 or 2")]
    Revision(u8),
    /// The private data has this length, with the enhanced set-up's part.
    #[error("the private data has {0} bytes, and MPA allows {MAX_PRIVATE_DATA}")]
    PrivateData(usize),
    /// The frame has the enhanced set-up's flag, but not its fields.
    #[error("the peer's enhanced set-up has no IRD and ORD")]
    NoDepths,
    /// The frame asks for markers.
    #[error("the peer needs MPA markers, which are not supported")]
    Markers,
    /// The reply is a rejection.
    #[error("the peer rejected the connection")]
    Rejected,
    /// The reply cannot be met. The initiator owes the responder a Terminate with this cause.
    #[error(transparent)]
    Unmet(Cause),
}

impl Startup {
    /// Returns the frame's bytes.
    pub fn encode(&self) -> Result<Vec<u8>, StartupError> {
        let enhanced = self.depths.map(|depths| self.enhanced_fields(depths));
        let enhanced = enhanced.as_ref().map_or(&[][..], |fields| fields.as_bytes());
        let length = enhanced.len() + self.private_data.len();
        if length > MAX_PRIVATE_DATA {
            return Err(StartupError::PrivateData(length));
        }
        let header = Header {
            key: self.sender.key(),
            flags: CRC
                | flag(self.wants_markers, MARKERS)
                | flag(self.is_rejection, REJECTED)
                | flag(self.depths.is_some(), ENHANCED),
            revision: self.revision,
            private_length: U16::new(length as u16),
        };
        Ok([header.as_bytes(), enhanced, &self.private_data].concat())
    }

    fn enhanced_fields(&self, depths: Depths) -> [U16; 2] {
        let rtr = self.rtr.unwrap_or_default();
        let above_ird = flag(self.rtr.is_some(), PEER_TO_PEER) | flag(rtr.send, RTR_SEND);
        let above_ord = flag(rtr.write, RTR_WRITE) | flag(rtr.read, RTR_READ);
        [(depths.ird, above_ird), (depths.ord, above_ord)]
            .map(|(depth, flags)| U16::new(depth.min(Depths::UNSTATED) | flags))
    }

    /// Checks the header of a frame that is due from `sender`, and returns the frame's size.
    pub(crate) fn size(sender: Role, header: &[u8; HEADER_BYTES]) -> Result<usize, StartupError> {
        let header: Header = zerocopy::transmute!(*header);
        let length = usize::from(header.private_length.get());
        match [Role::Initiator, Role::Responder].into_iter().find(|it| it.key() == header.key) {
            None => Err(StartupError::NotMpa),
            Some(role) if role != sender => Err(StartupError::SameRole),
            _ if !(1..=2).contains(&header.revision) => {
                Err(StartupError::Revision(header.revision))
            }
            _ if length > MAX_PRIVATE_DATA => Err(StartupError::PrivateData(length)),
            _ => Ok(HEADER_BYTES + length),
        }
    }

    /// Reads a whole frame whose header [`Self::size`] has accepted.
    pub(crate) fn decode(sender: Role, frame: &[u8]) -> Result<Self, StartupError> {
        let (header, mut rest) =
            Header::read_from_prefix(frame).map_err(|_| StartupError::NotMpa)?;
        let (mut depths, mut rtr) = (None, None);
        // In revision 1 the flag is reserved, and so is ignored.
        if header.revision == 2 && header.flags & ENHANCED != 0 {
            let fields;
            (fields, rest) =
                <[U16; 2]>::read_from_prefix(rest).map_err(|_| StartupError::NoDepths)?;
            let [ird, ord] = fields.map(U16::get);
            depths = Some(Depths { ird: ird & Depths::UNSTATED, ord: ord & Depths::UNSTATED });
            rtr = (ird & PEER_TO_PEER != 0).then_some(Rtr {
                send: ird & RTR_SEND != 0,
                write: ord & RTR_WRITE != 0,
                read: ord & RTR_READ != 0,
            });
        }
        Ok(Self {
            sender,
            revision: header.revision,
            wants_markers: header.flags & MARKERS != 0,
            is_rejection: sender == Role::Responder && header.flags & REJECTED != 0,
            depths,
            rtr,
            private_data: rest.to_vec(),
        })
    }
}

fn flag<T: Default>(is_set: bool, bit: T) -> T {
    if is_set { bit } else { T::default() }
}
