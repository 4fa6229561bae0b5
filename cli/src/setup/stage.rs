//! New results are built beside the old ones, and then take their places all together.
//!
//! The stage is a folder that is laid out as the cache is. Until it is committed the set-up has not
//! changed, so after a failure the stage is only deleted. One rename commits it. The renames that
//! then move its contents can be repeated, so whoever next uses the cache completes them if vhca is
//! killed meanwhile. All of this needs the claim `SetUp`, and moving the root `ChangeRoot` too.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{
    cache::{self, COMMITTED, Cache, Claim, STAGE},
    progress::say,
};

/// The folders whose entries are replaced one by one. Any other is replaced whole.
const SHARED: [&str; 3] = ["built", "stamps", "work"];
/// In the stage, where the old results go.
const REPLACED: &str = "replaced";

/// Dropping a stage deletes what has not been committed.
pub(super) struct Stage {
    /// The cache as it would be after the commit.
    pub(super) cache: Cache,
}

impl Stage {
    pub(super) fn begin(cache: &Cache) -> Result<Self> {
        settle(cache)?;
        Ok(Self { cache: cache.with_stage() })
    }

    /// Stages the cache's file `name`.
    pub(super) fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = place(&self.cache, name)?;
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    }

    /// The stage's own folder, which exists once something has been staged.
    pub(super) fn folder(&self) -> PathBuf {
        self.cache.folder().join(STAGE)
    }

    /// Puts what has been staged in place. The stage is then empty, and can be used again.
    pub(super) fn commit(&self) -> Result<()> {
        if self.cache.folder().join(STAGE).exists() {
            seal(&self.cache).context("cannot put the new set-up in place")?;
        }
        settle(&self.cache)
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // The stage may be what has filled the disk. If this fails, the next vhca tries again.
        cache::remove(&self.cache.folder().join(STAGE)).ok();
    }
}

/// Makes the empty folder that will take the place of the cache's `name`.
pub(super) fn new_folder(cache: &Cache, name: &str) -> Result<PathBuf> {
    let folder = place(cache, name)?;
    fs::create_dir(&folder)
        .and_then(|()| fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)))
        .with_context(|| format!("cannot create {}", folder.display()))?;
    Ok(folder)
}

/// Makes a folder that is deleted with the stage.
pub(super) fn temporary_folder(cache: &Cache, name: &str) -> Result<PathBuf> {
    new_folder(cache, &format!("{REPLACED}/temporary-{name}"))
}

/// Clears up after a vhca that was killed. The caller must have the claim `UseRoot`.
pub(super) fn recover(cache: &Cache) -> Result<()> {
    if cache.folder().join(COMMITTED).exists() {
        // Nobody has used the root since that commit, since all come through here first.
        let _alone = cache.lock(Claim::SetUp)?;
        settle(cache)?;
    } else if cache.folder().join(STAGE).exists()
        && let Some(_alone) = cache.try_lock(Claim::SetUp)?
    {
        settle(cache)?;
    }
    Ok(())
}

fn place(cache: &Cache, name: &str) -> Result<PathBuf> {
    let path = cache.folder().join(STAGE).join(name);
    let parent = path.parent().unwrap_or(&path);
    let made = DirBuilder::new().recursive(true).mode(0o700).create(parent);
    made.with_context(|| format!("cannot create {}", parent.display()))?;
    Ok(path)
}

fn seal(cache: &Cache) -> Result<()> {
    // The renames must need no room on the disk.
    for folder in SHARED {
        place(cache, &format!("{REPLACED}/{folder}/any"))?;
    }
    cache.file_in("built", "")?;
    cache.file_in("stamps", "")?;
    cache.work_folder()?;
    // Nothing may look finished after a power cut unless it is on the disk.
    rustix::fs::syncfs(File::open(cache.folder())?)?;
    Ok(fs::rename(cache.folder().join(STAGE), cache.folder().join(COMMITTED))?)
}

/// Completes a commit, if one has begun, and leaves no stage.
pub(super) fn settle(cache: &Cache) -> Result<()> {
    let [stage, committed] = [STAGE, COMMITTED].map(|name| cache.folder().join(name));
    discard(&stage)?;
    if committed.exists() {
        swap(&committed, cache.folder(), Path::new(""))
            .and_then(|()| fs::rename(&committed, &stage))
            .with_context(|| format!("cannot move the set-up out of {}", committed.display()))?;
        discard(&stage)?;
    }
    Ok(())
}

/// Deletes the stage. What this user cannot delete, such as the files of subordinate ids in an earlier
/// vhca's root, is moved aside, so that it does not fail every later command.
fn discard(stage: &Path) -> Result<()> {
    let Err(problem) = cache::remove(stage) else { return Ok(()) };
    let aside = stage.with_extension(format!("old-{:08x}", fastrand::u32(..)));
    if fs::rename(stage, &aside).is_err() {
        return Err(problem);
    }
    say(format_args!("{problem:#}; root can delete it, as {}", aside.display()));
    Ok(())
}

/// Moves what is in the `folder` of `committed` to the same place in `cache`.
fn swap(committed: &Path, cache: &Path, folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(committed.join(folder))?.collect::<io::Result<Vec<_>>>()? {
        let name = folder.join(entry.file_name());
        if SHARED.iter().any(|shared| name == Path::new(shared)) {
            swap(committed, cache, &name)?;
        } else if name != Path::new(REPLACED) {
            let target = cache.join(&name);
            if entry.file_type()?.is_dir() && target.symlink_metadata().is_ok() {
                fs::rename(&target, committed.join(REPLACED).join(&name))?;
            }
            fs::rename(entry.path(), target)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const RESULTS: [&str; 3] = ["root", "kernel", "work/own-root"];

    fn stage(cache: &Cache, version: &str) -> Stage {
        let stage = Stage::begin(cache).unwrap();
        for name in RESULTS {
            fs::write(new_folder(cache, name).unwrap().join("version"), version).unwrap();
        }
        stage.write("stamps/root", version).unwrap();
        stage
    }

    fn assert_has(cache: &Cache, version: &str) {
        let files = RESULTS.map(|name| cache.path(name).join("version"));
        for file in files.into_iter().chain([cache.path("stamps/root")]) {
            assert_eq!(fs::read_to_string(file).unwrap(), version);
        }
    }

    #[test]
    fn a_set_up_that_stops_anywhere_is_wholly_old_or_wholly_new() {
        // `None` is a kill before the commit, and a number one after that many renames.
        for renames in [None, Some(0), Some(1), Some(2), Some(3), Some(6)] {
            let folder = tempfile::tempdir().unwrap();
            let top = folder.path();
            let cache = Cache::at(folder.path().into());
            drop(cache.lock(Claim::SetUp).unwrap());
            stage(&cache, "old").commit().unwrap();
            drop(stage(&cache, "failed"));
            assert_has(&cache, "old");

            let killed = std::mem::ManuallyDrop::new(stage(&cache, "new"));
            assert_has(&killed.cache, "new");
            if let Some(renames) = renames {
                seal(&cache).unwrap();
                let committed = top.join(COMMITTED);
                let moves = RESULTS.into_iter().flat_map(|name| {
                    let old = (top.join(name), committed.join(REPLACED).join(name));
                    [old, (committed.join(name), top.join(name))]
                });
                moves.take(renames).for_each(|(from, to)| fs::rename(from, to).unwrap());
            }
            recover(&cache).unwrap();
            assert_has(&cache, if renames.is_some() { "new" } else { "old" });
            assert!(!top.join(STAGE).exists() && !top.join(COMMITTED).exists());
        }
    }
}
