//! Linux's siw, which Debian's kernel lacks. It is built unpatched from that kernel's source.

use anyhow::Result;

use super::{
    debian::Versions,
    job::{CACHE, Job, all_cores},
    scratch::Scratch,
    toolchain::{self, kernel_variables},
};
use crate::cache;

pub(super) const PRODUCT: &str = "siw.ko";
const WORK: &str = "work/siw";

/// Returns the module, without its symbols.
pub(super) fn build(job: &mut Job<'_>, versions: &Versions) -> Result<Vec<u8>> {
    job.cache.work_folder()?;
    let folder = job.cache.path(WORK);
    cache::remove(&folder)?;
    std::fs::create_dir(&folder)?;
    let kernel = format!("{CACHE}/{}", toolchain::FOLDER);
    let mut make = job.builder(&[toolchain::FOLDER], WORK)?.run("make");
    make.arg(all_cores()).args(kernel_variables(job, versions)?).args([
        &format!("--directory={kernel}/build"),
        &format!("M={kernel}/source/drivers/infiniband/sw/siw"),
        &format!("MO={CACHE}/{WORK}"),
        "CONFIG_RDMA_SIW=m",
        "CONFIG_DEBUG_INFO_BTF_MODULES=",
        "modules",
    ]);
    job.run(&mut make)?;
    job.run(job.builder(&[], WORK)?.run("strip").args(["--strip-debug", PRODUCT]))?;
    Scratch(folder).read(PRODUCT)
}
