//! The headers that a queue pair reads.

use core::time::Duration;

use vhca_abi::{
    ids::{Mkey, Psn, QKey, QpNumber, SrqNumber},
    wqe::Sge,
};

/// The base transport header, apart from its opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bth {
    /// The QP that the packet is for.
    pub destination: QpNumber,
    /// The packet's sequence number.
    pub psn: Psn,
    /// The partition.
    pub pkey: u16,
    /// The sender has no alternate path to move to, or has just moved. This is the MigReq bit.
    pub migrated: bool,
    /// The sender asks for a solicited event.
    pub solicited: bool,
    /// The sender asks for an acknowledgement.
    pub ack_request: bool,
}

/// The transport service, which is the top three bits of the opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Service {
    /// Reliable connection.
    Rc,
    /// Unreliable connection.
    Uc,
    /// Unreliable datagram.
    Ud(Deth),
    /// A request on an extended reliable connection, with the SRQ from its XRCETH.
    XrcRequest(SrqNumber),
    /// The answer to one.
    XrcResponse,
}

impl Service {
    #[inline(always)]
    pub(crate) fn extended_header_bytes(&self) -> usize {
        const DETH: usize = 8;
        const XRCETH: usize = 4;
        match self {
            Self::Ud(_) => DETH,
            Self::XrcRequest(_) => XRCETH,
            Self::Rc | Self::Uc | Self::XrcResponse => 0,
        }
    }
}

/// The datagram extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deth {
    /// The Q_Key that the receiving QP must have.
    pub qkey: QKey,
    /// The QP that sent it.
    pub source: QpNumber,
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// Whether this is a "First" or an "Only" packet.
    pub first: bool,
    /// Whether this is a "Last" or an "Only" packet.
    pub last: bool,
}

impl Position {
    /// The whole message is in this packet.
    pub const ONLY: Self = Self { first: true, last: true };
    /// A packet between the first and the last of its message.
    pub const MIDDLE: Self = Self { first: false, last: false };
}

/// A packet's opcode and extended headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A plain discriminant is quicker to write and to read than one that is packed into a field.
#[repr(u8)]
pub enum Operation {
    /// Part of a SEND.
    Send {
        /// Which part.
        position: Position,
        /// Immediate data, on the last part.
        immediate: Option<[u8; 4]>,
        /// In place of immediate data, the rkey to invalidate.
        invalidate: Option<Mkey>,
    },
    /// Part of an RDMA WRITE.
    Write {
        /// The target, which the first part carries and no other.
        reth: Option<Reth>,
        /// Whether this is the last part.
        last: bool,
        /// Immediate data, on the last part.
        immediate: Option<[u8; 4]>,
    },
    /// A request for an RDMA READ.
    ReadRequest(Reth),
    /// A request for an atomic.
    Atomic(AtomicEth),
    /// A request to make what has been written visible or persistent. An empty READ response answers it.
    Flush(Feth, Reth),
    /// A request to store its 8 bytes of payload at once, which an empty READ response answers.
    AtomicWrite(Reth),
    /// Part of the answer to a READ. The first and last parts acknowledge what came before, and have
    /// the READ's MSN. In the others that is zero.
    ReadResponse(Position, u32),
    /// The answer to an atomic: the value that was there before it, and the atomic's MSN.
    AtomicAcknowledge(u64, u32),
    /// An ACK or a NAK.
    Acknowledge(Aeth),
}

impl Operation {
    /// Whether a requester sends this, rather than a responder.
    #[inline]
    pub fn is_request(&self) -> bool {
        !matches!(self, Self::ReadResponse(..) | Self::AtomicAcknowledge(..) | Self::Acknowledge(_))
    }

    /// Whether this is the first packet of a SEND or a WRITE.
    #[inline]
    pub fn begins_message(&self) -> bool {
        matches!(
            self,
            Self::Send { position: Position { first: true, .. }, .. }
                | Self::Write { reth: Some(_), .. }
        )
    }

    #[inline(always)]
    pub(crate) fn extended_header_bytes(&self) -> usize {
        const IMMEDIATE: usize = 4;
        const IETH: usize = 4;
        const AETH: usize = 4;
        const FETH: usize = 4;
        const RETH: usize = 16;
        const ATOMIC_ETH: usize = 28;
        const ATOMIC_ACK_ETH: usize = 8;
        match self {
            Self::Send { immediate, invalidate, .. } => {
                immediate.map_or(0, |_| IMMEDIATE) + invalidate.map_or(0, |_| IETH)
            }
            Self::Write { reth, immediate, .. } => {
                reth.map_or(0, |_| RETH) + immediate.map_or(0, |_| IMMEDIATE)
            }
            Self::ReadRequest(_) | Self::AtomicWrite(_) => RETH,
            Self::Flush(..) => FETH + RETH,
            Self::Atomic(_) => ATOMIC_ETH,
            Self::ReadResponse(position, _) => usize::from(position.first || position.last) * AETH,
            Self::AtomicAcknowledge(..) => AETH + ATOMIC_ACK_ETH,
            Self::Acknowledge(_) => AETH,
        }
    }
}

/// The RDMA extended transport header: a range of the responder's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reth {
    /// The buffer's virtual address.
    pub address: u64,
    /// The rkey.
    pub rkey: Mkey,
    /// The buffer's length.
    pub length: u32,
}

impl From<Reth> for Sge {
    #[inline]
    fn from(Reth { address, rkey, length }: Reth) -> Self {
        Self { address, length, key: rkey }
    }
}

/// The flush extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Feth {
    /// The placement type, in 4 bits.
    pub placement: u8,
    /// 0 for the RETH's range, and 1 for the whole MR, in 2 bits.
    pub selectivity: u8,
}

impl Feth {
    /// The bit of `placement` that asks for visibility.
    pub const VISIBLE: u8 = 1;
    /// The one that asks for persistence.
    pub const PERSISTENT: u8 = 2;
}

/// The atomic extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AtomicEth {
    /// The virtual address of the 8 bytes.
    pub address: u64,
    /// The rkey.
    pub rkey: Mkey,
    /// The operation on those bytes.
    pub operation: AtomicOperation,
}

/// What an atomic does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOperation {
    /// Stores `swap` if the value is `compare`.
    CompareSwap {
        /// The value to look for.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
    /// Adds this, wrapping.
    FetchAdd(u64),
}

/// The ACK extended transport header. End-to-end credits are not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    /// What the responder says.
    pub syndrome: Syndrome,
    /// The messages that it has completed, modulo 2^24.
    pub msn: u32,
}

/// What an acknowledgement says about the PSN that it carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Everything up to and including it is done.
    Ack,
    /// Everything before it is done, and it found no receive.
    ReceiverNotReady(RnrTimer),
    /// Everything before it is done, and it was refused.
    Nak(Nak),
}

/// Why a responder refuses a packet, in the order of the codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    /// The packet with this PSN never came, but a later one did.
    SequenceError,
    /// The request breaks a rule of the transport, or needs a right that the QP lacks.
    InvalidRequest,
    /// The request's rkey does not allow it.
    RemoteAccessError,
    /// The responder failed by itself.
    RemoteOperationalError,
}

/// The least time to wait after an RNR NAK, in InfiniBand's 5-bit encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RnrTimer(pub u8);

impl RnrTimer {
    /// The time that the code stands for.
    pub fn duration(self) -> Duration {
        // From code 2 the times alternate between 20 and 30 µs, doubled. Code 0 acts as 32.
        let micros = match self.0 % 32 {
            0 => 20 << 15,
            1 => 10,
            code if code % 2 == 0 => 20 << (code / 2 - 1),
            code => 30 << (code / 2 - 1),
        };
        Duration::from_micros(micros)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_codes_have_the_times_that_ib_verbs_names() {
        let micros =
            [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| RnrTimer(code).duration().as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
    }
}
