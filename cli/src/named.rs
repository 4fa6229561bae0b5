//! How other commands find a running cluster by its name.
//!
//! The cluster's process, its keeper, locks the cluster's file for as long as it lives, so the file is
//! valid only while it is locked.

use std::{
    collections::BTreeMap,
    fs::{self, File, TryLockError},
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::PathBuf,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::getpid;
use serde::{Deserialize, Serialize};
use vhca_server::Server;

use crate::{
    cache::Cache,
    cluster::{folder::with_short_path, login::Login},
    control::{self, Client},
    power::Power,
    process::tail,
    signals,
};

/// What the cluster's file holds.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) keeper: i32,
    /// The nodes have booted.
    pub(crate) is_ready: bool,
    /// The way to the nodes, which a fabric of `vhca serve` lacks.
    pub(crate) login: Option<Login>,
}

pub(crate) struct ClusterFile {
    name: String,
    path: PathBuf,
}

impl ClusterFile {
    pub(crate) fn new(cache: &Cache, name: &str) -> Result<Self> {
        Ok(Self { name: name.into(), path: cache.file_in("clusters", name)? })
    }

    /// The name and the record of each cluster that has a keeper, by name.
    pub(crate) fn running(cache: &Cache) -> Result<BTreeMap<String, Record>> {
        let mut running = BTreeMap::new();
        let entries = fs::read_dir(cache.folder().join("clusters")).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        // The other files of a cluster have an extension, which no name has.
        for name in names.filter(|name| !name.contains('.')) {
            let file = Self::new(cache, &name)?;
            if file.is_kept()? {
                running.extend(file.read().map(|record| (name, record)));
            }
        }
        Ok(running)
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.path.with_extension("log")
    }

    /// The file in which a keeper says why its output files are incomplete.
    pub(crate) fn failure(&self) -> PathBuf {
        self.path.with_extension("failure")
    }

    /// The file in which a keeper leaves the count of the reports of `--check`, if there are any.
    pub(crate) fn reported(&self) -> PathBuf {
        self.path.with_extension("reported")
    }

    fn open(&self) -> Result<File> {
        let file = File::options().create(true).append(true).open(&self.path);
        file.with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub(crate) fn is_kept(&self) -> Result<bool> {
        Ok(self.path.exists()
            && matches!(self.open()?.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Becomes the keeper, until the returned file is closed.
    pub(crate) fn claim(&self) -> Result<File> {
        let file = self.open()?;
        // Whoever asks if the cluster is kept holds the lock for an instant.
        for _ in 0..10 {
            if file.try_lock().is_ok() {
                file.set_len(0)?;
                self.forget();
                self.write(false, None)?;
                return Ok(file);
            }
            thread::sleep(Duration::from_millis(10));
        }
        bail!(
            "the cluster \"{}\" is already up; `vhca down` ends it, and --name starts another",
            self.name
        )
    }

    /// Lets other commands use the cluster that this process has claimed.
    pub(crate) fn publish(&self, server: &Server, nodes: Option<(Login, Power)>) -> Result<()> {
        let (login, power) = nodes.unzip();
        let socket = self.socket();
        fs::remove_file(&socket).ok();
        let listener = with_short_path(&socket, UnixListener::bind)
            .with_context(|| format!("cannot create {}", socket.display()))?;
        fs::set_permissions(&socket, fs::Permissions::from_mode(0o600))?;
        control::serve(server.clone(), power.unwrap_or_default(), listener)?;
        self.write(true, login)
    }

    /// The way to the nodes, once they have booted.
    pub(crate) fn login(&self) -> Result<Login> {
        self.ready()?.login.with_context(|| {
            format!("\"{}\" is a fabric of `vhca serve`, and has no nodes of vhca's", self.name)
        })
    }

    /// A connection to the fabric, once the nodes have booted.
    pub(crate) fn connect(&self) -> Result<Client> {
        if self.ready()?.login.is_some_and(|login| login.has_own_server) {
            bail!(
                "the devices of \"{}\" are those of --server, which vhca cannot see into",
                self.name
            );
        }
        Ok(Client::new(
            with_short_path(&self.socket(), UnixStream::connect).with_context(|| self.not_up())?,
        ))
    }

    pub(crate) fn forget(&self) {
        [self.log(), self.failure(), self.reported(), self.socket()]
            .iter()
            .for_each(|path| _ = fs::remove_file(path));
    }

    fn ready(&self) -> Result<Record> {
        self.wait_for(|record| record.is_ready.then_some(record))?.with_context(|| self.not_up())
    }

    fn socket(&self) -> PathBuf {
        self.path.with_extension("control")
    }

    fn write(&self, is_ready: bool, login: Option<Login>) -> Result<()> {
        let record = Record { keeper: getpid().as_raw_pid(), is_ready, login };
        Ok(fs::write(&self.path, serde_json::to_vec(&record)?)?)
    }

    pub(crate) fn read(&self) -> Option<Record> {
        serde_json::from_slice(&fs::read(&self.path).ok()?).ok()
    }

    /// Waits until `select` finds what it wants in the record. `None` means that there is no keeper.
    pub(crate) fn wait_for<T>(&self, select: impl Fn(Record) -> Option<T>) -> Result<Option<T>> {
        signals::wait_for(|| {
            Ok(if self.is_kept()? { self.read().and_then(&select).map(Some) } else { Some(None) })
        })
    }

    pub(crate) fn not_up(&self) -> String {
        let log = tail(&self.log(), 80);
        let reason = if log.is_empty() { log } else { format!("\nIt ended with:\n{log}") };
        format!("the cluster \"{}\" is not up; `vhca up` starts it{reason}", self.name)
    }
}
