//! Why the kernel refuses to register memory.

use std::{ffi::c_int, fs, ops::Range};

use vhca_abi::limits::PAGE_BYTES;

use super::names::{bits, ACCESS};
use crate::sys::{
    device::Device,
    ffi::{c, Errno},
};

const REMOTE_WRITES: u32 = c::IBV_ACCESS_REMOTE_WRITE | c::IBV_ACCESS_REMOTE_ATOMIC;
const WRITES: u32 = REMOTE_WRITES | c::IBV_ACCESS_LOCAL_WRITE | c::IBV_ACCESS_MW_BIND;
/// `IBV_ACCESS_FLUSH_GLOBAL`, which not every release of rdma-core names.
const FLUSH_GLOBAL: u32 = 1 << 8;
/// The range of hints that the kernel ignores if it does not know them.
const OPTIONAL: u32 = (1 << 30) - (1 << 20);

/// The arguments of a registration.
#[derive(Clone, Copy)]
pub(crate) struct Registration {
    pub(crate) address: u64,
    pub(crate) length: u64,
    pub(crate) iova: u64,
    pub(crate) access: u32,
}

pub(crate) fn access(flags: u32) -> Option<String> {
    let unknown = flags & !ACCESS.iter().fold(OPTIONAL | FLUSH_GLOBAL, |all, known| all | known.0);
    if flags & REMOTE_WRITES != 0 && flags & c::IBV_ACCESS_LOCAL_WRITE == 0 {
        let rights = bits(ACCESS, flags & REMOTE_WRITES);
        return Some(format!("access has {rights}, which needs IBV_ACCESS_LOCAL_WRITE too"));
    }
    (unknown != 0).then(|| format!("access has the bits {unknown:#x}, which the device lacks"))
}

pub(crate) fn registration(
    device: Device<'_>,
    wanted: Registration,
    errno: Errno,
) -> Option<String> {
    let Registration { address, length, iova, access: flags } = wanted;
    let longest = device.limits()?.orig_attr.max_mr_size;
    let is_odp = flags & c::IBV_ACCESS_ON_DEMAND != 0;
    let [offset, iova_offset] = [address, iova].map(|it| it % PAGE_BYTES as u64);
    if offset != iova_offset {
        return Some(format!(
            "iova lies at {iova_offset:#x} in its page, and must lie at {offset:#x} as addr does"
        ));
    }
    access(flags).or_else(|| match errno {
        Errno::INVALID if length == 0 || (length > longest && !is_odp) => {
            Some(format!("length is {length}, and 1 to {longest} are allowed"))
        }
        Errno::INVALID if is_odp => Some("the range does not lie within the addresses of a process".into()),
        Errno::UNSUPPORTED if is_odp => Some("access has IBV_ACCESS_ON_DEMAND, and the device has no ODP".into()),
        Errno::FAULT | Errno::INVALID if address == 0 => Some("addr is NULL".into()),
        Errno::FAULT | Errno::INVALID => mappings(address..address.saturating_add(length), flags),
        Errno::NO_MEMORY | Errno::INHERITED => {
            let (limit, pinned) = (memlock_limit()?, number_after("status", "VmPin:")? * 1024);
            (pinned.saturating_add(length) > limit).then(|| {
                format!("length is {length}, {pinned} bytes are pinned already, and RLIMIT_MEMLOCK is {limit}")
            })
        }
        _ => None,
    })
}

/// The limit on pinned memory, if there is one.
pub(super) fn memlock_limit() -> Option<u64> {
    number_after("limits", "Max locked memory")
}

fn number_after(file: &str, label: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/self/{file}")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

/// Finds the first page of a range that cannot be pinned with these rights.
fn mappings(Range { start: mut next, end }: Range<u64>, flags: u32) -> Option<String> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let writes = bits(ACCESS, flags & WRITES);
    let mut shared_file = None;
    for line in String::from_utf8_lossy(&maps).lines() {
        let mut fields = line.split_whitespace();
        let (from, to) = fields.next()?.split_once('-')?;
        let [from, to] = [from, to].map(|it| u64::from_str_radix(it, 16).unwrap_or_default());
        let (rights, name) = (fields.next()?, fields.nth(3).unwrap_or_default());
        if next >= end || from > next {
            break;
        } else if to <= next {
            continue;
        } else if rights.starts_with("---") {
            return Some(format!("the memory at {next:#x} is mapped with PROT_NONE"));
        } else if flags & WRITES != 0 && !rights.contains('w') {
            return Some(format!("access has {writes}, and the memory at {next:#x} is read-only"));
        } else if flags & WRITES != 0 && rights.ends_with('s') && name.starts_with('/') {
            shared_file = shared_file.or(Some(format!(
                "access has {writes}, and the memory at {next:#x} is a shared mapping of {name}; the kernel pins a file for writing only on tmpfs and hugetlbfs"
            )));
        }
        next = to;
    }
    (next < end)
        .then(|| format!("nothing is mapped at {next:#x}, which is in the range"))
        .or(shared_file)
}

pub(crate) fn dma_buf(file: c_int, offset: u64, length: usize, errno: Errno) -> Option<String> {
    match errno.0 as u32 {
        c::EBADF => Some(format!("fd is {file}, which is not open")),
        c::EINVAL => Some(format!(
            "fd {file} must be a dma-buf that has {length} bytes at offset {offset}, and iova must lie in its page as offset does"
        )),
        _ => None,
    }
}
