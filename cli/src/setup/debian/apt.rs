//! The root's apt, with the mirror and the pinned versions of this set-up.
//!
//! apt's sources, lists and downloads are in the cache's folder `apt`, and never in the root. So apt
//! can answer questions while guests use the root, and a download outlasts an attempt that fails.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::{Access, Config, Mirror, Versions, access::SNAPSHOTS_VARIABLE, mirror, root};
use crate::{assets, credentials, sandbox::Sandbox, setup::job::Job, signals};

const FOLDER: &str = "apt";
const IN_SANDBOX: &str = "/run/apt";
const SETTINGS: &str = r#"Dir::Etc::SourceList "/run/apt/sources.list";
Dir::Etc::SourceParts "/dev/null";
Dir::Etc::Preferences "/run/apt/preferences";
Dir::State::Lists "/run/apt/lists";
Dir::Cache "/run/apt/cache";
APT::Install-Recommends "false";
APT::Get::Assume-Yes "true";
APT::Get::allow-downgrades "true";
APT::Cmd::Pattern-Only "true";
APT::Protect-Kernels "false";
APT::AutoRemove::RecommendsImportant "false";
APT::AutoRemove::SuggestsImportant "false";
"#;
const SOURCE_OPTIONS: &str =
    "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg,/run/apt/keyring.gpg";

/// The root's apt, whose caller must hold the claim `SetUp`.
pub(crate) struct Apt {
    root: PathBuf,
    folder: PathBuf,
    access: Access,
    /// The entries of sources.list for the live mirror.
    sources: String,
}

impl Apt {
    /// apt with no source, which can only remove packages.
    pub(super) fn offline(job: &Job<'_>) -> Result<Self> {
        for folder in ["lists/partial", "cache/archives/partial"] {
            job.cache.file_in(&format!("{FOLDER}/{folder}"), "")?;
        }
        let apt = Self {
            root: job.cache.root(),
            folder: job.cache.folder().join(FOLDER),
            access: Access::of_host()?,
            sources: String::new(),
        };
        apt.write("sources.list", "")?;
        apt.write("preferences", "")?;
        Ok(apt)
    }

    /// Fetches the lists of `mirror`.
    pub(crate) fn open(job: &mut Job<'_>, mirror: &Mirror) -> Result<Self> {
        let apt =
            Self { sources: mirror.sources(job.cache, SOURCE_OPTIONS)?, ..Self::offline(job)? };
        mirror::write_keyring(job.cache)?;
        apt.update(job, &apt.sources)?;
        mirror.remember(job.cache)?;
        Ok(apt)
    }

    fn update(&self, job: &mut Job<'_>, sources: &str) -> Result<()> {
        self.write("sources.list", sources)?;
        job.run(self.query("apt-get")?.args(["update", "--error-on=any"]))
    }

    /// Holds all that is built from the sources of the pinned packages at their versions.
    pub(super) fn pin(&self, job: &Job<'_>, versions: &Versions) -> Result<()> {
        let mut preferences = String::new();
        for (name, version) in &versions.packages {
            let record = job.output(self.query("apt-cache")?.args(["show", name]))?;
            let source =
                record.lines().find_map(|line| line.strip_prefix("Source: ")?.split(' ').next());
            let source = source.unwrap_or(name);
            preferences +=
                &format!("Package: src:{source}\nPin: version {version}\nPin-Priority: 1001\n\n");
        }
        self.write("preferences", &preferences)
    }

    /// Checks that `apt-get install` would work with these arguments. If the mirror lacks a
    /// version, the snapshot becomes a second source, and apt takes from it only what is missing.
    pub(super) fn locate(
        &self,
        job: &mut Job<'_>,
        versions: &Versions,
        arguments: &[String],
    ) -> Result<()> {
        let simulate = |job: &mut Job<'_>| {
            job.run(
                self.query("apt-get")?.args(["install", "--simulate", "--quiet=2"]).args(arguments),
            )
        };
        if simulate(job).is_ok() {
            return Ok(());
        }
        // A root that has come from another mirror may have a newer library than this mirror's -dev
        // package needs. At this priority apt downgrades it.
        let suite = Config::load()?.suite;
        let mut preferences = fs::read_to_string(self.folder.join("preferences"))?;
        preferences +=
            &format!("Package: *\nPin: release n=/^{suite}(-security)?$/\nPin-Priority: 1000\n");
        self.write("preferences", &preferences)?;
        self.or_from_snapshot(job, versions, simulate)
    }

    /// Fetches the upstream archive of the source package `request` into the host's `folder`.
    pub(crate) fn fetch_source(
        &self,
        job: &mut Job<'_>,
        versions: &Versions,
        request: &str,
        folder: &Path,
    ) -> Result<()> {
        self.or_from_snapshot(job, versions, |job| {
            let sandbox = job.sandbox()?.bind(folder, "/run/source").chdir("/run/source");
            let arguments = ["source", "--tar-only", "--download-only", request];
            job.run(self.run(sandbox, "apt-get").args(arguments))
        })
    }

    fn or_from_snapshot(
        &self,
        job: &mut Job<'_>,
        versions: &Versions,
        attempt: impl Fn(&mut Job<'_>) -> Result<()>,
    ) -> Result<()> {
        if attempt(job).is_ok() {
            return Ok(());
        }
        signals::check()?;
        let url = self.snapshots(job)?.replace("@SNAPSHOTID@", &versions.snapshot);
        let snapshot = mirror::entries(&Config::load()?, &url, SOURCE_OPTIONS);
        self.update(job, &(self.sources.clone() + &snapshot))?;
        attempt(job)
    }

    /// Forgets the snapshot and the pins.
    pub(super) fn reset(&self, job: &mut Job<'_>) -> Result<()> {
        self.write("preferences", "")?;
        self.update(job, &self.sources)
    }

    /// The URL of the snapshots, with `@SNAPSHOTID@` in place of the time.
    fn snapshots(&self, job: &Job<'_>) -> Result<String> {
        if let Some(url) = env::var(SNAPSHOTS_VARIABLE).ok().filter(|url| !url.is_empty()) {
            return Ok(credentials::strip(&url));
        }
        let dump = ["dump", "--format=%v", "Acquire::Snapshots::URI::Origin::Debian"];
        job.output(self.query("apt-config")?.args(dump))
    }

    /// Runs a program that cannot change the root.
    pub(crate) fn query(&self, program: &str) -> Result<Command> {
        Ok(self.run(Sandbox::read_only(&self.root)?.unprivileged(), program))
    }

    /// Runs a program in `sandbox`, where apt has these sources and pins.
    fn run(&self, sandbox: Sandbox, program: &str) -> Command {
        self.access.run(sandbox.bind(&self.folder, IN_SANDBOX), SETTINGS, program)
    }

    /// Runs a shell script as root of the staged root.
    pub(super) fn change(
        &self,
        job: &mut Job<'_>,
        script: &str,
        arguments: &[String],
    ) -> Result<()> {
        let mut fakeroot = self.run(root::staged(job)?, "fakeroot-sysv");
        job.run(fakeroot.args(root::as_fake_root(script)).args(arguments))?;
        root::close(&job.cache.root())?;
        let downloads = self.folder.join("cache/archives");
        fs::remove_dir_all(&downloads)
            .and_then(|()| fs::create_dir_all(downloads.join("partial")))
            .with_context(|| format!("cannot empty {}", downloads.display()))
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        assets::install(&self.folder.join(name), text.as_bytes())
    }
}
