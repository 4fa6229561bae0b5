//! vhca's own files, which a guest must not reach even if they lie in the shared folder.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::CWD,
    io::{Errno, Result},
};

use crate::{
    Resolution,
    attributes::{Identity, status},
};

/// The start of the name of a file that vhca is about to rename. These are hidden in every folder.
pub const TEMPORARY_PREFIX: &str = ".vhca-tmp-";

/// A name in a folder.
type Entry = (Identity, OsString);

/// The entries that a guest cannot see, and those that it cannot move.
#[derive(Default)]
pub struct Private {
    hidden_entries: HashSet<Entry>,
    hidden_prefixes: Vec<Entry>,
    /// A bind mount, or a file system that ignores case, gives a hidden file more names.
    hidden_files: HashSet<Identity>,
    /// The entries on the way to a hidden one. Moving one would put another file at its path.
    pinned: HashSet<Entry>,
}

fn identity(path: &Path) -> Option<Identity> {
    status(CWD, path).ok().as_ref().map(Identity::of)
}

fn entry(path: &Path) -> Option<Entry> {
    Some((identity(path.parent()?)?, path.file_name()?.into()))
}

impl Private {
    /// Hides `path`. If it does not exist, this hides the first missing folder on its way, since
    /// another vhca may create them all while the guest runs.
    pub fn hide(&mut self, path: &Path) -> io::Result<()> {
        let target = self.pin(path)?;
        self.hidden_entries.extend(target.ancestors().find_map(entry));
        self.hidden_files.extend(identity(&target));
        Ok(())
    }

    /// Hides every entry of `folder` whose name begins with `prefix`.
    pub fn hide_prefix(&mut self, folder: &Path, prefix: &str) -> io::Result<()> {
        let folder = identity(&self.pin(folder)?);
        self.hidden_prefixes.extend(folder.map(|folder| (folder, prefix.into())));
        Ok(())
    }

    /// Keeps a guest from putting another file at `path`. Returns where that leads.
    pub fn pin(&mut self, path: &Path) -> io::Result<PathBuf> {
        let resolution = Resolution::of(path)?;
        self.pinned.extend(resolution.entries.iter().filter_map(|path| entry(path)));
        Ok(resolution.target)
    }

    pub(super) fn hides_entry(&self, folder: Identity, name: &OsStr) -> bool {
        let is_prefix = |(parent, prefix): &Entry| {
            *parent == folder && name.as_bytes().starts_with(prefix.as_bytes())
        };
        name.as_bytes().starts_with(TEMPORARY_PREFIX.as_bytes())
            || self.hidden_prefixes.iter().any(is_prefix)
            || self.hidden_entries.contains(&(folder, name.into()))
    }

    pub(super) fn hides_file(&self, file: Identity) -> bool {
        self.hidden_files.contains(&file)
    }

    /// Fails unless the guest may create, remove or replace this entry.
    pub(super) fn check_change(&self, folder: Identity, name: &OsStr) -> Result<()> {
        if self.hides_entry(folder, name) || self.pinned.contains(&(folder, name.into())) {
            return Err(Errno::PERM);
        }
        Ok(())
    }
}
