// SPDX-License-Identifier: GPL-2.0 OR MIT

//! What the provider and the Linux driver add to the uverbs commands.
//!
//! A structure may grow at its end. The kernel refuses bytes that it does not know unless they are
//! zero, and zeroes the part of a response that it does not know.

use super::{
    cqe::CqShape,
    ids::{CqNumber, SrqNumber, UarIndex},
    qp::Path,
    srq::SrqShape,
    tags::TagShape,
    wqe::QpShape,
};

/// The driver's `uverbs_abi_ver`. It changes only if old providers would stop working.
pub const USER_ABI_VERSION: u32 = 2;

codes! {
    /// The pages that a user context can map, by their offset in pages.
    enum UserPage: usize {
        /// Opens a new UAR, and maps its status page read-only.
        STATUS = 0,
        /// The page of the `WAKE` register.
        WAKE = 1,
        /// UAR N, which the context must have opened, is at this offset plus N.
        DOORBELLS = 2,
        /// The page of the kick register. Mapping it fails if the HCA has none.
        KICK = 0xf_ffff,
        /// For the device memory with the handle N, a read-only page whose first word is its length is at this offset plus 2 N. The memory itself is at the next.
        DEVICE_MEMORY = 0x10_0000,
    }
}

layout! {
    /// The driver's answer to the extended `QUERY_DEVICE`.
    struct DeviceResponse[8] {
        /// The time by the clock that stamps CQEs, in nanoseconds.
        clock: u64,
    }

    /// The driver's answer to `CREATE_AH`.
    struct AhResponse[32] {
        /// The `Path` for the WQEs that use the AH.
        path: Path,
    }

    /// The provider's part of `CREATE_CQ`.
    struct CqRequest[16] {
        /// The buffer's address in the process, a multiple of 64.
        buffer: u64,
        /// The UAR that arms the CQ.
        page: UarIndex,
        /// The base-2 logarithm of its entries.
        shape: CqShape,
        /// Zero.
        reserved: [u8; 3],
    }

    /// The provider's part of `RESIZE_CQ`.
    struct CqResizeRequest[16] {
        /// The new buffer's address in the process, a multiple of 64.
        buffer: u64,
        /// The base-2 logarithm of its entries.
        shape: CqShape,
        /// Zero.
        reserved: [u8; 7],
    }

    /// The driver's answer to `CREATE_CQ`.
    struct CqResponse[8] {
        /// The number that arming doorbells carry.
        cq: CqNumber,
        /// Zero.
        reserved: u32,
    }

    /// The provider's part of `CREATE_QP`. An XRC target has none.
    struct QpRequest[24] {
        /// The buffer's address in the process, a multiple of 64.
        buffer: u64,
        /// The cookie for the send queue's CQEs.
        send_tag: u32,
        /// The cookie for the receive queue's CQEs.
        recv_tag: u32,
        /// A `QpShape`.
        shape: QpShape,
        /// The UAR that rings for the QP.
        page: UarIndex,
    }

    /// The provider's part of `CREATE_SRQ`, and of a `MODIFY_SRQ` that resizes.
    struct SrqRequest[32] {
        /// The buffer's address in the process, a multiple of 64.
        buffer: u64,
        /// For a new SRQ with a CQ of its own, the cookie for its CQEs.
        tag: u32,
        /// An `SrqShape`.
        shape: SrqShape,
        /// Zero.
        reserved: u16,
        /// A `TagShape`.
        tags: TagShape,
        /// With tag matching, the UAR that rings for the tag list.
        page: UarIndex,
        /// With tag matching, the cookie for CQEs about the tag list.
        list_tag: u32,
        /// Zero.
        reserved_end: u32,
    }

    /// The driver's answer to `CREATE_SRQ`.
    struct SrqResponse[8] {
        /// The number that doorbells carry.
        srq: SrqNumber,
        /// Zero.
        reserved: u32,
    }
}
