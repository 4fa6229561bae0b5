//! The headers that a provider needs, which only rdma-core's source has.

use std::{fs, ops::RangeInclusive, path::Path};

use anyhow::{Context, Result, ensure};

use super::{
    debian::{Access, Apt, Mirror, Versions},
    job::{CACHE, Job},
    scratch::Scratch,
    stage,
};
use crate::{cache::Cache, sandbox::Sandbox};

/// The cache's folder for the root's own rdma-core.
pub(super) const FOLDER: &str = "rdma-core";
/// The cache's folder for a root of the user's, with its headers in `build` and its libraries in `libraries`.
pub(super) const OF_OWN_ROOT: &str = "work/own-root";
/// Fetches into this folder the source of the libibverbs of the image at `$1`, by that image's
/// sources and keys.
const DOWNLOAD: &str = r#"mkdir -p /tmp/apt/sources /tmp/apt/lists/partial
for list in "$1"/etc/apt/sources.list "$1"/etc/apt/sources.list.d/*; do
    [ ! -f "$list" ] || sed -E "/^deb-src/d; s/^deb[[:space:]]/deb-src /; s/^Types:.*/Types: deb-src/
        s#(signed-by(=|:[[:space:]]*)\"?)/#\1$1/#I" "$list" >"/tmp/apt/sources/${list##*/}"
done
apt="apt-get -o Dir::Etc::SourceList=/dev/null -o Dir::Etc::SourceParts=/tmp/apt/sources
    -o Dir::State::Lists=/tmp/apt/lists -o Dir::Cache=/tmp/apt
    -o Dir::Etc::Trusted=$1/etc/apt/trusted.gpg -o Dir::Etc::TrustedParts=$1/etc/apt/trusted.gpg.d
    -o Dir::Etc::netrcparts=$1/etc/apt/auth.conf.d -o Acquire::https::CAInfo=$1/etc/ssl/certs/ca-certificates.crt"
$apt update || true
version=$(dpkg-query --admindir="$1/var/lib/dpkg" --show --showformat='${source:Version}' libibverbs1:amd64)
$apt source --tar-only --download-only "rdma-core=$version""#;
/// Where a sandbox has the download, or the source that the user has given. Each has its own /run.
const GIVEN: &str = "/run/given";
const IMAGE: &str = "/run/image";

/// These releases share one private interface, but for the builders that [`LATER_BUILDERS`] lists,
/// and for a last argument of `ibv_cmd_reg_dmabuf_mr` that the older ones ignore.
const ONE_INTERFACE: RangeInclusive<u32> = 36..=56;
/// The members that have been added to `ibv_qp_ex`, each with its first release. They move the
/// members of `verbs_qp` that libibverbs reads.
const LATER_BUILDERS: [(&str, u32); 2] = [("wr_atomic_write", 44), ("wr_flush", 45)];

/// What a provider is built for.
pub(crate) struct Interface {
    /// rdma-core's release, such as 56. The private interface may differ in any other.
    pub(crate) release: u32,
    /// The name under which that release looks for the provider.
    pub(crate) provider_file: String,
}

impl Interface {
    /// The interface of the set-up's own rdma-core.
    pub(crate) fn stock(cache: &Cache) -> Result<Self> {
        Self::read(cache, FOLDER)
    }

    /// The interface of the source that has been configured in the cache's `folder`.
    pub(super) fn read(cache: &Cache, folder: &str) -> Result<Self> {
        let header = Scratch(cache.path(folder)).read("build/include/config.h")?;
        let header = String::from_utf8_lossy(&header);
        let string = |name: &str| {
            let mut lines = header.lines().filter_map(|line| line.strip_prefix("#define "));
            lines.find_map(|line| line.strip_prefix(name)?.split('"').nth(1))
        };
        // The source chooses the suffix, which must not lead the provider's file to another folder.
        let is_plain =
            |suffix: &&str| suffix.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let parse = || {
            let release = string("PACKAGE_VERSION")?.split('.').next()?.parse().ok()?;
            let suffix = string("VERBS_PROVIDER_SUFFIX").filter(is_plain)?;
            Some(Self { release, provider_file: format!("libvhca{suffix}") })
        };
        parse().context("the source is not rdma-core's")
    }
}

/// Prepares the headers of the set-up's own rdma-core, and returns its version.
pub(super) fn prepare_stock(
    job: &mut Job<'_>,
    mirror: &Mirror,
    versions: &Versions,
) -> Result<String> {
    job.new_folder(FOLDER)?;
    let query = ["--show", "--showformat=${source:Version}", "rdma-core"];
    let version = job.output(job.sandbox()?.run("dpkg-query").args(query))?;
    let downloads = stage::temporary_folder(job.cache, "download")?;
    let request = format!("rdma-core={version}");
    Apt::open(job, mirror)?.fetch_source(job, versions, &request, &downloads)?;
    unpack_download(job, &downloads, FOLDER)?;
    configure(job, FOLDER)?;
    Ok(version)
}

/// Whether [`derive_from_stock`] can make the headers of `release`.
pub(super) fn is_like_stock(cache: &Cache, release: u32) -> Result<bool> {
    let stock = Interface::stock(cache)?.release;
    Ok(release <= stock && [release, stock].iter().all(|it| ONE_INTERFACE.contains(it)))
}

/// Makes the headers of an older `release` in the cache's `folder`, from the set-up's own. Most
/// roots thus need no source, which their distribution may not have or may have replaced.
pub(super) fn derive_from_stock(job: &mut Job<'_>, release: u32, folder: &str) -> Result<()> {
    let builder = |job: &Job<'_>| job.builder(&[FOLDER], folder);
    let stock = format!("{CACHE}/{FOLDER}/build/include");
    job.run(builder(job)?.run("mkdir").arg("build"))?;
    job.run(builder(job)?.run("cp").args(["-RL", &stock, "build"]))?;
    let mut sed = builder(job)?.run("sed");
    sed.args(["-i", "-e", &format!(r#"s/\(PACKAGE_VERSION\) ".*"/\1 "{release}.0"/"#)]);
    for (name, _) in LATER_BUILDERS.iter().filter(|(_, first)| release < *first) {
        sed.args(["-e", &format!(r"/(\*{name})/,/;/d; /^static inline void ibv_{name}(/,/^}}/d")]);
    }
    job.run(sed.args(["build/include/config.h", "build/include/infiniband/verbs.h"]))
}

/// Fetches the source of the rdma-core of `image` into the cache's `folder`.
pub(super) fn fetch(job: &mut Job<'_>, image: &Path, folder: &str) -> Result<()> {
    let downloads = stage::temporary_folder(job.cache, "download")?;
    // No program of an image runs, since it would have the host's network and the proxy's password.
    let sandbox = job.sandbox()?.bind_read_only(image, IMAGE).bind(&downloads, GIVEN).chdir(GIVEN);
    job.run(Access::without_mirror().run(sandbox, "", "sh").args(["-ec", DOWNLOAD, "sh", IMAGE]))?;
    unpack_download(job, &downloads, folder)
}

fn unpack_download(job: &mut Job<'_>, downloads: &Path, folder: &str) -> Result<()> {
    let mut names =
        fs::read_dir(downloads)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let name = names
        .find(|name| name.contains(".orig.tar") && !name.ends_with(".asc"))
        .context("apt fetched no source for rdma-core")?;
    // The archive may be a link, so only the sandbox looks it up.
    let sandbox = job.builder(&[], folder)?.bind_read_only(downloads, GIVEN);
    untar(job, sandbox, &format!("{GIVEN}/{name}"))
}

/// Copies the user's `source`, an archive or a folder, into the cache's `folder`.
pub(super) fn unpack_given(job: &mut Job<'_>, source: &Path, folder: &str) -> Result<()> {
    let sandbox = job.builder(&[], folder)?.bind_read_only(source, GIVEN);
    if source.is_dir() {
        job.run(sandbox.run("cp").args(["-R", &format!("{GIVEN}/."), "source"]))?;
    } else {
        untar(job, sandbox, GIVEN)
            .with_context(|| format!("cannot unpack {} as a tar archive", source.display()))?;
    }
    ensure!(
        Scratch(job.cache.path(folder)).read("source/libibverbs/driver.h").is_ok(),
        "{} is not rdma-core's source: it has no libibverbs/driver.h",
        source.display()
    );
    Ok(())
}

fn untar(job: &mut Job<'_>, sandbox: Sandbox, archive: &str) -> Result<()> {
    let script = r#"mkdir source; tar -xf "$1" -C source --strip-components=1 --no-same-owner --no-same-permissions"#;
    job.run(sandbox.run("sh").args(["-ec", script, "sh", archive]))
}

/// Completes the headers of the source in the cache's `folder`, in `build` beside it.
pub(super) fn configure(job: &mut Job<'_>, folder: &str) -> Result<()> {
    let options = ["-DNO_MAN_PAGES=1", "-DNO_PYVERBS=1", "-DENABLE_RESOLVE_NEIGH=0"];
    let mut cmake = job.builder(&[], folder)?.run("cmake");
    job.run(cmake.args(["-S", "source", "-B", "build"]).args(options))?;
    job.run(job.builder(&[], folder)?.run("make").args(["-C", "build", "kern-abi"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_cannot_choose_the_providers_folder() {
        let top = tempfile::tempdir().unwrap();
        let file = |suffix| {
            let header = format!(
                "#define PACKAGE_VERSION \"56.1\"\n#define VERBS_PROVIDER_SUFFIX \"{suffix}\"\n"
            );
            Scratch(top.path().into())
                .write("x/build/include/config.h", header.as_bytes())
                .unwrap();
            Interface::read(&Cache::at(top.path().into()), "x").ok().map(|it| it.provider_file)
        };
        assert_eq!(file("-rdmav34.so").unwrap(), "libvhca-rdmav34.so");
        assert_eq!(file("/../../outside"), None);
    }
}
