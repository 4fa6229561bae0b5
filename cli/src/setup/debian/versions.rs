//! The versions of the packages that vhca depends on most closely.

use std::{collections::BTreeMap, fmt, time::SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Apt, Config, config::KernelLayout};
use crate::setup::job::Job;

/// The table `pins` of `debian.toml`, or what a set-up has in its place.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Versions {
    /// A time at which Debian's archive had all these versions, as its snapshots are named.
    pub(super) snapshot: String,
    /// The kernel's release, as `uname -r` prints it.
    pub(crate) kernel: String,
    /// The version of the kernel's packages.
    pub(crate) linux: String,
    #[serde(flatten)]
    pub(crate) packages: BTreeMap<String, String>,
}

impl Versions {
    /// The newest versions that the mirror has. With `series`, a kernel of that series is preferred.
    pub(crate) fn newest(job: &Job<'_>, apt: &Apt, series: Option<&str>) -> Result<Self> {
        let config = Config::load()?;
        let names = job.output(apt.query("apt-cache")?.args(["pkgnames", "linux-"]))?;
        let offers = job.output(apt.query("apt-cache")?.arg("madison").args(names.lines()))?;
        let oldest = config.pins.series();
        let mut newest =
            newest_kernel(&offers, &config.kernel, oldest, series).with_context(|| {
                format!("the mirror has no complete kernel of Linux {oldest} or later")
            })?;
        for name in config.pins.packages.keys() {
            let mut show = apt.query("apt-cache")?;
            show.args(["show", "--no-all-versions"]);
            if config.backports.contains(name) {
                show.arg(format!("--target-release={}", config.backports_suite()));
            }
            let record = job.output(show.arg(name))?;
            let version = record.lines().find_map(|line| line.strip_prefix("Version: "));
            let version = version.with_context(|| format!("the mirror has no {name}"))?;
            newest.packages.insert(name.clone(), version.into());
        }
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        newest.snapshot = now.replace(['-', ':'], "");
        Ok(newest)
    }

    /// The kernel's series, such as 7.3.
    pub(crate) fn series(&self) -> &str {
        let mut ends = self.kernel.match_indices(|c: char| !c.is_ascii_digit());
        ends.nth(1).map_or(&self.kernel, |(end, _)| &self.kernel[..end])
    }

    /// Completes a name or a path of the table `kernel`.
    pub(crate) fn fill(&self, template: &str) -> String {
        template.replace("{release}", &self.kernel).replace("{series}", self.series())
    }

    /// What apt is asked for to install the package `template`, with its version if it is pinned.
    pub(super) fn request(&self, template: &str) -> String {
        let name = self.fill(template);
        match self.packages.get(&name).or((name != template).then_some(&self.linux)) {
            Some(version) => format!("{name}={version}"),
            None => name,
        }
    }

    pub(crate) fn has_older_kernel_than(&self, other: &Self) -> bool {
        numbers(&self.linux) < numbers(&other.linux)
    }

    /// Whether these versions differ from `other` in more than the snapshot.
    pub(crate) fn differ_from(&self, other: &Self) -> bool {
        (&self.kernel, &self.linux, &self.packages)
            != (&other.kernel, &other.linux, &other.packages)
    }
}

impl fmt::Display for Versions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&toml::to_string(self).map_err(|_| fmt::Error)?)
    }
}

/// The newest kernel in the list of `apt-cache madison` that has all its packages in one version.
fn newest_kernel(
    offers: &str,
    layout: &KernelLayout,
    oldest_series: &str,
    preferred_series: Option<&str>,
) -> Option<Versions> {
    let offers: Vec<_> = offers
        .lines()
        .filter_map(|line| {
            let mut fields = line.split('|').map(str::trim);
            Some((fields.next()?, fields.next()?))
        })
        .collect();
    let image_prefix = layout.packages.first()?.strip_suffix("{release}")?;
    let kernels = offers.iter().filter_map(|&(name, version)| {
        let release = name.strip_prefix(image_prefix)?;
        // The other flavours have a word before "-amd64", and lack Soft-RoCE or are real-time.
        (!release.strip_suffix("-amd64")?.contains('-')).then(|| Versions {
            snapshot: String::new(),
            kernel: release.into(),
            linux: version.into(),
            packages: BTreeMap::new(),
        })
    });
    let is_complete = |kernel: &Versions| {
        let mut parts = layout.packages.iter().chain(&layout.tools);
        parts.all(|part| offers.contains(&(&kernel.fill(part), &kernel.linux)))
    };
    kernels
        .filter(|kernel| numbers(kernel.series()) >= numbers(oldest_series) && is_complete(kernel))
        .max_by_key(|kernel| (Some(kernel.series()) == preferred_series, numbers(&kernel.linux)))
}

/// The numbers in a kernel's version, which sort as the versions do.
fn numbers(version: &str) -> Vec<u64> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|number| number.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_kernel_is_complete_and_of_the_plain_flavour() {
        let mut offers = String::new();
        for (release, series, version, parts) in [
            ("9.1.2+d-amd64", "9.1", "9.1.2-1", 3),
            ("9.1.10+d-amd64", "9.1", "9.1.10-1", 3),
            ("9.1.11+d-amd64", "9.1", "9.1.11-1", 2),
            ("9.1.11+d-cloud-amd64", "9.1", "9.1.11-1", 3),
            ("9.10+d-amd64", "9.10", "9.10-1", 3),
        ] {
            for part in &["binary-unsigned", "modules", "headers"][..parts] {
                offers += &format!(" linux-{part}-{release} | {version} | x\n");
            }
            offers += &format!("linux-source-{series} | {version} | x\n");
        }
        let layout = Config::load().unwrap().kernel;
        let newest = |oldest, preferred| {
            newest_kernel(&offers, &layout, oldest, preferred).map(|versions| versions.kernel)
        };
        assert_eq!(newest("9.1", Some("9.1")).unwrap(), "9.1.10+d-amd64");
        assert_eq!(newest("9.1", None).unwrap(), "9.10+d-amd64");
        assert_eq!(newest("9.2", Some("9.2")).unwrap(), "9.10+d-amd64");
        assert_eq!(newest("9.11", None), None);
    }
}
