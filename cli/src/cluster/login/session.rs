//! An ssh session on a node, with this process's standard streams.

use std::{
    ffi::OsString,
    io::{self, IsTerminal, PipeReader, Read, Write},
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::fstat,
    io::{Errno, retry_on_intr},
    process::getpgrp,
    termios::tcgetpgrp,
};

use super::{Login, prefixed::Prefixed};
use crate::{
    process::{Process, exit_code},
    signals,
    stream::{Stderr, Stream},
};

const BUFFER_BYTES: usize = 1 << 16;
/// A slow reader's progress shows in steps of this size.
const RELAY_BYTES: usize = 4096;
/// How often a job in the background looks whether it has been brought to the foreground.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(100);

/// Without a terminal, the streams pass through vhca and ssh has a process group of its own. A signal
/// to vhca's group then leaves the way open for the command's last output, and vhca sees a full disk,
/// of which ssh would say nothing.
pub(crate) struct Session {
    ssh: Process,
    relays: Vec<JoinHandle<io::Result<()>>>,
    relayed: Arc<AtomicUsize>,
}

impl Session {
    /// Runs a line of shell on `node`, or a shell if `line` is empty. The session has a terminal if
    /// vhca has.
    pub(crate) fn start(login: &Login, node: u8, line: &[OsString]) -> Result<Self> {
        Self::start_with(login, node, line, login.batch(node, line)?)
    }

    /// Like [`Session::start`], with the command to use if there is no terminal.
    pub(crate) fn start_with(
        login: &Login,
        node: u8,
        line: &[OsString],
        mut ssh: Command,
    ) -> Result<Self> {
        let relayed = Arc::<AtomicUsize>::default();
        // A terminal would mix the two outputs and rewrite line ends, so all three must be one.
        let is_terminal =
            io::stdin().is_terminal() && io::stdout().is_terminal() && io::stderr().is_terminal();
        if is_terminal && !is_in_background() {
            let ssh = Process::foreground(&mut login.with_terminal(node, line)?)?;
            return Ok(Self { ssh, relays: Vec::new(), relayed });
        }
        let (stdin, to_ssh) = io::pipe()?;
        spawn(move || feed(to_ssh))?;
        let (from_ssh, stderr) = io::pipe()?;
        let mut relays = vec![relay(from_ssh, Stderr, &relayed)?];
        // After `2>&1` one pipe keeps the two outputs in order.
        let [out, err] = [fstat(io::stdout())?, fstat(io::stderr())?];
        let stdout = if (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino) {
            stderr.try_clone()?
        } else {
            let (from_ssh, stdout) = io::pipe()?;
            relays.push(relay(from_ssh, Stream::new(io::stdout()), &relayed)?);
            stdout
        };
        let ssh = Process::detached(ssh.stdin(stdin).stdout(stdout).stderr(stderr))?;
        Ok(Self { ssh, relays, relayed })
    }

    /// Runs `ssh` with no input, and puts the name of `node` before each line of its output.
    pub(crate) fn prefixed(node: u8, mut ssh: Command) -> Result<Self> {
        let relayed = Arc::<AtomicUsize>::default();
        let [(from_stdout, stdout), (from_stderr, stderr)] = [io::pipe()?, io::pipe()?];
        let relays = vec![
            relay(from_stdout, Prefixed::new(node, Stream::new(io::stdout())), &relayed)?,
            relay(from_stderr, Prefixed::new(node, Stderr), &relayed)?,
        ];
        let ssh = Process::detached(ssh.stdin(Stdio::null()).stdout(stdout).stderr(stderr))?;
        Ok(Self { ssh, relays, relayed })
    }

    /// The bytes of output that have been passed on.
    pub(crate) fn relayed(&self) -> usize {
        self.relayed.load(Ordering::Relaxed)
    }

    /// ssh's exit status, once it has ended and all its output has been passed on.
    pub(crate) fn ended(&mut self) -> Result<Option<u8>> {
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

/// Whether using the terminal would stop this process, as after `&` or under `timeout` in a script.
fn is_in_background() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}

/// Passes standard input on. `io::copy` would splice, and hold the pipe's lock while it waits.
fn feed(mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        retry_on_intr(|| poll(&mut [PollFd::new(&io::stdin(), PollFlags::IN)], None))?;
        if is_in_background() {
            thread::sleep(BACKGROUND_PAUSE);
            continue;
        }
        match rustix::io::read(io::stdin(), &mut buffer[..]) {
            Ok(0) => return Ok(()),
            Err(Errno::AGAIN | Errno::INTR) => {}
            length => to.write_all(&buffer[..length?])?,
        }
    }
}

/// A reader that has gone is no error: closing `from` gives the command its own SIGPIPE.
fn relay(
    mut from: PipeReader,
    mut to: impl Write + Send + 'static,
    relayed: &Arc<AtomicUsize>,
) -> Result<JoinHandle<io::Result<()>>> {
    let relayed = Arc::clone(relayed);
    let mut buffer = [0; RELAY_BYTES];
    spawn(move || {
        loop {
            let length = from.read(&mut buffer)?;
            match if length > 0 { to.write_all(&buffer[..length]) } else { to.flush() } {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                Ok(()) if length > 0 => relayed.fetch_add(length, Ordering::Relaxed),
                written => return written,
            };
        }
    })
}
