//! Memory protection: what a key allows.

use vhca_abi::{
    command::CreateKey,
    ids::{Mkey, PdNumber, QpNumber},
    limits::{FIRST_MKEY, PAGE_BYTES},
    memory::{Access, Translation, WindowType},
    wqe::Sge,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::mtt::Buffer;
use crate::{icm::table::IcmContext, names::bit_names, observe::counters::Cache};

/// What three levels of tables reach with the smallest pages, wherever in a page a region begins.
pub(crate) const MAX_MR_BYTES: u64 = (1 << 39) - 4096;

/// A region or a window. A bound window has a copy of its region's buffer, so using it takes one
/// lookup. An unbound one has the length 0.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct MkeyContext {
    pub(crate) buffer: Buffer,
    /// Where `address` lies in the buffer.
    pub(crate) start: u64,
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) key: Mkey,
    pub(crate) pd: PdNumber,
    /// For a region, the windows that are bound to it.
    pub(crate) windows: u32,
    /// For a bound window, its region, and the QP that bound it.
    pub(crate) region: Mkey,
    pub(crate) qp: QpNumber,
    pub(crate) access: Access,
    /// Zero for a region.
    pub(crate) window_type: WindowType,
    pub(crate) reserved: u16,
}

/// What a range must pass.
#[derive(Clone, Copy)]
pub(crate) enum Check {
    Key,
    Domain,
    Rights,
    Window,
    Range,
}

/// The names of some rights.
pub(crate) fn access_names(access: Access) -> String {
    bit_names(Access::CODES, access.0)
}

impl MkeyContext {
    /// The region that `command` asks for, unless a value in it is wrong.
    pub(crate) fn region(command: &CreateKey, buffer: Buffer) -> Option<Self> {
        let &CreateKey { address, length, key, pd, access, .. } = command;
        let region = Self { buffer, address, length, key, pd, access, ..Self::new_zeroed() };
        let valid = buffer.pages.covers(length)
            && key.index() >= FIRST_MKEY
            && (length <= MAX_MR_BYTES
                || buffer.pages.paged != 0
                || buffer.pages == Translation::IDENTITY)
            && address.checked_add(length.saturating_sub(1)).is_some()
            && region.aligns_atomics()
            && Access::ALL.contains(access)
            && (!access.lets_peers_write() || access.contains(Access::LOCAL_WRITE));
        valid.then_some(region)
    }

    #[inline]
    pub(crate) fn is_region(&self) -> bool {
        self.window_type == WindowType::default()
    }

    /// The address under a paged region's key of the page at this place in its tables.
    pub(crate) fn address_of_page(&self, page: u64) -> u64 {
        let first = self.address.wrapping_sub(self.buffer.pages.offset.into());
        first.wrapping_add(page.wrapping_mul(PAGE_BYTES as u64))
    }

    /// Whether any atomic that it allows is aligned on the bus too.
    pub(crate) fn aligns_atomics(&self) -> bool {
        let on_bus = self.start.wrapping_add(self.buffer.pages.offset.into());
        !self.access.contains(Access::REMOTE_ATOMIC) || self.address % 8 == on_bus % 8
    }

    /// The offset in the buffer of a range, if it lies within this key's.
    #[inline]
    pub(crate) fn offset_of(&self, address: u64, length: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.address);
        (offset <= self.length && length <= self.length - offset)
            .then(|| self.start.wrapping_add(offset))
    }

    /// Checks a range that names this entry. Returns its offset in the buffer.
    #[inline(always)]
    pub(crate) fn admit(&self, ranges: SgList<'_>, sge: &Sge) -> Result<u64, Check> {
        if self.key != sge.key {
            Err(Check::Key)
        } else if self.pd != ranges.pd {
            Err(Check::Domain)
        } else if !self.access.contains(ranges.access) {
            Err(Check::Rights)
        } else if !(self.is_region() || self.window_serves(ranges.access, ranges.qp)) {
            Err(Check::Window)
        } else {
            self.offset_of(sge.address, sge.length.into()).ok_or(Check::Range)
        }
    }

    pub(crate) fn explain(&self, failed: Check, ranges: SgList<'_>, sge: &Sge) -> String {
        let key = sge.key.0;
        match failed {
            Check::Key => {
                format!("key {key:#x} is stale, since that entry is now {:#x}", self.key.0)
            }
            Check::Domain => {
                format!("key {key:#x} is of PD {}, and the queue of PD {}", self.pd.0, ranges.pd.0)
            }
            _ if !self.is_region() && self.length == 0 => {
                format!("key {key:#x} is not bound to any memory")
            }
            Check::Rights => format!(
                "key {key:#x} lacks {}; it has {}",
                access_names(ranges.access),
                access_names(self.access)
            ),
            Check::Window if ranges.access & Access::REMOTE == Access::NONE => {
                format!("key {key:#x} is a window's, and so is no local key")
            }
            Check::Window => format!("the window {key:#x} serves only QP {}", self.qp.0),
            Check::Range => format!(
                "{} bytes at {:#x} are not within key {key:#x}, which has {} bytes at {:#x}",
                sge.length, sge.address, self.length, self.address
            ),
        }
    }

    /// A window has no local key, and one of type 2 serves only one QP.
    #[cold]
    fn window_serves(&self, access: Access, qp: QpNumber) -> bool {
        self.window_type == WindowType::FAST
            || (access & Access::REMOTE != Access::NONE
                && (self.window_type == WindowType::ONE || self.qp == qp))
    }
}

impl IcmContext for MkeyContext {
    const ENTRIES: u32 = FIRST_MKEY + (1 << 20);
    const CACHE: Cache = Cache::Mkey;

    fn exists(&self) -> bool {
        self.key.0 != 0
    }

    fn is_sane(&self) -> bool {
        self.length == 0 || self.buffer.pages.covers(self.start.saturating_add(self.length))
    }
}

/// A list of ranges, and the rights under which a QP uses them.
#[derive(Clone, Copy)]
pub(crate) struct SgList<'a> {
    pub(crate) list: &'a [Sge],
    pub(crate) qp: QpNumber,
    pub(crate) pd: PdNumber,
    pub(crate) access: Access,
    /// Only the bytes that are used must lie in their region. Adapters treat a receive so, and
    /// perftest posts receives that run past the end of theirs.
    pub(crate) may_overhang: bool,
}
