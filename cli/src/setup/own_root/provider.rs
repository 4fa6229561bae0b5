//! The provider that fits a root of the user's, built once and then kept.

use std::fs;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::{OwnRoot, SOURCE_VARIABLE, defined_versions};
use crate::{
    assets,
    cache::Claim,
    setup::{Goal, Setup, Step, components::PROVIDER},
};

/// libibverbs defines one symbol version of this name, which ends with its private ABI's number.
const PRIVATE_VERSION: &str = "IBVERBS_PRIVATE_";

pub(crate) struct OwnProvider {
    /// The name under which the root's libibverbs looks for it.
    pub(crate) file: String,
    pub(crate) bytes: Vec<u8>,
}

impl OwnRoot {
    /// A digest of all in the root that a provider depends on. A fix to libc changes none of it.
    fn digest(&self) -> Result<String> {
        let libibverbs = hex::encode(Sha256::digest(fs::read(&self.libibverbs)?));
        Ok(assets::digest(&[], &format!("{libibverbs} {:?}", defined_versions(&self.libc)?)))
    }

    fn provider_file(&self) -> Result<String> {
        let versions = defined_versions(&self.libibverbs).unwrap_or_default();
        let mut numbers = versions.iter().filter_map(|name| name.strip_prefix(PRIVATE_VERSION));
        let number = numbers.find_map(|number| number.parse::<u32>().ok());
        let number = number
            .with_context(|| format!("the libibverbs of {} loads no providers", self.name))?;
        Ok(format!("libvhca-rdmav{number}.so"))
    }
}

impl Setup<'_> {
    /// The provider for `root`, which is built if the cache lacks it.
    pub(crate) fn provider_for(&self, root: &OwnRoot) -> Result<OwnProvider> {
        let (file, digest) = (root.provider_file()?, root.digest()?);
        let name = format!("{}{digest}.so", own_prefix());
        let in_use = self.reach(Goal::Run)?;
        if OwnRoot::open(&self.cache.root(), None)?.digest()? == digest {
            return Ok(OwnProvider { file, bytes: self.read_product(Step::Provider)?.stripped });
        }
        drop(in_use);
        if let Ok(bytes) = fs::read(self.cache.path(&name)) {
            return Ok(OwnProvider { file, bytes });
        }
        let built = self.build_provider_for(root);
        let (built, interface) =
            built.with_context(|| format!("{} has no provider yet", root.name))?;
        ensure!(
            interface.provider_file == file,
            "the libibverbs of {} loads a {file}, unlike its release of rdma-core; name its source in {SOURCE_VARIABLE}",
            root.name
        );
        let bytes = built.stripped;
        let _alone = self.cache.lock(Claim::SetUp)?;
        self.keep(&name, &bytes).context("cannot write the provider to the cache")?;
        Ok(OwnProvider { file, bytes })
    }

    /// The cache's names of the providers that have been built for users' roots.
    pub(in crate::setup) fn own_providers(&self) -> impl Iterator<Item = String> {
        let entries =
            fs::read_dir(self.cache.folder().join("built")).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names.map(|name| format!("built/{name}")).filter(|name| name.starts_with(&own_prefix()))
    }
}

/// How the names of the providers begin that have been built from this vhca's sources.
fn own_prefix() -> String {
    format!("built/own-{}-", assets::digest(PROVIDER.sources, ""))
}
