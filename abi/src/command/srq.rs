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
        /// The zeroed buffer, as a `Translation` whose offset is a multiple of 64.
        pages: Translation,
        /// The SRQ's number, at least 1.
        srq: SrqNumber,
        /// The PD of the SRQ's scatter lists, and of XRC requests that name it.
        pd: PdNumber,
        /// The XRC domain, or zero for an SRQ that QPs are created with.
        xrc_domain: XrcDomain,
        /// With XRC or tag matching, the CQ of the SRQ's receives.
        cq: CqNumber,
        /// The cookie that those receives' CQEs carry in `tag`.
        tag: u32,
        /// An `SrqShape`.
        shape: SrqShape,
        /// Zero.
        reserved: u16,
        /// A `TagShape`.
        tags: TagShape,
        /// With tag matching, the UAR that may ring for the tag list.
        page: UarIndex,
        /// With tag matching, the cookie of the CQEs about the tag list and the tags' buffers.
        list_tag: u32,
        /// Zero.
        reserved_end: u32,
    }

    /// Resizes a shared receive queue, or sets its limit.
    struct ModifySrq[32] {
        /// The new buffer, which holds the count, and each waiting WQE at its old running index.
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
        /// The SRQ's number.
        srq: SrqNumber,
        /// Zero.
        reserved: u32,
    }

    /// The state of a shared receive queue.
    struct SrqInfo[8] {
        /// The limit, which is zero once the event has been raised.
        limit: u32,
        /// The `SrqShape`.
        shape: SrqShape,
        /// Zero.
        reserved: u16,
    }

    /// Destroys a shared receive queue.
    struct DestroySrq[8] {
        /// The SRQ's number.
        srq: SrqNumber,
        /// Zero.
        reserved: u32,
    }
}
