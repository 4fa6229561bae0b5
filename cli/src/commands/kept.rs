//! `vhca up`, `ssh` and `down`: a cluster that a detached process keeps.
//!
//! The keeper holds a lock on the cluster's file for as long as it lives, so the file is believed
//! only while it is locked.

use std::{
    env,
    ffi::OsString,
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, getpid, kill_process, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::run_in_foreground;
use crate::{
    args::ClusterOptions,
    cache::Cache,
    cluster::{self, Cluster, Plan, ssh::Login},
    process::{exit_code, tail},
    progress::say,
    signals,
};

/// What the cluster's file holds.
#[derive(Serialize, Deserialize)]
struct Record {
    keeper: i32,
    /// It is missing until the nodes have booted.
    login: Option<Login>,
}

struct ClusterFile {
    name: String,
    path: PathBuf,
}

impl ClusterFile {
    fn new(cache: &Cache, name: &str) -> Result<Self> {
        Ok(Self { name: name.into(), path: cache.file_in("clusters", name)? })
    }

    fn log(&self) -> PathBuf {
        self.path.with_extension("log")
    }

    fn open(&self) -> Result<File> {
        let file = File::options().create(true).append(true).open(&self.path);
        file.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn is_kept(&self) -> Result<bool> {
        Ok(self.path.exists()
            && matches!(self.open()?.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Becomes the keeper, until the returned file is closed.
    fn claim(&self) -> Result<File> {
        let file = self.open()?;
        // Whoever asks if the cluster is kept holds the lock for an instant.
        for _ in 0..10 {
            if file.try_lock().is_ok() {
                file.set_len(0)?;
                fs::remove_file(self.log()).ok();
                return Ok(file);
            }
            thread::sleep(Duration::from_millis(10));
        }
        bail!(
            "the cluster \"{}\" is already up; `vhca down` ends it, and --name starts another",
            self.name
        )
    }

    fn write(&self, login: Option<Login>) -> Result<()> {
        Ok(fs::write(
            &self.path,
            serde_json::to_vec(&Record { keeper: getpid().as_raw_pid(), login })?,
        )?)
    }

    fn read(&self) -> Option<Record> {
        serde_json::from_slice(&fs::read(&self.path).ok()?).ok()
    }

    /// Waits until `select` finds what it wants in the record. `None` means that there is no keeper.
    fn wait_for<T>(&self, select: impl Fn(Record) -> Option<T>) -> Result<Option<T>> {
        signals::wait_for(|| {
            Ok(if self.is_kept()? { self.read().and_then(&select).map(Some) } else { Some(None) })
        })
    }

    fn not_up(&self) -> String {
        let last_words = tail(&self.log(), 80);
        let reason = if last_words.is_empty() {
            String::new()
        } else {
            format!("\nIt ended with:\n{last_words}")
        };
        format!("the cluster \"{}\" is not up; `vhca up` starts it{reason}", self.name)
    }
}

pub(super) fn up(
    cache: &Cache,
    name: &str,
    options: ClusterOptions,
    is_keeper: bool,
) -> Result<u8> {
    let file = ClusterFile::new(cache, name)?;
    if is_keeper {
        return keep(cache, &file, options).map(|()| 0);
    }
    let mut keeper = Command::new(env::current_exe()?);
    let mut keeper = keeper
        .args(env::args_os().skip(1))
        .env("VHCA_KEEPER", "true")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .spawn()?;
    let id = keeper.id();
    let outcome = signals::wait_for(|| {
        let ready = file
            .read()
            .is_some_and(|record| record.keeper.cast_unsigned() == id && record.login.is_some());
        Ok(keeper.try_wait()?.map(exit_code).or(ready.then_some(0)))
    });
    if outcome.is_err() && keeper.try_wait()?.is_none() {
        kill_process(Pid::from_child(&keeper), Signal::TERM)?;
        keeper.wait()?;
    }
    outcome
}

fn keep(cache: &Cache, file: &ClusterFile, options: ClusterOptions) -> Result<()> {
    // Until the cluster is up, it ends with the command that asked for it.
    set_parent_process_death_signal(Some(Signal::TERM))?;
    rustix::process::setsid()?;
    let _claim = file.claim()?;
    file.write(None)?;
    let nodes = options.nodes;
    let mut cluster =
        Cluster::boot(Plan::new(cache, options, Some(cluster::working_directory()?))?, &[])?;
    let others = if nodes > 1 { format!(" to node{}", nodes - 1) } else { String::new() };
    say(format_args!("up: node0{others}. `vhca ssh` logs in, and `vhca down` shuts down."));

    io::stderr().flush()?;
    rustix::stdio::dup2_stderr(File::create(file.log())?)?;
    set_parent_process_death_signal(None)?;
    file.write(Some(cluster.login()))?;
    let outcome = cluster.keep().inspect(|()| say("its --timeout passed"));
    cluster.shut_down(outcome)
}

pub(super) fn ssh(cache: &Cache, name: &str, node: u8, line: &[OsString]) -> Result<u8> {
    let file = ClusterFile::new(cache, name)?;
    let login = file.wait_for(|record| record.login)?.with_context(|| file.not_up())?;
    let line = line.strip_prefix(&["--".into()]).unwrap_or(line);
    run_in_foreground(&mut login.command(node, line)?)
}

pub(super) fn down(cache: &Cache, name: &str) -> Result<()> {
    let file = ClusterFile::new(cache, name)?;
    match file.wait_for(|record| Pid::from_raw(record.keeper.max(0)))? {
        Some(keeper) => {
            kill_process(keeper, Signal::TERM).context("cannot signal the cluster's process")?
        }
        None => say(file.not_up()),
    }
    file.wait_for(|_| None::<()>)?;
    fs::remove_file(file.log()).ok();
    Ok(())
}
