//! The two directions of one connection.

use std::ops::Range;

use crate::{
    Cause, Message, Role, Segment, Startup, StartupError,
    mpa::{fpdu, reassembly::Reassembly},
    segment::QUEUES,
};

const FIRST_MSN: u32 = 1;

/// Turns messages into FPDUs.
#[derive(Debug)]
pub struct Sender {
    mulpdu: usize,
    next_msns: [u32; QUEUES],
}

impl Sender {
    /// Returns a sender whose FPDUs each fit in a TCP segment with `mss` bytes of data.
    pub fn new(mss: u16) -> Self {
        Self { mulpdu: fpdu::largest_segment(mss), next_msns: [FIRST_MSN; QUEUES] }
    }

    /// Appends a message's next FPDU to `output`, and returns whether it is the last.
    ///
    /// `unsent` is the part of the payload that is still to go, and shrinks by what `fill` is asked
    /// to copy from its start. A READ request and a Terminate have no payload.
    pub fn append(
        &mut self,
        message: &Message,
        unsent: &mut Range<u32>,
        output: &mut Vec<u8>,
        fill: impl FnOnce(u32, &mut [u8]),
    ) -> bool {
        let room = message.room(self.mulpdu);
        let length = unsent.len().min(room);
        let is_last = length == unsent.len() || room == 0;
        let msn = message.queue().map_or(0, |queue| {
            let msn = self.next_msns[queue];
            self.next_msns[queue] = msn.wrapping_add(is_last.into());
            msn
        });
        fpdu::append(output, |output| {
            message.append_headers(msn, unsent.start, is_last, output);
            let start = output.len();
            output.resize(start + length, 0);
            fill(unsent.start, &mut output[start..]);
        });
        unsent.start += length as u32;
        is_last
    }
}

/// Where an untagged queue's next segment must lie.
#[derive(Clone, Copy, Debug)]
struct Position {
    msn: u32,
    offset: u32,
}

impl Position {
    fn advance(&mut self, segment: &Segment<'_>, msn: u32) -> Result<(), Cause> {
        if msn != self.msn {
            return Err(Cause::INVALID_MSN);
        }
        if segment.offset != self.offset {
            return Err(Cause::INVALID_OFFSET);
        }
        let end = self.offset.checked_add(segment.payload.len() as u32).ok_or(Cause::TOO_LONG)?;
        *self = match segment.is_last {
            true => Self { msn: msn.wrapping_add(1), offset: 0 },
            false => Self { msn, offset: end },
        };
        Ok(())
    }
}

/// Finds the frames in a peer's bytes, wherever TCP has split them. It holds at most one.
#[derive(Debug)]
pub struct Receiver {
    reassembly: Reassembly,
    positions: [Position; QUEUES],
    /// MPA cannot find the next FPDU after a bad one, and DDP must deliver nothing after an error.
    failure: Option<Cause>,
}

impl Default for Receiver {
    fn default() -> Self {
        Self {
            reassembly: Reassembly::default(),
            positions: [Position { msn: FIRST_MSN, offset: 0 }; QUEUES],
            failure: None,
        }
    }
}

impl Receiver {
    /// Takes the first frame from `input`, which comes from `sender`.
    ///
    /// `None` says that `input` is used up, and that more is needed.
    pub fn startup(
        &mut self,
        sender: Role,
        input: &mut &[u8],
    ) -> Result<Option<Startup>, StartupError> {
        let frame = self.reassembly.next(input, |header| Startup::size(sender, header))?;
        frame.map(|frame| Startup::decode(sender, frame)).transpose()
    }

    /// Takes the next segment from `input`, once its CRC and its place in its queue are checked.
    ///
    /// `None` says that `input` is used up, and that more is needed. An error is final, and is the
    /// cause for the Terminate that the peer is owed.
    pub fn segment<'s, 'i: 's>(
        &'s mut self,
        input: &mut &'i [u8],
    ) -> Result<Option<Segment<'s>>, Cause> {
        self.failure.map_or(Ok(()), Err)?;
        let frame = self.reassembly.next(input, |field| Ok::<_, Cause>(fpdu::size(field)))?;
        let checked = frame.map(|frame| {
            let (segment, msn) = Segment::decode(fpdu::open(frame)?)?;
            if let Some(queue) = segment.message.queue() {
                self.positions[queue].advance(&segment, msn)?;
            }
            Ok(segment)
        });
        checked.transpose().inspect_err(|&cause| self.failure = Some(cause))
    }

    /// Whether the stream may end here. A close within a frame or a SEND is no orderly close.
    pub fn is_between_messages(&self) -> bool {
        !self.reassembly.is_within_frame() && self.positions.iter().all(|it| it.offset == 0)
    }
}
