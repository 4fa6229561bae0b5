//! One node: its QEMU, the two processes that serve its files, and its init's serial port.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};

use super::{
    Plan,
    agent::{Agent, Answer},
    clock::GuestClock,
    file_servers,
    folder::RunFolder,
    qemu,
};
use crate::{
    host::accel::{Accel, KvmFailed},
    process::{Process, exit_code, tail},
};

/// Enough for a kernel's report of a panic.
const CONSOLE_LINES: usize = 60;
/// A file server ends when its QEMU does, and the sandbox of that QEMU takes a moment longer.
const QEMU_EXIT: Duration = Duration::from_secs(3);

pub(super) struct Node {
    pub(super) number: u8,
    qemu: Process,
    accel: Accel,
    file_servers: [Process; 2],
    /// When a file server was first seen to have ended.
    file_server_ended: Option<Instant>,
    agent: Agent,
    pub(super) is_ready: bool,
    /// The latest answer to the latest request.
    pub(super) answer: Option<Answer>,
    clock: GuestClock,
    /// The time of that answer or that request, by `clock`.
    last_exchange: Duration,
    console: PathBuf,
    /// What QEMU and the file servers print.
    log: PathBuf,
}

impl Node {
    pub(super) fn start(
        plan: &Plan,
        folder: &RunFolder,
        number: u8,
        checkpoint: Option<&Path>,
    ) -> Result<Self> {
        let path = |suffix| folder.path().join(format!("node{number}.{suffix}"));
        let log = File::options().create(true).append(true).open(path("log"))?;
        log.set_len(0)?;
        let file_servers = file_servers::start(plan, folder, number, &log)?;
        let agent = Agent::new(folder.listen(&format!("node{number}.agent"))?)?;
        let qemu =
            Process::background(&mut qemu::of_node(plan, folder, number, checkpoint)?, &log)?;
        Ok(Self {
            number,
            clock: GuestClock::new(qemu.id()),
            qemu,
            accel: plan.accel,
            file_servers,
            file_server_ended: None,
            agent,
            is_ready: false,
            answer: None,
            last_exchange: Duration::ZERO,
            console: path("console"),
            log: path("log"),
        })
    }

    /// The time that the guest has had to run.
    pub(super) fn time(&mut self) -> Duration {
        self.clock.now()
    }

    /// Whether QEMU has refused the checkpoint, which to it is an incoming migration.
    pub(super) fn has_failed_to_resume(&self) -> bool {
        tail(&self.log, usize::MAX).contains("migration")
    }

    pub(super) fn console_bytes(&self) -> u64 {
        self.console.metadata().map_or(0, |console| console.len())
    }

    /// Sends a request to the guest's init. [`Node::check`] takes the answers.
    pub(super) fn ask(&mut self, request: &str) {
        self.agent.answers();
        self.agent.send(request);
        self.answer = None;
        self.last_exchange = self.time();
    }

    /// Takes the text that has come with the answers.
    pub(super) fn take_text(&mut self) -> Vec<String> {
        std::mem::take(&mut self.agent.text)
    }

    /// The guest's time since the latest request, or since the guest last answered `Busy`.
    pub(super) fn silence(&mut self) -> Duration {
        self.time() - self.last_exchange
    }

    /// Takes the guest's answers. Fails if QEMU or a file server has ended.
    pub(super) fn check(&mut self) -> Result<()> {
        for answer in self.agent.answers() {
            match answer {
                Answer::Ready => self.is_ready = true,
                Answer::Busy => self.last_exchange = self.time(),
                _ => self.answer = Some(answer),
            }
        }
        let qemu = self.qemu.ended()?;
        if self.accel == Accel::Kvm
            && let Some(failure) = KvmFailed::find(&tail(&self.log, usize::MAX), qemu.is_some())
        {
            return Err(anyhow!(failure).context(format!("node{} cannot run", self.number)));
        }
        let mut lost = None;
        let names = ["the server of its root", "the server of its shared folder"];
        for (server, name) in self.file_servers.iter_mut().zip(names) {
            // Unless a signal has killed it, a server that ends with QEMU has only followed it.
            let end = server.ended()?.filter(|status| qemu.is_none() || exit_code(*status) > 128);
            lost = lost.or(end.map(|status| describe_end(name, status)));
        }
        if let Some(lost) = lost
            && (qemu.is_some()
                || self.file_server_ended.get_or_insert_with(Instant::now).elapsed() > QEMU_EXIT)
        {
            bail!(self.report(&format!("has lost its files: {lost}")));
        }
        if let Some(status) = qemu {
            let has_panicked = tail(&self.console, usize::MAX).contains("Kernel panic");
            let problem = match (self.is_ready, has_panicked) {
                (false, _) => "failed to boot",
                (true, true) => "had a kernel panic",
                (true, false) => "has stopped",
            };
            bail!(self.report(&match status.success() {
                true => problem.into(),
                false => format!("{problem}: {}", describe_end("its QEMU", status)),
            }));
        }
        Ok(())
    }

    /// Says what went wrong with the node, and what it last printed.
    pub(super) fn report(&self, problem: &str) -> String {
        let mut report = format!("node{} {problem}", self.number);
        for (source, path) in [("Its console", &self.console), ("QEMU's log", &self.log)] {
            let end = tail(path, CONSOLE_LINES);
            if !end.is_empty() {
                report += &format!("\n{source} ends with:\n  {}", end.replace('\n', "\n  "));
            }
        }
        report
    }
}

/// A process that is killed, for lack of memory say, leaves no message in any log.
fn describe_end(name: &str, status: ExitStatus) -> String {
    match exit_code(status) {
        code @ 129.. => format!("signal {} killed {name}", code - 128),
        code => format!("{name} ended with status {code}"),
    }
}
