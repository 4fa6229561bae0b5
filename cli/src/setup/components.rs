//! Building the parts of vhca that run in the guest.

use std::path::PathBuf;

use anyhow::Result;

use super::{
    job::{CACHE, Job, all_cores},
    toolchain::kernel_variables,
};
use crate::assets;

pub(super) struct Component {
    /// The folders that it is built from. The first has its Makefile.
    pub(super) sources: &'static [&'static str],
    pub(super) product: &'static str,
}

pub(super) const DRIVER: Component =
    Component { sources: &["driver", "abi/src"], product: "vhca.ko" };
pub(super) const PROVIDER: Component =
    Component { sources: &["userspace-lib", "abi/src"], product: "provider.so" };

impl Component {
    /// Builds it from nothing, so that no interrupted build can leave a trace. Returns the product.
    pub(super) fn build(
        &self,
        job: &mut Job<'_>,
        kernel_release: &str,
        lint: bool,
    ) -> Result<PathBuf> {
        let scratch = job.fresh_folder("scratch")?;
        for folder in self.sources {
            assets::unpack(folder, &scratch.join(folder))?;
        }
        let folder = format!("scratch/{}", self.sources[0]);
        let mut make = job.builder(&folder)?.run("make");
        make.args([
            all_cores(),
            format!("KDIR={CACHE}/kernel/build"),
            format!("RDMA_CORE={CACHE}/rdma-core/build"),
        ]);
        job.run(
            make.args(kernel_variables(job, kernel_release)?).args(lint.then_some("CLIPPY=1")),
        )?;
        // The guest reads the whole file at every boot.
        job.run(job.builder(&folder)?.run("strip").args(["--strip-debug", self.product]))?;
        Ok(job.cache.folder().join(folder).join(self.product))
    }
}
