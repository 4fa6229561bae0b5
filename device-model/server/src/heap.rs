//! Keeping the process small once it is idle.

#![allow(unsafe_code)]

/// glibc raises its thresholds to the largest block that has been freed. Every thread's arena would
/// then keep that much, after one request for the counters of many QPs.
pub(crate) fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    for threshold in [nix::libc::M_MMAP_THRESHOLD, nix::libc::M_TRIM_THRESHOLD] {
        // SAFETY: `mallopt` takes only numbers, and locks the allocator itself.
        unsafe { nix::libc::mallopt(threshold, 512 << 10) };
    }
}

/// Returns the free pages in the middle of the arenas, which the thresholds do not reach. One block
/// that is still in use would otherwise hold all that a guest's destroyed objects had below it.
pub(crate) fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes only a number, and locks the allocator itself.
    unsafe {
        nix::libc::malloc_trim(0)
    };
}
