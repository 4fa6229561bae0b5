//! The write-back of pages that a guest has mapped.
//!
//! Nodes share no memory. Each has its own copy of a mapped page and writes all of it back, which
//! would undo what others have written there since. So the server keeps a twin of each page as the
//! guest got it, and writes only the bytes that differ from that. If another writer has changed one
//! of those bytes too, an update has been lost. That is a conflict, and fails the run.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, RandomState},
};

const PAGE_BYTES: usize = 4096;
/// Beyond this limit only digests are kept, so any other writer's change to a dirty page is a conflict.
const MOST_TWIN_BYTES: usize = 256 << 20;

enum Twin {
    /// The page, less the zeroes at its end.
    Bytes(Box<[u8]>),
    Digest(u64),
}

#[derive(Default)]
struct WritableFile {
    handles: HashSet<u64>,
    /// The twins, by their pages' offsets.
    twins: HashMap<u64, Twin>,
}

#[derive(Default)]
pub(super) struct MappedPages {
    /// The files by node id. Linux rereads a file's pages at each `mmap`, so no other file needs twins.
    files: HashMap<u64, WritableFile>,
    twin_bytes: usize,
    hasher: RandomState,
}

fn without_end_zeroes(page: &[u8]) -> &[u8] {
    &page[..page.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}

fn page_offsets(first: u64) -> impl Iterator<Item = u64> {
    (first..=u64::MAX).step_by(PAGE_BYTES)
}

impl Twin {
    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Digest(_) => 0,
        }
    }
}

impl MappedPages {
    /// Notes a handle through which the guest could map `inode` for writing.
    pub(super) fn open(&mut self, inode: u64, handle: u64) {
        self.files.entry(inode).or_default().handles.insert(handle);
    }

    pub(super) fn close(&mut self, inode: u64, handle: u64) {
        let Some(file) = self.files.get_mut(&inode) else { return };
        if file.handles.remove(&handle) && file.handles.is_empty() {
            self.forget(inode);
            self.files.remove(&inode);
        }
    }

    /// Drops the twins of a file that the guest truncates, since it zeroes its own pages too.
    pub(super) fn forget(&mut self, inode: u64) {
        let twins = self.files.get_mut(&inode).map(|file| std::mem::take(&mut file.twins));
        self.twin_bytes -= twins.iter().flat_map(HashMap::values).map(Twin::len).sum::<usize>();
    }

    /// Notes that the guest's pages from `offset` now hold `data`.
    pub(super) fn remember(&mut self, inode: u64, offset: u64, data: &[u8]) {
        let Some(file) = self.files.get_mut(&inode) else { return };
        for (offset, page) in page_offsets(offset).zip(data.chunks(PAGE_BYTES)) {
            let page = without_end_zeroes(page);
            let twin = if self.twin_bytes < MOST_TWIN_BYTES {
                Twin::Bytes(page.into())
            } else {
                Twin::Digest(self.hasher.hash_one(page))
            };
            self.twin_bytes += twin.len();
            self.twin_bytes -= file.twins.insert(offset, twin).as_ref().map_or(0, Twin::len);
        }
    }

    /// Applies the guest's changes in `dirty` to `stored`, which is what the file holds at `offset`.
    /// Returns the offset of the first conflict, if there is one.
    pub(super) fn merge(
        &mut self,
        inode: u64,
        offset: u64,
        dirty: &[u8],
        stored: &mut [u8],
    ) -> Option<u64> {
        let mut conflict = None;
        let pages = dirty.chunks(PAGE_BYTES).zip(stored.chunks_mut(PAGE_BYTES));
        for (start, (dirty, stored)) in page_offsets(offset).zip(pages) {
            match self.files.get(&inode).and_then(|file| file.twins.get(&start)) {
                Some(Twin::Bytes(twin)) => {
                    for (index, (&new, stored)) in dirty.iter().zip(stored).enumerate() {
                        let old = twin.get(index).copied().unwrap_or(0);
                        if new != old && std::mem::replace(stored, new) != old {
                            conflict = conflict.or(start.checked_add(index as u64));
                        }
                    }
                }
                twin => {
                    let digest = || self.hasher.hash_one(without_end_zeroes(stored));
                    if matches!(twin, Some(&Twin::Digest(old)) if old != digest()) {
                        conflict = conflict.or(Some(start));
                    }
                    stored.copy_from_slice(dirty);
                }
            }
        }
        self.remember(inode, offset, dirty);
        conflict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_budget_any_other_change_to_a_page_is_a_conflict() {
        let mut pages = MappedPages { twin_bytes: MOST_TWIN_BYTES, ..Default::default() };
        pages.open(1, 1);
        pages.remember(1, 4096, b"ab");
        assert_eq!(pages.merge(1, 4096, b"Ab", &mut { *b"ab" }), None);
        assert_eq!(pages.merge(1, 4096, b"xb", &mut { *b"AB" }), Some(4096));
    }
}
