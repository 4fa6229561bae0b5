// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Event queues: how the device tells the driver about completions and errors.

use super::limits::PAGE_BYTES;

/// The event queue that takes every event but `COMPLETION`.
pub const ASYNC_QUEUE: u8 = 0;
/// The base-2 logarithm of the entries in an event queue.
pub const LOG_ENTRIES: u8 = 9;
/// The entries in an event queue. They fill its first page.
pub const ENTRIES: u32 = 1 << LOG_ENTRIES;
/// The offset of the word in which the driver counts the events that it has taken.
pub const CONSUMER_OFFSET: usize = PAGE_BYTES;
/// The size of an event queue, which is contiguous on the bus.
pub const QUEUE_BYTES: usize = 2 * PAGE_BYTES;

codes! {
    /// What happened.
    enum EventKind: u8 {
        /// An armed CQ has a new entry.
        COMPLETION = 1,
        /// A CQ overran, and takes no more entries.
        CQ_ERROR = 2,
        /// A QP failed for a reason that no CQE can carry: a bad index or a failed CQ.
        QP_FATAL = 3,
        /// A QP failed on an invalid request from its peer.
        QP_INVALID_REQUEST = 4,
        /// A QP failed on a request that its rkey does not allow.
        QP_ACCESS_ERROR = 5,
        /// A QP in RTR took its first packet.
        QP_ESTABLISHED = 6,
        /// A QP in SQD has finished the messages that it had begun.
        SQ_DRAINED = 7,
        /// The device has had a fatal error, which the `FAULT` register names.
        DEVICE_FATAL = 8,
        /// An SRQ has fewer WQEs than its limit, which is now zero.
        SRQ_LIMIT = 9,
        /// An SRQ's count of receives was past its room, and it gives out no more WQEs.
        SRQ_ERROR = 10,
        /// A QP that uses an SRQ is in the error state, and has completed its last receive.
        LAST_WQE = 11,
        /// A port has become active.
        PORT_ACTIVE = 12,
        /// A port is no longer active.
        PORT_DOWN = 13,
        /// A port's LID or LMC has changed.
        LID_CHANGE = 14,
        /// A port's GID has changed.
        GID_CHANGE = 15,
        /// A port's P_Key table has changed.
        PKEY_CHANGE = 16,
        /// The path to a port's subnet manager has changed.
        SM_CHANGE = 17,
        /// The subnet manager asks a port's software to register with it again.
        REREGISTER = 18,
        /// A QP has moved to its alternate path.
        PATH_MIGRATED = 19,
        /// An armed QP's peer has moved, but not to the QP's alternate path.
        PATH_MIGRATION_ERROR = 20,
        /// A QP has an ODP page fault. `TAKE_FAULT` says for which page.
        PAGE_FAULT = 21,
        /// An RNIC has CM events, which `TAKE_CM_EVENT` gives until there are none.
        CM = 22,
    }
}

layout! {
    /// An entry of an event queue.
    struct Event[8] {
        /// The number of the CQ, QP, SRQ or port.
        object: u32,
        /// An `EventKind`.
        kind: EventKind,
        /// Zero.
        reserved: [u8; 2],
        /// 1 on the first pass through the queue, 0 on the second, and so on.
        phase: u8,
    }
}
