//! Writing an output from its start, and noticing if another process has spoilt it.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    os::unix::fs::MetadataExt,
};

use crate::stream::Stream;

const BUFFER_BYTES: usize = 1 << 16;

/// A buffered writer, which also holds the output's lock.
pub(crate) struct Writer {
    stream: BufWriter<Stream<File>>,
    /// For a file that was empty and is vhca's alone, that file and the bytes written to it.
    own: Option<(File, u64)>,
}

impl Writer {
    pub(super) fn new(file: &File, is_own: bool) -> io::Result<Self> {
        let stream = BufWriter::with_capacity(BUFFER_BYTES, Stream::new(file.try_clone()?));
        Ok(Self { stream, own: is_own.then_some((file.try_clone()?, 0)) })
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.stream.write(bytes)?;
        self.own.iter_mut().for_each(|(_, length)| *length += count as u64);
        Ok(count)
    }

    /// The lock keeps out only other runs of vhca, and not a `make clean` in a guest.
    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()?;
        let Some((file, length)) = &self.own else { return Ok(()) };
        match file.metadata()? {
            metadata if metadata.nlink() == 0 => {
                Err(io::Error::other("another process has deleted it"))
            }
            metadata if metadata.len() != *length => {
                Err(io::Error::other("another process has changed it"))
            }
            _ => Ok(()),
        }
    }
}
