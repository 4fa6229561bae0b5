//! One boot of a node: its QEMU, the two processes that serve its files, and its init's serial port.

mod agent;
mod fault_port;

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};

use self::agent::Agent;
pub(crate) use self::{agent::Answer, fault_port::FaultPort};
use super::{Plan, clock::GuestClock, file_servers, folder::RunFolder, qemu};
use crate::{
    host::accel::{Accel, KvmFailed},
    power::Power,
    process::{Process, exit_code, tail},
};

/// Enough for a kernel's report of a panic.
const CONSOLE_LINES: usize = 60;
/// A file server ends when its QEMU does, and the sandbox of that QEMU takes a moment longer.
const QEMU_EXIT: Duration = Duration::from_secs(3);

/// An end of a node's QEMU that need not end the cluster.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Restart {
    #[error("node{0} has crashed, by a fault rule")]
    Crashed(u8),
    #[error("node{0} has rebooted")]
    Rebooted(u8),
}

pub(crate) struct Node {
    pub(crate) number: u8,
    /// The ssh connection that `vhca exec` shares.
    pub(crate) master: Option<Process>,
    power: Power,
    qemu: Process,
    accel: Accel,
    file_servers: [Process; 2],
    /// When a file server was first seen to have ended.
    file_server_ended: Option<Instant>,
    agent: Agent,
    pub(crate) is_ready: bool,
    /// The cluster has acted on `is_ready`.
    pub(crate) has_joined: bool,
    /// The latest answer to the latest request.
    pub(crate) answer: Option<Answer>,
    clock: GuestClock,
    /// The time of that answer or that request, by `clock`.
    last_exchange: Duration,
    console: PathBuf,
    /// What QEMU and the file servers print.
    log: PathBuf,
}

impl Node {
    pub(crate) fn start(
        plan: &Plan,
        folder: &RunFolder,
        power: &Power,
        number: u8,
        checkpoint: Option<&Path>,
    ) -> Result<Self> {
        let path = |suffix| folder.path().join(format!("node{number}.{suffix}"));
        let log = File::options().create(true).append(true).open(path("log"))?;
        log.set_len(0)?;
        let file_servers = file_servers::start(plan, folder, number, &log)?;
        let agent = Agent::new(folder.listen(&format!("node{number}.agent"))?)?;
        power.attach(number, folder.listen(&format!("node{number}.monitor"))?)?;
        let qemu =
            Process::background(&mut qemu::of_node(plan, folder, number, checkpoint)?, &log)?;
        Ok(Self {
            number,
            master: None,
            power: power.clone(),
            clock: GuestClock::new(qemu.id()),
            qemu,
            accel: plan.accel,
            file_servers,
            file_server_ended: None,
            agent,
            is_ready: false,
            has_joined: false,
            answer: None,
            last_exchange: Duration::ZERO,
            console: path("console"),
            log: path("log"),
        })
    }

    /// The time that the guest has had to run.
    pub(crate) fn time(&mut self) -> Duration {
        self.clock.now()
    }

    /// Whether QEMU has refused the checkpoint, which to it is an incoming migration.
    pub(crate) fn has_failed_to_resume(&self) -> bool {
        tail(&self.log, usize::MAX).contains("migration")
    }

    pub(crate) fn console_bytes(&self) -> u64 {
        self.console.metadata().map_or(0, |console| console.len())
    }

    /// Sends a request to the guest's init. [`Node::check`] takes the answers.
    pub(crate) fn ask(&mut self, request: &str) {
        self.agent.answers();
        self.agent.send(request);
        self.answer = None;
        self.last_exchange = self.time();
    }

    /// Takes the text that has come with the answers.
    pub(crate) fn take_text(&mut self) -> Vec<String> {
        std::mem::take(&mut self.agent.text)
    }

    /// The guest's time since the latest request, or since the guest last answered `Busy`.
    pub(crate) fn silence(&mut self) -> Duration {
        self.time() - self.last_exchange
    }

    /// Takes the guest's answers. Fails if QEMU or a file server has ended, maybe with a [`Restart`].
    pub(crate) fn check(&mut self) -> Result<()> {
        for answer in self.agent.answers() {
            match answer {
                Answer::Ready => self.is_ready = true,
                Answer::Busy => self.last_exchange = self.time(),
                _ => self.answer = Some(answer),
            }
        }
        let qemu = self.qemu.ended()?;
        if self.power.has_crashed(self.number) {
            bail!(Restart::Crashed(self.number));
        }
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
                (true, false) if self.power.has_reset(self.number) => {
                    bail!(Restart::Rebooted(self.number))
                }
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
    pub(crate) fn report(&self, problem: &str) -> String {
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
