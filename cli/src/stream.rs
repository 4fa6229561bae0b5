//! Writing to a pipe or a terminal whose reader may have stopped reading.
//!
//! vhca waits for a slow reader, so that nothing is lost. vhca gives up once the run must end.

use std::{
    io::{self, Write},
    os::fd::AsFd,
    sync::{
        LazyLock, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{FileType, fstat},
    io::Errno,
};

use crate::signals;

/// A pipe that polls as writable takes this much without blocking.
const PIPE_BUF: usize = 4096;
const TICK: Duration = Duration::from_millis(100);
/// How long a reader may pause after a signal.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);

static TIMEOUT_SECONDS: AtomicU64 = AtomicU64::new(u64::MAX);
static STDERR: LazyLock<Mutex<Stream<io::Stderr>>> =
    LazyLock::new(|| Mutex::new(Stream::new(io::stderr())));

/// From now on, a write fails if the reader takes nothing for this long.
pub(crate) fn limit_write_timeout(timeout: Duration) {
    TIMEOUT_SECONDS.fetch_min(timeout.as_secs(), Ordering::Relaxed);
}

/// How long a write waits for a reader that takes nothing.
pub(crate) fn write_timeout() -> Duration {
    let seconds = signals::check().map_or(0, |()| TIMEOUT_SECONDS.load(Ordering::Relaxed));
    Duration::from_secs(seconds).max(SHORTEST_TIMEOUT)
}

/// An output that never blocks for longer than the write timeout.
pub(crate) struct Stream<F> {
    file: F,
    is_regular: bool,
    /// How long the reader has taken nothing. This does not count while vhca is stopped.
    stalled: Duration,
}

impl<F: AsFd> Stream<F> {
    pub(crate) fn new(file: F) -> Self {
        let is_regular = fstat(&file)
            .is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::RegularFile);
        Self { file, is_regular, stalled: Duration::ZERO }
    }

    fn is_writable_within(&self, wait: Duration) -> io::Result<bool> {
        let wait = Timespec { tv_sec: 0, tv_nsec: wait.subsec_nanos().into() };
        match poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], Some(&wait)) {
            Err(Errno::INTR) => Ok(false),
            ready => Ok(ready? > 0),
        }
    }
}

impl<F: AsFd> Write for Stream<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.is_regular {
            return Ok(rustix::io::write(&self.file, bytes)?);
        }
        loop {
            let wait = if self.stalled < write_timeout() { TICK } else { Duration::ZERO };
            if self.is_writable_within(wait)? {
                // Whoever shares the file may have made it non-blocking, and filled it since.
                match rustix::io::write(&self.file, &bytes[..bytes.len().min(PIPE_BUF)]) {
                    Err(Errno::AGAIN) => {}
                    written => {
                        self.stalled = Duration::ZERO;
                        return Ok(written?);
                    }
                }
            }
            if wait.is_zero() {
                let seconds = self.stalled.as_secs();
                return Err(io::Error::other(format!("its reader took nothing for {seconds} s")));
            }
            self.stalled += wait;
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Standard error. A lock serializes its writers, so that none fills the room that another has polled for.
pub(crate) struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        STDERR.lock().unwrap_or_else(PoisonError::into_inner).write_all(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a report to standard output. A reader that has gone away is no error.
pub(crate) fn print(report: &str) -> anyhow::Result<()> {
    match Stream::new(io::stdout()).write_all(report.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the report")
        }
        _ => Ok(()),
    }
}
