//! An ssh session on a node, with this process's standard streams.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, IsTerminal, PipeReader, Read, Write},
    os::fd::AsFd,
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};

use super::ssh::Login;
use crate::{
    files::{Stderr, Stream, identity},
    process::{Process, exit_code},
    signals,
};

const BUFFER_BYTES: usize = 1 << 16;

/// Without a terminal, the streams pass through vhca and ssh has a process group of its own. A signal
/// to vhca's group then leaves the way open for the command's last output, and vhca sees a full disk,
/// of which ssh would say nothing.
pub(crate) struct Session {
    ssh: Process,
    relays: Vec<JoinHandle<io::Result<()>>>,
}

impl Session {
    /// Runs a line of shell on `node`, or with none a shell. It has a terminal if the caller does.
    pub(crate) fn start(login: &Login, node: u8, line: &[OsString]) -> Result<Self> {
        // A terminal would mix the two outputs and rewrite line ends, so all three must be one.
        if io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal() {
            let ssh = Process::foreground(&mut login.with_terminal(node, line)?)?;
            return Ok(Self { ssh, relays: Vec::new() });
        }
        let mut ssh = login.batch(node, line)?;
        let (stdin, to_ssh) = io::pipe()?;
        spawn(move || feed(to_ssh))?;
        let (from_ssh, stderr) = io::pipe()?;
        let mut relays = vec![spawn(move || relay(from_ssh, Stderr))?];
        // After `2>&1` one pipe keeps the two outputs in order.
        let stdout = if is_same_file(io::stdout(), io::stderr())? {
            stderr.try_clone()?
        } else {
            let (from_ssh, stdout) = io::pipe()?;
            relays.push(spawn(move || relay(from_ssh, Stream::new(io::stdout())))?);
            stdout
        };
        Ok(Self { ssh: Process::detached(ssh.stdin(stdin).stdout(stdout).stderr(stderr))?, relays })
    }

    /// ssh's exit status, once it has ended and all its output has been passed on.
    pub(super) fn ended(&mut self) -> Result<Option<u8>> {
        let status = self.ssh.ended()?.filter(|_| self.relays.iter().all(JoinHandle::is_finished));
        let Some(status) = status else { return Ok(None) };
        for relay in self.relays.drain(..) {
            let relayed = relay.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            relayed.context("cannot write the command's output")?;
        }
        Ok(Some(exit_code(status)))
    }

    /// Returns the exit status.
    pub(crate) fn wait(mut self) -> Result<u8> {
        signals::wait_for(|| self.ended())
    }
}

fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    thread::Builder::new().name("vhca-relay".into()).spawn(work).context("cannot start a thread")
}

fn is_same_file(one: impl AsFd, other: impl AsFd) -> io::Result<bool> {
    let [one, other] =
        [one.as_fd(), other.as_fd()].map(|file| File::from(file.try_clone_to_owned()?).metadata());
    Ok(identity(&one?) == identity(&other?))
}

/// Passes standard input on. `io::copy` would splice, and hold the pipe's lock while it waits.
fn feed(mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match io::stdin().read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => to.write_all(&buffer[..length])?,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], None).ok();
            }
            Err(error) => return Err(error),
        }
    }
}

/// A reader that has gone is no error: closing `from` gives the command its own SIGPIPE.
fn relay(mut from: PipeReader, mut to: impl Write) -> io::Result<()> {
    match io::copy(&mut from, &mut to) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
        _ => Ok(()),
    }
}
