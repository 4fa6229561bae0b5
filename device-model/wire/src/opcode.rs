//! The BTH's opcode: three bits for the service, and five for the operation.

use core::fmt;

use crate::{AtomicOperation, Headers, Operation, Position, Service, Syndrome};

pub(crate) const RC: u8 = 0x00;
pub(crate) const UC: u8 = 0x20;
pub(crate) const UD: u8 = 0x60;
pub(crate) const XRC: u8 = 0xa0;
pub(crate) const SERVICE_BITS: u8 = 0xe0;

/// Each of these two begins a row: first, middle, last, last with immediate data, only, and only
/// with immediate data.
pub(crate) const SEND: u8 = 0x00;
pub(crate) const WRITE: u8 = 0x06;
pub(crate) const READ_REQUEST: u8 = 0x0c;
/// First, middle, last and only.
pub(crate) const READ_RESPONSE: u8 = 0x0d;
pub(crate) const ACKNOWLEDGE: u8 = 0x11;
pub(crate) const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
pub(crate) const COMPARE_SWAP: u8 = 0x13;
pub(crate) const FETCH_ADD: u8 = 0x14;
pub(crate) const SEND_LAST_INVALIDATE: u8 = 0x16;
pub(crate) const SEND_ONLY_INVALIDATE: u8 = 0x17;
pub(crate) const FLUSH: u8 = 0x1c;
pub(crate) const ATOMIC_WRITE: u8 = 0x1d;

impl Position {
    /// Returns the position's place in the row of a READ's responses.
    fn rank(self) -> u8 {
        match (self.first, self.last) {
            (true, false) => 0,
            (false, false) => 1,
            (false, true) => 2,
            (true, true) => 3,
        }
    }

    /// Returns the position's place in the row of a SEND or a WRITE.
    fn rank_with(self, has_immediate: bool) -> u8 {
        self.rank() + u8::from(self == Self::ONLY) + u8::from(self.last && has_immediate)
    }

    fn name(self) -> &'static str {
        ["first", "middle", "last", "only"][usize::from(self.rank())]
    }
}

impl Headers {
    pub(crate) fn opcode(&self) -> u8 {
        let service = match self.service {
            Service::Rc => RC,
            Service::Uc => UC,
            Service::Ud(_) => UD,
            Service::XrcRequest(_) | Service::XrcResponse => XRC,
        };
        service
            | match self.operation {
                Operation::Send { position, invalidate: Some(_), .. } => {
                    if position.first {
                        SEND_ONLY_INVALIDATE
                    } else {
                        SEND_LAST_INVALIDATE
                    }
                }
                Operation::Send { position, immediate, .. } => {
                    SEND + position.rank_with(immediate.is_some())
                }
                Operation::Write { reth, last, immediate } => {
                    WRITE + Position { first: reth.is_some(), last }.rank_with(immediate.is_some())
                }
                Operation::ReadRequest(_) => READ_REQUEST,
                Operation::Flush(..) => FLUSH,
                Operation::AtomicWrite(_) => ATOMIC_WRITE,
                Operation::ReadResponse(position, _) => READ_RESPONSE + position.rank(),
                Operation::Acknowledge(_) => ACKNOWLEDGE,
                Operation::AtomicAcknowledge(..) => ATOMIC_ACKNOWLEDGE,
                Operation::Atomic(atomic) => match atomic.operation {
                    AtomicOperation::CompareSwap { .. } => COMPARE_SWAP,
                    AtomicOperation::FetchAdd(_) => FETCH_ADD,
                },
            }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Send { position, .. } => write!(to, "SEND {}", position.name()),
            Self::Write { reth, last, .. } => {
                write!(to, "WRITE {}", Position { first: reth.is_some(), last }.name())
            }
            Self::ReadRequest(_) => to.write_str("READ request"),
            Self::Atomic(_) => to.write_str("atomic request"),
            Self::Flush(..) => to.write_str("FLUSH"),
            Self::AtomicWrite(_) => to.write_str("atomic WRITE"),
            Self::ReadResponse(position, _) => write!(to, "READ response {}", position.name()),
            Self::AtomicAcknowledge(..) => to.write_str("atomic response"),
            Self::Acknowledge(aeth) => match aeth.syndrome {
                Syndrome::Ack => to.write_str("ACK"),
                Syndrome::ReceiverNotReady(_) => to.write_str("RNR NAK"),
                Syndrome::Nak(nak) => write!(to, "NAK {nak:?}"),
            },
        }
    }
}
