//! Running programs from the Debian root, with bubblewrap.
//!
//! A sandbox needs no capability and no subordinate ids. A sandbox and its mounts die with vhca.
//! Variables travel in bubblewrap's environment, since every user can read the arguments.

mod portable;

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

pub(crate) use self::portable::{CLUSTER_FOLDER, PortableSandbox};
use crate::host::{self, namespaces::require_namespaces};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
/// The folders that each sandbox has of its own.
const PRIVATE: [&str; 4] = ["dev", "proc", "run", "tmp"];
/// Where Debian and Red Hat systems keep the certificates that they trust.
const CERTIFICATES: [&str; 2] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"];

/// Appends a sandbox's `command` to the arguments of `wrapper`, which gets its environment.
pub(crate) fn wrap<'a>(wrapper: &'a mut Command, command: &Command) -> &'a mut Command {
    let variables = command.get_envs().filter_map(|(name, value)| Some((name, value?)));
    wrapper.env_clear().envs(variables).arg(command.get_program()).args(command.get_args())
}

pub(crate) struct Sandbox {
    command: Command,
    root: PathBuf,
    is_writable: bool,
    network: bool,
    folder: PathBuf,
    /// The folders of the root that have been made able to take mount points.
    opened: Vec<PathBuf>,
}

impl Sandbox {
    /// A sandbox that can change `root`. Its user is 0, since some of Debian's scripts see past fakeroot.
    pub(crate) fn writable(root: &Path) -> Result<Self> {
        let mut sandbox = Self { is_writable: true, ..Self::empty(root)? };
        if !host::is_root() {
            sandbox.command.args(["--unshare-user", "--uid", "0", "--gid", "0"]);
        }
        Ok(sandbox.bind(root, "/").with_private_folders())
    }

    /// A sandbox that cannot change `root`. Its top folder is in memory, so that it can take new mount
    /// points.
    pub(crate) fn read_only(root: &Path) -> Result<Self> {
        let mut sandbox = Self::empty(root)?;
        sandbox.mirror(Path::new("/"))?;
        Ok(sandbox.with_private_folders())
    }

    /// A sandbox for a program of the host. Its only job is to end all its processes with vhca.
    pub(crate) fn of_host() -> Result<Self> {
        let mut sandbox = Self::empty(Path::new("/"))?.bind(Path::new("/"), "/");
        sandbox.command.args(["--dev", "/dev", "--proc", "/proc"]).envs(env::vars_os());
        sandbox.network = true;
        Ok(sandbox)
    }

    fn empty(root: &Path) -> Result<Self> {
        require_namespaces()?;
        let mut command = Command::new("bwrap");
        command.args(["--die-with-parent", "--unshare-pid", "--unshare-ipc"]);
        // The host's PATH is for finding bubblewrap, which then sets the sandbox's.
        command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
        let folder = "/".into();
        Ok(Self {
            command,
            root: root.into(),
            is_writable: false,
            network: false,
            folder,
            opened: Vec::new(),
        })
    }

    fn with_private_folders(mut self) -> Self {
        self.command.args(["--dev", "/dev", "--proc", "/proc"]);
        let sandbox = self.tmpfs("/run").tmpfs("/tmp");
        sandbox.env("PATH", PATH).env("HOME", "/tmp").env("LANG", "C.UTF-8")
    }

    /// Gives the sandbox an empty folder in memory, which nobody else can see.
    pub(crate) fn tmpfs(mut self, folder: &str) -> Self {
        self.command.args(["--tmpfs", folder]);
        self
    }

    /// Makes the root's `folder` empty, unless the sandbox has its own there already.
    pub(crate) fn hiding(mut self, folder: PathBuf) -> Self {
        if !PRIVATE.iter().any(|name| folder == Path::new("/").join(name)) {
            self.command.arg("--tmpfs").arg(folder);
        }
        self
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
        // An image's symlink may lead to a folder of the host's, which must not be shown.
        let root = self.root.canonicalize()?;
        let in_root = |path: &&Path| {
            let place = root.join(path.strip_prefix("/").unwrap_or(path));
            place.canonicalize().is_ok_and(|place| place.starts_with(&root))
        };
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
        // These variables would act on bubblewrap itself.
        if name == "PATH" || name.starts_with("LD_") {
            return self.public_env(name, value);
        }
        self.command.env(name, value);
        self
    }

    /// Sets a variable that does not act on bubblewrap itself, but that every user can read.
    pub(crate) fn public_env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.args(["--setenv", name]).arg(value);
        self
    }

    /// Passes on those of the caller's variables that are set.
    pub(crate) fn inherit(self, names: &[&str]) -> Self {
        names.iter().fold(self, |sandbox, name| match env::var_os(name) {
            Some(value) => sandbox.env(name, value),
            None => sandbox,
        })
    }

    /// Gives the sandbox the host's network, with the host's way of finding and trusting other machines.
    pub(crate) fn with_network(mut self) -> Self {
        self.network = true;
        let own = self.root.join(&CERTIFICATES[0][1..]);
        let certificates =
            CERTIFICATES.iter().map(Path::new).find(|file| file.exists()).unwrap_or(&own);
        self = self.mount("--ro-bind-try", certificates, "/run/ca-certificates.crt");
        let mut files =
            ["/etc/resolv.conf", "/etc/hosts"].map(|file| (Path::new(file), file)).to_vec();
        // An upgrade of ca-certificates could not replace a mount point.
        files.extend((!self.is_writable).then_some((certificates, CERTIFICATES[0])));
        for (file, target) in files.into_iter().filter(|file| file.0.exists()) {
            // A link on the way would choose where bubblewrap makes the mount point.
            let place = self.root.canonicalize().unwrap_or_default().join(&target[1..]);
            if place.canonicalize().is_ok_and(|real| real == place && real.is_file()) {
                self = self.bind_read_only(file, target);
            }
        }
        self.inherit(&["http_proxy", "https_proxy", "no_proxy"])
    }

    /// Leaves the sandbox's programs no capability, no way to type into the caller's terminal, and not
    /// the host's name, which a package or a build might write down.
    pub(crate) fn unprivileged(mut self) -> Self {
        self.command.args(["--cap-drop", "ALL", "--new-session"]);
        self.command.args(["--unshare-uts", "--hostname", "vhca"]);
        self
    }

    /// Leaves root only its rights over files, so that a stranger's program cannot undo the mounts.
    pub(crate) fn without_admin(mut self) -> Self {
        self.command.args(["--cap-drop", "ALL"]);
        if host::is_root() {
            let kept = ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER"];
            self.command.args(kept.iter().flat_map(|capability| ["--cap-add", capability]));
        }
        self
    }

    /// The command that runs `program` in the sandbox.
    pub(crate) fn run(mut self, program: impl AsRef<OsStr>) -> Command {
        if !self.network {
            self.command.arg("--unshare-net");
        }
        self.command.arg("--chdir").arg(self.folder).arg("--").arg(program);
        self.command
    }
}
