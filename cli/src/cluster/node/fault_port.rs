//! The host's end of a node's fourth serial port, on which the guest's own `vhca fault` asks.
//!
//! `qemu-config/guest/bin/vhca` sends STX, a token and its arguments with a NUL after each, and ETX.
//! Each line of the answer begins with that token, since an earlier asker may have been killed.

use std::{
    ffi::OsStr,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        net::{UnixListener, UnixStream},
    },
    thread,
};

use anyhow::Result;
use clap::Parser;
use vhca_server::Server;

use crate::{args::tools::GuestCommand, control::faults::Change, power::Power};

const START: u8 = 0x02;
const END: u8 = 0x03;
/// The guest's command refuses more, since it could get no answer.
const MAX_REQUEST_BYTES: u64 = 1 << 16;

/// All that a guest can act on.
#[derive(Clone)]
pub(crate) struct FaultPort {
    /// A cluster with the devices of `--server` has no fabric of its own.
    pub(crate) server: Option<Server>,
    pub(crate) power: Power,
}

#[derive(Default)]
struct Reply {
    output: String,
    errors: String,
    status: i32,
    /// The guest must ask again, with `--wait` alone. The port is free for others meanwhile.
    must_wait: bool,
}

impl Reply {
    fn refusal(problem: impl std::fmt::Display, status: i32) -> Self {
        Self { errors: format!("vhca: {problem}"), status, ..Self::default() }
    }
}

impl FaultPort {
    /// Answers one QEMU of the node after another, for as long as the process lives.
    pub(crate) fn serve(self, listener: UnixListener) -> Result<()> {
        let serve = move || listener.incoming().flatten().for_each(|port| _ = self.converse(&port));
        thread::Builder::new().name("vhca-faults".into()).spawn(serve)?;
        Ok(())
    }

    fn converse(&self, mut port: &UnixStream) -> io::Result<()> {
        let mut requests = BufReader::new(port);
        while requests.skip_until(START)? > 0 {
            let mut bytes = Vec::new();
            (&mut requests).take(MAX_REQUEST_BYTES).read_until(END, &mut bytes)?;
            let Some(bytes) = bytes.strip_suffix(&[0, END]) else { continue };
            let request = bytes.rsplit(|&byte| byte == START).next().unwrap_or_default();
            let mut words = request.split(|&byte| byte == 0).map(OsStr::from_bytes);
            let Some(token) = words.next().and_then(|it| it.to_str()?.parse::<u64>().ok()) else {
                continue;
            };
            let Reply { output, errors, status, must_wait } = self.answer(words);
            let end = if must_wait { "wait" } else { "end" };
            for (kind, text) in [("out", output), ("err", errors), (end, status.to_string())] {
                for line in text.lines() {
                    port.write_all(format!("\n{token} {kind} {line}\n").as_bytes())?;
                }
            }
        }
        Ok(())
    }

    fn answer<'a>(&self, words: impl Iterator<Item = &'a OsStr>) -> Reply {
        let options = match GuestCommand::try_parse_from(words) {
            Ok(GuestCommand::Fault(options)) => options,
            Err(help) if !help.use_stderr() => {
                return Reply { output: help.to_string(), ..Reply::default() };
            }
            Err(error) => {
                return Reply { errors: error.to_string(), status: 2, ..Reply::default() };
            }
        };
        let Some(server) = &self.server else {
            return Reply::refusal(
                "the devices are those of --server, which vhca cannot fail",
                125,
            );
        };
        match server.update(|fabric, now| Change::from(&options).apply(fabric, now)) {
            Err(error) => Reply::refusal(error, 2),
            Ok(outcome) => Reply {
                output: outcome.output(&options),
                errors: outcome.warnings().map(|warning| format!("vhca: {warning}\n")).collect(),
                status: 0,
                must_wait: options.wait && !self.power.are_all_back(),
            },
        }
    }
}
