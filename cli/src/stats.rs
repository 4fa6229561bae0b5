//! The `--stats` file.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde::Serialize;
use sha2::{Digest, Sha256};
use vhca_server::Server;

use crate::files;

const REFRESH: Duration = Duration::from_secs(1);
/// A large file is refreshed less often: in this many times the time that it takes.
const LEAST_PAUSE: u32 = 5;

/// A regular file is kept current and always whole. Anything else is written once, at the end.
pub(crate) struct StatsFile {
    path: PathBuf,
    file: File,
    is_regular: bool,
    /// A digest of what was written. With many QPs the text is too large to keep.
    written: Vec<u8>,
    due: Instant,
}

impl StatsFile {
    /// Opens the file now, so that a bad path fails before any work is done.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::options()
            .create(true)
            .append(true)
            .open(path)
            .with_context(|| cannot_write(path))?;
        let is_regular = files::is_replaceable(path, &file)?;
        let path = if is_regular { path.canonicalize()? } else { path.into() };
        Ok(Self { path, file, is_regular, written: Vec::new(), due: Instant::now() + REFRESH })
    }

    /// Brings the file up to date, if it is time. Only the last write's failure is reported.
    pub(crate) fn refresh(&mut self, server: &Server) {
        let start = Instant::now();
        if self.is_regular && start >= self.due {
            self.write(server).ok();
            self.due = start + REFRESH.max(start.elapsed() * LEAST_PAUSE);
        }
    }

    pub(crate) fn write(&mut self, server: &Server) -> Result<()> {
        self.store(&server.stats()).with_context(|| cannot_write(&self.path))
    }

    fn store(&mut self, stats: &impl Serialize) -> io::Result<()> {
        if !self.is_regular {
            return print(stats, &self.file);
        }
        let mut digest = Sha256::new();
        print(stats, &mut digest)?;
        let digest = digest.finalize().to_vec();
        if digest != self.written || !self.path.exists() {
            self.replace(stats).or_else(|_| print(stats, File::create(&self.path)?))?;
        }
        self.written = digest;
        Ok(())
    }

    fn replace(&self, stats: &impl Serialize) -> io::Result<()> {
        let new = tempfile::NamedTempFile::new_in(self.path.parent().unwrap_or(Path::new("/")))?;
        new.as_file().set_permissions(self.file.metadata()?.permissions())?;
        print(stats, new.as_file())?;
        new.persist(&self.path)?;
        Ok(())
    }
}

fn print(stats: &impl Serialize, to: impl Write) -> io::Result<()> {
    let mut to = BufWriter::new(to);
    serde_json::to_writer_pretty(&mut to, stats)?;
    writeln!(to)?;
    to.flush()
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the counters to {}", path.display())
}
