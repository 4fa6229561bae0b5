//! The headers that a provider needs, which only rdma-core's source has.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use super::job::{CACHE, Job};
use crate::{cache::Cache, sandbox::Sandbox};

/// The cache's folder for the root's own rdma-core.
pub(super) const FOLDER: &str = "rdma-core";
/// Fetches the source of a root's libibverbs into this folder, and leaves the root as it is.
const DOWNLOAD: &str = r#"
mkdir -p apt/sources apt/lists/partial
for list in /etc/apt/sources.list /etc/apt/sources.list.d/*; do
    [ ! -f "$list" ] || sed '/^deb-src/d; s/^deb[[:space:]]/deb-src /; s/^Types:.*/Types: deb-src/' "$list" >"apt/sources/${list##*/}"
done
apt="apt-get -c apt.conf -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=$PWD/apt/sources"
apt="$apt -o Dir::State::Lists=$PWD/apt/lists -o Dir::Cache=$PWD/apt"
$apt update || true
$apt source --tar-only --download-only "rdma-core=$(dpkg-query --show --showformat='${source:Version}' libibverbs1:amd64)"
rm -r apt
"#;

/// What a provider is built for.
pub(crate) struct Interface {
    /// rdma-core's release, such as 56. The private interface may differ in any other.
    pub(crate) release: u32,
    /// The name under which that release looks for the provider.
    pub(crate) provider_file: String,
}

impl Interface {
    /// That of the root.
    pub(crate) fn stock(cache: &Cache) -> Result<Self> {
        Self::read(cache, FOLDER)
    }

    /// That of the source that has been configured in the cache's `folder`.
    pub(super) fn read(cache: &Cache, folder: &str) -> Result<Self> {
        let path = cache.folder().join(folder).join("build/include/config.h");
        let header =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let string = |name: &str| {
            let mut lines = header.lines().filter_map(|line| line.strip_prefix("#define "));
            lines.find_map(|line| line.strip_prefix(name)?.split('"').nth(1))
        };
        let parse = || {
            Some(Self {
                release: string("PACKAGE_VERSION")?.split('.').next()?.parse().ok()?,
                provider_file: format!("libvhca{}", string("VERBS_PROVIDER_SUFFIX")?),
            })
        };
        parse().context("the source is not rdma-core's")
    }
}

/// The set-up's step. Returns the version.
pub(super) fn prepare_stock(job: &mut Job<'_>) -> Result<String> {
    job.fresh_folder(FOLDER)?;
    let archive = download(job, Sandbox::read_only(&job.cache.root())?, FOLDER)?;
    configure(job, &archive, FOLDER)?;
    let query = ["--show", "--showformat=${source:Version}", "rdma-core"];
    job.output(job.builder("")?.run("dpkg-query").args(query))
}

/// Has the apt of `root` fetch the source of its rdma-core into the cache's `folder`.
pub(super) fn download(job: &mut Job<'_>, root: Sandbox, folder: &str) -> Result<PathBuf> {
    let folder = job.cache.folder().join(folder);
    // These are the host's settings for reaching a mirror.
    fs::copy(job.cache.root().join("etc/apt/apt.conf.d/99mmdebstrap"), folder.join("apt.conf"))?;
    fs::write(folder.join("download"), DOWNLOAD)?;
    let sandbox = root.bind(&folder, CACHE).chdir(CACHE).with_network();
    job.run(sandbox.run("sh").args(["-e", "download"]))?;
    let mut files = fs::read_dir(&folder)?.filter_map(|entry| Some(entry.ok()?.path()));
    files
        .find(|file| {
            file.file_name().is_some_and(|name| name.to_string_lossy().contains(".orig.tar"))
        })
        .context("apt fetched no source for rdma-core")
}

/// Completes the headers of `source`, an archive or a folder, in `build` in the cache's `folder`.
pub(super) fn configure(job: &mut Job<'_>, source: &Path, folder: &str) -> Result<()> {
    let unpacked = job.cache.folder().join(folder).join("source");
    fs::create_dir(&unpacked)?;
    let sandbox = job.builder(folder)?.bind_read_only(source, "/given");
    if source.is_dir() {
        job.run(sandbox.run("cp").args(["-R", "/given/.", "source"]))?;
    } else {
        let options = ["--directory=source", "--strip-components=1", "--no-same-owner"];
        job.run(sandbox.run("tar").args(["-xf", "/given"]).args(options))
            .with_context(|| format!("cannot unpack {} as a tar archive", source.display()))?;
    }
    ensure!(
        unpacked.join("libibverbs/driver.h").exists(),
        "{} is not rdma-core's source: it has no libibverbs/driver.h",
        source.display()
    );
    let options = ["-DNO_MAN_PAGES=1", "-DNO_PYVERBS=1", "-DENABLE_RESOLVE_NEIGH=0"];
    job.run(job.builder(folder)?.run("cmake").args(["-S", "source", "-B", "build"]).args(options))?;
    job.run(job.builder(&format!("{folder}/build"))?.run("make").arg("kern-abi"))
}
