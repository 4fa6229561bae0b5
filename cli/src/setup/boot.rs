//! The stock kernel and the modules that every boot loads, unpacked. Under TCG a guest would take
//! seconds to do that itself.

use std::{fs, io};

use anyhow::{Context, Result};

use super::{
    debian::{Config, Versions},
    job::{CACHE, Job},
};
use crate::assets;

/// The cache's folder that has `vmlinux`, and a tree of modules below `lib/modules`.
pub(super) const FOLDER: &str = "boot";
/// In that folder, the initramfs from which checkpoints are made, and the source of its init.
pub(crate) const INITRAMFS: &str = "initramfs";
pub(super) const INIT: &str = "qemu-config/checkpoint-init";
const PACK: &str = r#"mkdir /tmp/bin /tmp/dev /tmp/proc /tmp/root /tmp/sys
cp /usr/bin/busybox /tmp/bin; cp -r lib /tmp; mv init /tmp
(cd /tmp && find . | busybox cpio -o -H newc -R 0:0) >"$0""#;

pub(super) fn unpack(job: &mut Job<'_>, versions: &Versions) -> Result<String> {
    let layout = Config::load()?.kernel;
    let release = versions.kernel.as_str();
    let folder = job.new_folder(FOLDER)?;
    let tree = format!("lib/modules/{release}");
    let stock = job.cache.root().join("usr").join(&tree);
    let own = folder.join(&tree);
    let image = fs::read(job.in_root(&versions.fill(&layout.image)))?;
    let payload =
        payload(&image).with_context(|| format!("the kernel {release} is not a bzImage"))?;
    let mut decoder = zstd::Decoder::new(payload)?.single_frame();
    io::copy(&mut decoder, &mut fs::File::create(folder.join("vmlinux"))?)?;

    fs::create_dir_all(&own)?;
    let query = ["--set-version", release, "--show-depends", "--all"];
    let steps = job.output(job.sandbox()?.run("modprobe").args(query).args(layout.boot_modules))?;
    let paths = steps.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next());
    job.run(job.builder(&[], &format!("{FOLDER}/{tree}"))?.run("cp").args(paths).arg("."))?;
    job.run(job.builder(&[], &format!("{FOLDER}/{tree}"))?.run("sh").args(["-c", "unxz ./*.xz"]))?;
    for list in ["modules.order", "modules.builtin", "modules.builtin.modinfo"] {
        fs::copy(stock.join(list), own.join(list))?;
    }
    let base = format!("{CACHE}/{FOLDER}");
    job.run(job.builder(&[], FOLDER)?.run("depmod").args(["--basedir", &base, release]))?;
    assets::install(&folder.join("init"), assets::bytes(INIT)?)?;
    job.run(job.builder(&[], FOLDER)?.run("sh").args(["-ec", PACK, INITRAMFS]))?;
    // The guest's root must be able to read them, whatever the caller's umask is.
    job.run(job.builder(&[], FOLDER)?.run("chmod").args(["-R", "a+rX", "."]))?;
    Ok(release.into())
}

/// The compressed kernel in a bzImage, by the fields of Linux's x86 boot protocol. Debian has
/// `scripts/extract-vmlinux` only in the kernel's source, which an imported set-up lacks.
fn payload(image: &[u8]) -> Option<&[u8]> {
    const SECTOR: usize = 512;
    const SETUP_SECTORS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    let offset = u32::from_le_bytes(*image.get(PAYLOAD_OFFSET..)?.first_chunk()?);
    image.get((usize::from(image[SETUP_SECTORS]) + 1) * SECTOR + offset as usize..)
}
