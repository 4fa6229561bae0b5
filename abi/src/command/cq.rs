// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about a CQ.

use super::super::{
    cqe::CqShape,
    ids::{CqNumber, UarIndex},
    memory::Translation,
};

layout! {
    /// Creates a completion queue.
    struct CreateCq[32] {
        /// The zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// The CQ's number.
        cq: CqNumber,
        /// The UAR that may arm the CQ.
        page: UarIndex,
        /// The base-2 logarithm of the entries, at most 22.
        shape: CqShape,
        /// The event queue for the CQ's `COMPLETION` events.
        event_queue: u8,
        /// Zero.
        reserved: [u8; 6],
    }

    /// Destroys a completion queue.
    struct DestroyCq[8] {
        /// The CQ's number.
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
        /// The CQ's number.
        cq: CqNumber,
        /// The entries that end the wait early. Zero means that none do.
        count: u16,
        /// The longest wait, in microseconds. Zero turns moderation off.
        period: u16,
    }
}
