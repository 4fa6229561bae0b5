//! One step of set-up at work: its commands, its log and its progress.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    cache::Cache,
    host::resources,
    process::{Process, tail},
    progress::Progress,
    sandbox::{self, Sandbox},
    signals,
};

/// Where a build sees the cache.
pub(crate) const CACHE: &str = "/vhca";
const LINES_ON_FAILURE: usize = 60;

pub(super) struct Job<'a> {
    pub(super) cache: &'a Cache,
    title: String,
    log: File,
    log_path: PathBuf,
    progress: Progress,
}

impl<'a> Job<'a> {
    pub(super) fn start(cache: &'a Cache, name: &str, title: &str) -> Result<Self> {
        Self::with(Progress::start(title), cache, name, title)
    }

    /// A job that runs while another shows its progress.
    pub(super) fn beside(cache: &'a Cache, name: &str, title: &str) -> Result<Self> {
        Self::with(Progress::unannounced(title), cache, name, title)
    }

    fn with(progress: Progress, cache: &'a Cache, name: &str, title: &str) -> Result<Self> {
        let log_path = cache.file_in("logs", &format!("{name}.log"))?;
        let log = File::create(&log_path)
            .with_context(|| format!("cannot write {}", log_path.display()))?;
        Ok(Self { cache, title: title.into(), log, log_path, progress })
    }

    /// Runs `command` to its end, with its output in the log.
    pub(super) fn run(&mut self, command: &mut Command) -> Result<()> {
        let arguments: Vec<_> =
            command.get_args().map(|argument| argument.to_string_lossy()).collect();
        let in_sandbox =
            arguments.split(|argument| argument == "--").next_back().unwrap_or_default();
        writeln!(self.log, "+ {}", in_sandbox.join(" "))?;
        let mut process = Process::background(command, &self.log)?;
        let status = signals::wait_for(|| {
            self.progress.update(|| tail(&self.log_path, 1));
            process.ended()
        })?;
        ensure!(
            status.success(),
            "{} failed. The log, {}, ends with:\n{}",
            self.title,
            self.log_path.display(),
            tail(&self.log_path, LINES_ON_FAILURE)
        );
        Ok(())
    }

    /// Runs a quick `command`, and returns what it prints.
    pub(super) fn output(&self, command: &mut Command) -> Result<String> {
        let output = command.stdin(Stdio::null()).output()?;
        signals::check()?;
        ensure!(
            output.status.success(),
            "{} failed: {}",
            self.title,
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Makes `name` an empty folder of the cache, and returns its path.
    pub(super) fn fresh_folder(&mut self, name: &str) -> Result<PathBuf> {
        let folder = self.cache.folder().join(name);
        if folder.exists() {
            self.run(
                sandbox::as_confined_root("rm").args(["-rf", "--one-file-system"]).arg(&folder),
            )?;
        }
        fs::create_dir(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
        Ok(folder)
    }

    /// A sandbox that can write to the cache, and starts in the cache's `folder`.
    pub(super) fn builder(&self, folder: &str) -> Result<Sandbox> {
        Ok(Sandbox::read_only(&self.cache.root())?
            .bind(self.cache.folder(), CACHE)
            .chdir(format!("{CACHE}/{folder}")))
    }

    pub(super) fn finish(self) {
        self.progress.finish();
    }
}

/// The option that makes `make` use every core.
pub(super) fn all_cores() -> String {
    format!("-j{}", resources::cores())
}
