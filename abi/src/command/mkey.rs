// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Commands about MRs, MWs, ODP and device memory.

use super::super::{
    ids::{Mkey, PdNumber, QpNumber},
    memory::{Access, Translation, WindowType},
};

layout! {
    /// Registers an MR.
    struct CreateKey[48] {
        /// The MR's MTT, as a `Translation`.
        pages: Translation,
        /// The address by which WQEs and peers name the MR's first byte.
        address: u64,
        /// The length in bytes.
        length: u64,
        /// The MR's mkey, which is both its lkey and its rkey.
        key: Mkey,
        /// The PD.
        pd: PdNumber,
        /// `Access` bits.
        access: Access,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Changes an MR in one step, and keeps its mkey.
    struct ReplaceKey[48] {
        /// What the MR becomes, as a `CreateKey` with the mkey that it has.
        region: CreateKey,
    }

    /// Allocates an MW or a fast-registration MR.
    struct CreateWindow[16] {
        /// The first rkey.
        key: Mkey,
        /// The PD.
        pd: PdNumber,
        /// A `WindowType`.
        window_type: WindowType,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Destroys an MR or an MW.
    struct DestroyKey[8] {
        /// The mkey. Binds change an MW's low 8 bits, so those need not match.
        key: Mkey,
        /// Zero.
        reserved: u32,
    }

    /// Asks for a page fault.
    struct TakeFault[8] {
        /// Zero.
        reserved: u64,
    }

    /// A page that a QP waits for. Every field is zero if no page fault is left.
    struct PageFault[32] {
        /// The page's place in its MR's MTT.
        page: u64,
        /// The pages from there that the request is likely to need. Only the first must be mapped.
        pages: u32,
        /// The MR's mkey, also if the QP came through an MW.
        key: Mkey,
        /// The QP.
        qp: QpNumber,
        /// Tells this page fault from the QP's others.
        serial: u32,
        /// 1 if the device must write to the page, and otherwise 0.
        write: u8,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Lets the QP of a page fault try again.
    struct ResolveFault[16] {
        /// The page fault's QP.
        qp: QpNumber,
        /// The page fault's `serial`.
        serial: u32,
        /// 1 if the page cannot be mapped like that, which fails the request. Otherwise 0.
        refused: u8,
        /// Zero.
        reserved: [u8; 7],
    }

    /// Says that entries of an ODP MR's MTT have been cleared, or that a process has given up pages of a pinned MR.
    struct InvalidatePages[24] {
        /// The first page, in units of 4096 bytes from the page in which the MR's MTT or its pinned memory begins.
        page: u64,
        /// The pages.
        pages: u64,
        /// The MR's mkey. A pinned MR's counts only with `CHECK` in `Diagnostics`, and any other is ignored.
        key: Mkey,
        /// Zero.
        reserved: u32,
    }

    /// Clears device memory for its next owner.
    struct ClearMemory[8] {
        /// Where the part begins in device memory.
        offset: u32,
        /// The length in bytes.
        length: u32,
    }
}
