//! Putting a node's name before each line of its output.

use std::{
    io::{self, Write},
    sync::{Mutex, PoisonError},
};

/// A longer line is broken, so that output with no line ends takes bounded memory.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Held while a line is written, since a long one takes several writes.
static WRITING: Mutex<()> = Mutex::new(());

/// Passes whole lines on. A flush ends the last one.
pub(super) struct Prefixed<W> {
    node: u8,
    line: Vec<u8>,
    output: W,
}

impl<W: Write> Prefixed<W> {
    pub(super) fn new(node: u8, output: W) -> Self {
        Self { node, line: Vec::new(), output }
    }
}

impl<W: Write> Write for Prefixed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend(piece);
            if piece.ends_with(b"\n") || self.line.len() >= MAX_LINE_BYTES {
                self.flush()?;
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let line = std::mem::take(&mut self.line);
        if line.is_empty() {
            return Ok(());
        }
        let prefix = format!("node{}: ", self.node);
        let text = line.strip_suffix(b"\n").unwrap_or(&line);
        let _writing = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
        self.output.write_all(&[prefix.as_bytes(), text, b"\n"].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_come_whole_however_they_are_cut() {
        let mut prefixed = Prefixed::new(3, Vec::new());
        [&b"on"[..], b"e\n\ntw", b"o\xff"].iter().for_each(|it| prefixed.write_all(it).unwrap());
        assert_eq!(prefixed.output, b"node3: one\nnode3: \n");
        prefixed.flush().unwrap();
        assert!(prefixed.output.ends_with(b"\nnode3: two\xff\n"));
        prefixed.write_all(&vec![0; MAX_LINE_BYTES]).unwrap();
        assert!(prefixed.line.is_empty());
    }
}
