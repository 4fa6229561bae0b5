//! Archives and container images, unpacked in the cache.
//!
//! tar, skopeo and umoci do the work, in a sandbox in which they can write to one new folder only.

use std::{
    env,
    fs::{self, DirBuilder, File},
    net::IpAddr,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use crate::{
    assets,
    cache::{self, Claim, ROOTS, path_variable},
    files, process,
    progress::say,
    sandbox::Sandbox,
    setup::{Goal, Setup, job::Job, scratch::Scratch},
    signals,
};

/// An unpacked root can take gigabytes.
const KEPT: usize = 4;
/// In a root's folder, the file with its name. Its users lock it, and its time is that of the last use.
const NAME: &str = "name";
/// The group of packages with skopeo and umoci.
const TOOLS: &str = "images";
const SCRIPT: &str = "qemu-config/unpack-root";
/// Where the sandbox has the new folder, the archive and the user's logins to registries.
const NEW: &str = "/run/new";
const GIVEN: &str = "/run/given";
const LOGINS: &str = "/run/auth.json";

/// A root in the cache, which stays there while this exists.
pub(super) struct Image {
    folder: PathBuf,
    config: Value,
    _in_use: File,
}

impl Image {
    fn open(folder: PathBuf) -> Option<Self> {
        let name = File::open(folder.join(NAME)).ok()?;
        name.lock_shared().ok()?;
        // Whoever had the lock has maybe deleted the root.
        name.metadata().ok().filter(|name| name.nlink() > 0)?;
        name.set_modified(SystemTime::now()).ok();
        let config = Scratch(folder.clone()).read("config.json").unwrap_or_default();
        Some(Self {
            folder,
            config: serde_json::from_slice(&config).unwrap_or_default(),
            _in_use: name,
        })
    }

    pub(super) fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    pub(super) fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let entries = self.config["config"]["Env"].as_array().into_iter().flatten();
        let entries = entries.filter_map(Value::as_str).filter(|entry| !entry.contains('\0'));
        entries.filter_map(|entry| entry.split_once('=')).filter(|(name, _)| !name.is_empty())
    }
}

impl Setup<'_> {
    /// Unpacks a root file system or an image from `archive`, unless that has been done since it changed.
    pub(super) fn unpack(&self, archive: &Path) -> Result<Image> {
        let name = archive.display().to_string();
        let file = fs::metadata(archive).with_context(|| format!("cannot read {name}"))?;
        ensure!(file.is_file(), "{name} is neither a folder nor an archive");
        File::open(archive).with_context(|| format!("cannot read {name}"))?;
        files::protect(archive);
        let version = (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        let archive = archive.canonicalize()?;
        let show = |sandbox: Sandbox| sandbox.bind_read_only(&archive, GIVEN);
        self.keep_root(&name, &format!("{version:?}"), |new| {
            self.run_step(new, &format!("unpacking {name}"), show, &["archive", GIVEN])?;
            if new.join("image").exists() {
                self.add_packages(&[TOOLS.into()])?;
                self.run_step(new, &format!("joining the layers of {name}"), show, &["layers"])?;
            }
            Ok(())
        })
    }

    /// Fetches the image at `reference`, unless the cache has the one that the registry has now.
    pub(super) fn pull(&self, reference: &str) -> Result<Image> {
        self.add_packages(&[TOOLS.into()])?;
        // As with docker, a registry on loopback may do without TLS.
        let verify = format!("tls-verify={}", !is_on_loopback(reference));
        let in_use = self.reach(Goal::Run)?;
        let mut skopeo =
            online(Sandbox::read_only(&self.cache.root())?.unprivileged()).run("skopeo");
        skopeo.args([
            "--command-timeout=1m",
            "inspect",
            "--raw",
            &format!("--{verify}"),
            reference,
        ]);
        let manifest = process::output(&mut skopeo)
            .map_err(|error| anyhow!("cannot fetch {reference}: {}", cause(&error.to_string())));
        drop(in_use);
        signals::check()?;
        match manifest {
            Ok(manifest) => self.keep_root(reference, &manifest, |new| {
                let arguments = ["pull", &format!("--src-{verify}"), reference];
                self.run_step(new, &format!("fetching {reference}"), online, &arguments)
            }),
            Err(error) => {
                let is_named = |root: &PathBuf| {
                    fs::read(root.join(NAME)).is_ok_and(|it| it == reference.as_bytes())
                };
                let Some(image) = self.roots().into_iter().find(is_named).and_then(Image::open)
                else {
                    return Err(error);
                };
                say(format_args!("using the image as it was last fetched: {error:#}"));
                Ok(image)
            }
        }
    }

    /// The root of this `version`. If the cache lacks it, `fill` makes it in a new folder.
    fn keep_root(
        &self,
        name: &str,
        version: &str,
        fill: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Image> {
        let roots = self.cache.folder().join(ROOTS);
        let folder = roots.join(assets::digest(&[], &format!("{name} {version}")));
        if let Some(image) = Image::open(folder.clone()) {
            return Ok(image);
        }
        drop(self.reach(Goal::Run)?);
        // An image may hold its owner's secrets.
        DirBuilder::new().recursive(true).mode(0o700).create(&roots)?;
        // Whoever prunes must not find the new folder before it is locked.
        let alone = self.cache.lock(Claim::SetUp)?;
        let new = tempfile::Builder::new().prefix("new-").tempdir_in(&roots)?.keep();
        let in_use = File::create(new.join(NAME))?;
        in_use.lock_shared()?;
        drop(alone);
        let filled = fill(&new).and_then(|()| Ok(fs::write(new.join(NAME), name)?));
        // Another vhca may have been quicker.
        if filled.is_err() || fs::rename(&new, &folder).is_err() {
            cache::remove(&new).ok();
        }
        filled?;
        let image = Image::open(folder);
        self.cache.lock(Claim::SetUp).map(|_alone| self.prune_roots())?;
        image.with_context(|| format!("cannot keep {name} in {}", roots.display()))
    }

    fn run_step(
        &self,
        new: &Path,
        title: &str,
        widen: impl Fn(Sandbox) -> Sandbox,
        arguments: &[&str],
    ) -> Result<()> {
        let _in_use = self.reach(Goal::Run)?;
        let _alone = self.cache.lock(Claim::SetUp)?;
        let mut job = Job::start(self.cache, "unpack-root", title)?;
        let script = self.cache.work_folder()?.join("unpack-root");
        assets::install(&script, assets::bytes(SCRIPT)?)?;
        let sandbox = job.sandbox()?.bind_read_only(&script, "/run/unpack-root");
        job.run(widen(sandbox).bind(new, NEW).chdir(NEW).run("/run/unpack-root").args(arguments))?;
        job.finish();
        Ok(())
    }

    /// The folders of the cache's roots, the last used first.
    fn roots(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.cache.folder().join(ROOTS)).into_iter().flatten().flatten();
        let mut roots: Vec<_> = entries.map(|entry| entry.path()).collect();
        roots.sort_by_cached_key(|root| {
            fs::metadata(root.join(NAME)).and_then(|it| it.modified()).ok()
        });
        roots.reverse();
        roots
    }

    /// Deletes the roots that have gone unused for longest, and what a killed vhca has left, which has no name.
    fn prune_roots(&self) {
        for (place, root) in self.roots().into_iter().enumerate() {
            let name = File::open(root.join(NAME));
            let is_whole = fs::metadata(root.join(NAME)).is_ok_and(|name| name.len() > 0);
            if (place >= KEPT || !is_whole) && name.iter().all(|name| name.try_lock().is_ok()) {
                fs::remove_file(root.join(NAME)).ok();
                cache::remove(&root).ok();
            }
        }
    }
}

/// Gives a sandbox the network, and the logins that podman or docker has saved.
fn online(sandbox: Sandbox) -> Sandbox {
    let docker =
        path_variable("DOCKER_CONFIG").or(env::home_dir().map(|home| home.join(".docker")));
    let files = [
        path_variable("REGISTRY_AUTH_FILE"),
        path_variable("XDG_RUNTIME_DIR").map(|folder| folder.join("containers/auth.json")),
        docker.map(|folder| folder.join("config.json")),
    ];
    let sandbox = sandbox.with_network().inherit(&["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"]);
    match files.into_iter().flatten().find(|file| file.is_file()) {
        Some(file) => sandbox.bind_read_only(&file, LOGINS).env("REGISTRY_AUTH_FILE", LOGINS),
        None => sandbox,
    }
}

/// skopeo logs a line of fields, whose last has the image's name and then the cause.
fn cause(logged: &str) -> String {
    let cause = logged.split_once(r#"\": "#).map_or(logged, |(_, cause)| cause);
    cause.trim_end_matches('"').replace(r#"\""#, "\"")
}

fn is_on_loopback(reference: &str) -> bool {
    let path = reference.trim_start_matches("docker://");
    let Some((registry, _)) = path.split_once('/') else { return false };
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_registry_on_loopback_may_do_without_tls() {
        for (reference, is_local) in [
            ("localhost:5000/a", true),
            ("127.0.0.1/a/b:1", true),
            ("localhost:1", false),
            ("localhost.example/a", false),
            ("127.0.0.1.example:5000/a", false),
        ] {
            assert_eq!(is_on_loopback(&format!("docker://{reference}")), is_local, "{reference}");
        }
    }
}
