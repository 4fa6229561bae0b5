//! Logging in to a node from the host, with the root's own ssh.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{guest_files, network};
use crate::{args::tools::GuestOptions, process, sandbox::PortableSandbox, setup::GUEST_USER};

/// How to reach a cluster's nodes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Login {
    pub(super) root: PathBuf,
    /// The nodes are plugged into the user's server, and not into this process's fabric.
    pub(crate) has_own_server: bool,
    pub(super) folder: PathBuf,
    /// The nodes on this host.
    pub(super) nodes: Vec<u8>,
    pub(super) as_user: bool,
    /// The options that the nodes were started with.
    pub(super) guest: GuestOptions,
    /// The folder of the nodes' kernel.
    pub(super) boot: PathBuf,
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
    pub(super) fn with_terminal(&self, node: u8, line: &[OsString]) -> Result<Command> {
        self.ssh(node, line, &["-t"])
    }

    /// Runs a line of shell on `node`, with no terminal.
    pub(super) fn batch(&self, node: u8, line: &[OsString]) -> Result<Command> {
        self.ssh(node, line, &["-T"])
    }

    /// Like [`Login::batch`], but with no handshake while the node's [`Login::master`] runs.
    pub(super) fn quick(&self, node: u8, line: &[OsString]) -> Result<Command> {
        self.ssh(node, line, &["-T", "-S", &master_socket(node)])
    }

    /// Keeps a connection to `node` open for others to use. Under TCG a handshake takes a second.
    pub(super) fn master(&self, node: u8) -> Result<Command> {
        self.ssh(node, &[], &["-N", "-M", "-S", &master_socket(node)])
    }

    /// Runs a line of shell on `node` as root, with no terminal and without the variables of `--env`.
    pub(super) fn as_root(&self, node: u8, line: &str) -> Result<Command> {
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
        let sandbox = PortableSandbox::new(&self.root, &self.folder)?.for_openssh()?;
        let proxy = sandbox.shell_words("nc.openbsd");
        let mut ssh = sandbox.run("ssh");
        ssh.args(["-F", &format!("{}/etc/ssh/any_node", guest_files::FOLDER)]);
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
pub(super) fn make_host_key(root: &Path, folder: &Path, path: &str) -> Result<()> {
    let mut keygen = PortableSandbox::new(root, folder)?.for_openssh()?.run("ssh-keygen");
    keygen.args(["-q", "-t", "ed25519", "-N", "", "-C", "vhca", "-f", path]);
    process::output(&mut keygen).map(drop).context("cannot make the nodes' host key")
}
