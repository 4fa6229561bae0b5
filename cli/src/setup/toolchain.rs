//! What Debian's binary packages lack for building the driver and the provider.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::{
    debian::Config,
    job::{CACHE, Job, all_cores},
};

/// The variables that make a kernel build agree with the stock kernel of this release.
pub(super) fn kernel_variables(job: &Job<'_>, release: &str) -> Result<[String; 2]> {
    let compiler = stock_setting(job, release, "CONFIG_CC_VERSION_TEXT")?;
    let compiler = compiler.split_whitespace().next().unwrap_or_default();
    Ok([format!("CC={compiler}"), format!("KERNELRELEASE={release}")])
}

fn stock_setting(job: &Job<'_>, release: &str, name: &str) -> Result<String> {
    let config = fs::read_to_string(
        job.cache.root().join(format!("usr/src/linux-headers-{release}/.config")),
    )?;
    let value = config.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    Ok(value
        .with_context(|| format!("the kernel {release} has no {name}"))?
        .trim_matches('"')
        .into())
}

/// Rebuilds the metadata of the kernel's Rust crates, which the headers package leaves out.
pub(super) fn build_kernel_crates(job: &mut Job<'_>, release: &str) -> Result<String> {
    // Symbol names hold a hash of the compiler's version, so any other would not link.
    let wanted = stock_setting(job, release, "CONFIG_RUSTC_VERSION_TEXT")?;
    let found = job.output(job.builder("")?.run("rustc").arg("--version"))?;
    ensure!(
        found.trim() == wanted,
        "the kernel {release} was built with {wanted}, but the root has {}",
        found.trim()
    );

    let folder = job.fresh_folder("kernel")?;
    fs::create_dir(folder.join("source"))?;
    fs::create_dir(folder.join("build"))?;
    let archive = format!("/usr/src/linux-source-{}.tar.xz", Config::load()?.kernel_series);
    job.run(job.builder("kernel/source")?.run("tar").args([
        "-xf",
        &archive,
        "--strip-components=1",
        "--no-same-owner",
    ]))?;

    let headers = job.cache.root().join(format!("usr/src/linux-headers-{release}"));
    fs::copy(headers.join(".config"), folder.join("build/.config"))?;
    let mut make = job.builder("kernel/source")?.run("make");
    make.args([all_cores(), format!("O={CACHE}/kernel/build")])
        .args(kernel_variables(job, release)?);
    job.run(make.args(["olddefconfig", "modules_prepare"]))?;
    fs::copy(headers.join("Module.symvers"), folder.join("build/Module.symvers"))?;
    Ok(wanted)
}

/// Gets the headers that a provider needs, which only rdma-core's source has.
pub(super) fn prepare_rdma_core(job: &mut Job<'_>) -> Result<String> {
    let folder = job.fresh_folder("rdma-core")?;
    let version = job.output(job.builder("")?.run("dpkg-query").args([
        "--show",
        "--showformat=${source:Version}",
        "rdma-core",
    ]))?;
    let download = ["source", "--tar-only", "--download-only", &format!("rdma-core={version}")];
    job.run(job.builder("rdma-core")?.with_network().run("apt-get").args(download))?;
    let mut names =
        fs::read_dir(&folder)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let archive = names
        .find(|name| name.contains(".orig.tar"))
        .context("apt fetched no source for rdma-core")?;

    fs::create_dir(folder.join("source"))?;
    let unpack = ["-xf", &archive, "--directory=source", "--strip-components=1", "--no-same-owner"];
    job.run(job.builder("rdma-core")?.run("tar").args(unpack))?;
    let configure = [
        "-S",
        "source",
        "-B",
        "build",
        "-DNO_MAN_PAGES=1",
        "-DNO_PYVERBS=1",
        "-DENABLE_RESOLVE_NEIGH=0",
    ];
    job.run(job.builder("rdma-core")?.run("cmake").args(configure))?;
    job.run(job.builder("rdma-core/build")?.run("make").arg("kern-abi"))?;
    Ok(version)
}
