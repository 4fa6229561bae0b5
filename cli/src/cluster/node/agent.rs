//! The host's end of a node's second serial port, on which its init takes requests.
//!
//! Unlike ssh, the port needs no handshake, and works whatever the command has done to the network.
//! `qemu-config/guest/agent.sh` is the other end.

use std::{
    io::{Read, Write},
    os::unix::net::{UnixListener, UnixStream},
};

use anyhow::Result;
use vhca_diagnosis::printable;

/// A guest that floods the port costs at most this many bytes in each poll.
const MAX_BYTES: usize = 4096;
const MAX_TEXT_LINES: usize = 2000;

/// A line from the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// The boot is over.
    Ready,
    /// The command of `vhca run` has not started.
    NoCommand,
    Running,
    /// The command has ended with this status.
    Ended(u8),
    /// The guest is still ending its processes, or writing their data back.
    Busy,
    /// All that the guest's processes wrote is on the host.
    Finished,
}

impl Answer {
    /// The port also echoes the host's requests, which are not answers.
    fn parse(line: &str) -> Option<Self> {
        Some(match line.strip_prefix("= ")? {
            "ready" => Self::Ready,
            "none" => Self::NoCommand,
            "running" => Self::Running,
            "busy" => Self::Busy,
            "finished" => Self::Finished,
            status => Self::Ended(status.parse().ok()?),
        })
    }
}

pub(crate) struct Agent {
    listener: UnixListener,
    port: Option<UnixStream>,
    received: Vec<u8>,
    /// The lines of text that have come before an answer.
    pub(crate) text: Vec<String>,
}

impl Agent {
    /// QEMU connects to `listener` when it starts.
    pub(crate) fn new(listener: UnixListener) -> Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, port: None, received: Vec::new(), text: Vec::new() })
    }

    /// A guest that does not take the request gives no answer, which the caller must expect anyway.
    pub(crate) fn send(&mut self, request: &str) {
        if let Some(port) = &mut self.port {
            port.write_all(format!("{request}\n").as_bytes()).ok();
        }
    }

    /// The answers that have come since the last call.
    pub(crate) fn answers(&mut self) -> Vec<Answer> {
        if self.port.is_none() {
            let port = self.listener.accept().ok().map(|(port, _)| port);
            self.port = port.filter(|port| port.set_nonblocking(true).is_ok());
        }
        if let Some(port) = &self.port {
            // This ends with `WouldBlock`, and keeps what it has read.
            port.take(MAX_BYTES as u64).read_to_end(&mut self.received).ok();
        }
        let end = match self.received.iter().rposition(|&byte| byte == b'\n') {
            Some(last) => last + 1,
            None => self.received.len().saturating_sub(MAX_BYTES),
        };
        let lines: Vec<u8> = self.received.drain(..end).collect();
        let lines = String::from_utf8_lossy(&lines);
        let text = lines.lines().filter_map(|line| line.strip_prefix("| ")).map(printable);
        self.text.extend(text.take(MAX_TEXT_LINES - self.text.len()));
        lines.lines().filter_map(Answer::parse).collect()
    }
}
