//! The files that options name.

mod output;

mod writer;

use std::{
    fs::{File, Metadata},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

pub(crate) use self::{output::Output, writer::Writer};

use crate::{cache::Cache, key};

/// A file's device and inode.
type Identity = (u64, u64);

/// The files that vhca or its command reads, which no output may replace.
static INPUTS: Mutex<Vec<(Identity, PathBuf)>> = Mutex::new(Vec::new());

/// The folders that the guests of this run get, outermost first.
static SHARED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Has outputs distrust the symlinks in `folder`, as they do those in the working directory.
pub(crate) fn note_shared(folder: &Path) {
    SHARED.lock().unwrap_or_else(PoisonError::into_inner).push(folder.into());
}

fn shared_folders() -> Vec<PathBuf> {
    let shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    shared.iter().cloned().chain(std::env::current_dir().ok()).collect()
}

/// What a guest must not reach, even if the user shares a folder above it.
pub(crate) fn private_paths() -> Vec<PathBuf> {
    let cache = Cache::locate().map(|cache| cache.folder().into());
    [cache, key::path()].into_iter().flatten().collect()
}

fn identity(file: &Metadata) -> Identity {
    (file.dev(), file.ino())
}

/// Keeps outputs off the file at `path`, if there is one.
pub(crate) fn protect(path: &Path) {
    let input = path.metadata().map(|file| (identity(&file), path.into()));
    INPUTS.lock().unwrap_or_else(PoisonError::into_inner).extend(input);
}

/// Reads at most one byte more than `limit`, so that an endless file ends too.
pub(crate) fn read_up_to(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    protect(path);
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The name under which `file` is an input, if it is one.
fn input_name(file: &Metadata) -> Option<PathBuf> {
    let inputs = INPUTS.lock().unwrap_or_else(PoisonError::into_inner);
    inputs.iter().find(|input| input.0 == identity(file)).map(|input| input.1.clone())
}
