//! The host's programs that vhca needs, and the one command that installs them.

use std::{
    env,
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Result, bail, ensure};

use super::{distribution::Distribution, is_root, namespaces::require_namespaces};
use crate::{progress::say, signals};

/// The user has passed `--yes`.
static HAS_CONSENT: AtomicBool = AtomicBool::new(false);

pub(crate) fn set_consent(has_consent: bool) {
    HAS_CONSENT.store(has_consent, Ordering::Relaxed);
}

/// Work that needs programs of the host. Running guests, and importing a file, need none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Task {
    /// Importing a set-up from a URL.
    Download,
    /// Installing packages into the root, or building with it.
    Install,
    /// Making a root from a mirror.
    Bootstrap,
}

impl Task {
    fn programs(self) -> &'static [&'static str] {
        match self {
            Self::Download => &["curl"],
            Self::Install => &["bwrap"],
            Self::Bootstrap => &["bwrap", "debootstrap", "gpgv", "wget"],
        }
    }
}

/// The programs that the host lacks.
pub(crate) struct Missing {
    programs: Vec<&'static str>,
    distribution: Distribution,
}

impl Missing {
    pub(crate) fn find(task: Task) -> Self {
        let programs = task.programs().iter().copied().filter(|it| find_program(it).is_none());
        Self { programs: programs.collect(), distribution: Distribution::of_host() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.programs.is_empty()
    }

    /// Says what is missing, and how to supply it.
    pub(crate) fn advice(&self) -> String {
        let sudo = if is_root() { "" } else { "sudo " };
        let note = self.distribution.note(&self.programs);
        match self.remedy() {
            Some(remedy) => format!("{}. {note}Run:\n  {sudo}sh -c '{remedy}'", self.summary()),
            None => format!("{}. Install what has them.", self.summary()),
        }
    }

    fn summary(&self) -> String {
        format!("this machine lacks {}", self.programs.join(", "))
    }

    fn remedy(&self) -> Option<String> {
        self.distribution.install_command(&self.programs)
    }
}

/// Supplies what `task` needs, as root or with the user's consent, and otherwise says how to.
pub(crate) fn supply(task: Task) -> Result<()> {
    // Where bubblewrap is there and fails, no other package would help.
    if task != Task::Download && find_program("bwrap").is_some() {
        require_namespaces()?;
    }
    let missing = Missing::find(task);
    if missing.is_empty() {
        return Ok(());
    }
    let can_install = is_root() || find_program("sudo").is_some();
    let Some(remedy) = missing.remedy().filter(|_| can_install) else { bail!(missing.advice()) };
    let has_terminal = io::stdin().is_terminal() && io::stderr().is_terminal();
    if !is_root() && !HAS_CONSENT.load(Ordering::Relaxed) {
        ensure!(has_terminal, "{}\nWith --yes, vhca runs that itself.", missing.advice());
        ensure!(ask(&missing)?, "nothing has been installed, and the set-up needs those programs");
    }
    say(format_args!("{}; running as root: {remedy}", missing.summary()));
    let mut shell = Command::new(if is_root() { "env" } else { "sudo" });
    // Without a terminal nobody could type a password.
    shell.args((!is_root() && !has_terminal).then_some("-n"));
    shell.args(["env", "DEBIAN_FRONTEND=noninteractive", "sh", "-c", &remedy]);
    shell.stdin(Stdio::null()).stdout(io::stderr()).status()?;
    signals::check()?;
    let still_missing = Missing::find(task);
    ensure!(still_missing.is_empty(), still_missing.advice());
    supply(task)
}

fn ask(missing: &Missing) -> Result<bool> {
    write!(io::stderr(), "vhca: {}\nShall vhca run that now? [y/N] ", missing.advice())?;
    // Ctrl-C does not end a read, so the read has a thread of its own.
    let answer = signals::join(thread::spawn(|| io::stdin().lines().next()))?;
    let answer = answer.transpose()?.unwrap_or_default();
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

/// The path of one of the host's programs.
pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    // debootstrap is in /usr/sbin, which Debian leaves out of an ordinary user's PATH.
    let folders = env::split_paths(&path).chain(["/usr/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|program| program.is_file())
}
