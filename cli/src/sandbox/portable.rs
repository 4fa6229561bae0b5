//! Running QEMU and ssh from the root on any host, even one that forbids namespaces.
//!
//! These programs work in the cluster's folder, and get only paths that are relative to it. Without
//! bubblewrap, the root's own dynamic loader starts them with the root's libraries, and links in the
//! folder stand in for mounts.

use std::{
    env, fs,
    io::ErrorKind,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::process::{getgid, getuid};

use super::Sandbox;
use crate::{host::namespaces::why_no_namespaces, process};

/// Where bubblewrap's sandboxes see the cluster's folder.
pub(crate) const CLUSTER_FOLDER: &str = "/run/vhca";
/// In the cluster's folder, the link to the root.
const ROOT_LINK: &str = "root";
const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";

pub(crate) struct PortableSandbox {
    folder: PathBuf,
    /// The bubblewrap sandbox, unless the host forbids namespaces.
    sandbox: Option<Sandbox>,
    is_for_openssh: bool,
}

impl PortableSandbox {
    pub(crate) fn new(root: &Path, folder: &Path) -> Result<Self> {
        let bare = Self { folder: folder.into(), sandbox: None, is_for_openssh: false };
        if why_no_namespaces().is_some() {
            return bare.show(root, ROOT_LINK);
        }
        let sandbox = Sandbox::read_only(root)?.bind(folder, CLUSTER_FOLDER).chdir(CLUSTER_FOLDER);
        Ok(Self { sandbox: Some(sandbox), ..bare })
    }

    /// What must precede the absolute path of a file of the root.
    pub(crate) fn root(&self) -> &'static str {
        if self.sandbox.is_some() { "" } else { ROOT_LINK }
    }

    /// Applies a setting that only bubblewrap needs or has.
    pub(crate) fn confine(self, setting: impl FnOnce(Sandbox) -> Sandbox) -> Self {
        Self { sandbox: self.sandbox.map(setting), ..self }
    }

    /// Lets the program read the host's `source`, or connect to it, under `name`.
    pub(crate) fn show(self, source: &Path, name: &str) -> Result<Self> {
        self.place(source, name, Sandbox::bind_read_only)
    }

    /// Lets the program read and write the host's `source` under `name`.
    pub(crate) fn share(self, source: &Path, name: &str) -> Result<Self> {
        self.place(source, name, Sandbox::bind)
    }

    fn place(
        self,
        source: &Path,
        name: &str,
        bind: fn(Sandbox, &Path, String) -> Sandbox,
    ) -> Result<Self> {
        if self.sandbox.is_some() {
            return Ok(
                self.confine(|sandbox| bind(sandbox, source, format!("{CLUSTER_FOLDER}/{name}")))
            );
        }
        match symlink(source, self.folder.join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                Err(error).with_context(|| format!("cannot write in {}", self.folder.display()))
            }
            _ => Ok(self),
        }
    }

    /// OpenSSH refuses a user who has no account. The caller has none in the root, and in a
    /// container perhaps none at all, so nss_wrapper supplies one.
    pub(crate) fn for_openssh(self) -> Result<Self> {
        let account = format!("vhca:x:{}:{}::/nonexistent:/bin/sh\n", getuid(), getgid());
        // The first call is made before the nodes start, and so races with no other.
        if !self.folder.join("passwd").exists() {
            fs::write(self.folder.join("passwd"), account)
                .with_context(|| format!("cannot write in {}", self.folder.display()))?;
        }
        let this = self.confine(|sandbox| sandbox.env("LD_PRELOAD", "libnss_wrapper.so"));
        Ok(Self { is_for_openssh: true, ..this })
    }

    /// The words with which a shell that the program starts runs another of the root's programs.
    pub(crate) fn shell_words(&self, program: &str) -> String {
        if self.sandbox.is_some() { program.into() } else { loader_words(program, &[]).join(" ") }
    }

    /// The command that runs `program`, which is in the root's /usr/bin.
    pub(crate) fn run(self, program: &str) -> Command {
        let mut command = match self.sandbox {
            Some(sandbox) => sandbox.run(program),
            None => {
                let preload = ["--preload", "libnss_wrapper.so"];
                let words = loader_words(program, if self.is_for_openssh { &preload } else { &[] });
                let mut command = process::tethered(&words[0]);
                command.args(&words[1..]).current_dir(&self.folder).env_clear();
                // The host's settings for these libraries may name modules that only the host's can load.
                command
                    .env("OPENSSL_CONF", "/dev/null")
                    .env("GNUTLS_SYSTEM_PRIORITY_FILE", "/dev/null");
                command
            }
        };
        if self.is_for_openssh {
            command.env("NSS_WRAPPER_PASSWD", "passwd").env("NSS_WRAPPER_GROUP", "/dev/null");
            command.envs(env::var_os("TERM").map(|terminal| ("TERM", terminal)));
        }
        command
    }
}

/// The words that start the root's `program` through its dynamic loader, which gets `options`.
fn loader_words(program: &str, options: &[&str]) -> Vec<String> {
    let libraries = format!("{ROOT_LINK}/{LIBRARIES}");
    let loader = format!("{libraries}/ld-linux-x86-64.so.2");
    let program = format!("{ROOT_LINK}/usr/bin/{program}");
    let words = [&[&loader, "--inhibit-cache", "--library-path", &libraries], options, &[&program]];
    words.concat().into_iter().map(String::from).collect()
}
