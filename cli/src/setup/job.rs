//! One step of set-up at work: its commands, its log and its progress.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result, bail};

use super::stage;
use crate::{
    cache::Cache,
    credentials::{MIRROR_VARIABLE, redact},
    host::resources,
    process::{self, Process, tail},
    progress::Progress,
    sandbox::Sandbox,
    signals,
};

/// Where a build sees the cache.
pub(crate) const CACHE: &str = "/vhca";
const LINES_ON_FAILURE: usize = 60;
/// What debootstrap and apt say when they get no answer.
const UNREACHABLE: [&str; 3] = ["Failed getting release file", " resolving '", "Could not connect"];

pub(super) struct Job<'a> {
    pub(super) cache: &'a Cache,
    log: File,
    log_path: PathBuf,
    progress: Progress,
}

impl<'a> Job<'a> {
    pub(super) fn start(cache: &'a Cache, name: &str, title: &str) -> Result<Self> {
        Self::with(Progress::start(title), cache, name)
    }

    /// A job that runs while another shows its progress.
    pub(super) fn beside(cache: &'a Cache, name: &str, title: &str) -> Result<Self> {
        Self::with(Progress::unannounced(title), cache, name)
    }

    fn with(progress: Progress, cache: &'a Cache, name: &str) -> Result<Self> {
        let log_path = cache.file_in("logs", &format!("{name}.log"))?;
        let log = fs::write(&log_path, "")
            .and_then(|()| File::options().append(true).open(&log_path))
            .with_context(|| format!("cannot write {}", log_path.display()))?;
        Ok(Self { cache, log, log_path, progress })
    }

    /// Runs `command` to its end, with its output in the log.
    pub(super) fn run(&mut self, command: &mut Command) -> Result<()> {
        let arguments: Vec<_> =
            command.get_args().map(|argument| argument.to_string_lossy()).collect();
        let in_sandbox =
            arguments.split(|argument| argument == "--").next_back().unwrap_or_default();
        // A shell that only prepares for the command, and its `$0`, would bury it.
        let wrapper = in_sandbox.iter().position(|argument| argument.ends_with("exec \"$@\""));
        let in_sandbox =
            wrapper.and_then(|index| in_sandbox.get(index + 2..)).unwrap_or(in_sandbox);
        writeln!(self.log, "+ {}", redact(&in_sandbox.join(" ").replace('\n', "; ")))?;
        let mut process = Process::background(command, &self.log)?;
        let status = signals::wait_for(|| {
            self.progress.update(|| redact(&tail(&self.log_path, 1)));
            process.ended()
        });
        drop(process);
        self.redact_log();
        if status?.success() {
            return Ok(());
        }
        let end = tail(&self.log_path, LINES_ON_FAILURE);
        let hint = if end.contains("401  Unauthorized") {
            format!("\nThe set-up keeps no password. Give the mirror with it in {MIRROR_VARIABLE}.")
        } else if UNREACHABLE.iter().any(|sign| end.contains(sign)) {
            "\nThe mirror cannot be reached. Check the network and `http_proxy`, name another with `vhca setup --mirror`, \
             or `--import` a set-up that another machine has exported."
                .into()
        } else {
            String::new()
        };
        bail!(
            "{} failed. The log, {}, ends with:\n{end}{hint}",
            self.progress.title,
            self.log_path.display()
        )
    }

    /// apt leaves credentials out of its messages, but a program that it starts may not.
    fn redact_log(&self) {
        let bytes = fs::read(&self.log_path).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let public = redact(&text);
        if public != text {
            fs::write(&self.log_path, public).ok();
        }
    }

    /// Runs a quick `command`, and returns what it prints.
    pub(super) fn output(&self, command: &mut Command) -> Result<String> {
        let output = process::output(command);
        signals::check()?;
        output.with_context(|| format!("{} failed", self.progress.title))
    }

    /// Makes the empty folder in which the cache's `name` is built anew, and returns its path.
    pub(super) fn new_folder(&self, name: &str) -> Result<PathBuf> {
        stage::new_folder(self.cache, name)
    }

    /// Where the host has the root's file `path`.
    pub(super) fn in_root(&self, path: &str) -> PathBuf {
        self.cache.root().join(path.trim_start_matches('/'))
    }

    /// A sandbox with the root's tools, and with no capability, no network and no file of the host's.
    pub(super) fn sandbox(&self) -> Result<Sandbox> {
        Ok(Sandbox::read_only(&self.cache.root())?.unprivileged())
    }

    /// A sandbox for a build, which can read the cache's folders `inputs`, and starts and writes only
    /// in `scratch`. Afterwards the host must use that folder through a `Scratch`, unless only Debian's
    /// programs have run.
    pub(super) fn builder(&self, inputs: &[&str], scratch: &str) -> Result<Sandbox> {
        let inside = |name| format!("{CACHE}/{name}");
        let sandbox = inputs.iter().fold(self.sandbox()?, |sandbox, name| {
            sandbox.bind_read_only(&self.cache.path(name), inside(*name))
        });
        Ok(sandbox.bind(&self.cache.path(scratch), inside(scratch)).chdir(inside(scratch)))
    }

    pub(super) fn finish(self) {
        self.progress.finish();
    }
}

/// The option that makes `make` use every core.
pub(super) fn all_cores() -> String {
    format!("-j{}", resources::cores())
}
