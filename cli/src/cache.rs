//! The folder that set-up fills, and the locks that let several commands share it.

use std::{
    env,
    fs::{self, File, TryLockError},
    io::ErrorKind,
    os::unix::fs::PermissionsExt,
    path::{self, Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{progress::Progress, signals};

/// The folder in which set-up builds beside the old results.
pub(crate) const STAGE: &str = "setup.new";
/// The stage's name from its commit until all its contents have been moved into place.
pub(crate) const COMMITTED: &str = "setup.swap";
/// The folder of the kernels that have been saved after their boot.
pub(crate) const CHECKPOINTS: &str = "checkpoints";
/// The folder of the archives and images of `--root`, unpacked.
pub(crate) const ROOTS: &str = "roots";
/// What set-up makes in the cache, which is what `clean` deletes. The stamps come first, so that
/// an interrupted `clean` leaves nothing that looks finished.
pub(crate) const CONTENTS: [&str; 13] = [
    "stamps",
    COMMITTED,
    STAGE,
    CHECKPOINTS,
    ROOTS,
    "built",
    "work",
    "rdma-core",
    "kernel",
    "boot",
    "root",
    "apt",
    "logs",
];

#[derive(Clone)]
pub(crate) struct Cache {
    folder: PathBuf,
    /// Whether a result in the stage hides the old result of the same name.
    sees_stage: bool,
}

/// A claim on the cache. The claim ends when this is dropped or the process dies.
pub(crate) struct Lock {
    _file: File,
}

/// A user of the root may wait for `SetUp`, so no holder of `SetUp` may wait for `ChangeRoot`.
#[derive(Clone, Copy)]
pub(crate) enum Claim {
    /// The exclusive right to run set-up's steps.
    SetUp,
    /// The shared right to run programs from the root.
    UseRoot,
    /// The right to change the root, which excludes `UseRoot`.
    ChangeRoot,
}

/// The path in the environment variable `name`, unless that is unset or empty.
pub(crate) fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl Cache {
    pub(crate) fn locate() -> Result<Self> {
        let folder = path_variable("VHCA_CACHE")
            .or_else(|| Some(path_variable("XDG_CACHE_HOME")?.join("vhca")))
            .or_else(|| Some(env::home_dir()?.join(".cache/vhca")))
            .context("there is no home directory; set VHCA_CACHE to a folder for the set-up")?;
        Ok(Self::at(path::absolute(folder)?))
    }

    pub(crate) fn at(folder: PathBuf) -> Self {
        Self { folder, sees_stage: false }
    }

    /// The cache as it will be once the stage has been committed.
    pub(crate) fn with_stage(&self) -> Self {
        Self { sees_stage: true, ..self.clone() }
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn root(&self) -> PathBuf {
        self.path("root")
    }

    /// Where the result or the stamp `name` is.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        let staged = self.folder.join(STAGE).join(name);
        if self.sees_stage && staged.exists() { staged } else { self.folder.join(name) }
    }

    /// Makes the folder for builds. Other users are kept out, since a Makefile that root has run
    /// could leave a set-uid program there.
    pub(crate) fn work_folder(&self) -> Result<PathBuf> {
        let folder = self.file_in("work", "")?;
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700))
            .with_context(|| format!("cannot make {} private", folder.display()))?;
        Ok(folder)
    }

    /// The path of `name` in the cache's folder `parent`, which this creates.
    pub(crate) fn file_in(&self, parent: &str, name: &str) -> Result<PathBuf> {
        let parent = self.folder.join(parent);
        fs::create_dir_all(&parent).with_context(|| {
            format!("cannot create {}; VHCA_CACHE chooses another folder", parent.display())
        })?;
        Ok(parent.join(name))
    }

    /// Whether set-up has ever begun here.
    pub(crate) fn is_used(&self) -> bool {
        self.folder.join("locks/setup").exists()
    }

    /// Set-up replaces folders, and so must not begin among someone else's.
    fn check_ownership(&self) -> Result<()> {
        // In this order, another vhca that begins meanwhile is not taken for someone else.
        let taken = CONTENTS.iter().find(|name| self.folder.join(name).symlink_metadata().is_ok());
        ensure!(
            taken.is_none() || self.is_used(),
            "{} has a `{}` that is not vhca's; name a new folder in VHCA_CACHE",
            self.folder.display(),
            taken.unwrap_or(&"")
        );
        Ok(())
    }

    /// Takes `ChangeRoot` and `SetUp`, and never waits for one while holding the other. Returns `None`
    /// once `is_wanted` is false: another vhca may do the work, and then use the root for long.
    pub(crate) fn lock_all(&self, is_wanted: impl Fn() -> bool) -> Result<Option<[Lock; 2]>> {
        loop {
            let Some(root) = self.lock_while(Claim::ChangeRoot, &is_wanted)? else {
                return Ok(None);
            };
            if let Some(setup) = self.try_lock(Claim::SetUp)? {
                return Ok(Some([root, setup]));
            }
            drop(root);
            drop(self.lock(Claim::SetUp)?);
        }
    }

    /// Takes a claim, unless another process is in the way.
    pub(crate) fn try_lock(&self, claim: Claim) -> Result<Option<Lock>> {
        self.check_ownership()?;
        let path =
            self.file_in("locks", if matches!(claim, Claim::SetUp) { "setup" } else { "root" })?;
        let file =
            File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        match if matches!(claim, Claim::UseRoot) { file.try_lock_shared() } else { file.try_lock() }
        {
            Ok(()) => Ok(Some(Lock { _file: file })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", path.display()))
            }
        }
    }

    /// Takes a claim, and waits for it if need be.
    pub(crate) fn lock(&self, claim: Claim) -> Result<Lock> {
        self.lock_while(claim, || true)?.context("cannot lock the set-up")
    }

    fn lock_while(&self, claim: Claim, is_wanted: impl Fn() -> bool) -> Result<Option<Lock>> {
        if let Some(lock) = self.try_lock(claim)? {
            return Ok(Some(lock));
        }
        let mut progress = Progress::start(match claim {
            Claim::SetUp | Claim::UseRoot => "waiting for another vhca's set-up",
            Claim::ChangeRoot => {
                "waiting for the running guests to end (see `vhca down`), to update their root"
            }
        });
        signals::wait_for(|| {
            progress.update(String::new);
            Ok(if is_wanted() { self.try_lock(claim)?.map(Some) } else { Some(None) })
        })
    }
}

/// Deletes a folder of the cache, if it is there. Signals are not checked, so clean-up can use this.
pub(crate) fn remove(folder: &Path) -> Result<()> {
    if folder.symlink_metadata().is_err() {
        return Ok(());
    }
    if fs::remove_dir_all(folder).is_ok() {
        return Ok(());
    }
    // A build may have closed a folder to its own user, and the root of an earlier vhca has files of
    // the user's subordinate ids. These two commands deal with one case each, where they can run.
    let quietly = |command: &mut Command| command.arg(folder).stdin(Stdio::null()).output().ok();
    quietly(Command::new("chmod").args(["-R", "u+rwX", "--"]));
    quietly(Command::new("unshare").args(["--map-auto", "--map-root-user", "rm", "-rf", "--"]));
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot delete {}", folder.display()))
        }
        _ => Ok(()),
    }
}
