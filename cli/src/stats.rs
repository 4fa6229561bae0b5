//! The `--stats` file.

use std::{
    io::{self, BufWriter, Write},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde::Serialize;
use sha2::{Digest, Sha256};
use vhca_server::Server;

use crate::files::Output;

const REFRESH: Duration = Duration::from_secs(1);
/// The period of refreshes is at least this many times as long as one takes, which slows it for a large
/// file.
const LEAST_PAUSE: u32 = 5;

/// A regular file is kept current and always whole. Anything else is written once, at the end.
pub(crate) struct StatsFile {
    output: Output,
    /// A digest of what was written. With many QPs the text is too large to keep.
    written: Vec<u8>,
    due: Instant,
}

impl StatsFile {
    /// Opens the file now, so that a bad path fails before any work is done.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Ok(Self { output: Output::open(path)?, written: Vec::new(), due: Instant::now() + REFRESH })
    }

    /// Brings the file up to date, if it is time. Only the last write's failure is reported.
    pub(crate) fn refresh(&mut self, server: &Server) {
        let start = Instant::now();
        if self.output.is_replaceable() && start >= self.due {
            self.write(server).ok();
            self.due = start + REFRESH.max(start.elapsed() * LEAST_PAUSE);
        }
    }

    pub(crate) fn write(&mut self, server: &Server) -> Result<()> {
        self.store(&server.stats()).with_context(|| {
            format!("cannot write the counters to {}", self.output.path().display())
        })
    }

    fn store(&mut self, stats: &impl Serialize) -> io::Result<()> {
        let mut digest = Sha256::new();
        print(stats, &mut BufWriter::new(&mut digest))?;
        let digest = digest.finalize().to_vec();
        if digest != self.written || self.output.is_displaced() {
            self.output.replace(|file| print(stats, file))?;
        }
        self.written = digest;
        Ok(())
    }
}

fn print(stats: &impl Serialize, to: &mut impl Write) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *to, stats)?;
    writeln!(to)?;
    to.flush()
}
