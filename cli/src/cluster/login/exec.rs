//! `vhca exec`: a command on one node of a running cluster, or on all.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    os::unix::ffi::OsStrExt,
    time::Instant,
};

use anyhow::{Result, bail, ensure};
use rustix::process::Signal;

use super::{GRACE, Login, Session};
use crate::{
    args::Nodes,
    exit::BadOption,
    process::Process,
    progress::say,
    signals::{self, Deferral, Interrupted},
};

/// The command reaches the guest in one variable, which Linux limits to 128 KiB.
const MAX_COMMAND_BYTES: usize = 100 << 10;
const SSH_FAILURE: u8 = 255;

/// The command on one node.
struct Job {
    node: u8,
    session: Session,
    status: Option<u8>,
}

struct Jobs<'a> {
    login: &'a Login,
    /// Tells these sessions from others, in `qemu-config/guest/session.sh`.
    token: u64,
    list: Vec<Job>,
}

/// Returns the command's status, or on several nodes the first that is not zero.
pub(crate) fn run(login: &Login, nodes: Option<Nodes>, command: &[OsString]) -> Result<u8> {
    let _deferral = Deferral::new();
    let chosen = match nodes {
        Some(Nodes::One(node)) => vec![node],
        Some(Nodes::All) if !login.nodes().is_empty() => login.nodes().into(),
        _ => vec![login.choose(None)],
    };
    // A node that is down fails the whole, but only after the others have run.
    let (mut up, mut all_were_up) = (Vec::new(), Ok(()));
    for node in chosen {
        match login.check_is_up(node) {
            Ok(()) => up.push(node),
            Err(error) => std::mem::replace(&mut all_were_up, Err(error)).unwrap_or_else(say),
        }
    }
    let mut jobs = Jobs::start(login, up, nodes == Some(Nodes::All), command)?;
    if let Err(error) = signals::wait_for(|| jobs.have_ended().map(|it| it.then_some(()))) {
        let Some(&Interrupted(signal)) = error.downcast_ref() else { return Err(error) };
        if !jobs.stop(signal.into())? {
            jobs.stop(Signal::KILL.as_raw())?;
            say(format_args!(
                "the command had not ended {} s after signal {signal}",
                GRACE.as_secs()
            ));
            return Err(error);
        }
    }
    let failures =
        jobs.list.iter().filter_map(|job| Some((job.node, job.status.filter(|&it| it != 0)?)));
    let failures: Vec<_> = failures.collect();
    for &(node, status) in &failures {
        if status == SSH_FAILURE {
            let mut confirmation = jobs.ask(node, &format!("vhca_confirm {}", jobs.token))?;
            let confirmed = signals::wait_for_clean_up(|| confirmation.ended())?;
            ensure!(confirmed.success(), "the connection to node{node} was lost");
        }
        if nodes == Some(Nodes::All) {
            say(format_args!("the command has ended with status {status} on node{node}"));
        }
    }
    all_were_up.map(|()| failures.first().map_or(0, |failure| failure.1))
}

impl<'a> Jobs<'a> {
    fn start(
        login: &'a Login,
        nodes: Vec<u8>,
        is_prefixed: bool,
        command: &[OsString],
    ) -> Result<Self> {
        let token = fastrand::u64(..);
        let words = shlex::bytes::try_join(command.iter().map(|word| word.as_bytes()))?;
        if words.len() > MAX_COMMAND_BYTES {
            bail!(BadOption(format!(
                "the command has {} bytes with its quotes, and at most {MAX_COMMAND_BYTES} are allowed",
                words.len()
            )));
        }
        let line = [format!("vhca_exec {token}").into(), OsStr::from_bytes(&words).into()];
        let start = |node| {
            let ssh = login.quick(node, &line)?;
            let session = match is_prefixed {
                true => Session::prefixed(node, ssh)?,
                false => Session::start_with(login, node, &line, ssh)?,
            };
            Ok(Job { node, session, status: None })
        };
        Ok(Self { login, token, list: nodes.into_iter().map(start).collect::<Result<_>>()? })
    }

    fn have_ended(&mut self) -> Result<bool> {
        for job in self.list.iter_mut().filter(|job| job.status.is_none()) {
            job.status = job.session.ended()?;
        }
        Ok(self.list.iter().all(|job| job.status.is_some()))
    }

    /// Passes a signal on. Returns whether the commands have then ended in time.
    fn stop(&mut self, signal: i32) -> Result<bool> {
        let line = format!("vhca_signal {} {signal}", self.token);
        let running = self.list.iter().filter(|job| job.status.is_none());
        let _senders = running.map(|job| self.ask(job.node, &line)).collect::<Result<Vec<_>>>()?;
        let start = Instant::now();
        signals::wait_for_clean_up(|| {
            let have_ended = self.have_ended()?;
            Ok((have_ended || start.elapsed() > GRACE).then_some(have_ended))
        })
    }

    fn ask(&self, node: u8, line: &str) -> Result<Process> {
        let mut ssh = self.login.quick(node, &[format!("vhca_own; {line}").into()])?;
        Process::background(&mut ssh, &File::options().write(true).open("/dev/null")?)
    }
}
