//! The `--stats` file.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use vhca_server::Server;

const REFRESH: Duration = Duration::from_secs(1);

/// A regular file is kept current and always whole. Anything else is written once, at the end.
pub(crate) struct StatsFile {
    path: PathBuf,
    file: File,
    is_regular: bool,
    written: String,
    refreshed: Instant,
}

impl StatsFile {
    /// Opens the file now, so that a bad path fails before any work is done.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::options()
            .create(true)
            .append(true)
            .open(path)
            .with_context(|| cannot_write(path))?;
        let is_regular =
            file.metadata()?.is_file() && !path.starts_with("/dev") && !path.starts_with("/proc");
        let path = if is_regular { path.canonicalize()? } else { path.into() };
        Ok(Self { path, file, is_regular, written: String::new(), refreshed: Instant::now() })
    }

    /// Brings the file up to date, if it is time. Only the last write's failure is reported.
    pub(crate) fn refresh(&mut self, server: &Server) {
        if self.is_regular && self.refreshed.elapsed() >= REFRESH {
            self.refreshed = Instant::now();
            self.write(server).ok();
        }
    }

    pub(crate) fn write(&mut self, server: &Server) -> Result<()> {
        let json = serde_json::to_string_pretty(&server.stats())? + "\n";
        if !self.is_regular {
            self.file.write_all(json.as_bytes()).with_context(|| cannot_write(&self.path))?;
        } else if json != self.written || !self.path.exists() {
            self.replace(&json)
                .or_else(|_| fs::write(&self.path, &json))
                .with_context(|| cannot_write(&self.path))?;
        }
        self.written = json;
        Ok(())
    }

    fn replace(&self, json: &str) -> std::io::Result<()> {
        let mut new =
            tempfile::NamedTempFile::new_in(self.path.parent().unwrap_or(Path::new("/")))?;
        new.as_file().set_permissions(self.file.metadata()?.permissions())?;
        new.write_all(json.as_bytes())?;
        new.persist(&self.path)?;
        Ok(())
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the counters to {}", path.display())
}
