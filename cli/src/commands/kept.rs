//! `vhca up`, `ssh` and `down`: a cluster that a daemon, its keeper, holds.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde_json::Value;

use super::format::format_reports;
use crate::{
    args::{ClusterOptions, SshOptions},
    cache::Cache,
    cluster::{Cluster, Plan, Session, Shares},
    control::Request,
    exit::{Breached, Reported},
    named::ClusterFile,
    process::{exit_code, tail},
    progress::say,
    signals,
};

/// How long `vhca down` waits for the fabric's reports before it sends its signal.
const ANSWER_TIME: Duration = Duration::from_secs(2);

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
    // The keeper has standard output until it has opened its files, one of which may be /dev/stdout.
    let mut keeper = keeper
        .args(env::args_os().skip(1))
        .env("VHCA_KEEPER", "true")
        .stdin(Stdio::null())
        .spawn()?;
    let id = keeper.id();
    let _deferral = signals::Deferral::new();
    let outcome = signals::wait_for(|| {
        let ready = file
            .read()
            .is_some_and(|record| record.keeper.cast_unsigned() == id && record.is_ready);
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
    let shares = Shares::new(cache, &options.project)?;
    let mut cluster = Cluster::boot(Plan::new(cache, options, Some(shares))?.kept(), &[])?;
    say(format_args!(
        "up: {}. `vhca ssh` logs in, and `vhca down` shuts down.",
        cluster.login().names()
    ));

    io::stderr().flush()?;
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    rustix::stdio::dup2_stderr(File::create(file.log())?)?;
    set_parent_process_death_signal(None)?;
    cluster.inject_faults()?;
    file.publish(&cluster.server(), Some((cluster.login(), cluster.power())))?;
    let outcome = cluster.keep().inspect(|()| {
        format!("the cluster's --timeout passed{}", cluster.describe_waits()).lines().for_each(say);
    });
    match cluster.shut_down(Ok(())) {
        Err(error) => match error.downcast_ref() {
            Some(Reported(count)) => {
                outcome.and(Ok(fs::write(file.reported(), count.to_string())?))
            }
            None if error.is::<Breached>() => outcome.and(Err(error)),
            None => {
                fs::write(file.failure(), format!("{error:#}")).ok();
                outcome.and(Err(error))
            }
        },
        Ok(()) => outcome,
    }
}

pub(super) fn ssh(cache: &Cache, options: &SshOptions) -> Result<u8> {
    let (node, line) = options.split()?;
    let login = ClusterFile::new(cache, &options.name.name)?.login()?;
    Session::start(&login, login.choose(node), &line)?.wait()
}

pub(super) fn down(cache: &Cache, name: &str) -> Result<()> {
    let file = ClusterFile::new(cache, name)?;
    // The keeper's own report goes to its log, which nobody would read.
    let is_ready = file.wait_for(|record| Some(record.is_ready))? == Some(true);
    let (sender, answer) = mpsc::channel();
    if let Some(mut client) = is_ready.then(|| file.connect().ok()).flatten() {
        let request = Request::Reports { hca: None, breaches: true };
        thread::Builder::new().spawn(move || sender.send(client.ask::<Vec<Value>>(&request)))?;
    } else {
        drop(sender);
    }
    // A fabric that waits for the reader of a trace answers only after the signal.
    let early_answer = answer.recv_timeout(ANSWER_TIME);
    if let Some(keeper) = file.wait_for(|record| Pid::from_raw(record.keeper.max(0)))? {
        kill_process(keeper, Signal::TERM).context("cannot signal the cluster's process")?;
        file.wait_for(|_| None::<()>)?;
        let log = tail(&file.log(), usize::MAX);
        log.lines().filter_map(|line| line.strip_prefix("vhca: ")).for_each(say);
    } else {
        say(file.not_up());
    }
    let breaches =
        early_answer.or_else(|_| answer.recv()).ok().and_then(Result::ok).unwrap_or_default();
    let failure = fs::read_to_string(file.failure());
    let reported = fs::read_to_string(file.reported()).ok().and_then(|count| count.parse().ok());
    file.forget();
    if !breaches.is_empty() {
        format_reports(&breaches).lines().for_each(say);
        failure.into_iter().for_each(say);
        bail!(Breached(breaches.len() as u64));
    }
    failure.map_or(Ok(()), |failure| bail!(failure))?;
    reported.map_or(Ok(()), |count| bail!(Reported(count)))
}
