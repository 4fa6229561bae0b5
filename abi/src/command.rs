// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands: what the driver asks of the device. Each is a type that names its reply.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    cqe::CqShape,
    ids::{CqNumber, DmaAddress, Key, Lid, PageNumber, PdNumber, QpNumber},
    limits::PAGE_BYTES,
    memory::{Access, Translation},
    qp::{QpAttributes, QpMask, Transport},
    wqe::QpShape,
};

/// The size of an entry of the command queue: a header, then the command or its reply.
pub const ENTRY_BYTES: usize = 256;
/// The room after an entry's header.
pub const BODY_BYTES: usize = ENTRY_BYTES - size_of::<CommandHeader>();
/// The entries in the command queue, which is one page.
pub const ENTRIES: u32 = (PAGE_BYTES / ENTRY_BYTES) as u32;

/// A request to the device.
pub trait Command: FromBytes + IntoBytes + Immutable {
    /// What the header calls it.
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
    };
}

commands! {
    /// Takes `QueryDevice`. Replies with `DeviceInfo`.
    QUERY_DEVICE = 0x01: QueryDevice => DeviceInfo,
    /// Takes `QueryPort`. Replies with `PortInfo`.
    QUERY_PORT = 0x02: QueryPort => PortInfo,
    /// Takes `LendChunk`: gives the device zeroed memory for part of a context table.
    LEND_CHUNK = 0x10: LendChunk => (),
    /// Takes `ReclaimChunk`: takes back a chunk that holds no object.
    RECLAIM_CHUNK = 0x11: ReclaimChunk => (),
    /// Takes `CreateEq`. An event queue lasts until reset.
    CREATE_EQ = 0x20: CreateEq => (),
    /// Takes `OpenPage`: clears a doorbell page and leaves it parked.
    OPEN_PAGE = 0x30: OpenPage => (),
    /// Takes `ClosePage`: marks a page that owns no queue as dead.
    CLOSE_PAGE = 0x31: ClosePage => (),
    /// Takes `CreateKey`: registers a region.
    CREATE_KEY = 0x40: CreateKey => (),
    /// Takes `DestroyKey`. The device does not touch the region afterwards.
    DESTROY_KEY = 0x41: DestroyKey => (),
    /// Takes `CreateCq`.
    CREATE_CQ = 0x50: CreateCq => (),
    /// Takes `DestroyCq`, for a CQ that no QP uses.
    DESTROY_CQ = 0x51: DestroyCq => (),
    /// Takes `CreateQp`. The QP begins in RESET.
    CREATE_QP = 0x60: CreateQp => (),
    /// Takes `ModifyQp`. It changes everything or nothing.
    MODIFY_QP = 0x61: ModifyQp => (),
    /// Takes `QueryQp`. Replies with `QpAttributes`.
    QUERY_QP = 0x62: QueryQp => QpAttributes,
    /// Takes `DestroyQp`, in any state. Nothing is flushed.
    DESTROY_QP = 0x63: DestroyQp => (),
}

codes! {
    /// How a command ended.
    enum Status: u16 {
        /// The driver writes this, and the device replaces it.
        PENDING = 0,
        /// It succeeded.
        OK = 1,
        /// The device has no such command.
        BAD_OPCODE = 2,
        /// A value is out of range, or a reserved byte is not zero.
        BAD_PARAMETER = 3,
        /// It names an object that does not exist.
        NO_SUCH_OBJECT = 4,
        /// The number for the new object is taken.
        EXISTS = 5,
        /// Other objects depend on this one.
        IN_USE = 6,
        /// No chunk has been lent for the new object's context.
        NO_CHUNK = 7,
        /// The QP cannot make this transition with these attributes.
        BAD_TRANSITION = 8,
    }

    /// A table of contexts.
    enum ContextKind: u32 {
        /// QP contexts, by QP number.
        QP = 0,
        /// CQ contexts, by CQ number.
        CQ = 1,
        /// Key contexts, by key index.
        KEY = 2,
    }

    /// A port's logical state. The values are InfiniBand's.
    enum PortState: u8 {
        /// It carries data.
        ACTIVE = 4,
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

    /// Asks for the device's identity and limits.
    struct QueryDevice[8] {
        /// Zero.
        reserved: u64,
    }

    /// The size of a context table.
    struct TableInfo[8] {
        /// One more than the highest number.
        entries: u32,
        /// Object N has its context in chunk N divided by this.
        entries_per_chunk: u32,
    }

    /// The device's identity and limits.
    struct DeviceInfo[72] {
        /// The node GUID.
        guid: u64,
        /// The longest region.
        max_region_bytes: u64,
        /// A `TableInfo` for QPs.
        qps: TableInfo,
        /// A `TableInfo` for CQs.
        cqs: TableInfo,
        /// A `TableInfo` for keys.
        keys: TableInfo,
        /// The doorbell pages.
        doorbell_pages: u32,
        /// The most WQEs in a work queue.
        max_queue_wqes: u32,
        /// The most entries in a CQ.
        max_cq_entries: u32,
        /// The most entries in a gather or scatter list.
        max_sge: u32,
        /// The most inline bytes.
        max_inline: u32,
        /// The longest message.
        max_message_bytes: u32,
        /// The most READs and atomics in progress on a QP, each way.
        max_reads: u8,
        /// The ports.
        ports: u8,
        /// Zero.
        reserved: [u8; 6],
    }

    /// Asks for a port's state and addresses.
    struct QueryPort[8] {
        /// The port, from 1.
        port: u32,
        /// Zero.
        reserved: u32,
    }

    /// A port's state and addresses. It has one GID and one P_Key.
    struct PortInfo[24] {
        /// The GID, in network order.
        gid: [u8; 16],
        /// The LID.
        lid: Lid,
        /// The P_Key.
        pkey: u16,
        /// A `PortState`.
        state: PortState,
        /// The largest MTU, encoded as in `QpAttributes`.
        mtu: u8,
        /// The nominal link width, in InfiniBand's encoding.
        width: u8,
        /// The nominal lane speed, as in `enum ib_port_speed`.
        speed: u8,
    }

    /// Lends 32 KiB of context memory.
    struct LendChunk[16] {
        /// A `ContextKind`.
        table: ContextKind,
        /// The chunk's place in that table.
        chunk: u32,
        /// The memory, a multiple of 4096.
        address: DmaAddress,
    }

    /// Takes context memory back.
    struct ReclaimChunk[8] {
        /// A `ContextKind`.
        table: ContextKind,
        /// The chunk's place in that table.
        chunk: u32,
    }

    /// Creates an event queue.
    struct CreateEq[16] {
        /// 8 KiB of zeroed memory, a multiple of 4096.
        address: DmaAddress,
        /// The queue's number, which is also its MSI-X vector.
        queue: u32,
        /// Zero.
        reserved: u32,
    }

    /// Puts a doorbell page into use.
    struct OpenPage[16] {
        /// Its status page, a multiple of 4096.
        status: DmaAddress,
        /// The page.
        page: PageNumber,
        /// Zero.
        reserved: u32,
    }

    /// Takes a doorbell page out of use.
    struct ClosePage[8] {
        /// The page.
        page: PageNumber,
        /// Zero.
        reserved: u32,
    }

    /// Registers a region.
    struct CreateKey[48] {
        /// The region's pages, as a `Translation`.
        pages: Translation,
        /// The address by which WQEs and peers name its first byte.
        address: u64,
        /// Its length.
        length: u64,
        /// Its key, both local and remote.
        key: Key,
        /// Its protection domain.
        pd: PdNumber,
        /// `Access` bits.
        access: Access,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Deregisters a region.
    struct DestroyKey[8] {
        /// Its key.
        key: Key,
        /// Zero.
        reserved: u32,
    }

    /// Creates a completion queue.
    struct CreateCq[32] {
        /// Its zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// Its number.
        cq: CqNumber,
        /// The doorbell page that may arm it.
        page: PageNumber,
        /// The base-2 logarithm of its entries, at most 22.
        shape: CqShape,
        /// The event queue for its `COMPLETION` events.
        event_queue: u8,
        /// Zero.
        reserved: [u8; 6],
    }

    /// Destroys a completion queue.
    struct DestroyCq[8] {
        /// Its number.
        cq: CqNumber,
        /// Zero.
        reserved: u32,
    }

    /// Creates a queue pair.
    struct CreateQp[56] {
        /// Its zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// Its number, at least 2.
        qp: QpNumber,
        /// Its protection domain.
        pd: PdNumber,
        /// The doorbell page that may ring for it.
        page: PageNumber,
        /// The CQ of its send queue.
        send_cq: CqNumber,
        /// The CQ of its receive queue.
        recv_cq: CqNumber,
        /// What CQEs of its send queue carry as their tag.
        send_tag: u32,
        /// What CQEs of its receive queue carry as their tag.
        recv_tag: u32,
        /// A `QpShape`.
        shape: QpShape,
        /// A `Transport`.
        transport: Transport,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Changes a queue pair's state and attributes.
    struct ModifyQp[80] {
        /// Its number.
        qp: QpNumber,
        /// `QpMask` bits.
        mask: QpMask,
        /// `QpAttributes`: the next state, and the values that the mask selects.
        attributes: QpAttributes,
    }

    /// Asks for a queue pair's state and attributes.
    struct QueryQp[8] {
        /// Its number.
        qp: QpNumber,
        /// Zero.
        reserved: u32,
    }

    /// Destroys a queue pair.
    struct DestroyQp[8] {
        /// Its number.
        qp: QpNumber,
        /// Zero.
        reserved: u32,
    }
}

/// The offset of the command queue's entry with this running index.
pub fn entry_offset(index: u32) -> usize {
    (index % ENTRIES) as usize * ENTRY_BYTES
}
