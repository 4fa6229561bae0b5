//! `qemu-config/debian.toml`, which explains each field.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::Versions;
use crate::assets;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Config {
    pub(crate) suite: String,
    pub(super) packages: Vec<String>,
    pub(super) backports: Vec<String>,
    pub(super) tools: Vec<String>,
    pub(super) dpkg_filters: Vec<String>,
    pub(crate) pins: Versions,
    pub(crate) kernel: KernelLayout,
    pub(crate) groups: BTreeMap<String, Vec<String>>,
}

/// Names and paths, which [`Versions::fill`] completes.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct KernelLayout {
    pub(super) packages: Vec<String>,
    pub(super) tools: Vec<String>,
    pub(crate) image: String,
    pub(crate) headers: String,
    pub(crate) source: String,
    pub(crate) boot_modules: Vec<String>,
}

impl Config {
    pub(crate) fn load() -> Result<Self> {
        toml::from_str(assets::text("qemu-config/debian.toml")?)
            .context("qemu-config/debian.toml is wrong")
    }

    /// A digest of all that decides which packages a root for running guests has.
    pub(crate) fn digest(&self) -> String {
        let Self { suite, packages, backports, pins, kernel, .. } = self;
        assets::digest(&[], &format!("{suite} {packages:?} {backports:?} {pins:?} {kernel:?}"))
    }

    pub(super) fn backports_suite(&self) -> String {
        format!("{}-backports", self.suite)
    }

    /// The packages that only builds of the driver and the provider need.
    pub(crate) fn all_tools(&self, versions: &Versions) -> Vec<String> {
        self.tools.iter().chain(&self.kernel.tools).map(|name| versions.fill(name)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pinned_package_is_one_that_is_installed() {
        let config = Config::load().unwrap();
        let installed = [config.packages, config.backports, config.tools].concat();
        assert!(config.pins.packages.keys().all(|name| installed.contains(name)));
        assert!(config.pins.linux.starts_with(config.pins.series()));
    }
}
