//! A DDP segment, with the RDMAP header that shares its first bytes.

use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout,
    big_endian::{U16, U32, U64},
};

use crate::Cause;

// DDP's control byte.
const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const DDP_VERSION_MASK: u8 = 0x03;
const DDP_VERSION: u8 = 0x01;

// RDMAP's control byte.
const RDMAP_VERSION_MASK: u8 = 0xc0;
const RDMAP_VERSION: u8 = 0x40;
const OPCODE_MASK: u8 = 0x0f;

const WRITE: u8 = 0;
const READ_REQUEST: u8 = 1;
const READ_RESPONSE: u8 = 2;
const SEND: u8 = 3;
const SEND_INVALIDATE: u8 = 4;
const SEND_SOLICITED: u8 = 5;
const SEND_SOLICITED_INVALIDATE: u8 = 6;
const TERMINATE: u8 = 7;

/// The number of untagged queues, each of which has its own MSNs.
pub(crate) const QUEUES: usize = 3;

/// A place in an MR or a memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaggedBuffer {
    /// The STag, which verbs call the rkey.
    pub stag: u32,
    /// The tagged offset, which verbs call the address.
    pub offset: u64,
}

/// What a READ asks for. Its response is placed as a WRITE is, so the request names the sink.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadRequest {
    /// The requester's buffer.
    pub sink: TaggedBuffer,
    /// The responder's buffer.
    pub source: TaggedBuffer,
    /// The number of bytes.
    pub length: u32,
}

/// An RDMAP message, but for its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// A SEND.
    Send {
        /// The receiver's CQ is to raise a solicited event.
        is_solicited: bool,
        /// The receiver is to invalidate this STag.
        invalidate: Option<u32>,
    },
    /// A WRITE to this buffer.
    Write(TaggedBuffer),
    /// A READ.
    ReadRequest(ReadRequest),
    /// The data of the oldest outstanding READ, for this sink.
    ReadResponse(TaggedBuffer),
    /// The sender's last message.
    Terminate(Cause),
}

/// A part of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment<'a> {
    /// The message. A tagged segment stands alone, so its buffer is where its own payload goes.
    pub message: Message,
    /// Where a SEND's payload goes in the receive's buffer. It is 0 for any other message.
    pub offset: u32,
    /// The message ends with this segment.
    pub is_last: bool,
    /// The data. For a Terminate it is the sender's copy of the headers that it objects to.
    pub payload: &'a [u8],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Tagged {
    stag: U32,
    offset: U64,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Untagged {
    invalidate: U32,
    queue: U32,
    msn: U32,
    offset: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Read {
    sink: Tagged,
    length: U32,
    source: Tagged,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Terminate {
    cause: U16,
    /// These say which of the faulty segment's headers follow.
    flags: U16,
}

impl From<TaggedBuffer> for Tagged {
    fn from(buffer: TaggedBuffer) -> Self {
        Self { stag: buffer.stag.into(), offset: buffer.offset.into() }
    }
}

impl From<Tagged> for TaggedBuffer {
    fn from(fields: Tagged) -> Self {
        Self { stag: fields.stag.get(), offset: fields.offset.get() }
    }
}

impl Message {
    /// Returns the message's DDP queue, if it is untagged.
    pub(crate) fn queue(&self) -> Option<usize> {
        match self {
            Self::Write(_) | Self::ReadResponse(_) => None,
            Self::Send { .. } => Some(0),
            Self::ReadRequest(_) => Some(1),
            Self::Terminate(_) => Some(2),
        }
    }

    fn opcode(&self) -> u8 {
        match *self {
            Self::Send { is_solicited: false, invalidate: None } => SEND,
            Self::Send { is_solicited: false, invalidate: Some(_) } => SEND_INVALIDATE,
            Self::Send { is_solicited: true, invalidate: None } => SEND_SOLICITED,
            Self::Send { is_solicited: true, invalidate: Some(_) } => SEND_SOLICITED_INVALIDATE,
            Self::Write(_) => WRITE,
            Self::ReadRequest(_) => READ_REQUEST,
            Self::ReadResponse(_) => READ_RESPONSE,
            Self::Terminate(_) => TERMINATE,
        }
    }

    /// The most payload that fits beside the headers in a segment of `mulpdu` bytes.
    pub(crate) fn room(&self, mulpdu: usize) -> usize {
        const CONTROL_BYTES: usize = 2;
        match self {
            Self::Send { .. } => mulpdu - CONTROL_BYTES - size_of::<Untagged>(),
            Self::Write(_) | Self::ReadResponse(_) => mulpdu - CONTROL_BYTES - size_of::<Tagged>(),
            Self::ReadRequest(_) | Self::Terminate(_) => 0,
        }
    }

    /// Appends the headers of the segment that begins `offset` bytes into this message.
    pub(crate) fn append_headers(&self, msn: u32, offset: u32, last: bool, output: &mut Vec<u8>) {
        let tagged = if self.queue().is_none() { TAGGED } else { 0 };
        let last = if last { LAST } else { 0 };
        output.extend([tagged | last | DDP_VERSION, RDMAP_VERSION | self.opcode()]);
        let untagged = |invalidate: u32| Untagged {
            invalidate: invalidate.into(),
            queue: U32::new(self.queue().unwrap_or_default() as u32),
            msn: msn.into(),
            offset: offset.into(),
        };
        match *self {
            Self::Write(sink) | Self::ReadResponse(sink) => {
                let offset = sink.offset.wrapping_add(offset.into());
                output.extend(Tagged::from(TaggedBuffer { offset, ..sink }).as_bytes());
            }
            Self::Send { invalidate, .. } => {
                output.extend(untagged(invalidate.unwrap_or(0)).as_bytes());
            }
            Self::ReadRequest(ReadRequest { sink, source, length }) => {
                let read = Read { sink: sink.into(), length: length.into(), source: source.into() };
                output.extend(untagged(0).as_bytes());
                output.extend(read.as_bytes());
            }
            Self::Terminate(cause) => {
                output.extend(untagged(0).as_bytes());
                output.extend(Terminate { cause: cause.0.into(), flags: U16::ZERO }.as_bytes());
            }
        }
    }
}

/// Takes a header from the start of `bytes`.
fn take<T: FromBytes>(bytes: &mut &[u8]) -> Result<T, Cause> {
    let header;
    (header, *bytes) = T::read_from_prefix(bytes).map_err(|_| Cause::UNSPECIFIED)?;
    Ok(header)
}

impl<'a> Segment<'a> {
    /// Reads a segment, and its MSN, which is 0 if it is tagged. Reserved bits are ignored.
    pub(crate) fn decode(mut bytes: &'a [u8]) -> Result<(Self, u32), Cause> {
        let [ddp, rdmap]: [u8; 2] = take(&mut bytes)?;
        let (is_tagged, is_last) = (ddp & TAGGED != 0, ddp & LAST != 0);
        if ddp & DDP_VERSION_MASK != DDP_VERSION {
            return Err(if is_tagged { Cause::TAGGED_VERSION } else { Cause::UNTAGGED_VERSION });
        }
        if rdmap & RDMAP_VERSION_MASK != RDMAP_VERSION {
            return Err(Cause::RDMAP_VERSION);
        }
        if is_tagged {
            Ok((Self::decode_tagged(rdmap & OPCODE_MASK, is_last, bytes)?, 0))
        } else {
            Self::decode_untagged(rdmap & OPCODE_MASK, is_last, bytes)
        }
    }

    fn decode_tagged(opcode: u8, is_last: bool, mut payload: &'a [u8]) -> Result<Self, Cause> {
        let sink: TaggedBuffer = take::<Tagged>(&mut payload)?.into();
        let message = match opcode {
            WRITE => Message::Write(sink),
            READ_RESPONSE => Message::ReadResponse(sink),
            _ => return Err(Cause::UNEXPECTED_OPCODE),
        };
        sink.offset.checked_add(payload.len() as u64).ok_or(Cause::SINK_OFFSET_WRAPS)?;
        Ok(Self { message, offset: 0, is_last, payload })
    }

    fn decode_untagged(
        opcode: u8,
        is_last: bool,
        mut payload: &'a [u8],
    ) -> Result<(Self, u32), Cause> {
        let header: Untagged = take(&mut payload)?;
        let message = match opcode {
            SEND..=SEND_SOLICITED_INVALIDATE => Message::Send {
                is_solicited: matches!(opcode, SEND_SOLICITED | SEND_SOLICITED_INVALIDATE),
                invalidate: matches!(opcode, SEND_INVALIDATE | SEND_SOLICITED_INVALIDATE)
                    .then_some(header.invalidate.get()),
            },
            READ_REQUEST => {
                let Read { sink, length, source } = take(&mut payload)?;
                if !is_last || !payload.is_empty() {
                    return Err(Cause::TOO_LONG);
                }
                let (sink, source) = (sink.into(), TaggedBuffer::from(source));
                source.offset.checked_add(length.get().into()).ok_or(Cause::OFFSET_WRAPS)?;
                Message::ReadRequest(ReadRequest { sink, source, length: length.get() })
            }
            TERMINATE => Message::Terminate(Cause(take::<Terminate>(&mut payload)?.cause.get())),
            _ => return Err(Cause::UNEXPECTED_OPCODE),
        };
        if message.queue() != Some(header.queue.get() as usize) {
            return Err(Cause::INVALID_QUEUE);
        }
        Ok((Self { message, offset: header.offset.get(), is_last, payload }, header.msn.get()))
    }
}
