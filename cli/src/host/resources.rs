//! Cores, memory and disk space, checked before the work that needs them.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The memory that new processes can have, within the limits of this process's cgroup.
pub(crate) fn available_memory() -> Result<ByteSize> {
    let meminfo = fs::read_to_string("/proc/meminfo").context("cannot read /proc/meminfo")?;
    let kib = |name| {
        meminfo.lines().find_map(|line| {
            line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok()
        })
    };
    let free = kib("MemAvailable:").context("/proc/meminfo has no MemAvailable")?
        + kib("SwapFree:").unwrap_or(0);

    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = Path::new("/sys/fs/cgroup")
        .join(cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
    let limits = own
        .ancestors()
        .filter_map(|group| fs::read_to_string(group.join("memory.max")).ok()?.trim().parse().ok());
    Ok(ByteSize(limits.fold(free * 1024, u64::min)))
}

pub(crate) fn require_memory(nodes: u8, mib_each: u64) -> Result<()> {
    let each = ByteSize(mib_each.saturating_mul(1 << 20));
    let available = available_memory()?;
    ensure!(
        each.0.saturating_mul(nodes.into()) <= available.0,
        "too little memory: {nodes} x {each} is more than the {available} available; lower --memory or --nodes"
    );
    Ok(())
}

/// The free space where `folder` is, or would be.
pub(crate) fn available_disk(folder: &Path) -> Result<ByteSize> {
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
    let disk = rustix::fs::statvfs(existing)
        .with_context(|| format!("cannot look at {}", existing.display()))?;
    Ok(ByteSize(disk.f_bavail.saturating_mul(disk.f_frsize)))
}

pub(crate) fn require_disk(folder: &Path, needed: ByteSize) -> Result<()> {
    let available = available_disk(folder)?;
    ensure!(
        needed <= available,
        "too little disk space: set-up needs {needed} in {}, which has {available}; VHCA_CACHE chooses another folder",
        folder.display()
    );
    Ok(())
}
