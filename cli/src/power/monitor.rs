//! A node's QEMU as its monitor (QMP) shows it: its process, and why it has ended.

use std::{
    io::{self, Read, Write},
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
};

use rustix::{
    net::sockopt::socket_peercred,
    process::{PidfdFlags, pidfd_open},
};
use serde_json::Value;

pub(super) struct Monitor {
    listener: UnixListener,
    stream: Option<UnixStream>,
    /// A pidfd of QEMU, once that has connected. vhca's own child is only its sandbox.
    pub(super) qemu: Option<OwnedFd>,
    received: Vec<u8>,
    /// QEMU has ended, or is about to, because the guest has reset its machine.
    pub(super) has_seen_reset: bool,
}

impl Monitor {
    /// QEMU connects to `listener` when it starts.
    pub(super) fn new(listener: UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, stream: None, qemu: None, received: Vec::new(), has_seen_reset: false })
    }

    /// This fails if QEMU has not connected, or has ended, which its node reports.
    fn accept(&mut self) -> io::Result<()> {
        let (stream, _) = self.listener.accept()?;
        stream.set_nonblocking(true)?;
        self.qemu = Some(pidfd_open(socket_peercred(&stream)?.pid, PidfdFlags::empty())?);
        self.stream.insert(stream).write_all(br#"{"execute":"qmp_capabilities"}"#)
    }

    /// Takes QEMU's connection, and the events that have come.
    pub(super) fn update(&mut self) {
        if self.stream.is_none() {
            self.accept().ok();
        }
        // This ends with `WouldBlock`, and keeps what it has read.
        self.stream.iter_mut().for_each(|stream| _ = stream.read_to_end(&mut self.received));
        let end = self.received.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let lines: Vec<u8> = self.received.drain(..end).collect();
        for event in serde_json::Deserializer::from_slice(&lines).into_iter::<Value>().flatten() {
            self.has_seen_reset |=
                event["event"] == "SHUTDOWN" && event["data"]["reason"] == "guest-reset";
        }
    }
}
