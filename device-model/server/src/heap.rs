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
