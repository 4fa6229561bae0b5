// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands: what the driver asks of the device. Each is a type that names its reply.

mod connection;
mod cq;
mod device;
mod mkey;
mod port;
mod qp;
mod srq;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::{connection::*, cq::*, device::*, mkey::*, port::*, qp::*, srq::*};
pub use super::qp::LinkLayer;
use super::{limits::PAGE_BYTES, qp::QpAttributes, words::WORD_BYTES};

/// The size of an entry of the command queue: a header, then the command or its reply.
pub const ENTRY_BYTES: usize = 256;
/// The room after an entry's header.
pub const BODY_BYTES: usize = ENTRY_BYTES - size_of::<CommandHeader>();
/// The entries in the command queue, which is one page.
pub const ENTRIES: u32 = (PAGE_BYTES / ENTRY_BYTES) as u32;

/// A request to the device.
pub trait Command: FromBytes + IntoBytes + Immutable {
    /// The command's opcode in the header.
    const OPCODE: Opcode;
    /// What the device answers on success.
    type Reply: FromBytes + IntoBytes + Immutable;
}

macro_rules! commands {
    ($(
        $(#[doc = $doc:literal])+ $opcode:ident = $value:literal: $command:ty => $reply:ty,
    )+) => {
        codes! {
            /// Which command an entry holds.
            enum Opcode: u16 { $($(#[doc = $doc])+ $opcode = $value,)+ }
        }
        $(impl Command for $command {
            const OPCODE: Opcode = Opcode::$opcode;
            type Reply = $reply;
        })+
        // Software moves a command and its reply by whole words.
        $(const _: () = assert!((size_of::<$command>() | size_of::<$reply>()) & (WORD_BYTES - 1) == 0);)+

        impl Opcode {
            /// Writes the command in `body` with the names of its fields.
            pub fn describe(self, body: &[u8], to: &mut dyn core::fmt::Write) -> core::fmt::Result {
                match self {
                    $(Self::$opcode => <$command>::read_from_prefix(body)
                        .map_or(Ok(()), |(command, _)| write!(to, "{command:?}")),)+
                    Self(unknown) => write!(to, "the unknown command {unknown:#x}"),
                }
            }
        }
    };
}

commands! {
    /// Takes `QueryDevice`. Replies with `DeviceInfo`.
    QUERY_DEVICE = 0x01: QueryDevice => DeviceInfo,
    /// Takes `QueryPort`. Replies with `PortInfo`.
    QUERY_PORT = 0x02: QueryPort => PortInfo,
    /// Takes `QueryClock`. Replies with `Clock`.
    QUERY_CLOCK = 0x03: QueryClock => Clock,
    /// Takes `QueryCounters`. Replies with `DeviceCounters`.
    QUERY_COUNTERS = 0x04: QueryCounters => DeviceCounters,
    /// Takes `ModifyPort`.
    MODIFY_PORT = 0x05: ModifyPort => (),
    /// Takes `ProcessMad`: has the SMA or the PMA answer a request, as if it came in on a port.
    PROCESS_MAD = 0x06: ProcessMad => (),
    /// Takes `SetGid`, on Ethernet.
    SET_GID = 0x07: SetGid => (),
    /// Takes `SetNetdev`, on Ethernet.
    SET_NETDEV = 0x08: SetNetdev => (),
    /// Takes `QueryQueueCounters`. Replies with `QueueCounters`.
    QUERY_QUEUE_COUNTERS = 0x09: QueryQueueCounters => QueueCounters,
    /// Takes `LendChunk`: gives the device a zeroed ICM chunk for part of a context table.
    LEND_CHUNK = 0x10: LendChunk => (),
    /// Takes `ReclaimChunk`: takes back an ICM chunk that holds no object.
    RECLAIM_CHUNK = 0x11: ReclaimChunk => (),
    /// Takes `CreateEq`. An event queue lasts until reset.
    CREATE_EQ = 0x20: CreateEq => (),
    /// Takes `OpenPage`: opens a UAR, which begins empty and parked.
    OPEN_PAGE = 0x30: OpenPage => (),
    /// Takes `ClosePage`: closes a UAR that no queue uses, and marks it as dead.
    CLOSE_PAGE = 0x31: ClosePage => (),
    /// Takes `CreateKey`: registers an MR.
    CREATE_KEY = 0x40: CreateKey => (),
    /// Takes `DestroyKey`, for an MW, or an MR to which none is bound.
    DESTROY_KEY = 0x41: DestroyKey => (),
    /// Takes `ReplaceKey`, for an MR to which no MW is bound.
    REPLACE_KEY = 0x42: ReplaceKey => (),
    /// Takes `CreateWindow`: allocates an MW, which begins unbound, or a fast-registration MR.
    CREATE_WINDOW = 0x43: CreateWindow => (),
    /// Takes `TakeFault`. Replies with the oldest `PageFault` that has not been taken.
    TAKE_FAULT = 0x44: TakeFault => PageFault,
    /// Takes `ResolveFault`. A page fault whose QP has been reset or destroyed is ignored.
    RESOLVE_FAULT = 0x45: ResolveFault => (),
    /// Takes `InvalidatePages`. When the command ends, the device has stopped using the old MTT entries.
    INVALIDATE_PAGES = 0x46: InvalidatePages => (),
    /// Takes `ClearMemory`: fills a part of device memory with zeroes.
    CLEAR_MEMORY = 0x47: ClearMemory => (),
    /// Takes `CreateCq`.
    CREATE_CQ = 0x50: CreateCq => (),
    /// Takes `DestroyCq`, for a CQ that no QP or SRQ uses.
    DESTROY_CQ = 0x51: DestroyCq => (),
    /// Takes `ResizeCq`, for a CQ that has not overrun and whose entries fit.
    RESIZE_CQ = 0x52: ResizeCq => (),
    /// Takes `ModerateCq`.
    MODERATE_CQ = 0x53: ModerateCq => (),
    /// Takes `CreateQp`. The QP begins in RESET, or on iWARP in INIT.
    CREATE_QP = 0x60: CreateQp => (),
    /// Takes `ModifyQp`. The command changes everything or nothing.
    MODIFY_QP = 0x61: ModifyQp => (),
    /// Takes `QueryQp`. Replies with `QpAttributes`.
    QUERY_QP = 0x62: QueryQp => QpAttributes,
    /// Takes `DestroyQp`, in any state. Nothing is flushed.
    DESTROY_QP = 0x63: DestroyQp => (),
    /// Takes `Attach`. Attaching a QP again changes nothing.
    ATTACH = 0x64: Attach => (),
    /// Takes `Detach`.
    DETACH = 0x65: Detach => (),
    /// Takes `CreateSrq`.
    CREATE_SRQ = 0x70: CreateSrq => (),
    /// Takes `ModifySrq`. The command changes everything or nothing.
    MODIFY_SRQ = 0x71: ModifySrq => (),
    /// Takes `QuerySrq`. Replies with `SrqInfo`.
    QUERY_SRQ = 0x72: QuerySrq => SrqInfo,
    /// Takes `DestroySrq`, for an SRQ with which no QP was created.
    DESTROY_SRQ = 0x73: DestroySrq => (),
    /// Takes `Listen`, on iWARP. Replies with `Listening`.
    LISTEN = 0x80: Listen => Listening,
    /// Takes `Unlisten`, on iWARP.
    UNLISTEN = 0x81: Unlisten => (),
    /// Takes `Connect`, on iWARP. Replies with `Connecting`.
    CONNECT = 0x82: Connect => Connecting,
    /// Takes `Accept`, on iWARP. Replies with `Accepted`.
    ACCEPT = 0x83: Accept => Accepted,
    /// Takes `Reject`, on iWARP.
    REJECT = 0x84: Reject => (),
    /// Takes `TakeCmEvent`, on iWARP. Replies with the oldest `CmEvent` that has not been taken.
    TAKE_CM_EVENT = 0x85: TakeCmEvent => CmEvent,
}

codes! {
    /// How a command ended.
    enum Status: u16 {
        /// The driver writes this, and the device replaces it.
        PENDING = 0,
        /// The command succeeded.
        OK = 1,
        /// The device has no such command.
        BAD_OPCODE = 2,
        /// A value is out of range, or a reserved byte is not zero.
        BAD_PARAMETER = 3,
        /// The command names an object that does not exist.
        NO_SUCH_OBJECT = 4,
        /// The number for the new object is taken, or its TCP endpoints are.
        EXISTS = 5,
        /// Other objects depend on this one.
        IN_USE = 6,
        /// No ICM chunk is mapped for the new object's context.
        NO_CHUNK = 7,
        /// The QP cannot make this transition with these attributes.
        BAD_TRANSITION = 8,
        /// The multicast table or that group is full, 256 SRQs match tags already, or there is no room for a listener or a connection.
        FULL = 9,
        /// A fault rule has refused the command. The bits below this one are the errno that the rule chose.
        ERRNO = 0x8000,
    }
}

layout! {
    /// The start of an entry of the command queue.
    struct CommandHeader[8] {
        /// An `Opcode`.
        opcode: Opcode,
        /// A `Status`.
        status: Status,
        /// Zero.
        reserved: u32,
    }
}

impl Status {
    /// The refusal that asks the driver to fail with `errno`.
    pub fn with_errno(errno: u8) -> Self {
        Self(Self::ERRNO.0 | u16::from(errno))
    }

    /// The errno that this status asks the driver to fail with, if any.
    pub fn errno(self) -> Option<u16> {
        self.0.checked_sub(Self::ERRNO.0)
    }
}

/// The offset of the command queue's entry with this running index.
pub fn entry_offset(index: u32) -> usize {
    (index % ENTRIES) as usize * ENTRY_BYTES
}
