//! Logging in to a node from the host, with the root's own ssh.

pub(crate) mod exec;
mod prefixed;
mod session;

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub(crate) use self::session::Session;
use super::{folder::GUEST_FOLDER, network};
use crate::{args::tools::GuestOptions, process, sandbox::PortableSandbox, setup::GUEST_USER};

/// The time that a command gets after a signal, to write its report and end.
pub(super) const GRACE: Duration = Duration::from_secs(10);

/// How to reach a cluster's nodes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Login {
    pub(crate) root: PathBuf,
    /// The nodes are plugged into the user's server, and not into this process's fabric.
    pub(crate) has_own_server: bool,
    /// The cluster has been started with `--root`.
    pub(crate) has_own_root: bool,
    pub(crate) folder: PathBuf,
    /// The nodes on this host.
    pub(crate) nodes: Vec<u8>,
    pub(crate) as_user: bool,
    /// The options that the nodes were started with.
    pub(crate) guest: GuestOptions,
    /// The folder of the nodes' kernel.
    pub(crate) boot: PathBuf,
}

impl Login {
    /// Returns `node`, or by default the first node.
    pub(crate) fn choose(&self, node: Option<u8>) -> u8 {
        node.or(self.nodes.first().copied()).unwrap_or(0)
    }

    /// The nodes, for a message.
    pub(crate) fn names(&self) -> String {
        match self.nodes[..] {
            [] => "no nodes".into(),
            [first, .., last] if usize::from(last - first) + 1 == self.nodes.len() => {
                format!("node{first} to node{last}")
            }
            _ => self.nodes.iter().map(|node| format!("node{node}")).collect::<Vec<_>>().join(", "),
        }
    }

    /// Runs a line of shell on `node`, or a shell if `line` is empty, in a terminal.
    pub(crate) fn with_terminal(&self, node: u8, line: &[OsString]) -> Result<Command> {
        self.ssh(node, line, &["-t"])
    }

    /// Runs a line of shell on `node`, with no terminal.
    pub(crate) fn batch(&self, node: u8, line: &[OsString]) -> Result<Command> {
        self.ssh(node, line, &["-T"])
    }

    /// Like [`Login::batch`], but with no handshake while the node's [`Login::master`] runs.
    pub(crate) fn quick(&self, node: u8, line: &[OsString]) -> Result<Command> {
        self.ssh(node, line, &["-T", "-S", &master_socket(node)])
    }

    /// Keeps a connection to `node` open for others to use. Under TCG a handshake takes a second.
    pub(crate) fn master(&self, node: u8) -> Result<Command> {
        self.ssh(node, &[], &["-N", "-M", "-S", &master_socket(node)])
    }

    /// Runs a line of shell on `node` as root, with no terminal and without the variables of `--env`.
    pub(crate) fn as_root(&self, node: u8, line: &str) -> Result<Command> {
        Self { as_user: false, ..self.clone() }.batch(node, &[format!("vhca_own; {line}").into()])
    }

    /// The nodes on this host.
    pub(crate) fn nodes(&self) -> &[u8] {
        &self.nodes
    }

    /// The file that has all that `node` has written to its console.
    pub(crate) fn console(&self, node: u8) -> Result<PathBuf> {
        self.check(node).map(|()| self.folder.join(format!("node{node}.console")))
    }

    /// Has logins to `node` refused with the cause, until its [`Login::leftovers`] are removed.
    pub(crate) fn mark_down(&self, node: u8) -> Result<()> {
        Ok(fs::write(self.down_file(node), "")?)
    }

    /// The files that an earlier boot of `node` may have left.
    pub(crate) fn leftovers(&self, node: u8) -> [PathBuf; 2] {
        [self.folder.join(master_socket(node)), self.down_file(node)]
    }

    fn check_is_up(&self, node: u8) -> Result<()> {
        ensure!(
            !self.down_file(node).exists(),
            "node{node} has crashed or rebooted, and is not back; see `vhca fault`, and its --wait and --remove"
        );
        Ok(())
    }

    fn down_file(&self, node: u8) -> PathBuf {
        self.folder.join(format!("node{node}.down"))
    }

    fn check(&self, node: u8) -> Result<()> {
        ensure!(
            self.nodes.contains(&node),
            "the cluster has no node{node} on this host; it has {}",
            self.names()
        );
        Ok(())
    }

    fn ssh(&self, node: u8, line: &[OsString], options: &[&str]) -> Result<Command> {
        self.check(node)?;
        self.check_is_up(node)?;
        let sandbox = PortableSandbox::new(&self.root, &self.folder)?.for_openssh()?;
        let proxy = sandbox.shell_words("nc.openbsd");
        let mut ssh = sandbox.run("ssh");
        ssh.args(["-F", &format!("{GUEST_FOLDER}/etc/ssh/any_node")]);
        ssh.args(options).args(["-e", "none", "-o", "BatchMode=yes"]);
        // nc does not pass the end of a connection on before it next writes. Silence alone must end
        // nothing, since a debugger may have stopped the node.
        ssh.args(["-o", "ServerAliveInterval=3", "-o", "ServerAliveCountMax=2000000000"]);
        ssh.args(["-o", &format!("ProxyCommand={proxy} -U {}", network::ssh_socket(node))]);
        let user = if self.as_user { GUEST_USER } else { "root" };
        ssh.args(["-l", user, "--", &format!("node{node}")]).args(line);
        Ok(ssh)
    }
}

fn master_socket(node: u8) -> String {
    format!("node{node}.master")
}

/// Writes a new host key for the nodes to `path`, below the cluster's `folder`.
pub(crate) fn make_host_key(root: &Path, folder: &Path, path: &str) -> Result<()> {
    let mut keygen = PortableSandbox::new(root, folder)?.for_openssh()?.run("ssh-keygen");
    keygen.args(["-q", "-t", "ed25519", "-N", "", "-C", "vhca", "-f", path]);
    process::output(&mut keygen).map(drop).context("cannot make the nodes' host key")
}
