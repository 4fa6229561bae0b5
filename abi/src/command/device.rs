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

    /// The device's identity and limits.
    struct DeviceInfo[152] {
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
