//! The caller's resource limits, which would otherwise make QEMU or the device fail obscurely.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// What vhca, or one QEMU, has open beside the descriptors of HCAs.
const OWN_FILES: u64 = 128;
/// An HCA has an eventfd for each MSI-X vector, its sockets and its DMA maps.
const FILES_PER_HCA: u64 = 32;
/// QEMU's address space beside the guest's RAM, most of which is TCG's code buffer.
const OWN_ADDRESS_SPACE: ByteSize = ByteSize::gib(2);

/// Raises the soft limit on open files, and checks that the hard one allows for `hcas` and for a
/// socket to each of `hosts`.
pub(crate) fn require_files(hcas: usize, hosts: usize) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let needed = OWN_FILES + FILES_PER_HCA * hcas as u64 + hosts as u64;
    ensure!(
        needed <= allowed,
        "the limit on open files (ulimit -n) is {allowed}, and this fabric needs {needed}"
    );
    Ok(())
}

/// Checks that the RAM of the guests can be created, and mapped once for each of `hcas`.
pub(crate) fn require_ram(hcas: usize, each: ByteSize) -> Result<()> {
    let allowed = |resource| ByteSize(getrlimit(resource).current.unwrap_or(u64::MAX));
    let file_size = allowed(Resource::Fsize);
    ensure!(
        each <= file_size,
        "the limit on file size (ulimit -f) is {file_size}, and a guest's RAM is a file of {each}"
    );
    let address_space = allowed(Resource::As);
    let needed = each.0.saturating_mul(hcas.max(1) as u64).saturating_add(OWN_ADDRESS_SPACE.0);
    ensure!(
        needed <= address_space.0,
        "the limit on address space (ulimit -v) is {address_space}, and the guests need {}",
        ByteSize(needed)
    );
    Ok(())
}
