//! A shell on a node that stays open, since an ssh handshake takes seconds under TCG.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::Stdio,
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

use crate::host::{Stopping, text, vhca};

const END: &str = "vhca-tests: status ";

pub struct Shell {
    ssh: Stopping,
    lines: Receiver<String>,
}

impl Shell {
    pub fn open(cluster: &str, node: &str) -> Self {
        let mut ssh = vhca(Path::new("/"), &format!("ssh --name {cluster} {node} exec bash"));
        let mut ssh = Stopping(ssh.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        let stdout = BufReader::new(ssh.0.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            stdout.split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(text(&line)))
        });
        Self { ssh, lines }
    }

    /// Starts a command, which must print whole lines and must not read its standard input.
    pub fn start(&mut self, command: &str) {
        writeln!(self.ssh.0.stdin.as_ref().unwrap(), "{{ {command}; }} 2>&1; echo \"{END}$?\"")
            .unwrap();
    }

    /// What the command has printed, or why it has failed.
    pub fn finish(&mut self, patience: Duration) -> Result<String, String> {
        let deadline = Instant::now() + patience;
        let mut printed = String::new();
        loop {
            let line = self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            let line = line.map_err(|problem| format!("the shell: {problem}\n{printed}"))?;
            match line.strip_prefix(END) {
                Some("0") => return Ok(printed),
                Some(status) => return Err(format!("status {status}\n{printed}")),
                None => printed += &(line + "\n"),
            }
        }
    }
}
