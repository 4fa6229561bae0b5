//! Learning which of the guest's threads have had a signal while they wait for a lock.
//!
//! Linux's virtio-fs never sends FUSE_INTERRUPT, so `flock -w`, Ctrl-C and even SIGKILL would not end
//! such a wait. But the signal moves the thread to an uninterruptible sleep, which `/proc` shows. So
//! the server sends a line of thread ids to a serial port, and `watch_lock_waiters` in the guest
//! answers with those that are in that state.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    time::{Duration, Instant},
};

/// The server does not ask the guest about a wait that is shorter than this.
const LEAST_PAUSE: Duration = Duration::from_millis(100);
/// The pause is this many times what the last answer took, which bounds the guest's load.
const PAUSE_FACTOR: u32 = 5;
/// A guest that has rebooted since a question will never answer it.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_LINE_BYTES: usize = 16 * 1024;

/// A request that waits, and the guest's thread that made it.
#[derive(Clone, Copy)]
pub(crate) struct Waiter {
    pub(crate) unique: u64,
    pub(crate) thread: u32,
}

pub(crate) struct Interrupts {
    socket: PathBuf,
    port: Option<UnixStream>,
    received: Vec<u8>,
    /// The number of the last question, which its answer repeats.
    round: u64,
    /// The waiters that the open question names. A thread may have made another request since.
    asked: Vec<Waiter>,
    asked_at: Instant,
    due: Instant,
}

impl Interrupts {
    /// QEMU listens on `socket` for the other end of the serial port.
    pub(crate) fn new(socket: PathBuf) -> Self {
        let now = Instant::now();
        Self {
            socket,
            port: None,
            received: Vec::new(),
            round: 0,
            asked: Vec::new(),
            asked_at: now,
            due: now,
        }
    }

    /// Notes that a request has begun to wait, and no other does.
    pub(crate) fn postpone(&mut self) {
        self.due = self.due.max(Instant::now() + LEAST_PAUSE);
    }

    /// Returns the requests that are now known to be interrupted, and asks again if it is time.
    pub(crate) fn poll(&mut self, waiters: impl Iterator<Item = Waiter>) -> Vec<u64> {
        let now = Instant::now();
        if let Some(threads) = self.read_answer() {
            self.due =
                now + LEAST_PAUSE.max((now - self.asked_at).min(PATIENCE / 30) * PAUSE_FACTOR);
            let asked = self.asked.drain(..).filter(|waiter| threads.contains(&waiter.thread));
            return asked.map(|waiter| waiter.unique).collect();
        }
        if now >= self.due {
            self.asked = waiters.collect();
            self.asked_at = now;
            self.due = now + if self.ask().is_ok() { PATIENCE } else { LEAST_PAUSE };
        }
        Vec::new()
    }

    fn ask(&mut self) -> std::io::Result<()> {
        let port = match &mut self.port {
            Some(port) => port,
            none => none.insert(UnixStream::connect(&self.socket)?),
        };
        port.set_nonblocking(true)?;
        self.round += 1;
        let threads: String = self.asked.iter().map(|it| format!(" {}", it.thread)).collect();
        port.write_all(format!("{}{threads}\n", self.round).as_bytes())
    }

    /// The threads in the answer to the open question. The port also echoes the questions.
    fn read_answer(&mut self) -> Option<Vec<u32>> {
        // This ends with `WouldBlock`, and keeps what it has read.
        self.port.as_ref()?.take(MAX_LINE_BYTES as u64).read_to_end(&mut self.received).ok();
        let whole = self.received.iter().rposition(|&byte| byte == b'\n');
        let overlong = (self.received.len() > MAX_LINE_BYTES).then_some(MAX_LINE_BYTES);
        let lines: Vec<u8> = self.received.drain(..=whole.or(overlong)?).collect();
        let lead = format!("interrupted {}:", self.round);
        let lines = String::from_utf8_lossy(&lines);
        let threads = lines.lines().find_map(|line| line.strip_prefix(&lead))?;
        Some(threads.split_whitespace().filter_map(|thread| thread.parse().ok()).collect())
    }
}
