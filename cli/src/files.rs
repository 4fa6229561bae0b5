//! The files that options name.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// Reads at most one byte more than `limit`, so that an endless file ends too.
pub(crate) fn read_up_to(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Whether an output may be emptied or replaced. A name for an open stream may lead to a log.
pub(crate) fn is_replaceable(path: &Path, file: &File) -> io::Result<bool> {
    let streams = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];
    Ok(file.metadata()?.is_file() && !streams.iter().any(|stream| path.starts_with(stream)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_in_shared_memory_is_replaceable_and_a_stream_is_not() {
        let file = tempfile::tempfile().unwrap();
        assert!(is_replaceable("/dev/shm/steps.json".as_ref(), &file).unwrap());
        assert!(!is_replaceable("/proc/self/fd/1".as_ref(), &file).unwrap());
    }
}
