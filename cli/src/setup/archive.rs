//! A set-up in one file, which installs with no network, privilege or namespace.
//!
//! The file is a tar archive under zstd, whose checksum finds damage. Its first entry is the label.
//! The rest are the results that a run needs, as they lie in the cache.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    Step, boot,
    components::{DRIVER, PROVIDER},
    debian::Config,
    rdma_core,
};
use crate::assets;

pub(super) const LABEL: &str = "vhca-setup.toml";
/// The folders of the cache that go into the archive whole.
pub(super) const FOLDERS: [&str; 3] = [boot::FOLDER, rdma_core::FOLDER, "root"];
/// The steps whose results those are.
pub(super) const STEPS: [Step; 4] = [Step::Root, Step::Packages, Step::Boot, Step::RdmaCore];

#[derive(Serialize, Deserialize)]
pub(super) struct Label {
    /// The version of the vhca that wrote the archive.
    pub(super) version: String,
    /// A digest of its packages and its guest sources. Any vhca with the same can use the archive.
    pub(super) build: String,
    /// The disk space that the files take.
    pub(super) bytes: u64,
}

impl Label {
    pub(super) fn own(bytes: u64) -> Result<Self> {
        let sources = [DRIVER.sources, PROVIDER.sources, &[boot::INIT]].concat();
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").into(),
            build: assets::digest(&sources, &Config::load()?.digest()),
            bytes,
        })
    }
}
