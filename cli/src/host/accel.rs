//! The choice between KVM and TCG.

use std::fs::{self, File};

use anyhow::{Result, bail};
use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Accel {
    /// The host's CPU runs the guest
    Kvm,
    /// QEMU emulates the guest's CPU
    Tcg,
}

impl Accel {
    /// The user's choice if it can work, or else the best that can.
    pub(crate) fn choose(wanted: Option<Self>) -> Result<Self> {
        match (wanted, why_not_kvm()) {
            (Some(Self::Kvm), Some(reason)) => bail!("KVM cannot be used: {reason}"),
            (Some(accel), _) => Ok(accel),
            (None, None) => Ok(Self::Kvm),
            (None, Some(_)) => Ok(Self::Tcg),
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Kvm => "KVM",
            Self::Tcg => "TCG",
        }
    }
}

pub(crate) fn why_not_kvm() -> Option<String> {
    // Without the CPU's support, a /dev/kvm can still open, and then hang a stock kernel.
    if !has_virtualization(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default()) {
        return Some("the CPU has neither the vmx nor the svm flag".into());
    }
    File::options()
        .read(true)
        .write(true)
        .open("/dev/kvm")
        .err()
        .map(|error| format!("/dev/kvm does not open: {error}"))
}

fn has_virtualization(cpuinfo: &str) -> bool {
    let mut flags =
        cpuinfo.lines().filter(|line| line.starts_with("flags")).flat_map(str::split_whitespace);
    flags.any(|flag| flag == "vmx" || flag == "svm")
}

#[cfg(test)]
mod tests {
    use super::has_virtualization;

    #[test]
    fn only_a_whole_flag_counts() {
        assert!(has_virtualization("flags\t: fpu vmx sse"));
        assert!(has_virtualization("model\t: 1\nflags\t: svm"));
        assert!(!has_virtualization("model name\t: vmx\nflags\t: fpu svm_lock hypervisor"));
    }
}
