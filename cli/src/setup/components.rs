//! Building the parts of vhca that run in the guest.
//!
//! Each has a folder in the cache that is kept, so that a change costs only what depends on it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use super::{
    job::{CACHE, Job, all_cores},
    own_kernel::OwnKernel,
    own_root, rdma_core,
    sources::Sources,
    toolchain::kernel_variables,
};
use crate::{assets, signals};

/// While this file exists, a build may have left a file half written.
const UNFINISHED: &str = "unfinished";
/// The sources that the folder had at the last build.
const LIST: &str = "sources";

pub(crate) struct Component {
    /// The folders that it is built from. The first has its Makefile.
    pub(super) sources: &'static [&'static str],
    pub(super) product: &'static str,
}

pub(crate) const DRIVER: Component =
    Component { sources: &["driver", "abi/src"], product: "vhca.ko" };
pub(crate) const PROVIDER: Component =
    Component { sources: &["userspace-lib", "abi/src"], product: "provider.so" };

/// What a component is built from, and for.
#[derive(Default)]
pub(crate) struct Recipe<'a> {
    pub(crate) sources: Sources,
    /// Without it, the stock kernel.
    pub(crate) kernel: Option<&'a OwnKernel>,
    /// The provider is for the root that has been prepared, and not for the stock one.
    pub(crate) is_for_own_root: bool,
    pub(crate) lint: bool,
}

/// The files that a build has made. They stay as they are while set-up is locked.
pub(super) struct Product {
    /// For the guest, which reads the whole file at every boot.
    pub(super) stripped: PathBuf,
    pub(super) with_symbols: PathBuf,
}

impl Component {
    /// `toolchain` names the versions of the packages, of which the stock kernel has `release`.
    pub(super) fn build(
        &self,
        job: &mut Job<'_>,
        (toolchain, release): (&str, &str),
        recipe: &Recipe<'_>,
    ) -> Result<Product> {
        let is_driver = self.product == DRIVER.product;
        let (kernel, foreign) = (
            recipe.kernel.filter(|_| is_driver),
            recipe.sources.driver.as_ref().filter(|_| is_driver),
        );
        let rdma_core = if recipe.is_for_own_root { own_root::FOLDER } else { rdma_core::FOLDER };
        let variety = format!(
            "{toolchain} {:?} {foreign:?} {} {rdma_core}",
            kernel.map(|kernel| &kernel.build),
            recipe.lint
        );
        let name = format!("work/{}-{}", self.sources[0], assets::digest(&[], &variety));
        let (top, place) = (job.cache.folder().join(&name), format!("{name}/{}", self.sources[0]));
        fs::create_dir_all(&top)?;
        if top.join(UNFINISHED).exists() {
            job.fresh_folder(&name)?;
        }
        let files = recipe.sources.read(self.sources)?;
        fs::write(top.join(UNFINISHED), "")?;
        synchronize(&top, &files)?;

        let sandbox = kernel
            .iter()
            .try_fold(job.builder(&place)?, |sandbox, kernel| kernel.shown_in(sandbox))?;
        let (mut make, stock) =
            (sandbox.run("make"), PathBuf::from(format!("{CACHE}/kernel/build")));
        let headers = kernel.map_or(&stock, |kernel| &kernel.build);
        make.arg(all_cores()).args(recipe.lint.then_some("CLIPPY=1"));
        match kernel {
            Some(kernel) => make.args(kernel.variables()),
            None => make.args(kernel_variables(job, release)?),
        };
        match foreign {
            // Its own Makefile may look for the kernel that the host runs.
            Some(_) => make.arg("-C").arg(headers).args([
                &format!("M={CACHE}/{place}"),
                "CONFIG_DEBUG_INFO_BTF_MODULES=",
                "modules",
            ]),
            None => make.args([
                format!("KDIR={}", headers.display()),
                format!("RDMA_CORE={CACHE}/{rdma_core}/build"),
            ]),
        };
        make.args(
            recipe.is_for_own_root.then(|| format!("LIBRARIES={CACHE}/{rdma_core}/libraries")),
        );
        let made = job.run(&mut make);
        signals::check()?;
        fs::remove_file(top.join(UNFINISHED))?;
        made?;

        let folder = job.cache.folder().join(&place);
        let product =
            foreign.map_or(Ok(self.product.into()), |source| only_module(&folder, source))?;
        job.run(
            job.builder(&place)?
                .run("strip")
                .args(["--strip-debug", "-o", "../stripped"])
                .arg(&product),
        )?;
        Ok(Product { stripped: top.join("stripped"), with_symbols: folder.join(product) })
    }
}

/// Makes `top` hold `files`. Those that are the same keep their times.
fn synchronize(top: &Path, files: &BTreeMap<PathBuf, Vec<u8>>) -> Result<()> {
    for old in fs::read_to_string(top.join(LIST)).unwrap_or_default().lines() {
        if !files.contains_key(Path::new(old)) {
            fs::remove_file(top.join(old)).ok();
        }
    }
    for (path, bytes) in files {
        if fs::read(top.join(path)).ok().as_ref() != Some(bytes) {
            assets::install(&top.join(path), bytes)?;
        }
    }
    Ok(fs::write(
        top.join(LIST),
        files.keys().map(|path| format!("{}\n", path.display())).collect::<String>(),
    )?)
}

/// The module that kbuild has made in `folder`, from the user's `source`.
fn only_module(folder: &Path, source: &Path) -> Result<PathBuf> {
    let order =
        fs::read_to_string(folder.join("modules.order")).context("kbuild has listed no modules")?;
    match order.lines().collect::<Vec<_>>()[..] {
        [object] => Ok(Path::new(object).with_extension("ko")),
        ref all => bail!(
            "{} builds {} modules, and --driver needs one, such as `obj-m := mine.o`",
            source.display(),
            all.len()
        ),
    }
}
