//! A kernel that the user has built.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::{
    job::{CACHE, Job},
    stage::Stage,
    toolchain,
};
use crate::{assets, cache::Cache, sandbox::Sandbox};

/// A node has no initramfs, so it needs these options before it can load a module.
const BUILT_IN: [&str; 5] = ["PVH", "VIRTIO_PCI", "VIRTIO_FS", "SERIAL_8250_CONSOLE", "MODULES"];
const NEEDED: [&str; 4] = ["OVERLAY_FS", "VIRTIO_NET", "PCI_MSI", "INFINIBAND_USER_ACCESS"];
/// The file that names the build that a boot folder was made from.
const STAMP: &str = "stamp";

pub(crate) struct OwnKernel {
    pub(super) build: PathBuf,
    source: PathBuf,
    config: String,
}

impl OwnKernel {
    /// Checks that the kernel in the folder `build` can run a node.
    pub(crate) fn open(build: &Path) -> Result<Self> {
        let build = build
            .canonicalize()
            .with_context(|| format!("cannot find the kernel's folder {}", build.display()))?;
        for file in [".config", "vmlinux", "Module.symvers"] {
            ensure!(
                build.join(file).exists(),
                "{} has no {file}; --kernel needs the folder in which `make vmlinux modules` has run",
                build.display()
            );
        }
        // The Makefiles get to read where this link leads, so that must not be just any folder.
        let source = build.join("source").canonicalize().ok();
        let source =
            source.filter(|source| source.join("Kconfig").exists()).unwrap_or(build.clone());
        let kernel = Self { config: fs::read_to_string(build.join(".config"))?, build, source };
        let missing = BUILT_IN
            .iter()
            .filter(|name| kernel.setting(name) != Some("y"))
            .chain(NEEDED.iter().filter(|name| kernel.setting(name).is_none()));
        let missing: Vec<_> = missing.map(|name| format!("CONFIG_{name}=y")).collect();
        ensure!(
            missing.is_empty(),
            "the kernel in {} lacks {}",
            kernel.build.display(),
            missing.join(", ")
        );
        Ok(kernel)
    }

    pub(super) fn is_llvm(&self) -> bool {
        self.setting("CC_IS_CLANG").is_some()
    }

    /// Checks that vhca's driver can be built for this kernel with the compiler that says `rustc`.
    pub(super) fn require_rust(&self, rustc: &str) -> Result<()> {
        let folder = self.build.display();
        ensure!(
            self.setting("RUST").is_some(),
            "the kernel in {folder} lacks CONFIG_RUST=y; with gcc, KASAN turns that off, so build it with LLVM=1"
        );
        let own = self.setting("RUSTC_VERSION_TEXT").unwrap_or(rustc);
        ensure!(
            own == rustc,
            "the kernel in {folder} was built with {own}, and the driver would be with {rustc}; build it under `vhca build`"
        );
        Ok(())
    }

    /// The variables with which the kernel was built.
    pub(super) fn variables(&self) -> Option<&'static str> {
        self.is_llvm().then_some("LLVM=1")
    }

    /// Shows the kernel's folders at their paths on the host, which its build has recorded.
    pub(super) fn shown_in(&self, sandbox: Sandbox) -> Result<Sandbox> {
        sandbox.showing(&self.source)?.showing(&self.build)
    }

    /// A folder with the kernel's `vmlinux`, and a tree of modules below `lib/modules`.
    pub(super) fn boot_folder(&self, cache: &Cache) -> Result<PathBuf> {
        let name = format!("work/kernel-{}", assets::digest(&[], &self.build.to_string_lossy()));
        let folder = cache.folder().join(&name);
        let times = ["vmlinux", "modules.order", "Module.symvers"]
            .map(|file| fs::metadata(self.build.join(file)).and_then(|file| file.modified()).ok());
        let stamp = format!("{times:?}");
        if fs::read_to_string(folder.join(STAMP)).is_ok_and(|old| old == stamp) {
            return Ok(folder);
        }
        let stage = Stage::begin(cache)?;
        let mut job = Job::start(&stage.cache, "own-kernel", "installing the kernel's modules")?;
        let new = job.new_folder(&name)?;
        let modules = format!("{name}/lib");
        job.new_folder(&modules)?;
        fs::copy(self.build.join("vmlinux"), new.join("vmlinux"))?;
        fs::set_permissions(new.join("vmlinux"), fs::Permissions::from_mode(0o644))?;
        let mut make = self.shown_in(job.builder(&[], &modules)?)?.run("make");
        make.arg("-C").arg(&self.build).args(self.variables());
        job.run(make.args([
            &format!("INSTALL_MOD_PATH={CACHE}/{name}"),
            "INSTALL_MOD_STRIP=1",
            // The guest's first modprobe is busybox's, which knows few kinds of compression.
            "suffix-y=",
            "modules_install",
        ]))?;
        job.run(job.builder(&[], &modules)?.run("chmod").args(["-R", "a+rX", "."]))?;
        fs::write(new.join(STAMP), stamp)?;
        stage.commit()?;
        job.finish();
        Ok(folder)
    }

    fn setting(&self, name: &str) -> Option<&str> {
        toolchain::setting(&self.config, name)
    }
}
