//! Running programs from the Debian root, with bubblewrap.
//!
//! An ordinary user does this as root of a user namespace that also maps their subordinate ids, so
//! the root's files have the right owners. A sandbox dies with vhca, and its mounts with it.
//!
//! A sandbox's variables are its command's environment, since every user can read the arguments.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::host;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
/// The folders that each sandbox has of its own.
const PRIVATE: [&str; 4] = ["dev", "proc", "run", "tmp"];

/// A command for a program of the host, run with root's rights over the cache.
pub(crate) fn as_root(program: &str) -> Command {
    if host::is_root() {
        return Command::new(program);
    }
    let mut command = Command::new("unshare");
    command.args(["--map-auto", "--map-root-user", program]);
    command
}

/// The same, in namespaces that take its processes and mounts away when vhca ends.
pub(crate) fn as_confined_root(program: &str) -> Command {
    let mut command = as_root("setpriv");
    command.args([
        "--pdeathsig",
        "KILL",
        "unshare",
        "--pid",
        "--kill-child",
        "--mount-proc",
        program,
    ]);
    command
}

/// Appends a sandbox's `command` to the arguments of `wrapper`, which gets its environment.
pub(crate) fn wrap<'a>(wrapper: &'a mut Command, command: &Command) -> &'a mut Command {
    let variables = command.get_envs().filter_map(|(name, value)| Some((name, value?)));
    wrapper.env_clear().envs(variables).arg(command.get_program()).args(command.get_args())
}

pub(crate) struct Sandbox {
    command: Command,
    root: PathBuf,
    network: bool,
    folder: PathBuf,
    /// The folders of the root that have been made able to take mount points.
    opened: Vec<PathBuf>,
}

impl Sandbox {
    /// A sandbox that can change `root`.
    pub(crate) fn writable(root: &Path) -> Self {
        let mut sandbox = Self::empty(root);
        sandbox.command.arg("--bind").arg(root).arg("/");
        sandbox.with_private_folders()
    }

    /// A sandbox that cannot. Its top folder is in memory, so that it can take new mount points.
    pub(crate) fn read_only(root: &Path) -> Result<Self> {
        let mut sandbox = Self::empty(root);
        sandbox.mirror(Path::new("/"))?;
        Ok(sandbox.with_private_folders())
    }

    fn empty(root: &Path) -> Self {
        let mut command = as_root("bwrap");
        command.args(["--die-with-parent", "--unshare-pid", "--unshare-ipc"]);
        // The host's PATH is for finding bubblewrap, which then sets the sandbox's.
        command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
        Self { command, root: root.into(), network: false, folder: "/".into(), opened: Vec::new() }
    }

    fn with_private_folders(mut self) -> Self {
        self.command.args([
            "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/run", "--perms", "1777", "--tmpfs",
            "/tmp",
        ]);
        self.env("PATH", PATH).env("HOME", "/tmp").env("LANG", "C.UTF-8")
    }

    /// Binds each entry of the root's `folder` in its place.
    fn mirror(&mut self, folder: &Path) -> Result<()> {
        let source = self.root.join(folder.strip_prefix("/")?);
        for entry in
            fs::read_dir(&source).with_context(|| format!("cannot read {}", source.display()))?
        {
            let entry = entry?;
            let place = folder.join(entry.file_name());
            let is_private = PRIVATE.iter().any(|name| place == Path::new("/").join(name));
            if is_private {
                continue;
            }
            if let Ok(target) = fs::read_link(entry.path()) {
                self.command.arg("--symlink").arg(target).arg(place);
            } else {
                self.command.arg("--ro-bind").arg(entry.path()).arg(place);
            }
        }
        Ok(())
    }

    /// Shows the host's `folder` at the same path, and starts there.
    pub(crate) fn working_in(self, folder: &Path) -> Result<Self> {
        Ok(self.with_room_for(folder)?.bind(folder, folder).chdir(folder))
    }

    /// Shows the host's `folder` at the same path, read-only.
    pub(crate) fn showing(self, folder: &Path) -> Result<Self> {
        Ok(self.with_room_for(folder)?.bind_read_only(folder, folder))
    }

    fn with_room_for(mut self, folder: &Path) -> Result<Self> {
        let in_root =
            |path: &&Path| path.strip_prefix("/").is_ok_and(|path| self.root.join(path).exists());
        let nearest = folder.ancestors().find(in_root).unwrap_or(folder);
        let is_private = PRIVATE.iter().any(|name| folder.starts_with(Path::new("/").join(name)));
        if nearest != folder
            && nearest != Path::new("/")
            && !is_private
            && !self.opened.iter().any(|opened| opened == nearest)
        {
            self.opened.push(nearest.into());
            // The mount point must be made in a folder of the root, which is read-only.
            self.command.arg("--tmpfs").arg(nearest);
            if nearest != Path::new("/root") {
                self.mirror(nearest)?;
            }
        }
        Ok(self)
    }

    pub(crate) fn bind(self, source: &Path, target: impl AsRef<OsStr>) -> Self {
        self.mount("--bind", source, target)
    }

    pub(crate) fn bind_read_only(self, source: &Path, target: impl AsRef<OsStr>) -> Self {
        self.mount("--ro-bind", source, target)
    }

    pub(crate) fn device(self, path: &str) -> Self {
        self.mount("--dev-bind", Path::new(path), path)
    }

    fn mount(mut self, kind: &str, source: &Path, target: impl AsRef<OsStr>) -> Self {
        self.command.arg(kind).arg(source).arg(target);
        self
    }

    pub(crate) fn chdir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folder = folder.into();
        self
    }

    pub(crate) fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        if name == "PATH" {
            self.command.args(["--setenv", name]).arg(value);
        } else {
            self.command.env(name, value);
        }
        self
    }

    /// Passes on those of the caller's variables that are set.
    pub(crate) fn inherit(self, names: &[&str]) -> Self {
        names.iter().fold(self, |sandbox, name| match env::var_os(name) {
            Some(value) => sandbox.env(name, value),
            None => sandbox,
        })
    }

    /// Gives it the host's network, with the host's way of finding and trusting other machines.
    pub(crate) fn with_network(mut self) -> Self {
        self.network = true;
        let files = ["/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs/ca-certificates.crt"];
        for file in files.into_iter().filter(|file| Path::new(file).exists()) {
            // A link on the way would choose where bubblewrap makes the mount point.
            let place = self.root.canonicalize().unwrap_or_default().join(&file[1..]);
            if place.canonicalize().is_ok_and(|real| real == place && real.is_file()) {
                self = self.bind_read_only(Path::new(file), file);
            }
        }
        self.inherit(&["http_proxy", "https_proxy", "no_proxy"])
    }

    /// Leaves its programs no capability, and no way to type into the caller's terminal.
    pub(crate) fn unprivileged(mut self) -> Self {
        self.command.args(["--cap-drop", "ALL", "--new-session"]);
        self
    }

    /// The command that runs `program` in it.
    pub(crate) fn run(mut self, program: impl AsRef<OsStr>) -> Command {
        if !self.network {
            self.command.arg("--unshare-net");
        }
        self.command.arg("--chdir").arg(self.folder).arg("--").arg(program);
        self.command
    }
}
