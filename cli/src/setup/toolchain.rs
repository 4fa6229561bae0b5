//! What Debian's kernel packages lack for building the driver.

use std::fs;

use anyhow::{Context, Result};

use super::{
    debian::{Config, Versions},
    job::Job,
};
use crate::assets;

/// The cache's folder for the kernel's source and its crates.
pub(super) const FOLDER: &str = "kernel";
pub(super) const SCRIPT: &str = "qemu-config/bundle/prepare-kernel";

/// The variables that make a kernel build agree with the stock kernel of this release.
pub(super) fn kernel_variables(job: &Job<'_>, versions: &Versions) -> Result<[String; 2]> {
    let compiler = stock_setting(job, versions, "CC_VERSION_TEXT")?;
    let compiler = compiler.split_whitespace().next().unwrap_or_default();
    Ok([format!("CC={compiler}"), format!("KERNELRELEASE={}", versions.kernel)])
}

fn stock_setting(job: &Job<'_>, versions: &Versions, name: &str) -> Result<String> {
    let headers = job.in_root(&versions.fill(&Config::load()?.kernel.headers));
    let config = fs::read_to_string(headers.join(".config"))?;
    Ok(setting(&config, name)
        .with_context(|| format!("the kernel {} has no CONFIG_{name}", versions.kernel))?
        .into())
}

/// The value of `CONFIG_name` in a kernel's configuration.
pub(super) fn setting<'a>(config: &'a str, name: &str) -> Option<&'a str> {
    let value = |line: &'a str| line.strip_prefix("CONFIG_")?.strip_prefix(name)?.strip_prefix('=');
    config.lines().find_map(value).map(|value| value.trim_matches('"'))
}

/// Rebuilds the kernel's Rust crates, as the guest bundle does. Returns the compiler's version.
pub(super) fn build_kernel_crates(job: &mut Job<'_>, versions: &Versions) -> Result<String> {
    let layout = Config::load()?.kernel;
    let script = assets::text(SCRIPT)?;
    assets::install(&job.new_folder(FOLDER)?.join("prepare"), script.as_bytes())?;
    let paths = [layout.headers, layout.source].map(|path| versions.fill(&path));
    job.run(job.builder(&[], FOLDER)?.run("sh").arg("prepare").args(paths).arg("."))?;
    stock_setting(job, versions, "RUSTC_VERSION_TEXT")
}
