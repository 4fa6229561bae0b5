//! The context of an MR or an MW. Its mkey is its rkey and, but for `--adversarial`, its lkey.

use std::ops::Range;

use vhca_abi::{
    annotation::LKEY_BIT,
    command::CreateKey,
    ids::{Mkey, PdNumber, QpNumber},
    limits::{FIRST_MKEY, PAGE_BYTES},
    memory::{Access, Translation, WindowType},
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::mtt::Buffer;
use crate::{icm::IcmContext, observe::Cache};

/// What three MTT levels reach with the smallest pages, wherever in a page the MR begins.
pub(crate) const MAX_MR_BYTES: u64 = (1 << 39) - 4096;

/// An MR or an MW, as it lies in ICM.
///
/// A bound MW has a copy of its MR's buffer, so an access through it takes one lookup.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct MkeyContext {
    /// The memory behind the mkey.
    pub buffer: Buffer,
    /// Where `address` lies in the buffer.
    pub(super) start: u64,
    /// The first virtual address (IOVA).
    pub address: u64,
    /// The length. It is zero for an unbound MW, and for an invalidated fast-registration MR.
    pub length: u64,
    /// The current mkey. A bind or a fast registration changes its low byte.
    pub mkey: Mkey,
    /// The protection domain.
    pub pd: PdNumber,
    /// For an MR, the number of MWs that are bound to it.
    pub bound_mws: u32,
    /// For a bound MW, its MR.
    pub mr: Mkey,
    /// For a bound MW, the QP that bound it.
    pub(super) qp: QpNumber,
    /// The access rights.
    pub access: Access,
    /// Zero for an MR that a command has registered.
    pub window_type: WindowType,
    /// What sends every access to the slow path: [`SEPARATE_LKEY`] and [`WATCHED`].
    pub(super) marks: u8,
    pub(super) reserved: u8,
}

/// The MR's lkey is `mkey` with [`LKEY_BIT`] inverted.
const SEPARATE_LKEY: u8 = 1;
/// The MR's process has given up some of its pages, so each access is reported.
const WATCHED: u8 = 2;

impl MkeyContext {
    /// Returns the MR that `command` asks for, unless a value in the command is wrong.
    pub(crate) fn new_mr(command: &CreateKey, buffer: Buffer) -> Option<Self> {
        let &CreateKey { address, length, key: mkey, pd, access, .. } = command;
        let mr = Self { buffer, address, length, mkey, pd, access, ..Self::new_zeroed() };
        let valid = buffer.pages.covers(length)
            && mkey.index() >= FIRST_MKEY
            && (length <= MAX_MR_BYTES || mr.is_odp() || buffer.pages == Translation::IDENTITY)
            && address.checked_add(length.saturating_sub(1)).is_some()
            && mr.aligns_atomics()
            && Access::ALL.contains(access)
            && (!access.lets_peers_write() || access.contains(Access::LOCAL_WRITE));
        valid.then_some(mr)
    }

    /// Returns whether this is an MR that a command has registered, and so no WQE can change.
    #[inline]
    pub(crate) fn is_plain_mr(&self) -> bool {
        self.window_type == WindowType::default()
    }

    /// Returns the mkey by which SGEs name the memory.
    pub fn lkey(&self) -> Mkey {
        Mkey(self.mkey.0 ^ if self.marks & SEPARATE_LKEY == 0 { 0 } else { LKEY_BIT })
    }

    pub(crate) fn separate_lkey(&mut self) {
        self.marks |= SEPARATE_LKEY;
    }

    /// Becomes the MR `new`, and keeps its lkey.
    pub(crate) fn replace_with(&mut self, new: Self) {
        *self = Self { marks: self.marks & SEPARATE_LKEY, ..new };
    }

    /// Has every access reported from now on. Returns the addresses of the MR's 4096-byte `pages`.
    pub(crate) fn watch(&mut self, pages: Range<u64>) -> Range<u64> {
        self.marks |= WATCHED;
        let before = u64::from(self.buffer.pages.offset) % PAGE_BYTES as u64;
        let address = |page: u64| {
            let offset = page.saturating_mul(PAGE_BYTES as u64).saturating_sub(before);
            self.address.saturating_add(offset.min(self.length))
        };
        address(pages.start)..address(pages.end)
    }

    pub(super) fn is_watched(&self) -> bool {
        self.marks & WATCHED != 0
    }

    /// Returns whether the memory is paged on demand.
    pub fn is_odp(&self) -> bool {
        self.buffer.pages.paged != 0
    }

    /// Returns the virtual address of the page at this index of an ODP MR's MTT.
    pub(crate) fn address_of_page(&self, page: u64) -> u64 {
        let first = self.address.wrapping_sub(self.buffer.pages.offset.into());
        first.wrapping_add(page.wrapping_mul(PAGE_BYTES as u64))
    }

    /// Returns whether every aligned atomic that the mkey allows is aligned on the bus too.
    pub(super) fn aligns_atomics(&self) -> bool {
        let on_bus = self.start.wrapping_add(self.buffer.pages.offset.into());
        !self.access.contains(Access::REMOTE_ATOMIC) || self.address % 8 == on_bus % 8
    }

    /// Returns the offset of a range in the buffer, if the range is within the mkey's bounds.
    #[inline]
    pub(super) fn offset_of(&self, address: u64, length: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.address);
        (offset <= self.length && length <= self.length - offset)
            .then(|| self.start.wrapping_add(offset))
    }
}

impl IcmContext for MkeyContext {
    const ENTRIES: u32 = FIRST_MKEY + (1 << 20);
    const CACHE: Cache = Cache::Mkey;

    fn exists(&self) -> bool {
        self.mkey.0 != 0
    }

    fn is_sane(&self) -> bool {
        self.length == 0 || self.buffer.pages.covers(self.start.saturating_add(self.length))
    }
}
