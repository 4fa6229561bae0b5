// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about MRs, MWs, ODP and device memory.

use super::super::{
    ids::{Mkey, PdNumber, QpNumber},
    memory::{Access, Translation, WindowType},
};

layout! {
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
}
