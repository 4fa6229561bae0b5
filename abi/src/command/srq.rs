// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about an SRQ.

use super::super::{
    ids::{CqNumber, PdNumber, SrqNumber, UarIndex, XrcDomain},
    memory::Translation,
    srq::{SrqMask, SrqShape},
    tags::TagShape,
};

layout! {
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
