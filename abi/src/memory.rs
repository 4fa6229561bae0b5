// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Access rights, and the MTT: the tree that describes a buffer's pages to the device.

use super::{
    ids::DmaAddress,
    limits::PAGE_BYTES,
    pci::{DEVICE_MEMORY, DEVICE_MEMORY_BYTES},
    words::Words,
};

/// The bits of a page number that each level of an MTT resolves.
pub const MTT_SHIFT: u32 = 9;
/// The addresses in one page of an MTT.
pub const MTT_ENTRIES: usize = PAGE_BYTES / 8;
/// The most levels of an MTT.
pub const MAX_LEVELS: u8 = 3;
/// The most levels of the MTT of an ODP MR, which can be a whole address space.
pub const MAX_ODP_LEVELS: u8 = 4;
/// The bytes that the deepest MTT of an ODP MR reaches.
pub const MAX_ODP_BYTES: u64 = (PAGE_BYTES as u64) << (MAX_ODP_LEVELS as u32 * MTT_SHIFT);
/// The base-2 logarithms of the page sizes that an MTT can use.
pub const PAGE_SHIFTS: core::ops::RangeInclusive<u8> = 12..=30;

flags! {
    /// What an mkey or a QP allows. Local reading is always allowed.
    enum Access: u8 {
        /// Receives, and the results of READs and atomics, may land here.
        LOCAL_WRITE = 1,
        /// Peers may WRITE. An MR needs `LOCAL_WRITE` as well.
        REMOTE_WRITE = 2,
        /// Peers may READ.
        REMOTE_READ = 4,
        /// Peers may use atomics. An MR needs `LOCAL_WRITE` as well.
        REMOTE_ATOMIC = 8,
        /// MWs may be bound to the MR.
        BIND = 16,
        /// Peers may FLUSH, so that what they have written is visible.
        FLUSH = 32,
    }
}

flags! {
    /// The low bits of an entry in the last level of an ODP MR's MTT.
    enum PageRights: u64 {
        /// The page is present, and the device may read it.
        READ = 1,
        /// The device may also write to it.
        WRITE = 2,
    }
}

codes! {
    /// The type of an MW. The first two values are those of `enum ibv_mw_type`.
    enum WindowType: u8 {
        /// An MW that serves every QP of its PD. Each bind replaces the last.
        ONE = 1,
        /// An MW that serves the QP that bound it, and must be invalidated before the next bind.
        TWO = 2,
        /// A fast-registration MR, which has the pages of a `REGISTER` WQE until it is invalidated.
        FAST = 3,
    }
}

impl Access {
    /// The rights that an MW can grant.
    pub const REMOTE: Self =
        Self(Self::REMOTE_WRITE.0 | Self::REMOTE_READ.0 | Self::REMOTE_ATOMIC.0);

    /// Whether these rights let a peer change memory.
    pub const fn lets_peers_write(self) -> bool {
        self.contains(Self::REMOTE_WRITE) || self.contains(Self::REMOTE_ATOMIC)
    }
}

layout! {
    /// An MTT: where a buffer's pages are.
    struct Translation[16] {
        /// The top page of the MTT or, with no levels, the only page.
        root: DmaAddress,
        /// Where the buffer begins in its first page.
        offset: u32,
        /// The base-2 logarithm of the page size, 12 to 30. With 63 and all else zero, an offset is a bus address.
        page_shift: u8,
        /// The levels of the MTT, 0 to 3. With ODP, 1 to 4.
        levels: u8,
        /// 1 for an ODP MR, and otherwise 0. An ODP MR's pages have 4096 bytes, and its `offset` may pass the first.
        paged: u8,
        /// Zero.
        reserved: u8,
    }
}

/// A page of memory that can be part of an MTT.
pub trait MttPage: Words {
    /// Where the device finds the page.
    fn address(&self) -> DmaAddress;
}

impl Translation {
    /// All of memory, as one page: an offset is a bus address.
    pub const IDENTITY: Self = Self {
        root: DmaAddress(0),
        offset: 0,
        page_shift: 63,
        levels: 0,
        paged: 0,
        reserved: 0,
    };
    /// The length of [`Translation::IDENTITY`].
    pub const IDENTITY_BYTES: u64 = 1 << 63;

    /// Device memory from `offset`.
    pub fn on_device(offset: u32) -> Self {
        Self {
            root: DEVICE_MEMORY,
            offset,
            page_shift: DEVICE_MEMORY_BYTES.ilog2() as u8,
            ..Self::default()
        }
    }

    /// The lowest tree under `root` for an ODP MR of `length` bytes from `offset`.
    pub fn odp(root: DmaAddress, offset: u32, length: u64) -> Option<Self> {
        let with = |levels| Self {
            root,
            offset,
            page_shift: *PAGE_SHIFTS.start(),
            levels,
            paged: 1,
            reserved: 0,
        };
        (1..=MAX_ODP_LEVELS)
            .map(with)
            .find(|tree| tree.covers(length))
    }

    /// How many MTT pages [`Translation::build`] needs for `pages` pages.
    pub fn mtt_pages_for(pages: usize) -> usize {
        let mut entries = pages;
        let mut mtt_pages = 0;
        while entries > 1 {
            entries = entries.div_ceil(MTT_ENTRIES);
            mtt_pages += entries;
        }
        mtt_pages
    }

    /// Builds an MTT over `count` pages in `mtt_pages`. Returns `None` if either are too few.
    pub fn build<T: MttPage>(
        mut pages: impl Iterator<Item = DmaAddress>,
        count: usize,
        page_shift: u8,
        offset: u32,
        mtt_pages: &[T],
    ) -> Option<Self> {
        let mut tree = Self {
            offset,
            page_shift,
            ..Self::default()
        };
        if count <= 1 {
            tree.root = pages.next()?;
            return Some(tree);
        }
        let (mut level, mut spare) = fill_level(mtt_pages, count, pages)?;
        tree.levels = 1;
        while level.len() > 1 {
            (level, spare) = fill_level(spare, level.len(), level.iter().map(T::address))?;
            tree.levels += 1;
        }
        tree.root = level.first()?.address();
        Some(tree)
    }

    /// Whether the fields are in range and the tree has room for a buffer of `length` bytes.
    pub fn covers(&self, length: u64) -> bool {
        let is_in_range = match self.paged {
            0 => PAGE_SHIFTS.contains(&self.page_shift) && self.levels <= MAX_LEVELS,
            1 => {
                self.page_shift == *PAGE_SHIFTS.start()
                    && (1..=MAX_ODP_LEVELS).contains(&self.levels)
            }
            _ => false,
        };
        if !is_in_range {
            return *self == Self::IDENTITY && length <= Self::IDENTITY_BYTES;
        }
        let offset = u64::from(self.offset);
        let page = 1u64 << self.page_shift;
        let reach = page << (u32::from(self.levels) * MTT_SHIFT);
        let root_alignment = if self.levels == 0 {
            page
        } else {
            PAGE_BYTES as u64
        };
        self.reserved == 0
            && self.root.0 % root_alignment == 0
            && offset < if self.paged == 0 { page } else { reach }
            && length <= reach - offset
    }
}

/// Stores `count` addresses in the first of `mtt_pages`. Returns the pages used, and the rest.
fn fill_level<T: MttPage>(
    mtt_pages: &[T],
    count: usize,
    mut addresses: impl Iterator<Item = DmaAddress>,
) -> Option<(&[T], &[T])> {
    let (level, spare) = mtt_pages.split_at_checked(count.div_ceil(MTT_ENTRIES))?;
    for entry in 0..count {
        level
            .get(entry / MTT_ENTRIES)?
            .store(entry % MTT_ENTRIES, addresses.next()?.0);
    }
    Some((level, spare))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_level_adds_its_tables() {
        let counts = [1, 2, 512, 513, 512 * 512, 512 * 512 + 1].map(Translation::mtt_pages_for);
        assert_eq!(counts, [0, 1, 1, 3, 513, 516]);
    }

    #[test]
    fn a_tree_covers_its_reach_less_its_offset() {
        let tree = Translation {
            offset: 8,
            page_shift: 12,
            levels: 1,
            ..Default::default()
        };
        assert!(tree.covers(512 * 4096 - 8));
        assert!(!tree.covers(512 * 4096 - 7));
        assert!(!Translation {
            offset: 4096,
            ..tree
        }
        .covers(1));
        assert!(!Translation {
            page_shift: 200,
            ..tree
        }
        .covers(1));
        assert!(!Translation { levels: 4, ..tree }.covers(1));
        assert!(!Translation {
            root: DmaAddress(8),
            ..tree
        }
        .covers(1));
    }
}
