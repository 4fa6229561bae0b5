// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands: what the driver asks of the device. Each is a type that names its reply.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    cqe::CqShape,
    ids::{
        CqNumber, DmaAddress, Lid, Mac, Mkey, PdNumber, QpNumber, SrqNumber, UarIndex, XrcDomain,
    },
    limits::{PAGE_BYTES, PKEYS},
    memory::{Access, Translation, WindowType},
    qp::{QpAttributes, QpMask, Transport},
    srq::{SrqMask, SrqShape},
    tags::TagShape,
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
    /// Takes `ProcessMad`: has a management agent answer a request, as if it came in on a port.
    PROCESS_MAD = 0x06: ProcessMad => (),
    /// Takes `SetGid`, on Ethernet.
    SET_GID = 0x07: SetGid => (),
    /// Takes `SetNetdev`, on Ethernet.
    SET_NETDEV = 0x08: SetNetdev => (),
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
    /// Takes `DestroyKey`, for a window, or a region to which none is bound.
    DESTROY_KEY = 0x41: DestroyKey => (),
    /// Takes `ReplaceKey`, for a region to which no window is bound.
    REPLACE_KEY = 0x42: ReplaceKey => (),
    /// Takes `CreateWindow`. The window begins unbound.
    CREATE_WINDOW = 0x43: CreateWindow => (),
    /// Takes `TakeFault`. Replies with the oldest `PageFault` that has not been taken.
    TAKE_FAULT = 0x44: TakeFault => PageFault,
    /// Takes `ResolveFault`. One whose QP has been reset or destroyed is ignored.
    RESOLVE_FAULT = 0x45: ResolveFault => (),
    /// Takes `InvalidatePages`. When it ends, the device has stopped using their old entries.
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
    /// Takes `CreateQp`. The QP begins in RESET.
    CREATE_QP = 0x60: CreateQp => (),
    /// Takes `ModifyQp`. It changes everything or nothing.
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
    /// Takes `ModifySrq`. It changes everything or nothing.
    MODIFY_SRQ = 0x71: ModifySrq => (),
    /// Takes `QuerySrq`. Replies with `SrqInfo`.
    QUERY_SRQ = 0x72: QuerySrq => SrqInfo,
    /// Takes `DestroySrq`, for an SRQ with which no QP was created.
    DESTROY_SRQ = 0x73: DestroySrq => (),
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
        /// The multicast table or that group is full, or 256 SRQs match tags already.
        FULL = 9,
        /// A fault rule has refused it. The bits below this one are the errno that the rule chose.
        ERRNO = 0x8000,
    }

    /// A table of contexts.
    enum ContextKind: u32 {
        /// QP contexts, by QP number.
        QP = 0,
        /// CQ contexts, by CQ number.
        CQ = 1,
        /// Key contexts, by key index.
        KEY = 2,
        /// SRQ contexts, by SRQ number.
        SRQ = 3,
    }

    /// What the ports are plugged into.
    enum LinkLayer: u8 {
        /// InfiniBand.
        INFINIBAND = 0,
        /// Ethernet, over which packets travel as RoCEv2.
        ETHERNET = 1,
    }

    /// A port's logical state. The values are InfiniBand's.
    enum PortState: u8 {
        /// It has no link.
        DOWN = 1,
        /// It carries only subnet management packets.
        INIT = 2,
        /// It also takes data, but sends none.
        ARMED = 3,
        /// It carries data.
        ACTIVE = 4,
    }
}

flags! {
    /// What a device may lack.
    enum Features: u8 {
        /// Atomics. Without them a WQE that asks for one fails, and a peer's request is invalid.
        ATOMICS = 1,
        /// SRQs, which XRC needs too. Without them `CREATE_SRQ` fails with `BAD_OPCODE`.
        SHARED_QUEUES = 2,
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
    struct DeviceInfo[152] {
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
        /// A `TableInfo` for SRQs.
        srqs: TableInfo,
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
        /// The most multicast groups.
        max_groups: u32,
        /// The most QPs in each.
        max_group_qps: u32,
        /// The node description, in two halves: UTF-8, padded with zeroes.
        description: [[u8; 32]; 2],
        /// The most READs and atomics that a QP's peer may have in progress.
        max_reads: u8,
        /// The ports.
        ports: u8,
        /// The `Features` that it has.
        features: Features,
        /// The `LinkLayer` of its ports.
        link_layer: LinkLayer,
        /// The most READs and atomics that a QP itself may have in progress.
        max_requested_reads: u8,
        /// The entries in each port's P_Key table, 1 to 32.
        pkeys: u8,
        /// The entries in each port's GID table. On InfiniBand only the first is filled.
        gids: u16,
    }

    /// Asks for a port's state and addresses.
    struct QueryPort[8] {
        /// The port, from 1.
        port: u32,
        /// Zero.
        reserved: u32,
    }

    /// A port's state and addresses.
    struct PortInfo[112] {
        /// On InfiniBand its only GID, in network order.
        gid: [u8; 16],
        /// The P_Key table.
        pkeys: [u16; PKEYS],
        /// The capability mask.
        capabilities: u32,
        /// The base LID.
        lid: Lid,
        /// The subnet manager's LID.
        sm_lid: Lid,
        /// The packets dropped for a wrong P_Key.
        pkey_violations: u16,
        /// The datagrams dropped for a wrong Q_Key.
        qkey_violations: u16,
        /// The port has 2 to this power LIDs.
        lmc: u8,
        /// The service level of the way to the subnet manager.
        sm_service_level: u8,
        /// The subnet's timeout, encoded as in `QpAttributes`.
        subnet_timeout: u8,
        /// The physical state, in InfiniBand's encoding.
        physical_state: u8,
        /// A `PortState`.
        state: PortState,
        /// The largest MTU, encoded as in `QpAttributes`.
        mtu: u8,
        /// The nominal link width, in InfiniBand's encoding.
        width: u8,
        /// The nominal lane speed, as in `enum ib_port_speed`.
        speed: u8,
        /// On Ethernet its permanent address, which its netdev has too.
        mac: Mac,
        /// Zero.
        reserved: [u8; 6],
    }

    /// Writes an entry of an Ethernet port's GID table. A reset empties the table.
    struct SetGid[24] {
        /// An IPv6 address, or an IPv4 address mapped to one. Zero empties the entry.
        gid: [u8; 16],
        /// The port, from 1.
        port: u32,
        /// The entry, below `gids`.
        index: u16,
        /// The id of its VLAN. From 4095 up, its frames have no tag.
        vlan: u16,
    }

    /// Tells an Ethernet port the state of its netdev. After a reset that counts as up, with the
    /// permanent address and the largest MTU.
    struct SetNetdev[16] {
        /// The port, from 1.
        port: u32,
        /// The unicast address with which the port sends and receives. Zero stands for the permanent one.
        mac: Mac,
        /// 1 if the netdev is up, and 0 if it is down or missing.
        up: u8,
        /// The largest MTU whose packets fit the netdev's frames, encoded as in `QpAttributes`.
        mtu: u8,
        /// Zero.
        reserved: u32,
    }

    /// Changes the capabilities that a port reports for software, such as IsSM.
    struct ModifyPort[16] {
        /// The port, from 1.
        port: u32,
        /// The bits of the capability mask to set.
        set: u32,
        /// The bits to clear.
        clear: u32,
        /// Zero.
        reserved: u32,
    }

    /// Hands a MAD to the device's agents. It fails if the MAD is not for them, or has a wrong M_Key.
    struct ProcessMad[16] {
        /// The 256 bytes of the request, which the response replaces.
        address: DmaAddress,
        /// The port, from 1.
        port: u32,
        /// Zero.
        reserved: u32,
    }

    /// Asks for the counters that say why traffic is slow or lost.
    struct QueryCounters[8] {
        /// Zero.
        reserved: u64,
    }

    /// Counts for the whole device, since power-on.
    struct DeviceCounters[128] {
        /// Lookups of contexts, translations and WQEs that needed a DMA read.
        cache_misses: u64,
        /// Doorbell pages woken.
        wakes: u64,
        /// Times that a requester waited in vain.
        timeouts: u64,
        /// Request packets sent again.
        resent_packets: u64,
        /// Request packets that had been received before.
        duplicate_requests: u64,
        /// Requests that came before their turn.
        out_of_sequence: u64,
        /// NAKs sent, other than RNR NAKs.
        naks_sent: u64,
        /// NAKs received, other than RNR NAKs.
        naks_received: u64,
        /// RNR NAKs sent.
        rnr_naks_sent: u64,
        /// RNR NAKs received.
        rnr_naks_received: u64,
        /// UC and UD messages that found no receive.
        no_receive: u64,
        /// CQEs with an error, other than a flush.
        failed_wqes: u64,
        /// CQEs that report a flush.
        flushed_wqes: u64,
        /// CQs that overran.
        cq_overruns: u64,
        /// Page faults reported.
        page_faults: u64,
        /// `INVALIDATE_PAGES` commands.
        page_invalidations: u64,
    }

    /// Makes a UD QP take a multicast group's packets.
    struct Attach[24] {
        /// The group's GID, in network order.
        gid: [u8; 16],
        /// The QP.
        qp: QpNumber,
        /// The group's LID, which Ethernet ignores.
        lid: Lid,
        /// Zero.
        reserved: u16,
    }

    /// Takes a QP out of a multicast group.
    struct Detach[24] {
        /// The `Attach` to undo.
        attachment: Attach,
    }

    /// Asks for the time.
    struct QueryClock[8] {
        /// Zero.
        reserved: u64,
    }

    /// The time by the clock that stamps CQEs.
    struct Clock[8] {
        /// Nanoseconds from a start that is the same for the whole fabric.
        nanoseconds: u64,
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
        page: UarIndex,
        /// Zero.
        reserved: u32,
    }

    /// Takes a doorbell page out of use.
    struct ClosePage[8] {
        /// The page.
        page: UarIndex,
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
        key: Mkey,
        /// Its protection domain.
        pd: PdNumber,
        /// `Access` bits.
        access: Access,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Changes a region in one step, and keeps its key.
    struct ReplaceKey[48] {
        /// What the region becomes, as a `CreateKey` with the key that it has.
        region: CreateKey,
    }

    /// Creates a memory window.
    struct CreateWindow[16] {
        /// Its first key.
        key: Mkey,
        /// Its protection domain.
        pd: PdNumber,
        /// A `WindowType`.
        window_type: WindowType,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Destroys a region or a window.
    struct DestroyKey[8] {
        /// Its key. Binds change a window's low 8 bits, so those need not match.
        key: Mkey,
        /// Zero.
        reserved: u32,
    }

    /// Asks for a page fault.
    struct TakeFault[8] {
        /// Zero.
        reserved: u64,
    }

    /// A page that a QP waits for. It is all zero if no fault is left.
    struct PageFault[32] {
        /// The page's place in its region's tables.
        page: u64,
        /// The pages from there that the request is likely to need. Only the first must be mapped.
        pages: u32,
        /// The region, also if the QP came through a window.
        key: Mkey,
        /// The QP.
        qp: QpNumber,
        /// Tells this fault from the QP's others.
        serial: u32,
        /// 1 if the device must write to the page, and otherwise 0.
        write: u8,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Lets the QP of a page fault try again.
    struct ResolveFault[16] {
        /// The fault's QP.
        qp: QpNumber,
        /// The fault's `serial`.
        serial: u32,
        /// 1 if the page cannot be mapped like that, which fails the request. Otherwise 0.
        refused: u8,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Says that entries of a paged region's tables have been cleared.
    struct InvalidatePages[24] {
        /// The first page's place in the tables.
        page: u64,
        /// The pages.
        pages: u64,
        /// The region. Any key that is no paged region's is ignored.
        key: Mkey,
        /// Zero.
        reserved: u32,
    }

    /// Clears device memory for its next owner.
    struct ClearMemory[8] {
        /// Where the part begins in device memory.
        offset: u32,
        /// Its length.
        length: u32,
    }

    /// Creates a completion queue.
    struct CreateCq[32] {
        /// Its zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// Its number.
        cq: CqNumber,
        /// The doorbell page that may arm it.
        page: UarIndex,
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

    /// Moves a completion queue to a new buffer.
    struct ResizeCq[24] {
        /// The zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// The CQ's number.
        cq: CqNumber,
        /// The base-2 logarithm of the new entries, at most 22.
        shape: CqShape,
        /// Zero.
        reserved: [u8; 3],
    }

    /// Makes a completion queue hold its events back.
    struct ModerateCq[8] {
        /// Its number.
        cq: CqNumber,
        /// The entries that end the wait early. Zero means that none do.
        count: u16,
        /// The longest wait, in microseconds. Zero turns moderation off.
        period: u16,
    }

    /// Creates a queue pair.
    struct CreateQp[64] {
        /// Its zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// Its number. Those below 4 are for QP0 and QP1 of each port, which are privileged and UD.
        qp: QpNumber,
        /// Its protection domain.
        pd: PdNumber,
        /// The doorbell page that may ring for it.
        page: UarIndex,
        /// The CQ of its send queue.
        send_cq: CqNumber,
        /// The CQ of its receive queue.
        recv_cq: CqNumber,
        /// What CQEs of its send queue carry as their tag.
        send_tag: u32,
        /// What CQEs of its receive queue carry as their tag.
        recv_tag: u32,
        /// The SRQ that an RC, UC or UD QP uses in place of its receive queue, or zero.
        srq: SrqNumber,
        /// The domain of an XRC target, and otherwise zero.
        xrc_domain: XrcDomain,
        /// A `QpShape`.
        shape: QpShape,
        /// A `Transport`.
        transport: Transport,
/// 1 if it may register memory by bus address, and otherwise 0.
privileged: u8,
/// Zero.
reserved: [u8; 6],
    }

    /// Changes a queue pair's state and attributes.
    struct ModifyQp[112] {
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

    /// Creates a shared receive queue.
    struct CreateSrq[56] {
        /// Its zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// Its number, at least 1.
        srq: SrqNumber,
        /// The protection domain of its scatter lists, and of XRC requests that name it.
        pd: PdNumber,
        /// Its XRC domain, or zero for an SRQ that QPs are created with.
        xrc_domain: XrcDomain,
        /// With XRC or tag matching, the CQ of its receives.
        cq: CqNumber,
        /// What their CQEs then carry as their tag.
        tag: u32,
        /// An `SrqShape`.
        shape: SrqShape,
        /// Zero.
        reserved: u16,
        /// A `TagShape`.
        tags: TagShape,
        /// With tag matching, the doorbell page that may ring for its list.
        page: UarIndex,
        /// With tag matching, what CQEs about its list and the tags' buffers carry as their tag.
        list_tag: u32,
        /// Zero.
        reserved_end: u32,
    }

    /// Resizes a shared receive queue, or sets its limit.
    struct ModifySrq[32] {
        /// The new buffer. It holds the count, and each waiting WQE at its old running index.
        pages: Translation,
        /// The SRQ's number.
        srq: SrqNumber,
        /// Raise `SRQ_LIMIT` once, when a receive leaves fewer WQEs than this.
        limit: u32,
        /// The new buffer's `SrqShape`.
        shape: SrqShape,
        /// `SrqMask` bits.
        mask: SrqMask,
        /// Zero.
        reserved: u32,
    }

    /// Asks about a shared receive queue.
    struct QuerySrq[8] {
        /// Its number.
        srq: SrqNumber,
        /// Zero.
        reserved: u32,
    }

    /// The state of a shared receive queue.
    struct SrqInfo[8] {
        /// Its limit, which is zero once the event has been raised.
        limit: u32,
        /// Its `SrqShape`.
        shape: SrqShape,
        /// Zero.
        reserved: u16,
    }

    /// Destroys a shared receive queue.
    struct DestroySrq[8] {
        /// Its number.
        srq: SrqNumber,
        /// Zero.
        reserved: u32,
    }
}

impl Status {
    /// The refusal that asks the driver to fail with `errno`.
    pub fn with_errno(errno: u8) -> Self {
        Self(Self::ERRNO.0 | u16::from(errno))
    }

    /// The errno that it asks for, if it does.
    pub fn errno(self) -> Option<u16> {
        self.0.checked_sub(Self::ERRNO.0)
    }
}

/// The offset of the command queue's entry with this running index.
pub fn entry_offset(index: u32) -> usize {
    (index % ENTRIES) as usize * ENTRY_BYTES
}
