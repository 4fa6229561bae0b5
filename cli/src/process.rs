//! Child processes that never outlive their owner, and their logs.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{Read, Seek, SeekFrom},
    os::unix::{
        fs::MetadataExt,
        process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    io::Errno,
    process::{
        Pid, Signal, WaitOptions, getpgrp, getpid, getppid, kill_process_group,
        set_child_subreaper, set_parent_process_death_signal, waitpgid,
    },
    stdio::stdin,
    termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr},
};

use crate::credentials::redact;

/// Makes this process the parent of its orphaned descendants, so that it can wait for their end.
pub(crate) fn adopt_orphans() -> Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// A command for this program, even if a newer build has taken its path.
pub(crate) fn own_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("vhca");
    command
}

/// A command for a `program` that has no sandbox, and that must still die when vhca does.
pub(crate) fn tethered(program: impl AsRef<OsStr>) -> Command {
    let mut command = own_program();
    command.args(["tether", &std::process::id().to_string(), "--"]).arg(program);
    command
}

/// Becomes the program of [`tethered`], and so returns only on failure.
pub(crate) fn tether(parent: i32, program: &OsStr, arguments: &[OsString]) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid() == Pid::from_raw(parent.max(0)), "the parent process has ended");
    Err(Command::new(program).args(arguments).exec())
        .with_context(|| format!("cannot run {}", program.display()))
}

/// A child that is killed when this is dropped.
pub(crate) struct Process {
    child: Child,
    leads_group: bool,
    /// The terminal's settings before a foreground child could change them.
    terminal: Option<Termios>,
}

impl Process {
    /// Starts `command` in a group of its own, out of reach of the terminal, writing to `log`.
    pub(crate) fn background(command: &mut Command, log: &File) -> Result<Self> {
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        Self::detached(command)
    }

    /// Starts `command` in a group of its own, with the streams that it has.
    pub(crate) fn detached(command: &mut Command) -> Result<Self> {
        Self::spawn(command.process_group(0), true)
    }

    /// Starts `command` where it can use the terminal.
    pub(crate) fn foreground(command: &mut Command) -> Result<Self> {
        Self::spawn(command, false)
    }

    fn spawn(command: &mut Command, leads_group: bool) -> Result<Self> {
        let terminal = tcgetattr(stdin()).ok().filter(|_| !leads_group);
        let child = command
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { child, leads_group, terminal })
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// The exit status, if the process has ended.
    pub(crate) fn ended(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let group = Pid::from_child(&self.child);
        let is_running = matches!(self.child.try_wait(), Ok(None));
        // Once the leader has been waited for, its number may be another process's.
        if self.leads_group && is_running {
            kill_process_group(group, Signal::KILL).ok();
        }
        self.child.kill().ok();
        self.child.wait().ok();
        // A killed ssh leaves the terminal raw. Only the terminal's own job may mend that.
        if let Some(settings) = &self.terminal
            && is_running
            && tcgetpgrp(stdin()) == Ok(getpgrp())
        {
            tcsetattr(stdin(), OptionalActions::Now, settings).ok();
        }
        while self.leads_group
            && matches!(waitpgid(group, WaitOptions::empty()), Ok(_) | Err(Errno::INTR))
        {}
    }
}

/// Removes a path when this is dropped or, even by SIGKILL, when vhca dies.
///
/// The guard is a shell that waits for the end of a pipe which only vhca holds.
pub(crate) struct CleanupGuard(Child);

impl CleanupGuard {
    /// Guards a private folder, with all that is in it.
    pub(crate) fn of_folder(path: &Path) -> Result<Self> {
        // A process that is dying with vhca may still add a file, hence the second try.
        Self::start(r#"rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }"#, path)
    }

    /// Guards a file at a path of the user's. Whatever has taken its place by then stays.
    pub(crate) fn of_file(path: &Path) -> Result<Self> {
        let file = path.symlink_metadata()?;
        let identity = format!("{}:{}", file.dev(), file.ino());
        let removal = format!(r#"[ "$(stat -c %d:%i -- "$1")" = {identity} ] && rm -f -- "$1""#);
        Self::start(&removal, path)
    }

    fn start(removal: &str, path: &Path) -> Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell
            .args(["-c", &format!("trap '' HUP INT TERM; read -r _; {removal}"), "vhca-cleanup"])
            .arg(std::path::absolute(path)?)
            .current_dir("/")
            .process_group(0);
        Ok(Self(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }
}

impl Drop for CleanupGuard {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        self.0.wait().ok();
    }
}

/// Runs a quick `command`, and returns its standard output. If it fails, the error is its standard error.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    ensure!(output.status.success(), redact(String::from_utf8_lossy(&output.stderr).trim()));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The status that a shell would report.
pub(crate) fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// The last `lines` lines of a log, without control characters. A missing log gives an empty string.
pub(crate) fn tail(log: &Path, lines: usize) -> String {
    const BYTES: u64 = 16 * 1024;
    let mut bytes = Vec::new();
    if let Ok(mut file) = File::open(log) {
        let start = file.metadata().map_or(0, |file| file.len().saturating_sub(BYTES));
        file.seek(SeekFrom::Start(start)).and_then(|_| file.read_to_end(&mut bytes)).ok();
    }
    let text = String::from_utf8_lossy(&bytes).replace(|c: char| c.is_control() && c != '\n', "");
    let all: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    all[all.len().saturating_sub(lines)..].join("\n")
}
