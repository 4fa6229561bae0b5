// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about the whole device: its limits, counters, clock, ICM, event queues and UARs.

use super::super::{
    ids::{DmaAddress, UarIndex},
    qp::LinkLayer,
};

codes! {
    /// A table of contexts.
    enum ContextKind: u32 {
        /// QP contexts, by QP number.
        QP = 0,
        /// CQ contexts, by CQ number.
        CQ = 1,
        /// Mkey contexts, by mkey index.
        KEY = 2,
        /// SRQ contexts, by SRQ number.
        SRQ = 3,
    }

    /// Whose rules the device, and the software on it, follow where adapters differ.
    enum Behaviour: u8 {
        /// Those of this manual.
        STRICT = 0,
        /// Those of a ConnectX-5 or later, which lets some mistakes pass.
        CONNECTX = 1,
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

flags! {
    /// Versions of RoCE.
    enum RoceVersions: u8 {
        /// RoCEv1: a GRH within Ethernet.
        V1 = 1,
        /// RoCEv2: UDP within IP.
        V2 = 2,
    }
}

layout! {
    /// Asks for the device's identity and limits.
    struct QueryDevice[8] {
        /// Zero.
        reserved: u64,
    }

    /// The size of a context table.
    struct TableInfo[8] {
        /// One more than the highest number.
        entries: u32,
        /// Object N has its context in ICM chunk N divided by this.
        entries_per_chunk: u32,
    }

    /// The card that the device says it is. Texts are ASCII, padded with zeroes.
    struct Identity[64] {
        /// The firmware's version: the major number from bit 32, the minor from bit 16, and the patch.
        firmware: u64,
        /// The vendor's id.
        vendor: u32,
        /// The part's id.
        part: u16,
        /// The hardware's revision.
        revision: u8,
        /// The `RoceVersions` for which an Ethernet port's GID table has entries.
        roce: RoceVersions,
        /// The device's name, up to its number.
        name: [u8; 16],
        /// The type of the adapter.
        hca_type: [u8; 16],
        /// The board's id.
        board: [u8; 16],
    }

    /// The device's identity and limits.
    struct DeviceInfo[224] {
        /// The node GUID.
        guid: u64,
        /// The longest MR.
        max_region_bytes: u64,
        /// A `TableInfo` for QPs.
        qps: TableInfo,
        /// A `TableInfo` for CQs.
        cqs: TableInfo,
        /// A `TableInfo` for mkeys.
        keys: TableInfo,
        /// A `TableInfo` for SRQs.
        srqs: TableInfo,
        /// The UARs.
        doorbell_pages: u32,
        /// The most WQEs in a work queue.
        max_queue_wqes: u32,
        /// The most entries in a CQ.
        max_cq_entries: u32,
        /// The most SGEs in a WQE.
        max_sge: u32,
        /// The most inline bytes.
        max_inline: u32,
        /// The longest message.
        max_message_bytes: u32,
        /// The most multicast groups.
        max_groups: u32,
        /// The most QPs in a multicast group.
        max_group_qps: u32,
        /// The node description, in two halves: UTF-8, padded with zeroes.
        description: [[u8; 32]; 2],
        /// The most READs and atomics that a QP's peer may have in progress.
        max_reads: u8,
        /// The ports.
        ports: u8,
        /// The device's `Features`.
        features: Features,
        /// The `LinkLayer` of the ports.
        link_layer: LinkLayer,
        /// The most READs and atomics that a QP itself may have in progress.
        max_requested_reads: u8,
        /// The entries in each port's P_Key table, 1 to 32.
        pkeys: u8,
        /// The entries in each port's GID table. On InfiniBand only the first is filled.
        gids: u16,
        /// An `Identity`.
        identity: Identity,
        /// A `Behaviour`.
        behaviour: Behaviour,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Asks for the counters that say why traffic is slow or lost.
    struct QueryCounters[8] {
        /// Zero.
        reserved: u64,
    }

    /// Counts for the whole device, since power-on.
    struct DeviceCounters[128] {
        /// Lookups of contexts, MTT entries and WQEs that needed a DMA read.
        cache_misses: u64,
        /// UARs woken.
        wakes: u64,
        /// ACK timeouts.
        timeouts: u64,
        /// Request packets sent again.
        resent_packets: u64,
        /// Request packets that had been received before.
        duplicate_requests: u64,
        /// Requests that came ahead of the expected PSN.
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

    /// Asks for the counters that a ConnectX has.
    struct QueryQueueCounters[8] {
        /// Zero.
        reserved: u64,
    }

    /// Counts for the whole device since power-on, with the names and the meanings that mlx5 gives them.
    struct QueueCounters[160] {
        /// RDMA WRITEs executed.
        rx_write_requests: u64,
        /// RDMA READs executed.
        rx_read_requests: u64,
        /// Atomics executed.
        rx_atomic_requests: u64,
        /// Packets that found no receive.
        out_of_buffer: u64,
        /// Request packets that had been received before.
        duplicate_request: u64,
        /// RNR NAKs received.
        rnr_nak_retry_err: u64,
        /// NAKs received for a PSN sequence error.
        packet_seq_err: u64,
        /// Responses that showed an earlier one to be lost, and began a retry.
        implied_nak_seq_err: u64,
        /// ACK timeouts.
        local_ack_timeout_err: u64,
        /// Receives that were too short.
        resp_local_length_error: u64,
        /// CQEs of receives with an error, which may be a flush.
        resp_cqe_error: u64,
        /// CQEs of sends with an error, which may be a flush.
        req_cqe_error: u64,
        /// Sends that the responder found invalid.
        req_remote_invalid_request: u64,
        /// Sends whose rkey the responder refused.
        req_remote_access_errors: u64,
        /// Requests whose rkey this device refused.
        resp_remote_access_errors: u64,
        /// Receives flushed.
        resp_cqe_flush_error: u64,
        /// Sends flushed.
        req_cqe_flush_error: u64,
        /// Sends that ran out of retries.
        req_transport_retries_exceeded: u64,
        /// Sends that ran out of RNR retries.
        req_rnr_retries_exceeded: u64,
        /// Packets received with a wrong CRC.
        rx_icrc_encapsulated: u64,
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

    /// Maps a chunk of ICM: 32 KiB in which the device keeps contexts.
    struct LendChunk[16] {
        /// A `ContextKind`.
        table: ContextKind,
        /// The chunk's place in that table.
        chunk: u32,
        /// The memory, a multiple of 4096.
        address: DmaAddress,
    }

    /// Unmaps a chunk of ICM.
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

    /// Opens a UAR.
    struct OpenPage[16] {
        /// The UAR's status page, a multiple of 4096.
        status: DmaAddress,
        /// The UAR.
        page: UarIndex,
        /// Zero.
        reserved: u32,
    }

    /// Closes a UAR.
    struct ClosePage[8] {
        /// The UAR.
        page: UarIndex,
        /// Zero.
        reserved: u32,
    }
}
