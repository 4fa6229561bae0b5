//! The folders of the host that guests get: the working directory, and those of `--share`.

use std::{
    env,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use vhca_file_server::share_name;

use crate::{
    args::{ProjectOptions, RootSource, Share},
    cache::{CONTENTS, Cache},
    exit::BadOption,
    files,
};

/// No shared folder may be one of these, or above one.
const SYSTEM_FOLDERS: [&str; 9] = [
    "/usr/bin",
    "/usr/sbin",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/share",
    "/etc/ssh",
    "/var/log",
    "/run/sshd",
    "/dev/shm",
    "/opt/vhca/bin",
];

/// Folders that have been checked.
pub(crate) struct Shares {
    pub(crate) workdir: PathBuf,
    /// All of them, by their real paths. A folder comes before those within it.
    pub(crate) list: Vec<Share>,
}

impl Shares {
    /// Shares the caller's directory, for writing unless `--share` names it, and those of `--share`.
    pub(crate) fn new(cache: &Cache, project: &ProjectOptions) -> Result<Self> {
        let workdir = working_directory()?;
        check_outside_cache(&workdir, cache, "run vhca in another directory")?;
        let mut list =
            project.share.iter().map(|it| resolve(it, cache)).collect::<Result<Vec<_>>>()?;
        if list.iter().all(|share| share.folder != workdir) {
            list.push(Share { folder: workdir.clone(), is_read_only: false });
        }
        // The folder of `--root` must not change through a shared folder above it.
        if let Some(RootSource::Path(root)) = &project.root
            && let Ok(folder) = root.canonicalize()
            && folder.is_dir()
            && list.iter().any(|share| folder.starts_with(&share.folder))
            && list.iter().all(|share| share.folder != folder)
        {
            list.push(Share { folder, is_read_only: true });
        }
        list.sort();
        list.dedup();
        if let Some(twice) = list.windows(2).find(|pair| pair[0].folder == pair[1].folder) {
            let folder = twice[0].folder.display();
            bail!(BadOption(format!("--share names {folder} both with :ro and without")));
        }
        list.iter().for_each(|share| files::note_shared(&share.folder));
        Ok(Self { workdir, list })
    }

    /// The folder that a node mounts from its server: the outermost that has the working directory.
    pub(super) fn top(&self) -> &Path {
        let mut folders = self.list.iter().map(|share| share.folder.as_path());
        folders.find(|folder| self.workdir.starts_with(folder)).unwrap_or(&self.workdir)
    }

    /// The lines of shell that mount the folders. The host enforces `:ro`, and the guest's own flag
    /// only lets `access` and `statfs` tell the truth.
    pub(super) fn mount_commands(&self) -> Result<Vec<u8>> {
        let mut lines = mount_commands(self.top())?;
        for (index, Share { folder, is_read_only }) in self.list.iter().enumerate() {
            let outer = self.list[..index].iter().rfind(|outer| folder.starts_with(&outer.folder));
            if outer.is_some_and(|outer| outer.is_read_only == *is_read_only) {
                continue;
            }
            if outer.is_some() {
                lines.extend(command("mount -o bind", &[folder, folder])?);
            } else if folder != self.top() {
                lines.extend(command("mkdir -p", &[folder])?);
                lines.extend(command(
                    "mount -o bind",
                    &[&self.top().join(share_name(index)), folder],
                )?);
            }
            // A bind mount begins with the flags of its source.
            if self.list.iter().any(|share| share.is_read_only) {
                let mode = if *is_read_only { "ro" } else { "rw" };
                lines.extend(command(&format!("mount -o remount,bind,{mode}"), &[folder, folder])?);
            }
        }
        // The ordinary user must be able to reach the folders, and the guest's own /root is closed.
        let is_below_home =
            |share: &Share| share.folder.parent().is_some_and(|it| it.starts_with("/root"));
        if self.list.iter().any(is_below_home)
            && self.list.iter().all(|it| it.folder != Path::new("/root"))
        {
            lines.extend(b"chmod go+x /root\n");
        }
        Ok(lines)
    }
}

/// The lines of shell that mount a node's server at `place`.
pub(super) fn mount_commands(place: &Path) -> Result<Vec<u8>> {
    Ok([command("mkdir -p", &[place])?, command("mount -t virtiofs work", &[place])?].concat())
}

fn command(words: &str, paths: &[&Path]) -> Result<Vec<u8>> {
    let paths = shlex::bytes::try_join(paths.iter().map(|path| path.as_os_str().as_bytes()))?;
    Ok([words.as_bytes(), b" ", &paths, b"\n"].concat())
}

/// The caller's directory, unless it would hide a part of the guest's own system.
pub(crate) fn working_directory() -> Result<PathBuf> {
    let folder = env::current_dir().context("cannot find the current directory")?;
    check_hides_nothing(&folder, "run vhca in another directory")?;
    Ok(folder)
}

fn resolve(share: &Share, cache: &Cache) -> Result<Share> {
    const ADVICE: &str = "give --share another folder";
    let name = share.folder.display();
    let folder = share.folder.canonicalize().with_context(|| format!("cannot share `{name}`"))?;
    ensure!(folder.is_dir(), "cannot share `{name}`: it is not a folder");
    check_hides_nothing(&folder, ADVICE)?;
    check_outside_cache(&folder, cache, ADVICE)?;
    Ok(Share { folder, ..*share })
}

fn check_hides_nothing(folder: &Path, advice: &str) -> Result<()> {
    let hides_system = SYSTEM_FOLDERS.iter().any(|system| Path::new(system).starts_with(folder));
    ensure!(
        !hides_system && !folder.starts_with("/proc") && !folder.starts_with("/sys"),
        "the guests cannot share {}, since it would hide their own; {advice}",
        folder.display()
    );
    Ok(())
}

/// The file servers hide the cache below a shared folder, but not a folder that is a part of it.
fn check_outside_cache(folder: &Path, cache: &Cache, advice: &str) -> Result<()> {
    let Ok(cache) = cache.folder().canonicalize() else { return Ok(()) };
    let mut parts = CONTENTS.iter().chain(&["clusters", "locks"]);
    ensure!(
        folder != cache && !parts.any(|part| folder.starts_with(cache.join(part))),
        "the guests cannot share {}, since it holds vhca's set-up; {advice}",
        folder.display()
    );
    Ok(())
}
