//! Building the parts of vhca that run in the guest.
//!
//! Each has a folder in the cache that is kept, so that a change costs only what depends on it.
//! The Makefile may be anyone's, so it can write only to the folder that it is in.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use super::{
    Built,
    debian::Versions,
    job::{CACHE, Job, all_cores},
    own_kernel::OwnKernel,
    rdma_core,
    scratch::Scratch,
    sources::Sources,
    toolchain::{self, kernel_variables},
};
use crate::{assets, cache, signals};

/// While this file exists, a build may have left a file half written.
const UNFINISHED: &str = "unfinished";
/// While this file exists, the folder has what the Makefile of some checkout has left there.
const OF_CHECKOUT: &str = "checkout";
/// The product without its symbols, for the guest, which reads the whole file at every boot.
const STRIPPED: &str = ".stripped";
/// The sources that the folder had at the last build.
const LIST: &str = "sources";

pub(crate) struct Component {
    /// The component's source folders. The first has its Makefile.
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
    /// The user's kernel, in place of the stock one.
    pub(crate) kernel: Option<&'a OwnKernel>,
    /// The provider is for the root that has been prepared, and not for the stock one.
    pub(crate) is_for_own_root: bool,
    pub(crate) lint: bool,
}

impl Component {
    /// `toolchain` is a digest of the compiler and of the stock kernel.
    pub(super) fn build(
        &self,
        job: &mut Job<'_>,
        toolchain: &str,
        versions: &Versions,
        recipe: &Recipe<'_>,
    ) -> Result<Built> {
        let is_driver = self.product == DRIVER.product;
        let kernel = recipe.kernel.filter(|_| is_driver);
        let foreign = recipe.sources.driver.as_ref().filter(|_| is_driver);
        let rdma_core =
            if recipe.is_for_own_root { rdma_core::OF_OWN_ROOT } else { rdma_core::FOLDER };
        let variety = format!(
            "{toolchain} {:?} {foreign:?} {} {rdma_core}",
            kernel.map(|kernel| &kernel.build),
            recipe.lint
        );
        let name = format!("work/{}-{}", self.sources[0], assets::digest(&[], &variety));
        let place = format!("{name}/{}", self.sources[0]);
        job.cache.work_folder()?;
        let top = prepare_folder(job.cache.path(&name), recipe)?;
        let files = recipe.sources.read(self.sources)?;
        top.write(UNFINISHED, b"")?;
        synchronize(&top, &files)?;

        let builder = job.builder(&[toolchain::FOLDER, rdma_core, &name], &place)?;
        let sandbox =
            kernel.iter().try_fold(builder, |sandbox, kernel| kernel.shown_in(sandbox))?;
        let mut make = sandbox.run("make");
        let stock = PathBuf::from(format!("{CACHE}/kernel/build"));
        let headers = kernel.map_or(&stock, |kernel| &kernel.build);
        make.arg(all_cores()).args(recipe.lint.then_some("CLIPPY=1"));
        match kernel {
            Some(kernel) => make.args(kernel.variables()),
            None => make.args(kernel_variables(job, versions)?),
        };
        match foreign {
            // A foreign driver's Makefile may look for the kernel that the host runs.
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
        top.remove(UNFINISHED);
        made?;

        let folder = Scratch(job.cache.path(&place));
        let product =
            foreign.map_or(Ok(self.product.into()), |source| only_module(&folder, source))?;
        let product = product.strip_prefix(format!("{CACHE}/{place}")).unwrap_or(&product);
        let with_symbols = folder.read(product)?;
        folder.remove(STRIPPED);
        let mut strip = job.builder(&[], &place)?.run("strip");
        job.run(strip.args(["--strip-debug", "-o", STRIPPED]).arg(Path::new(".").join(product)))?;
        Ok(Built { stripped: folder.read(STRIPPED)?, with_symbols })
    }
}

/// Empties the folder `top` if what an earlier build has left there must not get into this one.
fn prepare_folder(top: PathBuf, recipe: &Recipe<'_>) -> Result<Scratch> {
    let is_of_checkout = recipe.sources.checkout.is_some();
    if top.join(UNFINISHED).exists()
        || recipe.is_for_own_root
        || (top.join(OF_CHECKOUT).exists() && !is_of_checkout)
    {
        cache::remove(&top)?;
    }
    fs::create_dir_all(&top).with_context(|| format!("cannot create {}", top.display()))?;
    let top = Scratch(top);
    if is_of_checkout {
        top.write(OF_CHECKOUT, b"")?;
    }
    Ok(top)
}

/// Makes `top` hold `files`. Unchanged files keep their times.
fn synchronize(top: &Scratch, files: &BTreeMap<PathBuf, Vec<u8>>) -> Result<()> {
    for old in String::from_utf8_lossy(&top.read(LIST).unwrap_or_default()).lines() {
        if !files.contains_key(Path::new(old)) {
            top.remove(old);
        }
    }
    for (path, bytes) in files {
        if top.read(path).ok().as_ref() != Some(bytes) {
            top.write(path, bytes)?;
        }
    }
    let list: String = files.keys().map(|path| format!("{}\n", path.display())).collect();
    top.write(LIST, list.as_bytes())
}

/// The module that kbuild has made in `folder`, from the user's `source`.
fn only_module(folder: &Scratch, source: &Path) -> Result<PathBuf> {
    let order = folder.read("modules.order").context("kbuild has listed no modules")?;
    let order = String::from_utf8_lossy(&order);
    match order.lines().collect::<Vec<_>>()[..] {
        [object] => Ok(Path::new(object).with_extension("ko")),
        ref all => bail!(
            "{} builds {} modules, and --driver needs one, such as `obj-m := mine.o`",
            source.display(),
            all.len()
        ),
    }
}
