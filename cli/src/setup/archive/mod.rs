//! A set-up in one file, which installs with no network, privilege or namespace.
//!
//! The file is a tar archive under zstd, whose checksum finds damage. Its first entry is the label.
//! The rest are the results that a run needs, as they lie in the cache.

mod export;
mod import;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    export::Destination,
    import::{as_url, default_archive},
};
use super::{
    Step, boot,
    components::{DRIVER, PROVIDER},
    debian::Config,
    rdma_core,
};
use crate::assets;

const LABEL: &str = "vhca-setup.toml";
/// The folders of the cache that go into the archive whole.
const FOLDERS: [&str; 3] = [boot::FOLDER, rdma_core::FOLDER, "root"];
/// The steps whose results those are.
const STEPS: [Step; 4] = [Step::Root, Step::Packages, Step::Boot, Step::RdmaCore];

#[derive(Serialize, Deserialize)]
struct Label {
    /// The version of the vhca that wrote the archive.
    version: String,
    /// A digest of its packages and its guest sources. Any vhca with the same can use the archive.
    build: String,
    /// The disk space that the files take.
    bytes: u64,
}

impl Label {
    fn own(bytes: u64) -> Result<Self> {
        let sources = [DRIVER.sources, PROVIDER.sources, &[boot::INIT]].concat();
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").into(),
            build: assets::digest(&sources, &Config::load()?.digest()),
            bytes,
        })
    }
}
