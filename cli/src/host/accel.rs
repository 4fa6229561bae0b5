//! The choice between KVM and TCG.

use std::{
    fs::{self, File},
    io::ErrorKind,
};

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

/// `/dev/kvm` has opened, and still cannot run a guest. That happens below some hypervisors.
#[derive(Debug, thiserror::Error)]
#[error("KVM has failed: {0}")]
pub(crate) struct KvmFailed(String);

impl KvmFailed {
    /// The failure that QEMU reports in its `log`, if any.
    pub(crate) fn find(log: &str, has_ended: bool) -> Option<Self> {
        // After these two messages QEMU stays, with its guest paused.
        let pauses = ["KVM internal error", "KVM: entry failed"];
        let is_fatal = |line: &&str| {
            let is_about_kvm = line.to_lowercase().contains("kvm") || line.contains(" MSR");
            pauses.iter().any(|sign| line.contains(sign))
                || (has_ended && is_about_kvm && !line.contains("warning:"))
        };
        log.lines().find(is_fatal).map(|line| Self(line.into()))
    }
}

pub(crate) fn why_not_kvm() -> Option<String> {
    // Without the CPU's support, a /dev/kvm can still open, and then hang a stock kernel.
    if !has_virtualization(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default()) {
        return Some("the CPU has neither the vmx nor the svm flag".into());
    }
    let error = File::options().read(true).write(true).open("/dev/kvm").err()?;
    let advice = match error.kind() {
        ErrorKind::PermissionDenied => {
            "; run `sudo usermod -aG kvm \"$USER\"`, and then `newgrp kvm`"
        }
        ErrorKind::NotFound => {
            "; load the module kvm_intel or kvm_amd, or give the container that device"
        }
        _ => "",
    };
    Some(format!("/dev/kvm does not open: {error}{advice}"))
}

fn has_virtualization(cpuinfo: &str) -> bool {
    let mut flags =
        cpuinfo.lines().filter(|line| line.starts_with("flags")).flat_map(str::split_whitespace);
    flags.any(|flag| flag == "vmx" || flag == "svm")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kvm_is_blamed_only_for_what_stops_a_guest() {
        let warning = "qemu: warning: host doesn't support requested feature: kvm-pv-eoi";
        let msr = "qemu: error: failed to set MSR 0x48f to 0x7fffff00036dfb";
        let paused = "KVM internal error. Suberror: 1\nemulation failure";
        let find = |log: &str, has_ended| KvmFailed::find(log, has_ended).map(|failure| failure.0);
        assert_eq!(find(&format!("{warning}\n{msr}"), true).unwrap(), msr);
        assert_eq!(find(paused, false).unwrap(), "KVM internal error. Suberror: 1");
        assert_eq!([find(warning, true), find("qemu: no such file", true)], [None, None]);
    }

    #[test]
    fn only_a_whole_flag_counts() {
        assert!(has_virtualization("flags\t: fpu vmx sse"));
        assert!(has_virtualization("model\t: 1\nflags\t: svm"));
        assert!(!has_virtualization("model name\t: vmx\nflags\t: fpu svm_lock hypervisor"));
    }
}
