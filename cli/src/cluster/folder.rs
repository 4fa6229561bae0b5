//! A cluster's private folder, for its sockets, logs and the files that its guests read.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::{fs::PermissionsExt, net::UnixListener},
    },
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process::CleanupGuard;

/// The start of every such folder's name, by which the file servers hide them from guests.
pub(super) const PREFIX: &str = "vhca-cluster-";
/// The folder, within the cluster's, that becomes /opt/vhca.
pub(super) const GUEST_FOLDER: &str = "guest";

pub(super) struct RunFolder {
    folder: TempDir,
    /// The guard covers a vhca that is killed, and `folder` a guard that is killed.
    _cleanup: CleanupGuard,
}

impl RunFolder {
    pub(super) fn create() -> Result<Self> {
        let parent = path::absolute(env::temp_dir())?;
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&parent);
        let folder = folder.with_context(|| {
            format!("cannot create a folder in {}; TMPDIR chooses another", parent.display())
        })?;
        Ok(Self { _cleanup: CleanupGuard::of_folder(folder.path())?, folder })
    }

    pub(super) fn path(&self) -> &Path {
        self.folder.path()
    }

    pub(super) fn listen(&self, name: &str) -> Result<UnixListener> {
        // A node that is started again has left its sockets.
        fs::remove_file(self.path().join(name)).ok();
        with_short_path(&self.path().join(name), UnixListener::bind)
            .with_context(|| format!("cannot create a socket in {}", self.path().display()))
    }
}

/// Hands `open` a name for `path` that fits a socket's address, however long its folder's is.
pub(crate) fn with_short_path<T>(
    path: &Path,
    open: impl FnOnce(PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    let folder = File::open(path.parent().unwrap_or(path))?;
    let short = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    open(short.join(path.file_name().unwrap_or_default()))
}
