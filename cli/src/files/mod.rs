//! The files that options name, and the streams that vhca writes to.

mod output;
mod stream;

use std::{
    fs::{File, Metadata},
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

pub(crate) use self::{
    output::{Output, Writer},
    stream::{Stderr, Stream, limit_patience},
};

/// A file's device and inode.
type Identity = (u64, u64);

/// The files that have been read, which no output may replace.
static INPUTS: Mutex<Vec<(Identity, PathBuf)>> = Mutex::new(Vec::new());

pub(crate) fn identity(file: &Metadata) -> Identity {
    (file.dev(), file.ino())
}

/// Reads at most one byte more than `limit`, so that an endless file ends too.
pub(crate) fn read_up_to(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let input = (identity(&file.metadata()?), path.into());
    INPUTS.lock().unwrap_or_else(PoisonError::into_inner).push(input);
    let mut bytes = Vec::new();
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The name under which `file` has been read, if it has.
fn input_name(file: &Metadata) -> Option<PathBuf> {
    let inputs = INPUTS.lock().unwrap_or_else(PoisonError::into_inner);
    inputs.iter().find(|input| input.0 == identity(file)).map(|input| input.1.clone())
}
